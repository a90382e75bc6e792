"""MLFlowLogger against a real tracking server that refuses things, loses runs and goes down."""

import math
import random
import threading

import pytest
import torch
from callback_toys import Counting, batches, make_trainer, stop_at

from treadle.callbacks import LambdaCallback, ModelCheckpoint
from treadle.loggers import MLFlowLogger, sender

pytest_plugins = ["mlflow_server"]


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr(sender, "FIRST_PAUSE", 0.01)
    monkeypatch.setattr(sender, "LONGEST_PAUSE", 0.02)


def logger_of(tracker, experiment=None, kind=MLFlowLogger, **arguments):
    return kind(experiment or tracker.experiment, tracking_uri=tracker.url, **arguments)


def fit(logger, *callbacks, ckpt_path=None):
    saver = ModelCheckpoint("saves", every_n_train_steps=2)
    trainer = make_trainer(
        saver, *callbacks, logger=logger, max_epochs=2, log_every_n_steps=1, enable_checkpointing=True
    )
    trainer.fit(Counting(), batches(), ckpt_path=ckpt_path)


def at(step, action):
    return LambdaCallback(on_after_update=lambda trainer, _: trainer.global_step == step and action())


def log_steps(logger, steps):
    for step in steps:
        logger.log_metrics({"loss": step}, step)


def assert_has(tracker, steps, experiment=None, status="FINISHED"):
    (run,) = tracker.runs(experiment)
    assert (tracker.history(run), run.info.status) == ([(step, step) for step in steps], status)
    return run


def test_tags_of_any_type_and_name_arrive(tracker):
    tags = {"seed": 1, "cfg": {"a": None}, "x@y": "z" * 9000, 5: True, "mlflow.user": 7, "bad": "\ud800"}
    fit(logger_of(tracker, tags=tags, run_name=3))
    run = assert_has(tracker, range(1, 9))
    assert {"seed": "1", "cfg": "{'a': None}", "5": "True"}.items() <= run.data.tags.items()
    assert (run.info.run_name, run.info.user_id, run.data.tags["x_y"][:3]) == ("3", "7", "zzz")


def test_what_is_refused_takes_nothing_else_with_it(tracker, capsys, monkeypatch):
    store_metrics, store_params = tracker.store._log_metrics, tracker.store._log_params

    def fail_as_a_database_does(run_id, metrics):
        if any(metric.value == 13 for metric in metrics):
            raise OverflowError("out of range")
        store_metrics(run_id, metrics)

    def refuse_a_parameter(run_id, params):
        if any(param.key == "bad" for param in params):
            raise OverflowError("too long")
        store_params(run_id, params)

    monkeypatch.setattr(tracker.store, "_log_metrics", fail_as_a_database_does)
    monkeypatch.setattr(tracker.store, "_log_params", refuse_a_parameter)
    logger = logger_of(tracker)
    with tracker.outage():  # So that all go in one batch.
        logger.log_hyperparams({"bad": 0, "long": "x" * 7000, "a@": 1, "a#": 2, "": "\ud800"})
        logger.log_metrics({"loss": 1, "odd": 13, "note": "text", "loss/kl": 4, "nan": math.nan}, 1)
        logger.log_metrics({"loss": 5}, 2**70)
        logger.log_metrics({"loss": 2, "odd": 14, "n" * 300: 6}, 2)
    logger.finalize("success")
    run = assert_has(tracker, [1, 2])
    assert math.isnan(run.data.metrics.pop("nan"))
    assert run.data.metrics == {"loss": 2, "odd": 14, "loss/kl": 4, "n" * 250: 6}
    assert run.data.params == {"long": "x" * 6000, "a_": "1", "a__2": "2", "_": "\\ud800"}
    said = capsys.readouterr().err
    assert all(part in said for part in ("metric 'odd'", "metric 'loss'", "parameter 'bad'", "'note'"))


def test_a_checkpoint_that_cannot_be_uploaded_does_not_keep_the_run_open(tracker, tmp_path, capsys):
    (tmp_path / "file").touch()
    fit(logger_of(tracker, log_model=True, artifact_location=str(tmp_path / "file/artifacts")))
    assert_has(tracker, range(1, 9))
    assert "refused the checkpoint 'last.ckpt'" in capsys.readouterr().err


@pytest.mark.parametrize("what", ["run", "experiment"])
def test_a_run_that_is_deleted_meanwhile_goes_on_in_a_new_one(what, tracker, capsys):
    logger = logger_of(tracker, tags={"seed": 1})

    def delete():
        logger.save()
        getattr(tracker.store, f"delete_{what}")(getattr(logger, f"{what}_id"))

    fit(logger, at(4, delete))
    run = assert_has(tracker, range(4, 9), tracker.experiment + "-2" * (what == "experiment"))
    assert (run.info.run_id, run.data.params, run.data.tags["seed"]) == (logger.run_id, {"width": "3"}, "1")
    assert "no longer has the run" in capsys.readouterr().err


@pytest.mark.parametrize("how", ["deleted", "on another server"])
def test_a_resume_whose_run_is_gone_logs_to_a_new_one(how, tracker):
    first = logger_of(tracker) if how == "deleted" else MLFlowLogger(tracker.experiment)
    fit(first, stop_at(4), at(4, first.save))
    if how == "deleted":
        tracker.store.delete_run(first.run_id)
    fit(logger_of(tracker), ckpt_path="last")
    (run,) = tracker.runs()
    assert (tracker.history(run)[-4:], run.info.status) == ([(n, n) for n in range(5, 9)], "FINISHED")


def test_a_run_that_was_moved_to_another_experiment_is_continued_there(tracker):
    fit(first := logger_of(tracker), stop_at(4), at(4, first.save))
    tracker.store.rename_experiment(first.experiment_id, moved := f"{tracker.experiment}-moved")
    fit(logger_of(tracker), ckpt_path="last")
    assert assert_has(tracker, range(1, 9), moved).info.run_id == first.run_id


def test_a_resume_under_another_experiment_name_starts_a_run_there(tracker):
    first, second = logger_of(tracker), logger_of(tracker, other := f"{tracker.experiment}-other")
    log_steps(first, [1])
    first.save()
    with tracker.outage():
        log_steps(first, [2])
        state = first.state_dict()
        first.finalize("interrupted")
    second.load_state_dict(state)
    log_steps(second, [3])
    second.finalize("success")
    assert_has(tracker, [1, 2], status="KILLED")
    assert_has(tracker, [3], other)


@pytest.mark.parametrize(
    ("fault", "begins"), [(503, 0), (503, 3), ("hang", 0), ("hang", 3), (500, 3), (404, 3), (401, 3)]
)
def test_an_outage_that_outlasts_training_costs_no_step_and_no_point(fault, begins, tracker, monkeypatch):
    monkeypatch.setattr(
        sender, "SHORT_WAIT_SECONDS", 1000.0
    )  # A step that waited would run into the test's time limit.
    logger = logger_of(tracker)

    def come_back():
        tracker.wait_for_faults(1 if fault == "hang" else 5)
        tracker.switch(None)

    ending = LambdaCallback(on_fit_end=lambda *_: threading.Thread(target=come_back).start())
    tracker.switch(None if begins else fault)
    fit(logger, at(begins, lambda: (logger.save(), tracker.switch(fault))), ending)
    assert assert_has(tracker, range(1, 9)).data.params == {"width": "3"}


def test_a_server_that_hangs_is_waited_for_once(tracker, monkeypatch):
    logger, timeouts = logger_of(tracker), []
    with tracker.outage("hang"):
        log_steps(logger, [1])
        logger.state_dict()
        wait = logger._sender._changed.wait_for
        monkeypatch.setattr(logger._sender._changed, "wait_for", lambda done, left: timeouts.append(left))
        logger.state_dict()
        monkeypatch.setattr(logger._sender._changed, "wait_for", wait)
    logger.finalize("success")
    assert max(timeouts) <= 0


@pytest.mark.parametrize("call", ["runs/create", "log-batch"])
def test_an_answer_that_is_lost_doubles_nothing(call, tracker):
    logger, before = logger_of(tracker), random.getstate()
    tracker.affects = lambda path: path.endswith(call)
    with tracker.outage("lose"):
        log_steps(logger, [1, 2])
        tracker.wait_for_faults()
    logger.finalize("success")
    assert_has(tracker, [1, 2])
    assert random.getstate() == before


def test_a_backlog_of_many_requests_arrives_whole(tracker):
    logger = logger_of(tracker)
    with tracker.outage():
        for step in range(210):
            logger.log_metrics({"loss": step} | dict.fromkeys("abcde", 0), step)
    logger.finalize("success")
    assert_has(tracker, range(210))


@pytest.mark.parametrize("next_run", ["a resume", "a test"])
def test_points_that_a_stopped_run_could_not_send_come_with_the_next_run(next_run, tracker, tmp_path):
    logger = logger_of(tracker)
    with tracker.outage():
        log_steps(logger, [1, 2])
        torch.save(logger.state_dict(), tmp_path / "state")
        logger.finalize("interrupted")
    if next_run == "a resume":
        logger = logger_of(tracker)
        logger.load_state_dict(torch.load(tmp_path / "state", weights_only=True))
    log_steps(logger, [3])
    logger.finalize("success")
    assert_has(tracker, [1, 2, 3])


def test_a_subclass_that_keeps_its_run_open_loses_no_point(tracker):
    class KeepOpen(MLFlowLogger):
        def finalize(self, status):
            tracker.switch(None)

    tracker.switch(503)
    fit(logger_of(tracker, kind=KeepOpen))
    assert_has(tracker, range(1, 9), status="RUNNING")


def test_only_the_loggers_own_calls_go_without_mlflows_retries(tracker):
    from mlflow.environment_variables import MLFLOW_HTTP_REQUEST_MAX_RETRIES

    logger = logger_of(tracker)
    with tracker.outage():
        log_steps(logger, [1])
        tracker.wait_for_faults(20)  # With MLflow's pauses this would take minutes.
    logger.finalize("success")
    assert MLFLOW_HTTP_REQUEST_MAX_RETRIES.get() == MLFLOW_HTTP_REQUEST_MAX_RETRIES.default > 0

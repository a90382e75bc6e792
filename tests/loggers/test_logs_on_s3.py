"""The TensorBoard and CSV loggers on a real S3 server that goes down."""

import csv
import threading

import pytest
import torch
from callback_toys import Counting, batches, make_trainer
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from treadle.callbacks import LambdaCallback, ModelCheckpoint
from treadle.loggers import CSVLogger, TensorBoardLogger, sender

pytest_plugins = ["servers"]
both = pytest.mark.parametrize("kind", [TensorBoardLogger, CSVLogger])


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr(sender, "FIRST_PAUSE", 0.01)
    monkeypatch.setattr(sender, "LONGEST_PAUSE", 0.02)


def stored_steps(s3, folder):
    for key in s3.keys():  # noqa: SIM118
        (folder / key).parent.mkdir(parents=True, exist_ok=True)
        (folder / key).write_bytes(s3.read(key))
    run = folder / "treadle_logs/version_0"
    if (run / "metrics.csv").exists():
        rows = csv.DictReader((run / "metrics.csv").read_text().splitlines())
        points = [(int(row["step"]), float(row["loss"])) for row in rows if row["loss"]]
    else:
        points = [(event.step, event.value) for event in EventAccumulator(str(run)).Reload().Scalars("loss")]
    assert all(step == value for step, value in points)
    return [step for step, _ in points]


def log_steps(logger, steps):
    for step in steps:
        logger.log_metrics({"loss": step}, step)


@both
def test_an_outage_from_the_first_step_to_beyond_the_last_costs_nothing(kind, s3, tmp_path):
    def come_back():
        s3.wait_for_refusals(3)
        s3.status = None

    switch = LambdaCallback(
        setup=lambda *_: setattr(s3, "status", 503),
        on_fit_end=lambda *_: threading.Thread(target=come_back).start(),
    )
    saver = ModelCheckpoint("saves", every_n_train_steps=2)
    trainer = make_trainer(
        switch, saver, logger=kind(s3.url), max_epochs=2, log_every_n_steps=1, enable_checkpointing=True
    )
    trainer.fit(Counting(), batches())
    assert stored_steps(s3, tmp_path) == list(range(1, 9))
    assert s3.read("treadle_logs/version_0/hparams.yaml") == b"width: 3\n"


@both
def test_a_checkpoint_holds_what_was_not_uploaded_and_a_resume_rolls_back_in_the_background(
    kind, s3, tmp_path
):
    def restart(logger, state):
        logger.finalize("interrupted")
        torch.save(state, tmp_path / "state")
        s3.status = None
        logger = kind(s3.url)
        logger.load_state_dict(torch.load(tmp_path / "state", weights_only=True))
        logger.open()
        return logger

    logger = kind(s3.url)
    log_steps(logger, [1, 2])
    logger.save()
    s3.status = 503
    log_steps(logger, [3])
    logger = restart(logger, logger.state_dict())
    s3.status = 503
    log_steps(logger, [4])
    logger = restart(logger, logger.state_dict())
    log_steps(logger, [5])
    state = logger.state_dict()
    log_steps(logger, [6, 7])
    logger = restart(logger, state)
    with s3.outage():
        log_steps(logger, [6])
        logger.state_dict()
    logger.finalize("success")
    assert stored_steps(s3, tmp_path) == [1, 2, 3, 4, 5, 6]


def test_the_charts_of_add_scalars_outlast_an_outage(s3):
    logger = TensorBoardLogger(s3.url)
    logger.open()
    with s3.outage():
        logger.log_metrics({"pair": {"a": 1, "b": 2}}, 1)
        s3.wait_for_refusals()
    logger.finalize("success")
    assert {key.split("/")[2] for key in s3.keys()} >= {"pair_a", "pair_b"}  # noqa: SIM118

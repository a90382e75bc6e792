"""The W&B and MLflow loggers against the real clients, with no network beyond this process's own ports."""

import json
import os
import pickle
import random
import socket
import struct
import sys
import threading
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from treadle.checkpoint.storage import migration
from treadle.loggers import MLFlowLogger, WandbLogger, sender


@pytest.fixture(autouse=True)
def offline(tmp_path, port):
    before = dict(os.environ)
    for name in [name for name in before if name.startswith(("WANDB_", "MLFLOW_"))]:
        del os.environ[name]
    os.environ.update(
        {f"WANDB_{name}_DIR": str(tmp_path / "home") for name in ("CONFIG", "CACHE", "DATA")},
        WANDB_ERROR_REPORTING="false",
        WANDB_SILENT="true",
        WANDB_CONSOLE="off",
        WANDB_BASE_URL=port.url,
        MLFLOW_DISABLE_TELEMETRY="true",
    )
    yield
    if wandb := sys.modules.get("wandb"):
        wandb.teardown()
    os.environ.clear()
    os.environ.update(before)


@pytest.fixture
def port():
    """Bound by this test, and refusing connections until `listen`."""
    with socket.socket() as server:
        server.bind(("127.0.0.1", 0))
        yield SimpleNamespace(url=f"http://127.0.0.1:{server.getsockname()[1]}", listen=server.listen)


def log_steps(logger, steps):
    for step in steps:
        logger.log_metrics({"loss": step / 2}, step)


def checkpoints(tmp_path):
    for name in ("best.ckpt", "last.ckpt"):
        (tmp_path / name).write_text(name)
    best, last = str(tmp_path / "best.ckpt"), str(tmp_path / "last.ckpt")
    return SimpleNamespace(best_k_models={best: 1.0}, best_model_path=best, last_model_path=last)


def history(logger, name="loss"):
    return sorted((m.step, m.value) for m in logger.experiment.get_metric_history(logger.run_id, name))


def wandb_records(folder, kind):
    """From the file that `wandb sync` would upload: a 7-byte header, then chunks in blocks of 32 kB."""
    from wandb.proto.wandb_internal_pb2 import Record

    path = min(Path(folder).glob("wandb/offline-run-*/*.wandb"))
    data, at, whole, records = path.read_bytes(), 7, b"", []
    while at < len(data):
        at += -at % 32768 if -at % 32768 < 7 else 0
        _, length, part = struct.unpack_from("<IHB", data, at)
        whole, at = whole + data[at + 7 : at + 7 + length], at + 7 + length
        if part in (1, 4):  # A whole record, or the last part of one.
            records.append(Record.FromString(whole))
            whole = b""
    return [getattr(record, kind) for record in records if record.HasField(kind)]


def wandb_rows(folder):
    return [
        {item.key or item.nested_key[0]: json.loads(item.value_json) for item in row.item}
        for row in wandb_records(folder, "history")
    ]


@pytest.mark.parametrize(("kind", "extra"), [(WandbLogger, "wandb"), (MLFlowLogger, "mlflow")])
def test_a_missing_extra_names_what_to_install(kind, extra, monkeypatch):
    monkeypatch.setitem(sys.modules, extra, None)
    with pytest.raises(ModuleNotFoundError, match=rf'pip install ".\[{extra}\]"'):
        kind()


def test_what_is_left_out_is_refused():
    with pytest.raises(ValueError, match="save_top_k=-1"):
        MLFlowLogger(log_model="all")
    with pytest.raises(ValueError, match=r"logger\.save"):
        MLFlowLogger(synchronous=True)
    with pytest.raises(TypeError, match="Did you mean 'entity'"):
        WandbLogger(entiti="a")


@pytest.mark.parametrize("kind", [WandbLogger, MLFlowLogger])
def test_a_follower_starts_nothing(kind, tmp_path):
    logger = kind(save_dir=tmp_path / "logs")
    logger.follow({"version": "abc"})
    log_steps(logger, [1])
    logger.experiment.log({"a": 1})
    logger.finalize("success")
    assert logger.version == "abc"
    assert not (tmp_path / "logs").exists()


def test_mlflow_gets_points_parameters_checkpoints_and_the_status(tmp_path, capsys):
    stream = random.getstate()
    logger = MLFlowLogger("digits", "first", tags={"a": "b"}, save_dir=tmp_path / "runs", log_model=True)
    logger.log_hyperparams({"optimizer": {"lr": 0.5}})
    logger.log_hyperparams({"optimizer": {"lr": 0.1}, "width": 3})
    log_steps(logger, [1, 2])
    logger.log_metrics({"top@5": torch.tensor(1.0), "../up": 2}, 2)
    logger.after_save_checkpoint(checkpoints(tmp_path))
    clone = pickle.loads(pickle.dumps(logger))
    logger.finalize("success")
    run = logger.experiment.get_run(logger.run_id)
    assert (run.info.run_name, run.info.status, run.data.tags["a"]) == ("first", "FINISHED", "b")
    assert run.data.params == {"optimizer/lr": "0.5", "width": "3"}
    assert run.data.metrics == {"loss": 1, "top_5": 1, "_/up": 2}
    assert history(logger) == [(1, 0.5), (2, 1)]
    uploaded = logger.experiment.list_artifacts(logger.run_id, "checkpoints")
    assert [file.path for file in uploaded] == ["checkpoints/best.ckpt", "checkpoints/last.ckpt"]
    said = capsys.readouterr().err
    assert "'top@5'" in said and "optimizer/lr" in said and "Not sent" not in said
    assert clone.version == logger.version
    assert random.getstate() == stream


@pytest.mark.parametrize("saved_before_the_answer", [False, True])
def test_mlflow_continues_its_run_with_each_point_once(saved_before_the_answer, tmp_path):
    first = MLFlowLogger(save_dir=tmp_path / "runs")
    log_steps(first, [1, 2])
    first.save()
    state = first.state_dict() | ({"run_id": None} if saved_before_the_answer else {})
    log_steps(first, [3, 4])
    first.finalize("interrupted")
    assert first.experiment.get_run(first.run_id).info.status == "KILLED"
    resumed = MLFlowLogger(save_dir=tmp_path / "runs")
    resumed.load_state_dict(state)
    log_steps(resumed, [3, 4, 5])
    resumed.finalize("success")
    assert (resumed.run_id, resumed.version) == (first.run_id, first.version)
    assert history(resumed) == [(step, step / 2) for step in range(1, 6)]


@pytest.mark.parametrize("server", ["refuses", "never answers"])
def test_mlflow_says_what_it_could_not_send_and_a_resume_sends_it(
    server, port, tmp_path, monkeypatch, capsys
):
    for name in ("SHORT_WAIT_SECONDS", "SHORT_OUTAGE", "FIRST_PAUSE"):
        monkeypatch.setattr(sender, name, 0.1)
    if server == "never answers":
        port.listen()
    logger = MLFlowLogger(tracking_uri=port.url)
    log_steps(logger, [1, 2, 3])
    torch.save(logger.state_dict(), tmp_path / "state")
    logger.finalize("success")
    assert "Not sent to MLflow: 1 start notice, 3 points, 1 end notice" in capsys.readouterr().err
    monkeypatch.undo()
    resumed = MLFlowLogger(save_dir=tmp_path / "runs")
    resumed.load_state_dict(torch.load(tmp_path / "state", weights_only=True))
    resumed.open()
    resumed.finalize("success")
    assert history(resumed) == [(1, 0.5), (2, 1), (3, 1.5)]


def test_wandb_gets_each_point_once_with_config_media_and_checkpoints(tmp_path, capsys):
    import wandb

    stream = random.getstate()
    logger = WandbLogger("first", tmp_path, offline=True, project="digits", log_model=True, tags=["a"])
    logger.open()
    assert wandb.run.id == logger.version == pickle.loads(pickle.dumps(logger)).version
    logger.log_hyperparams({"lr": 0.5})
    log_steps(logger, [1])
    state = logger.state_dict()
    log_steps(logger, [2, 3])
    logger.finalize("success")
    logger.load_state_dict(state)
    log_steps(logger, [2, 3, 4])
    logger.log_image("digit", [torch.zeros(1, 4, 4, dtype=torch.uint8)], caption=["zero"])
    logger.after_save_checkpoint(checkpoints(tmp_path))
    logger.finalize("success")
    assert (wandb.run.name, wandb.run.project, wandb.run.config["lr"]) == ("first", "digits", 0.5)
    assert random.getstate() == stream

    (tmp_path / "next").mkdir()
    following = WandbLogger(save_dir=tmp_path / "next", offline=True)
    assert following.experiment.id != logger.version
    following.finalize("failed")
    assert wandb.run is None
    assert following.experiment.id == following.version
    following.finalize("failed")
    wandb.teardown()

    rows = wandb_rows(tmp_path)
    assert [(row["trainer/global_step"], row["loss"]) for row in rows if "loss" in row] == [
        (step, step / 2) for step in range(1, 5)
    ]
    assert "digit" in rows[-1]
    assert ["best" in artifact.aliases for artifact in wandb_records(tmp_path, "artifact")] == [True, False]
    assert [end.exit_code for end in wandb_records(tmp_path / "next", "exit")] == [1]
    assert "Not sent" not in capsys.readouterr().err


def test_wandb_that_is_down_keeps_the_run_on_disk(tmp_path, capsys):
    import wandb

    os.environ["WANDB_API_KEY"] = "0" * 40
    logger = WandbLogger(save_dir=tmp_path, settings={"init_timeout": 0.3})
    log_steps(logger, [1, 2])
    logger.finalize("success")
    wandb.teardown()
    assert "wandb sync" in capsys.readouterr().err
    assert [row["loss"] for row in wandb_rows(tmp_path)] == [0.5, 1]


def test_the_queue_is_bounded_and_a_stuck_service_stalls_nothing(monkeypatch, capsys):
    monkeypatch.setattr(sender, "CAPACITY", 5)
    unstuck, arrived = threading.Event(), []
    queue = sender.Sender(
        "it", lambda kind, items: unstuck.wait() and arrived.extend(items), lambda error: True
    )
    for number in range(8):
        queue.submit("point", number)
    unstuck.set()
    queue.close(30)
    assert arrived == [0, 1, 2, 3, 4]
    assert "Not sent to it: 3 points" in capsys.readouterr().err


def test_an_outage_is_waited_out_and_a_refusal_is_not(monkeypatch, capsys):
    monkeypatch.setattr(sender, "FIRST_PAUSE", 0.001)
    errors, arrived, done = [ValueError("no"), OSError(), OSError()], [], threading.Event()

    def send(kind, items):
        if errors:
            raise errors.pop()
        arrived.extend(items)
        done.set()

    queue = sender.Sender("it", send, lambda error: isinstance(error, OSError))
    queue.submit("file", "refused")
    queue.submit("point", "taken")
    done.wait(30)
    queue.close(30)
    assert arrived == ["taken"]
    assert "Not sent to it: 1 file (ValueError: no)" in capsys.readouterr().err


def test_mlflows_file_store_takes_a_name_that_is_anothers_folder(tmp_path):
    logger = MLFlowLogger(save_dir=tmp_path / "runs")
    for step in (1, 2):
        logger.log_metrics({"loss": step, "loss/kl": 3, "val/f1": 4, "val": 5}, step)
    logger.finalize("success")
    run = logger.experiment.get_run(logger.run_id)
    assert (run.info.status, run.data.metrics) == (
        "FINISHED",
        {"loss": 2, "loss_kl": 3, "val/f1": 4, "val_": 5},
    )


def test_wandb_takes_tags_that_are_not_text_and_keeps_the_values_beside_a_refused_one(tmp_path, capsys):
    import wandb

    with pytest.raises(ValueError, match="64"):
        WandbLogger(offline=True, tags=["x" * 65])
    with pytest.raises(wandb.Error, match="project"):
        WandbLogger(offline=True, project="a/b")
    logger = WandbLogger(7, tmp_path, offline=True, tags=[1], group=2)
    log_steps(logger, [1])
    logger.log_metrics({"loss": 1, "lock": threading.Lock(), 3: float("inf")}, 2)
    log_steps(logger, [3])
    logger.finalize("success")
    assert (wandb.run.name, wandb.run.tags, wandb.run.group) == ("7", ("1",), "2")
    wandb.teardown()
    rows = wandb_rows(tmp_path)
    assert [row["loss"] for row in rows if "loss" in row] == [0.5, 1, 1.5]
    assert [row["3"] for row in rows if "3" in row] == [float("inf")]
    assert "refused 'lock'" in capsys.readouterr().err


def test_wandb_goes_on_after_the_user_has_finished_its_run(tmp_path):
    import wandb

    logger = WandbLogger(save_dir=tmp_path, offline=True)
    log_steps(logger, [1])
    logger.save()
    wandb.finish()
    log_steps(logger, [2])
    logger.save()
    assert (wandb.run.id, wandb.run.summary["loss"]) == (logger.version, 1)
    wandb.finish()
    logger.finalize("success")
    assert wandb.run is None


def test_wandb_in_another_project_starts_a_new_run():
    first, second = (WandbLogger(offline=True, project=name) for name in "ab")
    second.load_state_dict(first.state_dict())
    assert second.version != first.version


def test_a_format_1_state_continues_its_run(tmp_path):
    state = {"version": "0123abcd", "step": 2, "unsent": [(2, 1.0, {"loss": 1.0})], "run_id": None}
    migration.to_format_2({"loggers": [("Mine", {}), ("MLFlowLogger", state)]})
    logger = MLFlowLogger(save_dir=tmp_path / "runs")
    logger.load_state_dict(state)
    logger.open()
    logger.save()
    assert (logger.version, history(logger)) == ("0123abcd", [(2, 1)])
    logger.finalize("success")

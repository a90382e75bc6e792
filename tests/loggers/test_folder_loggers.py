"""The TensorBoard and CSV loggers, read back by TensorBoard's reader and by `csv`."""

import copy
import csv
import io
import os
import pickle
import shutil
import threading
import uuid
from argparse import Namespace
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from enum import Enum
from pathlib import Path

import fsspec
import numpy as np
import psutil
import pytest
import torch
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.backend.event_processing.plugin_event_multiplexer import EventMultiplexer
from tensorboard.plugins.hparams.plugin_data_pb2 import HParamsPluginData
from torch.utils.tensorboard import SummaryWriter

from treadle.loggers import CSVLogger, TensorBoardLogger, events, sender

both = pytest.mark.parametrize("kind", [TensorBoardLogger, CSVLogger])


@pytest.fixture(params=["disk", "url"])
def root(request, tmp_path):
    return str(tmp_path / "logs") if request.param == "disk" else f"memory://{uuid.uuid4().hex}"


def board(folder):
    return EventAccumulator(str(folder), size_guidance={"scalars": 0, "images": 0}).Reload()


def table(logger):
    with fsspec.open(logger.metrics_file_path, "rb") as file:
        return list(csv.DictReader(io.StringIO(file.read().decode(), newline="")))


def curve(logger, name):
    if isinstance(logger, CSVLogger):
        return [(int(row["step"]), float(row[name])) for row in table(logger) if row.get(name)]
    reader = board(logger.log_dir)
    return [(e.step, e.value) for e in reader.Scalars(name)] if name in reader.Tags()["scalars"] else []


def log_steps(logger, steps, name="loss"):
    for step in steps:
        logger.log_metrics({name: step / 2}, step)


def halves(steps):
    return [(step, step / 2) for step in steps]


@both
def test_points_are_read_back(kind, root):
    logger = kind(root, prefix="a")
    for step, value in enumerate(
        [0.5, 2, torch.tensor(1.5, requires_grad=True), np.float32(3), float("inf")]
    ):
        logger.log_metrics({"val/loss": value}, step)
    logger.finalize("success")
    assert logger.log_dir == f"{root}/treadle_logs/version_0"
    assert curve(logger, "a-val/loss") == list(enumerate([0.5, 2, 1.5, 3, float("inf")]))


@both
def test_a_local_point_is_on_disk_at_once(kind, tmp_path):
    logger = kind(tmp_path)
    log_steps(logger, [1, 2])
    assert curve(logger, "loss") == halves([1, 2])
    logger.finalize("success")


@both
def test_asking_for_the_folder_writes_nothing_and_the_answer_holds(kind, tmp_path):
    logger = kind(tmp_path / "logs")
    folder = logger.log_dir
    assert not (tmp_path / "logs").exists()
    os.makedirs(folder)  # As a script does that saves its config there.
    logger.open()
    assert logger.log_dir == folder


@both
def test_runs_that_start_together_get_different_versions(kind, tmp_path):
    (tmp_path / "treadle_logs/version_9").mkdir(parents=True)
    (tmp_path / "treadle_logs/version_best").mkdir()
    loggers = [kind(tmp_path) for _ in range(8)]
    assert {logger.version for logger in loggers} == {10}
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(kind.open, loggers))
    assert sorted(logger.version for logger in loggers) == list(range(10, 18))


def test_versions_are_claimed_behind_a_url_too(root):
    loggers = [CSVLogger(root, name=None) for _ in range(2)]
    assert [logger.version for logger in loggers] == [0, 0]
    assert [logger.open()["version"] for logger in loggers] == [0, 1]
    assert CSVLogger(root, name=None).log_dir == f"{root}/version_2"


@both
def test_a_follower_names_the_same_folder_and_writes_nothing(kind, tmp_path):
    first, other = kind(tmp_path), kind(tmp_path)
    other.follow(first.open())
    before = sorted(tmp_path.rglob("*"))
    other.log_metrics({"a": 1.0}, 0)
    other.log_hyperparams({"lr": 1})
    other.experiment.add_image("a", None)
    other.experiment.config["a"] = 1
    other.finalize("success")
    assert other.log_dir == first.log_dir
    assert sorted(tmp_path.rglob("*")) == before


@both
def test_a_launching_process_leaves_its_folder_to_the_script_that_runs_again(kind, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "environ", dict(os.environ))
    launching, first_process, next_run = (kind(tmp_path) for _ in range(3))
    log_steps(launching, [0])
    launching.hand_over()
    log_steps(first_process, [0, 1])
    first_process.finalize("success")
    assert (first_process.version, next_run.version) == (0, 1)
    assert curve(first_process, "loss") == halves([0, 1])


@both
def test_under_torchrun_only_the_first_process_writes_even_before_a_run(kind, tmp_path, monkeypatch):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    logger = kind(tmp_path / "logs")
    logger.log_hyperparams({"lr": 1})
    log_steps(logger, [1])
    assert not (tmp_path / "logs").exists()


@both
def test_a_resume_drops_what_followed_its_checkpoint_and_spares_a_test(kind, root):
    first = kind(root)
    log_steps(first, [1, 2])
    state = first.state_dict()
    first.log_metrics({"lost": 1.0}, 2)
    log_steps(first, [3, 4])
    first.finalize("failed")
    log_steps(first, [4], "test/loss")
    first.finalize("success")
    for last in (6, 5):  # The first resume dies before it saves.
        resumed = kind(root)
        resumed.load_state_dict(state)
        resumed.open()
        log_steps(resumed, range(3, last + 1))
        resumed.finalize("success")
    assert resumed.log_dir == first.log_dir
    assert curve(resumed, "loss") == halves([1, 2, 3, 4, 5])
    assert curve(resumed, "lost") == []
    assert curve(resumed, "test/loss") == halves([4])


@both
@settings(derandomize=True, max_examples=25, deadline=None, database=None)
@given(actions=st.lists(st.sampled_from(["log", "log", "save", "restart", "again", "test"]), max_size=14))
def test_any_history_of_stops_leaves_each_point_once(kind, tmp_path_factory, actions):
    root = tmp_path_factory.mktemp("history")
    logger, tests = kind(root), 0
    points, saved = 0, (0, logger.state_dict())
    for action in actions:
        if action == "log":
            logger.log_metrics({"loss": points}, points // 2)
            points += 1
        elif action == "save":
            saved = (points, logger.state_dict())
        else:
            logger.finalize("failed")
            if action == "test":
                logger.log_metrics({"test": tests}, 0)
                logger.finalize("success")
                tests += 1
            logger = logger if action == "again" else kind(root)
            points = saved[0]
            logger.load_state_dict(saved[1])
    logger.log_metrics({"end": 1}, 0)
    logger.finalize("success")
    assert curve(logger, "loss") == [(n // 2, n) for n in range(points)]
    assert curve(logger, "test") == [(0, n) for n in range(tests)]


@both
def test_a_resume_works_from_a_moved_folder_and_a_state_that_torch_loaded(kind, tmp_path):
    (tmp_path / "old/treadle_logs/version_3").mkdir(parents=True)
    first = kind(tmp_path / "old")
    first.log_hyperparams({"path": Path("a"), "n": np.int64(3)})
    log_steps(first, [1])
    torch.save(first.state_dict(), tmp_path / "state")
    log_steps(first, [2, 3])
    first.finalize("failed")
    shutil.move(tmp_path / "old", tmp_path / "new")
    resumed = kind(tmp_path / "new")
    resumed.load_state_dict(torch.load(tmp_path / "state", weights_only=True))
    log_steps(resumed, [2])
    resumed.finalize("success")
    assert resumed.log_dir == str(tmp_path / "new/treadle_logs/version_4")
    assert curve(resumed, "loss") == halves([1, 2])


@both
@pytest.mark.parametrize("other", [{"name": "other"}, {"version": "other"}])
def test_a_logger_given_another_folder_leaves_the_old_one_alone(kind, other, tmp_path):
    first = kind(tmp_path)
    state = first.state_dict()
    log_steps(first, [1])
    first.finalize("failed")
    second = kind(tmp_path, **other)
    second.load_state_dict(state)
    assert "other" in Path(second.log_dir).parts
    assert curve(first, "loss") == halves([1])


@both
def test_copies_of_an_open_logger_name_the_same_folder(kind, tmp_path):
    logger = kind(tmp_path)
    log_steps(logger, [1])
    assert logger.experiment
    clone = pickle.loads(pickle.dumps(copy.deepcopy(logger)))
    logger.finalize("success")
    log_steps(clone, [2])
    clone.finalize("success")
    assert curve(logger, "loss") == halves([1, 2])


@both
def test_finalize_leaves_no_thread_or_descriptor(kind, root):
    kept, before = [], (threading.active_count(), psutil.Process().num_fds())
    for _ in range(10):
        kept.append(logger := kind(root))
        log_steps(logger, [1])
        assert logger.experiment
        logger.finalize("success")
    assert threading.active_count() <= before[0]
    assert psutil.Process().num_fds() <= before[1]


@both
def test_a_value_that_is_no_number_is_refused_and_the_log_stays_whole(kind, tmp_path):
    logger = kind(tmp_path)
    with pytest.raises(ValueError, match=r"one number for 'loss'.*shape \[2\]"):
        logger.log_metrics({"loss": torch.ones(2)}, 0)
    log_steps(logger, [1])
    logger.finalize("success")
    assert curve(logger, "loss") == halves([1])


@both
def test_a_store_that_is_down_does_not_end_the_run_and_loses_nothing(kind, monkeypatch, capsys):
    def refuse(*args, **kwargs):
        raise ConnectionError("down")

    monkeypatch.setattr(sender, "FIRST_PAUSE", 0.01)
    logger = kind(f"memory://{uuid.uuid4().hex}")
    log_steps(logger, [1])
    logger.save()
    with monkeypatch.context() as outage:
        outage.setattr(type(fsspec.filesystem("memory")), "pipe_file", refuse)
        log_steps(logger, [200])
        logger.save()
    logger.finalize("success")
    assert "ConnectionError: down" in capsys.readouterr().err
    assert curve(logger, "loss") == halves([1, 200])


class Colour(Enum):
    RED = 1


@dataclass
class Shape:
    width: int


@both
def test_hyperparameters_are_plain_yaml(kind, root):
    logger = kind(root)
    logger.log_hyperparams(Namespace(lr=np.float32(0.5), data=Path("é"), colour=Colour.RED))
    logger.log_hyperparams({"shape": Shape(3), "act": torch.nn.ReLU, "sizes": (1, torch.tensor(2))})
    logger.finalize("success")
    with fsspec.open(f"{logger.log_dir}/hparams.yaml", "rb") as file:
        stored = yaml.safe_load(file)
    assert stored == {
        "lr": 0.5, "data": "é", "colour": "RED", "shape": {"width": 3}, "act": "ReLU", "sizes": [1, 2]
    }  # fmt: skip


def test_csv_adds_a_late_column_and_keeps_formulas_as_text(root):
    logger = CSVLogger(root)
    logger.log_metrics({"loss": -1.5}, 1)
    state = logger.state_dict()
    logger.finalize("interrupted")
    logger = CSVLogger(root)
    logger.load_state_dict(state)
    logger.log_metrics({"=1+1": 2.0, 'a,"b"\n': "@cmd"}, 2)
    logger.log_metrics({"=1+1": 3.0, "late": 0}, 3)
    logger.finalize("success")
    empty = {"'=1+1": "", 'a,"b"\n': "", "late": "", "loss": ""}
    assert table(logger) == [
        empty | {"loss": "-1.5", "step": "1"},
        empty | {"'=1+1": "2.0", 'a,"b"\n': "'@cmd", "step": "2"},
        empty | {"'=1+1": "3.0", "late": "0", "step": "3"},
    ]


def test_csv_drops_a_torn_last_line(tmp_path):
    (tmp_path / "run").mkdir()
    (tmp_path / "run/metrics.csv").write_bytes(b"loss,step\r\n0.5,1\r\n0.7")
    logger = CSVLogger(tmp_path, name=None, version="run")
    log_steps(logger, [2])
    logger.finalize("success")
    assert curve(logger, "loss") == halves([1, 2])


def test_tensorboard_shows_hyperparameters_once(tmp_path):
    logger = TensorBoardLogger(tmp_path)
    for _ in range(2):
        logger.log_hyperparams({"optimizer": {"lr": 0.5}, "act": "relu"})
        logger.finalize("success")
    content = board(logger.log_dir).PluginTagToContent("hparams")["_hparams_/session_start_info"]
    shown = HParamsPluginData.FromString(content).session_start_info.hparams
    assert (shown["optimizer/lr"].number_value, shown["act"].string_value) == (0.5, "relu")
    assert curve(logger, "hp_metric") == [(0, -1)]


def test_tensorboard_takes_the_columns_of_the_hparams_tab(tmp_path):
    logger = TensorBoardLogger(tmp_path, default_hp_metric=False, sub_dir="tb")
    logger.log_hyperparams({"lr": 0.5})
    logger.log_hyperparams({"lr": 0.5}, {"val/acc": 0})
    logger.finalize("success")
    reader = board(tmp_path / "treadle_logs/version_0/tb")
    experiment = HParamsPluginData.FromString(reader.PluginTagToContent("hparams")["_hparams_/experiment"])
    assert [info.name.tag for info in experiment.experiment.metric_infos] == ["val/acc"]
    assert reader.Tags()["scalars"] == ["val/acc"]


def test_a_live_reader_sees_points_and_images_and_both_are_resumed(tmp_path):
    logger = TensorBoardLogger(tmp_path)
    log_steps(logger, [0])
    live = board(logger.log_dir)
    assert isinstance(logger.experiment, SummaryWriter)
    for step in (1, 2):
        state = logger.state_dict()
        logger.experiment.add_image("digit", torch.rand(1, 4, 4), step)
        logger.log_metrics({"loss": 1.0, "pair": {"a": 1.0}}, step)
        live.Reload()
    assert ([e.step for e in live.Scalars("loss")], len(live.Images("digit"))) == ([0, 1, 2], 2)
    logger.finalize("failed")
    logger.load_state_dict(state)
    log_steps(logger, [2])
    logger.finalize("success")
    assert [e.step for e in board(logger.log_dir).Images("digit")] == [1]
    assert [e.step for e in board(f"{logger.log_dir}/pair_a").Scalars("pair")] == [1]


def test_a_long_run_behind_a_url_has_several_files(monkeypatch):
    monkeypatch.setattr(events, "REMOTE_FILE_SIZE", 200)
    logger = TensorBoardLogger(f"memory://{uuid.uuid4().hex}")
    log_steps(logger, range(20))
    logger.finalize("success")
    assert len(fsspec.open_files(f"{logger.log_dir}/events.*")) > 2
    assert curve(logger, "loss") == halves(range(20))


def test_bad_arguments_are_refused_at_once():
    with pytest.raises(TypeError, match="Did you mean 'flush_secs'"):
        TensorBoardLogger("logs", flush_sec=1)
    with pytest.raises(TypeError, match="save_dir must be a path"):
        CSVLogger(None)
    with pytest.raises(ValueError, match="flush_logs_every_n_steps expected a whole number of at least 1"):
        CSVLogger("logs", flush_logs_every_n_steps=0)


def served(multiplexer, folder):
    """What `tensorboard --load_fast=false` shows after its next reload: the scalars of each run and tag."""
    multiplexer.AddRunsFromDirectory(str(folder)).Reload()
    curves = {
        (run, tag): [(event.step, event.tensor_proto.float_val[0]) for event in multiplexer.Tensors(run, tag)]
        for run, tags in multiplexer.PluginRunToTagToContent("scalars").items()
        for tag in tags
    }
    return {key: points for key, points in curves.items() if points}


@settings(max_examples=30)
@given(
    actions=st.lists(
        st.sampled_from(["log", "log", "log", "look", "look", "save", "resume", "resume older", "test"]),
        min_size=6,
        max_size=20,
    )
)
def test_an_open_tensorboard_shows_each_point_once_after_any_history(tmp_path_factory, actions):
    root, live = tmp_path_factory.mktemp("live"), EventMultiplexer()
    logger = TensorBoardLogger(root, None, "run")
    count, tests, saves = 0, [], [(0, logger.state_dict())]
    for action in [*actions, "look", "resume", "log"]:
        if action == "log":  # Two points share each step, and one chart has an axis of its own.
            logger.log_metrics({"loss": count, "pair": {"a": count}}, count // 2)
            logger.experiment.add_scalar("slow", count, count // 5)
            count += 1
        elif action == "look":
            served(live, root)
        elif action == "save":
            saves.append((count, logger.state_dict()))
        else:
            logger.finalize("failed")
            if action == "test":
                tests.append((count // 2, len(tests)))
                logger.log_metrics({"test": tests[-1][1]}, tests[-1][0])
                logger.finalize("success")
            saves = saves[: -1 if action == "resume older" and len(saves) > 1 else None]
            logger, (count, state) = TensorBoardLogger(root, None, "run"), saves[-1]
            logger.load_state_dict(state)
    logger.finalize("success")
    expected = {
        ("run", "loss"): [(n // 2, n) for n in range(count)],
        ("run", "slow"): [(n // 5, n) for n in range(count)],
        ("run/pair_a", "pair"): [(n // 2, n) for n in range(count)],
    } | ({("run", "test"): tests} if tests else {})
    for shown in (served(live, root), served(EventMultiplexer(), root)):
        assert {key: sorted(points) for key, points in shown.items()} == {
            key: sorted(points) for key, points in expected.items()
        }


def test_a_writer_that_the_user_closes_stays_part_of_the_run(tmp_path):
    logger = TensorBoardLogger(tmp_path)
    with logger.experiment as writer:
        writer.add_scalar("loss", 0.5, 1)
    state = logger.state_dict()
    writer.add_scalar("loss", 9, 2)
    logger.load_state_dict(state)
    log_steps(logger, [2])
    logger.finalize("success")
    with writer:
        writer.add_scalar("loss", 1.5, 3)
    assert sorted(curve(logger, "loss")) == halves([1, 2, 3])

"""Any history of fits, stops, forks, reruns and evaluations in one folder: no run disturbs another."""

import os
import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path

import pytest
from checkpoints.experiments import build, contents, make_trainer, weights
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import treadle
from treadle.callbacks import ModelCheckpoint
from treadle.loggers import CSVLogger

EXPERIMENTS = [{}, {"seed": 1}, {"target": 2.0}, {"lr": 0.02}, {"activation": nn.GELU}]
EXAMPLES = int(os.environ.get("TREADLE_EXAMPLES", 25))


@pytest.fixture(autouse=True)
def _no_syncing(monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)


@dataclass
class Run:
    """What the test knows of a run: its twin, which has a folder to itself, does all that it does."""

    experiment: int
    twin_root: str
    steps: int
    files: set
    last: str
    parent: "Run | None"


def trainer_in(root, layout, **options):
    saver = ModelCheckpoint(f"{root}/saves" if layout == "dirpath" else None, monitor="val", save_top_k=2)
    logger = False if layout == "no logger" else CSVLogger(root)
    return make_trainer(root, callbacks=saver, logger=logger, log_every_n_steps=1, max_epochs=99, **options)


def fit(root, layout, experiment, steps, ckpt_path):
    trainer = trainer_in(root, layout, max_steps=steps)
    result = trainer.fit(module := build(**EXPERIMENTS[experiment]), ckpt_path=ckpt_path)
    table = Path(trainer.log_dir, "metrics.csv")
    outcome = weights(module), [dict(epoch) for epoch in result.history], table.exists() and table.read_text()
    return outcome, result.last_checkpoint


def evaluate(root, layout, experiment, alias):
    module = build(**EXPERIMENTS[experiment])
    try:
        return trainer_in(root, layout).test(module, ckpt_path=alias, verbose=False).metrics["test"]
    except FileNotFoundError as error:  # The run stopped before its first validation.
        return "kept no other checkpoint" in str(error)


class History:
    def __init__(self, folder, layout):
        self.folder, self.shared, self.layout = folder, f"{folder}/shared", layout
        self.runs = []  # The newest comes last.

    def newest(self, experiment):
        return next((run for run in reversed(self.runs) if run.experiment == experiment), None)

    def do(self, action, experiment, more_steps, pick):
        before, own = contents(self.shared), self.newest(experiment)
        if action == "fresh" or not self.runs:
            own = self.start(experiment, more_steps + 1, None)
        elif action == "fork":
            parent = self.runs[pick % len(self.runs)]
            # With the parent's own settings, an explicit dirpath would name the parent itself.
            other = (experiment + (experiment == parent.experiment and self.layout == "dirpath")) % len(
                EXPERIMENTS
            )
            own = self.start(other, parent.steps + more_steps + 1, parent)
        elif own is None:
            with pytest.raises(treadle.CheckpointError, match="another experiment"):
                self.resume_or_evaluate(action, Run(experiment, "", 1, set(), "", None), more_steps)
        else:
            self.resume_or_evaluate(action, own, more_steps)
        after = contents(self.shared)
        changed = {path for path, content in before.items() if after.get(path) != content}
        may_change = own.files if own and action in ("fresh", "fork", "rerun") else set()
        assert changed <= may_change
        if own:
            own.files = (own.files | after.keys() - before.keys()) & after.keys()

    def start(self, experiment, steps, parent):
        twin_root = f"{self.folder}/alone{len(self.runs)}"
        found, last = fit(self.shared, self.layout, experiment, steps, parent and parent.last)
        copy = parent and shutil.copy(parent.last, f"{self.folder}/parent.ckpt")
        assert found == fit(twin_root, self.layout, experiment, steps, copy)[0]
        self.runs.append(Run(experiment, twin_root, steps, set(), last, parent))
        return self.runs[-1]

    def resume_or_evaluate(self, action, run, more_steps):
        if action == "rerun":  # With no more steps, it is a finished job that is run again.
            run.steps += more_steps
            found, last = fit(self.shared, self.layout, run.experiment, run.steps, "last")
            assert (found, last) == (
                fit(run.twin_root, self.layout, run.experiment, run.steps, "last")[0],
                run.last,
            )
        elif (
            action == "last" or run.parent is None
        ):  # A fork's best may be a file that its parent has let go.
            found = evaluate(self.shared, self.layout, run.experiment, action)
            assert found == evaluate(run.twin_root, self.layout, run.experiment, action)


actions = st.tuples(
    st.sampled_from(["fresh", "fork", "rerun", "rerun", "best", "last"]),
    st.integers(0, len(EXPERIMENTS) - 1),
    st.integers(0, 7),
    st.integers(0, 9),
)


@settings(max_examples=EXAMPLES)
@given(st.sampled_from(["log folders", "no logger", "dirpath"]), st.lists(actions, min_size=6, max_size=10))
def test_no_run_changes_another_and_each_equals_itself_alone(layout, steps):
    with tempfile.TemporaryDirectory(dir=".") as folder:
        history = History(os.path.realpath(folder), layout)
        for step in steps:
            history.do(*step)

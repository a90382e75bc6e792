"""Subclasses of `ModelCheckpoint` and `EarlyStopping` do what the same subclasses of Lightning's do."""

import os
from pathlib import Path

import lightning.pytorch as lightning
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import treadle
import treadle.callbacks

pytestmark = pytest.mark.filterwarnings("ignore")
SCORES = [5.0, 1.0, 4.0, 2.0, 6.0, 3.0, 7.0, 8.0, 9.0]


class Steps:
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(1, 1)

    def training_step(self, batch, batch_idx):
        return self.layer(batch).sum()

    def validation_step(self, batch, batch_idx):
        self.log("val", SCORES[self.current_epoch], batch_size=1)

    def on_train_epoch_end(self):
        self.log("late", SCORES[self.current_epoch])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def fit(library, callback, **options):
    module = type("Model", (Steps, library.LightningModule if library is lightning else library.Module), {})()
    quiet = {
        "logger": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
        "accelerator": "cpu",
    }
    trainer = library.Trainer(callbacks=[callback], default_root_dir=library.__name__, **quiet | options)
    loader = DataLoader(torch.ones(4, 1), 2)
    trainer.fit(module, loader, loader)
    return trainer


class WarmUp:
    def on_train_epoch_end(self, trainer, module):
        if trainer.current_epoch >= 3:
            super().on_train_epoch_end(trainer, module)

    def on_validation_end(self, trainer, module):
        if trainer.current_epoch >= 3:
            super().on_validation_end(trainer, module)


class LateSteps:
    def on_train_batch_end(self, trainer, *arguments):
        if trainer.global_step > 4:
            super().on_train_batch_end(trainer, *arguments)


class Exporting:
    def on_train_epoch_end(self, trainer, module):
        super().on_train_epoch_end(trainer, module)
        step = torch.load(self.best_model_path, weights_only=False)["global_step"]
        Path(self.dirpath, f"{trainer.current_epoch}-has-{step}").touch()


class Sidecar:
    def _save_checkpoint(self, trainer, filepath):
        super()._save_checkpoint(trainer, filepath)
        Path(f"{filepath}.size").write_text(str(os.path.getsize(filepath)))

    def _remove_checkpoint(self, trainer, filepath):
        super()._remove_checkpoint(trainer, filepath)
        os.remove(f"{filepath}.size")


class Constants:
    FILE_EXTENSION, CHECKPOINT_JOIN_CHAR, CHECKPOINT_EQUALS_CHAR = ".pt", "_", "~"
    CHECKPOINT_NAME_LAST, STARTING_VERSION = "latest", 5


class Skipping:
    def _should_skip_saving_checkpoint(self, trainer):
        return trainer.current_epoch == 1 or super()._should_skip_saving_checkpoint(trainer)


class Threshold:
    def check_monitor_top_k(self, trainer, current=None):
        return current < 3.5 and super().check_monitor_top_k(trainer, current)


class Derived:
    def _monitor_candidates(self, trainer):
        candidates = super()._monitor_candidates(trainer)
        return candidates | {"distance": (candidates["val"] - 4.2).abs()}


class AtStart:
    def on_train_epoch_start(self, trainer, module):
        if trainer.current_epoch == 1:
            self._save_checkpoint(trainer, self.format_checkpoint_name({}, "early"))


class Keeping:
    def _should_remove_checkpoint(self, trainer, previous, current):
        return "epoch=2" not in previous


@pytest.mark.parametrize(
    ("mixin", "arguments", "options"),
    [
        (WarmUp, {"monitor": "val"}, {}),
        (WarmUp, {"monitor": "late"}, {}),
        (WarmUp, {"save_top_k": -1}, {"val_check_interval": 0.5}),
        (WarmUp, {}, {"max_steps": 3}),
        (WarmUp, {}, {"max_steps": 9}),
        (LateSteps, {"every_n_train_steps": 3, "save_top_k": -1}, {}),
        (Exporting, {"monitor": "val"}, {}),
        (Sidecar, {"monitor": "val", "save_top_k": 2}, {}),
        (Constants, {}, {}),
        (Constants, {"filename": "same", "save_top_k": 2, "monitor": "val"}, {}),
        (Skipping, {"monitor": "val"}, {}),
        (Threshold, {"monitor": "val", "save_top_k": -1}, {}),
        (Derived, {"monitor": "distance"}, {}),
        (AtStart, {"monitor": "val"}, {}),
        (Keeping, {}, {}),
    ],
    ids=lambda value: getattr(value, "__name__", str(value)),
)
def test_a_model_checkpoint_keeps_the_same_files(mixin, arguments, options):
    def files(library):
        saver = type("Mine", (mixin, library.callbacks.ModelCheckpoint), {})(**arguments)
        fit(library, saver, max_epochs=6, **options)
        names = {path.name for path in Path(library.__name__).glob("checkpoints/*")}
        return names, os.path.basename(saver.best_model_path)

    (ours, our_best), (theirs, their_best) = files(treadle), files(lightning)
    last = {name for name in ours if name.startswith(("last.", "latest."))}  # Treadle always writes it.
    assert last and (ours - last, our_best) == (theirs, their_best)


def test_a_renamed_last_file_is_found_again():
    def job(epochs):
        saver = type("Mine", (Constants, treadle.callbacks.ModelCheckpoint), {})()
        trainer = treadle.Trainer(max_epochs=epochs, callbacks=saver, enable_progress_bar=False)
        return trainer.fit(type("Model", (Steps, treadle.Module), {})(), [torch.ones(1)], ckpt_path="last")

    assert (
        job(1).last_checkpoint
        == job(2).last_checkpoint
        == os.path.realpath("treadle_logs/version_0/checkpoints/latest.pt")
    )


def test_a_private_method_that_is_never_called_is_refused():
    mine = type("Mine", (treadle.callbacks.ModelCheckpoint,), {"_update_best_and_save": lambda *_: None})
    with pytest.raises(TypeError, match="_update_best_and_save would have no effect"):
        treadle.Trainer(callbacks=mine())


class OwnCheck:
    def on_validation_end(self, trainer, module):
        pass

    def on_train_epoch_end(self, trainer, module):
        if trainer.current_epoch % 2:
            self._run_early_stopping_check(trainer)


class Relative:
    def _evaluate_stopping_criteria(self, current):
        if self.monitor_op(current - self.min_delta, self.best_score):
            self.best_score = current
        return bool(current > 5.5 * self.best_score), "It is far from the best."


class NotYet:
    def _should_skip_check(self, trainer):
        return trainer.current_epoch < 4 or super()._should_skip_check(trainer)


class Reporting:
    def on_train_epoch_end(self, trainer, module):
        super().on_train_epoch_end(trainer, module)
        module.log("waited", float(self.wait_count))


@pytest.mark.parametrize(
    "mixin", [WarmUp, OwnCheck, Relative, NotYet, Reporting], ids=lambda mixin: mixin.__name__
)
@pytest.mark.parametrize("monitor", ["val", "late"])
def test_early_stopping_stops_in_the_same_epoch(mixin, monitor):
    def outcome(library):
        stopping = type("Mine", (mixin, library.callbacks.EarlyStopping), {})(
            monitor, min_delta=0.5, patience=2
        )
        trainer = fit(library, stopping, max_epochs=9, enable_checkpointing=False)
        record = (
            stopping.stopped_epoch,
            stopping.wait_count,
            float(stopping.best_score),
            stopping.stopping_reason.name,
        )
        return trainer.global_step, record, float(trainer.callback_metrics.get("waited", -1))

    assert outcome(treadle) == outcome(lightning)

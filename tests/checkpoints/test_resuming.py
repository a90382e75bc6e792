"""Which file a run takes, what it takes from it, and what it says when it cannot."""

import dataclasses
import multiprocessing
import os
import shutil
from argparse import Namespace
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

import treadle
from treadle.callbacks import ModelCheckpoint
from treadle.checkpoint.manager import PARTS
from treadle.checkpoint.parts import LoopState
from treadle.checkpoint.storage.reading import CheckpointError

QUIET = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
FIXTURE = Path(__file__).with_name("format_1.ckpt")


class Counted(Dataset):
    def __init__(self, size=12):
        self.size, self.reads = size, []

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        self.reads.append(index)
        return torch.tensor([index / 12])


class Steps:
    def __init__(self, rate=0.1, options=None):
        super().__init__()
        self.save_hyperparameters()
        self.layer = nn.Linear(1, 1)
        nn.init.zeros_(self.layer.weight), nn.init.zeros_(self.layer.bias)

    def training_step(self, batch, batch_idx):
        return (self.layer(batch) - 1).square().mean()

    def validation_step(self, batch, batch_idx):
        self.log("distance", abs(self.current_epoch - 1.0), batch_size=1)
        return self.layer.bias.detach()

    test_step = predict_step = validation_step

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), self.hparams.rate, momentum=0.5)
        return [optimizer], [torch.optim.lr_scheduler.LambdaLR(optimizer, lambda epoch: np.cos(epoch / 4))]


class Line(Steps, treadle.Module):
    def predict_step(self, batch):
        return self.layer.bias.detach()


def fit(module=None, loader=None, ckpt_path=None, library=treadle, **options):
    trainer = library.Trainer(**QUIET | options)
    trainer.fit(module or Line(), loader or DataLoader(Counted(), 3), DataLoader([0]), ckpt_path=ckpt_path)
    return trainer


def by_hand(epochs):
    module = Line()
    [optimizer], [scheduler] = module.configure_optimizers()
    for _ in range(epochs):
        for batch in DataLoader(Counted(), 3):
            optimizer.zero_grad()
            module.training_step(batch, 0).backward()
            optimizer.step()
        scheduler.step()
    return module.layer.bias.item()


def test_no_sample_is_read_twice():
    first, second = Counted(), Counted()
    fit(loader=DataLoader(first, 3, shuffle=True), max_steps=3)
    fit(loader=DataLoader(second, 3, shuffle=True), max_epochs=1, ckpt_path="last")
    assert len(second.reads) == 3 and sorted(first.reads + second.reads) == list(range(12))


def test_last_starts_afresh_then_continues_then_has_nothing_to_do(capsys):
    for epochs, message in [(1, "starts afresh"), (3, "Resuming from"), (3, "Nothing is left")]:
        trainer = fit(max_epochs=epochs, ckpt_path="last", logger=True)
        assert message in capsys.readouterr().err
        assert trainer.module.layer.bias.item() == by_hand(epochs)
    assert [path.name for path in Path("treadle_logs").iterdir()] == ["version_0"]


def test_last_refuses_another_experiment_unless_it_is_named():
    fit(max_epochs=1)
    with pytest.raises(
        CheckpointError, match=r"another experiment:\s+rate: 0\.1 in the checkpoint, 0\.2 now"
    ):
        fit(Line(0.2), max_epochs=2, ckpt_path="last")
    assert fit(Line(0.2), max_epochs=2, ckpt_path="checkpoints/last.ckpt").global_step == 8


@pytest.mark.parametrize("entry", ["validate", "test", "predict"])
@pytest.mark.parametrize(
    ("ckpt_path", "epochs"), [("best", 2), ("last", 3), (Path("checkpoints/last.ckpt"), 3)]
)
@pytest.mark.parametrize("same_trainer", [True, False])
def test_every_entry_point_takes_best_last_or_a_path(entry, ckpt_path, epochs, same_trainer):
    trainer = fit(max_epochs=3, callbacks=[ModelCheckpoint(monitor="distance")])
    trainer = trainer if same_trainer else treadle.Trainer(**QUIET)
    result = getattr(trainer, entry)(Line(), DataLoader([0]), ckpt_path=ckpt_path)
    assert result.cat().item() == by_hand(epochs)


def test_fit_goes_on_from_the_best():
    fit(max_epochs=3, callbacks=[ModelCheckpoint(monitor="distance")])
    data = Counted()
    trainer = fit(
        None, DataLoader(data, 3), "best", max_epochs=4, callbacks=[ModelCheckpoint(monitor="distance")]
    )
    assert len(data.reads) == 24 and trainer.module.layer.bias.item() == by_hand(4)


def test_a_file_of_weights_alone_is_a_warm_start():
    fit(max_epochs=2).save_checkpoint("weights.ckpt", weights_only=True)
    module = Line(rate=0.0)
    module.extra, module.strict_loading = nn.Linear(1, 1), False
    assert fit(module, max_epochs=1, ckpt_path="weights.ckpt").global_step == 4
    assert module.layer.bias.item() == by_hand(2)


def test_a_resume_just_before_the_epochs_end_has_the_last_validation():
    class Stop(treadle.Callback):
        def on_validation_end(self, trainer, module):
            trainer.terminate()

    fit(max_epochs=1, callbacks=[Stop()], num_sanity_val_steps=0)
    result = treadle.Trainer(max_epochs=1, **QUIET).fit(
        Line(), DataLoader(Counted(), 3), [0], ckpt_path="last"
    )
    assert result.last_validation.metrics == {"distance": 1}
    assert result.last_validation.cat().item() == by_hand(1)


def test_a_save_from_within_a_hook_resumes_exactly():
    class Save(treadle.Callback):
        def on_train_batch_end(self, trainer, *_):
            trainer.save_checkpoint(f"{trainer.global_step}.ckpt")

        def on_train_epoch_start(self, trainer, module):
            trainer.save_checkpoint(f"start{trainer.current_epoch}.ckpt")

        def on_train_epoch_end(self, trainer, module):
            trainer.save_checkpoint(f"end{trainer.current_epoch}.ckpt")

        def on_validation_end(self, trainer, module):
            trainer.save_checkpoint(f"validated{trainer.global_step}.ckpt")

    def shuffled(**options):
        loader = DataLoader(Counted(), 3, shuffle=True)
        return fit(None, loader, max_epochs=2, enable_checkpointing=False, **options).module.layer.bias.item()

    expected = shuffled(callbacks=[Save()], num_sanity_val_steps=0)
    assert {path.stem: shuffled(ckpt_path=path) for path in Path().glob("*.ckpt")} == dict.fromkeys(
        [*"12345678", "start0", "start1", "end0", "end1", "validated4", "validated8"], expected
    )


def test_torchmetrics_states_are_resumed():
    from torchmetrics import SumMetric

    class Summing(Line):
        def __init__(self):
            super().__init__()
            self.total = SumMetric()

        def training_step(self, batch, batch_idx):
            self.total(batch_idx + 1.0)
            self.log("total", self.total, on_step=False, on_epoch=True)
            return super().training_step(batch, batch_idx)

    fit(Summing(), max_steps=2)
    assert fit(Summing(), max_epochs=1, ckpt_path="last").callback_metrics["total"] == 1 + 2 + 3 + 4


def test_state_whose_class_cannot_be_found_again_is_named():
    @dataclasses.dataclass
    class Note:
        text: object

    class Noting(Line):
        note = Note("fine")

        def on_save_checkpoint(self, checkpoint):
            checkpoint["note"] = self.note

        def on_load_checkpoint(self, checkpoint):
            self.note = checkpoint["note"]

    fit(Noting(), max_steps=1)
    content = torch.load("checkpoints/last.ckpt")
    content["note"]["class"] = "elsewhere:Note"
    torch.save(content, "a.ckpt")
    with pytest.raises(CheckpointError, match=r"a\.ckpt.*elsewhere:Note"):
        fit(Noting(), max_steps=2, ckpt_path="a.ckpt")
    assert Line.load_from_checkpoint("a.ckpt").layer.bias != 0


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("saved_by", ["callback", "save_checkpoint"])
def test_a_file_of_lightnings_is_resumed(saved_by):
    import lightning.pytorch as lightning

    class Theirs(Steps, lightning.LightningModule):
        def __init__(self, rate, options):
            super().__init__(rate, options)

    options = Namespace(root=Path("data"), width=np.int64(3))
    trainer = fit(Theirs(0.1, options), library=lightning, max_epochs=2)
    path = trainer.checkpoint_callback.best_model_path
    if saved_by == "save_checkpoint":
        trainer.save_checkpoint(path := "theirs.ckpt")
    loaded = Line.load_from_checkpoint(path)
    assert loaded.hparams == {"rate": 0.1, "options": options} and loaded.layer.bias.item() == by_hand(2)
    resumed = fit(max_epochs=4, ckpt_path=path)
    assert (resumed.global_step, resumed.module.layer.bias.item()) == (16, by_hand(4))


def test_a_file_of_format_1_is_resumed():
    """It was written by `fit(Line(options=Path("data")), max_steps=6)`. Never write it again."""
    trainer = fit(max_epochs=3, ckpt_path=shutil.copy(FIXTURE, "old.ckpt"))
    assert trainer.global_step == 12 and trainer.module.layer.bias.item() == pytest.approx(by_hand(3))
    assert Line.load_from_checkpoint(FIXTURE).hparams == {"rate": 0.1, "options": Path("data")}


def test_fast_dev_run_tries_the_weights_of_a_finished_run():
    expected = fit(max_epochs=2).module
    trainer = fit(fast_dev_run=4, ckpt_path="last")
    assert trainer.global_step == 4
    assert trainer.module.layer.bias.item() == fit(expected, max_epochs=1).module.layer.bias.item()


def test_a_url_with_a_cache_before_it(tmp_path):
    options = {
        "default_root_dir": f"simplecache::memory://{tmp_path.name}",
        "ckpt_path": "last",
        "logger": True,
    }
    fit(max_epochs=1, **options)
    fit(max_epochs=2, **options)
    assert fit(max_epochs=3, **options).module.layer.bias.item() == by_hand(3)


@pytest.mark.cpu_only  # It trains in a forked process.
def test_a_kill_between_a_saves_two_renames_leaves_no_stray_file():
    def run(**options):
        fit(callbacks=[ModelCheckpoint("saves", every_n_train_steps=1)], ckpt_path="last", **options)

    def killed():
        def replace(source, target, real=os.replace):
            if target.endswith("last.ckpt") and Path("saves/epoch=0-step=3.ckpt").exists():
                os._exit(9)
            real(source, target)

        os.replace = replace
        run(max_epochs=1)

    process = multiprocessing.get_context("fork").Process(target=killed)
    process.start()
    process.join()
    Path("saves/theirs.ckpt").touch()
    run(max_epochs=2)
    assert process.exitcode == 9
    assert sorted(os.listdir("saves")) == ["epoch=1-step=8.ckpt", "last.ckpt", "theirs.ckpt"]


def test_every_stateful_part_of_the_loop_has_a_row_in_the_table():
    class Inspects(treadle.Callback):
        def on_train_start(self, trainer, module):
            self.names = {name for name in vars(trainer._fit.context.rank_state) if not name.startswith("_")}

    fit(max_steps=1, callbacks=[inspects := Inspects()])
    assert inspects.names == {part.name for part in PARTS if isinstance(part, LoopState)}

"""Lists that steps append to, and a hook at the epoch's end reduces, are whole after a resume."""

import os
from collections import defaultdict

import pytest
import torch
from distributed.ranks import on_ranks
from distributed.toys import make_trainer
from toys import Net, loader, trainer

import treadle

BATCHES = [torch.full((2,), value) for value in (1.0, 2.0, 3.0, 4.0)]
OPTIONS = {"max_epochs": 2, "enable_checkpointing": True}


class Collects(treadle.Module):
    """Clears its lists after it has read them."""

    def __init__(self, extra=None):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(()))
        self.extra = extra
        self.reset_training()
        self.reset_validation()

    def reset_training(self):
        self.losses = []

    def reset_validation(self):
        self.outputs, self.by_loader = defaultdict(lambda: []), [[], []]

    def training_step(self, batch):
        loss = self.weight * 0 + batch.mean()
        self.losses.append({"loss": loss, "extra": self.extra})
        return loss

    def validation_step(self, batch):
        self.outputs["values"].append(batch)
        self.by_loader[1].extend(batch.int().tolist())

    def on_train_epoch_end(self):
        self.log("train", torch.stack([output["loss"] for output in self.losses]).mean())
        self.after(self.reset_training)

    def on_validation_epoch_end(self):
        self.log("val", torch.cat(self.outputs["values"]).mean())
        self.log("sum", float(sum(self.by_loader[1])))
        self.after(self.reset_validation)

    def after(self, reset):
        reset()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


class ResetsAtStart(Collects):
    def after(self, reset):
        pass

    def on_train_epoch_start(self):
        self.reset_training()

    def on_validation_epoch_start(self):
        self.reset_validation()


class Counts(treadle.Callback):
    def __init__(self):
        self.seen = []

    def on_validation_batch_end(self, trainer, pl_module, outputs, batch, batch_idx, dataloader_idx=0):
        self.seen.append(batch_idx)

    def on_validation_epoch_end(self, trainer, pl_module):
        pl_module.log("count", float(len(self.seen)))
        self.seen.clear()


def stop_at(hook, *calls):
    made = []

    def stop(trainer, *_, **__):
        if not trainer.sanity_checking:
            made.append(hook)
            if len(made) in calls:
                trainer.terminate()

    return treadle.callbacks.LambdaCallback(**{hook: stop})


def assert_whole(result):
    assert [dict(epoch) for epoch in result.history] == [
        {"train": 2.5, "val": 2.5, "sum": 20, "count": 4}
    ] * 2


@pytest.mark.parametrize("kind", [Collects, ResetsAtStart])
@pytest.mark.parametrize(
    ("hook", "call"),
    [
        ("on_train_batch_end", 6),
        ("on_validation_start", 2),
        ("on_validation_batch_end", 6),
        ("on_validation_end", 2),
    ],
)
def test_the_metrics_cover_the_whole_epoch(kind, hook, call, capsys):
    stopped = trainer(callbacks=[Counts(), stop_at(hook, call)], **OPTIONS).fit(kind(), BATCHES, BATCHES)
    torch.load(stopped.last_checkpoint, weights_only=True)
    resumed = trainer(callbacks=Counts(), **OPTIONS)
    assert_whole(resumed.fit(kind(), BATCHES, BATCHES, ckpt_path=stopped.last_checkpoint))
    assert "not exact" not in capsys.readouterr().err


@pytest.mark.parametrize("hook", ["on_train_batch_end", "on_validation_batch_end"])
def test_two_stops_within_one_epoch(hook):
    path = None
    for calls in ([1], [2], []):
        fitter = trainer(callbacks=[Counts(), stop_at(hook, *calls)], **OPTIONS)
        result = fitter.fit(Collects(), BATCHES, BATCHES, ckpt_path=path)
        path = result.last_checkpoint
    assert_whole(result)


def test_another_fit_has_what_the_hook_cleared_after_the_stop():
    fitter, module = trainer(callbacks=Counts(), max_epochs=2, max_steps=3), Collects()
    fitter.fit(module, BATCHES, BATCHES)
    fitter.max_steps = -1
    assert_whole(fitter.fit(module, BATCHES, BATCHES))


def test_a_validation_that_starts_again_starts_with_empty_lists():
    stop = stop_at("on_validation_batch_end", 2)
    path = trainer(callbacks=stop, **OPTIONS).fit(Collects(), BATCHES, BATCHES).last_checkpoint
    loader = torch.utils.data.DataLoader(torch.cat(BATCHES), 2)
    assert_whole(trainer(callbacks=Counts(), **OPTIONS).fit(Collects(), BATCHES, loader, ckpt_path=path))


def test_large_lists_are_only_in_the_checkpoint_of_a_stop(tmp_path):
    saver = treadle.callbacks.ModelCheckpoint(tmp_path, monitor="val", save_top_k=-1, save_last=True)
    callbacks = [saver, Counts(), stop_at("on_train_batch_end", 7)]
    large = torch.zeros(2**19)
    stopped = trainer(callbacks=callbacks, **OPTIONS).fit(ResetsAtStart(large), BATCHES, BATCHES)
    assert os.path.getsize(stopped.best_checkpoint) < 2**18
    resumed = trainer(callbacks=Counts(), **OPTIONS)
    result = resumed.fit(ResetsAtStart(large), BATCHES, BATCHES, ckpt_path=stopped.last_checkpoint)
    assert_whole(result)
    assert os.path.getsize(result.last_checkpoint) < 2**18


def test_a_list_that_needs_a_pickle_is_named(capsys):
    stop = stop_at("on_train_batch_end", 3)
    path = trainer(callbacks=stop, **OPTIONS).fit(Collects(object()), BATCHES, BATCHES).last_checkpoint
    trainer(**OPTIONS).fit(Collects(object()), BATCHES, BATCHES, ckpt_path=path)
    assert "had appended to module.losses" in capsys.readouterr().err


@on_ranks(2)
def test_each_rank_gets_its_own_lists(size):
    for hook in ("on_train_batch_end", "on_validation_batch_end"):
        read = []

        class Reads(Collects):
            def after(self, reset, read=read):
                read.append(([output["loss"].item() for output in self.losses], self.by_loader[1].copy()))
                reset()

        def fit(*callbacks, hook=hook):
            saver = treadle.callbacks.ModelCheckpoint(hook)
            fitter = make_trainer(max_epochs=1, enable_checkpointing=True, callbacks=[saver, *callbacks])
            loader = torch.utils.data.DataLoader(torch.arange(8.0))
            fitter.fit(Reads(), loader, loader, ckpt_path="last")
            return list(range(fitter.global_rank, 8, size))

        fit(stop_at(hook, 2))
        own = fit()
        assert read[-2:] == [(own, own), (own, [])]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_a_lightning_module_under_the_adapter(tmp_path):
    pl = pytest.importorskip("lightning.pytorch")
    from lightning_adapter.programs import QUIET, Adapter

    methods = {name: value for name, value in vars(Collects).items() if not name.startswith("__")}

    class Lightning(type("Methods", (pl.LightningModule,), methods)):
        def __init__(self):
            super().__init__()
            self.weight, self.extra = torch.nn.Parameter(torch.ones(())), None
            self.reset_training()
            self.reset_validation()

    class Saves(pl.Callback):
        def __init__(self):
            self.paths = []

        def on_train_batch_end(self, trainer, *_):
            if not trainer.sanity_checking:
                self.paths.append(tmp_path / f"{len(self.paths)}.ckpt")
                trainer.save_checkpoint(self.paths[-1])

        on_validation_batch_end = on_train_batch_end

    def fit(path, *callbacks):
        fitter = Adapter(max_epochs=1, logger=False, callbacks=list(callbacks), **QUIET)
        loader = torch.utils.data.DataLoader(torch.cat(BATCHES), 2)
        fitter.fit(Lightning(), loader, loader, ckpt_path=path)
        return {name: value.item() for name, value in fitter.callback_metrics.items()}

    fit(None, saves := Saves())
    assert len(saves.paths) == 8
    for path in saves.paths:
        assert fit(path) == {"train": 2.5, "val": 2.5, "sum": 20}, path.name


def test_a_list_that_no_hook_clears_ends_with_only_its_new_items():
    class Records(Net):
        def __init__(self):
            super().__init__()
            self.seen, self.at_epoch_end = [], None

        def training_step(self, batch, batch_idx):
            self.seen.append(batch_idx)
            return self.loss(batch)

        def on_train_epoch_end(self):
            self.at_epoch_end = tuple(self.seen)

    trainer(max_steps=2, enable_checkpointing=True).fit(Records(), loader())
    trainer(enable_checkpointing=True).fit(resumed := Records(), loader(), ckpt_path="last")
    assert resumed.at_epoch_end == (0, 1, 2, 3, 4)
    assert resumed.seen == [2, 3, 4]

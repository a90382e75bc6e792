"""Both libraries call the same hooks, in the same order, with the same view of the Trainer."""

import inspect

import pytest
import torch
from both_libraries import LIGHTNING, TREADLE, loader, under_both

NOT_HOOKS = {"on_gpu"}
OTHER_HOOKS = {
    *("prepare_data", "setup", "teardown", "transfer_batch_to_device", "backward"),
    *("optimizer_step", "optimizer_zero_grad", "lr_scheduler_step"),
    *(f"configure_{what}" for what in ("model", "callbacks", "optimizers", "gradient_clipping")),
    *(f"{stage}_step" for stage in ("training", "validation", "test", "predict")),
}


def recording(lib, kind, calls, leave_out=()):
    """A subclass of `kind` that records each call of a hook that both libraries have."""
    base = getattr(lib, kind)
    shared = set(dir(getattr(LIGHTNING, kind))) & set(dir(getattr(TREADLE, kind)))
    names = {name for name in shared if name.startswith("on_") or name in OTHER_HOOKS} - NOT_HOOKS

    def hook(name):
        original = getattr(base, name)

        def record(self, *args, **kwargs):
            calls.append(f"{kind}.{name}")
            return original(self, *args, **kwargs)

        record.__signature__ = inspect.signature(original)
        return record

    return type(f"Recording{kind}", (base,), {name: hook(name) for name in names - set(leave_out)})


def hook_order(lib, entry, **flags):
    calls = []

    class Data(recording(lib, "DataModule", calls)):
        def train_dataloader(self):
            calls.append("DataModule.dataloader")
            return loader(16)

        val_dataloader = test_dataloader = predict_dataloader = train_dataloader

    transfer = ("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer")

    class Model(recording(lib, "Classifier", calls, leave_out=transfer)):
        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1)]

    trainer = lib.Trainer(callbacks=[recording(lib, "Callback", calls)()], max_epochs=2, **flags)
    getattr(trainer, entry)(Model(), datamodule=Data())
    return calls


def moved(calls, name, after):
    """`calls`, with each `name` put off until the next `after`."""
    result, waiting = [], []
    for call in calls:
        (waiting if call == name else result).append(call)
        if call == after:
            result, waiting = result + waiting, []
    return result


@pytest.mark.parametrize("entry", ["fit", "validate", "test", "predict"])
def test_the_order_of_hooks(entry):
    theirs, ours = under_both(lambda lib: hook_order(lib, entry))
    if entry == "fit":  # The three differences that docs/porting.md lists.
        theirs = moved(theirs, "Callback.on_sanity_check_start", after="DataModule.dataloader")
        theirs = moved(theirs, "Classifier.optimizer_step", after="Classifier.configure_gradient_clipping")
        theirs = moved(theirs, "Classifier.lr_scheduler_step", after="Classifier.on_train_batch_end")
    assert ours == theirs

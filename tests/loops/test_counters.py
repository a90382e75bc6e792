"""What `current_epoch` and `global_step` are in each hook, and fits that have no first epoch."""

import pytest
import torch
from both_libraries import loader, under_both
from porting.test_same_hooks import recording
from toys import Net, listener, trainer
from toys import loader as toy_loader

import treadle


class Calls(list):
    def append(self, name):
        super().append((name, self.trainer.current_epoch, self.trainer.global_step))


def counters(lib, interval, resumes, **options):
    calls = Calls()

    class Model(recording(lib, "Classifier", calls, leave_out=["on_save_checkpoint"])):
        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1)
            return [optimizer], [{"scheduler": schedule, "interval": interval}]

    path = None
    for epochs in (1, 2) if resumes else (2,):
        calls.clear()
        saver = lib.callbacks.ModelCheckpoint(lib.Module.__name__)
        calls.trainer = lib.Trainer(
            max_epochs=epochs, enable_checkpointing=True, callbacks=[saver], num_sanity_val_steps=0, **options
        )
        calls.trainer.fit(Model(), loader(24), loader(8), ckpt_path=path)
        path = saver.best_model_path
    return sorted(calls)


@pytest.mark.parametrize(
    ("interval", "resumes", "options"),
    [("epoch", False, {}), ("step", False, {"accumulate_grad_batches": 2}), ("step", True, {})],
)
def test_every_hook_sees_lightnings_counters(interval, resumes, options):
    theirs, ours = under_both(lambda lib: counters(lib, interval, resumes, **options))
    assert ours == theirs


def test_another_fit_starts_with_the_counters_that_the_first_left():
    seen = set()
    note = lambda trainer, *_: seen.add((trainer.current_epoch, trainer.global_step))  # noqa: E731
    fitting, model = trainer(callbacks=[listener(setup=note, on_fit_start=note, on_train_start=note)]), Net()
    fitting.fit(model, toy_loader())
    fitting.max_epochs = 2
    fitting.fit(model, toy_loader())
    assert seen == {(0, 0), (1, 5)}


def test_limit_train_batches_0_trains_nothing_as_in_lightning():
    def script(lib):
        calls = []
        fitting = lib.Trainer(max_epochs=2, limit_train_batches=0)
        fitting.fit(recording(lib, "Classifier", calls)(), loader(), loader())
        return calls, fitting.global_step, fitting.current_epoch

    theirs, ours = under_both(script)
    assert ours == theirs


@pytest.mark.parametrize("hook", ["setup", "on_fit_start", "on_sanity_check_end", "on_train_start"])
def test_terminate_epoch_before_the_first_epoch_is_an_error(hook):
    early = listener(**{hook: lambda trainer, *_: treadle.Trainer.terminate_epoch(trainer)})
    with pytest.raises(RuntimeError, match="before the first epoch"):
        trainer(callbacks=[early], num_sanity_val_steps=1).fit(Net(), toy_loader(), toy_loader())
    assert "on_train_epoch_start" not in early.heard


def test_terminate_epoch_outside_a_run_is_an_error():
    idle = trainer(max_steps=1)
    with pytest.raises(RuntimeError, match="no run was under way"):
        idle.terminate_epoch()
    idle.fit(Net(), toy_loader())
    with pytest.raises(RuntimeError, match="no run was under way"):
        idle.terminate_epoch()

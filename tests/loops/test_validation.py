import warnings

import pytest
import torch
from toys import Net, Points, assert_equal, listener, loader, net, trainer

import treadle
from treadle.callbacks import EarlyStopping, ModelCheckpoint


@pytest.mark.parametrize(
    ("options", "steps"),
    [
        ({}, [5, 10]),
        ({"val_check_interval": 2}, [2, 4, 7, 9]),
        ({"val_check_interval": 0.2}, list(range(1, 11))),
        ({"val_check_interval": 3, "check_val_every_n_epoch": None}, [3, 6, 9]),
        ({"check_val_every_n_epoch": 2}, [10]),
        ({"val_check_interval": {"seconds": 0}}, list(range(1, 11))),
        ({"limit_train_batches": 0.5}, [2, 4]),
        ({"limit_val_batches": 0}, []),
        ({"max_steps": 7, "val_check_interval": 2}, [2, 4, 7]),
        ({"val_every_n_steps": 3}, [3, 6, 9]),
        ({"val_every_n_steps": 5}, [5, 10]),
        ({"val_every_n_steps": 7}, [7]),
        ({"val_every_n_steps": 2, "accumulate_grad_batches": 2}, [2, 4, 6]),
        ({"val_every_n_steps": 4, "max_steps": 8}, [4, 8]),
        ({"val_at_start": True}, [0, 5, 10]),
        ({"val_at_start": True, "check_val_every_n_epoch": 2}, [0, 10]),
        ({"val_at_start": True, "val_every_n_steps": 4, "num_sanity_val_steps": None}, [0, 4, 8]),
    ],
)
def test_when_it_validates(options, steps):
    seen = []
    heard = listener(on_validation_start=lambda trainer: seen.append(trainer.global_step))
    trainer(max_epochs=2, callbacks=[heard], **options).fit(Net(), loader(), loader())
    assert seen == steps


@pytest.mark.parametrize("every", [1, 2, 3])
def test_validation_by_steps_follows_updates_of_a_stream_with_short_windows_and_skipped_batches(every):
    class Stream:
        def __iter__(self):
            for batch in loader():
                yield from (batch, None)

    seen = []
    heard = listener(on_validation_start=lambda trainer: seen.append(trainer.global_step))
    options = {"max_epochs": 2, "accumulate_grad_batches": 2, "val_every_n_steps": every}
    trainer(callbacks=[heard], **options).fit(Net(), Stream(), loader())
    assert seen == list(range(every, 7, every))


@pytest.mark.parametrize("other", [{"val_check_interval": 2}, {"check_val_every_n_epoch": 2}])
def test_two_validation_schedules_are_refused(other):
    with pytest.raises(ValueError, match=f"val_every_n_steps and {next(iter(other))} both"):
        trainer(val_every_n_steps=3, **other)


def test_checkpoints_and_early_stopping_follow_a_validation_by_steps():
    model = net(validation_step=lambda self, _: self.log("val", abs(self.global_step - 4.0)))
    callbacks = [ModelCheckpoint(monitor="val"), EarlyStopping("val", patience=2)]
    options = {"max_epochs": 3, "val_every_n_steps": 2, "enable_checkpointing": True}
    run = trainer(callbacks=callbacks, **options).fit(model, loader(), loader())
    assert run.global_step == 8 and run.best_checkpoint.endswith("step=4.ckpt")


def test_the_validation_at_the_start_is_whole_and_logged_and_changes_nothing_after_it():
    def configure_optimizers(self):
        optimizer = Net.configure_optimizers(self)
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, "max", patience=0)
        return {"optimizer": optimizer, "lr_scheduler": plateau, "monitor": "val"}

    def fit(val_at_start):
        model, points = net(0.5, configure_optimizers=configure_optimizers), Points()
        stopping = EarlyStopping("val", mode="max", patience=2)
        fitter = trainer(max_epochs=5, logger=points, callbacks=[stopping], val_at_start=val_at_start)
        run = fitter.fit(model, loader(shuffle=True), loader(12))
        return model, points.of("val"), run.history

    with_it, (first, *later), history = fit(True)
    without, points, plain_history = fit(False)
    assert first == (0, pytest.approx(Net().loss(loader(12).dataset.tensors).item()))
    assert (later, history) == (points, plain_history)
    assert_equal(with_it, without)


@pytest.mark.parametrize("hook", ["on_train_epoch_start", "on_validation_batch_end", "on_validation_end"])
@pytest.mark.parametrize("step", [0, 5])
def test_a_resume_neither_repeats_nor_skips_a_validation_by_steps_or_at_the_start(hook, step):
    options = {"max_epochs": 2, "val_at_start": True, "val_every_n_steps": 5, "enable_checkpointing": True}
    whole, unbroken = Net(0.5), Points()
    trainer(logger=unbroken, **options).fit(whole, loader(shuffle=True), loader())

    stop = listener(**{hook: lambda trainer, *_: trainer.global_step == step and trainer.terminate()})
    points = Points()
    stopped = trainer(logger=points, callbacks=[stop], default_root_dir="stopped", **options)
    path = stopped.fit(Net(0.5), loader(shuffle=True), loader()).last_checkpoint
    resumed = Net(0.5)
    trainer(logger=points, **options).fit(resumed, loader(shuffle=True), loader(), ckpt_path=path)
    assert points.of("val") == unbroken.of("val")
    assert_equal(resumed, whole)


def test_the_sanity_check_runs_two_batches_and_leaves_no_value():
    seen = []
    heard = listener(
        on_validation_batch_end=lambda trainer, *_: seen.append(trainer.sanity_checking),
        on_train_start=lambda trainer: seen.append(trainer.callback_metrics),
    )
    trainer(num_sanity_val_steps=None, limit_val_batches=3, callbacks=[heard]).fit(Net(), loader(), loader())
    assert seen == [True, True, {}, False, False, False]


def test_a_submodule_in_eval_mode_stays_so():
    modes = []
    model = net(on_train_batch_start=lambda self, *_: modes.append((self.training, self.layers[2].training)))
    model.layers[2].eval()
    trainer(max_epochs=2, num_sanity_val_steps=1).fit(model, loader(4), loader(4))
    assert modes == [(True, False)] * 2


def test_a_model_wholly_in_eval_mode_gets_a_warning():
    with pytest.warns(treadle.TreadleWarning, match="eval mode"):
        trainer().fit(Net().eval(), loader())


def test_a_trainable_submodule_in_eval_mode_gets_one_warning_and_a_frozen_one_none():
    model = Net()
    model.layers.eval()
    with pytest.warns(treadle.TreadleWarning, match="^layers will train in eval mode") as caught:
        trainer(max_epochs=2).fit(model, loader())
    assert len(caught) == 1
    model.train().layers[0].eval().requires_grad_(False)
    with warnings.catch_warnings(action="error"):
        trainer().fit(model, loader())


def test_a_validation_step_can_turn_gradients_on():
    def step(self, batch):
        assert not torch.is_grad_enabled()
        with torch.enable_grad():
            inputs = batch[0].clone().requires_grad_()
            return torch.autograd.grad(inputs.square().sum(), inputs)[0]

    result = trainer(inference_mode=False).validate(net(validation_step=step), loader())
    assert torch.equal(result.cat(), 2 * loader().dataset.tensors[0])


def test_a_tensor_cached_in_the_sanity_check_does_not_break_training():
    def loss(self, batch):
        self.scale = getattr(self, "scale", torch.ones(()))
        return Net.loss(self, batch) * self.scale

    assert trainer(num_sanity_val_steps=1).fit(net(loss=loss), loader(), loader()).global_step == 5


def test_the_order_at_an_epochs_end():
    order = []

    def reader(self, result):
        order.append(("reader", sorted(result.metrics)))
        self.log("a", 1.0)

    def hook(self):
        order.append(("hook", sorted(self.trainer.callback_metrics)))
        self.log("b", 2.0)

    heard = listener(
        on_epoch_result=lambda _, result: order.append(("result", sorted(result.metrics))),
        on_monitor=lambda trainer: order.append(("monitor", trainer.monitor("b").value)),
    )
    model = net(validation_epoch_end=reader, on_validation_epoch_end=hook)
    run = trainer(callbacks=[heard]).fit(model, loader(), loader())
    assert order[:4] == [
        ("reader", ["val"]),
        ("hook", ["a", "val"]),
        ("result", ["a", "b", "val"]),
        ("monitor", 2.0),
    ]
    assert sorted(run.last_validation.metrics) == sorted(run.history[0]) == ["a", "b", "val"]

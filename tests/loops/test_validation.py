import pytest
import torch
from toys import Net, listener, loader, net, trainer

import treadle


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
    ],
)
def test_when_it_validates(options, steps):
    seen = []
    heard = listener(on_validation_start=lambda trainer: seen.append(trainer.global_step))
    trainer(max_epochs=2, callbacks=[heard], **options).fit(Net(), loader(), loader())
    assert seen == steps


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

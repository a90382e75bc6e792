"""The paths that only a GPU takes."""

import contextlib
import math
from functools import partial
from unittest import mock

import pytest
import torch
from torch.optim import SGD, Adagrad, Adam
from torch.utils.data import DataLoader, TensorDataset
from toys import Net, Points, assert_close, assert_equal, batches, by_hand, listener, loader, net, trainer

import treadle

pytestmark = pytest.mark.cuda


def on_gpu(data):
    return ([part.cuda() for part in batch] for batch in data)


@pytest.mark.parametrize("options", [{}, {"pin_memory": True}, {"pin_memory": True, "num_workers": 2}])
@pytest.mark.parametrize("adam", [False, True])
def test_equal_to_the_plain_loop(adam, options):
    model = net(
        0.3, configure_optimizers=lambda self: Adam(self.parameters()) if adam else SGD(self.parameters())
    )
    trainer(max_epochs=2, num_sanity_val_steps=2).fit(model, loader(shuffle=True, **options), loader())
    expected = Net(0.3).cuda()
    optimizer = Adam(expected.parameters(), fused=True) if adam else SGD(expected.parameters())
    for _ in range(2):
        by_hand(expected, on_gpu(loader(shuffle=True, **options)), optimizer)
    assert model.device.type == "cpu"
    assert_equal(model, expected.cpu())


@pytest.mark.parametrize(
    "make",
    [
        partial(SGD, lr=0.1, momentum=0.9),
        Adam,
        partial(Adam, fused=True),
        partial(Adam, foreach=True),
        Adagrad,  # Its constructor makes its state.
        partial(Adagrad, fused=True),  # Its step counts must move too.
    ],
    ids=["momentum", "adam", "fused adam", "foreach adam", "adagrad", "fused adagrad"],
)
@pytest.mark.parametrize("accelerators", [("gpu", "gpu"), ("cpu", "gpu", "cpu")], ids="-".join)
def test_an_optimizer_made_in_the_constructor_trains_under_one_trainer_after_another(make, accelerators):
    model = net(configure_optimizers=lambda self: self.optimizer)
    model.optimizer = make(model.parameters())
    for accelerator in accelerators:
        trainer(accelerator=accelerator).fit(model, loader())
        assert all(value.is_cpu for state in model.optimizer.state.values() for value in state.values())
    expected = Net()
    assert_close(model, by_hand(expected, loader(), make(expected.parameters()), epochs=len(accelerators)))


@contextlib.contextmanager
def waiting_forbidden():
    torch.cuda.set_sync_debug_mode("error")
    try:  # That mode does not see a wait for an event.
        with mock.patch.object(torch.cuda.Event, "synchronize", lambda event: event.query() or 1 / 0):
            yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_nothing_in_the_loop_waits_for_the_device(precision):
    def step(self, batch):
        loss = self.loss(batch)
        self.log("loss", loss, on_epoch=True, prog_bar=True, batch_size=(batch[1] > -9).sum())
        return {"loss": loss, "loss_weight": len(batch[1]), "predictions": self.layers(batch[0])}

    def guard(trainer, outputs, batch, batch_idx):
        if batch_idx == 3:
            stack.enter_context(waiting_forbidden())
        elif batch_idx == 290:
            stack.close()

    model, logger = (
        net(training_step=step, configure_optimizers=lambda self: Adam(self.parameters())),
        Points(),
    )
    options = {
        "accumulate_grad_batches": 2,
        "gradient_clip_val": 1.0,
        "log_every_n_steps": 5,
        "precision": precision,
    }
    with contextlib.ExitStack() as stack:
        fitting = trainer(
            logger=logger, enable_progress_bar=True, callbacks=[listener(on_train_batch_end=guard)], **options
        )
        run = fitting.fit(model, loader(1200))
    losses = run.last_epoch.stack("loss").double()
    assert run.metrics["loss_epoch"] == pytest.approx(losses.mean().item())
    assert logger.of("loss_step") == [
        (s, pytest.approx(losses[2 * s - 2 : 2 * s].mean().item())) for s in range(5, 151, 5)
    ]


def test_values_are_those_at_the_time_though_the_host_runs_ahead():
    def step(self, batch):
        torch.cuda._sleep(2_000_000)
        self.buffer += batch[0].mean()
        self.log("sum", self.buffer[0], reduce_fx="sum")
        return self.buffer

    model = net(validation_step=step)
    model.register_buffer("buffer", torch.zeros(2**18))
    inputs = torch.arange(60.0).view(-1, 1).expand(60, 2**18).contiguous()
    result = trainer(output_memory=2**22).validate(
        model, DataLoader(TensorDataset(inputs), 1, pin_memory=True)
    )
    expected = torch.arange(60.0).cumsum(0)
    assert torch.equal(result.stack(), expected.view(-1, 1).expand(60, 2**18))
    assert result.metrics["sum"] == expected.sum()


def test_a_weight_on_the_device_gives_the_large_batchs_gradient():
    model = net(
        training_step=lambda self, batch: {"loss": self.loss(batch), "loss_weight": batch[1].isfinite().sum()}
    )
    trainer(accumulate_grad_batches=3).fit(model, batches(8, 8, 2))
    assert_close(model, by_hand(Net(), batches(18)))


def test_a_mean_over_nothing_on_the_device_leaves_the_gradients_alone():
    def step(self, batch, batch_idx):
        count = batch[1].isfinite().sum() * batch_idx
        return {"loss": self.loss(batch) * count / count, "loss_weight": count}

    model = net(training_step=step)
    trainer(accumulate_grad_batches=2).fit(model, batches(8, 8))
    assert_close(model, by_hand(Net(), batches(8, 8)[1:]))


@pytest.mark.real_gpu  # It is cuDNN that keeps a seed of its own.
def test_validation_does_not_reseed_a_recurrent_layers_dropout():
    def fitted(*validation):
        model = net(loss=lambda self, batch: self.layers(batch[0])[0].square().mean())
        model.layers = torch.nn.LSTM(4, 4, num_layers=2, dropout=0.5)
        trainer(max_epochs=2).fit(model, loader(), *validation)
        return model

    assert_equal(fitted(loader()), fitted())


def test_a_nan_loss_is_named_and_fp16_skips_it():
    model = net(training_step=lambda self, batch, index: self.loss(batch) * (math.nan if index == 3 else 1))
    with pytest.warns(treadle.TreadleWarning, match="nan at global step 3"):
        trainer(precision="16-mixed").fit(model, loader())
    assert all(parameter.isfinite().all() for parameter in model.parameters())


@pytest.mark.parametrize("fresh", [False, True])
@pytest.mark.parametrize("hook", ["on_train_batch_end", "on_validation_batch_end"])
def test_a_resume_is_exact(hook, fresh):
    def start(*callbacks):
        model = net(0.3, configure_optimizers=lambda self: Adam(self.parameters()))
        options = {"accumulate_grad_batches": 2, "val_check_interval": 3, "enable_checkpointing": True}
        return model, trainer(max_epochs=2, callbacks=list(callbacks), **options)

    data = loader(shuffle=True), loader()
    stop = listener(**{hook: lambda trainer, *_: stop.heard.count(hook) == 3 and trainer.terminate()})
    model, fitting = start(stop)
    path = fitting.fit(model, *data).last_checkpoint
    if fresh:
        model, fitting = start()
    resumed = fitting.fit(model, *data, ckpt_path=path if fresh else None)
    expected, unbroken = start()
    assert unbroken.fit(expected, *data).history == resumed.history
    assert_equal(model, expected)


@pytest.mark.parametrize("make", [Adam, Adagrad, partial(Adam, fused=True)], ids=["adam", "adagrad", "fused"])
@pytest.mark.parametrize(("first", "second"), [("gpu", "cpu"), ("cpu", "gpu")])
def test_a_run_resumes_on_another_kind_of_device_with_gradients_half_accumulated(first, second, make):
    def fit(accelerator, *callbacks, ckpt_path=None):
        model = net(configure_optimizers=lambda self: make(self.parameters()))
        options = {"max_epochs": 2, "accumulate_grad_batches": 2, "enable_checkpointing": True}
        fitting = trainer(accelerator=accelerator, callbacks=list(callbacks), **options)
        return model, fitting.fit(model, loader(shuffle=True), ckpt_path=ckpt_path)

    stop = listener(
        on_train_batch_end=lambda trainer, outputs, batch, index: index == 2 and trainer.terminate()
    )
    _, stopped = fit(first, stop)
    resumed, _ = fit(second, ckpt_path=stopped.last_checkpoint)
    unbroken, _ = fit("cpu")
    assert stopped.global_step == 1
    assert_close(resumed, unbroken)

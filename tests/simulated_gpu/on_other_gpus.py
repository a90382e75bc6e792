"""Treadle on a simulated "mps" or "xpu". `test_other_gpus.py` runs this file once for each.

Neither has float64, and the first refuses pinned memory and non-blocking copies.
"""

import pytest
import torch
import torch._dynamo  # Or each forked rank would import it anew, for its optimizer.
from torch.optim import Adagrad, Adam
from torch.optim.lr_scheduler import ReduceLROnPlateau
from torch.utils.data import DataLoader, TensorDataset
from toys import Net, Points, assert_close, assert_equal, by_hand, listener, loader, net, trainer

import treadle
from simulated_gpu import library
from treadle import accelerator, callbacks

KIND = library.kind()


def on_device(data):
    return ([part.to(KIND) for part in batch] for batch in data)


@pytest.mark.skipif(KIND == "mps", reason="it has no collectives")
def test_two_ranks_ask_for_xccl_and_train_as_one_process():  # First, while this process can still fork.
    def check(trainer):
        assert trainer.module.device == torch.device("xpu", trainer.global_rank)
        assert "xpu:xccl" in torch.distributed.get_backend()

    model = net(
        training_step=lambda self, batch: {"loss": self.loss(batch), "loss_weight": batch[1].isfinite().sum()}
    )
    options = {"devices": 2, "strategy": "ddp_fork", "callbacks": listener(on_train_start=check)}
    trainer(accelerator=KIND, accumulate_grad_batches=2, **options).fit(model, loader(22, 2))
    assert_close(model, by_hand(Net(), loader(22, 8)))


def test_the_device_has_no_float64():
    values = torch.ones(2, device=KIND)
    for widen in (values.double, lambda: values.sum(dtype=torch.float64)):
        with pytest.raises(TypeError, match="float64"):
            widen()


def test_auto_mentions_it_once_and_gpu_chooses_it(capsys):
    accelerator._mention_unused.cache_clear()
    assert [trainer().strategy.root_device.type for _ in range(2)] == ["cpu", "cpu"]
    assert capsys.readouterr().err.count(f'accelerator="{KIND}"') == 1
    assert trainer(accelerator="gpu").strategy.root_device == torch.device(KIND, 0)


def test_what_it_lacks_is_refused_at_once():
    with pytest.raises(ValueError, match=r"64-true.*float64"):
        trainer(accelerator=KIND, precision="64-true")
    for arguments in ({"devices": 2}, {"strategy": "ddp"}) if KIND == "mps" else ():
        with pytest.raises(ValueError, match="one process"):
            trainer(accelerator=KIND, **arguments)


@pytest.mark.parametrize("make", [Adam, Adagrad])
@pytest.mark.filterwarnings("ignore:.*pin_memory")
def test_equal_to_the_plain_loop_with_an_optimizer_from_the_constructor(make):
    model = net(0.3, configure_optimizers=lambda self: self.optimizer)
    model.optimizer = make(model.parameters())
    for _ in range(2):
        trainer(accelerator=KIND, devices=1).fit(model, loader(pin_memory=True), loader())
    expected = Net(0.3).to(KIND)
    optimizer = make(expected.parameters())
    for _ in range(2):
        by_hand(expected, on_device(loader()), optimizer)
    assert_equal(model, expected.cpu())


def test_logging_results_metrics_clipping_and_callbacks_give_the_cpus_values():
    from torchmetrics import MeanSquaredError

    def step(self, batch):
        loss, predictions = self.loss(batch), self.layers(batch[0])
        self.error(predictions.flatten(), batch[1].flatten())
        self.log_dict({"loss": loss, "error": self.error, "number": 0.1}, on_epoch=True, prog_bar=True)
        self.log("most", loss, on_epoch=True, reduce_fx="max", batch_size=batch[1].isfinite().sum())
        self.log("median", loss, on_step=False, on_epoch=True, reduce_fx=torch.median)
        return {"loss": loss, "loss_weight": batch[1].isfinite().sum(), "predictions": predictions}

    def optimizers(self):
        optimizer = Adam(self.parameters())
        return {"optimizer": optimizer, "lr_scheduler": ReduceLROnPlateau(optimizer), "monitor": "median"}

    def fit(kind):
        model, logger = net(training_step=step, configure_optimizers=optimizers), Points()
        model.error = MeanSquaredError()
        watchers = [
            callbacks.ModelCheckpoint(monitor="median"),
            callbacks.EarlyStopping("median"),
            callbacks.TerminateOnNaN(),
            callbacks.EMAWeightAveraging(),
            callbacks.DeviceStatsMonitor(cpu_stats=False),
        ]
        options = {"accumulate_grad_batches": 2, "gradient_clip_val": 0.1, "log_every_n_steps": 1}
        options |= {"max_epochs": 2, "enable_checkpointing": True, "enable_progress_bar": True}
        fitting = trainer(accelerator=kind, devices=1, logger=logger, callbacks=watchers, **options)
        return model, logger, fitting.fit(model, loader(), loader())

    (model, logger, run), (expected, expected_logger, expected_run) = fit(KIND), fit("cpu")
    assert_close(model, expected)
    assert run.history[-1] == pytest.approx(expected_run.history[-1])
    assert dict(logger.of("loss_step")) == pytest.approx(dict(expected_logger.of("loss_step")))
    torch.testing.assert_close(run.last_epoch.cat("predictions"), expected_run.last_epoch.cat("predictions"))
    assert all(tensor.is_cpu for tensor in torch.load(run.best_checkpoint)["state_dict"].values())


@pytest.mark.parametrize("precision", ["32-true", "16-true", "bf16-mixed", "16-mixed"])
def test_a_resume_is_exact(precision):
    if (KIND, precision) == ("xpu", "16-mixed"):  # torch's loss scaler divides in float64.
        with pytest.raises(ValueError, match="bf16-mixed"):
            trainer(accelerator=KIND, precision=precision)
        return

    def fit(*stops, ckpt_path=None):
        model = net(0.3)
        options = {"max_epochs": 2, "accumulate_grad_batches": 2, "enable_checkpointing": True}
        fitting = trainer(accelerator=KIND, devices=1, precision=precision, callbacks=list(stops), **options)
        return model, fitting.fit(model, loader(shuffle=True), loader(), ckpt_path=ckpt_path)

    _, stopped = fit(listener(on_train_batch_end=lambda trainer, _, __, n: n == 2 and trainer.terminate()))
    assert_equal(fit(ckpt_path=stopped.last_checkpoint)[0], fit()[0])


@pytest.mark.filterwarnings("ignore::treadle.TreadleWarning")
def test_a_float64_run_goes_on_in_float32_with_gradients_half_accumulated():
    def fit(kind, precision, *stops, ckpt_path=None):
        model = net(configure_optimizers=lambda self: Adam(self.parameters()))
        options = {"accumulate_grad_batches": 2, "enable_checkpointing": True, "callbacks": list(stops)}
        fitting = trainer(accelerator=kind, devices=1, precision=precision, **options)
        return model, fitting.fit(model, loader(), ckpt_path=ckpt_path)

    stop = listener(on_train_batch_end=lambda trainer, _, __, n: n == 2 and trainer.terminate())
    _, stopped = fit("cpu", "64-true", stop)
    assert_close(fit(KIND, "32-true", ckpt_path=stopped.last_checkpoint)[0], fit("cpu", "32-true")[0])


def test_batches_of_float64_and_data_on_the_device():
    model = net(predict_step=lambda self, batch: batch[0])
    values, predicting = torch.arange(6.0), trainer(accelerator=KIND, devices=1)
    with pytest.warns(treadle.TreadleWarning, match="float64"):
        assert torch.equal(
            predicting.predict(model, DataLoader(TensorDataset(values.double()), 4)).cat(), values
        )
    assert torch.equal(predicting.predict(model, DataLoader(TensorDataset(values.to(KIND)), 4)).cat(), values)

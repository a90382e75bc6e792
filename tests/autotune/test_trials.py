"""What autotune keeps and passes over, and that its trials leave no trace."""

import math
import os
import signal
from pathlib import Path

import pytest
import torch
import toys
from autotune_toys import ConvNet, Images, fastest_with, images
from torchmetrics import MeanMetric

import treadle
from treadle.autotune import Tuning, autotuner, search
from treadle.callbacks import ModelCheckpoint


def fit(module, data=None, val=None, ckpt_path=None, **options):
    trainer = toys.trainer(**{"max_epochs": 2, "autotune": True} | options)
    trainer.fit(module, images() if data is None else data, val, ckpt_path=ckpt_path)
    return trainer


@pytest.fixture
def two_threads():
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(1)


class Busy(ConvNet):
    """It leaves every trace that a module can."""

    def __init__(self):
        super().__init__()
        self.mean, self.generator, self.steps = MeanMetric(), torch.Generator(), 0

    def training_step(self, batch, batch_idx):
        batch[0].add_(torch.rand((), generator=self.generator).item())
        loss = super().training_step(batch, batch_idx)
        self.steps += 1
        self.mean(loss)
        self.log("mean", self.mean, on_epoch=True)
        self.logger.log_metrics({"direct": self.steps}, self.global_step)
        print("step")
        return loss

    def on_train_end(self):
        with open("ends", "a") as file:
            file.write("end")

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        schedule = torch.optim.lr_scheduler.LinearLR(
            optimizer, total_iters=self.trainer.estimated_stepping_batches
        )
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


@pytest.mark.parametrize("accumulate", [1, 4])
def test_trials_leave_no_trace(accumulate, capsys):
    def run(autotune):
        module, points, callback = Busy(), toys.Points(), toys.listener()
        options = {"logger": points, "callbacks": callback, "accumulate_grad_batches": accumulate}
        fit(module, images(Images(noise=1)), images(), autotune=autotune, log_every_n_steps=1, **options)
        printed = capsys.readouterr().out
        return module, (points.points, callback.heard, module.seen, printed, torch.rand(()).item())

    with fastest_with(workers=-1) as tried:
        tuned, traces = run(True)
    plain, expected = run(False)
    assert {Tuning(), Tuning(channels_last=True), Tuning(workers=1)} <= set(tried)
    toys.assert_equal(tuned, plain)
    assert traces == expected
    assert Path("ends").read_text() == "endend"
    assert os.listdir() == ["ends"]


def test_an_iterator_loses_no_batch():
    module = ConvNet()
    with fastest_with(channels_last=True):
        trainer = fit(module, iter(images(shuffle=False)), max_epochs=1)
    assert trainer.tuning == Tuning(channels_last=True)
    assert module.seen == list(range(48))


def test_channels_last_gives_the_same_weights_and_stays_within_the_training_step(capsys):
    tuned, plain = ConvNet(), ConvNet()
    with fastest_with(channels_last=True):
        fit(tuned, val=images())
    treadle.seed_everything(0)
    ConvNet()
    fit(plain, val=images(), autotune=False)
    assert set(tuned.layouts[5:]) == {(True, True), (False, False)}
    assert all(parameter.is_contiguous() for parameter in tuned.parameters())
    torch.testing.assert_close(tuned.state_dict(), plain.state_dict(), rtol=1e-4, atol=1e-5)
    assert "autotune: channels-last, 2.00x as fast" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda features: features * (1 + features.is_contiguous()), "its loss or gradients differ"),
        (lambda features: features if features.is_contiguous() else 1 / 0, "ZeroDivisionError"),
        (lambda features: features * (1 if features.is_contiguous() else math.nan), "differ by inf"),
    ],
)
def test_a_candidate_that_fails_or_computes_something_else_is_passed_over(change, reason, capsys):
    module = ConvNet()
    module.features.register_forward_hook(lambda _layer, _inputs, output: change(output))
    with fastest_with(channels_last=True):
        assert fit(module).tuning == Tuning()
    assert reason in capsys.readouterr().err


def test_channels_last_reaches_no_callback_and_survives_freezing():
    class ReturnsImages(ConvNet):
        def training_step(self, batch, batch_idx):
            self.features.requires_grad_(self.global_step < 12)
            return {"loss": self.loss(batch), "images": self.features(batch[0])}

    sizes = []
    callback = toys.listener(
        on_train_batch_end=lambda _, outputs, *__: sizes.append(len(outputs["images"].view(-1)))
    )
    with fastest_with(channels_last=True):
        assert fit(ReturnsImages(), callbacks=callback).tuning == Tuning(channels_last=True)
    assert sizes == [256] * 24


def test_a_loss_that_begins_after_step_0_is_compared_too():
    class WarmsUp(ConvNet):
        def training_step(self, batch, batch_idx):
            return self.loss(batch) * (1 + self.global_step * self.layouts[-1][1])

    with fastest_with(channels_last=True):
        assert fit(WarmsUp()).tuning == Tuning()


def test_a_network_that_amplifies_rounding_is_not_mistaken_for_another_step(monkeypatch):
    module = ConvNet()
    module.features.register_forward_hook(lambda _layer, _inputs, output: torch.sin(1e5 * output))
    module.configure_optimizers = lambda: torch.optim.SGD(module.parameters(), 0)
    rounding_errors, tolerance = [], search.tolerance
    monkeypatch.setattr(
        search, "tolerance", lambda *given: rounding_errors.extend(given[1:]) or tolerance(*given)
    )
    with fastest_with(channels_last=True):
        assert fit(module, max_epochs=1).tuning == Tuning(channels_last=True)
    assert rounding_errors[0] > 1e-3


class Manual(ConvNet):
    automatic_optimization = False
    scale = staticmethod(lambda is_channels_last: 1)

    def training_step(self, batch, batch_idx):
        self.manual_backward(self.loss(batch) * self.scale(self.layouts[-1][1]))
        self.optimizers().step()
        self.optimizers().zero_grad()


def test_in_manual_mode_the_gradients_are_compared_before_the_step_clears_them():
    other = Manual()
    other.scale = lambda is_channels_last: 1 + is_channels_last
    with fastest_with(channels_last=True):
        assert fit(Manual()).tuning == Tuning(channels_last=True)
        assert fit(other).tuning == Tuning()


def with_optimizer_from_outside():
    class Outside(ConvNet):
        def configure_optimizers(self):
            return [optimizer], [torch.optim.lr_scheduler.LambdaLR(optimizer, lambda epoch: 1 + epoch)]

    module = Outside()
    optimizer = torch.optim.SGD(module.parameters(), 0.01)
    return module, images(Images(12))


class DrawsFromGenerator(ConvNet):
    def __init__(self):
        super().__init__()
        self.weights = (1 / number for number in range(1, 100))

    def training_step(self, batch, batch_idx):
        return self.loss(batch) * next(self.weights)


class DrawsFromLoader(ConvNet):
    def training_step(self, batch, batch_idx):
        self.trainer.train_dataloader.dataset.images[0] += 1
        return self.loss(batch)


@pytest.mark.parametrize(
    "make",
    [with_optimizer_from_outside, lambda: (DrawsFromGenerator(), None), lambda: (DrawsFromLoader(), None)],
)
def test_a_module_whose_copy_would_change_the_real_fit_is_not_tried(make, capsys):
    def run(autotune):
        module, data = make()
        fit(module, data, autotune=autotune, max_epochs=3)
        return module

    with fastest_with(channels_last=True):
        toys.assert_equal(run(True), run(False))
    assert "only the loader is tuned" in capsys.readouterr().err


@pytest.mark.cpu_only
def test_fewer_threads_hold_only_for_training(two_threads):
    threads = {}
    note = lambda trainer, *_: threads.update({trainer.state.stage: torch.get_num_threads()})  # noqa: E731
    callback = toys.listener(on_train_batch_end=note, on_validation_batch_end=note)
    with fastest_with(threads=1):
        fit(ConvNet(), val=images(), callbacks=callback)
    assert threads == {"train": 1, "validate": 2}
    assert torch.get_num_threads() == 2


def test_a_short_run_has_no_trials(monkeypatch, capsys):
    with fastest_with(channels_last=True) as tried:
        monkeypatch.setattr(autotuner, "_SHARE_OF_THE_RUN", 1e-9)
        assert fit(ConvNet()).tuning is None
        monkeypatch.undo()
    assert not tried
    assert "too short" in capsys.readouterr().err


def test_a_later_error_names_the_tuning():
    callback = toys.listener(on_train_epoch_end=lambda _: 1 / 0)
    with fastest_with(channels_last=True), pytest.raises(ZeroDivisionError, match="chosen channels-last"):
        fit(ConvNet(), callbacks=callback)


def test_a_signal_during_the_trials_saves_the_real_run_and_leaves_the_choice_open():
    class Interrupted(ConvNet):
        def training_step(self, batch, batch_idx):
            if self.trainer.callbacks[-1] is not saver:
                signal.raise_signal(signal.SIGTERM)
            return super().training_step(batch, batch_idx)

    saver, module = ModelCheckpoint("."), Interrupted()
    with fastest_with(channels_last=True) as tried, pytest.raises(SystemExit):
        fit(module, callbacks=saver, enable_checkpointing=True)
    assert len(tried) == 1
    saved = torch.load("last.ckpt", weights_only=True)
    assert saved["loop"][0]["autotune"] is None
    torch.testing.assert_close(saved["state_dict"], module.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("stop", [8, 12, 17])
@pytest.mark.parametrize("own_workers", [0, 1])
def test_a_resume_takes_the_stored_choice_and_is_exact(stop, own_workers):
    def run(**options):
        module, data = ConvNet(), images(Images(noise=1), num_workers=own_workers)
        return module, fit(module, data, images(), **options)

    saver = ModelCheckpoint(".", "{step}", every_n_train_steps=stop, save_top_k=-1)
    with fastest_with(channels_last=True, workers=own_workers + 1):
        unbroken, first = run(callbacks=saver, enable_checkpointing=True)
    with fastest_with() as tried:
        resumed, second = run(ckpt_path=f"step={stop}.ckpt")
    assert not tried
    assert first.tuning == second.tuning == Tuning(channels_last=True, workers=own_workers + 1)
    toys.assert_equal(resumed, unbroken)
    assert not any(
        is_channels_last
        for _, is_channels_last in run(ckpt_path=f"step={stop}.ckpt", autotune=False)[0].layouts
    )


def test_another_call_of_fit_keeps_the_choice():
    module = ConvNet()
    with fastest_with(channels_last=True) as tried:
        trainer = fit(module)
        tried.clear()
        trainer.max_epochs = 3
        trainer.fit(module)
    assert not tried
    assert trainer.tuning == Tuning(channels_last=True)


@pytest.mark.cuda
@pytest.mark.parametrize(("benchmark", "is_chosen"), [(None, True), (False, False)])
def test_cudnns_benchmark_is_a_candidate_unless_the_user_has_set_it(benchmark, is_chosen):
    with fastest_with(cudnn_benchmark=True):
        trainer = fit(ConvNet(), benchmark=benchmark, precision="16-mixed")
    assert trainer.tuning == Tuning(cudnn_benchmark=is_chosen)
    assert not torch.backends.cudnn.benchmark


class Drifting(toys.Net):
    """From step 12 on, its step reads a Python number that changes every time."""

    factor = 1.0

    def on_train_batch_end(self, *_):
        self.factor = 1 / max(self.global_step - 10, 1)

    def training_step(self, batch):
        return self.loss(batch) * self.factor


@pytest.mark.slow
def test_when_a_recorded_update_is_refused_later_the_fit_goes_on_uncompiled(capsys):
    tuned, plain = Drifting(), Drifting()
    with fastest_with(compile="static"):
        trainer = fit(tuned, toys.loader(), max_epochs=6)
    fit(plain, toys.loader(), max_epochs=6, autotune=False)
    printed = capsys.readouterr().err
    assert "compile='static', 2.00x" in printed and "autotune stops compiling" in printed
    assert trainer.tuning == Tuning()
    toys.assert_close(tuned, plain)


@pytest.mark.slow
def test_a_compiled_step_with_dropout_agrees_with_the_plain_one():
    with fastest_with(compile=True):
        trainer = fit(tuned := toys.Net(0.5), toys.loader(), max_epochs=4, accumulate_grad_batches=2)
    fit(plain := toys.Net(0.5), toys.loader(), max_epochs=4, accumulate_grad_batches=2, autotune=False)
    assert trainer.tuning == Tuning(compile=True)
    toys.assert_close(tuned, plain)


@pytest.mark.slow
def test_the_users_static_compile_may_give_up_and_training_goes_on():
    def training_step(self, batch):
        torch._dynamo.graph_break()
        return self.loss(batch)

    tuned, plain = toys.net(training_step=training_step), toys.Net()
    with pytest.warns(match="uncompiled"):
        fit(tuned, toys.loader(), compile="static")
    toys.assert_equal(tuned, toys.by_hand(plain, toys.loader(), epochs=2))

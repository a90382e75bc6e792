"""TerminateOnNaN, GradientAccumulationScheduler, LambdaCallback, and what is left out."""

import math

import lightning.pytorch.callbacks
import pytest
import torch
from callback_toys import Line, Manual, assert_same, batches, make_trainer, stop_at

import treadle.callbacks
from treadle import StopReason
from treadle.callbacks import GradientAccumulationScheduler, LambdaCallback, ModelCheckpoint, TerminateOnNaN


@pytest.mark.parametrize("accelerator", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("module", [Line, Manual])
@pytest.mark.parametrize("poison", [math.nan, math.inf])
def test_a_loss_that_is_not_finite_ends_the_run(accelerator, module, poison):
    data = batches(6)
    data[2][1][0] = poison
    trainer = make_trainer(TerminateOnNaN(), max_epochs=2, accelerator=accelerator, devices=1)
    with pytest.warns(UserWarning, match="in batch 2 of epoch 0"):
        run = trainer.fit(module(), data)
    assert (run.stop_reason, run.global_step) == (StopReason.TERMINATED, 3)


def test_the_good_checkpoint_outlives_the_nan():
    class Diverges(Line):
        def training_step(self, batch):
            return self.loss(batch) * (math.nan if self.global_step == 5 else 1)

    trainer = make_trainer(
        TerminateOnNaN(), ModelCheckpoint("saves"), max_epochs=3, enable_checkpointing=True
    )
    with pytest.warns(UserWarning, match="finite"):
        trainer.fit(Diverges(), batches())
    assert torch.load("saves/last.ckpt")["global_step"] == 4


def test_scheduled_accumulation_equals_larger_batches():
    expected, data = Line(), batches()
    optimizer = expected.configure_optimizers()
    for size in (1, 2, 2, 4):
        for start in range(0, 4, size):
            optimizer.zero_grad()
            expected.loss(
                [torch.cat(part) for part in zip(*data[start : start + size], strict=True)]
            ).backward()
            optimizer.step()
    run = make_trainer(GradientAccumulationScheduler({1: 2, 3: 4}), max_epochs=4).fit(model := Line(), data)
    assert run.global_step == 9
    torch.testing.assert_close(model.state_dict(), expected.state_dict())


def test_scheduled_accumulation_resumes_inside_a_window():
    def fit(*extra, **arguments):
        callbacks = GradientAccumulationScheduler({1: 3}), ModelCheckpoint("saves"), *extra
        make_trainer(*callbacks, max_epochs=3, enable_checkpointing=True).fit(
            model := Line(), batches(), **arguments
        )
        return model.state_dict()

    expected = fit()
    fit(LambdaCallback(on_train_batch_end=lambda trainer, *_: trainer.current_epoch and trainer.terminate()))
    assert_same(fit(ckpt_path="saves/last.ckpt"), expected)


@pytest.mark.parametrize("schedule", [{}, {-1: 2}, {0: 0}, {"1": 2}, {0: 1.5}])
def test_a_bad_schedule_is_refused(schedule):
    with pytest.raises(ValueError, match="dict from epochs"):
        GradientAccumulationScheduler(schedule)


@pytest.mark.parametrize(("module", "batches_per_update"), [(Manual, 1), (Line, 2)])
def test_a_schedule_that_conflicts_is_refused(module, batches_per_update):
    trainer = make_trainer(
        GradientAccumulationScheduler({0: 2}), accumulate_grad_batches=batches_per_update, max_epochs=1
    )
    with pytest.raises(ValueError, match="Remove"):
        trainer.fit(module(), batches())


def test_lambda_callback_runs_its_functions():
    seen = []
    callback = LambdaCallback(
        setup=lambda trainer, module, stage: seen.append(stage),
        on_epoch_result=lambda trainer, module, result: seen.append(len(result)),
        on_fit_end=None,
    )
    make_trainer(callback, stop_at(6), max_epochs=2).fit(Line(), batches())
    assert seen == ["fit", 4]


def test_lambda_callback_refuses_a_slip():
    with pytest.raises(TypeError, match="Did you mean 'on_train_start'"):
        LambdaCallback(on_trian_start=print)
    with pytest.raises(TypeError, match="expected a function"):
        LambdaCallback(on_train_start=3)


def test_each_of_lightnings_callbacks_is_there_or_names_the_nearest_thing():
    assert set(lightning.pytorch.callbacks.__all__) - set(treadle.callbacks.__all__) == set(
        treadle.callbacks.LEFT_OUT
    )
    with pytest.raises(ImportError, match="Use WeightAveraging"):
        from treadle.callbacks import StochasticWeightAveraging  # noqa: F401

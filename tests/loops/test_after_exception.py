"""Another call of `fit` after an exception goes on from the batch or the hook that failed."""

import pytest
import torch
from torch.utils.data import DataLoader
from toys import Net, Points, assert_equal, by_hand, dataset, loader, trainer

import treadle


class Failing(Net):
    """It raises once, on entering the n-th call of a hook or step."""

    def __init__(self, where=None, call=0, error=MemoryError, dropout=0.3):
        super().__init__(dropout)
        self.register_buffer("epochs", torch.zeros(2))
        self.where, self.calls, self.error = where, iter(range(call - 1, -1000, -1)), error

    def enter(self, name):
        if name == self.where and next(self.calls) == 0:
            raise self.error

    def training_step(self, batch, batch_idx):
        self.log("batch", float(batch_idx), on_step=False, on_epoch=True, reduce_fx="sum")
        self.enter("training_step")
        return self.loss(batch)

    def validation_step(self, batch, batch_idx):
        self.enter("validation_step")
        return super().validation_step(batch, batch_idx)

    def on_train_epoch_start(self):
        self.enter("on_train_epoch_start")
        self.epochs[0] += torch.rand(()).item()

    def on_train_epoch_end(self):
        self.enter("on_train_epoch_end")
        self.epochs[1] += 1

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), 0.1)
        schedule = torch.optim.lr_scheduler.OneCycleLR(
            optimizer, 0.1, self.trainer.estimated_stepping_batches
        )
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


WITHIN_UPDATE = ("on_after_backward", "on_before_optimizer_step")
OTHER_HOOKS = [
    *WITHIN_UPDATE,
    *("on_train_start", "on_train_batch_start", "on_train_batch_end"),
    *("on_validation_start", "on_validation_epoch_start", "on_validation_batch_end"),
    *("on_validation_epoch_end", "on_validation_end"),
]
for hook in OTHER_HOOKS:
    setattr(Failing, hook, lambda self, *_, hook=hook: self.enter(hook))


def fit(module, error=None, **options):
    points, data = Points(), (loader(shuffle=True), loader(8))
    fitting = trainer(max_epochs=3, logger=points, **options)
    if error is not None:
        with pytest.raises(error):
            fitting.fit(module, *data)
    run = fitting.fit(module, *data)
    return run.global_step, run.history, run.last_epoch.cat().tolist(), points.of("val")


@pytest.mark.parametrize(
    ("where", "call"),
    [
        *(("training_step", call) for call in (1, 7, 13, 15)),
        *(("validation_step", call) for call in (3, 4)),
        *((hook, 2) for hook in OTHER_HOOKS if hook not in ("on_train_start", *WITHIN_UPDATE)),
        ("on_train_start", 1),
        ("on_train_epoch_start", 2),
        ("on_train_epoch_end", 2),
    ],
)
def test_it_equals_a_fit_without_the_exception(where, call):
    error = MemoryError if call % 2 else KeyboardInterrupt
    expected = fit(unbroken := Failing(), accumulate_grad_batches=2)
    module = Failing(where, call, error)
    assert fit(module, error, accumulate_grad_batches=2) == expected
    assert_equal(module, unbroken)


@pytest.mark.parametrize("precision", ["32-true", "16-mixed"])
@pytest.mark.parametrize("where", WITHIN_UPDATE)
def test_the_gradients_of_a_failed_update_do_not_count(where, precision):
    expected = fit(unbroken := Failing(dropout=0), precision=precision)
    module = Failing(where, 12, dropout=0)
    assert fit(module, MemoryError, precision=precision) == expected
    assert_equal(module, unbroken)


def test_gradients_that_cannot_be_told_apart_are_dropped_with_a_notice(capsys):
    steps, *_ = fit(Failing("on_after_backward", 2), MemoryError, accumulate_grad_batches=2)
    assert steps == 9
    assert "The gradients of the 1 accumulated batches before it are lost" in capsys.readouterr().err


def test_a_sample_that_could_not_be_read_is_read_again():
    samples, failures = dataset(), [OSError]

    class Flaky:
        def __len__(self):
            return len(samples)

        def __getitem__(self, index):
            if index == 9 and failures:
                raise failures.pop()
            return samples[index]

    fitting, model = trainer(), Net()
    with pytest.raises(OSError):
        fitting.fit(model, DataLoader(Flaky(), 4))
    assert fitting.fit(model, DataLoader(Flaky(), 4)).global_step == 5
    assert_equal(model, by_hand(Net(), loader()))


def test_an_exception_while_resuming_loses_no_position():
    module, fitting = Failing("on_train_start", 2), trainer(max_epochs=3)
    fitting.callbacks.append(
        treadle.callbacks.LambdaCallback(
            on_after_update=lambda *_: fitting.global_step == 7 and fitting.terminate()
        )
    )
    data = loader(shuffle=True), loader(8)
    fitting.fit(module, *data)
    with pytest.raises(MemoryError):
        fitting.fit(module, *data)
    fitting.fit(module, *data)
    fit(unbroken := Failing())
    assert_equal(module, unbroken)


class Playing(Net):
    """Its loader steps an environment, so a replay gives other batches than the first time."""

    def __init__(self, failing_batch=None):
        super().__init__(0)
        self.failing_batch = failing_batch
        self.register_buffer("position", torch.ones(()))

    def episode(self):
        for inputs, targets in loader():
            self.position *= 0.9
            yield inputs * self.position.item(), targets

    def train_dataloader(self):
        episodes = type("Episodes", (), {"__iter__": lambda episodes: episodes.play()})()
        episodes.play = self.episode
        return episodes

    def training_step(self, batch, batch_idx):
        if batch_idx == self.failing_batch:
            self.failing_batch = None
            raise MemoryError
        return self.loss(batch)


def test_the_failed_batch_of_an_environment_is_the_one_that_runs_again():
    torch.manual_seed(0)
    trainer(max_epochs=1).fit(expected := Playing())
    torch.manual_seed(0)
    fitting, module = trainer(max_epochs=1), Playing(2)
    with pytest.raises(MemoryError):
        fitting.fit(module)
    fitting.fit(module)
    assert_equal(module, expected)

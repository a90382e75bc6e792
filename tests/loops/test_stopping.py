import time

import pytest
import torch
from toys import (
    HOOKS,
    Net,
    Points,
    assert_close,
    assert_equal,
    batches,
    by_hand,
    listener,
    loader,
    net,
    trainer,
)

import treadle
from treadle import StopReason

ELSEWHERE = ("test", "predict", "exception", "checkpoint", "terminate", "save_point")
FIT_HOOKS = [name for name in HOOKS if not any(word in name for word in ELSEWHERE)]
AFTER_TERMINATE = {"on_validation_end", "on_sanity_check_end", "on_train_end", "on_fit_end", "teardown"}
FINISHING_A_BATCH = {
    "on_before_backward",
    "on_after_backward",
    "on_before_optimizer_step",
    "on_after_update",
    "on_train_batch_end",
}


def once(action, skip=0):
    calls = []

    def act(trainer, *_):
        calls.append(None)
        if len(calls) == skip + 1:
            action(trainer)

    return act


@pytest.mark.parametrize(
    "hook", [name for name in FIT_HOOKS if name not in ("on_train_end", "on_fit_end", "teardown")]
)
def test_terminate_from_any_hook_then_fit_again_equals_no_stop(hook):
    heard = listener(**{hook: once(treadle.Trainer.terminate)})
    second = listener()
    fitting = trainer(max_epochs=2, num_sanity_val_steps=1, callbacks=[heard, second])
    model, data = Net(0.3), (loader(12, shuffle=True), loader(8))
    assert fitting.fit(model, *data).stop_reason is StopReason.TERMINATED

    assert second.heard == heard.heard
    later = heard.heard[heard.heard.index(hook) + 1 :]
    assert later.count("on_terminate") == 1
    assert set(later[later.index("on_terminate") + 1 :]) <= AFTER_TERMINATE
    allowed = FINISHING_A_BATCH | {
        "on_save_point",
        "on_fit_start",
        "on_validation_end",
        "on_sanity_check_end",
    }
    assert set(later[: later.index("on_terminate")]) <= allowed
    assert heard.heard[-2:] == ["on_fit_end", "teardown"]
    for stage in ("train", "validation"):
        assert heard.heard.count(f"on_{stage}_start") == heard.heard.count(f"on_{stage}_end")

    run = fitting.fit(model, *data)
    expected = Net(0.3)
    unbroken = trainer(max_epochs=2).fit(expected, *data)
    assert_equal(model, expected)
    assert (run.stop_reason, run.global_step, run.history) == (StopReason.MAX_EPOCHS, 6, unbroken.history)


def test_terminate_in_a_batchs_start_hook_keeps_that_batch_from_running():
    stop = listener(on_train_batch_start=once(treadle.Trainer.terminate, skip=2))
    run = trainer(callbacks=[stop]).fit(Net(), loader())
    assert [step.batch_idx for step in run.last_epoch] == [0, 1]
    assert not run.last_epoch.complete


def test_terminate_in_a_step_lets_its_batch_finish():
    def step(self, batch, batch_idx, optimizer_idx):
        self.trainer.terminate()
        return self.loss(batch)

    def two(self):
        return [torch.optim.SGD(self.layers[index].parameters(), lr=0.1) for index in (0, 3)]

    run = trainer().fit(net(training_step=step, configure_optimizers=two), loader())
    assert (run.global_step, [step.optimizer_idx for step in run.last_epoch]) == (1, [0, 1])


@pytest.mark.parametrize("entry", ["validate", "test", "predict"])
@pytest.mark.parametrize("request_", ["terminate", "terminate_epoch"])
def test_evaluation_stops_too(entry, request_):
    name = "validation" if entry == "validate" else entry
    heard = listener(**{f"on_{name}_batch_end": once(getattr(treadle.Trainer, request_), skip=1)})
    result = getattr(trainer(callbacks=[heard]), entry)(Net(), [loader(), loader()])
    assert (len(result), result.complete) == (2, False)
    assert heard.heard.count(f"on_{request_}") == 1
    assert (f"on_{name}_epoch_end" in heard.heard) == (request_ == "terminate_epoch")
    assert heard.heard[-2:] == [f"on_{name}_end", "teardown"]


def test_terminate_epoch_applies_the_open_window_then_validates_and_goes_on():
    results = []
    heard = listener(
        on_train_batch_end=once(treadle.Trainer.terminate_epoch, skip=1),
        on_epoch_result=lambda _, result: results.append((result.stage, len(result), result.complete)),
    )
    model = Net()
    trainer(max_epochs=2, accumulate_grad_batches=3, callbacks=[heard]).fit(
        model, batches(4, 4, 4), loader(4)
    )
    assert results == [("validate", 1, True), ("train", 2, False), ("validate", 1, True), ("train", 3, True)]
    assert heard.heard.index("on_terminate_epoch") < heard.heard.index("on_validation_start")
    assert_close(model, by_hand(Net(), [batches(8, 4)[0], *batches(12)]))


def test_returning_minus_one_from_the_start_hook_skips_the_rest_of_the_epoch():
    model = net(on_train_batch_start=lambda self, batch, batch_idx: -1 if batch_idx == 2 else None)
    assert trainer(max_epochs=2).fit(model, loader()).global_step == 4


def test_a_validation_cut_short_updates_no_monitor():
    readings = []
    heard = listener(
        on_validation_batch_end=once(treadle.Trainer.terminate_epoch),
        on_monitor=lambda trainer: readings.append((trainer.validating, trainer.monitor("val") is not None)),
    )
    trainer(max_epochs=2, callbacks=[heard]).fit(Net(), loader(), loader())
    assert readings == [(False, False), (True, True), (False, True)]


def test_should_stop_waits_for_the_minimum_and_validates():
    stop = listener(on_train_batch_end=lambda trainer, *_: setattr(trainer, "should_stop", True))
    run = trainer(max_epochs=9, min_epochs=1, min_steps=7, callbacks=[stop]).fit(Net(), loader(), loader())
    assert (run.stop_reason, run.global_step) == (StopReason.EARLY_STOPPED, 7)
    assert stop.heard.count("on_validation_end") == stop.heard.count("on_train_epoch_end") == 2


def test_max_steps_mid_epoch_runs_the_epoch_end_hooks_but_no_scheduler_or_monitor():
    def configure(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=0.1)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)]

    heard = listener()
    fitting, model = (
        trainer(max_epochs=None, max_steps=7, callbacks=[heard]),
        net(configure_optimizers=configure),
    )
    run = fitting.fit(model, loader())
    assert (run.stop_reason, len(run.last_epoch), run.last_epoch.complete) == (StopReason.MAX_STEPS, 2, False)
    assert heard.heard[-6:-3] == ["on_save_point", "on_train_epoch_end", "on_epoch_result"]
    assert (heard.heard.count("on_monitor"), fitting.optimizers[0].param_groups[0]["lr"]) == (1, 0.05)

    fitting.max_steps = 10
    run = fitting.fit(model, loader())
    assert (len(run.last_epoch), run.last_epoch.complete, len(run.history), fitting.current_epoch) == (
        5,
        True,
        2,
        2,
    )


def test_a_hook_can_set_max_steps_in_a_fit_that_had_none():
    limit = listener(on_train_batch_end=lambda trainer, *_: setattr(trainer, "max_steps", 2))
    run = trainer(max_epochs=3, callbacks=[limit]).fit(Net(), batches(5))
    assert (run.stop_reason, run.global_step) == (StopReason.MAX_STEPS, 2)


def test_max_time():
    wait = listener(on_train_batch_end=lambda *_: time.sleep(0.01))
    run = trainer(max_epochs=None, max_time={"milliseconds": 30}, callbacks=[wait]).fit(Net(), loader())
    assert run.stop_reason is StopReason.MAX_TIME
    assert run.global_step <= 3


def test_a_finished_fit_called_again_does_nothing():
    logger, model = Points(), Net()
    fitting = trainer(logger=logger)
    first = fitting.fit(model, loader(), loader())
    second = fitting.fit(model, loader(), loader())
    assert (second.global_step, second.history, len(second.last_epoch)) == (5, first.history, 0)
    assert len(logger.of("val")) == 1


def test_fit_again_refuses_other_trainable_parameters_and_loses_nothing():
    fitting, model = trainer(), Net()
    fitting.fit(model, loader())
    fitting.max_epochs = 2
    model.layers[0].requires_grad_(False)
    with pytest.raises(RuntimeError, match=r"trainable parameters have changed \(layers.0.bias.*new Trainer"):
        fitting.fit(model, loader())
    model.requires_grad_(True)
    fitting.fit(model, loader())
    assert_equal(model, by_hand(Net(), loader(), epochs=2))


@pytest.mark.parametrize("kind", [StopIteration, IndexError, KeyError])
@pytest.mark.parametrize("where", [*FIT_HOOKS, "training_step", "validation_step", "on_after_batch_transfer"])
def test_an_exception_reaches_the_caller_as_itself(where, kind):
    error = kind("mine")

    def fail(*_):
        raise error

    heard = listener(**{where: fail})
    model = Net() if where in HOOKS else net(**{where: fail})
    with pytest.raises(kind) as caught:
        trainer(num_sanity_val_steps=1, callbacks=[heard]).fit(model, loader(4), loader(4))
    assert caught.value is error
    assert caught.traceback[-1].name == "fail"
    assert heard.heard[-1] == "on_exception"
    assert model.training
    assert torch.is_grad_enabled()


def test_a_traceback_from_the_step_is_short():
    with pytest.raises(ZeroDivisionError) as caught:
        trainer().fit(net(training_step=lambda self, batch: 1 / 0), loader())
    assert len(caught.traceback) - 2 <= 8


@pytest.mark.parametrize("hook", ["on_train_batch_end", "on_train_epoch_end", "on_monitor", "on_fit_start"])
def test_on_terminate_can_log_wherever_the_stop_came(hook):
    points, stop = Points(), listener(**{hook: lambda trainer, *_: trainer.terminate()})
    model = net(on_terminate=lambda self: self.log("stopped", 1.0))
    run = trainer(max_epochs=2, logger=points, callbacks=[stop]).fit(model, loader())
    assert points.of("stopped") == [(run.global_step, 1.0)] and run.metrics["stopped"] == 1


def test_a_value_that_was_read_before_its_batch_was_put_back_counts_once():
    seen = []

    def on_train_batch_start(self, batch, batch_idx):
        self.log("count", float(batch_idx), on_step=True, on_epoch=True, reduce_fx="sum")
        seen.append(self.trainer.monitor("count").value)
        if len(seen) == 3:
            self.trainer.terminate()

    fitting, model = trainer(accumulate_grad_batches=2), net(on_train_batch_start=on_train_batch_start)
    fitting.fit(model, loader())
    assert fitting.fit(model, loader()).metrics["count_epoch"] == 0 + 1 + 2 + 3 + 4
    assert seen == [0, 0 + 1, 2, 2, 2 + 3, 4]

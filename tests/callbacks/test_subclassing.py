"""An override of one of Lightning's names in a built-in class takes effect, or is refused."""

import importlib
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import ClassVar

import pytest
from callback_toys import Line, Points, batches, make_trainer
from torch.utils.data import DataLoader

from treadle import Callback, StopReason, Trainer, callbacks, loggers
from treadle.callbacks import (
    BasePredictionWriter,
    DeviceStatsMonitor,
    GradientAccumulationScheduler,
    LearningRateMonitor,
    ModelSummary,
    ProgressBar,
    ThroughputMonitor,
    Timer,
)
from treadle.core.hooks import overrides
from treadle.loggers import CSVLogger, TensorBoardLogger


class BuiltIn(Callback):
    _unsupported_overrides: ClassVar = {"_decide": "Override decide", "SUFFIX": "Pass suffix="}


class Mixin:
    def _decide(self):
        pass


def assigned():
    callback = BuiltIn()
    callback.SUFFIX = ".pt"
    return callback


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (type("Mine", (BuiltIn,), {"_decide": lambda self: None}), r"Mine\._decide .* Override decide"),
        (type("Mine", (BuiltIn,), {"SUFFIX": ".pt"}), r"Mine\.SUFFIX .* Pass suffix="),
        (type("Mine", (Mixin, BuiltIn), {"_unsupported_overrides": {}}), r"Mine\._decide .*BuiltIn"),
        (assigned, r"BuiltIn\.SUFFIX"),
    ],
)
def test_a_name_that_is_never_used_is_refused_when_the_trainer_is_made(make, message):
    Trainer(callbacks=BuiltIn())
    with pytest.raises(TypeError, match=message):
        Trainer(callbacks=make())


# Names of Lightning's classes that nothing in Lightning calls or reads, so an override is the user's own.
UNUSED = {"_abc_impl", "download_artifact"}
# Lightning's hooks in which the built-in class does nothing that an override could hold back.
IDLE_HOOKS = {
    "BasePredictionWriter": {"setup"},
    "DeviceStatsMonitor": {"on_train_batch_start", "on_validation_batch_start", "on_test_batch_start"},
    "ThroughputMonitor": {"setup"},
    "EarlyStopping": {"setup"},
    "ModelCheckpoint": {"on_train_end", "every_n_epochs"},  # The second is a plain attribute here.
    **{name: {"state_dict", "load_state_dict"} for name in ("WeightAveraging", "EMAWeightAveraging")},
}
BUILT_INS = [
    *[(loggers, name) for name in loggers.__all__],
    *[
        (callbacks, name)
        for name in callbacks.__all__
        if name not in ("Callback", "PredictionWriter", "TerminateOnNaN")
    ],
]


@pytest.mark.parametrize(("package", "name"), BUILT_INS, ids=[name for _, name in BUILT_INS])
def test_each_of_lightnings_names_is_there_or_refused(package, name):
    lightnings = importlib.import_module(package.__name__.replace("treadle", "lightning.pytorch"))

    def names(cls):
        own = [base for base in cls.__mro__ if base.__name__ not in ("Callback", "object")]
        return {name for base in own for name in vars(base) if not name.startswith("__")}

    ours = getattr(package, name)
    refused = {key for base in ours.__mro__ for key in vars(base).get("_unsupported_overrides", ())}
    assert names(getattr(lightnings, name)) - names(ours) - refused - UNUSED == IDLE_HOOKS.get(name, set())


def held_back(base, hook, until):
    """A subclass whose hook calls its parent's only from that epoch on."""

    def override(self, trainer, *args, **kwargs):
        if trainer.current_epoch >= until:
            getattr(base, hook)(self, trainer, *args, **kwargs)

    return type("Late", (base,), {hook: override})


@pytest.mark.parametrize("interval", ["step", "epoch"])
def test_a_timer_that_is_held_back_stops_where_lightnings_does(interval):
    import lightning.pytorch as pl

    hook = "on_train_batch_end" if interval == "step" else "on_train_epoch_end"

    def late(base):
        cls = held_back(held_back(base, hook, 2), "on_fit_start", 2)
        return cls({"microseconds": 1}, interval)

    class Theirs(pl.LightningModule):
        training_step, loss, configure_optimizers = Line.training_step, Line.loss, Line.configure_optimizers

    model = Theirs()
    model.net, model.lr = Line().net, 0.05
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar"), False)
    theirs = pl.Trainer(accelerator="cpu", max_epochs=5, callbacks=late(pl.callbacks.Timer), **quiet)
    theirs.fit(model, DataLoader(batches(), batch_size=None))
    run = make_trainer(late(Timer), max_epochs=5).fit(Line(), batches())
    assert (run.global_step, run.stop_reason) == (theirs.global_step, StopReason.MAX_TIME)
    assert run.global_step == (9 if interval == "step" else 12)


def test_a_timers_private_check_sees_the_stop_and_can_veto_it():
    class Vetoing(Timer):
        def _check_time_remaining(self, trainer):
            super()._check_time_remaining(trainer)
            trainer.should_stop = trainer.should_stop and trainer.global_step >= 6

    run = make_trainer(Vetoing({"microseconds": 1}), max_epochs=5).fit(Line(), batches())
    assert (run.global_step, run.stop_reason) == (6, StopReason.MAX_TIME)


@pytest.mark.parametrize("accumulate", [1, 2])
@pytest.mark.parametrize(
    ("base", "arguments", "hook", "name"),
    [
        (LearningRateMonitor, ["step"], "on_train_batch_start", "lr-SGD"),
        (LearningRateMonitor, ["epoch"], "on_train_epoch_start", "lr-SGD"),
        (DeviceStatsMonitor, [True], "on_train_batch_end", "DeviceStatsMonitor/cpu_percent"),
        (DeviceStatsMonitor, [True], "on_validation_batch_end", "DeviceStatsMonitor/validate/cpu_percent"),
        (ThroughputMonitor, [], "on_validation_start", "validate/device/batches_per_sec"),
        (ThroughputMonitor, [], "on_validation_batch_end", "validate/device/batches_per_sec"),
    ],
)
def test_a_monitor_that_is_held_back_logs_only_its_later_points(base, arguments, hook, name, accumulate):
    def steps(cls):
        log = Points()
        options = {"max_epochs": 2, "log_every_n_steps": 2, "accumulate_grad_batches": accumulate}
        make_trainer(cls(*arguments), logger=log, **options).fit(Line(), batches(), batches(1))
        return [step for step, _ in log.series(name)]

    usual = steps(base)
    assert steps(held_back(base, hook, 0)) == usual != []
    assert steps(held_back(base, hook, 1)) == usual[len(usual) // 2 :]


def test_a_monitors_private_method_chooses_what_is_logged():
    class Renaming(LearningRateMonitor):
        def _extract_stats(self, trainer, interval):
            return {
                f"{interval}/{name}": 2 * lr for name, lr in super()._extract_stats(trainer, interval).items()
            }

    class Keys(DeviceStatsMonitor):
        def _get_and_log_device_stats(self, trainer, key):
            trainer.log_metrics({key: 1})

    log, rates = Points(), Renaming("step")
    make_trainer(rates, Keys(), logger=log, max_epochs=1, log_every_n_steps=4).fit(Line(), batches())
    assert log.points == [(4, {"any/lr-SGD": 0.1}), (4, {"on_train_batch_end": 1})]
    assert rates.lrs == {"lr-SGD": [0.05]}


def test_hooks_that_only_subclasses_need_cost_the_loop_nothing():
    for callback in (ProgressBar(), Timer(), DeviceStatsMonitor(), LearningRateMonitor()):
        assert not overrides(callback, "on_train_batch_start") and not overrides(
            callback, "on_train_batch_end"
        )


def test_a_progress_bar_is_held_back_and_relabelled(capsys):
    class Mine(held_back(ProgressBar, "on_train_batch_end", 1)):
        train_description, test_description = "Fit", "Exam"

        @property
        def total_test_batches_current_dataloader(self):
            return 10 * super().total_test_batches_current_dataloader

    class Tested(Line):
        def test_step(self, batch, batch_idx, dataloader_idx):
            pass

    trainer = make_trainer(Mine(2), max_epochs=2, enable_progress_bar=True)
    trainer.fit(Tested(), batches())
    trainer.test(Tested(), [DataLoader(batches(1), batch_size=None)] * 2)
    lines = [line.split("  ")[0] for line in capsys.readouterr().out.splitlines()]
    assert lines == ["Fit: 4/4", "Fit: 2/4", "Fit: 4/4", "Exam: 2/20", "Exam: 2/20"]


def test_a_progress_bar_written_for_lightnings_base_class_runs():
    class Mine(ProgressBar):
        def __init__(self):
            self.seen = []

        @property
        def is_enabled(self):
            return False

        def on_train_batch_end(self, trainer, pl_module, outputs, batch, batch_idx):
            self.seen.append((self.trainer.current_epoch, batch_idx, self.total_train_batches))

        def on_validation_batch_start(self, trainer, pl_module, batch, batch_idx, dataloader_idx=0):
            if self.has_dataloader_changed(dataloader_idx):
                self.seen.append(self.total_val_batches_current_dataloader)

    make_trainer(bar := Mine(), max_epochs=1, enable_progress_bar=True, num_sanity_val_steps=0).fit(
        Line(), batches(2), batches(3)
    )
    assert bar.seen == [(0, 0, 2), (0, 1, 2), 3]


def test_a_progress_bars_own_disable_is_called_on_other_ranks():
    class Mine(ProgressBar):
        def disable(self):
            self.quiet = True

    (bar := Mine()).setup(SimpleNamespace(is_global_zero=False), None, "fit")
    assert bar.quiet


def test_a_schedule_can_be_computed_and_its_checks_skipped():
    class Doubling(GradientAccumulationScheduler):
        def get_accumulate_grad_batches(self, epoch):
            return 2**epoch

        def on_train_start(self, trainer, pl_module):
            pass

    run = make_trainer(Doubling({0: 1}), max_epochs=3, accumulate_grad_batches=3).fit(Line(), batches())
    assert run.global_step == 4 + 2 + 1


def test_a_prediction_writer_may_write_from_its_hook_but_not_lose_the_epochs_batches():
    class Direct(BasePredictionWriter):
        written = 0

        def on_predict_batch_end(self, trainer, pl_module, outputs, batch, batch_idx, dataloader_idx=0):
            self.written += self.interval.on_batch

        def write_on_epoch_end(self, trainer, pl_module, predictions, batch_indices):
            raise AssertionError("called without the predictions")

    make_trainer(writer := Direct()).predict(Line(), batches())
    assert writer.written == 4
    for count in (1, 4):
        with pytest.raises(RuntimeError, match=r"Direct\.on_predict_batch_end did not call super"):
            make_trainer(writer := Direct("batch_and_epoch")).predict(Line(), batches(count))
        assert writer.written == 1


def test_a_loggers_constants_and_methods_take_effect():
    class Mine(CSVLogger):
        LOGGER_JOIN_CHAR, group_separator, version, saves = ":", ".", "mine", 0

        def log_metrics(self, metrics, step):
            metrics.pop("epoch", None)
            super().log_metrics(metrics, step)

        def save(self):
            self.saves += 1

    logger = Mine("logs", None, prefix="a")
    make_trainer(DeviceStatsMonitor(cpu_stats=True), logger=logger).validate(Line(), batches(1))
    columns = Path("logs/mine/metrics.csv").read_text().splitlines()[0].split(",")
    assert {"a:val", "a:DeviceStatsMonitor.validate.cpu_percent"} < set(columns)
    assert "a:epoch" not in columns and logger.saves


@pytest.mark.parametrize(
    ("argument", "base", "name", "remedy"),
    [
        ("callbacks", ProgressBar, "init_validation_tqdm", "get_metrics"),
        ("callbacks", ModelSummary, "summarize", "on_fit_start"),
        ("callbacks", LearningRateMonitor, "_add_prefix", "_extract_stats"),
        ("callbacks", Timer, "_duration", "duration"),
        ("logger", partial(TensorBoardLogger, "logs"), "experiment", "log_metrics"),
        ("logger", partial(CSVLogger, "logs"), "_get_next_version", "version="),
    ],
)
def test_what_a_built_in_cannot_honour_is_refused_with_a_remedy(argument, base, name, remedy):
    cls, arguments = (base.func, base.args) if isinstance(base, partial) else (base, ())
    Trainer(**{argument: type("Mine", (cls,), {})(*arguments)})
    with pytest.raises(TypeError, match=rf"Mine\.{name} would have no effect.*{remedy}"):
        Trainer(**{argument: type("Mine", (cls,), {name: property(print)})(*arguments)})


def test_a_state_key_can_be_made_as_lightnings_is():
    import lightning.pytorch as pl

    ours, theirs = (type("Mine", (base,), {})() for base in (Callback, pl.Callback))
    assert ours._generate_state_key(what="a", n=1) == theirs._generate_state_key(what="a", n=1)

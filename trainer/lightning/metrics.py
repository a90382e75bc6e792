"""Takes what `LightningModule.log` is given to Treadle's tracker, and shows the results as Lightning does."""

import math
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from functools import wraps
from typing import Any

import torch

from ..context import RunContext
from ..metrics.options import LogArguments
from ..metrics.stage_metrics import StageMetrics
from ..metrics.tracker import MetricTracker, RankValues
from ..state import Progress, Stage
from ..utils.messages import warn
from .mixins import Mixin, extend

_Call = tuple[str | None, str, int]  # The hook that logs, the name, and the loader's index.


class _LenientBuffer(Mixin):
    """A `LogBuffer` that accepts two uses of a torchmetrics object which Treadle would refuse."""

    def _check_unshared(self, *args: Any) -> None:
        try:
            super()._check_unshared(*args)
        except ValueError as problem:
            warn(str(problem))

    def _record_metric_object(self, name: str, metric_object: Any, *args: Any) -> None:
        """One that was only updated has no value for the step. It gets NaN, which `Metrics` leaves out."""
        value = metric_object._forward_cache
        metric_object._forward_cache = math.nan if value is None else value
        super()._record_metric_object(name, metric_object, *args)
        metric_object._forward_cache = value


class Metrics(MetricTracker):
    """Stands in for `trainer._results`, and fills `callback_metrics`, `logged_metrics` and the loggers.

    Lightning keeps apart what two hooks log under one name. So the tracker knows a value as `hook:name`.
    """

    def __init__(self, trainer: Any, context: RunContext) -> None:
        self._time = Progress()  # The step and epoch of the next point, as Lightning numbers them.
        super().__init__(context.module, self._time, context.strategy, context.log_metrics)
        extend(self.buffer, _LenientBuffer)
        self._trainer, self._context = trainer, context
        self._shown: dict[str, tuple[int, float]] = {}  # The tick and value that each name was last given.
        self._is_writing_epoch = False
        self._loaders_of: dict[str, set[int]] = defaultdict(set)
        self._epoch_values: dict[str, float] = {}
        self.loader_idx = 0
        self.evaluation_step = 0
        """The step at which an evaluation batch's values are logged."""
        self.resolved: dict[_Call, tuple[str, LogArguments]] = {}
        """Each call's name and arguments, in the form that the log buffer takes."""
        self.checked: dict[_Call, tuple[Any, ...]] = {}
        """The arguments with which each call has passed Lightning's checks, and its `resolved` ones."""

    # What Lightning calls.

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def log(self, hook: str, name: str, value: Any, **options: Any) -> None:
        """Record a value that `LightningModule.log` has checked."""
        lightning, call = self._trainer._lightning, (hook, name, self.loader_idx)
        group = options["sync_dist_group"]
        arguments = LogArguments(
            **{key: options[key] for key in ("prog_bar", "logger", "on_step", "on_epoch", "reduce_fx")},
            enable_graph=False,
            sync_dist_group=None if group is torch.distributed.group.WORLD else group,
            add_dataloader_idx=options["add_dataloader_idx"],
            metric_attribute=None,
            rank_zero_only=options["rank_zero_only"],
            tbptt_reduce_fx="mean",
            window=False,
        )
        if call not in self.resolved:
            results = lightning.trainer.connectors.logger_connector.result
            checked = {key: options[key] for key in ("on_step", "on_epoch", "reduce_fx")}
            results._Metadata(hook, name, **checked)  # It raises Lightning's errors for these.
            self.resolved[call] = f"{hook}:{name}", arguments
            if hook.endswith("_step") or "_batch_" in hook:
                self._loaders_of[f"{hook}:{name}"].add(self.loader_idx)
        key, earlier = self.resolved[call]
        if arguments != earlier:
            raise lightning.utilities.exceptions.MisconfigurationException(
                f"The program called `self.log({name}, ...)` twice in `{hook}` with different arguments. "
                "Use the same arguments each time, or another name."
            )
        self.buffer.record(key, value, options["batch_size"], earlier)

    def metrics(self, on_step: bool) -> dict[str, dict[str, Any]]:
        """Bring the Trainer's three dicts up to date. That leaves Lightning nothing to add to them."""
        self.latest()
        return {"callback": {}, "log": {}, "pbar": {}}

    def reset(self, metrics: bool | None = None, fx: str | None = None) -> None:
        """Lightning resets its values between epochs and hooks. The tracker does that itself."""

    # The Trainer's dicts.

    def _keep(
        self, values: RankValues, results: dict[str, float], monitor: bool, is_merged: bool = True
    ) -> None:
        for key, value in values.items():
            if value.options.metric_path and value.step is not None and math.isnan(results.get(key, 0)):
                del results[key]  # In place, so that the loggers do not get it either.
        super()._keep(values, results, monitor, is_merged)
        dicts = self._trainer._logger_connector
        for key, result in results.items():
            value, (hook, _, name) = values[key], key.partition(":")
            if not self._is_news(name, value.tick, result, is_merged):
                continue
            tensor = _as_tensor(result)
            if value.options.logger:
                dicts._logged_metrics[name] = tensor
            if value.options.prog_bar:
                dicts._progress_bar_metrics[name] = tensor.item()
            is_evaluation_step = value.step is not None and ("validation" in hook or "test" in hook)
            if not is_evaluation_step:
                for alias in (*value.options.aliases, key):
                    dicts._callback_metrics[alias.partition(":")[2]] = tensor

    def _is_news(self, name: str, tick: int, result: float, is_merged: bool) -> bool:
        """Whether a result is newer than the one last shown. What a user writes stays until then."""
        shown_tick, shown = self._shown.get(name, (-1, 0.0))
        if tick < shown_tick or (tick == shown_tick and (result == shown or not is_merged)):
            return False
        self._shown[name] = tick, result
        return True

    def state_dict(self) -> dict[str, Any]:
        """The latest values, and the numbers in `callback_metrics`, which a monitor may be about to read."""
        state, shown = super().state_dict(), self._trainer.callback_metrics
        numbers = {
            name: one.item() for name, one in shown.items() if torch.is_tensor(one) and one.numel() == 1
        }
        return state | {"callback_metrics": numbers}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore what `state_dict` returned."""
        super().load_state_dict(state)
        self._shown.clear()
        for name, number in state["callback_metrics"].items():
            self._trainer._logger_connector._callback_metrics[name] = _as_tensor(number)

    # The loggers.

    def add_point(self, stage_metrics: StageMetrics, is_forced: bool = False) -> None:
        """Make a point of the per-step values. Lightning numbers an update's point from 0."""
        progress, interval = self._context.progress, self._context.settings.outputs.log_every_n_steps
        if stage_metrics.stage is not Stage.TRAINING:
            self._time.global_step = self.evaluation_step
        elif (
            interval
            and not progress.batches_in_window
            and (is_forced or progress.global_step % interval == 0)
        ):
            self._time.global_step = progress.global_step - 1
        else:
            return
        self._time.epoch = self._trainer.current_epoch
        super().add_point(stage_metrics)

    def write_epoch(self, stage_metrics: StageMetrics) -> None:
        """Write the epoch's values, at the step of the latest update."""
        step = self._trainer.fit_loop.epoch_loop._batches_that_stepped
        self._time.global_step = step - 1 if stage_metrics.stage is Stage.TRAINING else step
        self._time.epoch = self._trainer.current_epoch
        self._epoch_values = stage_metrics.unwritten
        self._is_writing_epoch = True
        super().write_epoch(stage_metrics)
        self._is_writing_epoch = False

    def _send(self, stage_metrics: StageMetrics, results: dict[str, float], step: int, epoch: int) -> None:
        if not results or stage_metrics.stage is Stage.SANITY_CHECKING:
            return
        point = _as_numbers(results)
        if self._is_writing_epoch or stage_metrics.stage is Stage.TRAINING:
            if "step" in point:
                step = int(point.pop("step"))
            else:
                point.setdefault("epoch", epoch)
        for logger in self._trainer.loggers:
            logger.log_metrics(metrics=point, step=step)
            logger.save()

    def by_loader(self, loader_names: list[str]) -> list[dict[str, torch.Tensor]]:
        """The latest evaluation's values, as `validate` and `test` return them: a dict for each loader."""
        found: list[dict[str, torch.Tensor]] = [{} for _ in loader_names]
        for key, value in self._epoch_values.items():
            own = [index for index, name in enumerate(loader_names) if key.endswith(f"/{name}")]
            loaders = own or self._loaders_of.get(key) or self._loaders_of.get(key.removesuffix("_epoch"))
            for index, values in enumerate(found):
                if not loaders or index in loaders or len(found) == 1:
                    values[key.partition(":")[2]] = _as_tensor(value)
        return found


def logging_interval(trainer: Any) -> int:
    """The number of updates between two points, or 0 if there are no points."""
    if not trainer.loggers:
        return 0
    return 1 if trainer.fast_dev_run else int(trainer.log_every_n_steps)


def _as_tensor(value: float) -> torch.Tensor:
    dtype = torch.promote_types(torch.get_default_dtype(), torch.float32)
    return torch.tensor(value, dtype=dtype, device="cpu")


def _as_numbers(results: dict[str, float]) -> dict[str, float]:
    return {key.partition(":")[2]: _as_tensor(value).item() for key, value in results.items()}


@contextmanager
def checking_logs_once(module_class: Any) -> Iterator[None]:
    """Have `LightningModule.log` skip its checks for a call that has passed them before.

    The checks take longer than a small model's forward pass. The class is changed, and not the module, so
    that a subclass's `super().log` gains too, and a copy of the module holds nothing of this run.
    """
    original = module_class.log
    if hasattr(original, "checks_once"):  # A run around this one, or in another thread, has done it.
        yield
        return

    @wraps(original)
    def log(module: Any, name: str, value: Any, *args: Any, **kwargs: Any) -> None:
        run = getattr(module._trainer, "_treadle_run", None)
        if run is None or len(args) > 8:  # The ninth is `batch_size`, which may differ in each call.
            return original(module, name, value, *args, **kwargs)  # type: ignore[no-any-return]
        metrics, batch_size = run.metrics, kwargs.pop("batch_size", None)
        call = (module._current_fx_name, name, metrics.loader_idx)
        known = metrics.checked.get(call)
        if known is not None and known[0] == args and known[1] == kwargs:
            return metrics.buffer.record(known[2], value, batch_size, known[3])  # type: ignore[no-any-return]
        original(module, name, value, *args, batch_size=batch_size, **kwargs)
        if call in metrics.resolved:
            metrics.checked[call] = (args, kwargs, *metrics.resolved[call])
        return None

    log.checks_once = True  # type: ignore[attr-defined]
    module_class.log = log
    try:
        yield
    finally:
        module_class.log = original

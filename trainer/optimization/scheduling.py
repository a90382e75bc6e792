"""When learning-rate schedulers advance."""

from dataclasses import dataclass, field

import torch

from ..context import RunContext
from .config import OptimizerConfig, SchedulerConfig
from .step import FastOptimizerStep


@dataclass
class _Clock:
    """How far one scheduler has come. Checkpoints hold these fields as a tuple, in this order."""

    updates: int = 0  # How many updates have stepped the scheduler's optimizer.
    advanced_at: int = 0  # The value of `updates` when the scheduler last advanced.
    monitor_version: int = -1  # The version of the monitored value that it last used.


@dataclass
class _Entry:
    config: SchedulerConfig
    fast_step: FastOptimizerStep
    clock: _Clock = field(default_factory=_Clock)


class Scheduling:
    """Advances each scheduler when it is due, unless its optimizer has not stepped or its monitor is stale.

    The fit loop calls the `after_` methods. In manual mode they advance nothing, since the module does.
    """

    def __init__(
        self, context: RunContext, config: OptimizerConfig, optimizer_steps: list[FastOptimizerStep]
    ) -> None:
        self._context = context
        self._optimizer_steps = optimizer_steps
        self.entries: list[_Entry] = []
        if context.module.automatic_optimization:
            for scheduler, settings in zip(config.schedulers, config.settings["schedulers"], strict=True):
                self.entries.append(_Entry(scheduler, optimizer_steps[settings["optimizer"]]))

    def after_update(self) -> None:
        """Advance the schedulers whose interval is "step". `global_step` has just advanced."""
        for entry in self.entries:
            if entry.fast_step.has_stepped:
                entry.clock.updates += 1
                if entry.config.interval == "step" and entry.clock.updates % entry.config.frequency == 0:
                    self._advance(entry)
        for fast_step in self._optimizer_steps:
            fast_step.has_stepped = False

    def after_batches(self) -> None:
        """Advance the epoch schedulers that need no metric, before the epoch's validation."""
        for entry in self.entries:
            if self._is_due_this_epoch(entry.config) and not entry.config.reduce_on_plateau:
                self._advance(entry)

    def after_validation(self, names: set[str], ends_epoch: bool) -> None:
        """Advance the plateau schedulers that monitor one of the metrics that a validation has logged."""
        for entry in self.entries:
            config = entry.config
            is_due = config.interval == "step" or (self._is_due_this_epoch(config) and not ends_epoch)
            if config.reduce_on_plateau and is_due and config.monitor in names:
                self._advance(entry)

    def after_epoch(self) -> None:
        """Advance the plateau schedulers, now that the epoch's end hooks have logged their metrics."""
        for entry in self.entries:
            config = entry.config
            if config.reduce_on_plateau and (config.interval == "step" or self._is_due_this_epoch(config)):
                self._advance(entry)

    def load_clocks(self, clocks: list[tuple[int, int, int] | None]) -> None:
        """Load the saved clocks. A scheduler that the checkpoint lacks has `None`, and starts from zero."""
        for entry, saved in zip(self.entries, clocks, strict=True):
            entry.clock = _Clock(*saved) if saved else _Clock()

    def _is_due_this_epoch(self, config: SchedulerConfig) -> bool:
        return config.interval == "epoch" and (self._context.progress.epoch + 1) % config.frequency == 0

    def _advance(self, entry: _Entry) -> None:
        config, clock = entry.config, entry.clock
        follows_monitor = config.reduce_on_plateau and config.interval == "step"
        if clock.updates == clock.advanced_at and not follows_monitor:
            return
        metric = None
        if config.reduce_on_plateau:
            monitored = self._context.metric_tracker.monitor(str(config.monitor), config.strict)
            if monitored is None or monitored.version <= clock.monitor_version:
                return
            clock.monitor_version = monitored.version
            metric = torch.tensor(monitored.value, dtype=torch.float64)
        clock.advanced_at = clock.updates
        self._context.module.lr_scheduler_step(config.scheduler, metric)

"""When learning-rate schedulers advance."""

from collections.abc import Callable
from dataclasses import astuple, dataclass
from typing import Any

import torch

from ..metrics.tracker import MetricTracker
from .configuration import OptimizerConfig, SchedulerConfig
from .stepping import FastOptimizerStep


@dataclass
class _Clock:
    updates: int = 0  # Those in which the scheduler's optimizer stepped.
    advanced_at: int = 0
    stamp: int = -1  # Of the monitor's value that was used last.


class Scheduling:
    """Advances each scheduler, unless its optimizer has not stepped or its monitor is not fresh."""

    def __init__(
        self,
        configuration: OptimizerConfig,
        steppers: list[FastOptimizerStep],
        metric_tracker: MetricTracker,
        advance: Callable[[Any, Any], None],
    ) -> None:
        self._metric_tracker, self._advance, self._steppers = metric_tracker, advance, steppers
        self._entries = [
            (config, steppers[settings["optimizer"]], _Clock())
            for config, settings in zip(
                configuration.schedulers, configuration.settings["schedulers"], strict=True
            )
        ]

    def after_update(self) -> None:
        """A window has closed."""
        for config, stepper, clock in self._entries:
            if stepper.has_stepped:
                clock.updates += 1
                if config.interval == "step" and clock.updates % config.frequency == 0:
                    self._try(config, clock)
        for stepper in self._steppers:
            stepper.has_stepped = False

    def after_batches(self, epoch: int) -> None:
        """An epoch's batches have run, and its validation has not."""
        for config, _, clock in self._entries:
            if _is_its_epoch(config, epoch) and not config.reduce_on_plateau:
                self._try(config, clock)

    def after_validation(self, epoch: int, names: set[str], ends_epoch: bool) -> None:
        """A validation has ended, which logged these names."""
        for config, _, clock in self._entries:
            is_due = config.interval == "step" or (_is_its_epoch(config, epoch) and not ends_epoch)
            if config.reduce_on_plateau and is_due and config.monitor in names:
                self._try(config, clock)

    def after_epoch(self, epoch: int) -> None:
        """An epoch's hooks have run."""
        for config, _, clock in self._entries:
            if config.reduce_on_plateau and (config.interval == "step" or _is_its_epoch(config, epoch)):
                self._try(config, clock)

    def _try(self, config: SchedulerConfig, clock: _Clock) -> None:
        follows_monitor = config.reduce_on_plateau and config.interval == "step"
        if clock.updates == clock.advanced_at and not follows_monitor:
            return
        metric = None
        if config.reduce_on_plateau:
            reading = self._metric_tracker.monitor(str(config.monitor), config.strict)
            if reading is None or reading.version <= clock.stamp:
                return
            clock.stamp, metric = reading.version, torch.tensor(reading.value, dtype=torch.float64)
        clock.advanced_at = clock.updates
        self._advance(config.scheduler, metric)

    def state_dict(self) -> list[tuple[int, int, int]]:
        """How far each scheduler's clock has come."""
        return [(clock.updates, clock.advanced_at, clock.stamp) for _, _, clock in self._entries]

    def load_state_dict(self, state: list[tuple[int, int, int] | None]) -> None:
        """Take back what `state_dict` returned. A scheduler that is new has `None`, and starts from zero."""
        for (_, _, clock), saved in zip(self._entries, state, strict=True):
            clock.updates, clock.advanced_at, clock.stamp = saved or astuple(_Clock())


def _is_its_epoch(config: SchedulerConfig, epoch: int) -> bool:
    return config.interval == "epoch" and (epoch + 1) % config.frequency == 0

"""The Trainer's arguments, validated and with defaults filled in, in groups by what reads them."""

import math
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from .utils.durations import Duration, to_seconds
from .utils.errors import bad_input
from .utils.messages import describe, warn


def check_count(name: str, value: Any, least: int, optional: bool = False) -> None:
    """Raise unless `value` is a whole number of at least `least`, or is `None` and `optional`."""
    if optional and value is None:
        return
    is_whole = hasattr(value, "__index__") and not isinstance(value, bool)
    if not is_whole or value < least:
        raise ValueError(f"{name} expected a whole number of at least {least}, received {describe(value)}.")


def check_flag(name: str, value: Any, *others: Any) -> None:
    """Raise unless `value` is `True`, `False` or one of `others`."""
    if not isinstance(value, bool) and value not in others:
        raise ValueError(f"{name} expected one of {[True, False, *others]}, received {describe(value)}.")


def batches_or_fraction(name: str, value: Any, default: float = 1.0) -> int | float:
    """Validate an argument that is a number of batches (an int) or a fraction of them (a float)."""
    if value is None:
        return default
    if isinstance(value, float) and 0 <= value <= 1:
        return value
    if isinstance(value, bool) or not isinstance(value, int | float) or value < 0 or value % 1:
        raise ValueError(
            f"{name} expected a number of batches, or a fraction from 0.0 to 1.0, received {describe(value)}."
        )
    return int(value)


@dataclass
class Limits:
    """When a fit ends. A maximum of -1 means no limit."""

    max_epochs: int
    max_steps: int
    max_seconds: float
    min_epochs: int | None
    min_steps: int | None

    @classmethod
    def parse(
        cls,
        max_epochs: int | None,
        max_steps: int | None,
        max_time: Duration | None,
        min_epochs: int | None,
        min_steps: int | None,
    ) -> "Limits":
        """The limits that these arguments of the Trainer ask for."""
        check_count("max_epochs", max_epochs, -1, optional=True)
        check_count("max_steps", max_steps, -1, optional=True)
        check_count("min_epochs", min_epochs, 0, optional=True)
        check_count("min_steps", min_steps, 0, optional=True)
        max_steps = -1 if max_steps is None else max_steps
        if max_epochs is None:
            max_epochs = 1000 if max_steps == -1 and max_time is None else -1
        seconds = math.inf if max_time is None else to_seconds(max_time, "max_time")
        return cls(max_epochs, max_steps, seconds, min_epochs, min_steps)

    def minimum_met(self, epochs: int, steps: int) -> bool:
        """Whether a fit that has come this far may stop early."""
        return epochs >= (self.min_epochs or 0) and steps >= (self.min_steps or 0)


@dataclass
class ValidationSchedule:
    """When a fit validates."""

    interval: int | float
    """An int is a number of batches between validations, and a float is a fraction of an epoch."""
    seconds: float
    """The time between validations if `val_check_interval` is a duration, and otherwise infinite."""
    every_n_epochs: int | None
    sanity_batches: int | float
    at_start: bool
    every_n_steps: int | None = None
    """If this is set, validation goes by `global_step`, and by none of the above."""

    @classmethod
    def parse(
        cls,
        interval: int | float | Duration | None,
        every_n_epochs: int | None,
        every_n_steps: int | None,
        at_start: bool,
        sanity_batches: int | None,
    ) -> "ValidationSchedule":
        """The schedule that these arguments of the Trainer ask for."""
        check_count("check_val_every_n_epoch", every_n_epochs, 1, optional=True)
        check_count("num_sanity_val_steps", sanity_batches, -1, optional=True)
        check_count("val_every_n_steps", every_n_steps, 1, optional=True)
        check_flag("val_at_start", at_start)
        if sanity_batches is None:
            sanity_batches = 0 if at_start else 2  # A whole validation finds all that the check would.
        sanity = math.inf if sanity_batches == -1 else sanity_batches
        if every_n_steps is not None:
            if interval is not None or every_n_epochs not in (1, None):
                other = "check_val_every_n_epoch" if interval is None else "val_check_interval"
                raise ValueError(f"val_every_n_steps and {other} both say when to validate. Give only one.")
            return cls(1.0, math.inf, None, sanity, at_start, every_n_steps)
        if isinstance(interval, str | timedelta | dict):
            return cls(1.0, to_seconds(interval, "val_check_interval"), every_n_epochs, sanity, at_start)
        batches = batches_or_fraction("val_check_interval", interval)
        if batches == 0:
            raise ValueError(
                "val_check_interval must be above 0. To skip validation, pass limit_val_batches=0."
            )
        if every_n_epochs is None and isinstance(batches, float) and interval is not None:
            raise ValueError(
                f"With check_val_every_n_epoch=None, val_check_interval counts batches across epochs, so it "
                f"expected a whole number, and received {interval}."
            )
        return cls(batches, math.inf, every_n_epochs, sanity, at_start)

    def batches_between(self, epoch_length: int | float) -> int | None:
        """The batches from one validation to the next, or `None` if they go by epochs or time."""
        if isinstance(self.interval, int):
            if self.every_n_epochs is not None and self.interval > epoch_length:
                raise bad_input(
                    ValueError(
                        f"val_check_interval={self.interval} is more than an epoch's {epoch_length} batches. "
                        "Lower it, or pass check_val_every_n_epoch=None to count batches across epochs."
                    )
                )
            return self.interval
        if self.interval < 1 and epoch_length == math.inf:
            raise bad_input(
                ValueError(
                    f"val_check_interval={self.interval} is a fraction, but the training loader has no "
                    "length. Give a number of batches."
                )
            )
        return max(1, int(epoch_length * self.interval)) if self.interval < 1 else None

    def validates_in_epoch(self, epoch: int) -> bool:
        """Whether there is validation in this epoch."""
        return self.every_n_epochs is None or (epoch + 1) % self.every_n_epochs == 0


@dataclass
class UpdateSettings:
    """Gradient accumulation and clipping."""

    accumulate: int
    clip_value: float | None
    clip_algorithm: str | None

    def __post_init__(self) -> None:
        check_count("accumulate_grad_batches", self.accumulate, 1)
        value = self.clip_value
        is_number = isinstance(value, int | float) and not isinstance(value, bool)
        if value is not None and not (is_number and value >= 0):
            raise ValueError(
                f"gradient_clip_val expected a number of at least 0, received {describe(value)}."
            )
        if self.clip_algorithm not in (None, "norm", "value"):
            raise ValueError(
                f"gradient_clip_algorithm expected 'norm' or 'value', received {self.clip_algorithm!r}."
            )


@dataclass(frozen=True)
class OutputSettings:
    """How much of the steps' outputs is kept, and how often logged values are written."""

    output_memory: int
    keep_outputs: bool | list[str] | None
    log_every_n_steps: int

    def __post_init__(self) -> None:
        check_count("output_memory", self.output_memory, 0)
        kept = self.keep_outputs
        is_names = isinstance(kept, list | tuple) and set(map(type, kept)) == {str}
        if not (kept is None or isinstance(kept, bool) or is_names):
            raise ValueError(
                "keep_outputs expected True, False, None or a list of one or more field names such as "
                f"['preds'], received {kept!r}."
            )
        check_count("log_every_n_steps", self.log_every_n_steps, 0)


@dataclass
class TorchSettings:
    """The global torch flags and modes that are set for the duration of a run."""

    deterministic: bool | str | None
    benchmark: bool | None
    detect_anomaly: bool
    inference_mode: bool
    compile: bool | str
    autotune: bool = False

    def __post_init__(self) -> None:
        check_flag("deterministic", self.deterministic, "warn", None)
        check_flag("benchmark", self.benchmark, None)
        check_flag("detect_anomaly", self.detect_anomaly)
        check_flag("inference_mode", self.inference_mode)
        check_flag("compile", self.compile, "static")
        check_flag("autotune", self.autotune)
        if self.deterministic and self.benchmark:
            warn(
                "benchmark=True lets cuDNN choose kernels by timing them, "
                "which deterministic=True cannot repeat."
            )


@dataclass(frozen=True)
class DataSettings:
    """How the stages' loaders are used."""

    limits: dict[str, int | float]
    """The `limit_*_batches` arguments, under the keys `train`, `val`, `test` and `predict`."""
    reload_every: int
    overfit: int | float
    use_distributed_sampler: bool

    def __post_init__(self) -> None:
        check_count("reload_dataloaders_every_n_epochs", self.reload_every, 0)
        check_flag("use_distributed_sampler", self.use_distributed_sampler)

    @property
    def unshuffle(self) -> bool:
        """Whether training and validation read their samples in order."""
        return bool(self.overfit)


@dataclass(frozen=True)
class Settings:
    """All the settings of one Trainer. The loops read them through `RunContext.settings`."""

    limits: Limits
    validation: ValidationSchedule
    updates: UpdateSettings
    outputs: OutputSettings
    torch: TorchSettings
    data: DataSettings

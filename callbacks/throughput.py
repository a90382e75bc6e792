"""Send batches, samples and tokens per second to the loggers."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar

from treadle.accelerator import accelerator_for
from treadle.core.callback import Callback

if TYPE_CHECKING:
    from treadle import Module, Trainer


@dataclass
class _Meter:
    """Counts batches, samples and tokens since a start time. Without a start time it counts nothing."""

    since: float | None = None
    work: Counter[str] = field(default_factory=Counter)


class ThroughputMonitor(Callback):
    """Logs rates such as `train/device/samples_per_sec`, and waits for the GPU only to write a point.

    A training point covers the steps since the last one, without the validations between them. A
    validation, test or prediction gives one point. With several processes, `train/samples_per_sec` and
    its like are rank 0's rates times their number.

    Args:
        batch_size_fn: The number of samples in a batch. The default is the Trainer's own count.
        length_fn: The number of items (tokens, say) in a batch, for `items_per_sec`.
        available_flops: The device's peak. With it, a module that has `flops_per_batch` gets `mfu`
            beside `flops_per_sec`.
    """

    _unsupported_overrides: ClassVar[Mapping[str, str]] = {
        "_start": "Override on_train_start or on_validation_start",
        "_update": "Pass batch_size_fn= or length_fn=, or override on_train_batch_end",
        "_compute": "Override on_train_batch_end or on_validation_end",
    }

    def __init__(
        self,
        batch_size_fn: Callable[[Any], int] | None = None,
        length_fn: Callable[[Any], int] | None = None,
        available_flops: float | None = None,
    ) -> None:
        self.batch_size_fn = batch_size_fn
        self.length_fn = length_fn
        self.available_flops = available_flops
        self._training, self._evaluation = _Meter(), _Meter()
        self._written_step = 0

    def on_train_start(self, trainer: Trainer, pl_module: Module) -> None:
        """Start the clock."""
        self._training, self._written_step = _Meter(_now(trainer)), trainer.global_step

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: Module, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        """Count the batch, and log a point if one is due."""
        self._count(self._training, trainer, pl_module, batch)
        step, every = trainer.global_step, trainer.log_every_n_steps
        if every and step % every == 0 and step != self._written_step:
            self._written_step = step
            self._write(self._training, trainer, "train")

    def on_train_end(self, trainer: Trainer, pl_module: Module) -> None:
        """Log the steps since the last point."""
        self._write(self._training, trainer, "train")

    def on_validation_start(self, trainer: Trainer, pl_module: Module) -> None:
        """Start the clock."""
        self._evaluation = _Meter(_now(trainer))

    def on_validation_batch_end(
        self,
        trainer: Trainer,
        pl_module: Module,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        """Count the batch."""
        if not trainer.sanity_checking:
            self._count(self._evaluation, trainer, pl_module, batch)

    def on_validation_end(self, trainer: Trainer, pl_module: Module) -> None:
        """Log the point, and take this time out of training's."""
        if self._training.since is not None and self._evaluation.since is not None:
            self._training.since += _now(trainer) - self._evaluation.since
        self._write(self._evaluation, trainer, str(trainer.state.stage))
        self._evaluation = _Meter()

    on_test_start = on_predict_start = on_validation_start
    on_test_batch_end = on_predict_batch_end = on_validation_batch_end
    on_test_end = on_predict_end = on_validation_end

    def _count(self, meter: _Meter, trainer: Trainer, module: Module, batch: Any) -> None:
        work = meter.work
        work["batches"] += 1
        work["samples"] += self.batch_size_fn(batch) if self.batch_size_fn else trainer.last_batch_size
        if self.length_fn:
            work["items"] += self.length_fn(batch)
        if flops := getattr(module, "flops_per_batch", None):
            work["flops"] += flops

    def _write(self, meter: _Meter, trainer: Trainer, stage: str) -> None:
        if not meter.work or meter.since is None:
            return
        now = _now(trainer)
        rates = {f"{name}_per_sec": float(count) / (now - meter.since) for name, count in meter.work.items()}
        point = {f"{stage}/device/{name}": rate for name, rate in rates.items()}
        if trainer.world_size > 1:
            data_shards = trainer.strategy.communicator.data_parallel_size
            point |= {f"{stage}/{name}": rate * data_shards for name, rate in rates.items()}
        if self.available_flops and "flops_per_sec" in rates:
            tensor_size = trainer.strategy.communicator.tensor_size  # So many devices share a batch's work.
            point[f"{stage}/device/mfu"] = rates["flops_per_sec"] / (self.available_flops * tensor_size)
        trainer.log_metrics(point)
        meter.since, meter.work = now, Counter()


def _now(trainer: Trainer) -> float:
    accelerator_for(trainer.strategy.root_device).synchronize()
    return time.perf_counter()

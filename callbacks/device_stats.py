"""Send the use of memory and processors to the loggers."""

from __future__ import annotations

import importlib.util
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, ClassVar

from treadle.accelerator import accelerator_for
from treadle.core.callback import Callback, called_by_overrides
from treadle.core.hooks import overrides
from treadle.utils.errors import bad_input

if TYPE_CHECKING:
    from treadle import Module, Trainer


class DeviceStatsMonitor(Callback):
    """Logs rank 0's memory under `DeviceStatsMonitor/`, every `log_every_n_steps`.

    A validation, test or prediction adds a point at its end, under `DeviceStatsMonitor/<stage>/`.

    Args:
        cpu_stats: Log the host's memory and load, which needs `psutil`. The default is to do so when
            there is no GPU.
    """

    _unsupported_overrides: ClassVar[Mapping[str, str]] = {"_cpu_stats": "Set cpu_stats"}
    _due_at: tuple[int, int] | None = None  # The epoch and the batch after which a point was last due.
    _is_let_through = False

    def __init__(self, cpu_stats: bool | None = None) -> None:
        self.cpu_stats = cpu_stats

    def setup(self, trainer: Trainer, pl_module: Module, stage: str) -> None:
        """Fail now, not at the first point, if `psutil` is missing."""
        if self._watches_host(trainer) and importlib.util.find_spec("psutil") is None:
            raise bad_input(
                ModuleNotFoundError(
                    "DeviceStatsMonitor reads the host's figures with psutil. "
                    "Run `pip install psutil`, or pass cpu_stats=False."
                )
            )

    def on_after_update(self, trainer: Trainer, pl_module: Module) -> None:
        """Log a point, if one is due."""
        if (every := trainer.log_every_n_steps) and trainer.global_step % every == 0:
            self._due_at = (trainer.current_epoch, trainer.batches_done)
            if not overrides(self, "on_train_batch_end"):
                self._get_and_log_device_stats(trainer, "on_train_batch_end")

    @called_by_overrides
    def on_train_batch_end(
        self, trainer: Trainer, pl_module: Module, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        """Log a point if one is due, in place of `on_after_update`."""
        if self._due_at == (trainer.current_epoch, trainer.batches_done):
            self._get_and_log_device_stats(trainer, "on_train_batch_end")

    @called_by_overrides
    def on_validation_batch_end(
        self,
        trainer: Trainer,
        pl_module: Module,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        """Let this evaluation have its point. An override that never calls this holds the point back."""
        self._is_let_through = True

    on_test_batch_end = on_validation_batch_end

    def on_validation_end(self, trainer: Trainer, pl_module: Module) -> None:
        """Log a point."""
        stage = trainer.state.stage
        hook = f"on_{stage.hook_name}_batch_end" if stage else ""
        if not trainer.sanity_checking and (self._is_let_through or not overrides(self, hook)):
            self._get_and_log_device_stats(trainer, hook)
        self._is_let_through = False

    on_test_end = on_predict_end = on_validation_end

    def _watches_host(self, trainer: Trainer) -> bool:
        if self.cpu_stats is not None:
            return self.cpu_stats
        return not accelerator_for(trainer.strategy.root_device).is_gpu

    def _get_and_log_device_stats(self, trainer: Trainer, key: str) -> None:
        """Log a point. `key` tells a subclass which of Lightning's hooks would have logged it."""
        stats: dict[str, Any] = _host_stats() if self._watches_host(trainer) else {}
        stats |= accelerator_for(trainer.strategy.root_device).memory_stats()
        groups = ["DeviceStatsMonitor"] + ([] if trainer.training else [str(trainer.state.stage)])
        if stats and trainer.is_global_zero and not trainer.fast_dev_run:
            for logger in trainer.loggers:
                join = logger.group_separator.join
                point = {join([*groups, name]): float(value) for name, value in stats.items()}
                logger.log_metrics(point, trainer.global_step)


def _host_stats() -> dict[str, float]:
    import psutil  # type: ignore[import-untyped]

    return {
        "process_rss_bytes": psutil.Process().memory_info().rss,
        "cpu_percent": psutil.cpu_percent(),
        "cpu_vm_percent": psutil.virtual_memory().percent,
        "cpu_swap_percent": psutil.swap_memory().percent,
    }

"""Send the use of memory and processors to the loggers."""

from __future__ import annotations

import importlib.util
from typing import TYPE_CHECKING, Any

import torch

from treadle.callback import Callback

if TYPE_CHECKING:
    from treadle import Module, Trainer

_CUDA_STATS = (
    "allocated_bytes.all.current",
    "allocated_bytes.all.peak",
    "reserved_bytes.all.current",
    "reserved_bytes.all.peak",
    "inactive_split_bytes.all.current",
    "num_alloc_retries",
    "num_ooms",
)


class DeviceStatsMonitor(Callback):
    """Logs the first process's memory under `DeviceStatsMonitor/`, every `log_every_n_steps`.

    A validation, test or prediction adds a point at its end, under `DeviceStatsMonitor/<stage>/`.

    Args:
        cpu_stats: Log the host's memory and load, which needs `psutil`. The default is to do so when
            there is no GPU.
    """

    def __init__(self, cpu_stats: bool | None = None) -> None:
        self.cpu_stats = cpu_stats

    def setup(self, trainer: Trainer, pl_module: Module, stage: str) -> None:
        """Fail now, not at the first point, if `psutil` is missing."""
        if self._watches_host(trainer) and importlib.util.find_spec("psutil") is None:
            raise ModuleNotFoundError(
                "DeviceStatsMonitor reads the host's figures with psutil. "
                "Run `pip install psutil`, or pass cpu_stats=False."
            )

    def on_after_update(self, trainer: Trainer, pl_module: Module) -> None:
        """Log a point, if one is due."""
        if (every := trainer.log_every_n_steps) and trainer.global_step % every == 0:
            self._write(trainer, "DeviceStatsMonitor")

    def on_validation_end(self, trainer: Trainer, pl_module: Module) -> None:
        """Log a point."""
        if not trainer.sanity_checking:
            self._write(trainer, f"DeviceStatsMonitor/{trainer.state.stage}")

    on_test_end = on_predict_end = on_validation_end

    def _watches_host(self, trainer: Trainer) -> bool:
        return trainer.strategy.root_device.type != "cuda" if self.cpu_stats is None else self.cpu_stats

    def _write(self, trainer: Trainer, prefix: str) -> None:
        stats: dict[str, Any] = _host_stats() if self._watches_host(trainer) else {}
        if (device := trainer.strategy.root_device).type == "cuda":
            memory = torch.cuda.memory_stats(device)
            stats |= {name: memory.get(name, 0) for name in _CUDA_STATS}
        if stats:
            trainer.log_metrics({f"{prefix}/{name}": float(value) for name, value in stats.items()})


def _host_stats() -> dict[str, float]:
    import psutil  # type: ignore[import-untyped]

    return {
        "process_rss_bytes": psutil.Process().memory_info().rss,
        "cpu_percent": psutil.cpu_percent(),
        "cpu_vm_percent": psutil.virtual_memory().percent,
        "cpu_swap_percent": psutil.swap_memory().percent,
    }

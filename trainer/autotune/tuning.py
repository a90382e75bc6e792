"""One way to run training, and how it is applied to the step and to torch."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch

from ..accelerator import kernel_benchmarking
from ..context import RunContext
from ..loops.steps import Call
from ..optimization.base import Updates
from ..state import Stage
from ..utils.messages import notice
from .layout import with_channels_last


@dataclass(frozen=True)
class Tuning:
    """What `autotune` changes. A field at its default leaves that setting as the user has it.

    Checkpoints store these fields by name.
    """

    channels_last: bool = False
    cudnn_benchmark: bool = False
    threads: int | None = None
    workers: int | None = None
    prefetch_factor: int | None = None
    compile: bool | Literal["static"] = False

    def __str__(self) -> str:
        changes = {
            "channels-last": self.channels_last,
            "cuDNN's benchmark": self.cudnn_benchmark,
            f"threads={self.threads}": self.threads,
            f"num_workers={self.workers}": self.workers,
            f"prefetch_factor={self.prefetch_factor}": self.prefetch_factor,
            f"compile={self.compile!r}": self.compile,
        }
        return ", ".join(name for name, is_set in changes.items() if is_set) or "no change"

    @contextmanager
    def torch_settings(self) -> Iterator[None]:
        """Set the number of threads and cuDNN's benchmark, and restore them afterwards."""
        threads = torch.get_num_threads()
        with kernel_benchmarking(self.cudnn_benchmark or None):
            if self.threads:
                torch.set_num_threads(self.threads)
            try:
                yield
            finally:
                if self.threads:
                    torch.set_num_threads(threads)


class TunedStep(Updates):
    """The training step and its updates, as the batch loop calls them. `use` switches them to a `Tuning`.

    Args:
        call: The module's step.
        optimization: The fit's optimization.
        usual: The step and updates of a fit without `autotune`: in its precision, and perhaps compiled.
    """

    def __init__(
        self, call: Call, optimization: Updates, context: RunContext, usual: tuple[Call, Updates]
    ) -> None:
        self._uncompiled = call, optimization
        self._context = context
        self._usual = usual
        self.use(Tuning())

    def use(self, tuning: Tuning) -> None:
        """Run the following steps under this tuning."""
        call, updates = self._usual
        self._refusal: type[Exception] | tuple[()] = ()
        if tuning.compile:
            from ..compile import compiled  # It imports torch's compiler, which is slow.
            from ..compile.refusal import Refusal

            call, updates = compiled(*self._uncompiled, Stage.TRAINING, self._context, tuning.compile)
            self._refusal = Refusal
        if tuning.channels_last:
            call = replace(call, function=with_channels_last(call.function))
        self.tuning = tuning
        self._function, self._arity = call.function, call.arity
        for name in ("optimizer_indices", "backward", "update", "end_split"):
            setattr(self, name, getattr(updates, name))  # Bound once, since they run for every batch.

    def run(self, *arguments: Any) -> Any:
        """Run the step. If `compile="static"` refuses a batch, the fit goes on uncompiled."""
        try:
            return self._function(*arguments[: self._arity])
        except self._refusal as refusal:
            notice(f"autotune stops compiling. {refusal}")
        self.use(replace(self.tuning, compile=False))
        return self.run(*arguments)


def usual_step(call: Call, updates: Updates, stage: Stage, context: RunContext) -> tuple[Call, Updates]:
    """A stage's step and updates as they are without `autotune`."""
    if not context.settings.torch.compile:
        return call.in_precision(context), updates
    from ..compile import compiled

    return compiled(call, updates, stage, context)

"""What belongs to training and must not be moved by a validation, or by a hook that a resume reruns."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from ..data.loader_state import generator_states, restore_generators
from ..data.stage_loaders import StageLoaders
from ..utils import rng
from .batches import BatchRunner
from .evaluation import set_modes


class TrainingSide:
    """Training's random streams, and which parameters and submodules the run has frozen or thawed."""

    def __init__(self, module: nn.Module, source: StageLoaders, runner: BatchRunner) -> None:
        self._module, self._source, self._runner = module, source, runner
        self._flags_at_start = self._flags()
        self._set_aside: dict[str, Any] | None = None
        self.start_flags: dict[str, bool] = {}
        """The flags that `on_train_start` has changed."""

    @contextmanager
    def noting_start_flags(self) -> Iterator[None]:
        """`on_train_start` runs inside."""
        before = self._flags()
        yield
        self.start_flags |= dict(sorted(self._flags().items() - before.items()))

    @contextmanager
    def set_aside(self) -> Iterator[None]:
        """An evaluation runs inside. After an exception, both RNG states stay as they are, to be saved."""
        state = self._set_aside = self.state_dict()
        yield
        self._set_aside = None
        self.load_state_dict(state | {"flags": {}})

    def _flags(self) -> dict[str, bool]:
        modes = {f"mode:{name}": module.training for name, module in self._module.named_modules()}
        return modes | {name: parameter.requires_grad for name, parameter in self._module.named_parameters()}

    def state_dict(self) -> dict[str, Any]:
        """Only flags that the run has changed are kept, so those that the user sets beforehand still hold."""
        if self._set_aside:
            return self._set_aside
        before_batch = self._runner.random_before_batch  # If so, the feed's bookmark holds the generators.
        return {
            "random": before_batch or rng.capture(),
            "generators": {} if before_batch else generator_states(self._source.generators),
            "flags": dict(sorted(self._flags().items() - self._flags_at_start.items())),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take back what `state_dict` returned."""
        rng.restore(state["random"])
        restore_generators(self._source.generators, state["generators"])
        if flags := state["flags"]:
            for name in flags:  # They count as changed in later checkpoints, too.
                self._flags_at_start.pop(name, None)
            modules = self._module.named_modules()
            set_modes([(module, flags.get(f"mode:{name}", module.training)) for name, module in modules])
            for name, parameter in self._module.named_parameters():
                parameter.requires_grad = flags.get(name, parameter.requires_grad)

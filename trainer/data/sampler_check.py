"""Whether torchdata's loader can bring a custom sampler back to its position."""

from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from ..utils import rng
from .attributes import is_same
from .epoch_indices import samplers_of
from .loader_state import LoaderState
from .search import has_state

_LIBRARIES = ("torch.", "torchdata.", "builtins")


class SamplerCheck:
    """Watches a stateful DataLoader's custom samplers through one epoch.

    To resume, the loader loads a sampler's state and calls `iter` on it once more. That gives another order
    if `iter` itself shuffles or counts, unless the sampler's state holds its position.
    """

    def __init__(self, loader: Any, memory: LoaderState) -> None:
        is_map_style = isinstance(loader, DataLoader) and not isinstance(loader.dataset, IterableDataset)
        samplers = samplers_of(loader) if is_map_style else []
        custom = [sampler for sampler in samplers if not type(sampler).__module__.startswith(_LIBRARIES)]
        self._memory, self._is_stateful = memory, any(map(has_state, custom))
        self._first_states: Any = None
        self._has_effects = bool(custom) and not self._is_stateful and _iter_has_effects(custom[0], memory)

    def note_fetch(self) -> None:
        """The loader has given a batch."""
        if self._is_stateful and self._first_states is None:
            self._first_states = self._memory.sampler_states()

    def needs_replay(self) -> bool:
        """Whether a resume must run the epoch's batches again, in place of loading the loader's state."""
        if not self._is_stateful:
            return self._has_effects
        return self._first_states is None or is_same(self._first_states, self._memory.sampler_states())


def _iter_has_effects(sampler: Any, memory: LoaderState) -> bool:
    before = memory.capture(), rng.capture()
    is_positioned = has_state(iter(sampler))
    after = memory.capture(), rng.capture()
    memory.restore(before[0])
    rng.restore(before[1])
    return not (is_positioned or is_same(before, after))

"""What a load gives in place of an object that it does not rebuild, and what happens when one is needed.

Reading a checkpoint never fails because of such an object. Only the code that needs it does, with an
error that names the key and the remedy.
"""

import copy
from argparse import Namespace
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NoReturn, Self

import torch

from ...utils import nested
from ...utils.messages import warn
from . import pickling
from .errors import CheckpointError

NEEDS_TRUST = "and unpickling it could run code. If you trust the file, pass weights_only=False."
NOT_DEFINED = "which is not defined here. Import that first."

_LEAVES = frozenset({type(None), bool, int, float, str, torch.Tensor})
_STATE_IS_THERE = (
    "Its state is there: give the stored value's state_dict() to a live object's load_state_dict."
)
_UNKNOWN_FILE = "the checkpoint"


class Placeholder:
    """Stands for a stored object. Its own attributes are private, so that they hide none of the object's."""

    _name: str
    _reason: str
    _record: dict[str, Any]  # What the file held, which a later save writes back unchanged.

    def _explain(self, place: str | None = None) -> str:
        return f"{place or self._record.get('place', 'a value')} holds {self._name}, {self._reason}"

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise CheckpointError(_UNKNOWN_FILE, self._explain())

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        self._refuse()

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        """Raise the error that names the key and the remedy."""
        self._refuse()


class Unavailable(Placeholder):
    """An object that was not unpickled or could not be stored, or whose class this process lacks."""

    def __init__(self, name: str, reason: str = NOT_DEFINED, record: dict[str, Any] | None = None) -> None:
        self._name, self._reason, self._record = name, reason, record or {}

    def __repr__(self) -> str:
        return f"Unavailable({self._name!r})"

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, Unavailable) and (self._name, self._reason) == (other._name, other._reason)
        ) and self._record.get("place") == other._record.get("place")

    def __hash__(self) -> int:
        return hash(self._name)

    __getitem__ = __len__ = __iter__ = __bool__ = __float__ = __enter__ = __exit__ = Placeholder._refuse


class StoredState(Placeholder, OrderedDict[Any, Any]):
    """The `state_dict` of an object that was not unpickled. Pass it to a live object's `load_state_dict`."""

    @classmethod
    def of(cls, name: str, reason: str, record: dict[str, Any]) -> Self:
        """The placeholder for a record that has a `"state"`."""
        stored = cls(record["state"])
        stored._name, stored._reason, stored._record = name, reason, record
        if hasattr(record["state"], "_metadata"):
            vars(stored)["_metadata"] = record["state"]._metadata
        return stored

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise CheckpointError(_UNKNOWN_FILE, f"{self._explain()} {_STATE_IS_THERE}")

    def state_dict(self) -> Any:
        """What the object's own `state_dict` returned, so that one hook serves both kinds of load."""
        return self._record["state"]

    def copy(self) -> Any:
        """A plain copy of the state. Optimizers begin `load_state_dict` with one."""
        return copy.copy(self._record["state"])

    def update(self, *args: Any, **kwargs: Any) -> NoReturn:
        """Averages and meters have this method too, and `dict.update` must not pass for theirs."""
        self._refuse()


def find(value: Any, place: str = "") -> Iterator[tuple[str, Placeholder]]:
    """Each placeholder in `value`, with the expression that reaches it from `place`."""
    return _find(value, place, set())


def _find(value: Any, place: str, seen: set[int]) -> Iterator[tuple[str, Placeholder]]:
    if isinstance(value, Placeholder):
        yield place, value
    elif id(value) not in seen:  # What was unpickled may have cycles.
        seen.add(id(value))
        for key, child in _children(value):
            if isinstance(key, Placeholder):
                yield f"a key of {place}", key
            if type(child) not in _LEAVES:
                yield from _find(child, f"{place}[{key!r}]", seen)


def _children(value: Any) -> list[tuple[Any, Any]]:
    """The children of the containers that `decode` builds, each with its key, field name or index."""
    if isinstance(value, dict):
        return list(dict.items(value))
    if isinstance(value, list | tuple | set | frozenset | deque):
        return [] if _LEAVES.issuperset(map(type, value)) else list(enumerate(value))
    if isinstance(value, Namespace):
        return list(vars(value).items())
    return [] if isinstance(value, Mapping) else nested.items(value)


def explain(value: Any, name: str) -> list[str]:
    """For each placeholder in `value`, which is called `name`: where it is, why, and the remedy."""
    return [placeholder._explain(place) for place, placeholder in find(value, name)]


def require(value: Any, name: str, source: object) -> None:
    """Raise if `value`, which the file `source` holds as `name`, has a placeholder."""
    if problems := explain(value, name):
        raise CheckpointError(source, " ".join(problems[:3]))


def restore(stored: Any, live: Callable[[], Any], name: str, source: object) -> Any:
    """`stored`, with each placeholder replaced by the object that `live()` has under the same key.

    `live` is the `state_dict` method of the object that is about to load `stored`, and is only called
    if there is a placeholder. A live object may replace one if it can load the stored state, if it
    pickles to the same bytes, or if nothing could be stored. Any other placeholder is an error.
    """
    if not any(find(stored)):
        return stored
    restored = _restore(stored, live(), name)
    require(restored, name, source)
    return restored


def _restore(stored: Any, live: Any, place: str) -> Any:
    if isinstance(stored, Placeholder):
        return _take_live(stored, live, place)
    if isinstance(stored, dict) and isinstance(live, Mapping):
        restored = copy.copy(stored)
        for key in stored.keys() & live.keys():
            restored[key] = _restore(stored[key], live[key], f"{place}[{key!r}]")
        return restored
    if type(stored) is not type(live) or not any(find(stored)):
        return stored
    current = dict(nested.items(live))
    changes = {
        key: _restore(child, current[key], f"{place}[{key!r}]") if key in current else child
        for key, child in nested.items(stored)
    }
    if type(stored) in (list, tuple):
        return type(stored)(changes.values())
    return nested.replace(stored, changes) if changes else stored


def _take_live(stored: Placeholder, live: Any, place: str) -> Any:
    record = stored._record
    if isinstance(stored, StoredState) and hasattr(live, "load_state_dict"):
        state = stored.state_dict()
        state = _restore(state, live.state_dict(), place) if any(find(state)) else state
        if any(find(state)):
            return state  # `require` names what is missing in it.
        live.load_state_dict(state)
        return live
    if "problem" in record and not isinstance(stored, StoredState):
        if not pickling.is_code(live):
            warn(f"{place} could not be stored in the checkpoint, so it keeps its present value.")
        return live
    return live if _pickles_to(live, record) else stored


def _pickles_to(live: Any, record: dict[str, Any]) -> bool:
    if "pickle" not in record or record["arrays"]:
        return False
    try:
        return pickling.dump(live).data.equal(record["pickle"].cpu())
    except Exception:  # Pickling runs the user's code.
        return False


def call_load_hook(hook: Callable[[dict[str, Any]], Any], checkpoint: dict[str, Any], source: object) -> None:
    """Call `on_load_checkpoint`, such that reading the key of an unavailable object is an error.

    A hook that only assigns what it reads would otherwise keep a placeholder, and fail much later.
    """
    found = list(find(checkpoint, "checkpoint"))
    if not found:
        hook(checkpoint)
        return
    guarded = _GuardedDict(checkpoint, "checkpoint", source)
    try:
        hook(guarded)
    except Exception as error:
        for place, placeholder in found:
            if isinstance(placeholder, StoredState) and not isinstance(error, CheckpointError):
                error.add_note(f"In {source}, {placeholder._explain(place)} {_STATE_IS_THERE}")
        raise
    finally:
        guarded.write_back()


class _GuardedDict(dict[Any, Any]):
    """A copy of a dict that raises when the key of an `Unavailable` is read."""

    def __init__(self, original: dict[Any, Any], place: str, source: object) -> None:
        super().__init__(original)
        self._original, self._place, self._source = original, place, source
        for key, child in original.items():
            if type(child) is dict and any(find(child)):
                self[key] = _GuardedDict(child, f"{place}[{key!r}]", source)

    def __getitem__(self, key: Any) -> Any:
        value = super().__getitem__(key)
        if not isinstance(value, dict):
            for place, placeholder in find(value, f"{self._place}[{key!r}]"):
                if isinstance(placeholder, Unavailable):
                    raise CheckpointError(self._source, placeholder._explain(place))
        return value

    def get(self, key: Any, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401

    def __reduce__(self) -> Any:
        return dict, (dict(self),)

    def write_back(self) -> dict[Any, Any]:
        """Give the original what the hook changed."""
        self._original.clear()
        for key, child in self.items():
            self._original[key] = child.write_back() if isinstance(child, _GuardedDict) else child
        return self._original

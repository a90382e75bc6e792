"""Placeholders for the objects that a load does not rebuild, and the errors for code that needs one.

A default load unpickles nothing, and reading a checkpoint never fails because of that. Instead, each loader
of state calls `require`, `restore` or `call_load_hook`, whose errors name the key and the remedy.
"""

import copy
from argparse import Namespace
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NoReturn, Self

import torch

from ...utils import nested
from ...utils.messages import warn
from . import CheckpointError, pickling

NEEDS_TRUST = "and unpickling it could run code. If you trust the file, pass weights_only=False."
NOT_DEFINED = "which is not defined here. Import that first."

_LEAF_TYPES = frozenset({type(None), bool, int, float, str, torch.Tensor})
_STATE_HINT = "Its state is there: give the stored value's state_dict() to a live object's load_state_dict."
_UNKNOWN_FILE = "the checkpoint"


class Placeholder:
    """Stands in for a stored object, and raises `CheckpointError` on any use.

    Its own attributes are private, so that an access to any of the real object's attributes raises too.
    """

    _name: str
    _reason: str
    _record: dict[str, Any]  # The object's record in the file (see `serialize`), kept for a later save.

    def _explain(self, key_path: str | None = None) -> str:
        return f"{key_path or self._record.get('key_path', 'a value')} holds {self._name}, {self._reason}"

    def _raise(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise CheckpointError(_UNKNOWN_FILE, self._explain())

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        self._raise()

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        """Raise the error that names the key and the remedy."""
        self._raise()


class Unavailable(Placeholder):
    """An object that was not unpickled or could not be stored, or whose class this process lacks."""

    def __init__(self, name: str, reason: str = NOT_DEFINED, record: dict[str, Any] | None = None) -> None:
        self._name = name
        self._reason = reason
        self._record = record or {}

    def __repr__(self) -> str:
        return f"Unavailable({self._name!r})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Unavailable) and self._explain() == other._explain()

    def __hash__(self) -> int:
        return hash(self._name)

    __getitem__ = __len__ = __iter__ = __bool__ = __float__ = __enter__ = __exit__ = Placeholder._raise


class StoredState(Placeholder, OrderedDict[Any, Any]):
    """The `state_dict` of an object that was not unpickled. Pass it to a live object's `load_state_dict`."""

    @classmethod
    def of(cls, name: str, reason: str, record: dict[str, Any]) -> Self:
        """Make the placeholder for an object's record that has a `"state"`."""
        stored = cls(record["state"])
        stored._name = name
        stored._reason = reason
        stored._record = record
        if hasattr(record["state"], "_metadata"):
            vars(stored)["_metadata"] = record["state"]._metadata
        return stored

    def _raise(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise CheckpointError(_UNKNOWN_FILE, f"{self._explain()} {_STATE_HINT}")

    def state_dict(self) -> Any:
        """Return the stored state as the real object would, so that a hook works with either kind of load."""
        return self._record["state"]

    def copy(self) -> Any:
        """A plain copy of the state. Optimizers begin `load_state_dict` with one."""
        return copy.copy(self._record["state"])

    def update(self, *args: Any, **kwargs: Any) -> NoReturn:
        """Raise, since the caller means the real object's `update` (a meter's, say), not the dict's."""
        self._raise()


def find(value: Any, key_path: str = "", seen: set[int] | None = None) -> Iterator[tuple[str, Placeholder]]:
    """Yield each placeholder in `value`, with the expression that reaches it, starting with `key_path`."""
    seen = seen or set()  # The ids of visited values, since an unpickled object may contain itself.
    if isinstance(value, Placeholder):
        yield key_path, value
    elif id(value) not in seen:
        seen.add(id(value))
        for key, child in _children(value):
            if isinstance(key, Placeholder):
                yield f"a key of {key_path}", key
            if type(child) not in _LEAF_TYPES:
                yield from find(child, f"{key_path}[{key!r}]", seen)


def _children(value: Any) -> list[tuple[Any, Any]]:
    """The children of the containers that `decode` builds, each with its key, field name or index."""
    if isinstance(value, dict):
        return list(dict.items(value))
    if isinstance(value, list | tuple | set | frozenset | deque):
        return [] if _LEAF_TYPES.issuperset(map(type, value)) else list(enumerate(value))
    if isinstance(value, Namespace):
        return list(vars(value).items())
    return [] if isinstance(value, Mapping) else nested.items(value)


def explain(value: Any, name: str) -> list[str]:
    """A sentence for each placeholder in `value`, which is called `name`: its key, cause and remedy."""
    return [placeholder._explain(key_path) for key_path, placeholder in find(value, name)]


def require(value: Any, name: str, file: object) -> None:
    """Raise `CheckpointError` if `value`, which `file` holds as `name`, contains a placeholder."""
    if problems := explain(value, name):
        raise CheckpointError(file, " ".join(problems[:3]))


def restore(stored: Any, live: Callable[[], Any], name: str, file: object) -> Any:
    """`stored`, with each placeholder replaced by the object that `live()` has under the same key.

    `live` is the `state_dict` method of the object that is about to load `stored`, and is only called
    if there is a placeholder. A live object may replace one if it can load the stored state, if it
    pickles to the same bytes, or if nothing could be stored. Any other placeholder is an error.
    """
    if not any(find(stored)):
        return stored
    restored = _restore(stored, live(), name)
    require(restored, name, file)
    return restored


def _restore(stored: Any, live: Any, key_path: str) -> Any:
    if isinstance(stored, Placeholder):
        return _use_live_object(stored, live, key_path)
    if isinstance(stored, dict) and isinstance(live, Mapping):
        restored = copy.copy(stored)
        for key in stored.keys() & live.keys():
            restored[key] = _restore(stored[key], live[key], f"{key_path}[{key!r}]")
        return restored
    if type(stored) is not type(live) or not any(find(stored)):
        return stored
    current = dict(nested.items(live))
    changes = {
        key: _restore(child, current[key], f"{key_path}[{key!r}]") if key in current else child
        for key, child in nested.items(stored)
    }
    if type(stored) in (list, tuple):
        return type(stored)(changes.values())
    return nested.replace(stored, changes) if changes else stored


def _use_live_object(stored: Placeholder, live: Any, key_path: str) -> Any:
    """Return `live` if it may replace the placeholder by the rules of `restore`, else the placeholder."""
    record = stored._record
    if isinstance(stored, StoredState) and hasattr(live, "load_state_dict"):
        state = stored.state_dict()
        if any(find(state)):
            state = _restore(state, live.state_dict(), key_path)
        if any(find(state)):
            return state  # `restore` raises an error that names the placeholders left in it.
        live.load_state_dict(state)
        return live
    if "problem" in record and not isinstance(stored, StoredState):
        if not pickling.is_code(live):
            warn(f"{key_path} could not be stored in the checkpoint, so it keeps its present value.")
        return live
    return live if _has_same_pickle(live, record) else stored


def _has_same_pickle(live: Any, record: dict[str, Any]) -> bool:
    if "pickle" not in record or record["arrays"]:
        return False
    try:
        return pickling.dump(live).data.equal(record["pickle"].cpu())
    except Exception:  # Pickling runs the user's code.
        return False


def call_load_hook(hook: Callable[[dict[str, Any]], Any], checkpoint: dict[str, Any], file: object) -> None:
    """Call `on_load_checkpoint`, such that reading the key of an unavailable object is an error.

    A hook that only assigns what it reads would otherwise keep a placeholder, and fail much later.
    """
    found = list(find(checkpoint, "checkpoint"))
    if not found:
        hook(checkpoint)
        return
    guarded = _GuardedDict(checkpoint, "checkpoint", file)
    try:
        hook(guarded)
    except Exception as error:
        for key_path, placeholder in found:
            if isinstance(placeholder, StoredState) and not isinstance(error, CheckpointError):
                error.add_note(f"In {file}, {placeholder._explain(key_path)} {_STATE_HINT}")
        raise
    finally:
        guarded.write_back()


class _GuardedDict(dict[Any, Any]):
    """A copy of a dict that raises when the key of an `Unavailable` is read."""

    def __init__(self, original: dict[Any, Any], key_path: str, file: object) -> None:
        super().__init__(original)
        self._original = original
        self._key_path = key_path
        self._file = file
        for key, child in original.items():
            if type(child) is dict and any(find(child)):
                self[key] = _GuardedDict(child, f"{key_path}[{key!r}]", file)

    def __getitem__(self, key: Any) -> Any:
        value = super().__getitem__(key)
        if not isinstance(value, dict):
            for key_path, placeholder in find(value, f"{self._key_path}[{key!r}]"):
                if isinstance(placeholder, Unavailable):
                    raise CheckpointError(self._file, placeholder._explain(key_path))
        return value

    def get(self, key: Any, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401

    def __reduce__(self) -> Any:
        return dict, (dict(self),)

    def write_back(self) -> dict[Any, Any]:
        """Copy the hook's changes to the original dict, and return that."""
        self._original.clear()
        for key, child in self.items():
            self._original[key] = child.write_back() if isinstance(child, _GuardedDict) else child
        return self._original

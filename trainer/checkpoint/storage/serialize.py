"""Values to and from the few types that `torch.load(weights_only=True)` accepts.

Any other value is stored as `{"__treadle__": kind, "value": ...}`. Data such as a path or a dataclass is
taken apart, and its class is later looked for among the classes that exist already: nothing is imported
and no constructor runs. The rest is of the kind "object": its `state_dict`, if it has one, and a pickle
that only a trusted load opens.
"""

import dataclasses
import io
from argparse import Namespace
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from datetime import date, datetime, timedelta
from enum import Enum, Flag
from pathlib import Path, PurePath
from types import BuiltinFunctionType, FunctionType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import Dataset

from ...utils import nested
from . import omega, pickling, placeholders
from .classes import class_name, find_class
from .placeholders import NEEDS_TRUST, Placeholder, StoredState
from .placeholders import Unavailable as Unavailable

TAG = "__treadle__"
_SCALARS = frozenset({type(None), bool, int, float, complex, str, torch.dtype, torch.device, torch.Size})
_FACTORIES = {factory.__name__: factory for factory in (list, dict, set, int, float)}
_MAX_DEPTH = 64  # What lies deeper is pickled, before Python's stack runs out.

# The name of the root, then each key on the way to a value.
Place = tuple[Any, ...]


class AttributeDict(dict[str, Any]):
    """A dict whose keys can also be used as attributes."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"There is no {name!r} among {list(self)}.")
        return self[name]

    def __setattr__(self, name: str, value: Any) -> None:
        self[name] = value

    def __delattr__(self, name: str) -> None:
        del self[name]


def encode(value: Any, name: str = "checkpoint", tensor: Callable[[Tensor], Any] = lambda same: same) -> Any:
    """`value` in storable form, in new containers, with `tensor` applied to each tensor."""
    return Encoder().run(value, name, tensor)


def is_plain(value: Any) -> bool:
    """Whether a load without `weights_only=False` gives `value` back."""
    checker = _PlainChecker()
    checker.run(value, "", lambda same: same)
    return checker.is_plain


def decode(value: Any, trusted: bool = False) -> Any:
    """Undo `encode`. Only if `trusted` are objects unpickled; what is not rebuilt becomes a placeholder."""
    cls = type(value)
    if cls in (list, tuple):
        return value if _SCALARS.issuperset(map(type, value)) else cls(decode(one, trusted) for one in value)
    if cls not in (dict, OrderedDict, Counter):
        return value
    if TAG not in value:
        return _with_metadata(cls({key: decode(child, trusted) for key, child in value.items()}), value)
    kind, content = value[TAG], decode(value["value"], trusted)
    if kind == "object":
        return _build_object(content, trusted)
    if "class" not in value:
        return _PLAIN_DECODERS[kind](content)
    fits, build = _CLASS_DECODERS[kind]
    found = find_class(value["class"], may_import=trusted)
    return build(found, content) if found and fits(found) else Unavailable(value["class"])


def unavailable(value: Any) -> list[str]:
    """The names of the objects and classes for which `decode` left a placeholder in `value`."""
    return [placeholder._name for _, placeholder in placeholders.find(value)]


def describe_place(place: Place) -> str:
    """The expression that reaches a value, such as `checkpoint['callbacks'][0]`."""
    return str(place[0]) + "".join(f"[{key!r}]" for key in place[1:])


class Encoder:
    """The walk behind `encode`. Subclasses override `dump` and `stored_object`."""

    def __init__(self) -> None:
        self._tensor: Callable[[Tensor], Any] | None = None
        self._open: dict[int, bool] = {}  # The containers being encoded, and whether each is in a cycle.

    def run(self, value: Any, name: str, tensor: Callable[[Tensor], Any]) -> Any:
        """As `encode`."""
        self._tensor, self._open = tensor, {}
        try:
            return self._encode(value, (name,))
        finally:
            self._tensor = None  # It may hold a copy of the whole state.

    def dump(self, value: Any, place: Place, has_state: bool) -> pickling.Pickled:
        """Pickle an object."""
        return pickling.dump(value)

    def stored_object(self, value: Any, place: Place, record: dict[str, Any]) -> None:
        """Called for each object, with what is stored of it."""

    def _encode(self, value: Any, place: Place) -> Any:
        cls = type(value)
        if cls in _SCALARS or (cls is bytes and value):  # Pickle writes empty bytes as a call.
            return value
        if cls in (list, tuple):
            if _SCALARS.issuperset(map(type, value)):
                return cls(value)
        elif cls is dict:
            if not value:
                return {}
        elif isinstance(value, Tensor) and _is_ordinary(value):
            assert self._tensor is not None
            return self._tensor(value)
        if id(value) in self._open:
            self._open[id(value)] = True
            return None
        self._open[id(value)] = False
        encoded = self._encode_parts(value, place)
        # Only a pickle can hold a cycle. The root must stay a dict, so it loses the reference to itself.
        if self._open.pop(id(value)) and len(place) > 1:
            return self._encode_object(value, place, {})
        return encoded

    def _encode_parts(self, value: Any, place: Place) -> Any:
        cls = type(value)
        if len(self._open) > _MAX_DEPTH:
            return self._encode_object(value, place, {})
        if cls in (list, tuple):
            items = [
                child if type(child) in _SCALARS else self._encode(child, (*place, index))
                for index, child in enumerate(value)
            ]
            return cls(items)
        if cls in (dict, OrderedDict, Counter) and TAG not in value and _SCALARS.issuperset(map(type, value)):
            children = {
                key: child if type(child) in _SCALARS else self._encode(child, (*place, key))
                for key, child in value.items()
            }
            return children if cls is dict else _with_metadata(cls(children), value)
        if isinstance(value, Placeholder):
            return self._encode_placeholder(value, place)
        if isinstance(value, np.number | np.bool_) and type(value.item()) in _SCALARS:
            return value.item()
        if isinstance(value, str) and not isinstance(value, Enum):
            return str.__str__(value)
        taken_apart = None
        with suppress(Exception):  # A user's container can fail in any way, and may still pickle.
            taken_apart = _take_apart(value)
        if taken_apart is None:
            return self._encode_object(value, place, self._encode_state(value, place))
        kind, content = taken_apart
        tagged = {TAG: kind, "value": self._encode_content(kind, content, place)}
        if kind in _CLASS_DECODERS:
            tagged["class"] = class_name(value if kind == "class" else cls)
        return self._encode_object(value, place, {"plain": tagged}) if _is_lossy(kind, value) else tagged

    def _encode_content(self, kind: str, content: Any, place: Place) -> Any:
        if kind != "dict":
            return self._encode(content, place)
        # The keys belong in the place, and not the positions in this list of pairs.
        return [(self._encode(key, place), self._encode(child, (*place, key))) for key, child in content]

    def _encode_state(self, value: Any, place: Place) -> dict[str, Any]:
        state = None
        with suppress(Exception):  # The pickle may still hold what a failing `state_dict` does not give.
            state = None if isinstance(value, type) else value.state_dict()
        if not isinstance(state, dict) or any(map(pickling.is_sharded, state.values())):
            return {}
        return {"state": self._encode(state, place)}

    def _encode_object(self, value: Any, place: Place, record: dict[str, Any]) -> Any:
        record |= {"name": _name_of(value), "place": describe_place(place)}
        try:
            pickled = self.dump(value, place, "state" in record)
        except Exception as error:  # Pickling runs the user's code.
            record["problem"] = f"{type(error).__name__}: {error}"[:200]
        else:
            record["pickle"] = self._encode(pickled.data, place)
            record["arrays"] = [self._encode_array(array) for array in pickled.arrays]
        self.stored_object(value, place, record)
        return {TAG: "object", "value": record}

    def _encode_array(self, array: Any) -> Any:
        assert self._tensor is not None
        return encode(array, tensor=self._tensor)

    def _encode_placeholder(self, placeholder: Placeholder, place: Place) -> Any:
        """Write back what was read, as when rank 0 saves what it gathered from the others."""
        record = placeholder._record or {"name": placeholder._name, "problem": "its class was not imported"}
        encoded = self._encode(record | {"place": describe_place(place)}, place)
        self.stored_object(placeholder, place, encoded)
        return {TAG: "object", "value": encoded}


class _PlainChecker(Encoder):
    is_plain = True

    def _encode_object(self, value: Any, place: Place, record: dict[str, Any]) -> Any:
        self.is_plain = self.is_plain and "plain" in record

    def _encode_state(self, value: Any, place: Place) -> dict[str, Any]:
        return {}

    def _encode_placeholder(self, placeholder: Placeholder, place: Place) -> Any:
        self.is_plain = False


def _is_ordinary(tensor: Tensor) -> bool:
    """Whether its values can be stored as a plain tensor. Those that wrap other tensors cannot."""
    if type(tensor) is Tensor or type(tensor) is nn.Parameter:
        return True
    is_wrapper = type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
    return not is_wrapper and not nn.parameter.is_lazy(tensor)


def _take_apart(value: Any) -> tuple[str, Any] | None:
    """The kind of a value that needs a tag and the simpler value that stands for it, or `None`."""
    match value:
        case Enum():
            return "enum", value.value if isinstance(value, Flag) else value.name
        case PurePath():
            return "path", str(value)
        case Tensor() if nn.parameter.is_lazy(value):
            return "lazy", isinstance(value, nn.Parameter)
        case Tensor():  # A shard would pass for the whole tensor.
            return None if pickling.is_sharded(value) else ("object", _save_wrapper(value))
        case np.ndarray() if pickling.is_plain_array(value):
            raw = torch.from_numpy(np.array(value, order="C").reshape(-1).view(np.uint8))
            return "array", (value.dtype.str, value.shape, raw)
        case bytes() | bytearray():
            return "bytes" if isinstance(value, bytes) else "bytearray", value.hex()
        case set() | frozenset():
            return "set" if isinstance(value, set) else "frozenset", sorted(value, key=repr)
        case deque():
            return "deque", (list(value), value.maxlen)
        case range():
            return "range", (value.start, value.stop, value.step)
        case timedelta():
            return "timedelta", (value.days, value.seconds, value.microseconds)
        case date():
            return "datetime" if isinstance(value, datetime) else "date", value.isoformat()
        case Namespace():
            return "namespace", dict(vars(value))
        case type():
            return ("class", None) if _is_container(value) else None
        case tuple() if hasattr(value, "_fields"):
            return "namedtuple", list(value)
        case defaultdict() if value.default_factory in _FACTORIES.values():
            return "defaultdict", (value.default_factory.__name__, dict(value))  # type: ignore[union-attr]
        case dict():
            return "dict", list(value.items())
        case _ if omega.is_config(value):
            return "omegaconf", omega.take_apart(value)
        case nn.Module() | Dataset():
            return None
        case Mapping():
            return "mapping", dict(value)
        case Sequence():
            return "list", list(value)
        case _ if dataclasses.is_dataclass(value):
            names = [field.name for field in dataclasses.fields(value)]
            fields = {name: getattr(value, name, None) for name in names}
            return "dataclass", fields | getattr(value, "__dict__", {})
    return None


def _is_lossy(kind: str, value: Any) -> bool:
    """Whether a container comes back without its class or attributes, so that a pickle is stored too."""
    if kind == "dict" and not dataclasses.is_dataclass(value):
        return isinstance(value, defaultdict) or bool(getattr(value, "__dict__", None))
    return kind in ("mapping", "list") or (kind == "array" and type(value) is not np.ndarray)


def _name_of(value: Any) -> str:
    if isinstance(value, type | FunctionType | BuiltinFunctionType):
        return f"the {'class' if isinstance(value, type) else 'function'} {value.__name__}"
    return f"an object of type {type(value).__name__}"


def _save_wrapper(tensor: Tensor) -> dict[str, Any]:
    """A file within the file, since torch opens it safely only where the tensor's library is imported."""
    file = io.BytesIO()
    torch.save(tensor.detach(), file)
    return {"name": _name_of(tensor), "file": pickling.as_tensor(file)}


def _with_metadata(mapping: Any, original: Any) -> Any:
    """`load_state_dict` reads each layer's version from this attribute of a state dict."""
    if hasattr(original, "_metadata"):
        mapping._metadata = encode(original._metadata)
    return mapping


def _is_container(cls: type) -> bool:
    """Other classes are pickled, since whoever received one from a file might call it."""
    return nested.kind_of(cls) != "leaf"


def _build_object(record: dict[str, Any], trusted: bool) -> Any:
    reason = NEEDS_TRUST
    if "problem" in record:
        reason = f"which could not be pickled when it was saved ({record['problem']})."
    elif "file" in record:
        with suppress(Exception):
            return torch.load(pickling.as_file(record["file"]), "cpu", weights_only=not trusted)
    elif trusted:
        try:
            return pickling.load(pickling.Pickled(record["pickle"], record["arrays"]))
        except Exception as error:  # Unpickling runs the user's code, and this load may not need the object.
            reason = f"which cannot be unpickled here ({type(error).__name__}: {error})."
    if "plain" in record:
        return record["plain"]
    if isinstance(record.get("state"), dict):
        return StoredState.of(record["name"], reason, record)
    return Unavailable(record["name"], reason, record)


def _build_array(stored: tuple[str, tuple[int, ...], Tensor]) -> Any:
    dtype, shape, raw = stored
    if raw.is_meta:  # Only the file's outline is being read.
        return np.broadcast_to(np.zeros((), dtype), shape)
    return np.frombuffer(bytearray(raw.cpu().numpy()), dtype).reshape(shape)


def _build_config(stored: dict[str, Any]) -> Any:
    for _, placeholder in placeholders.find(stored):  # OmegaConf would inspect it.
        return Unavailable(placeholder._name, placeholder._reason)
    try:
        return omega.build(stored)
    except ImportError:
        return Unavailable(
            "an OmegaConf config", "and OmegaConf is not installed. Run `pip install omegaconf`."
        )


def _build_enum(cls: type[Enum], stored: Any) -> Any:
    if issubclass(cls, Flag):
        return cls(stored)
    return cls.__members__.get(stored, Unavailable(f"{cls.__qualname__}.{stored}"))


def _build_dataclass(cls: type, values: dict[str, Any]) -> Any:
    instance: Any = object.__new__(cls)
    for name, value in values.items():
        if hasattr(instance, "__dict__") and name not in getattr(cls, "__slots__", ()):
            vars(instance)[name] = value
        elif name in nested.field_names(cls):
            object.__setattr__(instance, name, value)
    return instance


def _build_dict(cls: Any, items: list[tuple[Any, Any]]) -> Any:
    base: Any = OrderedDict if issubclass(cls, OrderedDict) else dict
    mapping = base.__new__(cls)
    for key, value in items:
        base.__setitem__(mapping, key, value)
    if dataclasses.is_dataclass(cls):  # Hugging Face's outputs hold each value twice.
        vars(mapping).update(items)
    return mapping


_PLAIN_DECODERS: dict[str, Callable[[Any], Any]] = {
    "path": Path,
    "array": _build_array,
    "lazy": lambda is_parameter: nn.UninitializedParameter() if is_parameter else nn.UninitializedBuffer(),
    "omegaconf": _build_config,
    "bytes": bytes.fromhex,
    "bytearray": bytearray.fromhex,
    "set": set,
    "frozenset": frozenset,
    "deque": lambda stored: deque(*stored),
    "range": lambda stored: range(*stored),
    "timedelta": lambda stored: timedelta(*stored),
    "date": date.fromisoformat,
    "datetime": datetime.fromisoformat,
    "namespace": lambda stored: Namespace(**stored),
    "defaultdict": lambda stored: defaultdict(_FACTORIES[stored[0]], stored[1]),
    "mapping": AttributeDict,
    "list": list,
}

# For each kind: whether a class is of that kind, and how to build the value.
_CLASS_DECODERS: dict[str, tuple[Callable[[Any], bool], Callable[[Any, Any], Any]]] = {
    "class": (_is_container, lambda cls, _: cls),
    "enum": (lambda cls: issubclass(cls, Enum), _build_enum),
    "namedtuple": (lambda cls: issubclass(cls, tuple), tuple.__new__),
    "dataclass": (dataclasses.is_dataclass, _build_dataclass),
    "dict": (lambda cls: issubclass(cls, dict), _build_dict),
}

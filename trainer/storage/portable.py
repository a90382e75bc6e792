"""Values to and from the few types that `torch.load(weights_only=True)` accepts.

Any other value is stored as `{"__treadle__": kind, "value": ...}`. Its class is stored by name and
is looked for among the classes that exist already: nothing is imported and no constructor runs.
"""

import dataclasses
import sys
from argparse import Namespace
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from datetime import date, datetime, timedelta
from enum import Enum, Flag
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .. import nested
from ..notices import describe

TAG = "__treadle__"
_SCALARS = frozenset({type(None), bool, int, float, complex, str, torch.dtype, torch.device, torch.Size})
_SCRIPT = ("__main__", "__mp_main__")
_FACTORIES = {factory.__name__: factory for factory in (list, dict, set, int, float)}

# The name of the root, then each key on the way to a value.
_Place = tuple[Any, ...]


class UnstorableError(TypeError):
    """A value has no form that can be loaded without running code."""


@dataclasses.dataclass(frozen=True)
class Unavailable:
    """Stands for a stored value whose class, or enum member, this process does not have."""

    name: str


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
    return _Encoder(tensor).encode(value, (name,))


def decode(value: Any) -> Any:
    """Undo `encode`. A value whose class is not to be found becomes `Unavailable`."""
    cls = type(value)
    if cls in (list, tuple):
        return value if _SCALARS.issuperset(map(type, value)) else cls(map(decode, value))
    if cls not in (dict, OrderedDict):
        return value
    if TAG not in value:
        return _with_metadata(cls((key, decode(child)) for key, child in value.items()), value)
    kind, content = value[TAG], decode(value["value"])
    if "class" not in value:
        return _PLAIN_DECODERS[kind](content)
    fits, build = _CLASS_DECODERS[kind]
    found = _find_class(value["class"])
    return build(found, content) if found and fits(found) else Unavailable(value["class"])


def unavailable(value: Any) -> list[str]:
    """The names of the classes that `decode` did not find in `value`."""
    if isinstance(value, Unavailable):
        return [value.name]
    children = value if isinstance(value, list | tuple | set | frozenset | deque) else nested.items(value)
    return [name for child in children if type(child) not in _SCALARS for name in unavailable(child)]


@dataclasses.dataclass
class _Encoder:
    tensor: Callable[[Tensor], Any]

    def encode(self, value: Any, place: _Place) -> Any:
        cls = type(value)
        if cls in _SCALARS or (cls is bytes and value):  # Pickle writes empty bytes as a call.
            return value
        if isinstance(value, Tensor) and not torch.nn.parameter.is_lazy(value):
            return self.tensor(value)
        if cls in (list, tuple):
            if _SCALARS.issuperset(map(type, value)):
                return cls(value)
            return cls([self.encode(child, (*place, index)) for index, child in enumerate(value)])
        if cls in (dict, OrderedDict, Counter) and TAG not in value and _SCALARS.issuperset(map(type, value)):
            children = {
                key: child if type(child) in _SCALARS else self.encode(child, (*place, key))
                for key, child in value.items()
            }
            return children if cls is dict else _with_metadata(cls(children), value)
        if isinstance(value, np.number | np.bool_) and type(value.item()) in _SCALARS:
            return value.item()
        if isinstance(value, str) and not isinstance(value, Enum):
            return str.__str__(value)
        kind, content = _take_apart(value, place)
        tagged = {TAG: kind, "value": self.encode(content, place)}
        if kind in _CLASS_DECODERS:
            named = value if kind == "class" else cls
            tagged["class"] = f"{named.__module__}:{named.__qualname__}"
        return tagged


def _take_apart(value: Any, place: _Place) -> tuple[str, Any]:
    """The kind of a value that needs a tag, and the simpler value that stands for it."""
    match value:
        case Enum():
            return "enum", value.value if isinstance(value, Flag) else value.name
        case PurePath():
            return "path", str(value)
        case np.ndarray() if not value.dtype.hasobject and value.dtype.names is None:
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
            return "namespace", vars(value)
        case type() if _is_container(value):
            return "class", None
        case tuple() if hasattr(value, "_fields"):
            return "namedtuple", list(value)
        case defaultdict() if value.default_factory in _FACTORIES.values():
            return "defaultdict", (value.default_factory.__name__, dict(value))  # type: ignore[union-attr]
        case dict():
            return "dict", list(value.items())
        case Mapping():  # Such as OmegaConf's, which cannot be rebuilt without running its code.
            return "mapping", dict(value)
        case Sequence():
            return "list", list(value)
        case type() | Unavailable() | torch.nn.Module():
            pass
        case _ if dataclasses.is_dataclass(value):
            names = [field.name for field in dataclasses.fields(value)]
            fields = {name: getattr(value, name, None) for name in names}
            return "dataclass", fields | getattr(value, "__dict__", {})
    where = place[0] + "".join(f"[{key!r}]" for key in place[1:])
    raise UnstorableError(
        f"{where} is {describe(value)}, which a checkpoint cannot hold, since loading it would run code. "
        "Store its state in its place, as tensors, numbers, strings and containers of those."
    )


def _with_metadata(mapping: Any, original: Any) -> Any:
    """`load_state_dict` reads each layer's version from this attribute of a state dict."""
    if hasattr(original, "_metadata"):
        mapping._metadata = encode(original._metadata)
    return mapping


def _is_container(cls: type) -> bool:
    """Other classes are refused, since whoever received one from a file might call it."""
    return nested.kind_of(cls) != "leaf"


def _find_class(name: str) -> type | None:
    module, _, qualname = name.partition(":")
    found: Any = sys.modules.get(module)
    for part in qualname.split("."):
        found = getattr(found, "__dict__", {}).get(part)  # `getattr` might make a lazy module import.
    if isinstance(found, type):
        return found
    # It was defined in a function, or in a file that is the script on one side and imported on the other.
    namesakes = [cls for cls in _all_classes() if cls.__qualname__ == qualname]
    exact = [cls for cls in namesakes if cls.__module__ == module]
    loose = [cls for cls in namesakes if module in _SCRIPT or cls.__module__ in _SCRIPT]
    candidates = exact or loose
    return candidates[-1] if len({cls.__module__ for cls in candidates}) == 1 else None


def _all_classes() -> list[type]:
    """Every class there is; of those with the same bases, the newest comes last."""
    classes: list[type] = [object]
    seen: set[int] = set()
    child: type
    for cls in classes:
        for child in type.__subclasses__(cls):
            if id(child) not in seen:
                seen.add(id(child))
                classes.append(child)
    return classes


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
    "array": lambda stored: np.frombuffer(bytearray(stored[2].cpu().numpy()), stored[0]).reshape(stored[1]),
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

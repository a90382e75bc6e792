"""Converts values to and from the few types that `torch.load(weights_only=True)` accepts.

Any other value is stored as `{"__treadle__": kind, "value": ...}`. Data, such as a path or a dataclass, is
reduced to plain values; loading it imports nothing and runs no constructor. All else is of the kind "object",
whose value is a record with these keys:

- "name" and "key_path" say what the object is and where it was, for messages.
- "pickle" and "arrays" hold the object for a load with `weights_only=False`. If pickling failed, "problem"
  says why. A tensor subclass has "file" instead.
- "state" (its `state_dict`) or "plain" (a container's items) is what a default load gives, if there is one.
"""

import dataclasses
import io
from argparse import Namespace
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Collection, Mapping, Sequence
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

from ...utils import nested, omega
from ...utils.messages import notice
from . import pickling, placeholders
from .placeholders import NEEDS_TRUST, Placeholder, StoredState, Unavailable

TAG = "__treadle__"
_SCALAR_TYPES = frozenset({type(None), bool, int, float, complex, str, torch.dtype, torch.device, torch.Size})
_FACTORIES = {factory.__name__: factory for factory in (list, dict, set, int, float)}
_MAX_INT_BITS = 2000  # A safe load refuses the opcode with which pickle writes an int of over 255 bytes.
_MAX_DEPTH = 64  # Values nested deeper than this are pickled, so that encoding cannot overflow the stack.

_HYPERPARAMETER_KEYS = ("hyper_parameters", "datamodule_hyper_parameters")
# A resume passes these keys to `placeholders.restore`. Only `on_load_checkpoint` may read the others.
_RESTORED_KEYS = ("state_dict", "optimizer_states", "lr_schedulers", "callbacks", "datamodule", "loop")

# The keys and indices that lead from the top of a checkpoint to a value.
KeyPath = tuple[Any, ...]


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


def encode(value: Any, tensor: Callable[[Tensor], Any] = lambda same: same) -> Any:
    """Return `value` in storable form, in new containers, with the function `tensor` applied to tensors."""
    return _Encoder().encode(value, tensor)


def is_plain(value: Any) -> bool:
    """Whether a default load, which unpickles nothing, can rebuild `value`."""
    checker = _PlainChecker()
    checker.encode(value, lambda same: same)
    return checker.is_plain


def decode(value: Any, trusted: bool = False) -> Any:
    """Undo `encode`. Objects are unpickled only if `trusted`; what is not rebuilt becomes a placeholder."""
    cls = type(value)
    if cls in (list, tuple):
        if _SCALAR_TYPES.issuperset(map(type, value)):
            return value
        return cls(decode(child, trusted) for child in value)
    if cls not in (dict, OrderedDict, Counter):
        return value
    if TAG not in value:
        return _with_metadata(cls({key: decode(child, trusted) for key, child in value.items()}), value)
    kind = value[TAG]
    content = decode(value["value"], trusted)
    if kind == "object":
        return _build_object(content, trusted)
    if "class" not in value:
        return _PLAIN_DECODERS[kind](content)
    is_of_kind, build = _CLASS_DECODERS[kind]
    stored_class = pickling.find_class(value["class"], may_import=trusted)
    if stored_class is None or not is_of_kind(stored_class):
        return Unavailable(value["class"])
    return build(stored_class, content)


def unavailable(value: Any) -> list[str]:
    """The names of the objects and classes in `value` that `decode` could not rebuild."""
    return [placeholder._name for _, placeholder in placeholders.find(value)]


class _Encoder:
    """The recursive walk behind `encode`. Subclasses override `_on_object_stored`."""

    def __init__(self) -> None:
        self._convert_tensor: Callable[[Tensor], Any] | None = None
        # By id, the containers that enclose the current value, and whether each was found inside itself.
        self._ancestors: dict[int, bool] = {}

    def encode(self, value: Any, tensor: Callable[[Tensor], Any]) -> Any:
        """Return `value` in storable form, with the function `tensor` applied to each tensor."""
        self._convert_tensor = tensor
        self._ancestors = {}
        try:
            return self._encode(value, ())
        finally:
            self._convert_tensor = None  # The function may keep a copy of the whole state alive.

    def _on_object_stored(self, value: Any, keys: KeyPath, record: dict[str, Any]) -> None:
        """Called for each value of the kind "object", with the record that is stored for it."""

    def _encode(self, value: Any, keys: KeyPath) -> Any:
        cls = type(value)
        if _is_scalar(value) or (cls is bytes and value):  # A safe load refuses empty bytes.
            return value
        if cls in (list, tuple):
            if _are_scalars(value):
                return cls(value)
        elif cls is dict:
            if not value:
                return {}
        elif isinstance(value, Tensor) and _holds_its_values(value):
            assert self._convert_tensor is not None
            return self._convert_tensor(value)
        if id(value) in self._ancestors:
            self._ancestors[id(value)] = True
            return None
        self._ancestors[id(value)] = False
        encoded = self._encode_children(value, keys)
        contains_itself = self._ancestors.pop(id(value))
        # Only a pickle can hold a cycle. The top level must stay a dict, so it drops its self-reference.
        if contains_itself and keys:
            return self._encode_object(value, keys, {})
        return encoded

    def _encode_children(self, value: Any, keys: KeyPath) -> Any:
        cls = type(value)
        if len(self._ancestors) > _MAX_DEPTH:
            return self._encode_object(value, keys, {})
        # Most children are scalars, and testing for them here saves building their key paths.
        if cls in (list, tuple):
            items = [
                child if _is_scalar(child) else self._encode(child, (*keys, index))
                for index, child in enumerate(value)
            ]
            return cls(items)
        if cls in (dict, OrderedDict, Counter) and TAG not in value and _are_scalars(value):
            children = {
                key: child if _is_scalar(child) else self._encode(child, (*keys, key))
                for key, child in value.items()
            }
            return children if cls is dict else _with_metadata(cls(children), value)
        if isinstance(value, Placeholder):
            return self._encode_placeholder(value, keys)
        if isinstance(value, np.number | np.bool_) and type(value.item()) in _SCALAR_TYPES:
            return value.item()
        if isinstance(value, str) and not isinstance(value, Enum):
            return str.__str__(value)
        return self._encode_tagged(value, keys)

    def _encode_tagged(self, value: Any, keys: KeyPath) -> Any:
        reduced = None
        with suppress(Exception):  # A user's container can fail in any way, and may still pickle.
            reduced = _reduce(value)
        if reduced is None:
            return self._encode_object(value, keys, self._encode_state(value, keys))
        kind, content = reduced
        if kind == "dict":  # Messages should name an item by its key, not by its index among the pairs.
            content = [(self._encode(key, keys), self._encode(child, (*keys, key))) for key, child in content]
        else:
            content = self._encode(content, keys)
        tagged = {TAG: kind, "value": content}
        if kind in _CLASS_DECODERS:
            cls = value if kind == "class" else type(value)
            tagged["class"] = f"{cls.__module__}:{cls.__qualname__}"
        if _is_lossy(kind, value):
            return self._encode_object(value, keys, {"plain": tagged})
        return tagged

    def _encode_state(self, value: Any, keys: KeyPath) -> dict[str, Any]:
        state = None
        with suppress(Exception):  # The object has no `state_dict`, or that fails. It may still pickle.
            state = None if isinstance(value, type) else value.state_dict()
        if not isinstance(state, dict) or any(map(pickling.is_sharded, state.values())):
            return {}
        return {"state": self._encode(state, keys)}

    def _encode_object(self, value: Any, keys: KeyPath, record: dict[str, Any]) -> Any:
        record |= {"name": _name_of(value), "key_path": _describe_keys(keys)}
        try:
            pickled = pickling.dump(value)
        except Exception as error:  # Pickling runs the user's code.
            record["problem"] = f"{type(error).__name__}: {error}"[:200]
        else:
            record["pickle"] = self._encode(pickled.data, keys)
            assert self._convert_tensor is not None
            record["arrays"] = encode(pickled.arrays, self._convert_tensor)
        self._on_object_stored(value, keys, record)
        return {TAG: "object", "value": record}

    def _encode_placeholder(self, placeholder: Placeholder, keys: KeyPath) -> Any:
        """Store the record that the placeholder was decoded from, as for state gathered from other ranks."""
        record = placeholder._record or {"name": placeholder._name, "problem": "its class was not imported"}
        encoded = self._encode(record | {"key_path": _describe_keys(keys)}, keys)
        self._on_object_stored(placeholder, keys, encoded)
        return {TAG: "object", "value": encoded}


class CheckpointEncoder(_Encoder):
    """The encoder that a `CheckpointWriter` keeps for all of a Trainer's saves.

    It tells the user once about each object that a load will need `weights_only=False` for.
    """

    def __init__(self) -> None:
        super().__init__()
        self._announced: set[tuple[Any, ...]] = set()

    def _on_object_stored(self, value: Any, keys: KeyPath, record: dict[str, Any]) -> None:
        """Print what a load will need, once for each hyperparameter and each type under any other key."""
        is_hyperparameter = keys[0] in _HYPERPARAMETER_KEYS
        subject = keys[:2] if is_hyperparameter else (keys[0], record["name"])
        topic = (*subject, "problem" in record)
        if "plain" in record or topic in self._announced:
            return
        self._announced.add(topic)
        if is_hyperparameter:
            _announce_hyperparameter(keys, record)
        else:
            _announce_object(value, keys, record)


def _announce_hyperparameter(keys: KeyPath, record: dict[str, Any]) -> None:
    name = keys[1] if len(keys) > 1 else ""
    if "problem" in record:
        needs = f"cannot be pickled ({record['problem']}), so load_from_checkpoint will ask for it"
    else:
        needs = "is pickled, so load_from_checkpoint will need weights_only=False or a value for it"
    notice(f"The hyperparameter {name!r} {needs}. save_hyperparameters(ignore={name!r}) leaves it out.")


def _announce_object(value: Any, keys: KeyPath, record: dict[str, Any]) -> None:
    is_restored = keys[0] in _RESTORED_KEYS
    is_code = pickling.is_code(value) and not record.get("arrays")
    if "state" in record or (is_restored and is_code):  # A resume uses the live object, and needs no pickle.
        return
    subject = f"{_describe_keys(keys)} holds {record['name']}"
    if "problem" in record:
        notice(f"{subject}, which cannot be pickled ({record['problem']}) and is left out of checkpoints.")
    else:
        condition = "" if is_restored else " if on_load_checkpoint reads it"
        notice(f"{subject}, which is stored as a pickle. A resume will need weights_only=False{condition}.")


def _describe_keys(keys: KeyPath) -> str:
    return "checkpoint" + "".join(f"[{key!r}]" for key in keys)


class _PlainChecker(_Encoder):
    """Walks a value as `encode` does, but only notes whether any of it would need a pickle."""

    is_plain = True

    def _encode_object(self, value: Any, keys: KeyPath, record: dict[str, Any]) -> Any:
        self.is_plain = self.is_plain and "plain" in record

    def _encode_state(self, value: Any, keys: KeyPath) -> dict[str, Any]:
        return {}

    def _encode_placeholder(self, placeholder: Placeholder, keys: KeyPath) -> Any:
        self.is_plain = False


def _is_scalar(value: Any) -> bool:
    """Whether the value is stored as it is."""
    return value.bit_length() <= _MAX_INT_BITS if type(value) is int else type(value) in _SCALAR_TYPES


def _are_scalars(values: Collection[Any]) -> bool:
    types = set(map(type, values))
    if types == {int}:  # Such as a long list of indices, for which this is much faster.
        return _is_scalar(min(values)) and _is_scalar(max(values))
    return all(map(_is_scalar, values)) if int in types else types <= _SCALAR_TYPES


def _holds_its_values(tensor: Tensor) -> bool:
    """Whether the tensor holds its own values, unlike a lazy parameter or a subclass that wraps tensors."""
    if type(tensor) is Tensor or type(tensor) is nn.Parameter:
        return True
    is_wrapper = type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
    return not is_wrapper and not nn.parameter.is_lazy(tensor)


def _reduce(value: Any) -> tuple[str, Any] | None:
    """The value's kind and the plainer value to store for it, or `None` if it has to be pickled."""
    match value:
        case Enum():
            return "enum", value.value if isinstance(value, Flag) else value.name
        case int() if type(value) is int:
            return "int", hex(value)
        case PurePath():
            return "path", str(value)
        case Tensor() if nn.parameter.is_lazy(value):
            return "lazy", isinstance(value, nn.Parameter)
        case Tensor():  # A DTensor is refused, since one rank's shard would be mistaken for the whole.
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
            return ("class", None) if _is_container_class(value) else None
        case tuple() if hasattr(value, "_fields"):
            return "namedtuple", list(value)
        case defaultdict() if value.default_factory in _FACTORIES.values():
            return "defaultdict", (value.default_factory.__name__, dict(value))  # type: ignore[union-attr]
        case dict():
            return "dict", list(value.items())
        case _ if omega.is_config(value):
            return "omegaconf", omega.to_stored(value)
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
    """Store a tensor subclass as a nested file, so that the checkpoint loads even without its library."""
    file = io.BytesIO()
    torch.save(tensor.detach(), file)
    return {"name": _name_of(tensor), "file": pickling.as_tensor(file)}


def _with_metadata(mapping: Any, original: Any) -> Any:
    """Copy a state dict's `_metadata`, from which `load_state_dict` reads each layer's version."""
    if hasattr(original, "_metadata"):
        mapping._metadata = encode(original._metadata)
    return mapping


def _is_container_class(cls: type) -> bool:
    """Whether a default load may return this class. It returns no other, since the receiver might call it."""
    return nested.kind_of(cls) != "leaf"


def _build_object(record: dict[str, Any], trusted: bool) -> Any:
    """Rebuild a value of the kind "object" as far as `trusted` allows, or else return a placeholder."""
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
    if raw.is_meta:  # The file was read with map_location="meta", which loads no data.
        return np.broadcast_to(np.zeros((), dtype), shape)
    return np.frombuffer(bytearray(raw.cpu().numpy()), dtype).reshape(shape)


def _build_config(stored: dict[str, Any]) -> Any:
    for _, placeholder in placeholders.find(stored):  # OmegaConf would access it, which raises.
        return Unavailable(placeholder._name, placeholder._reason)
    try:
        return omega.from_stored(stored)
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
    if dataclasses.is_dataclass(cls):  # Hugging Face's outputs hold each value as an attribute too.
        vars(mapping).update(items)
    return mapping


# The kinds that name no class, each with the function that builds the value.
_PLAIN_DECODERS: dict[str, Callable[[Any], Any]] = {
    "int": lambda stored: int(stored, 16),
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

# The kinds that name a class. Each has a check that the class is of that kind, and a function that builds it.
_CLASS_DECODERS: dict[str, tuple[Callable[[Any], bool], Callable[[Any, Any], Any]]] = {
    "class": (_is_container_class, lambda cls, _: cls),
    "enum": (lambda cls: issubclass(cls, Enum), _build_enum),
    "namedtuple": (lambda cls: issubclass(cls, tuple), tuple.__new__),
    "dataclass": (dataclasses.is_dataclass, _build_dataclass),
    "dict": (lambda cls: issubclass(cls, dict), _build_dict),
}

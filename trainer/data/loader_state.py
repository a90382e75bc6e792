"""Finds the objects that a loader is made of, and captures and restores their state.

Those objects are the loader's *components*: its datasets, samplers, transforms and generators. Each is known
by its path from the loader, such as ".dataset.transform", which stays the same after a resume.
"""

import copy
import io
import random
import sys
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import lru_cache, partial
from itertools import islice
from operator import is_
from types import BuiltinMethodType, FunctionType, MethodType, SimpleNamespace
from typing import Any, Literal, NotRequired, TypedDict

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, IterableDataset, Sampler, Subset

from .. import rng
from ..utils import nested
from ..utils.copying import deep_copy
from ..utils.torch_private import LOADER_ITERATOR
from .list_order import order_of, restore_order

_GLOBAL_GENERATORS = (torch.default_generator, random.random.__self__, np.random.random.__self__)  # type: ignore[attr-defined]
_DATA_TYPES = (Dataset, Sampler, DataLoader)
_SCALAR_TYPES = frozenset({int, float, bool, str, bytes, range, type(None)})
_IGNORED_NAMES = ("trainer", "_trainer", LOADER_ITERATOR)
_SHORT = 32  # A longer container usually holds samples, so it is judged by its first item.
_MAX_COMPONENTS = 20_000
_MAX_ELEMENTS = 2**22  # A larger attribute is taken for data, which is too costly to copy in each epoch.
_ENDLESS = 2**40  # Endless data often gives `sys.maxsize` as its length, which a loader then divides.

_Category = Literal["generator", "container", "function", "module", "datamodule", "object", "other"]
_OwnerKey = int | str  # An index into a `LoaderState`'s known samplers, or else a component's path.


class Snapshot(TypedDict):
    """A copy of the state of a loader's generators and samplers. It is stored in checkpoints."""

    generators: dict[str, Any]
    states: dict[_OwnerKey, Any]  # The samplers' own `state_dict`s.
    attributes: dict[tuple[_OwnerKey, str], Any]  # Their plain attributes, by sampler and name.
    scalars: dict[tuple[_OwnerKey, str], Any]  # Only from `without_constants`, for `_load_sampler`.
    orders: NotRequired[dict[tuple[_OwnerKey, str], Any]]  # Of their lists that are not plain.


class LoaderState:
    """Captures and restores the state of a loader's components.

    "Sampler" here means any component that decides the order, so iterable datasets and `Subset`s count too.
    A sampler is asked for its `state_dict`, and its plain attributes are copied as well, since most samplers
    keep counters and have no `state_dict`. A map-style dataset is only asked for its `state_dict`.

    Args:
        known_samplers: Components that are known to decide the order. The search finds the others.
    """

    def __init__(self, loader: object, known_samplers: Sequence[object]) -> None:
        self._loader = loader
        self._known_samplers = known_samplers
        self.components: dict[str, Any] = {}
        self.search()
        self._initial_attributes = self._copy_attributes()
        self._list_orders()  # The first call notes each list's first order.
        self.has_outlasted_length = False  # The user is told only once that `len` is too small.

    def search(self) -> None:
        """Find the components again, since a hook or the loader itself may have replaced some."""
        found, known = find_components(self._loader), self.components
        if list(found) == list(known) and all(map(is_, found.values(), known.values())):
            return  # This runs twice in each epoch, and usually nothing has changed.
        self.components = found
        self.generators = _generators_among(found)
        self.set_epoch_targets = with_set_epoch(found)

        known_ids = {id(self._loader), *map(id, self._known_samplers)}
        others = {path: item for path, item in found.items() if is_data(item) and id(item) not in known_ids}
        samplers: dict[_OwnerKey, Any] = dict(enumerate(self._known_samplers))
        samplers.update({path: item for path, item in others.items() if _decides_order(item)})
        samplers.update(_helpers_of_samplers(found))
        self._samplers = {key: item for key, item in samplers.items() if not is_hf_stream(item)}

        # A component with a `state_dict` saves whatever it holds, so nothing within it is asked again.
        owners = tuple(f"{path}." for path, item in found.items() if is_data(item) and has_state(item))
        asked = {id(item) for path, item in others.items() if not path.startswith(owners)}
        if "." in owners:  # The loader has a `state_dict`, but that covers its samplers only within an epoch.
            asked |= {id(item) for item in self._known_samplers if not isinstance(item, Dataset)}
            asked.discard(id(self._loader))
        else:
            asked |= known_ids
        self._stateful_samplers = {
            key: item for key, item in self._samplers.items() if id(item) in asked and has_state(item)
        }
        self._stateful_datasets = {
            path: item
            for path, item in others.items()
            if path not in samplers and id(item) in asked and has_state(item) and not is_hf_stream(item)
        }
        captured_ids = {id(self._loader), *map(id, samplers.values())}
        self._unsaved_components = {
            path: item
            for path, item in found.items()
            if _may_count(item) and id(item) not in captured_ids and not f"{path}.".startswith(owners)
        }

    def unsaved_counters(self) -> dict[str, int]:
        """The integer attributes of the components whose state is not captured, by path."""
        return {
            f"{path}.{name}"[1:]: value
            for path, item in self._unsaved_components.items()
            for name, value in list(vars(item).items())
            if type(value) is int
        }

    def capture(self) -> Snapshot:
        """Copy the present state of the generators and samplers."""
        return Snapshot(
            generators=generator_states(self.generators),
            attributes=self._copy_attributes(),
            states=self.sampler_states(),
            scalars={},
            orders=self._list_orders(),
        )

    def without_constants(self, snapshot: Snapshot) -> Snapshot:
        """Prepare a snapshot for saving: attributes that never changed are settings or data, not state."""
        live = dict(self._live_attributes())
        changed, scalars = {}, {}
        for key, value in snapshot["attributes"].items():
            if not (is_same(value, self._initial_attributes.get(key)) and is_same(value, live.get(key))):
                changed[key] = value
            if key[0] in self._stateful_samplers and _is_scalar(value):
                scalars[key] = value
        return {**snapshot, "attributes": changed, "scalars": scalars}

    def restore(self, snapshot: Snapshot, only_scalars: bool = False) -> None:
        """Restore a snapshot. `only_scalars` leaves out lists of indices, for data that has changed."""
        if orders := snapshot.get("orders"):
            for (key, name), order in orders.items():
                if key in self._samplers:
                    restore_order(self._samplers[key], name, order)
            self.search()  # The paths of the lists' items follow their order.
        for key in self._stateful_samplers.keys() & snapshot["states"].keys():
            if not _is_in_state(self._stateful_samplers[key], snapshot["states"][key]):
                self._load_sampler(key, snapshot)
        for (key, name), value in snapshot["attributes"].items():
            if key in self._samplers and (_is_scalar(value) or not only_scalars):
                _restore_attribute(self._samplers[key], name, value)
        self.restore_generators(snapshot["generators"])

    def _load_sampler(self, key: _OwnerKey, snapshot: Snapshot) -> None:
        """Bring a sampler back to the snapshot, which `load_state_dict` alone may not do.

        Many samplers' `load_state_dict` also sets an attribute that makes the next iteration skip ahead.
        After an epoch's end that would skip the whole next epoch, so such attributes are set back.
        """
        sampler, state = self._stateful_samplers[key], snapshot["states"][key]
        before = dict(getattr(sampler, "__dict__", {}))
        sampler.load_state_dict(deep_copy(state))
        for (owner, name), value in (snapshot["scalars"] | snapshot["attributes"]).items():
            if owner != key:
                continue
            is_set_by_loading = vars(sampler).get(name) is not before.get(name)
            if is_set_by_loading or (owner, name) in snapshot["attributes"]:
                _restore_attribute(sampler, name, value)
        if not _is_in_state(sampler, state):
            sampler.load_state_dict(deep_copy(state))

    def restore_generators(self, states: dict[str, Any]) -> None:
        """Restore the generators, and create any that its owner makes on first use and has not made yet."""
        self.search()
        for path in states.keys() - self.generators.keys():
            owner_path, _, name = path.rpartition(".")
            owner = self.components.get(owner_path)
            if owner_path and hasattr(owner, "__dict__") and getattr(owner, name, None) is None:
                vars(owner)[name] = self.generators[path] = _new_generator_for(states[path])
        restore_generators(self.generators, states)

    def sampler_states(self) -> dict[_OwnerKey, Any]:
        """The `state_dict` of each sampler that has one."""
        return _state_dicts(self._stateful_samplers)

    def dataset_states(self) -> dict[str, Any]:
        """The `state_dict` of each map-style dataset that has one."""
        return _state_dicts(self._stateful_datasets)

    def load_dataset_states(self, states: dict[str, Any]) -> None:
        """Load what `dataset_states` returned."""
        for path in self._stateful_datasets.keys() & states.keys():
            self._stateful_datasets[path].load_state_dict(deep_copy(states[path]))

    def ask_length(self, sized: Any) -> int | None:
        """`length_or_none`, with its side effects undone. Some samplers shuffle in order to count."""
        before = self.capture()
        with rng.preserved():
            length = length_or_none(sized)
        for key, value in self._live_attributes():
            # An attribute that went from None to a number may cache the length, which is slow to compute.
            if isinstance(value, int) and before["attributes"].get(key, value) is None:
                del before["attributes"][key]
        self.restore(before)
        return length

    def held_iterators(self) -> dict[str, Iterator[Any]]:
        """The iterators that samplers keep and no `state_dict` covers, by attribute. They cannot be saved."""
        covered = tuple(f"{path}." for path, item in self.components.items() if has_state(item))
        sampler_ids = set(map(id, self._samplers.values()))
        return {
            f"{path}.{name}"[1:]: value
            for path, item in self.components.items()
            if id(item) in sampler_ids and not f"{path}.".startswith(covered)
            for name, value in nested.attributes(item).items()
            if isinstance(value, Iterator) and not isinstance(value, io.IOBase) and name != LOADER_ITERATOR
        }

    def _list_orders(self) -> dict[tuple[_OwnerKey, str], Any]:
        orders = {}
        for key, sampler in self._samplers.items():
            for name, value in list(getattr(sampler, "__dict__", {}).items()):
                if type(value) is not list or not 1 < len(value) <= _MAX_ELEMENTS:
                    continue
                is_copied = _is_plain(value, _MAX_ELEMENTS, not isinstance(sampler, Dataset))
                if not is_copied and (order := order_of(sampler, name)) is not None:
                    orders[key, name] = order
        return orders

    def _copy_attributes(self) -> dict[tuple[_OwnerKey, str], Any]:
        return {key: _copy_plain(value) for key, value in self._live_attributes()}

    def _live_attributes(self) -> Iterator[tuple[tuple[_OwnerKey, str], Any]]:
        for key, sampler in self._samplers.items():
            with_floats = not isinstance(sampler, Dataset)  # They are a sampler's weights, a dataset's data.
            for name, value in list(getattr(sampler, "__dict__", {}).items()):
                if type(value) in _SCALAR_TYPES or _is_plain(value, _MAX_ELEMENTS, with_floats):
                    yield (key, name), value


def _helpers_of_samplers(components: dict[str, Any]) -> dict[str, Any]:
    """The plain objects that samplers hold, such as a cursor for each class, by path."""
    inside: set[str] = set()  # The paths of the samplers, and of their containers and helpers.
    helpers = {}
    for path, item in components.items():
        cls: type = type(item)
        parent = path.rpartition(".")[0]
        if is_data(item):
            if isinstance(item, Sampler) or path.endswith("sampler"):
                inside.add(path)
        elif parent in inside and _category_of(cls) in ("object", "container"):
            inside.add(path)
            if _category_of(cls) == "object":
                helpers[path] = item
    return helpers


def _may_count(component: object) -> bool:
    """Whether a component is a dataset, transform or other object with attributes, and not the model."""
    cls: type = type(component)
    is_object = _category_of(cls) in ("object", "module") and hasattr(component, "__dict__")
    return is_object and not is_model(component)


def _state_dicts(components: dict[Any, Any]) -> dict[Any, Any]:
    """Each component's `state_dict`, unless that needs arguments or works only during an iteration."""
    states = {}
    for key, component in components.items():
        with suppress(AttributeError, TypeError, NotImplementedError, RuntimeError):
            states[key] = deep_copy(component.state_dict())
    return states


def _is_in_state(component: object, state: Any) -> bool:
    return is_same(_state_dicts({"": component}), {"": state})


# Finding the components.


def find_components(root: Any) -> dict[str, Any]:
    """`root` and everything that it holds at any depth, by path, outermost first.

    The search follows attributes, containers, closures and bound methods. It lists a model but does not
    enter it. A generator is listed under each name that holds it, and anything else once.
    """
    root_type: type = type(root)
    found = {"": root}
    seen = {id(root)}
    queue = deque([("", root, _category_of(root_type))])
    while queue and len(found) < _MAX_COMPONENTS:
        parent_path, parent, parent_category = queue.popleft()
        for name, child in _children(parent, parent_category):
            child_type: type = type(child)
            category = _category_of(child_type)
            if category == "other" or name in _IGNORED_NAMES or id(child) in seen:
                continue
            path = f"{parent_path}.{name}"
            found[path] = child
            if category != "generator":
                seen.add(id(child))
                queue.append((path, child, category))
    return found


@lru_cache(maxsize=1024)
def _category_of(cls: type) -> _Category:
    if issubclass(cls, rng.GENERATOR_TYPES):
        return "other" if issubclass(cls, random.SystemRandom) else "generator"
    if issubclass(cls, list | tuple | dict | deque):
        return "container"
    if issubclass(cls, FunctionType | MethodType | BuiltinMethodType | partial):
        return "function"
    if issubclass(cls, nn.Module):
        return "module"
    if issubclass(cls, _DATA_TYPES):
        return "object"
    package = cls.__module__.partition(".")[0]
    is_library = package in sys.stdlib_module_names or package in ("numpy", "treadle")
    if issubclass(cls, Tensor | type) or (is_library and cls is not SimpleNamespace):
        return "other"
    return "datamodule" if hasattr(cls, "train_dataloader") else "object"


def _children(parent: Any, category: _Category) -> Iterable[tuple[Any, Any]]:
    if category == "object":
        return nested.attributes(parent).items()
    if category == "container":
        return _items_to_search(parent) if parent else ()
    # A closure or a DataModule may also hold another stage's data, which does not belong to this loader.
    if category == "function":
        return [(name, child) for name, child in _bound_values(parent) if not isinstance(child, _DATA_TYPES)]
    if category == "datamodule":
        return [
            (name, child) for name, child in vars(parent).items() if isinstance(child, rng.GENERATOR_TYPES)
        ]
    return vars(parent).items() if category == "module" and not is_model(parent) else ()


def _items_to_search(container: Any) -> list[tuple[Any, Any]]:
    is_dict = isinstance(container, dict)
    values = container.values() if is_dict else container
    items = container.items() if is_dict else enumerate(container)
    searches_all = len(container) <= _SHORT or _is_worth_searching(*islice(values, 2))
    searched = islice(items, _MAX_COMPONENTS if searches_all else 1)
    # The text of any other kind of key might hold its address, which differs after a resume.
    return [(key if isinstance(key, str | int) else at, item) for at, (key, item) in enumerate(searched)]


def _is_worth_searching(first: Any, second: Any) -> bool:
    """Whether a long container holds datasets, transforms or generators, judging by two of its items."""
    if isinstance(first, _DATA_TYPES + rng.GENERATOR_TYPES) or callable(first):
        return True
    cls: type = type(first)
    if _category_of(cls) != "object":
        return False
    of_second = nested.attributes(second)
    return any(
        isinstance(value, rng.GENERATOR_TYPES) and value is not of_second.get(name)
        for name, value in nested.attributes(first).items()
    )


def _bound_values(function: Any) -> list[tuple[Any, Any]]:
    """What a partial, a bound method or a closure holds."""
    if isinstance(function, partial):
        return [("func", function.func), *enumerate(function.args), *function.keywords.items()]
    if not isinstance(function, FunctionType):
        return [("self", function.__self__)]
    found: dict[Any, Any] = {"defaults": function.__defaults__, "keywords": function.__kwdefaults__}
    for number, cell in enumerate(function.__closure__ or ()):
        with suppress(ValueError):  # The variable has not been assigned yet.
            found[number] = cell.cell_contents
    return list(found.items())


def is_model(value: Any) -> bool:
    """Whether this is a module that trains, as opposed to a transform."""
    if not isinstance(value, nn.Module):
        return False
    return hasattr(value, "training_step") or next(value.parameters(), None) is not None


def is_data(value: object) -> bool:
    """Whether this is a loader, sampler or dataset of any library, as opposed to a container or a module."""
    cls: type = type(value)
    return _category_of(cls) == "object" and (hasattr(cls, "__iter__") or hasattr(cls, "__getitem__"))


def _decides_order(component: object) -> bool:
    """Whether a component is a sampler, an iterable dataset, a `Subset`, or a wrapper around one of those."""
    cls = type(component)
    if cls is DataLoader or cls.__module__.startswith("datasets."):
        return False
    return isinstance(component, IterableDataset | Subset) or not hasattr(cls, "__getitem__")


def with_set_epoch(components: dict[str, Any]) -> dict[str, Any]:
    """The loaders, samplers and datasets among the components that have a `set_epoch` method."""
    return {
        path: item for path, item in components.items() if is_data(item) and hasattr(type(item), "set_epoch")
    }


def has_state(value: object) -> bool:
    """Whether `value` can save and load its own state."""
    return hasattr(value, "state_dict") and hasattr(value, "load_state_dict")


def is_hf_stream(value: object) -> bool:
    """Whether this is a streaming dataset of Hugging Face's `datasets`.

    Its `state_dict` is only a position within an epoch, and its order follows from `set_epoch` alone.
    """
    stream_type = getattr(sys.modules.get("datasets"), "IterableDataset", None)
    return stream_type is not None and isinstance(value, stream_type)


def rewind_hf_streams(components: dict[str, Any]) -> None:
    """Clear the positions loaded into Hugging Face streams. Each later iteration would begin there too."""
    for stream in filter(is_hf_stream, components.values()):
        stream.load_state_dict(None)


def length_or_none(value: Any) -> int | None:
    """`len(value)`, or `None` if it is absent, raises or is infinite."""
    try:
        length = len(value)
    except Exception:  # Each library refuses in its own way.
        return None
    return length if length < _ENDLESS else None


# Generators: those of torch, numpy (old and new) and `random`.


def find_generators(root: Any) -> dict[str, Any]:
    """The generators that `root` holds at any depth, other than the global ones, by path."""
    return _generators_among(find_components(root))


def _generators_among(components: dict[str, Any]) -> dict[str, Any]:
    return {
        path: item
        for path, item in components.items()
        if isinstance(item, rng.GENERATOR_TYPES) and item not in _GLOBAL_GENERATORS
    }


def generator_states(generators: dict[str, Any]) -> dict[str, Any]:
    """Each generator's state, by path."""
    states: dict[str, Any] = {}
    for path, generator in generators.items():
        if isinstance(generator, np.random.Generator):
            states[path] = generator.bit_generator.state
        elif isinstance(generator, random.Random):
            states[path] = generator.getstate()
        else:
            states[path] = generator.get_state()
    return states


def restore_generators(generators: dict[str, Any], states: dict[str, Any]) -> None:
    """Restore what `generator_states` returned, in the generators that exist."""
    for path in generators.keys() & states.keys():
        generator, state = generators[path], states[path]
        if isinstance(generator, np.random.Generator):
            generator.bit_generator.state = state
        elif isinstance(generator, random.Random):
            generator.setstate(state)
        else:
            generator.set_state(state)


def reseed(generator: Any, seed: int) -> None:
    """Seed a generator of any kind."""
    if isinstance(generator, torch.Generator):
        generator.manual_seed(seed)
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(seed).state
    else:
        generator.seed(seed % 2**32)


def _new_generator_for(state: Any) -> Any:
    """A new generator of the kind that has such a state."""
    if isinstance(state, Tensor):
        return torch.Generator()
    if isinstance(state, dict):
        return np.random.Generator(getattr(np.random, state["bit_generator"])())
    return np.random.RandomState() if isinstance(state[0], str) else random.Random()


# Plain attributes: the numbers, strings, vectors and containers in which a sampler keeps its state.


def _is_plain(value: Any, max_elements: int, with_floats: bool) -> bool:
    if type(value) in _SCALAR_TYPES or isinstance(value, int | float | np.integer):
        return True
    if type(value) is np.ndarray:
        has_wanted_dtype = value.dtype.kind in ("iubf" if with_floats else "iub")
        is_table_of_indices = with_floats and value.ndim == 2 and value.dtype.kind in "iu"
        return (value.ndim == 1 or is_table_of_indices) and has_wanted_dtype and value.size <= max_elements
    if type(value) is Tensor:
        is_wanted = not value.requires_grad if with_floats else value.dtype is torch.int64
        return value.ndim == 1 and is_wanted and len(value) <= max_elements
    is_container = type(value) in (list, tuple, set, deque) or isinstance(value, dict)
    if not is_container or len(value) > max_elements:
        return False
    max_per_item = max_elements // (len(value) or 1)
    is_short = len(value) <= _SHORT
    if is_short and isinstance(value, dict | tuple):  # A record costs far more to copy than a number does.
        max_per_item //= 16
    items = list(islice(value, _SHORT if is_short else 1))
    if isinstance(value, dict):
        items += [value[key] for key in items]
    return all(_is_plain(item, max_per_item, with_floats) for item in items)


def _is_scalar(value: object) -> bool:
    """Whether a plain value is a counter or a flag, and so does not depend on the dataset's size."""
    return isinstance(value, int | float | str | np.integer | None)


def _is_flat(items: Any) -> bool:
    """Whether a sequence holds only numbers and strings. A long one is judged by its ends."""
    checked = items if len(items) <= _SHORT else (items[0], items[-1])
    return _SCALAR_TYPES.issuperset(map(type, checked))


def _copy_plain(value: Any) -> Any:
    """A deep copy of a plain value. `copy.deepcopy` is far slower on a long list of indices."""
    if type(value) in _SCALAR_TYPES:
        return value
    if isinstance(value, Tensor):
        return value.clone()
    if isinstance(value, dict):
        copied = copy.copy(value)
        for key, child in value.items():
            copied[key] = _copy_plain(child)
        return copied
    if type(value) in (list, tuple, deque) and not _is_flat(value):
        children = map(_copy_plain, value)
        return deque(children, value.maxlen) if type(value) is deque else type(value)(children)
    return copy.copy(value)


def _restore_attribute(owner: object, name: str, value: Any) -> None:
    """Set an attribute to a copy of `value`. A list or dict changes in place, since others may hold it."""
    current = vars(owner).get(name)
    if name in vars(owner) and is_same(current, value):
        return
    if type(current) is list and type(value) is list:
        current[:] = _copy_plain(value)
    elif isinstance(current, dict) and isinstance(value, dict):
        children = _copy_plain(value)
        current.clear()
        for key, child in children.items():
            current[key] = child
    elif isinstance(current, Tensor) and isinstance(value, Tensor):
        vars(owner)[name] = value.to(current.device, copy=True)
    else:
        vars(owner)[name] = _copy_plain(value)


def is_same(a: Any, b: Any) -> bool:
    """Whether two states are equal. They may hold tensors and arrays, for which `==` is elementwise."""
    if isinstance(a, Tensor | np.ndarray) or isinstance(b, Tensor | np.ndarray):
        if type(a) is not type(b) or a.shape != b.shape:
            return False
        return torch.equal(a.cpu(), b.cpu()) if isinstance(a, Tensor) else np.array_equal(a, b)
    if isinstance(a, dict) and isinstance(b, dict):
        return list(a) == list(b) and all(map(is_same, a.values(), b.values()))
    if isinstance(a, list | tuple | deque) and type(a) is type(b):
        if _is_flat(a) and _is_flat(b):
            return bool(a == b)
        return len(a) == len(b) and all(map(is_same, a, b))
    # Any other object's `==` may raise, so only its identity counts.
    is_comparable = type(a) in _SCALAR_TYPES or isinstance(a, int | float | set | np.number)
    return a is b or (is_comparable and bool(a == b))

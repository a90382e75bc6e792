"""Captures and restores the state of a loader's components: its datasets, samplers and generators."""

import io
from collections.abc import Iterator, Sequence
from contextlib import suppress
from operator import is_
from typing import Any, NotRequired, TypedDict

from torch.utils.data import Dataset, Sampler

from .. import rng
from ..utils import nested
from ..utils.copying import deep_copy
from ..utils.torch_private import LOADER_ITERATOR
from .components import (
    category_of,
    decides_order,
    find_components,
    has_state,
    is_data,
    is_hf_stream,
    is_model,
    length_or_none,
    with_set_epoch,
)
from .generators import generator_states, generators_among, new_generator_for, restore_generators
from .list_order import order_of, restore_order
from .plain_values import SCALAR_TYPES, copy_plain, is_plain, is_same, is_scalar, restore_attribute

_MAX_ELEMENTS = 2**22  # A larger attribute is taken for data, which is too costly to copy in each epoch.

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
        self.generators = generators_among(found)
        self.set_epoch_targets = with_set_epoch(found)

        known_ids = {id(self._loader), *map(id, self._known_samplers)}
        others = {path: item for path, item in found.items() if is_data(item) and id(item) not in known_ids}
        samplers: dict[_OwnerKey, Any] = dict(enumerate(self._known_samplers))
        samplers.update({path: item for path, item in others.items() if decides_order(item)})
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
            if key[0] in self._stateful_samplers and is_scalar(value):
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
            if key in self._samplers and (is_scalar(value) or not only_scalars):
                restore_attribute(self._samplers[key], name, value)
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
                restore_attribute(sampler, name, value)
        if not _is_in_state(sampler, state):
            sampler.load_state_dict(deep_copy(state))

    def restore_generators(self, states: dict[str, Any]) -> None:
        """Restore the generators, and create any that its owner makes on first use and has not made yet."""
        self.search()
        for path in states.keys() - self.generators.keys():
            owner_path, _, name = path.rpartition(".")
            owner = self.components.get(owner_path)
            if owner_path and hasattr(owner, "__dict__") and getattr(owner, name, None) is None:
                vars(owner)[name] = self.generators[path] = new_generator_for(states[path])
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
                is_copied = is_plain(value, _MAX_ELEMENTS, not isinstance(sampler, Dataset))
                if not is_copied and (order := order_of(sampler, name)) is not None:
                    orders[key, name] = order
        return orders

    def _copy_attributes(self) -> dict[tuple[_OwnerKey, str], Any]:
        return {key: copy_plain(value) for key, value in self._live_attributes()}

    def _live_attributes(self) -> Iterator[tuple[tuple[_OwnerKey, str], Any]]:
        for key, sampler in self._samplers.items():
            with_floats = not isinstance(sampler, Dataset)  # They are a sampler's weights, a dataset's data.
            for name, value in list(getattr(sampler, "__dict__", {}).items()):
                if type(value) in SCALAR_TYPES or is_plain(value, _MAX_ELEMENTS, with_floats):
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
        elif parent in inside and category_of(cls) in ("object", "container"):
            inside.add(path)
            if category_of(cls) == "object":
                helpers[path] = item
    return helpers


def _may_count(component: object) -> bool:
    """Whether a component is a dataset, transform or other object with attributes, and not the model."""
    cls: type = type(component)
    is_object = category_of(cls) in ("object", "module") and hasattr(component, "__dict__")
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

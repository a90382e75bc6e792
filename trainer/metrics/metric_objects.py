"""All that Treadle knows about torchmetrics objects: finding them, reading their values, and their state.

It never imports torchmetrics. Each object is known by a path that is the same after a restart: a
submodule's name in `named_modules`, or else the attributes and keys that lead to it.
"""

import copy
import sys
import weakref
from collections import Counter, deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from enum import Enum
from functools import lru_cache
from operator import methodcaller
from types import ModuleType
from typing import Any, NotRequired, TypedDict

import numpy as np
import torch
from torch import Tensor, nn

from ..utils import nested
from ..utils.messages import describe, warn

# Finding them.

_MODULE_INTERNALS = frozenset(vars(nn.Module()))
_MAX_DEPTH = 4  # Of containers and plain objects, counted from the nearest module.
_MAX_ITEMS = 32  # A longer container is taken for data, unless its first item holds a metric.


def _is_a(value: object, class_name: str) -> bool:
    return issubclass(type(value), getattr(sys.modules.get("torchmetrics"), class_name, ()))


def is_metric(value: object) -> bool:
    """Whether `value` is a `torchmetrics.Metric`."""
    return _is_a(value, "Metric")


def _is_collection(value: object) -> bool:
    """Whether `value` is a `torchmetrics.MetricCollection`, which is not itself a `Metric`."""
    return _is_a(value, "MetricCollection")


def is_tracker(value: object) -> bool:
    """Whether `value` is a `torchmetrics.MetricTracker`, which is not itself a `Metric`."""
    return _is_a(value, "MetricTracker")


def find_metrics(module: nn.Module) -> dict[str, Any]:
    """The metrics, collections and trackers that the module, its callbacks and its DataModule hold."""
    if "torchmetrics" not in sys.modules:
        return {}
    search = _Search()
    search.add_modules(module, "")
    trainer = vars(module).get("_trainer")
    seen: Counter[str] = Counter()
    for owner in (*getattr(trainer, "callbacks", ()), getattr(trainer, "datamodule", None)):
        name = type(owner).__qualname__
        search.add_attributes(owner, f"<{name} {seen[name]}>", 0)
        seen[name] += 1
    return search.found


def metric_at(module: nn.Module, path: str) -> Any:
    """The object with this path, or `None`."""
    try:
        return module.get_submodule(path)
    except AttributeError:
        return find_metrics(module).get(path)


def path_of(module: nn.Module, metric: object, name: str, attribute: str | None) -> str:
    """The path of a metric that is logged as `name`. `attribute` is the path that the user gave, if any."""
    if attribute is not None:
        if metric_at(module, attribute) is not metric:
            raise ValueError(
                f"self.log({name!r}) has metric_attribute={attribute!r}, but the module's attribute of that "
                "name is not the metric that was passed. Correct it, or leave it out."
            )
        return attribute
    for path, submodule in module.named_modules():  # This is quicker than the whole search.
        if submodule is metric:
            return str(path)
    for path, found in find_metrics(module).items():
        if found is metric:
            return path
    raise ValueError(
        f"self.log({name!r}) received a torchmetrics metric that is not an attribute of the module or of a "
        "callback. Assign it in __init__ (several go in an nn.ModuleList or a MetricCollection), "
        "so that it is moved and saved."
    )


class _Search:
    """A walk over modules, containers and the attributes of plain objects, which visits each once."""

    def __init__(self) -> None:
        self.found: dict[str, Any] = {}
        self._seen: set[int] = set()

    def add_modules(self, root: nn.Module, prefix: str) -> None:
        modules = [
            (path, one) for path, one in root.named_modules(prefix=prefix) if id(one) not in self._seen
        ]
        self._seen.update(id(one) for _, one in modules)
        for path, one in modules:
            if is_metric(one) or _is_collection(one) or is_tracker(one):
                self.found[path] = one
        for path, one in modules:
            self.add_attributes(one, path, 0)

    def add_attributes(self, owner: object, path: str, depth: int) -> None:
        for name, value in list(getattr(owner, "__dict__", {}).items()):
            if name not in _MODULE_INTERNALS:
                self._add(value, f"{path}.{name}" if path else name, depth + 1)

    def _add(self, value: Any, path: str, depth: int) -> None:
        cls: Any = type(value)  # `isinstance` would run the code of proxies and lazy objects.
        if issubclass(cls, nn.Module):
            self.add_modules(value, path)
        elif depth > _MAX_DEPTH or id(value) in self._seen:
            return
        elif issubclass(cls, dict | list | tuple):
            self._add_items(value, path, depth)
        elif _may_hold_metrics(cls):
            self._seen.add(id(value))
            self.add_attributes(value, path, depth)

    def _add_items(self, container: Any, path: str, depth: int) -> None:
        items: Any = dict.items(container) if isinstance(container, dict) else enumerate(container)
        is_long = len(container) > _MAX_ITEMS
        found_before = len(self.found)
        if not is_long:
            items = list(items)  # Another thread may be changing the container.
        for key, child in items:
            self._add(child, f"{path}[{key!r}]", depth + 1)
            if is_long and len(self.found) == found_before:
                return


@lru_cache(maxsize=1024)
def _may_hold_metrics(cls: type) -> bool:
    """Whether to search this class's instances. Treadle's own are left out, since they lead to other runs."""
    packages = {str(base.__module__).partition(".")[0] for base in cls.__mro__}
    is_code = issubclass(cls, type | ModuleType)
    return cls.__dictoffset__ != 0 and not is_code and not packages & {"treadle", "torch", "logging"}


# Reading their values, under the names by which they are reported.


def keeps_batch_value(metric: Any) -> bool:
    """Whether the metric keeps what it returned for a batch. One with its own `forward` may not."""
    return bool(type(metric).forward is sys.modules["torchmetrics"].Metric.forward)


def keep_batch_value(metric: Any, arguments: Any, output: Any) -> None:
    """A forward hook that keeps the batch's value for such a metric, or for a collection."""
    metric._forward_cache = _detached(output)  # With its graph, the metric could not be deep-copied.


def _detached(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _detached(child) for key, child in value.items()}
    return value.detach() if isinstance(value, Tensor) else value


def batch_values(module: nn.Module, path: str, metric: Any, name: str) -> dict[str, Any]:
    """What the metric returned when it was last called on a batch."""
    if _batch_value(metric) is None:
        raise ValueError(
            f"self.log({name!r}, metric) reports per step here, but the metric has no value for this batch. "
            "Call metric(...) in place of metric.update(...), or log with on_step=False, on_epoch=True."
        )
    return _named_values(module, path, metric, name, _batch_value)


def compute_values(module: nn.Module, path: str, name: str) -> dict[str, float]:
    """The metric's values over the epoch, and over all ranks."""
    metric = metric_at(module, path)
    if metric is None:
        raise ValueError(
            f"The metric logged as {name!r} is no longer at {path}. Keep it until the epoch ends."
        )
    numbers = {}
    for key, value in _named_values(module, path, metric, name, lambda one: one.compute()).items():
        is_number = value.numel() == 1 if isinstance(value, Tensor) else isinstance(value, int | float)
        if not is_number:
            raise ValueError(
                f"The metric logged as {key!r} computed {describe(value)}, where one number was expected. "
                "Wrap it in a ClasswiseWrapper, or call compute() yourself in an epoch-end hook and log "
                "each number."
            )
        numbers[key] = value.item() if isinstance(value, Tensor) else value
    return numbers


def _batch_value(metric: Any) -> Any:
    return vars(metric).get("_forward_cache")


def _named_values(
    module: nn.Module, path: str, metric: Any, name: str, read: Callable[[Any], Any]
) -> dict[str, Any]:
    """One value under `name`, or a dict's under `name_key`. A collection names its members' keys itself."""
    value = read(metric)
    if not isinstance(value, Mapping):
        return {name: value}
    parent = metric_at(module, path.rpartition(".")[0])
    members = dict(parent.items(keep_base=False, copy_state=False)) if _is_collection(parent) else {}
    collection_values = read(parent) if members.get(name) is metric else None
    if collection_values is None:
        return dict(_flatten(name, value))
    # The collection does not say which member a key came from, so the first that gives a dict reports all.
    with_dicts = [key for key, member in members.items() if key == name or isinstance(read(member), Mapping)]
    if with_dicts[0] != name:
        return {}
    keys = [key for key in collection_values if key in with_dicts or key not in members]
    return dict(item for key in keys for item in _flatten(key, collection_values[key]))


def _flatten(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, Tensor) and value.ndim == 1 and len(value) != 1:
        value = dict(enumerate(value))
    if isinstance(value, Mapping):
        for key, child in value.items():
            yield from _flatten(f"{name}_{key}", child)
    else:
        yield name, value


# Syncing them across ranks.


@contextmanager
def synced_through(gather: Callable[[Any], list[Any]]) -> Iterator[None]:
    """Have `compute` exchange the ranks' states through `gather`, unless a metric has its own way.

    torchmetrics sends a list state one tensor at a time, and assumes that all ranks have equally many, of one
    type. It would hang or abort if a rank had fewer batches, or none.
    """
    metric_class = getattr(sys.modules.get("torchmetrics"), "Metric", None)
    original = getattr(metric_class, "_sync_dist", None)
    if metric_class is None or original is None:
        yield
        return
    default_function = sys.modules["torchmetrics.utilities.distributed"].gather_all_tensors

    def sync(metric: Any, dist_sync_fn: Any = default_function, process_group: Any = None) -> None:
        if dist_sync_fn is default_function and not (process_group or metric.process_group):
            _sync_states(metric, gather)
        else:
            original(metric, dist_sync_fn, process_group)

    metric_class._sync_dist = sync
    try:
        yield
    finally:
        metric_class._sync_dist = original


def _sync_states(metric: Any, gather: Callable[[Any], list[Any]]) -> None:
    # Copies, since a view would be pickled with its whole storage.
    own = {name: getattr(metric, name) for name in metric._reductions}
    of_ranks = gather(nested.map_tensors(own, lambda tensor: tensor.detach().to("cpu", copy=True)))
    for name, reduction in metric._reductions.items():
        parts = nested.map_tensors([states[name] for states in of_ranks], methodcaller("to", metric.device))
        if isinstance(own[name], Tensor):
            joined: Tensor | list[Any] = torch.stack(parts)
        else:
            joined = [item for part in parts for item in part]
            if not joined or not isinstance(joined[0], Tensor):  # Such a metric sends its objects itself.
                continue
        setattr(metric, name, joined if reduction is None else reduction(joined))


# Saving and restoring their state.
#
# A metric's registered states are not all of it. Wrappers and custom metrics also keep plain attributes
# (`MinMaxMetric.max_val`), a collection learns its compute groups, and a tracker grows a metric per step.
# So the state is every attribute that holds data. A checkpoint gets only those that have changed since the
# metric's first run, which leaves settings such as a threshold to the script that resumes.

_DATA = (type(None), int, float, complex, str, bytes, Enum, Tensor, np.ndarray, np.generic)
_CONTAINERS = (dict, list, tuple, set, frozenset, deque)
_NOT_STATE = _MODULE_INTERNALS | {"_defaults", "_persistent", "_reductions", "_computed", "_cache"}
_COUNTERS = ("_update_count", "_increment_called", "_groups", "_groups_checked", "_state_is_copy")
_INITIAL: dict[int, dict[str, Any]] = {}  # By id, since a metric's hash changes with its state.


class MetricState(TypedDict):
    """What one metric, collection or tracker has accumulated."""

    attributes: dict[str, Any]
    on_device: list[str]  # The attributes whose tensors were on a GPU.
    tracker_steps: int
    of_ranks: NotRequired[list[dict[str, Any]]]  # From `joined_states`: each old rank's `attributes`.
    is_holder: NotRequired[bool]


def note_initial_state(metric: Any) -> None:
    """Remember the metric's attributes when a run first meets it, to tell its state from its settings."""
    if id(metric) not in _INITIAL:
        plain = {name: value for name, value in _attributes(metric).items() if name not in _defaults(metric)}
        _INITIAL[id(metric)] = _copy(plain)
        weakref.finalize(metric, _INITIAL.pop, id(metric))


def capture(module: nn.Module) -> dict[str, MetricState]:
    """A copy of what each of the run's metrics has accumulated."""
    states: dict[str, MetricState] = {}
    for path, metric in find_metrics(module).items():
        initial = _initial(metric)
        changed = {
            name: value
            for name, value in _attributes(metric).items()
            if name in _COUNTERS or name not in initial or not _is_equal(value, initial[name])
        }
        states[path] = {
            "attributes": _copy(changed),
            "on_device": [name for name in changed if not all(t.is_cpu for t in _tensors(changed[name]))],
            "tracker_steps": metric.n_steps if is_tracker(metric) else 0,
        }
    return states


def restore(module: nn.Module, states: dict[str, MetricState]) -> None:
    """Put back what `capture` returned."""
    for path, metric in find_metrics(module).items():
        if path in states and is_tracker(metric):
            _resize_tracker(metric, states[path]["tracker_steps"])
    for path, metric in find_metrics(module).items():
        if path in states:
            _load(metric, states[path])


def joined_states(of_ranks: list[dict[str, MetricState]], is_holder: bool) -> dict[str, MetricState]:
    """Several ranks' `capture` as one, which `restore` joins. One rank, `is_holder`, gets the values."""
    joined: dict[str, MetricState] = {}
    for states in of_ranks:
        for path, state in states.items():
            joined.setdefault(path, {**state, "of_ranks": [], "is_holder": is_holder})
            # A state that was saved again before it was restored has yet to be joined itself.
            unjoined = state.get("of_ranks", [state["attributes"]]) if state.get("is_holder", True) else []
            joined[path]["of_ranks"] += unjoined
    return joined


def warn_of_lost_states(module: nn.Module, states: dict[str, MetricState]) -> None:
    """Say so if a metric that had accumulated something does not exist yet when a run is resumed."""
    found = find_metrics(module)
    lost = [path for path in states if path not in found and states[path]["attributes"].get("_update_count")]
    if lost:
        warn(
            f"The checkpoint holds what the metrics {lost} had accumulated, but they do not exist now, so "
            "their values will not be exact. Create them in __init__ or setup."
        )


@contextmanager
def preserved(module: nn.Module) -> Iterator[None]:
    """Undo every update of the run's metrics inside this block. One that is created inside is reset."""
    metrics = list(find_metrics(module).values())
    before = [(one, _copy(_attributes(one)), one.n_steps if is_tracker(one) else 0) for one in metrics]
    yield
    for metric, attributes, steps in before:
        if is_tracker(metric):
            _resize_tracker(metric, steps)
        for name in _attributes(metric).keys() - attributes.keys():
            delattr(metric, name)
        _assign(metric, attributes)
    known = set(map(id, metrics))
    for metric in find_metrics(module).values():
        if id(metric) not in known and is_metric(metric):
            metric.reset()


def _load(metric: Any, state: MetricState) -> None:
    registered = _defaults(metric)
    present = _attributes(metric)
    # An attribute that was not saved had its initial value. Only tensors get that back, since the others
    # may be settings.
    initial = {
        name: value for name, value in _initial(metric).items() if name in registered or _tensors(value)
    }
    device = next((one.device for one in metric.modules() if is_metric(one)), "cpu")  # A collection has none.
    values = {}
    for name, value in (initial | state["attributes"] | _share_of_old_ranks(metric, state)).items():
        if name in registered or name in state["on_device"] or name in metric._buffers:
            values[name] = _copy(value, methodcaller("to", device, copy=True))
        else:
            values[name] = _copy(value)
        if isinstance(present.get(name), dict) and isinstance(value, dict):  # Keeps a defaultdict's factory.
            values[name] = _refilled(present[name], values[name])
    _assign(metric, values)


def _share_of_old_ranks(metric: Any, state: MetricState) -> dict[str, Any]:
    """This rank's registered states after a resume with another number of ranks.

    Sums and lists go to one rank, so that `compute` counts them once. All ranks get a mean or an extreme.
    """
    shares = {}
    for name, default in _defaults(metric).items() if "of_ranks" in state else ():
        parts = [attributes.get(name, default) for attributes in state["of_ranks"]]
        reduction = metric._reductions[name]
        is_for_all = getattr(reduction, "__name__", "") in ("dim_zero_mean", "dim_zero_min", "dim_zero_max")
        if not (state["is_holder"] or is_for_all):
            shares[name] = default
        elif isinstance(default, list):
            shares[name] = [item for part in parts for item in part]
        elif reduction is not None:
            shares[name] = reduction(torch.stack([part.cpu() for part in parts]))
        elif any(attributes.get("_update_count") for attributes in state["of_ranks"][1:]):
            warn(
                f"{type(metric).__name__} cannot join the ranks' states, so this epoch's value lacks samples."
            )
    return shares


def _refilled(container: dict[Any, Any], items: dict[Any, Any]) -> dict[Any, Any]:
    filled = copy.copy(container)
    filled.clear()
    filled.update(items)
    return filled


def _assign(metric: Any, values: dict[str, Any]) -> None:
    for name, value in values.items():
        if name in vars(metric):  # Some names are read-only to `setattr`.
            vars(metric)[name] = value
        else:
            setattr(metric, name, value)
    if is_metric(metric):
        metric._computed = None


def _resize_tracker(tracker: Any, steps: int) -> None:
    while tracker.n_steps > steps:
        delattr(tracker, str(tracker.n_steps))
    while tracker.n_steps < steps:
        tracker.increment()


def _defaults(metric: Any) -> dict[str, Any]:
    """The registered states' initial values. Some wrappers list those of the metric that they wrap."""
    attributes = vars(metric)
    return {name: value for name, value in attributes.get("_defaults", {}).items() if name in attributes}


def _initial(metric: Any) -> dict[str, Any]:
    return _INITIAL.get(id(metric), {}) | _defaults(metric)


def _attributes(metric: Any) -> dict[str, Any]:
    """The attributes that may be state, not copied."""
    registered = _defaults(metric)
    return {
        name: value
        for name, value in (vars(metric) | metric._buffers).items()
        if name in registered
        or (name not in _NOT_STATE and all(isinstance(leaf, _DATA) for leaf in _leaves(value)))
    }


def _leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, _CONTAINERS):
        children = value.values() if isinstance(value, dict) else value
        for child in children:
            yield from _leaves(child)
    else:
        yield value


def _tensors(value: Any) -> list[Tensor]:
    return [leaf for leaf in _leaves(value) if isinstance(leaf, Tensor)]


def _copy(value: Any, copy_tensor: Callable[[Tensor], Tensor] = torch.clone) -> Any:
    """A deep copy without autograd history."""
    return copy.deepcopy(value, {id(tensor): copy_tensor(tensor.detach()) for tensor in _tensors(value)})


def _is_equal(a: Any, b: Any) -> bool:
    if type(a) is not type(b):
        return False
    if isinstance(a, Tensor):
        return a.dtype == b.dtype and not a.is_sparse and torch.equal(a, b.to(a.device))
    if isinstance(a, np.ndarray):
        return a.dtype == b.dtype and np.array_equal(a, b)
    if isinstance(a, dict):
        return list(a) == list(b) and all(_is_equal(a[key], b[key]) for key in a)
    if isinstance(a, list | tuple | deque):
        return len(a) == len(b) and all(map(_is_equal, a, b))
    return bool(a == b)

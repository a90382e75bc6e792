"""Finds the torchmetrics objects of a run, without importing torchmetrics.

Each gets a path that is the same in the next process, so that its state can be saved under that name.
A submodule's path is its name in `named_modules`.
"""

import sys
from collections import Counter
from functools import lru_cache
from types import ModuleType
from typing import Any

from torch import nn

MODULE_INTERNALS = frozenset(vars(nn.Module()))
_MAX_DEPTH = 4  # Of containers and plain objects, counted from the nearest module.
_MAX_ITEMS = 32  # A longer container is taken for data, unless its first item holds a metric.


def _is_a(value: object, class_name: str) -> bool:
    return issubclass(type(value), getattr(sys.modules.get("torchmetrics"), class_name, ()))


def is_metric(value: object) -> bool:
    """Whether `value` is a `torchmetrics.Metric`."""
    return _is_a(value, "Metric")


def is_collection(value: object) -> bool:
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
    for search in (module.named_modules, lambda: find_metrics(module).items()):  # The first is quicker.
        for path, found in search():
            if found is metric:
                return str(path)
    raise ValueError(
        f"self.log({name!r}) received a torchmetrics metric that is not an attribute of the module or of a "
        "callback. Assign it in __init__ (several go in an nn.ModuleList or a MetricCollection), "
        "so that it is moved and saved."
    )


class _Search:
    def __init__(self) -> None:
        self.found: dict[str, Any] = {}
        self._seen: set[int] = set()

    def add_modules(self, root: nn.Module, prefix: str) -> None:
        modules = [
            (path, one) for path, one in root.named_modules(prefix=prefix) if id(one) not in self._seen
        ]
        self._seen.update(id(one) for _, one in modules)
        for path, one in modules:
            if is_metric(one) or is_collection(one) or is_tracker(one):
                self.found[path] = one
        for path, one in modules:
            self.add_attributes(one, path, 0)

    def add_attributes(self, owner: object, path: str, depth: int) -> None:
        for name, value in list(getattr(owner, "__dict__", {}).items()):
            if name not in MODULE_INTERNALS:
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
        items = dict.items(container) if isinstance(container, dict) else enumerate(container)
        is_long = len(container) > _MAX_ITEMS
        found_before = len(self.found)
        for key, child in items if is_long else list(items):  # Another thread may be changing it.
            self._add(child, f"{path}[{key!r}]", depth + 1)
            if is_long and len(self.found) == found_before:
                return


@lru_cache(maxsize=1024)
def _may_hold_metrics(cls: type) -> bool:
    """Whether this may be a helper class of the user's. Treadle's own objects lead to other runs' modules."""
    packages = {str(base.__module__).partition(".")[0] for base in cls.__mro__}
    is_code = issubclass(cls, type | ModuleType)
    return cls.__dictoffset__ != 0 and not is_code and not packages & {"treadle", "torch", "logging"}

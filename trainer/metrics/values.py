"""The values of a logged torchmetrics object, each under the name by which it is reported."""

import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch import Tensor, nn

from ..utils.messages import describe
from .finding import is_collection, metric_at


def keeps_batch_value(metric: Any) -> bool:
    """Whether the metric keeps what it returned for a batch. One with its own `forward` may not."""
    return bool(type(metric).forward is sys.modules["torchmetrics"].Metric.forward)


def keep_batch_value(metric: Any, arguments: Any, output: Any) -> None:
    """A forward hook that does the same for wrappers and collections."""
    metric._forward_cache = _detached(output)  # No `reset` clears it, and a graph could not be deep-copied.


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
    return _named(module, path, metric, name, _batch_value)


def epoch_values(module: nn.Module, path: str, name: str) -> dict[str, float]:
    """The metric's values over the epoch, and over all processes."""
    metric = metric_at(module, path)
    if metric is None:
        raise ValueError(
            f"The metric logged as {name!r} is no longer at {path}. Keep it until the epoch ends."
        )
    numbers = {}
    for key, value in _named(module, path, metric, name, lambda one: one.compute()).items():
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


def _named(
    module: nn.Module, path: str, metric: Any, name: str, read: Callable[[Any], Any]
) -> dict[str, Any]:
    """One value under `name`, or a dict's under `name_key`. A collection names its members' keys itself."""
    value = read(metric)
    if not isinstance(value, Mapping):
        return {name: value}
    parent = metric_at(module, path.rpartition(".")[0])
    members = dict(parent.items(keep_base=False, copy_state=False)) if is_collection(parent) else {}
    named = read(parent) if members.get(name) is metric else None
    if named is None:
        return dict(_flatten(name, value))
    # The collection does not say which member a key came from, so the first that gives a dict reports all.
    with_dicts = [key for key, member in members.items() if key == name or isinstance(read(member), Mapping)]
    keys = [key for key in named if key in with_dicts or key not in members] if with_dicts[0] == name else []
    return dict(item for key in keys for item in _flatten(key, named[key]))


def _flatten(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, Tensor) and value.ndim == 1 and len(value) != 1:
        value = dict(enumerate(value))
    if isinstance(value, Mapping):
        for key, child in value.items():
            yield from _flatten(f"{name}_{key}", child)
    else:
        yield name, value

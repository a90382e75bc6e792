"""torchmetrics objects, handled without importing torchmetrics."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from operator import methodcaller
from typing import Any

from torch import Tensor, nn

from .. import nested
from ..notices import describe


def is_metric(value: object) -> bool:
    """Whether `value` is a `torchmetrics.Metric`."""
    return isinstance(value, getattr(sys.modules.get("torchmetrics"), "Metric", ()))


def path_of(module: nn.Module, metric: object, name: str) -> str:
    """Where `module` holds the metric."""
    for path, submodule in module.named_modules():
        if submodule is metric:
            return str(path)
    raise ValueError(
        f"self.log({name!r}) received a torchmetrics metric that is not an attribute of the module. Assign "
        "it in __init__ (several go in an nn.ModuleList or a MetricCollection), "
        "so that it is moved and saved."
    )


def batch_value(metric: Any, name: str) -> Any:
    """What the metric returned when it was last called on a batch."""
    if metric._forward_cache is None:
        raise ValueError(
            f"self.log({name!r}, metric) reports per step here, but the metric has no value for this batch. "
            "Call metric(...) in place of metric.update(...), or log with on_step=False, on_epoch=True."
        )
    return metric._forward_cache


def compute(module: nn.Module, path: str, name: str) -> float:
    """The metric's value over the epoch, and over all processes."""
    metric: Any = module.get_submodule(path)
    value = metric.compute()
    if not isinstance(value, Tensor) or value.numel() != 1:
        raise ValueError(
            f"The metric logged as {name!r} computed {describe(value)}, where one number was expected. "
            "Call compute() yourself in an epoch-end hook, and log each number."
        )
    return value.item()


def capture(module: nn.Module) -> dict[str, Any]:
    """A copy of what each of the module's metrics has accumulated."""
    metrics: dict[str, Any] = {path: found for path, found in module.named_modules() if is_metric(found)}
    return {
        path: (nested.map_tensors(metric.metric_state, lambda t: t.detach().clone()), metric.update_count)
        for path, metric in metrics.items()
    }


def restore(module: nn.Module, states: dict[str, Any]) -> None:
    """Put back what `capture` returned."""
    metrics: dict[str, Any] = dict(module.named_modules())
    for path in states.keys() & metrics.keys():
        metric, (state, count) = metrics[path], states[path]
        for name, value in state.items():
            setattr(metric, name, nested.map_tensors(value, methodcaller("to", metric.device, copy=True)))
        metric._update_count, metric._computed = count, None


@contextmanager
def preserved(module: nn.Module) -> Iterator[None]:
    """Whatever the module's metrics see inside does not count."""
    states = capture(module)
    yield
    restore(module, states)

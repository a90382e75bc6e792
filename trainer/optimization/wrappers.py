"""Looking inside optimizers and schedulers, which may wrap others, as Lookahead, SAM and warm-ups do."""

from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor
from torch.optim import Optimizer


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    """The optimizer's parameters as they are now: groups can be added and changed during a run."""
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def is_optimizer(value: object) -> bool:
    """Whether this can be stepped like an optimizer. Many wrappers do not derive from `Optimizer`."""
    return callable(getattr(type(value), "step", None)) and hasattr(value, "param_groups")


def _is_scheduler(value: object) -> bool:
    return hasattr(type(value), "step") and hasattr(value, "optimizer") and not hasattr(value, "zero_grad")


def wrapper_chain(outer: Any, is_wrapped: Callable[[object], bool] = is_optimizer) -> list[Any]:
    """The optimizer, followed by the optimizers that it wraps, at any depth."""
    chain = [outer]
    for member in chain:
        for value in attribute_values(member):
            if is_wrapped(value) and not any(value is known for known in chain):
                chain.append(value)
    return chain


def scheduler_chain(scheduler: Any) -> list[Any]:
    """The scheduler, followed by the schedulers that it wraps, at any depth."""
    return wrapper_chain(scheduler, _is_scheduler)


def attribute_values(instance: object) -> Iterator[Any]:
    """The values of an object's attributes, with lists and tuples unpacked."""
    for value in getattr(instance, "__dict__", {}).values():
        yield from value if isinstance(value, list | tuple) else [value]

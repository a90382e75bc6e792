"""What a run changes in the user's objects and in torch, for as long as it lasts."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import product

import torch

from ..accelerator import kernel_benchmarking
from ..context import RunContext
from ..core.callback import Callback
from ..core.module import Module
from ..metrics.metric_objects import (
    find_metrics,
    is_metric,
    is_tracker,
    keep_batch_value,
    keeps_batch_value,
    note_initial_state,
)
from ..settings import TorchSettings


@contextmanager
def attached(context: RunContext, is_nested: bool) -> Iterator[None]:
    """Let the module, its submodules and the callbacks reach the Trainer and log.

    They keep the Trainer afterwards, unless this run `is_nested` in another that uses the same module.
    """
    with ExitStack() as undo:
        undo_trainer = undo if is_nested else ExitStack()  # The second is never unwound.
        for module in context.module.modules():
            if isinstance(module, Module):
                _set(undo, module, "_record", context.metric_tracker.buffer.record)
                _set(undo_trainer, module, "_trainer", context.trainer)
        for metric in find_metrics(context.module).values():
            note_initial_state(metric)
            if is_metric(metric) and context.strategy.world_size == 1:
                # This run has one rank, so the metric must not sync with a process group that the user made.
                # `bool()` is false, and unlike a lambda it can be pickled with the module.
                _set(undo, metric, "distributed_available_fn", bool)
            if not is_tracker(metric) and not keeps_batch_value(metric):
                undo.enter_context(metric.register_forward_hook(keep_batch_value))
        for callback, name in product(context.callbacks, ("log", "log_dict")):
            if getattr(type(callback), name) is getattr(Callback, name):
                _set(undo, callback, name, getattr(context.module, name))
        if context.datamodule is not None:
            _set(undo_trainer, context.datamodule, "trainer", context.trainer)
        undo.callback(setattr, context.state, "stage", None)
        yield


def _set(undo: ExitStack, owner: object, name: str, value: object) -> None:
    """Set an attribute, bypassing `nn.Module.__setattr__`, and have `undo` put back what was there."""
    attributes = vars(owner)
    if name in attributes:
        undo.callback(attributes.update, {name: attributes[name]})
    else:
        undo.callback(attributes.pop, name, None)
    attributes[name] = value


@contextmanager
def torch_switches(settings: TorchSettings) -> Iterator[None]:
    """Set torch's global switches as the Trainer's arguments ask, and restore them afterwards."""
    with ExitStack() as undo:
        undo.enter_context(torch.enable_grad())
        if settings.detect_anomaly:
            undo.enter_context(torch.autograd.set_detect_anomaly(True))
        if settings.deterministic is not None:
            before = torch.are_deterministic_algorithms_enabled()
            warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
            undo.callback(torch.use_deterministic_algorithms, before, warn_only=warn_only)
            torch.use_deterministic_algorithms(
                bool(settings.deterministic), warn_only=settings.deterministic == "warn"
            )
        benchmark = settings.benchmark
        if benchmark is None and settings.deterministic:
            benchmark = False
        undo.enter_context(kernel_benchmarking(benchmark))
        yield

"""What a run changes in the user's objects and in torch, for as long as it lasts."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import product

import torch

from ..context import RunContext
from ..core.callback import Callback
from ..core.datamodule import DataModule
from ..core.module import Module
from ..metrics.finding import find_metrics, is_metric, is_tracker
from ..metrics.stateful import note_initial_state
from ..metrics.values import keep_batch_value, keeps_batch_value
from ..settings import TorchSettings


@contextmanager
def attached(
    trainer: object,
    context: RunContext,
    datamodule: DataModule | None,
    callbacks: Sequence[Callback],
    is_borrowed: bool,
) -> Iterator[None]:
    """Let the module, its submodules and the callbacks reach the Trainer and log.

    They keep the Trainer afterwards, unless the module `is_borrowed` from another run that is under way.
    """
    with ExitStack() as undo:
        undo_trainer = undo if is_borrowed else ExitStack()
        for module in context.module.modules():
            if isinstance(module, Module):
                _set(undo, module, "_record", context.metric_tracker.buffer.record)
                _set(undo_trainer, module, "_trainer", trainer)
        for metric in find_metrics(context.module).values():
            note_initial_state(metric)
            if is_metric(metric) and context.strategy.world_size == 1:
                _set(undo, metric, "distributed_available_fn", bool)  # A job may be around this process.
            if not is_tracker(metric) and not keeps_batch_value(metric):
                undo.enter_context(metric.register_forward_hook(keep_batch_value))
        for callback, name in product(callbacks, ("log", "log_dict")):
            if getattr(type(callback), name) is getattr(Callback, name):
                _set(undo, callback, name, getattr(context.module, name))
        if datamodule is not None:
            _set(undo_trainer, datamodule, "trainer", trainer)
        undo.callback(setattr, context.state, "stage", None)
        yield


def _set(undo: ExitStack, owner: object, name: str, value: object) -> None:
    attributes = vars(owner)
    if name in attributes:
        undo.callback(attributes.update, {name: attributes[name]})
    else:
        undo.callback(attributes.pop, name, None)
    attributes[name] = value


@contextmanager
def torch_switches(settings: TorchSettings) -> Iterator[None]:
    """Set torch's global switches as the Trainer's arguments ask."""
    cudnn = torch.backends.cudnn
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
        undo.callback(setattr, cudnn, "benchmark", cudnn.benchmark)
        if settings.benchmark is not None or settings.deterministic:
            cudnn.benchmark = bool(settings.benchmark)
        yield

"""A batch's way from its loader to the step."""

from collections.abc import Callable
from typing import Any

from ..accelerator import move_to
from ..context import RunContext


def transfers_of(context: RunContext) -> list[Callable[[Any, int], Any]]:
    """What is done to a batch on its way to the step. On the CPU, by default, that is nothing."""
    device, precision = context.strategy.root_device, context.precision
    before, move, after = map(
        context.hooks.of_data,
        ("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer"),
    )
    candidates: list[tuple[object, Callable[[Any, int], Any]]] = [
        (precision.stored_type, lambda batch, _: precision.convert_batch(batch)),
        (before, before),
        (move, lambda batch, loader_idx: move(batch, device, loader_idx)),
        (not move and device.type != "cpu", lambda batch, _: move_to(batch, device)),
        (after, after),
    ]
    return [context.profiled("transfer", transfer) for is_needed, transfer in candidates if is_needed]

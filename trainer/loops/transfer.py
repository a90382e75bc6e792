"""A batch's way from its loader to the step."""

from collections.abc import Callable
from typing import Any

from ..device import move_to
from ..parts import Parts


def transfers_of(parts: Parts) -> list[Callable[[Any, int], Any]]:
    """What is done to a batch on its way to the step. On the CPU, by default, that is nothing."""
    device, precision = parts.strategy.root_device, parts.precision
    before, move, after = map(
        parts.hooks.of_data,
        ("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer"),
    )
    candidates: list[tuple[object, Callable[[Any, int], Any]]] = [
        (precision.stored_type, lambda batch, _: precision.convert_batch(batch)),
        (before, before),
        (move, lambda batch, loader_idx: move(batch, device, loader_idx)),
        (not move and device.type != "cpu", lambda batch, _: move_to(batch, device)),
        (after, after),
    ]
    return [parts.profiled("transfer", transfer) for is_needed, transfer in candidates if is_needed]

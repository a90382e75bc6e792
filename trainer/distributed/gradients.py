"""DDP's gradient exchange: the weighted mean of the ranks' gradients, in a few large collectives."""

from collections.abc import Callable
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from ..utils.torch_private import copy_each
from .strategy import Weight

_BUCKET_BYTES = 16 * 2**20


class Bucket:
    """Some parameters' gradients and `extra` numbers, in one flat tensor of at least single precision."""

    def __init__(
        self, parameters: list[Tensor], dtype: torch.dtype, device: torch.device, extra: int
    ) -> None:
        sizes = [parameter.numel() for parameter in parameters]
        self.parameters = parameters
        self.flat = torch.zeros(sum(sizes) + extra, dtype=dtype, device=device)
        self.body, self.tail = self.flat.split([sum(sizes), extra])
        self._views = [part.view(p.shape) for part, p in zip(self.body.split(sizes), parameters, strict=True)]

    def copy_in(self, unit: Weight, total: float) -> None:
        """Copy in gradient * unit. Gradients whose total weight is 0 are left out, since they may be NaN."""
        pairs = [
            (view, p.grad)
            for view, p in zip(self._views, self.parameters, strict=True)
            if _has_dense_gradient(p)
        ]
        if total == 0:
            pairs = []
        if len(pairs) < len(self._views):
            self.body.zero_()
        if pairs:
            copy_each(*zip(*pairs, strict=True))
            self.body.mul_(unit)

    def copy_out(self, factor: Weight, skipped: set[Tensor]) -> None:
        """Copy the sums, times `factor`, to the gradients of all but the `skipped` parameters."""
        self.body.mul_(factor)
        pairs = list(zip(self.parameters, self._views, strict=True))
        pairs = [pair for pair in pairs if pair[0] not in skipped] if skipped else pairs
        for parameter, _ in pairs:
            if parameter.grad is None:
                parameter.grad = torch.empty_like(parameter)
        if pairs:
            copy_each([parameter.grad for parameter, _ in pairs], [view for _, view in pairs])


class GradientExchange:
    """Exchanges the gradients of one list of parameters, which must be the same on all ranks.

    The last bucket also holds the total weight. Each rank's flags (whether it has any weight, whether a
    bucket was sent too early, and which gradients it has) are needed on the host. On the CPU they travel in
    that bucket too, and otherwise in a collective of their own, so that nothing waits for the accelerator.
    """

    def __init__(self, parameters: list[Tensor], device: torch.device) -> None:
        self._parameters, self._is_on_host = parameters, device.type == "cpu"
        # A dense gradient's flag is 1. A sparse one's is more than all ranks' dense flags can add up to.
        self._sparse_flag = dist.get_world_size() + 1
        *early, last = _in_buckets(parameters) or [[]]
        if last and (last[0].is_complex() or last[0].device != device):
            early, last = [*early, last], []
        num_flags = 2 + len(parameters)
        extra = 1 + num_flags if self._is_on_host else 1  # The total weight comes first.
        self._early = [Bucket(group, _sum_type(group[0]), group[0].device, 0) for group in early]
        self._last = Bucket(last, _sum_type(last[0]) if last else torch.float32, device, extra)
        self._sent: list[dist.Work] = []
        self._hooks: list[RemovableHandle] = []
        self._is_stale = False

    def overlap(self, unit: Weight, total: float) -> None:
        """Send the early buckets during the next backward pass, in order, each as soon as it is full."""
        missing = [set(bucket.parameters) for bucket in self._early]

        def on_gradient(index: int, parameter: Tensor) -> None:
            self._is_stale |= index < len(self._sent)  # Reentrant checkpointing adds to a gradient again.
            missing[index].discard(parameter)
            while len(self._sent) < len(missing) and not missing[len(self._sent)]:
                self._send_next(unit, total)

        self._hooks = [
            parameter.register_post_accumulate_grad_hook(partial(on_gradient, index))
            for index, bucket in enumerate(self._early)
            for parameter in bucket.parameters
        ]

    def _send_next(self, unit: Weight, total: float) -> None:
        bucket = self._early[len(self._sent)]
        bucket.copy_in(unit, total)
        self._sent.append(dist.all_reduce(bucket.flat, async_op=True))

    def remove_hooks(self) -> None:
        """Remove the hooks that `overlap` put on the parameters."""
        while self._hooks:
            self._hooks.pop().remove()

    @torch.no_grad()
    def finish(
        self, unit: Weight, total: float, all_reduce_on_host: Callable[[Tensor], None]
    ) -> tuple[Weight | None, list[Tensor]]:
        """Make the gradients the weighted mean. `all_reduce_on_host` sums a CPU tensor over the ranks.

        Returns 1 / the total weight (`None` if no rank had any), and the parameters that were left
        alone because a gradient of theirs is sparse.
        """
        self.remove_hooks()
        while len(self._sent) < len(self._early):
            self._send_next(unit, total)
        has_weight = total > 0
        flags = [
            float(has_weight),
            float(self._is_stale),
            *(self._gradient_flag(p, has_weight) for p in self._parameters),
        ]
        self._last.copy_in(unit, total)
        total_weight, summed_flags = self._reduce_last_bucket(total, flags, all_reduce_on_host)
        anyone_has_weight, is_stale, *counts = summed_flags
        for work in self._sent:
            work.wait()
        self._sent, self._is_stale = [], False
        if is_stale:
            return self.finish(unit, total, all_reduce_on_host)
        if not anyone_has_weight:
            return None, []
        factor = (
            torch.where(total_weight > 0, 1 / total_weight, 0)
            if isinstance(total_weight, Tensor)
            else 1 / total_weight
        )
        skipped = {
            p: n for p, n in zip(self._parameters, counts, strict=True) if not 0 < n < self._sparse_flag
        }
        for bucket in (*self._early, self._last):
            bucket.copy_out(factor, set(skipped))
        for parameter, count in skipped.items():
            if count == 0:  # No rank has a gradient for it.
                parameter.grad = None
        return factor, [parameter for parameter, count in skipped.items() if count]

    def _gradient_flag(self, parameter: Tensor, has_weight: bool) -> int:
        if (gradient := parameter.grad) is None:
            return 0
        return self._sparse_flag if gradient.is_sparse else int(has_weight)

    def _reduce_last_bucket(
        self, total: float, flags: list[float], all_reduce_on_host: Callable[[Tensor], None]
    ) -> tuple[Weight, list[float]]:
        last = self._last
        if self._is_on_host:
            last.tail.numpy()[:] = [total, *flags]
            all_reduce_on_host(last.flat)
            total_weight, *flags = last.tail.tolist()
            return total_weight, flags
        last.tail.fill_(total)
        self._sent.append(dist.all_reduce(last.flat, async_op=True))
        on_host = torch.tensor(flags, dtype=torch.float32, device="cpu")
        all_reduce_on_host(on_host)
        return last.tail[0], on_host.tolist()


def host_payload_size(parameters: list[Tensor]) -> int:
    """Return the most numbers that an exchange of these parameters, on the CPU, sums in one call."""
    return 3 + sum(parameter.numel() + 1 for parameter in parameters)


def _has_dense_gradient(parameter: Tensor) -> bool:
    return (gradient := parameter.grad) is not None and not gradient.is_sparse


def _sum_type(parameter: Tensor) -> torch.dtype:
    return torch.promote_types(parameter.dtype, torch.float32)


def _in_buckets(parameters: list[Tensor]) -> list[list[Tensor]]:
    """Group the parameters by type and device, roughly in the order in which a backward pass fills them."""
    full: list[list[Tensor]] = []
    filling: dict[object, tuple[list[Tensor], int]] = {}
    for parameter in reversed(parameters):
        kind = (_sum_type(parameter), parameter.device)
        group, size = filling.get(kind, ([], 0))
        if size >= _BUCKET_BYTES:
            full, group, size = [*full, group], [], 0
        group.append(parameter)
        filling[kind] = (group, size + parameter.nbytes)
    return full + [group for group, _ in filling.values()]

"""Averaging gradients over the ranks, when each rank may have other gradients and another weight."""

from collections import defaultdict

import torch
import torch.distributed as dist
from torch import Tensor

from ..accelerator import local_shard, move_to
from ..utils.torch_private import copy_each
from .strategy import Weight


class GradientAverager:
    """Averages the gradients of one list of parameters, by a plain all-reduce after the backward pass.

    A short *summary* travels with the gradients: the rank's weight, and a flag for each gradient. A rank
    that has some weight and every gradient does not need the others' flags, so it never waits for its GPU.
    """

    def __init__(self, parameters: list[Tensor], device: torch.device, group: dist.ProcessGroup | None):
        self._parameters, self._device, self._group = parameters, device, group
        self._size = dist.get_world_size(group)
        self._dense_flag = self._size + 1  # More than all ranks' flags for a sparse gradient, which are 1.
        self._were_sparse: set[int] = set()
        has_doubles = any(parameter.dtype is torch.float64 for parameter in parameters)
        self._summary_type = torch.float64 if has_doubles else torch.float32

    def begin(self, loss: Tensor) -> Tensor:
        """Called before the last backward pass ahead of `finish`. Returns the loss to start that from."""
        return loss

    def finish(self, weight: float) -> Weight | None:
        """Average the gradients, and return the sum of the ranks' weights, or `None` if that is 0.

        A parameter is left without a gradient if no rank that has any weight has one for it.
        """
        flags = [self._flag(index) * (weight > 0) for index in range(len(self._parameters))]
        scaled = [number * self._size for number in (weight, *flags)]  # So that the mean is the sum.
        own = torch.tensor(scaled, dtype=self._summary_type, device="cpu")
        summary = self._average(own if self._device.type == "cpu" else move_to(own, self._device))
        self._were_sparse.clear()
        if not weight or flags.count(self._dense_flag) < len(flags):
            total, *flag_sums = summary.tolist()
            for parameter, flag_sum in zip(self._parameters, map(round, flag_sums), strict=True):
                if flag_sum < self._dense_flag:
                    parameter.grad = parameter.grad.to_sparse(1) if flag_sum else None  # type: ignore[union-attr]
            if not total:
                return None
        return summary[0].item() if summary.is_cpu else summary[0]

    def close(self) -> None:
        """Remove any hooks that this has put on the parameters."""

    def _flag(self, index: int) -> int:
        if not self._make_dense(index):
            return 0
        return 1 if index in self._were_sparse else self._dense_flag

    def _make_dense(self, index: int) -> bool:
        """Make a sparse gradient dense until it has been averaged. Return whether there is a gradient."""
        parameter = self._parameters[index]
        if (gradient := parameter.grad) is not None and gradient.is_sparse:
            parameter.grad = gradient.to_dense()
            self._were_sparse.add(index)
        return gradient is not None

    @torch.no_grad()
    def _average(self, summary: Tensor) -> Tensor:
        """Average the gradients, with zeros for those that are missing, and return the mean summary."""
        by_type = defaultdict(list, {summary.dtype: [summary]})
        for parameter in self._parameters:
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
            by_type[parameter.grad.dtype].append(local_shard(parameter.grad))
        for tensors in by_type.values():
            flat = self._all_reduce(torch.cat([tensor.reshape(-1) for tensor in tensors]))
            pieces = flat.split([tensor.numel() for tensor in tensors])
            copy_each(tensors, list(map(Tensor.view_as, pieces, tensors)))
        return summary

    def _all_reduce(self, tensor: Tensor) -> Tensor:
        """Make a tensor the ranks' mean, in place."""
        dist.all_reduce(tensor.div_(self._size), group=self._group)
        return tensor

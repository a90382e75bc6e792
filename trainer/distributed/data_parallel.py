"""Data parallelism: each rank holds the whole model, and the ranks exchange gradients once per update."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from ..utils.torch_private import copy_each
from .batchnorm import BATCH_NORMS, SyncedForward, layers_to_sync
from .communicator import Communicator, DistributedCommunicator
from .gradients import GradientExchange, host_payload_size
from .strategy import Strategy, Weight

_MAX_STEP_SYNC_PAYLOAD = 2**18  # In numbers, over all ranks.
_MAX_EXCHANGES = 8
_MAX_COALESCED_BYTES = 2**20
_BufferSlot = tuple[nn.Module, str]  # A buffer's module and name. The module may replace the tensor itself.


class DataParallelStrategy(Strategy):
    """Data parallelism without torch's wrapper, so that any step may use any parameters, or none."""

    communicator: DistributedCommunicator

    def attach(self, root_device: torch.device, communicator: Communicator, sync_batchnorm: bool) -> None:
        """See `Strategy.attach`."""
        super().attach(root_device, communicator, sync_batchnorm)
        self.is_in_filler_step = False
        self._cleanup = ExitStack()  # It takes this strategy's hooks off the model when a run ends.
        self._exchanges: dict[tuple[int, ...], GradientExchange] = {}
        self._sparse_parameters: set[Tensor] = set()
        self._synced_layers: list[nn.Module] = []
        self._batch_norm_buffers: list[_BufferSlot] = []  # Training writes these, but does not read them.
        self._other_buffers: list[_BufferSlot] = []
        self._batch_has_trained = False
        self._backward_has_collectives = False  # As under FSDP, or with a synchronised batch norm.

    @contextmanager
    def connect(self) -> Iterator[None]:
        """Join the other ranks for one run, and leave every rank with the same buffers when it ends."""
        self._batch_norm_buffers, self._other_buffers = [], []
        with super().connect(), self._cleanup:
            self._cleanup.callback(self._drop_exchanges)
            yield
            self.sync_buffers()

    # The model.

    def set_up_model(self, module: nn.Module) -> None:
        """Give every rank the weights and buffers of rank 0, and synchronise batch norm if asked to."""
        self._check_same_parameters(module)
        self._distribute_parameters(module)
        self._sparse_parameters = {
            layer.weight
            for layer in module.modules()
            if isinstance(layer, nn.Embedding | nn.EmbeddingBag) and layer.sparse
        }
        self._synced_layers = layers_to_sync(module, self._sync_batchnorm) if self.world_size > 1 else []
        for layer in self._synced_layers:
            vars(layer)["forward"] = SyncedForward(layer, self)
            self._cleanup.callback(vars(layer).pop, "forward")
        self._backward_has_collectives = bool(self._synced_layers)
        # Buffers that are not saved are caches and constants, which may differ in shape between ranks.
        saved_ids = {id(tensor) for tensor in module.state_dict(keep_vars=True).values()}
        slots = [slot for slot in _buffer_slots(module) if id(getattr(*slot)) in saved_ids]
        self._batch_norm_buffers = [(owner, name) for owner, name in slots if isinstance(owner, BATCH_NORMS)]
        self._other_buffers = [(owner, name) for owner, name in slots if not isinstance(owner, BATCH_NORMS)]
        self.sync_buffers()

    def _distribute_parameters(self, module: nn.Module) -> None:
        module.to(self.root_device)
        self._broadcast_tensors(module.parameters())
        payload_size = host_payload_size(list(module.parameters()))
        if self.root_device.type == "cpu" and payload_size * self.world_size <= _MAX_STEP_SYNC_PAYLOAD:
            self.communicator.step_sync.reserve_payload(payload_size)

    def _check_same_parameters(self, module: nn.Module) -> None:
        if lazy := [name for name, parameter in module.named_parameters() if is_lazy(parameter)]:
            raise ValueError(
                f"The parameter {lazy[0]} is lazy, so each rank would make its own. Run one batch "
                "through the model first, in setup or configure_model."
            )
        own = {f"{name} {list(p.shape)}" for name, p in module.named_parameters()}
        differences = sorted(own ^ self.broadcast(own))
        for rank, names in enumerate(self.gather_objects(differences)):
            if names:
                raise ValueError(
                    f"Rank {rank} and rank 0 built different models: only one has {names[0]}. All ranks "
                    "must build the same parameters."
                )

    @torch.no_grad()
    def _broadcast_tensors(self, tensors: Iterable[Tensor]) -> None:
        """Overwrite the tensors with rank 0's. Small ones of one type and device share a collective."""
        buckets: dict[object, list[Tensor]] = defaultdict(list)
        for tensor in tensors:
            is_large = tensor.nbytes > _MAX_COALESCED_BYTES
            buckets[id(tensor) if is_large else (tensor.dtype, tensor.device)].append(tensor)
        for bucket in buckets.values():
            flat = torch.cat([tensor.reshape(-1) for tensor in bucket])
            with self.communicator.collective("a broadcast of weights or buffers"):
                dist.broadcast(
                    flat.view(torch.uint8), 0, self.communicator.host_group if flat.is_cpu else None
                )
            pieces = flat.split([tensor.numel() for tensor in bucket])
            copy_each(
                bucket, [piece.view(tensor.shape) for piece, tensor in zip(pieces, bucket, strict=True)]
            )

    def sync_buffers(self) -> None:
        """Give every rank the buffers of rank 0, which are the ones that a checkpoint holds."""
        self._broadcast_tensors(getattr(*slot) for slot in self._batch_norm_buffers + self._other_buffers)

    def after_batch(self) -> None:
        """After a training batch, broadcast the buffers that the next one may read, as torch's DDP does."""
        if self._batch_has_trained and self._other_buffers:
            self._broadcast_tensors(getattr(*slot) for slot in self._other_buffers)
        self._batch_has_trained = False

    @contextmanager
    def filler_step(self, module: nn.Module) -> Iterator[None]:
        """Give a filler batch's step copies of the buffers, so that it leaves the real ones unchanged.

        Synchronised batch norms keep theirs, since every rank updates those from the others' samples.
        """
        with ExitStack() as undo:
            for owner, name in _buffer_slots(module):
                if owner not in self._synced_layers:
                    buffer = getattr(owner, name)
                    undo.callback(setattr, owner, name, buffer)
                    setattr(owner, name, buffer.clone())
            undo.callback(setattr, self, "is_in_filler_step", self.is_in_filler_step)
            self.is_in_filler_step = True
            yield

    # Gradients.

    def _gather_tensor(self, tensor: Tensor, group: dist.ProcessGroup | None) -> Tensor:
        if tensor.requires_grad and torch.is_grad_enabled() and group is None:
            self._backward_has_collectives = True
        return super()._gather_tensor(tensor, group)

    def should_run_backward(self, has_loss: bool) -> bool:
        """Return whether to run it. One with collectives in it must run on all ranks or on none."""
        self._batch_has_trained = True
        if self._backward_has_collectives:
            return all(self.communicator.gather_objects(has_loss, "a backward pass"))
        return has_loss

    def choose_unit(self, unit: Weight) -> Weight:
        """Return the ranks' mean unit if the backward pass mixes their gradients, else this rank's own."""
        return self._sum_over_ranks(unit) / self.world_size if self._backward_has_collectives else unit

    def _sum_over_ranks(self, value: Weight) -> Weight:
        """Sum a number over the ranks. On a GPU the sum stays a tensor, so that the host does not wait."""
        total = torch.zeros((), dtype=torch.float64, device=self.root_device) + value
        with self.communicator.collective("a sum over the ranks"):
            dist.all_reduce(total)
        return total.item() if total.is_cpu else total

    def before_last_backward(self, parameters: list[Tensor], unit: Weight, total: float) -> None:
        """Overlap a large model's exchange with the backward pass, unless that has its own collectives."""
        if not self.communicator.step_sync.payload_size and not self._backward_has_collectives:
            self._exchange_of(parameters).overlap(unit, total)

    def finish_gradients(self, parameters: list[Tensor], unit: Weight, total: float | None) -> bool:
        """Turn all ranks' gradients into their weighted mean, and return whether they had any weight."""
        return self._average_gradients(parameters, unit, 0 if total is None else total) is not None

    def _average_gradients(self, parameters: list[Tensor], unit: Weight, total: float) -> Weight | None:
        """Exchange the gradients. Return 1 / the ranks' total weight, or `None` if they had none."""
        # Not `communicator.collective`, which would send the step message that the gradients may travel in.
        status = self.communicator.status
        status.progress += 1
        with status.waiting_in("the gradient exchange"):
            factor, newly_sparse = self._exchange_of(parameters).finish(unit, total, self._all_reduce_on_host)
        if newly_sparse:
            self._sparse_parameters.update(newly_sparse)
            self._drop_exchanges()
        if self._sparse_parameters and factor is not None:
            for parameter in parameters:
                if parameter in self._sparse_parameters:
                    self._average_sparse(parameter, unit * factor if total > 0 else None)
        return factor

    def _average_sparse(self, parameter: Tensor, factor: Weight | None) -> None:
        own = None if factor is None or parameter.grad is None else (parameter.grad * factor).cpu()
        gradients = [gradient for gradient in self.gather_objects(own) if gradient is not None]
        # Dense ones go first, since torch can add a sparse tensor to a dense one but not the reverse.
        gradients.sort(key=lambda gradient: gradient.is_sparse)
        parameter.grad = sum(gradients[1:], gradients[0]).to(parameter.device) if gradients else None

    def _all_reduce_on_host(self, tensor: Tensor) -> None:
        step_sync = self.communicator.step_sync
        if len(tensor) <= step_sync.payload_size and tensor.dtype is torch.float32:
            step_sync.all_reduce(tensor)
        else:
            step_sync.send_deferred()
            dist.all_reduce(tensor, group=self.communicator.host_group)

    def _exchange_of(self, parameters: list[Tensor]) -> GradientExchange:
        sparse = self._sparse_parameters
        dense = [p for p in parameters if p.requires_grad and not (sparse and p in sparse)]
        key = tuple(map(id, dense))
        if key not in self._exchanges:
            if len(self._exchanges) == _MAX_EXCHANGES:  # Layers are being unfrozen, one after another.
                self._drop_exchanges()
            self._exchanges[key] = GradientExchange(dense, self.root_device)
        return self._exchanges[key]

    def _drop_exchanges(self) -> None:
        for exchange in self._exchanges.values():
            exchange.remove_hooks()
        self._exchanges.clear()

    def before_manual_backward(self, loss: Tensor, weight: float) -> Tensor:
        """Return the loss, already weighted if the backward pass itself mixes the ranks' gradients."""
        self._batch_has_trained = True
        if self._backward_has_collectives:
            return loss * (weight * self.world_size / self._sum_over_ranks(weight))
        return loss

    def after_manual_backward(self, module: nn.Module, weight: float) -> None:
        """Average the gradients. What they held before is the same on all ranks, so the mean keeps it."""
        weight = 1 if self._backward_has_collectives else weight
        self._average_gradients(list(module.parameters()), weight, weight)

    def mean_loss(self, loss: Tensor | None, weight: float) -> Tensor | None:
        """Return the weighted mean of the ranks' losses."""
        sums = torch.zeros(2, dtype=torch.float64, device=self.root_device)  # Weighted loss, and weight.
        if loss is not None:
            sums[1].fill_(weight)
            sums[0] = torch.where(sums[1] > 0, loss.detach().reshape(()) * sums[1], 0)
        with self.communicator.collective("the mean of a closure's loss"):
            dist.all_reduce(sums)
        return (sums[0] / sums[1]).to(torch.float32 if loss is None else loss.dtype)


def _buffer_slots(module: nn.Module) -> list[_BufferSlot]:
    return [
        (owner, name)
        for owner in module.modules()
        for name, buffer in owner.named_buffers(recurse=False)
        if buffer.layout is torch.strided
    ]

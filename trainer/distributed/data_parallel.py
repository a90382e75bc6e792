"""What DDP and FSDP share: ranks that start from one model, train on their own data, and average."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from ..accelerator import accelerator_for, local_shard
from ..utils.torch_private import copy_each
from .batchnorm import BATCH_NORMS, layers_to_sync, synchronised, without_own_samples
from .communicator import Communicator, DistributedCommunicator
from .gradients import GradientAverager
from .strategy import Strategy, Weight

_MAX_AVERAGERS = 8
_MAX_COALESCED_BYTES = 2**20
_BufferSlot = tuple[nn.Module, str]  # A buffer's module and name. The module may replace the tensor itself.


class DataParallelStrategy(Strategy):
    """Keeps the ranks' weights and buffers alike, and averages their gradients after the backward pass."""

    communicator: DistributedCommunicator

    def attach(self, root_device: torch.device, communicator: Communicator, sync_batchnorm: bool) -> None:
        """See `Strategy.attach`."""
        super().attach(root_device, communicator, sync_batchnorm)
        self.cleanup = ExitStack()  # It takes this strategy's hooks off the model when a run ends.
        self._averagers: dict[tuple[int, ...], GradientAverager] = {}  # By their parameters' ids.
        self._sparse_parameters: set[Tensor] = set()
        self._synced_layers: list[nn.Module] = []
        self._batch_norm_buffers: list[_BufferSlot] = []  # Training writes these, but does not read them.
        self._other_buffers: list[_BufferSlot] = []
        self._batch_has_trained = False
        self.backward_has_collectives = False  # As under FSDP, or with a synchronised batch norm.

    @contextmanager
    def connect(self) -> Iterator[None]:
        """Join the other ranks for one run, and leave every rank with the same buffers when it ends."""
        self._batch_norm_buffers, self._other_buffers = [], []
        with super().connect(), self.cleanup:
            self.cleanup.callback(self._close_averagers)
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
            self.cleanup.enter_context(synchronised(layer, self.communicator, self.root_device))
        self.backward_has_collectives = bool(self._synced_layers)
        # Buffers that are not saved are caches and constants, which may differ in shape between ranks.
        saved_ids = {id(tensor) for tensor in module.state_dict(keep_vars=True).values()}
        slots = [slot for slot in _buffer_slots(module) if id(getattr(*slot)) in saved_ids]
        self._batch_norm_buffers = [(owner, name) for owner, name in slots if isinstance(owner, BATCH_NORMS)]
        self._other_buffers = [(owner, name) for owner, name in slots if not isinstance(owner, BATCH_NORMS)]
        self.sync_buffers()

    def _distribute_parameters(self, module: nn.Module) -> None:
        module.to(self.root_device)
        self._broadcast_tensors(module.parameters())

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
            if local_shard(tensor) is not tensor:  # Each rank has its own shard.
                continue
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
            for layer in self._synced_layers:
                undo.enter_context(without_own_samples(layer))
            communicator = self.communicator
            undo.callback(setattr, communicator, "is_in_filler_step", communicator.is_in_filler_step)
            communicator.is_in_filler_step = True
            yield

    def wrap_training_step(self, step: Callable[..., Any], module: nn.Module) -> Callable[..., Any]:
        """Return the function that runs a training step."""
        return step

    # Gradients.

    def _gather_tensor(self, tensor: Tensor, group: dist.ProcessGroup | None) -> Tensor:
        if tensor.requires_grad and torch.is_grad_enabled() and group is None:
            self.backward_has_collectives = True
        return super()._gather_tensor(tensor, group)

    def should_run_backward(self, has_loss: bool) -> bool:
        """Return whether to run it. One with collectives in it must run on all ranks or on none."""
        self._batch_has_trained = True
        if self.backward_has_collectives:
            return all(self.communicator.gather_objects(has_loss, "a backward pass"))
        return has_loss

    def mean_over_ranks(self, value: Weight) -> Weight:
        """Average a number over the ranks. On a GPU it stays a tensor, so that the host does not wait."""
        dtype = accelerator_for(self.root_device).widest_float
        total = torch.zeros((), dtype=dtype, device=self.root_device) + value
        with self.communicator.collective("a mean over the ranks"):
            dist.all_reduce(total, group=self.communicator.data_parallel_group)
        return (total.item() if total.is_cpu else total) / self.communicator.data_parallel_size

    def before_last_backward(self, loss: Tensor, parameters: list[Tensor]) -> Tensor:
        """Say that `average_gradients` follows the next backward pass. Returns the loss to start it from."""
        return self._averager_of(parameters).begin(loss)

    def average_gradients(self, parameters: list[Tensor], weight: float) -> Weight | None:
        """Make the gradients the ranks' plain mean. Return the sum of their weights, or `None` if it is 0."""
        self._batch_has_trained = True
        averager = self._averager_of(parameters)
        with self.communicator.collective("the gradient exchange"):
            total = averager.finish(weight)
        if self.root_device.type == "cpu" and self.communicator.data_parallel_size == self.world_size:
            self.communicator.step_sync.note_meeting()
        for parameter in parameters if self._sparse_parameters else ():
            if parameter in self._sparse_parameters:
                self._average_sparse(parameter)
        return total

    def average_frozen(self, parameters: list[Tensor], weight: float) -> None:
        """Average the gradients that these parameters got before they were frozen."""
        with self.communicator.collective("the gradient exchange"):
            self._make_averager(parameters).finish(weight)

    def _average_sparse(self, parameter: Tensor) -> None:
        """NCCL cannot all-reduce a sparse tensor, so an embedding's gradients are gathered on the host."""
        own = None if parameter.grad is None else (parameter.grad / self.world_size).cpu()
        gradients = [gradient for gradient in self.gather_objects(own) if gradient is not None]
        # Dense ones go first, since torch can add a sparse tensor to a dense one but not the reverse.
        gradients.sort(key=lambda gradient: gradient.is_sparse)
        parameter.grad = sum(gradients[1:], gradients[0]).to(parameter.device) if gradients else None

    def _averager_of(self, parameters: list[Tensor]) -> GradientAverager:
        """Return the averager of those that are trainable now. Each optimizer and each unfreezing has one."""
        sparse = self._sparse_parameters
        dense = [p for p in parameters if p.requires_grad and not (sparse and p in sparse)]
        key = tuple(map(id, dense))
        if key not in self._averagers:
            if len(self._averagers) == _MAX_AVERAGERS:  # Each holds a copy of its gradients.
                self._close_averagers()
            with self.communicator.collective("the set-up of the gradient exchange"):
                self._averagers[key] = self._make_averager(dense)
        return self._averagers[key]

    def _make_averager(self, parameters: list[Tensor]) -> GradientAverager:
        return GradientAverager(parameters, self.root_device, self.communicator.data_parallel_group)

    def _close_averagers(self) -> None:
        while self._averagers:
            self._averagers.popitem()[1].close()

    def hook_state(self) -> dict[str, Any] | None:
        """Return what a communication hook remembers on this rank, for a checkpoint."""
        return None

    def load_hook_state(self, saved: dict[str, Any]) -> None:
        """Load what `hook_state` returned."""

    def mean_loss(self, loss: Tensor | None, weight: float) -> Tensor | None:
        """Return the weighted mean of the ranks' losses."""
        dtype = accelerator_for(self.root_device).widest_float
        sums = torch.zeros(2, dtype=dtype, device=self.root_device)  # Weighted loss, and weight.
        if loss is not None and weight:
            sums[1].fill_(weight)
            sums[0] = loss.detach().reshape(()) * sums[1]
        with self.communicator.collective("the mean of a closure's loss"):
            dist.all_reduce(sums, group=self.communicator.data_parallel_group)
        return (sums[0] / sums[1]).to(torch.float32 if loss is None else loss.dtype)


def _buffer_slots(module: nn.Module) -> list[_BufferSlot]:
    return [
        (owner, name)
        for owner in module.modules()
        for name, buffer in owner.named_buffers(recurse=False)
        if buffer.layout is torch.strided
    ]

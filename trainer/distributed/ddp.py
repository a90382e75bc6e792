"""Data parallelism: each process holds the whole model, and they exchange gradients once per update."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from ..state import Request
from ..utils.torch_private import copy_each
from .batchnorm import BATCH_NORMS, SyncedForward, layers_to_synchronise
from .environment import RankInfo
from .gradients import Exchange, room_for
from .lockstep import Lockstep
from .strategy import Weight

_MOST_NUMBERS_IN_THE_VOTES = 2**18
_MOST_EXCHANGES = 8
_SMALL_BYTES = 2**20
_Slot = tuple[nn.Module, str]  # Where a buffer is. Modules may put another tensor there.


class DataParallel(Lockstep):
    """DDP without a wrapper, so that any step may use any parameters, or none."""

    def __init__(
        self, root_device: torch.device, rank_info: RankInfo, backend: str, sync_batchnorm: bool
    ) -> None:
        super().__init__(root_device, rank_info, backend)
        self._sync_batchnorm = sync_batchnorm
        self._undo = ExitStack()
        self._exchanges: dict[tuple[int, ...], Exchange] = {}
        self._sparse: set[Tensor] = set()
        self._synced: list[nn.Module] = []
        self._statistics: list[_Slot] = []  # Buffers that training only writes.
        self._other_buffers: list[_Slot] = []
        self._is_filling = self._has_trained = False
        self._backward_is_joint = False  # It has collectives, through which gradients cross processes.

    @contextmanager
    def connect(self) -> Iterator[None]:
        """Also leaves every process with the same buffers, and takes its hooks off the model."""
        self._statistics, self._other_buffers = [], []
        with super().connect(), self._undo:
            self._undo.callback(self._drop_exchanges)
            yield
            self.broadcast_buffers()

    # The model.

    def set_up_model(self, module: nn.Module) -> None:
        """Give every process the first one's weights and buffers."""
        self._check_alike(module)
        self._move(module)
        self._sparse = {
            layer.weight
            for layer in module.modules()
            if isinstance(layer, nn.Embedding | nn.EmbeddingBag) and layer.sparse
        }
        self._synced = layers_to_synchronise(module, self._sync_batchnorm) if self.world_size > 1 else []
        for layer in self._synced:
            vars(layer)["forward"] = SyncedForward(layer, self._before_sync)
            self._undo.callback(vars(layer).pop, "forward")
        self._backward_is_joint = bool(self._synced)
        slots = _buffer_slots(module, saved_only=True)
        self._statistics = [slot for slot in slots if isinstance(slot[0], BATCH_NORMS)]
        self._other_buffers = [slot for slot in slots if not isinstance(slot[0], BATCH_NORMS)]
        self.broadcast_buffers()

    def _move(self, module: nn.Module) -> None:
        module.to(self.root_device)
        self._copy_from_first(module.parameters())
        room = room_for(list(module.parameters()))
        if self.root_device.type == "cpu" and room * self.world_size <= _MOST_NUMBERS_IN_THE_VOTES:
            self._votes.make_room(room)

    def _check_alike(self, module: nn.Module) -> None:
        if lazy := [name for name, parameter in module.named_parameters() if is_lazy(parameter)]:
            raise ValueError(
                f"The parameter {lazy[0]} is lazy, so each process would make its own. Run one batch "
                "through the model first, in setup or configure_model."
            )
        own = {f"{name} {list(p.shape)}" for name, p in module.named_parameters()}
        odd = own ^ self.broadcast(own)
        for rank, names in enumerate(self.gather_objects(sorted(odd))):
            if names:
                raise ValueError(
                    f"Rank {rank} and rank 0 built different models: only one has {names[0]}. All processes "
                    "must build the same parameters."
                )

    @torch.no_grad()
    def _copy_from_first(self, tensors: Iterable[Tensor]) -> None:
        groups: dict[object, list[Tensor]] = defaultdict(list)
        for tensor in tensors:
            groups[(tensor.dtype, tensor.device, tensor.nbytes > _SMALL_BYTES and id(tensor))].append(tensor)
        for group in groups.values():
            self._before_collective()
            flat = torch.cat([tensor.reshape(-1) for tensor in group])
            dist.broadcast(flat.view(torch.uint8), 0, self._join().objects if flat.is_cpu else None)
            parts = flat.split([tensor.numel() for tensor in group])
            copy_each(group, [part.view(tensor.shape) for part, tensor in zip(parts, group, strict=True)])

    def broadcast_buffers(self) -> None:
        """Give every process the first one's buffers, which are those that a checkpoint holds."""
        self._copy_from_first(_tensors(self._statistics + self._other_buffers))

    def end_batch(self) -> Request | None:
        """Buffers that training may read follow the first process's, as under torch's DDP."""
        requests = super().end_batch()
        if self._has_trained and self._other_buffers:
            self._copy_from_first(_tensors(self._other_buffers))
        self._has_trained = False
        return requests

    def _before_sync(self) -> bool:
        self._before_collective()
        return not self._is_filling

    @contextmanager
    def filler_step(self, module: nn.Module) -> Iterator[None]:
        """The step gets copies of the buffers, apart from the statistics that all processes move together."""
        slots = [slot for slot in _buffer_slots(module, saved_only=False) if slot[0] not in self._synced]
        with ExitStack() as undo:
            for (owner, name), buffer in zip(slots, _tensors(slots), strict=True):
                undo.callback(setattr, owner, name, buffer)
                setattr(owner, name, buffer.clone())
            undo.callback(setattr, self, "_is_filling", self._is_filling)
            self._is_filling = True
            yield

    # Gradients.

    def _gather_tensor(self, tensor: Tensor, group: dist.ProcessGroup | None) -> Tensor:
        self._backward_is_joint |= tensor.requires_grad and torch.is_grad_enabled() and group is None
        return super()._gather_tensor(tensor, group)

    def runs_backward(self, has_loss: bool) -> bool:
        """A backward pass with collectives in it runs on all processes or on none."""
        self._has_trained = True
        return all(self._gather("a backward pass", has_loss)) if self._backward_is_joint else has_loss

    def choose_unit(self, unit: Weight) -> Weight:
        """Gradients that cross between processes must be in one unit."""
        return self._sum(unit) / self.world_size if self._backward_is_joint else unit

    def _sum(self, value: Weight) -> Weight:
        """The sum over the processes, left on the accelerator if there is one."""
        self._before_collective()
        total = torch.zeros((), dtype=torch.float64, device=self.root_device) + value
        dist.all_reduce(total)
        return total.item() if total.is_cpu else total

    def before_last_backward(self, parameters: list[Tensor], unit: Weight, total: float) -> None:
        """Have large buckets leave during the backward pass, unless it has collectives of its own."""
        if not self._votes.room and not self._backward_is_joint:
            self._exchange_of(parameters).overlap(unit, total)

    def finish_gradients(self, parameters: list[Tensor], unit: Weight, total: float | None) -> bool:
        """Turn all processes' gradients into their weighted mean, and return whether there is one."""
        return self._average(parameters, unit, 0 if total is None else total) is not None

    def _average(self, parameters: list[Tensor], unit: Weight, total: float) -> Weight | None:
        """Returns 1 / the total weight, if there is any."""
        self._progress += 1
        factor, newly_sparse = self._exchange_of(parameters).finish(unit, total, self._add_up)
        if newly_sparse:
            self._sparse.update(newly_sparse)
            self._drop_exchanges()
        if self._sparse and factor is not None:
            for parameter in filter(self._sparse.__contains__, parameters):
                self._average_sparse(parameter, unit * factor if total > 0 else None)
        return factor

    def _average_sparse(self, parameter: Tensor, factor: Weight | None) -> None:
        gradient = None if factor is None or parameter.grad is None else parameter.grad * factor
        found = self.gather_objects(None if gradient is None else gradient.cpu())
        parts = sorted((part for part in found if part is not None), key=lambda part: part.is_sparse)
        parameter.grad = sum(parts[1:], parts[0]).to(parameter.device) if parts else None

    def _add_up(self, tensor: Tensor) -> None:
        if len(tensor) <= self._votes.room and tensor.dtype is torch.float32:
            self._votes.add_up(tensor)
        else:
            self._votes.cast_held()
            dist.all_reduce(tensor, group=self._join().objects)

    def _exchange_of(self, parameters: list[Tensor]) -> Exchange:
        own = [p for p in parameters if p.requires_grad and not (self._sparse and p in self._sparse)]
        if (key := tuple(map(id, own))) not in self._exchanges:
            if len(self._exchanges) == _MOST_EXCHANGES:  # Layers are being unfrozen, one after another.
                self._drop_exchanges()
            self._exchanges[key] = Exchange(own, self.root_device)
        return self._exchanges[key]

    def _drop_exchanges(self) -> None:
        while self._exchanges:
            self._exchanges.popitem()[1].unhook()

    def before_manual_backward(self, loss: Tensor, weight: float) -> Tensor:
        """Gradients that cross between processes must be weighted before they do."""
        self._has_trained = True
        return loss * (weight * self.world_size / self._sum(weight)) if self._backward_is_joint else loss

    def after_manual_backward(self, module: nn.Module, weight: float) -> None:
        """Make the gradients the weighted mean. What they held before is the same everywhere, and stays."""
        weight = 1 if self._backward_is_joint else weight
        self._average(list(module.parameters()), weight, weight)

    def mean_loss(self, loss: Tensor | None, weight: float) -> Tensor | None:
        """The weighted mean of the processes' losses."""
        self._before_collective()
        sums = torch.zeros(2, dtype=torch.float64, device=self.root_device)
        if loss is not None:
            sums[1].fill_(weight)
            sums[0] = torch.where(sums[1] > 0, loss.detach().reshape(()) * sums[1], 0)
        dist.all_reduce(sums)
        return (sums[0] / sums[1]).to(torch.float32 if loss is None else loss.dtype)


def _buffer_slots(module: nn.Module, saved_only: bool) -> list[_Slot]:
    """Buffers that are not saved are caches and constants, which may differ in shape between processes."""
    saved = module.state_dict(keep_vars=True) if saved_only else {}
    ids = {id(tensor) for tensor in saved.values()}
    return [
        (owner, name)
        for owner in module.modules()
        for name, buffer in owner.named_buffers(recurse=False)
        if buffer.layout is torch.strided and (id(buffer) in ids or not saved_only)
    ]


def _tensors(slots: list[_Slot]) -> list[Tensor]:
    return [getattr(owner, name) for owner, name in slots]

"""Communication between ranks: collectives, and keeping their loops in step."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from enum import StrEnum
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from ..state import Request
from .environment import SINGLE_PROCESS, RankInfo
from .mesh import MeshSizes
from .process_groups import ProcessGroups, join_job, new_host_group
from .step_sync import StepSync
from .watchdog import RankStatus, Watchdog

T = TypeVar("T")
_SYNC_REQUESTS = "the sync of requests"


class Activity(StrEnum):
    """What a rank is doing after a signal. The ranks can save together if none is `WORKING`."""

    WORKING = "working"
    SYNCING = "syncing"  # It is between two batches, and waits for the other ranks.
    BLOCKED = "blocked"  # It waits for its loader.
    BLOCKED_FOR_LONG = "blocked for long"


class Communicator:
    """The communicator of a single process, for which every collective returns at once.

    With several ranks, all of them must call the same collectives in the same order.
    """

    rank_info = SINGLE_PROCESS
    mesh: MeshSizes | None = None
    """The sizes of the Trainer's `mesh`."""
    tensor_size = 1
    """How many neighbouring ranks read the same data, since they split the model's layers between them."""
    data_parallel_size = 1
    """The number of shards into which the data is divided. Ranks that share their data count once."""
    data_parallel_rank = 0
    """Which of those shards this rank reads."""
    data_parallel_group: dist.ProcessGroup | None = None
    """This rank and one rank for each other shard of the data. `None` means all ranks, as in torch."""
    is_in_filler_step = False
    """Whether this rank has run out of data, and repeats a batch only to take part in the collectives."""

    def __init__(self) -> None:
        self._functions: dict[str, Callable[..., None]] = {}

    @property
    def host_group(self) -> dist.ProcessGroup | None:
        """A process group of all ranks for CPU tensors, or `None` for a single process."""
        return None

    @contextmanager
    def connect(self) -> Iterator[None]:
        """Start or join the other ranks, and watch them for the length of one run."""
        yield

    def gather_objects(self, obj: T, name: str = "gather_objects") -> list[T]:
        """Return every rank's object, in rank order. `name` identifies the call in error messages."""
        return [obj]

    def gather_data_parallel(self, obj: T, name: str = "gather_objects") -> list[T]:
        """As `gather_objects`, but of the ranks that share their data only the first one's object counts."""
        return [obj]

    def broadcast(self, obj: T, src: int) -> T:
        """Return the object that rank `src` passed."""
        return obj

    def gather_tensor(self, tensor: Tensor, group: dist.ProcessGroup | None) -> Tensor:
        """Gather a tensor as `Module.all_gather` describes. With one rank, it is returned as it is."""
        return tensor

    def register(self, name: str, function: Callable[..., None]) -> None:
        """Make `function` available to `run_on_all_ranks`. Every rank must register it."""
        self._functions[name] = function

    def run_on_all_ranks(self, name: str, *arguments: Any) -> None:
        """Call a registered function on every rank, even from a batch hook that some ranks do not run."""
        self._functions[name](*arguments)

    def sync_requests(self, requests: Request, everyone_asks: bool) -> Request:
        """Combine the ranks' requests, and return those that all ranks apply now.

        Between two batches, only a rank that has requests calls this. It gets none back if another rank
        has gone on to the next batch. Everywhere else all ranks call it, and pass `everyone_asks`.
        """
        return requests

    def share_activity(self, own: Activity) -> list[Activity]:
        """Publish what this rank is doing, and return what each rank published last.

        This is not a collective and never blocks. After a signal, a thread on each rank polls it.
        """
        return [own]

    def end_together(self) -> None:
        """Wait for all ranks. Each then leaves the run by an exception, which does not count as a failure."""


class _Call(NamedTuple):
    """One rank's side of an object collective. The name shows whether all ranks are in the same one."""

    name: str
    content: Any
    function: str | None = None  # The registered function that `run_on_all_ranks` calls.


class DistributedCommunicator(Communicator):
    """A communicator over `torch.distributed`.

    Ranks may have different numbers of batches. One that has run out runs filler batches, and calls no
    batch hooks for them. While the others are in their hooks it *stands by*: it joins each object
    collective that they call, and contributes nothing to it.
    """

    def __init__(
        self, rank_info: RankInfo, device: torch.device, backend: str, mesh: MeshSizes | None = None
    ) -> None:
        super().__init__()
        self.rank_info = rank_info
        self.mesh = mesh
        self.tensor_size = mesh.get("tensor", 1) if mesh else 1
        self.data_parallel_rank = rank_info.rank // self.tensor_size
        self.data_parallel_size = rank_info.world_size // self.tensor_size
        self.status = RankStatus()
        self._device, self._backend = device, backend
        self._step_sync: StepSync | None = None
        self._is_in_hook = self._hook_called_collective = False

    def process_groups(self) -> ProcessGroups:
        """Return the job's process groups. The first call in a script starts or joins the other ranks."""
        return join_job(self.rank_info, self._device, self._backend)

    @property
    def host_group(self) -> dist.ProcessGroup:
        """The gloo group on which objects travel."""
        return self.process_groups().host_group

    @property
    def step_sync(self) -> StepSync:
        """The per-batch collective of the present run."""
        assert self._step_sync is not None, "Batches run only inside `connect`"
        return self._step_sync

    @contextmanager
    def connect(self) -> Iterator[None]:
        """Start or join the other ranks, and watch them for the length of one run."""
        groups = self.process_groups()
        groups.has_failed = True  # Until the run has ended well.
        self.status.progress = 0
        self._store = groups.new_run_store()
        self._watchdog = Watchdog(self._store, self.rank_info, self.status, self._send_overdue_message)
        with self._watchdog:
            self.gather_objects(None, "the start of a run")
            if self.tensor_size > 1:
                ranks = torch.arange(self.rank_info.world_size, device="cpu").view(-1, self.tensor_size)
                self.data_parallel_group = groups.group_along(ranks, 0)
            group = new_host_group()  # A run that fails may leave a message unread, so each has its own.
            self._step_sync = StepSync(group, self.status, self._store)
            try:
                yield
            finally:
                self._step_sync = None
                self._is_in_hook = False
            self.gather_objects(None, "the end of a run")
            dist.destroy_process_group(group)
        groups.has_failed = False

    def _send_overdue_message(self) -> None:
        if (step_sync := self._step_sync) is not None:
            step_sync.send_if_overdue()

    # Collectives.

    @contextmanager
    def collective(self, name: str) -> Iterator[None]:
        """Wrap a strategy's own call of `torch.distributed`, so that the watchdog sees the rank waiting."""
        self._before_collective()
        self.status.progress += 1
        with self.status.waiting_in(name):
            yield

    def _before_collective(self) -> bool:
        """Send the step message that another rank may be waiting for. Return whether ranks stand by."""
        if self._step_sync is None:
            return False
        self._step_sync.send_deferred(from_hook=self._is_in_hook)
        self._hook_called_collective |= self._is_in_hook
        return self._is_in_hook and self.step_sync.are_ranks_standing_by()

    def _exchange(self, call: _Call | None) -> list[_Call | None]:
        """Gather the ranks' calls, and check that they match. A rank that stands by passes `None`."""
        self.status.progress += 1
        groups = self.process_groups()
        with self.status.waiting_in(call.name if call else "the end of a batch hook"):
            calls: list[_Call | None] = groups.all_gather_objects(call)
        rank_by_name = {call.name: rank for rank, call in enumerate(calls) if call}
        if len(rank_by_name) > 1:
            found = " while ".join(f"rank {rank} is at {name}" for name, rank in rank_by_name.items())
            raise RuntimeError(
                f"The ranks are out of step: {found}. Collectives, and save_checkpoint, must be called "
                "on all ranks, and not only under is_global_zero."
            )
        return calls

    def gather_objects(self, obj: T, name: str = "gather_objects") -> list[T]:
        """Return the objects of all ranks, except those that stand by."""
        self._before_collective()
        return [call.content for call in self._exchange(_Call(name, obj)) if call]

    def gather_data_parallel(self, obj: T, name: str = "gather_objects") -> list[T]:
        """Return one object for each shard of the data, except those whose ranks stand by."""
        self._before_collective()
        counts = self.rank_info.rank % self.tensor_size == 0
        calls = self._exchange(_Call(name, obj if counts else None))
        return [call.content for call in calls[:: self.tensor_size] if call]

    def broadcast(self, obj: T, src: int) -> T:
        """Return the object that rank `src` passed."""
        self._before_collective()
        call = self._exchange(_Call("broadcast", obj if src == self.rank_info.rank else None))[src]
        if call is None:
            raise RuntimeError(f"Rank {src} has run out of batches, so no batch hook can broadcast from it.")
        return call.content  # type: ignore[no-any-return]

    def gather_tensor(self, tensor: Tensor, group: dist.ProcessGroup | None) -> Tensor:
        """Exchange the shapes first, since torch would hang or crash if they differed."""
        if self.rank_info.world_size == 1:
            return tensor
        shape = None if self.is_in_filler_step else list(tensor.shape)
        are_ranks_standing_by = self._before_collective()
        if group is not None:
            shapes: list[list[int] | None] = [None] * group.size()
            with self.status.waiting_in("all_gather"):
                dist.all_gather_object(shapes, shape, group)
        elif are_ranks_standing_by:  # They can join only an object collective.
            parts = self.gather_data_parallel(tensor.detach().cpu(), "all_gather")
            _common_shape([list(part.shape) for part in parts])
            return _join(parts).to(tensor.device)
        else:
            shapes = self.gather_data_parallel(shape, "all_gather")
            group = self.data_parallel_group
        if None not in shapes and shapes.count(shape) == len(shapes):
            return self.gather_stacked(tensor, group)
        real_shapes = {rank: shape for rank, shape in enumerate(shapes) if shape is not None}
        if not real_shapes:  # The whole group runs filler batches.
            return tensor.unsqueeze(0)
        size = math.prod(_common_shape(list(real_shapes.values())))
        flat = tensor.flatten()[:size]
        padded = self.gather_stacked(torch.cat([flat, flat.new_zeros(size - len(flat))]), group)
        return _join([padded[rank, : math.prod(shape)].view(shape) for rank, shape in real_shapes.items()])

    def gather_stacked(self, tensor: Tensor, group: dist.ProcessGroup | None = None) -> Tensor:
        """Stack tensors that are known to have one shape. Gradients flow back to each rank's tensor."""
        self._before_collective()
        with self.status.waiting_in("all_gather"):
            return _AllGather.apply(tensor, group)  # type: ignore[no-any-return,no-untyped-call]

    def run_on_all_ranks(self, name: str, *arguments: Any) -> None:
        """Send the call to the ranks that stand by, and then make it."""
        self._before_collective()
        self._exchange(_Call(f"the start of {name}", arguments, function=name))
        was_in_hook = self._is_in_hook
        self._is_in_hook = False  # All ranks run the function, so none stands by for its collectives.
        self._functions[name](*arguments)
        self._is_in_hook = was_in_hook

    # Keeping in step. `DistributedBatchRunner` calls these around each batch.

    def begin_filler_batch(self) -> bool:
        """Tell the others that this rank has no batch, and return whether any of them has one."""
        if not self.step_sync.does_any_rank_have_a_batch():
            return False
        if self.step_sync.are_ranks_standing_by():
            self._stand_by()
        return True

    @contextmanager
    def batch_hook(self, is_start: bool) -> Iterator[None]:
        """Wrap a batch's start or end hook. After a filler batch, enter it in place of the end hook.

        Ranks stand by for every end hook, but for a start hook only once it calls a collective.
        """
        self._is_in_hook = True
        self._hook_called_collective = False
        yield
        self._is_in_hook = False
        if (self._hook_called_collective or not is_start) and self.step_sync.are_ranks_standing_by():
            self._stand_by()

    def _stand_by(self) -> None:
        """Join the collectives of the other ranks' hooks, until every rank has arrived here."""
        while calls := [call for call in self._exchange(None) if call]:
            if calls[0].function is not None:
                self._functions[calls[0].function](*calls[0].content)

    def sync_requests(self, requests: Request, everyone_asks: bool) -> Request:
        """Combine the ranks' requests through the step sync."""
        if everyone_asks:
            self.status.progress += 1
        with self.status.waiting_in(_SYNC_REQUESTS):
            return self.step_sync.sync_requests(requests)

    # Stopping on a signal.

    def share_activity(self, own: Activity) -> list[Activity]:
        """Publish what this rank is doing through the store, and read what the others have published."""
        if own is Activity.WORKING and self.status.collective == _SYNC_REQUESTS:
            own = Activity.SYNCING
        elif self.status.collective not in (None, _SYNC_REQUESTS):  # As when the ranks compare their loaders.
            own = Activity.WORKING
        activities = [Activity.WORKING] * self.rank_info.world_size
        with suppress(dist.DistError):  # The watchdog reports a store that is gone.
            self._store.set(f"activity/{self.rank_info.rank}", own)
            for rank in range(self.rank_info.world_size):
                if self._store.check([f"activity/{rank}"]):
                    activities[rank] = Activity(self._store.get(f"activity/{rank}").decode())
        activities[self.rank_info.rank] = own
        return activities

    def end_together(self) -> None:
        """Stop the watchdog, and wait for all ranks."""
        self._watchdog.stop()
        self.gather_objects(None, "the end of an interrupted run")


def _common_shape(shapes: list[list[int]]) -> list[int]:
    """The largest of the ranks' shapes, which may differ only in their first dimension."""
    largest = max(shapes, key=math.prod)
    if any(0 not in shape and (len(shape), shape[1:]) != (len(largest), largest[1:]) for shape in shapes):
        raise ValueError(
            f"all_gather expected shapes that differ only in their first dimension, received {shapes}. "
            "Pad the tensor, or return it from the step and read the epoch's result."
        )
    return largest


def _join(parts: list[Tensor]) -> Tensor:
    """Stack parts of one shape. Others are concatenated, and the new first dimension then has size 1."""
    if all(part.shape == parts[0].shape for part in parts):
        return torch.stack(parts)
    return torch.cat([part for part in parts if part.numel()] or parts[:1]).unsqueeze(0)


class _AllGather(torch.autograd.Function):
    """An all-gather whose backward pass sums the ranks' gradients."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, group: dist.ProcessGroup | None) -> Tensor:
        ctx.group = group
        stacked = tensor.new_empty(dist.get_world_size(group), *tensor.shape)
        dist.all_gather(list(stacked.unbind()), tensor.contiguous(), group)
        return stacked

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        total = gradient.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=ctx.group)
        return total[dist.get_rank(ctx.group)], None

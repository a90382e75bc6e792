"""Several processes that run the same loop: their collectives, and how they keep in step."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from ..state import Activity, Request
from .environment import RankInfo
from .groups import ProcessGroups, host_group, join
from .step_sync import StepSync
from .strategy import Strategy
from .watchdog import Watchdog

T = TypeVar("T")
_SAVE = "the start of save_checkpoint"


class _Call(NamedTuple):
    name: str
    content: Any


class Lockstep(Strategy):
    """All that a strategy for several processes does, apart from the model and its gradients."""

    def __init__(self, root_device: torch.device, rank_info: RankInfo, backend: str) -> None:
        super().__init__(root_device)
        self._rank_info, self._backend = rank_info, backend
        self.global_rank, self.world_size, self.local_rank, _ = rank_info
        self.node_rank, self.num_nodes = (
            rank_info.rank // rank_info.local_size,
            -(-rank_info.size // rank_info.local_size),
        )
        self._ballots: StepSync | None = None
        self._progress = 0
        self._is_in_hook = self._is_settling = False

    def _join(self) -> ProcessGroups:
        return join(self._rank_info, self.root_device, self._backend)

    @property
    def _votes(self) -> StepSync:
        assert self._ballots is not None, "Batches run only inside `connected`"
        return self._ballots

    @contextmanager
    def connect(self) -> Iterator[None]:
        """Start or join the other processes, and watch them for the length of one run."""
        job = self._join()
        own_connection = job.store.clone()  # type: ignore[attr-defined]
        store = dist.PrefixStore(f"treadle/run{next(job.run_numbers)}", own_connection)
        self._progress, job.has_failed = 0, True  # Until the run has ended well.
        self._store, self._watch = store, Watchdog(store, self._rank_info, self._tick)
        with super().connect(), self._watch:
            self.barrier("the start of a run")
            group = host_group()  # A run that fails may leave a vote uncounted, so each has its own.
            self._ballots = StepSync(group)
            try:
                yield
            finally:
                self._ballots, self._is_in_hook = None, False
            self.barrier("the end of a run")
            dist.destroy_process_group(group)
        job.has_failed = False

    def _tick(self) -> int:
        if (ballots := self._ballots) is not None:
            ballots.cast_if_overdue()
        return self._progress

    # Collectives.

    def _before_collective(self) -> bool:
        """Return whether some processes may only be standing by: see `batch_hook`."""
        self._progress += 1
        if (ballots := self._ballots) is None:
            return False
        ballots.cast_held(calling=self._is_in_hook)
        return self._is_in_hook and self._is_short_handed()

    def _is_short_handed(self) -> bool:
        ballots = self._votes
        if ballots.is_open:  # So this is a start hook.
            return ballots.count().calling > 0 and ballots.count().with_batch < self.world_size
        return ballots.last.with_batch < self.world_size

    def _exchange(self, call: _Call | None) -> list[_Call | None]:
        calls: list[_Call | None] = self._join().exchange(call)
        names = {call.name: rank for rank, call in enumerate(calls) if call}
        if len(names) > 1:
            found = " while ".join(f"rank {rank} is at {name}" for name, rank in names.items())
            raise RuntimeError(
                f"The processes are out of step: {found}. Collectives, and save_checkpoint, must be called "
                "on all processes, and not only under is_global_zero."
            )
        return calls

    def _gather(self, name: str, content: Any) -> list[Any]:
        self._before_collective()
        return [call.content for call in self._exchange(_Call(name, content)) if call]

    def barrier(self, name: str | None = None) -> None:
        """Wait for all processes. `name` labels the wait."""
        self._gather(name or "a barrier", None)

    def gather_objects(self, obj: T) -> list[T]:
        """The object that each process passed, in the order of their ranks."""
        return self._gather("gather_objects", obj)

    def broadcast(self, obj: T, src: int = 0) -> T:
        """The object that process `src` passed."""
        self._before_collective()
        call = self._exchange(_Call("broadcast", obj if src == self.global_rank else None))[src]
        if call is None:
            raise RuntimeError(f"Rank {src} has run out of batches, so no batch hook can broadcast from it.")
        return call.content  # type: ignore[no-any-return]

    def _gather_tensor(self, tensor: Tensor, group: dist.ProcessGroup | None) -> Tensor:
        if self.world_size == 1:
            return tensor
        is_short_handed = self._before_collective()
        if group is None:
            found = self._gather("all_gather", tensor.detach().cpu() if is_short_handed else tensor.shape)
            shapes = [list(part.shape if is_short_handed else part) for part in found]
            if any(shape != shapes[0] for shape in shapes):
                raise ValueError(
                    f"all_gather expected one shape on all processes, received {shapes}. Pad the tensor, "
                    "use drop_last=True, or return it from the step and read the epoch's result."
                )
            if is_short_handed:
                return torch.stack(found).to(tensor.device)
        return gather_stacked(tensor, group)

    # Keeping in step.

    def sync_requests(self, requests: Request, everyone_asks: bool) -> Request:
        """The requests that all processes carry out now."""
        self._progress += everyone_asks
        self._is_settling = True
        agreed = self._votes.sync_requests(requests)
        self._is_settling = False
        return agreed

    def share_activity(self, own: Activity) -> list[Activity]:
        """Tell the other ranks what this one is doing, through the store, and return what each has told."""
        own = Activity.SETTLING if self._is_settling and own is Activity.WORKING else own
        found = [Activity.WORKING] * self.world_size
        with suppress(dist.DistError):  # The watch reports a store that is gone.
            self._store.set(f"activity/{self.global_rank}", own)
            for rank in range(self.world_size):
                if self._store.check([key := f"activity/{rank}"]):
                    found[rank] = Activity(self._store.get(key).decode())
        found[self.global_rank] = own
        return found

    def end_together(self) -> None:
        """Wait for all ranks, and stop watching them."""
        self._watch.stop()
        self.barrier("the end of an interrupted run")

    def expect_batch(self) -> None:
        """This process has fetched a batch."""
        self._votes.expect_batch()

    def begin_batch(self, has_batch: bool) -> bool:
        """Whether any process has a batch."""
        self._progress += 1
        if has_batch:
            self._votes.begin_batch()
        elif not self._votes.does_anyone_have_a_batch():
            return False
        elif self._is_short_handed():
            self._stand_by()
        return True

    def end_batch(self) -> Request | None:
        """The requests that other processes had before this batch."""
        self._progress += 1
        return self._votes.end_batch() or None

    @contextmanager
    def batch_hook(self, is_start: bool) -> Iterator[None]:
        """A process without a batch calls no hook, and stands by for the collectives in the others' hooks."""
        self._is_in_hook, before = True, self._progress
        yield
        self._is_in_hook = False
        if (self._progress != before or not is_start) and self._is_short_handed():
            self._stand_by()

    def _stand_by(self) -> None:
        while call := next(filter(None, self._exchange(None)), None):
            if call.name == _SAVE:
                self.saver(*call.content)

    def save_together(self, *arguments: Any) -> None:
        """Call `saver` on all processes, also on those that are standing by."""
        self._gather(_SAVE, arguments)
        was_in_hook, self._is_in_hook = self._is_in_hook, False
        self.saver(*arguments)
        self._is_in_hook = was_in_hook


class _GatherStacked(torch.autograd.Function):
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


def gather_stacked(tensor: Tensor, group: dist.ProcessGroup | None = None) -> Tensor:
    """Every process's tensor, along a new first dimension. Gradients flow back to each."""
    return _GatherStacked.apply(tensor, group)  # type: ignore[no-any-return,no-untyped-call]

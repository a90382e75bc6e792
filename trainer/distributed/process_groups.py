"""This rank's connection to the others. It is made once, and serves every Trainer in the script."""

from __future__ import annotations

import atexit
import functools
import itertools
import os
import pickle
import secrets
import time
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from ..accelerator import accelerator_for
from .environment import RankInfo, rank_info_from_env, slurm_rendezvous, started_by_srun
from .network import choose_gloo_interface
from .watchdog import name_ranks, stall_seconds

_LENGTH_BYTES = 8
_INLINE_BYTES = 4096


class ProcessGroups:
    """The job's store, and a gloo group for objects. The default group is left to tensors and to the user."""

    def __init__(self) -> None:
        assert dist.group.WORLD is not None
        # The script may have made the default group itself, with NCCL alone.
        choose_gloo_interface(dist.group.WORLD.get_group_store(), dist.get_rank(), dist.get_world_size())
        self.host_group = new_host_group()
        self.has_failed = False
        self._store = dist.group.WORLD.get_group_store()
        self._run_numbers = itertools.count()
        self._subgroups: dict[str, dist.ProcessGroup] = {}

    @functools.cached_property
    def checkpoint_group(self) -> dist.ProcessGroup:
        """A gloo group for the threads that write shards. All ranks first ask for it together."""
        return new_host_group()

    def group_along(self, ranks: torch.Tensor, dimension: int) -> dist.ProcessGroup:
        """This rank's group along one dimension of a grid of all ranks. All ranks call it together."""
        rows = ranks.movedim(dimension, -1).reshape(-1, ranks.size(dimension)).tolist()
        if len(rows) == 1:
            assert dist.group.WORLD is not None
            return dist.group.WORLD
        if (key := str(rows)) not in self._subgroups:
            self._subgroups[key], _ = dist.new_subgroups_by_enumeration(rows, timeout=_timeout())
        return self._subgroups[key]

    def new_run_store(self) -> dist.Store:
        """Return an empty part of the store, on a connection of its own. All ranks call it for each run."""
        connection = self._store.clone()  # type: ignore[attr-defined]
        return dist.PrefixStore(f"treadle/run{next(self._run_numbers)}", connection)

    def all_gather_objects(self, obj: Any) -> list[Any]:
        """Return every rank's object. Small ones share one collective, and each large one takes another."""
        group = self.host_group
        data = pickle.dumps(obj)
        header = _byte_tensor(len(data).to_bytes(_LENGTH_BYTES) + data[:_INLINE_BYTES].ljust(_INLINE_BYTES))
        headers = [torch.empty_like(header) for _ in range(group.size())]
        dist.all_gather(headers, header, group)
        pickles, broadcasts = [], []
        for rank, received in enumerate(headers):
            length = int.from_bytes(received[:_LENGTH_BYTES].tolist())
            if length <= _INLINE_BYTES:
                pickles.append(received[_LENGTH_BYTES:])
            else:
                pickles.append(_byte_tensor(data if rank == group.rank() else length))
                broadcasts.append(dist.broadcast(pickles[-1], rank, group, async_op=True))
        for broadcast in broadcasts:
            broadcast.wait()
        return [pickle.loads(tensor.numpy().data) for tensor in pickles]


def _byte_tensor(data: bytes | int) -> torch.Tensor:
    """Return a tensor of these bytes, or of that many zeros."""
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)


def join_job(rank_info: RankInfo, device: torch.device, backend: str) -> ProcessGroups:
    """Connect to the other ranks. If none was started yet, this process launches them and never returns."""
    if rank_info_from_env() is None and rank_info.world_size > 1:
        from .launcher import launch

        launch(rank_info)
    if not dist.is_initialized():
        accelerator_for(device).set_up()
        store = dist.HashStore() if rank_info.world_size == 1 else _fresh_store(rank_info)
        choose_gloo_interface(store, rank_info.rank, rank_info.world_size)
        dist.init_process_group(
            backend, store=store, rank=rank_info.rank, world_size=rank_info.world_size, timeout=_timeout()
        )
        atexit.register(_leave_job, os.getpid())
    return _groups_of(dist.group.WORLD)


@functools.lru_cache(maxsize=1)
def _groups_of(default_group: object) -> ProcessGroups:
    """The argument is only the cache's key: a script that makes a new default group gets new groups."""
    return ProcessGroups()


def _leave_job(pid: int) -> None:
    """Destroy the groups at exit, except after a failure, when that could wait for a rank that is gone."""
    if dist.is_initialized() and os.getpid() == pid and not _groups_of(dist.group.WORLD).has_failed:
        _groups_of.cache_clear()
        dist.destroy_process_group()


def new_host_group() -> dist.ProcessGroup:
    """Make a gloo group of all ranks, whose collectives never wait for an accelerator."""
    return dist.new_group(backend="gloo", timeout=_timeout())  # type: ignore[no-any-return]


def _timeout() -> timedelta:
    """torch's timeout is longer than the watchdog's, because the watchdog can name the rank at fault."""
    return timedelta(seconds=stall_seconds() + 120)


def _fresh_store(rank_info: RankInfo) -> dist.Store:
    """Return a part of the job's store that no earlier attempt has used. torchrun keeps it across restarts.

    Rank 0 draws a random prefix. Each other rank asks for it under a random token of its own, so that it
    cannot read the answer to an earlier attempt.
    """
    if started_by_srun():
        for name, value in slurm_rendezvous().items():
            os.environ.setdefault(name, value)
    store, _, _ = next(dist.rendezvous("env://", rank_info.rank, rank_info.world_size, timeout=_timeout()))
    if rank_info.rank == 0:
        prefix = secrets.token_hex(8)
        _hand_out_prefix(store, rank_info.world_size, prefix)
    else:
        token = secrets.token_hex(8)
        store.set(f"treadle/token/{rank_info.rank}", token)
        prefix = store.get(f"treadle/prefix/{token}").decode()
        store.set(f"{prefix}/joined/{rank_info.rank}", "")
    return dist.PrefixStore(prefix, store)


def _hand_out_prefix(store: dist.Store, world_size: int, prefix: str) -> None:
    """Answer the ranks' tokens until all have joined. A rank soon overwrites its earlier attempt's token."""
    missing = list(range(1, world_size))
    deadline = time.monotonic() + stall_seconds() + 60
    while missing := [rank for rank in missing if not store.check([f"{prefix}/joined/{rank}"])]:
        if time.monotonic() > deadline:
            raise TimeoutError(
                f"{name_ranks(missing)} did not join the job. Every rank must call the Trainer."
            )
        for key in (f"treadle/token/{rank}" for rank in missing):
            if store.check([key]):
                store.set(f"treadle/prefix/{store.get(key).decode()}", prefix)
        time.sleep(0.02)

"""This process's connection to the others. It is made once, and serves every Trainer in the script."""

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

from .environment import RankInfo, given_rank_info, slurm_meeting_point, started_by_srun
from .watchdog import name_ranks, stall_seconds

_ENVELOPE_BYTES = 4096


class ProcessGroups:
    """The processes' groups and their store. The default group is left to tensors, and to the user."""

    def __init__(self) -> None:
        assert dist.group.WORLD is not None
        self.store = dist.group.WORLD.get_group_store()
        self.objects = host_group()
        self.run_numbers = itertools.count()
        self.has_failed = False

    def exchange(self, obj: Any) -> list[Any]:
        """Every process's object. Small ones take one collective, and large ones one more each."""
        data, rank = pickle.dumps(obj), self.objects.rank()
        envelope = _tensor(len(data).to_bytes(8) + data[:_ENVELOPE_BYTES].ljust(_ENVELOPE_BYTES))
        envelopes = [torch.empty_like(envelope) for _ in range(self.objects.size())]
        dist.all_gather(envelopes, envelope, self.objects)
        parcels, transfers = [], []
        for source, received in enumerate(envelopes):
            parcel, length = received[8:], int.from_bytes(received[:8].tolist())
            if length > _ENVELOPE_BYTES:
                parcel = _tensor(data if source == rank else length)
                transfers.append(dist.broadcast(parcel, source, self.objects, async_op=True))
            parcels.append(parcel)
        for transfer in transfers:
            transfer.wait()
        return [pickle.loads(parcel.numpy().data) for parcel in parcels]


def _tensor(content: bytes | int) -> torch.Tensor:
    """These bytes, or so many."""
    return torch.frombuffer(bytearray(content), dtype=torch.uint8)


def join(rank_info: RankInfo, device: torch.device, backend: str) -> ProcessGroups:
    """Connect to the other processes. If there are none yet, this one starts them and never returns."""
    if given_rank_info() is None and rank_info.size > 1:
        from .launcher import launch

        launch(rank_info)
    if not dist.is_initialized():
        if device.type == "cuda":
            torch.cuda.set_device(device)
        store = dist.HashStore() if rank_info.size == 1 else _fresh_store(rank_info)
        dist.init_process_group(
            backend, store=store, rank=rank_info.rank, world_size=rank_info.size, timeout=_timeout()
        )
        atexit.register(_leave, os.getpid())
    return _job_of(dist.group.WORLD)


@functools.lru_cache(maxsize=1)
def _job_of(world: object) -> ProcessGroups:
    return ProcessGroups()


def _leave(pid: int) -> None:
    """After a failure, destroying the groups could wait for a process that is gone."""
    if dist.is_initialized() and os.getpid() == pid and not _job_of(dist.group.WORLD).has_failed:
        _job_of.cache_clear()
        dist.destroy_process_group()


def host_group() -> dist.ProcessGroup:
    """A new group of all processes, whose collectives never wait for an accelerator."""
    return dist.new_group(backend="gloo", timeout=_timeout())  # type: ignore[no-any-return]


def _timeout() -> timedelta:
    return timedelta(seconds=stall_seconds() + 120)  # The watch comes first, since it names the culprit.


def _fresh_store(rank_info: RankInfo) -> dist.Store:
    """A part of the job's store that no earlier attempt has used: torchrun keeps it across restarts."""
    if started_by_srun():
        for name, value in slurm_meeting_point().items():
            os.environ.setdefault(name, value)
    store, _, _ = next(dist.rendezvous("env://", rank_info.rank, rank_info.size, timeout=_timeout()))
    token = secrets.token_hex(8)
    if rank_info.rank == 0:
        _welcome(store, rank_info.size, token)
    else:
        store.set(f"treadle/hello/{rank_info.rank}", token)
        token = store.get(f"treadle/welcome/{token}").decode()
        store.set(f"{token}/here/{rank_info.rank}", "")
    return dist.PrefixStore(token, store)


def _welcome(store: dist.Store, size: int, token: str) -> None:
    """Answer each greeting with `token` until all are here. An old greeting is soon overwritten."""
    missing, deadline = list(range(1, size)), time.monotonic() + _timeout().total_seconds() - 60
    while missing := [rank for rank in missing if not store.check([f"{token}/here/{rank}"])]:
        if time.monotonic() > deadline:
            raise TimeoutError(
                f"{name_ranks(missing)} did not join the job. Every process must call the Trainer."
            )
        for key in (f"treadle/hello/{rank}" for rank in missing):
            if store.check([key]):
                store.set(f"treadle/welcome/{store.get(key).decode()}", token)
        time.sleep(0.02)

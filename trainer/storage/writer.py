"""Writing checkpoints while training goes on."""

import os
import threading
from collections import defaultdict
from collections.abc import Hashable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.utils.serialization  # Or the thread would import it, and a worker forked meanwhile could hang.
from torch import Tensor

from . import files
from .atomic import publish, remove_abandoned
from .portable import encode

_HUGE_PAGES_FROM = 4 * 2**20


class Writer:
    """Writes one checkpoint at a time, from a copy of the state in buffers that it keeps.

    Fresh memory costs a page fault every 4 KB, so a copy into kept buffers is several times as fast.
    """

    def __init__(self) -> None:
        self._buffers: dict[Hashable, list[Tensor]] = {}
        self._thread: threading.Thread | None = None
        self._failure: Exception | None = None
        self._swept: set[str] = set()

    def write(
        self,
        checkpoint: dict[str, Any],
        paths: Sequence[files.PathLike],
        replaces: Sequence[files.PathLike] = (),
        background: bool = False,
    ) -> None:
        """Write `checkpoint` to each of `paths`, then delete `replaces`. The state may change on return."""
        self.wait()
        targets = list(dict.fromkeys(map(files.resolve, paths)))
        outdated = [path for path in map(files.resolve, replaces) if path not in targets]
        self._thread = threading.Thread(
            target=self._store, args=(self._snapshot(checkpoint), targets, outdated), name="treadle-writer"
        )
        self._thread.start()
        if not background:
            self.wait()

    def check(self) -> None:
        """Raise the failure of a write that has ended, once."""
        if self._failure is not None:
            failure, self._failure = self._failure, None
            raise failure

    def wait(self) -> None:
        """Return once the last write has ended, or raise its failure."""
        if self._thread is not None:
            self._thread.join()
            self._thread = None
        self.check()

    def close(self) -> None:
        """Wait, and free the buffers. The writer can be used again."""
        self._buffers = {}
        self.wait()

    def _snapshot(self, checkpoint: dict[str, Any]) -> Any:
        spare, self._buffers = self._buffers, defaultdict(list)
        copies: dict[Hashable, tuple[Tensor, Tensor]] = {}

        def reserve(tensor: Tensor) -> Tensor:
            tensor = tensor.detach()
            if tensor.is_meta:
                return tensor
            if not _is_strided(tensor):
                return tensor.to("cpu", copy=True)
            layout = (tensor.dtype, tensor.shape, tensor.stride())
            identity = (tensor.device, tensor.data_ptr(), tensor.is_conj(), layout)  # Tied weights share it.
            if identity not in copies:
                # Strides are kept, since fused optimizers need their state laid out as the parameter is.
                buffer = spare[layout].pop() if spare.get(layout) else _empty_like(tensor)
                self._buffers[layout].append(buffer)
                copies[identity] = (buffer, tensor)
            return copies[identity][0]

        with torch.inference_mode(False):
            encoded = encode(checkpoint, tensor=reserve)
            spare.clear()  # Before the new buffers are touched, so that there is never a second copy.
            for buffer, tensor in copies.values():
                buffer.copy_(tensor)
        return encoded

    def _store(self, encoded: Any, paths: list[str], outdated: list[str]) -> None:
        try:
            for folder in {os.path.dirname(path) for path in paths} - self._swept:
                remove_abandoned(folder)
                self._swept.add(folder)
            publish(partial(torch.save, encoded), paths)
            for path in outdated:
                files.remove(path)
        except Exception as error:
            # torch reports a failed write as a fault of its archive, with the real cause behind it.
            cause = error.__context__ if isinstance(error.__context__, OSError) else error
            failure = OSError(
                f"Could not write the checkpoint {paths[0]}: {cause}. Earlier files are intact."
            )
            failure.errno, failure.__cause__ = getattr(cause, "errno", None), error
            self._failure = failure


def _is_strided(tensor: Tensor) -> bool:
    wraps_others = hasattr(tensor, "__tensor_flatten__")
    return tensor.layout == torch.strided and not (tensor.is_quantized or tensor.is_nested or wraps_others)


def _empty_like(tensor: Tensor) -> Tensor:
    model = torch.empty_like(tensor.as_subclass(Tensor), device="meta")
    if model.nbytes < _HUGE_PAGES_FROM:
        return torch.empty_like(model, device="cpu")
    # Unlike torch, numpy asks for huge pages, which makes the first copy several times as fast.
    memory = torch.from_numpy(np.empty(model.nbytes, np.uint8))
    return memory.view(model.dtype).as_strided(model.shape, model.stride())

"""A copy of a checkpoint's state on the host, which can be written while training changes the original."""

from collections import defaultdict
from collections.abc import Hashable
from typing import IO, Any

import numpy as np
import torch
import torch.utils.serialization  # Or the thread would import it, and a worker forked meanwhile could hang.
from torch import Tensor

from .encoder import CheckpointEncoder

Buffers = dict[Hashable, list[Tensor]]  # By dtype, shape and strides.

_HUGE_PAGES_FROM = 4 * 2**20


class Snapshot:
    """A checkpoint in storable form, with its tensors copied.

    Fresh memory costs a page fault every 4 KB, so the copy goes into the `spare` buffers of an earlier
    snapshot where they fit, which is several times as fast. `spare` is emptied.
    """

    def __init__(self, checkpoint: dict[str, Any], encoder: CheckpointEncoder, spare: Buffers) -> None:
        self.buffers: Buffers = defaultdict(list)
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
                self.buffers[layout].append(buffer)
                copies[identity] = (buffer, tensor)
            return copies[identity][0]

        with torch.inference_mode(False):
            self._encoded = encoder.encode(checkpoint, reserve)
            spare.clear()  # Before the new buffers are touched, so that there is never a second copy.
            for buffer, tensor in copies.values():
                buffer.copy_(tensor)

    @property
    def nbytes(self) -> int:
        """The size of the copied tensors."""
        return sum(buffer.nbytes for buffers in self.buffers.values() for buffer in buffers)

    def write_to(self, file: IO[bytes]) -> None:
        """Write the checkpoint in the format of `torch.save`."""
        try:
            torch.save(self._encoded, file)
        except RuntimeError as error:  # torch reports a failed write as a fault of its archive.
            raise (error.__context__ or error) from None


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

"""Sharded checkpoints: an ordinary file, whose large tensors lie in a folder that it names.

The folder is written first, by all processes, in torch.distributed.checkpoint's format. The file then
appears at once, so a checkpoint is whole or absent. Copies of the file share the folder.
"""

import os
import pickle
import re
import secrets
import shutil
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard, empty

from ...utils import files, nested
from .reading import SHARDS_KEY, CheckpointError, read_checkpoint

_PARENT = "shards"
_INDEX = ".metadata"  # It is written last.
_KEYS = ("state_dict", "optimizer_states")
_METADATA_CLASSES = re.compile(
    r"torch\.distributed\.checkpoint\.(metadata \w*(Metadata|Index|Meta|Properties|ENCODING)"
    r"|filesystem _StorageInfo)|torch (Size|b?(float|int|complex)\d+)|torch\.serialization _get_layout"
    r"|pathlib(\._local)? PosixPath"
)


def new_folder(paths: Sequence[files.PathLike]) -> str:
    """A fresh place for the shards of a checkpoint that is written to each of `paths`."""
    targets = [files.resolve(path) for path in paths]
    if any(map(files.is_url, targets)):
        raise ValueError(
            f'strategy="fsdp_sharded" needs a folder that all machines mount, but received {targets[0]}. '
            'Save to such a folder, or use strategy="fsdp".'
        )
    return os.path.join(os.path.commonpath(map(os.path.dirname, targets)), _PARENT, secrets.token_hex(8))


def take_out(checkpoint: dict[str, Any], folder: str, group: dist.ProcessGroup) -> dict[str, Any]:
    """Write the sharded tensors to `folder`, and return the checkpoint with empty ones in their place."""
    tensors: dict[str, Tensor] = {}

    def replace(name: str, tensor: Tensor) -> Tensor:
        tensors[name] = tensor
        return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")

    rest = _replace(checkpoint, lambda tensor: isinstance(tensor, DTensor), replace)
    try:
        dcp.save(tensors, storage_writer=dcp.FileSystemWriter(folder), process_group=group)
    except CheckpointException as error:
        shutil.rmtree(folder, ignore_errors=True)
        raise OSError(f"Could not write {folder}: {_cause(error)}. Earlier files are intact.") from error
    return rest | {SHARDS_KEY: os.path.basename(folder)}


def put_back(checkpoint: dict[str, Any], path: object, mesh: DeviceMesh | None) -> dict[str, Any]:
    """Undo `take_out`. With a `mesh`, each process reads only a slice of each tensor."""
    folder = _find_folder(path, checkpoint.pop(SHARDS_KEY))
    if folder is None:
        raise CheckpointError(
            path, f"it is sharded, and its part of the folder {_PARENT!r} is not beside it."
        )
    tensors: dict[str, Tensor] = {}

    def replace(name: str, model: Tensor) -> Tensor:
        if mesh is None or not model.ndim:
            return tensors.setdefault(name, torch.empty_like(model, device="cpu"))
        return tensors.setdefault(
            name, empty(model.shape, dtype=model.dtype, device_mesh=mesh, placements=[Shard(0)])
        )

    whole = _replace(checkpoint, lambda tensor: tensor.is_meta, replace)
    reader = _SafeReader(folder)
    try:
        reader.read_metadata()  # torch 2.11 hides why that fails.
    except Exception as error:
        raise CheckpointError(path, f"its shards in {folder} cannot be read ({error!r}).") from error
    try:
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # That it reads on its own.
            dcp.load(tensors, storage_reader=reader, no_dist=True)
    except CheckpointException as error:
        raise CheckpointError(path, f"its shards in {folder} cannot be read ({_cause(error)}).") from error
    return whole


def _replace(
    checkpoint: dict[str, Any], is_wanted: Callable[[Tensor], bool], replace: Callable[[str, Tensor], Tensor]
) -> dict[str, Any]:
    """Replace some of the weights and the optimizers' tensors, each named by its place."""
    part = {key: checkpoint[key] for key in _KEYS if key in checkpoint}
    names = (
        name for name, leaf in nested.named_leaves(part, "") if isinstance(leaf, Tensor) and is_wanted(leaf)
    )
    changed = nested.map_tensors(
        part, lambda tensor: replace(next(names), tensor) if is_wanted(tensor) else tensor
    )
    return {**checkpoint, **changed}


def _cause(error: CheckpointException) -> str:
    return repr(next(iter(error.failures.values()))[0])


def _find_folder(path: object, name: object) -> Path | None:
    if not isinstance(path, str | os.PathLike) or not re.fullmatch("[0-9a-f]{16}", str(name)):
        return None
    candidates = (parent / _PARENT / str(name) for parent in Path(files.resolve(path)).parents)
    return next(filter(Path.is_dir, candidates), None)


@contextmanager
def removing_unused(folder: str, outdated: Sequence[files.PathLike]) -> Iterator[None]:
    """Files are overwritten or deleted inside. Then shards go that they, or a killed write, left unused."""
    paths = [Path(files.resolve(path)) for path in outdated]
    unfinished = [old for old in Path(folder).parent.glob("[0-9a-f]" * 16) if not (old / _INDEX).exists()]
    unused = {*map(_folder_of, paths), *unfinished, Path(folder)}
    try:
        yield
    finally:
        for found in filter(None, unused):
            patterns = {"*.ckpt", *(f"*{path.suffix}" for path in paths)}
            others = (other for pattern in patterns for other in found.parent.parent.rglob(pattern))
            if not any(_folder_of(other) == found for other in others if other.parent.parent.name != _PARENT):
                shutil.rmtree(found, ignore_errors=True)


def _folder_of(path: Path) -> Path | None:
    with suppress(CheckpointError, OSError):
        return _find_folder(path, read_checkpoint(path, map_location="meta").get(SHARDS_KEY))
    return None


class _SafeReader(dcp.FileSystemReader):
    """torch's reader unpickles the folder's index with no limit on what that may run."""

    def read_metadata(self, *args: Any, **kwargs: Any) -> dcp.Metadata:
        with open(os.path.join(self.path, _INDEX), "rb") as file:
            return _IndexUnpickler(file).load()  # type: ignore[no-any-return]


class _IndexUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if not _METADATA_CLASSES.fullmatch(f"{module} {name}"):
            raise pickle.UnpicklingError(f"its index holds {module}.{name}, and loading that could run code")
        return super().find_class(module, name)

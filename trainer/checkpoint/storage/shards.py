"""Sharded checkpoints: an ordinary checkpoint file whose sharded tensors are in a folder that it names.

Each rank copies its shards to the host, and a thread writes them to the folder in the format of
`torch.distributed.checkpoint`. Rank 0's writer waits for all of them and then writes the file atomically, so
a checkpoint is whole or absent. Copies of the file share the folder.
"""

import os
import pickle
import re
import secrets
import shutil
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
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
from ...utils.outage import is_transient
from . import SHARDED_KEYS, SHARDS_FOLDER, SHARDS_KEY, CheckpointError
from .reading import read_checkpoint

_INDEX_FILE = ".metadata"  # torch writes it last, so a folder without it is unfinished.
_METADATA_CLASSES = re.compile(
    r"torch\.distributed\.checkpoint\.(metadata \w*(Metadata|Index|Meta|Properties|ENCODING)"
    r"|filesystem _StorageInfo)|torch (Size|b?(float|int|complex)\d+)|torch\.serialization _get_layout"
    r"|pathlib(\._local)? PosixPath"
)
_thread = ThreadPoolExecutor(1, "treadle-shards")  # Only one, so that two saves' collectives never mix.


def new_folder(paths: Sequence[files.PathLike]) -> str:
    """The path of a new folder for the shards of a checkpoint that is written to each of `paths`."""
    common = os.path.commonpath([os.path.dirname(files.resolve(path)) for path in paths])
    return os.path.join(common, SHARDS_FOLDER, secrets.token_hex(8))


@dataclass(frozen=True)
class PendingShards:
    """The shards of one checkpoint, which all ranks are writing to `folder`."""

    folder: str
    written: Future[None]

    @contextmanager
    def around_write(self, outdated: Sequence[str]) -> Iterator[None]:
        """Wait for the shards, and wrap the write of their checkpoint, which replaces the `outdated` files.

        On exit it deletes the shard folders that no checkpoint names: those of the outdated files, those of
        killed writes, and `folder` itself if the write failed.
        """
        folder, paths = Path(self.folder), [Path(path) for path in outdated]
        unfinished = [old for old in folder.parent.glob("[0-9a-f]" * 16) if not (old / _INDEX_FILE).exists()]
        candidates = {*map(_folder_of, paths), *unfinished, folder}
        patterns = {"*.ckpt", *(f"*{path.suffix}" for path in paths)}
        try:
            self.written.result()
            yield
        except OSError as error:
            if is_transient(error, self.folder):  # The writer tries again, and then needs the shards.
                candidates.clear()
            raise
        finally:
            for candidate in filter(None, candidates):
                nearby = (path for pattern in patterns for path in candidate.parent.parent.rglob(pattern))
                checkpoints = (path for path in nearby if path.parent.parent.name != SHARDS_FOLDER)
                if candidate not in map(_folder_of, checkpoints):
                    shutil.rmtree(candidate, ignore_errors=True)


def start_saving(
    checkpoint: dict[str, Any], folder: str, group: dist.ProcessGroup
) -> tuple[dict[str, Any], PendingShards]:
    """Start writing the DTensors, and return the checkpoint with meta tensors in their place.

    All ranks call this. `group` must be a gloo group of all ranks that nothing else uses.
    """
    tensors: dict[str, Tensor] = {}

    def replace(name: str, tensor: Tensor) -> Tensor:
        tensors[name] = tensor.detach().to("cpu", copy=True)
        return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")

    rest = _replace_tensors(checkpoint, lambda tensor: isinstance(tensor, DTensor), replace)
    pending = PendingShards(folder, _thread.submit(_write, tensors, folder, group))
    return rest | {SHARDS_KEY: os.path.basename(folder)}, pending


def _write(tensors: dict[str, Tensor], folder: str, group: dist.ProcessGroup) -> None:
    writer = dcp.FileSystemWriter(folder, per_thread_copy_ahead=0)  # With 0, it leaves the GPU alone.
    try:
        index = dcp.save(tensors, storage_writer=writer, process_group=group)
    except CheckpointException as error:
        raise OSError(f"writing its shards to {folder} failed with {_cause(error)}") from error
    present = set(os.listdir(folder))
    if index.storage_data is None and _INDEX_FILE in present:  # torch 2.11 returns it without the files.
        index = _SafeReader(folder).read_metadata()
    needed = {part.relative_path for part in (index.storage_data or {}).values()} or {_INDEX_FILE}
    if missing := needed - present:
        raise OSError(
            f"this machine does not see the shard {min(missing)} in {folder}. Save to a folder that all "
            'machines mount, or use strategy="fsdp", which gathers the shards'
        )


def load(checkpoint: dict[str, Any], path: object, mesh: DeviceMesh | None) -> dict[str, Any]:
    """Read the sharded tensors from their folder. With a `mesh`, each rank reads only a part of each."""
    folder = _find_folder(path, checkpoint.pop(SHARDS_KEY))
    if folder is None:
        raise CheckpointError(
            path, f"it is sharded, and its part of the folder {SHARDS_FOLDER!r} is not beside it."
        )
    if mesh is not None and mesh.ndim > 1:  # The strategy redistributes them, once it knows the model's plan.
        assert dist.group.WORLD is not None
        mesh = DeviceMesh.from_group(dist.group.WORLD, mesh.device_type)
    tensors: dict[str, Tensor] = {}

    def replace(name: str, meta: Tensor) -> Tensor:
        if mesh is None or not meta.ndim:
            tensors[name] = torch.empty_like(meta, device="cpu")
        else:
            tensors[name] = empty(meta.shape, dtype=meta.dtype, device_mesh=mesh, placements=[Shard(0)])
        return tensors[name]

    whole = _replace_tensors(checkpoint, lambda tensor: tensor.is_meta, replace)
    reader = _SafeReader(folder)
    try:
        reader.read_metadata()  # Called here, since `dcp.load` in torch 2.11 hides why it fails.
    except Exception as error:
        raise CheckpointError(path, f"its shards in {folder} cannot be read ({error!r}).") from error
    try:
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # torch warns about `no_dist`.
            dcp.load(tensors, storage_reader=reader, no_dist=True)
    except CheckpointException as error:
        raise CheckpointError(path, f"its shards in {folder} cannot be read ({_cause(error)}).") from error
    return whole


def _replace_tensors(
    checkpoint: dict[str, Any], is_wanted: Callable[[Tensor], bool], replace: Callable[[str, Tensor], Tensor]
) -> dict[str, Any]:
    """Replace the wanted tensors among the weights and optimizer states. Each is named by its key path."""
    part = {key: checkpoint[key] for key in SHARDED_KEYS if key in checkpoint}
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
    """The folder of shards with this name, beside the checkpoint at `path` or in a folder above it."""
    if not isinstance(path, str | os.PathLike) or not re.fullmatch("[0-9a-f]{16}", str(name)):
        return None
    candidates = (parent / SHARDS_FOLDER / str(name) for parent in Path(files.resolve(path)).parents)
    return next(filter(Path.is_dir, candidates), None)


def _folder_of(path: Path) -> Path | None:
    with suppress(CheckpointError, OSError):
        return _find_folder(path, read_checkpoint(path, map_location="meta").get(SHARDS_KEY))
    return None


class _SafeReader(dcp.FileSystemReader):
    """Reads the folder's index with a list of allowed classes. torch's reader would unpickle anything."""

    def read_metadata(self, *args: Any, **kwargs: Any) -> dcp.Metadata:
        with open(os.path.join(self.path, _INDEX_FILE), "rb") as file:
            return _IndexUnpickler(file).load()  # type: ignore[no-any-return]


class _IndexUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if not _METADATA_CLASSES.fullmatch(f"{module} {name}"):
            raise pickle.UnpicklingError(f"its index holds {module}.{name}, and loading that could run code")
        return super().find_class(module, name)

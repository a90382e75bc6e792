"""Reads a checkpoint file, Treadle's or Lightning's, back into a dict."""

import io
import itertools
import os
import pickle
import pickletools
import re
import zipfile
from argparse import Namespace
from contextlib import suppress
from pathlib import PosixPath
from typing import IO, Any

import numpy as np
import torch

from ...utils import files
from ...utils.errors import bad_input
from ...utils.messages import describe
from . import FORMAT as FORMAT
from . import FORMAT_KEY as FORMAT_KEY
from . import RUN_KEY as RUN_KEY
from . import SHARDS_KEY, migration
from . import CheckpointError as CheckpointError
from .serialize import decode

_OPCODES_UP_TO_RUN_RECORD = 12


def read_checkpoint(
    path: files.PathLike | IO[bytes], map_location: Any = "cpu", weights_only: bool = True, mesh: Any = None
) -> dict[str, Any]:
    """Read a checkpoint, verify its checksums, decode its values and bring it up to the current format.

    A checkpoint of Lightning keeps its own keys and gains `"next_epoch"`, the epoch at which `fit` resumes. A
    sharded checkpoint's tensors are loaded whole, or as shards over a device `mesh`. With
    `map_location="meta"`, no tensor's data is read, and so no checksum is compared.
    """
    with _open(path, is_skimmed=map_location == "meta") as file:
        _check_archive(file, path, with_checksums=map_location != "meta")
        content = _unpickle(file, path, map_location, weights_only)
    if not isinstance(content, dict) or "state_dict" not in content:
        raise CheckpointError(
            path,
            f"expected a checkpoint of Treadle or Lightning, which has a 'state_dict', but it holds "
            f"{describe(content)[:200]}. For bare weights, use module.load_state_dict(torch.load(path)).",
        )
    if FORMAT_KEY not in content:
        return _from_lightning(content) if "pytorch-lightning_version" in content else content
    if content[FORMAT_KEY] not in range(1, FORMAT + 1):
        raise CheckpointError(
            path,
            f"its format is {content[FORMAT_KEY]!r} and this version reads up to {FORMAT}. Upgrade Treadle.",
        )
    try:
        checkpoint: dict[str, Any] = decode(content, trusted=not weights_only)
        if checkpoint[FORMAT_KEY] == 1:
            migration.to_format_2(checkpoint)
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise CheckpointError(path, f"it is damaged: a stored value is malformed ({error!r}).") from error
    if SHARDS_KEY not in checkpoint or map_location == "meta":
        return checkpoint
    from . import shards  # Imported late, since torch.distributed.checkpoint is slow to import.

    return shards.load(checkpoint, path, mesh)


def skim_checkpoint(path: str, weights_only: bool = True) -> dict[str, Any]:
    """Read a checkpoint in order to describe it: its tensors have shapes, and no data.

    Lightning's callbacks keep their scores in tensors, so those are mapped into memory from a local file.
    """
    checkpoint = read_checkpoint(path, "meta", weights_only)
    if FORMAT_KEY not in checkpoint and checkpoint.get("callbacks") and not files.is_url(path):
        mapped = _unpickle(files.resolve(path), path, "cpu", weights_only, mmap=True)
        checkpoint["callbacks"] = mapped["callbacks"]
    return checkpoint


def peek_run_record(path: str) -> str | None:
    """The JSON text that says which run wrote a checkpoint, or `None` if the file has none or is damaged.

    The text is among the checkpoint's first keys, so this reads only a few bytes and unpickles nothing.
    """
    with (
        suppress(zipfile.BadZipFile, ValueError, StopIteration),
        files.open_file(files.without_caches(path), "rb") as file,
        zipfile.ZipFile(file) as archive,
        archive.open(next(name for name in archive.namelist() if name.endswith("/data.pkl"))) as pickled,
    ):
        opcodes = itertools.islice(pickletools.genops(pickled), _OPCODES_UP_TO_RUN_RECORD)
        texts = [argument for _, argument, _ in opcodes if isinstance(argument, str)]
        return texts[texts.index(RUN_KEY) + 1]
    return None


def _open(path: files.PathLike | IO[bytes], is_skimmed: bool) -> IO[bytes]:
    if hasattr(path, "read"):
        return io.BytesIO(path.read())
    resolved = files.resolve(path)
    if not files.exists(resolved):
        raise bad_input(FileNotFoundError(f"There is no checkpoint at {resolved}."))
    if os.path.isdir(resolved):
        raise CheckpointError(path, "it is a folder. Name a .ckpt file.")
    if files.is_url(resolved) and not is_skimmed:  # It is read twice, to check and to load it.
        return io.BytesIO(files.read_bytes(resolved))
    return files.open_file(files.without_caches(resolved), "rb")


def _check_archive(file: IO[bytes], path: object, with_checksums: bool) -> None:
    """Verify the zip archive's checksums, which `torch.load` does not do."""
    start = file.read(2)
    if start != b"PK":
        raise CheckpointError(path, "it is not a file of torch.save." if start else "it is empty.")
    try:
        with zipfile.ZipFile(file) as archive:
            has_checksums = all(entry.CRC or not entry.file_size for entry in archive.infolist()[:1])
            damaged = archive.testzip() if with_checksums and has_checksums else None
    except Exception as error:  # A broken archive fails in many ways.
        raise CheckpointError(path, f"it is truncated or damaged ({error}).") from error
    if damaged:
        raise CheckpointError(path, f"it is damaged: the checksum of its record {damaged} is wrong.")
    file.seek(0)


def _unpickle(
    file: IO[bytes] | str, path: object, map_location: Any, weights_only: bool, mmap: bool = False
) -> Any:
    allowed = torch.serialization.get_safe_globals()  # Left out below, or the exit would remove them.
    try:
        with torch.serialization.safe_globals([entry for entry in _SAFE_GLOBALS if entry not in allowed]):
            return torch.load(file, map_location=map_location, weights_only=weights_only, mmap=mmap)
    except pickle.UnpicklingError as error:
        named = re.search(r"GLOBAL (\S+)", str(error))
        raise CheckpointError(
            path,
            f"it holds {named[1] if named else 'an object'}, and loading that could run code. "
            "If you trust the file, pass weights_only=False.",
        ) from error
    except RuntimeError as error:
        raise CheckpointError(path, f"torch cannot read it ({error}).") from error


def _from_lightning(checkpoint: dict[str, Any]) -> dict[str, Any]:
    fit_loop = checkpoint.get("loops", {}).get("fit_loop", {})
    epoch = checkpoint.get("epoch", 0)
    # Lightning's "epoch" is the epoch in progress, or the next one in a file saved between epochs.
    started = fit_loop.get("epoch_progress", {}).get("current", {}).get("started", epoch + 1)
    checkpoint["next_epoch"] = epoch + 1 if started > epoch else epoch
    updates = fit_loop.get("epoch_loop.state_dict", {}).get("_batches_that_stepped")
    if updates and len(checkpoint.get("optimizer_states", ())) > 1:  # Lightning counts each one's steps.
        checkpoint["global_step"] = updates
    return checkpoint


def _numpy_number(dtype: np.dtype[Any], data: bytes) -> Any:
    return np.frombuffer(data, dtype).item()


# Plain data that Lightning's files often hold, and that torch's own list of safe globals lacks.
_SAFE_GLOBALS: list[Any] = [
    Namespace,
    (PosixPath, "pathlib.PosixPath"),
    (PosixPath, "pathlib._local.PosixPath"),
    (_numpy_number, "numpy.core.multiarray.scalar"),
    (_numpy_number, "numpy._core.multiarray.scalar"),
    np.dtype,
    *(type(np.dtype(code)) for code in ("f2", "f4", "f8", "i4", "i8", "?")),
]

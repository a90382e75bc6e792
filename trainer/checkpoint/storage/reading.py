"""Finding and reading checkpoints, Treadle's and Lightning's."""

import io
import pickle
import re
import zipfile
from argparse import Namespace
from pathlib import PosixPath
from typing import IO, Any

import numpy as np
import torch

from ...utils import files
from ...utils.messages import describe
from . import migration
from .errors import CheckpointError as CheckpointError
from .serialize import decode

FORMAT = 2
FORMAT_KEY = "treadle_format"
RUN_KEY = "treadle_run"
SHARDS_KEY = "treadle_shards"


def read_checkpoint(
    path: files.PathLike | IO[bytes], map_location: Any = "cpu", weights_only: bool = True, mesh: Any = None
) -> dict[str, Any]:
    """Read, check and decode a checkpoint.

    One of Lightning's keeps its own keys and gains `"next_epoch"`, the epoch at which `fit` goes on.
    A sharded one is put together, or with a device `mesh` shared out, unless `map_location` is "meta".
    """
    with _open(path) as file:
        _check_archive(file, path)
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
    from .shards import put_back

    return put_back(checkpoint, path, mesh)


def _open(path: files.PathLike | IO[bytes]) -> IO[bytes]:
    if hasattr(path, "read"):
        return io.BytesIO(path.read())
    resolved = files.resolve(path)
    if not files.exists(resolved):
        raise FileNotFoundError(f"There is no checkpoint at {resolved}.")
    if files.is_url(resolved):  # It is read twice, and should be fetched once.
        return io.BytesIO(files.read_bytes(resolved))
    return open(resolved, "rb")


def _check_archive(file: IO[bytes], source: object) -> None:
    """Compare the archive's checksums, which `torch.load` does not."""
    start = file.read(2)
    if start != b"PK":
        raise CheckpointError(source, "it is not a file of torch.save." if start else "it is empty.")
    try:
        with zipfile.ZipFile(file) as archive:
            has_checksums = all(entry.CRC or not entry.file_size for entry in archive.infolist()[:1])
            damaged = archive.testzip() if has_checksums else None
    except Exception as error:  # A broken archive fails in many ways.
        raise CheckpointError(source, f"it is truncated or damaged ({error}).") from error
    if damaged:
        raise CheckpointError(source, f"it is damaged: the checksum of its record {damaged} is wrong.")
    file.seek(0)


def _unpickle(file: IO[bytes], source: object, map_location: Any, weights_only: bool) -> Any:
    allowed = torch.serialization.get_safe_globals()  # Leaving the context would take these away too.
    try:
        with torch.serialization.safe_globals([entry for entry in _HARMLESS if entry not in allowed]):
            return torch.load(file, map_location=map_location, weights_only=weights_only)
    except pickle.UnpicklingError as error:
        named = re.search(r"GLOBAL (\S+)", str(error))
        raise CheckpointError(
            source,
            f"it holds {named[1] if named else 'an object'}, and loading that could run code. "
            "If you trust the file, pass weights_only=False.",
        ) from error
    except RuntimeError as error:
        raise CheckpointError(source, f"torch cannot read it ({error}).") from error


def _from_lightning(checkpoint: dict[str, Any]) -> dict[str, Any]:
    fit_loop = checkpoint.get("loops", {}).get("fit_loop", {})
    epoch = checkpoint.get("epoch", 0)
    # Its epoch is the one under way, except in a file that was saved outside of any.
    started = fit_loop.get("epoch_progress", {}).get("current", {}).get("started", epoch + 1)
    checkpoint["next_epoch"] = epoch + (started > epoch)
    updates = fit_loop.get("epoch_loop.state_dict", {}).get("_batches_that_stepped")
    if updates and len(checkpoint.get("optimizer_states", ())) > 1:  # It counted each optimizer's steps.
        checkpoint["global_step"] = updates
    return checkpoint


def _numpy_number(dtype: np.dtype[Any], data: bytes) -> Any:
    return np.frombuffer(data, dtype).item()


# What Lightning's files often hold beyond torch's own list: plain data, all of it.
_HARMLESS: list[Any] = [
    Namespace,
    (PosixPath, "pathlib.PosixPath"),
    (PosixPath, "pathlib._local.PosixPath"),
    (_numpy_number, "numpy.core.multiarray.scalar"),
    (_numpy_number, "numpy._core.multiarray.scalar"),
    np.dtype,
    *(type(np.dtype(code)) for code in ("f2", "f4", "f8", "i4", "i8", "?")),
]

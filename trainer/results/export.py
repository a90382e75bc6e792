"""Writes an epoch's outputs to the file that `treadle predict --output` names, a few steps at a time."""

import csv
import importlib.util
import io
import json
import math
import mmap
import os
import tempfile
from collections.abc import Callable, Iterator
from typing import IO, Any

import numpy as np
import torch
from torch import Tensor

from ..utils import nested
from ..utils.errors import bad_input
from ..utils.messages import describe, spreadsheet_text
from .layout import aligned
from .store import OutputStore, Rows
from .table import Table, Values, as_array
from .types import Steps

Parts = Callable[[], Iterator[dict[str, Values]]]
_TORCH_SUFFIXES = (".pt", ".pth")
_MOST_MAPPED_BYTES = 2**24
_encode_json = json.JSONEncoder(ensure_ascii=False, allow_nan=False).encode


def check_format(path: str) -> None:
    """Raise `ValueError` if a file's suffix names no format, or one whose package is missing."""
    suffix = _suffix(path)
    if suffix not in (*_TABLE_WRITERS, *_TORCH_SUFFIXES):
        raise ValueError(f"Expected a file that ends in .csv, .jsonl, .parquet or .pt, received {path!r}.")
    if suffix == ".parquet" and importlib.util.find_spec("pyarrow") is None:
        raise ValueError("A .parquet file needs pyarrow. Run `pip install pyarrow`, or write .jsonl.")


def write_steps(steps: Steps[Any], num_loaders: int, path: str, file: IO[bytes]) -> list[str]:
    """Write to `file` in the format of `path`. Returns the fields that a table leaves out."""
    store, rows = steps._store, steps._rows
    loaders = [rows[rows["dataloader_idx"] == index] for index in range(num_loaders)]
    if _suffix(path) in _TORCH_SUFFIXES:
        _write_torch(store, loaders, file)
        return []
    if rows["split_idx"].any():
        raise bad_input(
            ValueError("Under truncated BPTT a sample has several outputs, which only a .pt file can hold.")
        )
    tables = [Table(store, of_loader) for of_loader in loaders]
    first = ["dataloader_idx"] if num_loaders > 1 else []
    names = list(dict.fromkeys([*first, *(name for table in tables for name in table.names)]))

    def parts() -> Iterator[dict[str, Values]]:
        for index, table in enumerate(tables):
            for part in table.parts():
                count = len(part["index"])
                part.setdefault("dataloader_idx", np.full(count, index))
                yield {name: _storable(name, part.get(name, [None] * count)) for name in names}

    _TABLE_WRITERS[_suffix(path)](names, parts, file)
    return list(dict.fromkeys(name for table in tables for name in table.left_out))


def _suffix(path: str) -> str:
    return os.path.splitext(path)[1].lower()


# Tables, with a row for each sample.


def _storable(name: str, values: Values) -> Values:
    """A column as an array of real numbers, or as a list of numbers, texts, lists and dicts."""
    if isinstance(values, np.ndarray) and values.dtype.kind in "biuf":
        return values.astype(np.float32) if values.dtype == np.float16 else values
    if isinstance(values, list) and set(map(type, values)) <= {str, int, type(None)}:
        return values
    if set(map(type, values)) == {np.ndarray} and all(row.dtype.kind in "biuf" for row in values):
        return [row.tolist() for row in values]
    return [_cell(name, value) for value in values]


def _cell(name: str, value: Any) -> Any:
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, Tensor | np.ndarray | np.generic):
        array = as_array(value) if isinstance(value, Tensor) else value
        return array.tolist() if array.dtype.kind in "biufU" else _cell(name, array.tolist())
    if type(value) in (list, tuple):
        return [_cell(name, item) for item in value]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    cls: type = type(value)
    if nested.kind_of(cls) != "leaf":
        return {str(key): _cell(name, child) for key, child in nested.items(value)}
    raise bad_input(
        TypeError(
            f"A table cannot store the field {name!r}, which holds {describe(value)}. Return real numbers "
            "and text from predict_step, or name the other fields in trainer.keep_outputs."
        )
    )


def _json(value: Any) -> str:
    """Standard JSON, in which NaN and infinity are `null`."""
    try:
        return _encode_json(value)
    except ValueError:
        return _encode_json(_finite(value))


def _finite(value: Any) -> Any:
    return nested.map_leaves(value, lambda x: None if isinstance(x, float) and not math.isfinite(x) else x)


def _json_cells(values: Values) -> list[str]:
    if isinstance(values, list):
        return list(map(_json, values))
    # One call of the encoder for the whole column is several times faster than one for each row.
    depth = values.ndim - 1
    if not values.size:
        return list(map(_json, values.tolist()))
    text = _json(values.tolist())[1 + depth : -1 - depth]
    return [f"{'[' * depth}{cell}{']' * depth}" for cell in text.split(f"{']' * depth}, {'[' * depth}")]


def _write_text(text: str, file: IO[bytes]) -> None:
    file.write(text.encode("utf-8", "backslashreplace"))  # A tokenizer can leave half of a surrogate pair.


def _write_jsonl(names: list[str], parts: Parts, file: IO[bytes]) -> None:
    line = "{" + ", ".join(f"{_json(name).replace('%', '%%')}: %s" for name in names) + "}\n"
    for part in parts():
        _write_text("".join(line % row for row in zip(*map(_json_cells, part.values()), strict=True)), file)


def _csv_cells(values: Values) -> list[Any]:
    if isinstance(values, np.ndarray):
        return list(values.tolist()) if values.ndim == 1 else _json_cells(values)
    return [
        spreadsheet_text(cell)
        if isinstance(cell, str)
        else _json(cell)
        if type(cell) in (list, dict)
        else cell
        for cell in values
    ]


def _write_csv(names: list[str], parts: Parts, file: IO[bytes]) -> None:
    def write(*columns: list[Any]) -> None:
        text = io.StringIO()
        csv.writer(text).writerows(zip(*columns, strict=True))
        _write_text(text.getvalue(), file)

    write(*([spreadsheet_text(name)] for name in names))
    for part in parts():
        write(*map(_csv_cells, part.values()))


def _write_parquet(names: list[str], parts: Parts, file: IO[bytes]) -> None:
    """A file has one schema, so this starts again if a part needs a wider type than those before it."""
    import pyarrow as pa
    from pyarrow import parquet

    def column(values: Values) -> Any:
        if isinstance(values, list) or values.ndim == 1:
            return pa.array(values)
        count, length, *rest = values.shape
        items = column(values.reshape(count * length, *rest))
        return pa.ListArray.from_arrays(np.arange(count + 1) * length, items)

    def write(schema: Any) -> Any:
        """Write the whole file, or else return the wider schema that it needs."""
        file.seek(0)
        file.truncate()
        with parquet.ParquetWriter(file, schema) as writer:
            for part in parts():
                table = pa.table(list(map(column, part.values())), names)
                wider = pa.unify_schemas([schema, table.schema], promote_options="permissive")
                if wider != schema:
                    return wider
                writer.write_table(table.cast(schema))
        return None

    try:
        schema = pa.schema((name, pa.null()) for name in names)
        while schema is not None:
            schema = write(schema)
    except (pa.ArrowInvalid, pa.ArrowTypeError, pa.ArrowNotImplementedError, UnicodeError) as error:
        problem = f"A .parquet file needs one type in each column, and valid text: {error}."
        raise bad_input(TypeError(f"{problem} A .jsonl file does not.")) from error


_TABLE_WRITERS = {".csv": _write_csv, ".jsonl": _write_jsonl, ".parquet": _write_parquet}


# Files for `torch.load`, with an entry for each batch.


def _write_torch(store: OutputStore, loaders: list[Rows], file: IO[bytes]) -> None:
    """Save a list of each batch's output. With several loaders, save one such list per loader.

    `torch.save` needs all the tensors at once, so they are given to it as views of a temporary file.
    """
    with tempfile.TemporaryFile(prefix="treadle-outputs-") as spool:
        pending: list[tuple[Tensor, int, torch.Size]] = []

        def set_aside(tensor: Tensor) -> Tensor:
            if not tensor.numel() or tensor.layout is not torch.strided or tensor.is_quantized:
                return tensor
            pending.append((tensor.new_empty(0), spool.seek(aligned(spool.tell())), tensor.shape))
            spool.write(tensor.reshape(-1).view(torch.uint8).numpy().data)
            return pending[-1][0]

        outputs = [[plain_data(step.output, set_aside) for step in Steps(store, rows, 0)] for rows in loaders]
        spool.write(b"\0")  # An empty file cannot be mapped.
        spool.flush()
        mapped = mmap.mmap(spool.fileno(), 0)
        for tensor, offset, shape in pending:
            values = torch.frombuffer(mapped, dtype=tensor.dtype, count=shape.numel(), offset=offset)
            tensor.data = values.view(shape)
        torch.save(outputs[0] if len(outputs) == 1 else outputs, _ReleasingFile(file, mapped))  # type: ignore[arg-type]


class _ReleasingFile:
    """Passes writes on to a file, and now and then gives back the pages of the mapping that they read."""

    def __init__(self, file: IO[bytes], mapped: mmap.mmap) -> None:
        self._file, self._mapped = file, mapped
        self._since_release = 0
        self.flush = file.flush

    def write(self, data: bytes) -> int:
        written = self._file.write(data)
        self._since_release += written
        if self._since_release > _MOST_MAPPED_BYTES and hasattr(mmap, "MADV_DONTNEED"):
            self._mapped.madvise(mmap.MADV_DONTNEED)
            self._since_release = 0
        return written


def on_host(tensor: Tensor) -> Tensor:
    """Copy a tensor to the CPU. A view would save its whole storage, and a buffer may change later."""
    return tensor.detach().to("cpu", copy=True)


def plain_data(value: Any, convert: Callable[[Tensor], Tensor] = on_host) -> Any:
    """`value` in the types that `torch.load(weights_only=True)` reads. Tensors go through `convert`."""
    if isinstance(value, np.ndarray) and value.dtype.kind in "biufc":
        return convert(torch.from_numpy(np.array(value, order="C")))
    if isinstance(value, np.ndarray | np.generic):
        return plain_data(value.tolist(), convert)
    if isinstance(value, Tensor):
        return convert(value)
    if value is None or type(value) in (bool, int, float, str, bytes):
        return value
    cls: type = type(value)
    if cls in (list, tuple):
        return cls(plain_data(item, convert) for item in value)
    if nested.kind_of(cls) != "leaf":
        return {plain_data(key): plain_data(child, convert) for key, child in nested.items(value)}
    raise TypeError(
        f"A prediction file cannot store {describe(value)}. Return tensors, arrays, numbers and text from "
        "predict_step, or write the files yourself with a BasePredictionWriter."
    )

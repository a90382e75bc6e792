"""The results that users read: of a step, a batch and an epoch."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Generic, NoReturn, overload

import numpy as np
import torch
from torch import Tensor
from typing_extensions import TypeVar

from ..state import Stage
from . import display
from .columns import Column, as_stack, cat_stacks, find, is_list, padding, read
from .keys import Key, as_path
from .layout import keys_of
from .store import OutputStore, Rows
from .table import Table, as_list

T = TypeVar("T", covariant=True, default=Any)


class FrozenMetrics(dict[str, float]):
    """Values by name that cannot be changed. Being a dict, it can be printed, pickled and dumped as JSON."""

    def _refuse(self, *args: object, **kwargs: object) -> NoReturn:
        raise TypeError("A result's metrics cannot be changed. Use self.log, or make a copy with dict().")

    __setitem__ = __delitem__ = __ior__ = clear = pop = popitem = setdefault = update = _refuse

    def __reduce__(self) -> tuple[type, tuple[dict[str, float]]]:
        return FrozenMetrics, (dict(self),)


@dataclass(frozen=True, eq=False)
class StepResult(Generic[T]):
    """One call of a step. `step[key]` is one field of its output. Indices are 0 where unused."""

    epoch: int
    batch_idx: int
    split_idx: int
    optimizer_idx: int
    dataloader_idx: int
    batch_size: int
    _store: OutputStore = field(repr=False)
    _row: np.void = field(repr=False)

    @property
    def output(self) -> T:
        """What the step returned, as it was then: detached, on the CPU, and without `hiddens`."""
        output: T = self[None]
        return output

    @property
    def loss(self) -> Tensor | None:
        """The step's loss, unscaled, or `None` if its output has none."""
        found = self._store.layouts[self._row["layout"]].find(("loss",))
        loss = None if found is None or found.rest else self["loss"]
        return torch.as_tensor(loss) if isinstance(loss, Tensor | float | np.floating) else None

    def __contains__(self, key: Key) -> bool:
        found = self._store.layouts[self._row["layout"]].find(as_path(key))
        if found is not None and found.rest:
            try:
                self[key]
            except KeyError:
                return False
        return found is not None

    def __iter__(self) -> NoReturn:
        raise TypeError("A StepResult cannot be unpacked. Unpack step.output, or read a field as step[key].")

    def __getitem__(self, key: Key) -> Any:
        return read(self._store, self._row, find(self._store, self._row["layout"], as_path(key)))


class Steps(Sequence[StepResult[T]]):
    """A sequence of steps in run order. Each `StepResult` is built when it is read."""

    def __init__(self, store: OutputStore, rows: Rows, epoch: int) -> None:
        self._store, self._rows, self._epoch = store, rows, epoch

    def __len__(self) -> int:
        return len(self._rows)

    @overload
    def __getitem__(self, index: int) -> StepResult[T]: ...
    @overload
    def __getitem__(self, index: slice) -> Steps[T]: ...
    def __getitem__(self, index: int | slice) -> StepResult[T] | Steps[T]:
        if isinstance(index, slice):
            return Steps(self._store, self._rows[index], self._epoch)
        row = self._rows[index]
        batch_idx, split_idx, optimizer_idx, dataloader_idx, size, *_ = row.item()
        return StepResult(
            self._epoch, batch_idx, split_idx, optimizer_idx, dataloader_idx, size or 1, self._store, row
        )

    def __iter__(self) -> Iterator[StepResult[T]]:
        return (self[index] for index in range(len(self)))

    def __repr__(self) -> str:
        return f"<{len(self)} steps>"


@dataclass(frozen=True)
class BatchResult(Generic[T]):
    """The steps of one batch: one for each split and optimizer."""

    steps: Sequence[StepResult[T]]

    @property
    def loss(self) -> Tensor | None:
        """The mean over splits and the sum over optimizers, or `None` if no step had a loss."""
        losses: dict[int, list[Tensor]] = defaultdict(list)
        for step in self.steps:
            if (loss := step.loss) is not None:
                losses[step.optimizer_idx].append(loss.mean())
        means = [torch.stack(of_splits).mean() for of_splits in losses.values()]
        return torch.stack(means).sum() if means else None


@dataclass(frozen=True, eq=False, repr=False)
class EpochResult(Generic[T]):
    """Every step of one epoch, and its metrics.

    A method's `key` names a field of the output, or a position in a tuple, or is left out for the
    output itself. Dots reach nested fields and attributes, as in `"parts.box"`. Steps that returned
    `None` there are skipped.

    Example:
        >>> def validation_epoch_end(self, result: EpochResult[Out]) -> None:
        ...     self.log("accuracy", (result.cat("predicted") == result.cat("label")).double().mean())
    """

    stage: Stage
    epoch: int
    complete: bool
    """Whether the epoch ran to the end of its data."""
    metrics: Mapping[str, float]
    """The values logged per epoch."""
    _store: OutputStore = field(repr=False)
    _rows: Rows = field(repr=False)

    @property
    def steps(self) -> Sequence[StepResult[T]]:
        """The steps, in run order."""
        return Steps(self._store, self._rows, self.epoch)

    def __len__(self) -> int:
        return len(self._rows)

    def __iter__(self) -> Iterator[StepResult[T]]:
        return iter(self.steps)

    def __getitem__(self, index: object) -> NoReturn:
        raise TypeError(
            f"An EpochResult cannot be indexed, as in result[{index!r}]. Use result.metrics for the logged "
            "values, result.steps for each step's output, or result.cat() for all outputs as one tensor."
        )

    def select(
        self,
        *,
        optimizer_idx: int | None = None,
        split_idx: int | None = None,
        dataloader_idx: int | None = None,
    ) -> EpochResult[T]:
        """The steps of one optimizer, split or loader."""
        rows = self._rows
        wanted = {"optimizer_idx": optimizer_idx, "split_idx": split_idx, "dataloader_idx": dataloader_idx}
        for tag, value in wanted.items():
            if value is not None:
                rows = rows[rows[tag] == value]
        return replace(self, _rows=rows)

    def stack(self, key: Key = None) -> Tensor:
        """The field of every step, along a new first dimension."""
        stacks = [stack for _, stack in self._stacks(key)]
        if len(shapes := {tuple(stack.shape[1:]) for stack in stacks}) > 1:
            raise ValueError(
                f"stack({key!r}) expected one shape in every step, but found {sorted(shapes)[:4]}. "
                "Use cat to join batches of different sizes, or padded."
            )
        return torch.cat(stacks)

    def cat(self, key: Key = None, dim: int = 0, *, pad_value: float | None = None) -> Tensor | Any:
        """The field of every step, joined along `dim`. Scalars make a vector; texts and lists make a list.

        Args:
            pad_value: Pads the other dimensions at their ends, if their sizes differ between steps. It also
                turns lists with a tensor or a list of numbers for each sample into one tensor.
        """
        chunks = [chunk for _, chunk in self._chunks(key)]
        if all(isinstance(chunk, Tensor) for chunk in chunks):
            return cat_stacks(chunks, dim, pad_value)
        items: list[Any] = []
        for chunk in chunks:
            if isinstance(chunk, str | bytes):
                items.append(chunk)
            elif is_list(chunk) and not (key is None and _is_tuple_of_fields(chunk)):
                items.extend(chunk)
            else:
                raise self._type_error(key, "a tensor, a number, a text or a list in every step")
        if dim != 0:
            raise ValueError(f"cat({key!r}) joins lists, which have no dim={dim}. Leave dim out.")
        if pad_value is None:
            return items
        samples = [item[None] if isinstance(item, Tensor) else as_stack(item) for item in items]
        if not samples or any(sample is None for sample in samples):
            raise TypeError(f"cat({key!r}) can pad only lists of tensors or of lists. Leave pad_value out.")
        return cat_stacks([sample[None] for sample in samples if sample is not None], 0, pad_value)

    def table(self, *keys: str | int) -> dict[str, Any]:
        """Columns with one row per sample, in run order, which `pandas.DataFrame` accepts.

        `"index"` holds each sample's position in its dataset or stream, or `None` where that is not known.
        The other columns are the named fields, or else all whose length is the batch's size in every step.
        A column of numbers is a numpy array, and any other is a list.

        Example:
            >>> table = trainer.validate(model, loader).table()
            >>> worst = table["index"][table["losses"].argsort()[::-1][:50]]
        """
        columns = self._table(keys).read()
        return {name: as_list(its) if getattr(its, "ndim", 1) > 1 else its for name, its in columns.items()}

    def _table(self, keys: Sequence[str | int] = ()) -> Table:
        self._check_not_mixed("optimizer_idx", "dataloader_idx", "split_idx")
        table = Table(self._store, self._rows, [as_path(key) for key in keys])
        for key in keys:
            if str(key) not in table.names:
                raise self._no_value_error(key)
        return table

    def padded(self, key: Key = None, pad_value: float = 0) -> Tensor:
        """The field as `[batches, most splits, ...]`, with each ragged dimension padded at its end."""
        column = self._stacks(key)
        rows = self._rows
        starts_batch = np.ones(len(rows), bool)
        starts_batch[1:] = (np.diff(rows["batch_idx"]) != 0) | (np.diff(rows["rank"]) != 0)
        batch_of = np.cumsum(starts_batch) - 1
        split_of = np.arange(len(rows)) - np.flatnonzero(starts_batch)[batch_of]
        shape = [max(sizes) for sizes in zip(*(stack.shape[1:] for _, stack in column), strict=True)]
        shape = [int(batch_of[-1]) + 1, int(split_of.max()) + 1, *shape]
        padded = padding(shape, pad_value, [stack for _, stack in column])
        for span, stack in column:
            padded[(batch_of[span], split_of[span], *map(slice, stack.shape[1:]))] = stack.to(padded.dtype)
        return padded

    def mean(self, key: Key = None) -> float:
        """The field's mean, with each step weighted by its `loss_weight`, or its size times its length."""
        weights = torch.from_numpy(self._rows["weight"].astype(np.float64))
        for span, stack in Column(self._store, self._rows, ("loss_weight",), is_required=False).numbers():
            weights[span] = stack.flatten().double()
        values, counted = torch.zeros_like(weights), torch.zeros_like(weights)
        for span, stack in self._stacks(key):
            if stack.numel():
                values[span] = stack.double().reshape(len(stack), -1).mean(1)
                counted[span] = weights[span]
        return float((values * counted)[counted != 0].sum() / counted.sum())

    def _check_not_mixed(self, *tags: str) -> None:
        for tag in tags:
            if len(self) and (self._rows[tag] != self._rows[tag][0]).any():
                raise ValueError(
                    f"This result mixes the steps of {tag} {np.unique(self._rows[tag]).tolist()}. "
                    f"Call select first, as in result.select({tag}=0)."
                )

    def _chunks(self, key: Key) -> list[tuple[slice, Any]]:
        self._check_not_mixed("optimizer_idx", "dataloader_idx")
        chunks = Column(self._store, self._rows, as_path(key)).chunks()
        if not chunks:
            raise self._no_value_error(key)
        return chunks

    def _stacks(self, key: Key) -> list[tuple[slice, Tensor]]:
        """The field's values, stacked over consecutive steps. Each stack comes with its slice of the rows."""
        stacks = []
        for span, chunk in self._chunks(key):
            if (key is None and type(chunk) is tuple) or (stack := as_stack(chunk)) is None:
                raise self._type_error(key, "a tensor or a number")
            stacks.append((span, stack))
        return stacks

    def _no_value_error(self, key: Key) -> ValueError:
        what = "a value" if key is None else f"a value for {key!r}"
        kept = f" keep_outputs keeps only {self._store.fields.names}." if self._store.fields else ""
        return ValueError(f"None of this result's {len(self)} steps returned {what}.{kept}")

    def _type_error(self, key: Key, expected: str) -> TypeError:
        found = (self._store.layouts[number].find(as_path(key)) for number in np.unique(self._rows["layout"]))
        structure = next(
            (part.structure for part in found if part and part.structure and not part.rest), None
        )
        names = [] if structure is None or structure[0] is list else list(keys_of(structure))
        if key is not None:
            names = [f"{key}.{name}" for name in names]
        remedy = f"Name one of {names[:20]}" if names else "Read result.steps"
        return TypeError(
            f"The {'output' if key is None else f'output[{key!r}]'} is not {expected}. {remedy}."
        )

    def _summary(self) -> display.Summary:
        title = f"EpochResult: {self.stage}, epoch {self.epoch}, {display.counted(len(self), 'step')}"
        fields = display.describe_fields(self._store, self._rows)
        return display.Summary(title + ("" if self.complete else ", cut short"), self.metrics, fields)

    def __repr__(self) -> str:
        return self._summary().text()

    def _repr_html_(self) -> str:
        return self._summary().html()


def _is_tuple_of_fields(value: Any) -> bool:
    return type(value) is tuple and not all(isinstance(item, str) for item in value)

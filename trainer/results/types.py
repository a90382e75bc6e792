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
from ..utils import nested
from ..utils.messages import did_you_mean
from .layout import Key, Kind, Layout, Slot
from .store import OutputStore, Rows, equal_spans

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
        found = self._store.layouts[self._row["layout"]].find("loss")
        loss = None if found is None else self["loss"]
        return torch.as_tensor(loss) if isinstance(loss, Tensor | float | np.floating) else None

    def __contains__(self, key: Key) -> bool:
        return self._store.layouts[self._row["layout"]].find(key) is not None

    def __iter__(self) -> NoReturn:
        raise TypeError("A StepResult cannot be unpacked. Unpack step.output, or read a field as step[key].")

    def __getitem__(self, key: Key) -> Any:
        structure, slots = _find(self._store.layouts[self._row["layout"]], key)
        return nested.unflatten(structure, self._store.leaves(self._row, slots))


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
        batch_idx, split_idx, optimizer_idx, dataloader_idx, batch_size, *_ = row.item()
        return StepResult(
            self._epoch, batch_idx, split_idx, optimizer_idx, dataloader_idx, batch_size, self._store, row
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


@dataclass(frozen=True, eq=False)
class EpochResult(Generic[T]):
    """Every step of one epoch, and its metrics.

    A method's `key` names a field of the output, or a position in a tuple, or is left out for the
    output itself. Steps that returned `None` there are skipped.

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
        stacks = [stack for _, stack in self._column(key)]
        if len(shapes := {tuple(stack.shape[1:]) for stack in stacks}) > 1:
            raise ValueError(
                f"stack({key!r}) expected one shape in every step, but found {sorted(shapes)[:4]}. "
                "Use cat to join batches of different sizes, or padded."
            )
        return torch.cat(stacks)

    def cat(self, key: Key = None, dim: int = 0) -> Tensor:
        """The field of every step, joined along `dim`. Scalars make a vector."""
        tensors = []
        for _, stack in self._column(key):
            axis = dim if dim >= 0 else dim + stack.ndim - 1
            tensors.append(stack if stack.ndim == 1 else stack.movedim(0, axis).flatten(axis, axis + 1))
        return torch.cat(tensors, dim)

    def padded(self, key: Key = None, pad_value: float = 0) -> Tensor:
        """The field as `[batches, most splits, ...]`, with each ragged dimension padded at its end."""
        column = self._column(key)
        rows = self._rows
        starts_batch = np.ones(len(rows), bool)
        starts_batch[1:] = (np.diff(rows["batch_idx"]) != 0) | (np.diff(rows["rank"]) != 0)
        batch_of = np.cumsum(starts_batch) - 1
        split_of = np.arange(len(rows)) - np.flatnonzero(starts_batch)[batch_of]
        shape = [max(sizes) for sizes in zip(*(stack.shape[1:] for _, stack in column), strict=True)]
        dtype = torch.cat([stack.flatten()[:0] for _, stack in column]).dtype
        is_integral = not (dtype.is_floating_point or dtype.is_complex)
        if is_integral and torch.tensor(pad_value).to(dtype).item() != pad_value:
            dtype = torch.int64 if float(pad_value).is_integer() else torch.float64
        padded = torch.full((batch_of[-1] + 1, split_of.max() + 1, *shape), pad_value, dtype=dtype)
        for span, stack in column:
            padded[(batch_of[span], split_of[span], *map(slice, stack.shape[1:]))] = stack.to(dtype)
        return padded

    def mean(self, key: Key = None) -> float:
        """The field's mean, with each step weighted by its `loss_weight`, or its size times its length."""
        weights = torch.from_numpy(self._rows["weight"].astype(np.float64))
        for span, stack in self._stacks("loss_weight", required=False):
            weights[span] = stack.flatten().double()
        values, counted = torch.zeros_like(weights), torch.zeros_like(weights)
        for span, stack in self._column(key):
            if stack.numel():
                values[span] = stack.double().reshape(len(stack), -1).mean(1)
                counted[span] = weights[span]
        return float((values * counted)[counted != 0].sum() / counted.sum())

    def _column(self, key: Key) -> list[tuple[slice, Tensor]]:
        for tag in ("optimizer_idx", "dataloader_idx"):
            if len(self) and (self._rows[tag] != self._rows[tag][0]).any():
                raise ValueError(
                    f"This result mixes the steps of {tag} {np.unique(self._rows[tag]).tolist()}. "
                    f"Call select first, as in result.select({tag}=0)."
                )
        column = list(self._stacks(key, required=True))
        if not column:
            what = "a value" if key is None else f"a value for {key!r}"
            raise ValueError(f"None of this result's {len(self)} steps returned {what}.")
        return column

    def _stacks(self, key: Key, required: bool) -> Iterator[tuple[slice, Tensor]]:
        """The field's values, stacked over consecutive steps. Each stack comes with its slice of the rows."""
        for span in equal_spans(self._rows["layout"]):
            layout = self._store.layouts[self._rows["layout"][span.start]]
            if not required and layout.find(key) is None:
                continue
            structure, slots = _find(layout, key)
            if structure is not None or slots[0].kind is Kind.OBJECT:
                name = "output" if key is None else f"output[{key!r}]"
                has_fields = key is None and layout.keys
                remedy = f"Name one of {list(layout.keys)}" if has_fields else "Read result.steps"
                raise TypeError(f"The {name} is not a tensor or a number. {remedy}.")
            if slots[0].kind is Kind.NONE:
                continue
            start = span.start
            for stack in self._store.tensors(self._rows[span], slots[0]):
                yield slice(start, start + len(stack)), stack
                start += len(stack)


def _find(layout: Layout, key: Key) -> tuple[nested.Structure, list[Slot]]:
    found = layout.find(key)
    if found is None:
        keys = list(layout.keys)
        fields = f"its fields are {keys}" if keys else "it has no fields, so leave the key out"
        raise KeyError(f"The step's output has no {key!r}: {fields}.{did_you_mean(str(key), map(str, keys))}")
    return found

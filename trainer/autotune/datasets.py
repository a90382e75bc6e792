"""Whether a dataset that the user reads in the main process gives the same samples in loader workers."""

import multiprocessing
from itertools import islice
from typing import Any

from torch import Tensor
from torch.utils.data import DataLoader

from ..data.components import category_of, find_components, is_model
from ..data.plain_values import SCALAR_TYPES
from ..utils import nested
from ..utils.copying import can_copy
from ..utils.torch_private import version_of

_MAX_WATCHED = 256  # Components, the outermost first. They are looked at before every batch.


class DatasetWatch:
    """Notices changes to a loader's dataset and `collate_fn`, which would not reach the workers' copies.

    It sees an attribute that is assigned, a container that grows or shrinks, and a tensor that is written to.
    """

    def __init__(self, loader: DataLoader[Any]) -> None:
        self._components = list(find_components((loader.dataset, loader.collate_fn)).values())
        objects = (one for one in self._components if _category(one) in ("object", "module"))
        self._watched = list(islice(objects, _MAX_WATCHED))
        self._marks = self._read_marks()

    def has_changed(self) -> bool:
        """Whether anything has changed since this watch was made."""
        return self._read_marks() != self._marks

    def obstacle(self) -> str | None:
        """Why the loader must not be given workers, if there is a reason. Call it after some batches."""
        start_method = multiprocessing.get_start_method(True) or multiprocessing.get_all_start_methods()[0]
        if start_method != "fork":
            return "they would run the script again, which needs a guard that it may lack"
        if self.has_changed():
            return "the dataset changes during an epoch, and they would each have a copy"
        if any(map(is_model, self._components)):
            return "the dataset holds a model, of which they would each have a copy"
        for value in self._held_values():
            if not can_copy(value):
                return f"the dataset holds a {type(value).__name__}, which they could not safely share"
        return None

    def _held_values(self) -> list[Any]:
        values = [value for one in self._watched for value in nested.attributes(one).values()]
        containers = (one.values() if isinstance(one, dict) else one for one in values if _is_container(one))
        return values + [first for items in containers for first in islice(items, 1)]

    def _read_marks(self) -> list[object]:
        return [_mark(value) for one in self._watched for value in nested.attributes(one).values()]


def _category(value: object) -> str:
    cls: type = type(value)
    return category_of(cls)


def _is_container(value: object) -> bool:
    return _category(value) == "container"


def _mark(value: Any) -> object:
    """A cheap value that changes when `value` does."""
    if type(value) in SCALAR_TYPES:
        return value
    if isinstance(value, Tensor):
        return id(value), value.is_inference() or version_of([value])
    if type(value) is tuple and len(value) <= _MAX_WATCHED:  # Such as a TensorDataset's `tensors`.
        return [_mark(item) for item in value]
    return id(value), len(value) if _is_container(value) else None

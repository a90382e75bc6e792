"""From a batch's indices to the batch, in this process, as a DataLoader without workers would."""

from array import array
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Subset, TensorDataset, default_collate

from ..utils.torch_private import pin
from .batches import Counting
from .search import is_unpatched

Fetch = Callable[[Any], Any]


class Indices(np.ndarray[Any, np.dtype[np.int64]]):
    """A batch's indices as a slice of the epoch's order. Indexing tensors needs no list, and no check."""


def as_sampled(indices: Any) -> Any:
    """A batch's indices as torch's own samplers give them."""
    return indices.tolist() if type(indices) is Indices else indices


def needs_counting(loader: DataLoader[Any]) -> bool:
    """Whether a batch may have another number of samples than it has indices."""
    dataset = loader.dataset
    while type(dataset) is Subset:
        dataset = dataset.dataset
    is_one_for_one = loader.collate_fn is default_collate and not hasattr(dataset, "__getitems__")
    return loader.batch_sampler is not None and not is_one_for_one


def make_fetch(loader: DataLoader[Any]) -> Fetch:
    """The quickest function that gives this loader's batches, through `Counting` if it `needs_counting`."""
    fetch = _index_tensors(loader) or _collate_samples(loader)
    return (lambda indices: pin(fetch(indices))) if loader.pin_memory and torch.cuda.is_available() else fetch


def _collate_samples(loader: DataLoader[Any]) -> Fetch:
    dataset = loader.dataset
    collate = Counting(loader.collate_fn) if needs_counting(loader) else loader.collate_fn
    if loader.batch_sampler is None:
        return lambda index: collate(dataset[index])
    if get_items := getattr(dataset, "__getitems__", None):
        return lambda indices: collate(get_items(as_sampled(indices)))
    return lambda indices: collate([dataset[index] for index in as_sampled(indices)])


def _index_tensors(loader: DataLoader[Any]) -> Fetch | None:
    """One indexing operation per tensor, where that is sure to equal collating the samples."""
    dataset, subsets = loader.dataset, []
    while type(dataset) is Subset and "__getitems__" not in vars(dataset):
        subsets.append((dataset, dataset.dataset))
        dataset = dataset.dataset
    if type(dataset) is not TensorDataset or loader.batch_sampler is None or needs_counting(loader):
        return None
    tensors = dataset.tensors
    if type(tensors) is not tuple or not all(map(_is_plain, tensors)) or not _is_torch_unpatched():
        return None
    sample_by_sample = _collate_samples(loader)

    def checked(indices: Any) -> Tensor | None:
        for subset, parent in subsets:
            if subset.dataset is not parent:
                return None
            within = subset.indices
            indices = [within[index] for index in indices]
        if type(indices) is not list or set(map(type, indices)) != {int} or min(indices) < 0:
            return None
        return torch.frombuffer(array("q", indices), dtype=torch.int64)

    def fetch(indices: Any) -> Any:
        is_ready = type(indices) is Indices and not subsets
        rows = torch.from_numpy(indices) if is_ready else checked(as_sampled(indices))
        if rows is None or dataset.tensors is not tensors:  # A hook may replace them within the epoch.
            return sample_by_sample(indices)
        return [
            tensor.index_select(0, rows if tensor.is_cpu else rows.to(tensor.device, non_blocking=True))
            for tensor in tensors
        ]

    return fetch


def _is_torch_unpatched() -> bool:
    """Whether the datasets' methods, and how `default_collate` treats tuples of tensors, are torch's own."""
    home = default_collate.__globals__
    by_type = home.get("default_collate_fn_map", {})
    return (
        getattr(by_type.get(Tensor), "__globals__", None) is home
        and not any(issubclass(tuple, cls) for cls in by_type)
        and is_unpatched(TensorDataset, "__getitem__")
        and is_unpatched(Subset, "__getitem__", "__getitems__")
    )


def _is_plain(tensor: object) -> bool:
    if type(tensor) is not Tensor or tensor.layout is not torch.strided or tensor.is_nested:
        return False
    return tensor.is_contiguous() and not tensor.requires_grad and not tensor.is_quantized

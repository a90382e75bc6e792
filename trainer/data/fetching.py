"""From a batch's indices to the batch, in this process, as a DataLoader without workers would."""

from array import array
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Subset, TensorDataset, default_collate

from ..torch_private import pin

Fetch = Callable[[Any], Any]


class Indices(np.ndarray[Any, np.dtype[np.int64]]):
    """A batch's indices as a slice of the epoch's order. Indexing tensors needs no list, and no check."""


def as_sampled(indices: Any) -> Any:
    """A batch's indices as torch's own samplers give them."""
    return indices.tolist() if type(indices) is Indices else indices


def make_fetch(loader: DataLoader[Any]) -> Fetch:
    """The quickest function that gives this loader's batches."""
    fetch = _index_tensors(loader) or _collate_samples(loader)
    return (lambda indices: pin(fetch(indices))) if loader.pin_memory and torch.cuda.is_available() else fetch


def _collate_samples(loader: DataLoader[Any]) -> Fetch:
    dataset, collate = loader.dataset, loader.collate_fn
    if loader.batch_sampler is None:
        return lambda index: collate(dataset[index])
    if get_items := getattr(dataset, "__getitems__", None):
        return lambda indices: collate(get_items(as_sampled(indices)))
    return lambda indices: collate([dataset[index] for index in as_sampled(indices)])


def _index_tensors(loader: DataLoader[Any]) -> Fetch | None:
    """One indexing operation per tensor, where that is sure to equal collating the samples."""
    dataset, subsets = loader.dataset, []
    while type(dataset) is Subset:
        subsets.append(dataset.indices)
        dataset = dataset.dataset
    if (
        type(dataset) is not TensorDataset
        or loader.collate_fn is not default_collate
        or not loader.batch_sampler
    ):
        return None
    if not all(_is_plain(tensor) for tensor in dataset.tensors):
        return None
    sample_by_sample = _collate_samples(loader)

    def checked(indices: Any) -> Tensor | None:
        for subset in subsets:
            indices = [subset[index] for index in indices]
        if type(indices) is not list or set(map(type, indices)) != {int} or min(indices) < 0:
            return None
        return torch.frombuffer(array("q", indices), dtype=torch.int64)

    def fetch(indices: Any) -> Any:
        is_ready = type(indices) is Indices and not subsets
        if (rows := torch.from_numpy(indices) if is_ready else checked(as_sampled(indices))) is None:
            return sample_by_sample(indices)
        return [
            tensor.index_select(0, rows if tensor.is_cpu else rows.to(tensor.device, non_blocking=True))
            for tensor in dataset.tensors
        ]

    return fetch


def _is_plain(tensor: object) -> bool:
    if type(tensor) is not Tensor or tensor.layout is not torch.strided or tensor.is_nested:
        return False
    return tensor.is_contiguous() and not tensor.requires_grad and not tensor.is_quantized

"""The base class for a project's data."""

from __future__ import annotations

import inspect
from collections.abc import Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, Final, Self

from torch.utils.data import DataLoader, Dataset, IterableDataset

from .hyperparameters import Hyperparameters
from .module_hooks import DataHooks

if TYPE_CHECKING:
    from ..trainer import Trainer

Datasets = Dataset[Any] | Sequence[Dataset[Any]] | Mapping[str, Dataset[Any]]


class DataModule(Hyperparameters, DataHooks):
    """A project's datasets and loaders, apart from any model. Pass it to the Trainer as `datamodule`.

    Example:
        >>> class Numbers(DataModule):
        ...     def train_dataloader(self):
        ...         return DataLoader(range(100), batch_size=10, shuffle=True)
    """

    trainer: Trainer | None = None
    """The Trainer that is using this data, if any."""

    CHECKPOINT_HYPER_PARAMS_KEY: Final = "datamodule_hyper_parameters"
    CHECKPOINT_HYPER_PARAMS_NAME: Final = "datamodule_hparams_name"

    @classmethod
    def from_datasets(
        cls,
        train_dataset: Datasets | None = None,
        val_dataset: Datasets | None = None,
        test_dataset: Datasets | None = None,
        predict_dataset: Datasets | None = None,
        batch_size: int = 1,
        num_workers: int = 0,
        **datamodule_kwargs: Any,
    ) -> Self:
        """A DataModule with a loader for each dataset given. The training loader shuffles.

        The constructor receives `datamodule_kwargs`, and `batch_size` and `num_workers` if it takes them.
        """
        parameters = inspect.signature(cls).parameters
        takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
        options = {"batch_size": batch_size, "num_workers": num_workers}
        taken = {name: value for name, value in options.items() if takes_any or name in parameters}
        data = cls(**datamodule_kwargs, **taken)
        given = {"train": train_dataset, "val": val_dataset, "test": test_dataset, "predict": predict_dataset}
        for name, datasets in given.items():
            if datasets is not None:
                hook = partial(_loaders, datasets, name == "train", batch_size, num_workers)
                setattr(data, f"{name}_dataloader", hook)
        return data

    def state_dict(self) -> dict[str, Any]:
        """Return the state to store in checkpoints. It is called at every save."""
        return {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Restore what `state_dict` returned. It is called when a checkpoint is loaded."""

    def on_exception(self, exception: BaseException) -> None:
        """Called when an exception ends the run, before it reaches the Trainer's caller."""

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "trainer"}


def _loaders(datasets: Any, shuffle: bool, batch_size: int, num_workers: int) -> Any:
    """A loader for a dataset, or a list or dict of loaders for a list or dict of datasets."""
    loaders_for = partial(_loaders, shuffle=shuffle, batch_size=batch_size, num_workers=num_workers)
    if isinstance(datasets, Mapping) and not isinstance(datasets, Dataset):
        return {name: loaders_for(dataset) for name, dataset in datasets.items()}
    if _holds_datasets(datasets):
        return [loaders_for(dataset) for dataset in datasets]
    shuffle = shuffle and not isinstance(datasets, IterableDataset)
    return DataLoader(datasets, batch_size, shuffle, num_workers=num_workers)


def _holds_datasets(value: Any) -> bool:
    """Whether `value` is a list or dict of datasets, at any depth. A list of samples is itself a dataset."""
    if isinstance(value, Dataset) or not isinstance(value, list | tuple | Mapping):
        return False
    children = value.values() if isinstance(value, Mapping) else value
    return bool(children) and all(isinstance(child, Dataset) or _holds_datasets(child) for child in children)

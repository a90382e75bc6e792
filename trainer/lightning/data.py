"""Hands the loaders that Lightning has requested and checked to Treadle, which iterates and resumes them."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, cast

import torch
from torch.utils.data import DataLoader

from .. import rng
from ..context import RunContext
from ..data.combined import CombinedLoader
from ..data.resumable import Fetched, ResumableLoader
from ..data.sharding import DataSharding
from ..data.stage_loaders import StageLoaders
from ..state import Stage
from .mixins import Mixin, extend


class Loaders(StageLoaders):
    """The loaders of one of Lightning's loops, which keeps them in its `CombinedLoader`."""

    def __init__(self, trainer: Any, loop: Any, stage: Stage, context: RunContext) -> None:
        name, settings = stage.data_name, context.settings.data
        super().__init__(name, self._request, settings, context.progress, context.strategy, is_optional=True)
        self._trainer, self._loop, self._stage = trainer, loop, stage
        self._combined: Any = None
        self.is_zipped = False
        """Whether a batch is a list with one batch of each loader, which `nest` must put into shape."""
        self.fetcher: Any = None
        """What feeds a step that takes `dataloader_iter`."""

    def _make_loaders(self) -> None:
        """As in Lightning, the hook draws from this rank's global RNG. Only a resume gives it a copy."""
        self._get = self._request
        if self._creation is None:
            self._creation = {"epoch": self._progress.epoch, "rng": rng.capture(rng.HOST_RNGS)}
            loaders = self._request()
            self._get = lambda: loaders
        super()._make_loaders()

    def _wrap(self, loader: Any, sharding: DataSharding, saved_kind: Any) -> ResumableLoader:
        """Lightning has divided the data already, so the ranks share no order."""
        wrapped = super()._wrap(loader, replace(sharding, shared_rng=None), saved_kind)
        extend(wrapped, _SetsEpochOfSamplers)
        return wrapped

    def _wrap_loaders(self) -> None:
        super()._wrap_loaders()
        for loader in self.loaders if self._name != "train" else ():
            extend(loader.resumable, _KeepsNone)

    def _request(self) -> Any:
        trainer, loop, name = self._trainer, self._loop, self._name
        self._set_up_data()
        combined = self._combined = loop._combined_loader
        lengths = [loop.max_batches] if name == "train" else loop.max_batches
        if combined is None or not any(lengths):
            return None
        limit = lengths[0] if name == "train" else getattr(trainer, f"limit_{name}_batches")
        self._settings.limits[name] = 1.0 if limit == math.inf else limit

        if name == "train" and self._progress.epoch and not (loop.is_resuming or loop.epoch_loop.restarting):
            _draw_base_seeds(combined.flattened)

        lightning = trainer._lightning
        stage = lightning.trainer.states.RunningStage(self._stage.value)
        fetcher = lightning.loops.utilities._select_data_fetcher(trainer, stage)
        if isinstance(fetcher, lightning.loops.fetchers._DataLoaderIterDataFetcher):
            if name != "train":
                combined.limits = lengths
            fetcher.setup(combined)
            self.fetcher = loop._data_fetcher = fetcher
            self._settings.limits[name] = 1.0
            return _Iterators(fetcher)
        if name == "predict" and combined._mode != "sequential":
            raise ValueError(
                '`trainer.predict()` only supports the `CombinedLoader(mode="sequential")` mode.'
            )
        is_single = combined.flattened[0] is combined.iterables
        self.is_zipped = not is_single and combined._mode != "sequential"
        return combined.iterables if is_single else CombinedLoader(list(combined.flattened), combined._mode)

    def _split(self, loaders: Any) -> dict[str, Any]:
        """Lightning has told the loaders apart already, by a rule of its own for lists."""
        if isinstance(loaders, CombinedLoader) and loaders.mode == "sequential" and self._name != "train":
            return {f"dataloader_idx_{index}": loader for index, loader in enumerate(loaders.iterables)}
        return super()._split(loaders)

    def _set_up_data(self) -> None:
        """Have Lightning call the loader hook. A resume needs reloaded loaders as of their epoch."""
        counts = self._trainer.fit_loop.epoch_progress.current
        epoch = counts.completed
        if self._trainer.reload_dataloaders_every_n_epochs:
            counts.completed = self._progress.epoch
        try:
            self._loop.setup_data()
        finally:
            counts.completed = epoch

    def has_none_after(self, batch_idx: int) -> bool:
        """Whether the training loader ends after this batch. The next one is fetched early to find out."""
        loader = self.loaders[0]
        if not loader.resumable.is_open:
            return False
        extend(loader.resumable, _LookingAhead)
        if cast(_LookingAhead, loader.resumable).peek() is None:
            return True
        loader._fetched_at = batch_idx + 1  # It is fetched and not counted, so a resume fetches it again.
        return False

    def _is_reload_due(self, epoch: int) -> bool:
        was_replaced = self._loop._combined_loader is not self._combined  # The Tuner does that.
        return was_replaced or bool(getattr(self._loop, f"_should_reload_{self._name}_dl"))

    def nest(self, batches: list[Any]) -> Any:
        """Nest one batch of each loader as the user has nested the loaders."""
        unflatten = self._trainer._lightning.utilities.combined_loader.tree_unflatten
        return unflatten(batches, self._combined._spec)


class NoneBatch:
    """Stands for a batch that is `None` on its way to an evaluation step, since Treadle would skip that."""


class _KeepsNone(Mixin):
    def next(self) -> Any:
        fetched = super().next()
        return (NoneBatch, 1) if fetched is not None and fetched[0] is None else fetched


class _SetsEpochOfSamplers(Mixin):
    """A `ResumableLoader` that calls `set_epoch` where Lightning does, and so not on datasets."""

    def _set_epoch_targets(self) -> dict[str, Any]:
        sampler = getattr(self.user_loader, "sampler", None)
        batched = getattr(getattr(self.user_loader, "batch_sampler", None), "sampler", None)
        found = {".sampler": sampler, ".batch_sampler.sampler": None if batched is sampler else batched}
        return {path: one for path, one in found.items() if callable(getattr(one, "set_epoch", None))}


class _LookingAhead(Mixin):
    """A `ResumableLoader` that can fetch one batch early."""

    _ahead: tuple[Fetched | None, ...] = ()

    def peek(self) -> Fetched | None:
        self._ahead = self._ahead or (super().next(),)
        return self._ahead[0]

    def next(self) -> Any:
        ahead, self._ahead = self._ahead, ()
        return ahead[0] if ahead else super().next()

    def close(self, final: bool = False) -> None:
        self._ahead = ()
        super().close(final)


def _draw_base_seeds(loaders: list[Any]) -> None:
    """Lightning opens new loaders twice after the first epoch. The same draws give the same weights."""
    for loader in loaders:
        if isinstance(loader, DataLoader):
            torch.empty((), dtype=torch.int64).random_(generator=loader.generator)


class _Iterators:
    """The loader of a step that fetches its own batches. It gives the same iterator until that runs out."""

    def __init__(self, fetcher: Any) -> None:
        self._fetch: Callable[[], Any] = lambda: fetcher  # Hidden from the search for state within a loader.

    def __iter__(self) -> Iterator[Any]:
        fetcher = iter(self._fetch())
        while not fetcher.done:
            yield next(fetcher)

"""`autotune` within the real fit: it starts the search, and applies and saves the result."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, replace
from types import TracebackType
from typing import Any, TypedDict

import torch

from .. import rng
from ..context import RunContext
from ..data.limited import LimitedLoader
from ..data.map_style import MapStyleLoader
from ..data.workers import WorkerOptions
from ..loops.steps import Call
from ..optimization.base import Updates
from ..state import Stage
from ..utils.messages import notice
from .datasets import DatasetWatch
from .observation import BATCHES_TO_RECORD, Observation
from .search import Search
from .tuning import TunedStep, Tuning, usual_step

_SHARE_OF_THE_RUN = 0.1
_MAX_SECONDS = 600
_FEWEST_TRIALS, _ENOUGH_TRIALS = 2, 10
_WARM_UP_SECONDS = 0.25  # A small model's first steps are much slower than its later ones.


class AutotunerState(TypedDict):
    """What a checkpoint stores of a search's result."""

    tuning: dict[str, Any]
    worker_seed: int
    machine: list[Any]


class Autotuner:
    """One fit's tuning. The loop calls `before_batch`, and checkpoints call `state_dict`."""

    def __init__(self, context: RunContext) -> None:
        self._context = context
        context.compile_step = self._prepare_step
        self._step: TunedStep | None = None
        self._transfers: list[Any] = []
        self._observed: Observation | None = None
        self._next_review = BATCHES_TO_RECORD  # The batch at which to consider a search.
        self._has_chosen = False
        self._is_over = False  # Whether the search is done, or will not take place.
        self._worker_seed = 0
        self._watch: DatasetWatch | None = None
        self._torch_settings = ExitStack()
        strategy = context.strategy
        self._machine = [strategy.root_device.type, strategy.world_size, torch.get_num_threads()]

    @property
    def tuning(self) -> Tuning | None:
        """What is in use, or `None` if nothing has been chosen."""
        return self._step.tuning if self._step and self._has_chosen else None

    def _prepare_step(
        self, call: Call, updates: Updates, stage: Stage, context: RunContext
    ) -> tuple[Call, Updates]:
        usual = usual_step(call, updates, stage, context)
        if stage is not Stage.TRAINING:
            return usual
        self._step = TunedStep(call, updates, context, usual)
        return Call(self._step.run), self._step

    def attach(self, transfers: list[Any]) -> None:
        """Take the functions through which each training batch passes, in order to record the first ones."""
        self._transfers = transfers

    def before_batch(self, loader: LimitedLoader) -> None:
        """Called on all ranks before each training batch is fetched."""
        if not self._is_over:
            self._observe(loader)
        if self._step and self._step.tuning.workers and isinstance(loader.resumable, MapStyleLoader):
            self._keep_workers(self._step.tuning, loader.resumable, is_new_epoch=loader.position == 0)

    def _observe(self, loader: LimitedLoader) -> None:
        context = self._context
        observed = self._observed = self._observed or Observation(context, loader, self._transfers)
        observed.before_batch(loader)
        if observed.count < self._next_review or context.progress.batches_in_window:
            return
        if loader.position == 0 and loader.length > 1:  # No batch of this epoch's data has been recorded yet.
            return
        self._next_review = math.ceil(observed.count * 1.5)
        of_ranks = context.strategy.gather_objects((*observed.pace(), observed.seconds))
        step, wait, seconds_so_far = map(max, zip(*of_ranks, strict=True))
        if seconds_so_far < _WARM_UP_SECONDS:
            return
        seconds_left = min(context.strategy.gather_objects(self._seconds_left(step + wait)))
        # A run of unknown length is expected to last as long again, and so must first last long enough.
        expected = seconds_left if seconds_left < math.inf else seconds_so_far
        search = Search(context, observed, (step, wait), min(_SHARE_OF_THE_RUN * expected, _MAX_SECONDS))
        if seconds_left == math.inf and not search.has_time_for(_ENOUGH_TRIALS):
            return
        observed.close()
        self._observed, self._is_over = None, True
        if not search.has_time_for(_FEWEST_TRIALS):
            notice(f"autotune: the remaining {expected:.3g} s of training are too short to gain from trials.")
            return
        with context.stopwatch.on("setup"):
            tuning = search.run()
        if tuning is not None:  # Otherwise a resume searches again.
            self._use(tuning, rng.derive_seed(rng.capture(["torch"])["torch"]))

    def _seconds_left(self, seconds_per_batch: float) -> float:
        context = self._context
        steps = context.trainer.estimated_stepping_batches - context.progress.global_step
        by_steps = steps * context.settings.updates.accumulate * seconds_per_batch
        if context.settings.limits.max_seconds < math.inf:
            return min(by_steps, context.trainer.estimated_seconds_left)
        return by_steps

    def _use(self, tuning: Tuning, worker_seed: int) -> None:
        assert self._step is not None
        self._has_chosen = self._is_over = True
        self._worker_seed = worker_seed
        self._step.use(tuning)
        self._torch_settings.enter_context(tuning.torch_settings())

    def _keep_workers(self, tuning: Tuning, loader: MapStyleLoader, is_new_epoch: bool) -> None:
        """Give the loader its workers. If the user gave it none, take them away once its dataset changes."""
        assert self._step is not None and tuning.workers
        if not loader.user_loader.num_workers:
            if not loader.is_length_exact:  # `train_dataloader` has been called again, with another sampler.
                return
            if self._watch is None or is_new_epoch:
                self._watch = DatasetWatch(loader.user_loader)
            elif self._watch.has_changed():
                notice("autotune stops its loader workers, since the dataset has changed during an epoch.")
                self._step.tuning = replace(tuning, workers=None, prefetch_factor=None)
                loader.use_workers(None)
                return
        prefetch_factor = tuning.prefetch_factor or loader.user_loader.prefetch_factor
        loader.use_workers(WorkerOptions(tuning.workers, prefetch_factor, self._worker_seed))

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Run a validation with torch's own settings. No trial has shown that the tuning suits it."""
        self._torch_settings.close()
        yield
        self._torch_settings.enter_context((self.tuning or Tuning()).torch_settings())

    def close(self, _kind: object, error: BaseException | None, _traceback: TracebackType | None) -> None:
        """Restore torch's settings. An error is told of the tuning, which may be its cause."""
        self._torch_settings.close()
        if isinstance(error, Exception) and self.tuning not in (None, Tuning()):
            error.add_note(f"autotune had chosen {self.tuning}. To rule that out, pass autotune=False.")

    def state_dict(self) -> AutotunerState | None:
        """The choice, if there is one yet."""
        if self.tuning is None:
            return None
        return {"tuning": asdict(self.tuning), "worker_seed": self._worker_seed, "machine": self._machine}

    def load_state_dict(self, state: AutotunerState) -> None:
        """Use a stored choice, unless it was made for another device or number of ranks or threads."""
        if all(self._context.strategy.gather_objects(list(state["machine"]) == self._machine)):
            self._use(Tuning(**state["tuning"]), state["worker_seed"])
            notice(f"autotune: going on with its earlier choice, {self.tuning}.")
        else:
            notice("autotune will search again on this hardware, so the resume is not exact.")

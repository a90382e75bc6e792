"""Which candidates `autotune` tries, in which order, and for how long. All ranks search together."""

import math
import os
from dataclasses import replace
from time import perf_counter
from typing import Any

import torch

from ..accelerator import DeviceError
from ..context import RunContext
from ..core.module import Module
from ..data.map_style import MapStyleLoader
from ..utils.messages import notice, printable
from .agreement import StepValues, epsilon_of, tolerance
from .layout import has_convolutions
from .observation import Observation
from .trial import ROUNDS, IdleModule, Trial, TrialError
from .tuning import Tuning

_FASTER = 0.97  # A candidate must take less than this share of the best time.
_CLEARLY_FASTER = 0.85  # Between the two, both are timed again.
_SECONDS_PER_ROUND = 0.1  # Longer rounds would tell no more.
_SET_UP_SECONDS = 0.02  # Of a trial's fit.
_SLOW_DATA_SHARE, _SLOW_DATA_SECONDS = 0.1, 3e-4  # Below either, workers cost more than they save.
_MIN_WORKER_LIMIT = 8  # Workers that wait for a disk or a network need no core of their own.
_BUSY_SECONDS_PER_THREAD = 0.03  # A longer step has enough work for all of its threads.
_LAUNCH_BOUND_SECONDS = 0.02  # A longer step spends too little time in Python for `compile="static"` to help.
_COMPILE_SECONDS, _COMPILE_SECONDS_PER_LAYER = 20, 0.5  # Compiling cannot be cut short, so it is estimated.


class Search:
    """Changes one setting at a time, and keeps each change that is faster and gives the same step.

    Args:
        pace: The seconds of a real batch's step, and of its wait for data, on the slowest rank.
        budget: The seconds that the search may take. No trial begins that is expected to pass them.
    """

    def __init__(
        self, context: RunContext, observed: Observation, pace: tuple[float, float], budget: float
    ) -> None:
        self._context, self._observed, self._budget = context, observed, budget
        self._step_seconds, self._wait_seconds = pace
        self._module: Module = context.module
        self._began = perf_counter()
        self._spent = 0.0  # On the slowest rank, so that all decide alike.
        seconds_per_round = min(_SECONDS_PER_ROUND, budget / 40)
        self._steps_per_round = math.ceil(seconds_per_round / sum(pace))
        self._trial_seconds = _SET_UP_SECONDS + (1 + ROUNDS * self._steps_per_round) * self._step_seconds
        self._seconds: dict[Tuning, float] = {}  # For a batch, with its data. It is infinite after a failure.
        self._plain: StepValues | None = None
        self._rounding_error: float | None = None
        self._best = Tuning()
        self._is_interrupted = False

    def has_time_for(self, trials: int) -> bool:
        """Whether the budget covers this many trials of the plain step."""
        return self._can_afford(*[Tuning()] * trials)

    def run(self) -> Tuning | None:
        """Return the best tuning, or `None` if a signal stops the fit meanwhile. Each trial prints a line."""
        notice(f"autotune: trying ways to run the step, for up to {self._budget:.3g} s.")
        is_step_tunable = self._time_plain_step()
        if self._seconds[Tuning()] < math.inf:
            self._tune_workers()
            if is_step_tunable:
                self._tune_step()
        if self._is_interrupted:
            return None
        gain = self._seconds[Tuning()] / self._seconds[self._best]
        outcome = f"{self._best}, {gain:.2f}x as fast" if self._best != Tuning() else "nothing was faster"
        notice(f"autotune: {outcome}. Tuning took {self._spent:.3g} s.")
        return self._best

    # The candidates.

    def _time_plain_step(self) -> bool:
        """Time the baseline. Returns False if the module cannot be tried, and an idle one stands in."""
        # FSDP and synchronised batch norm tie the layers to the other ranks.
        is_tied_to_ranks = getattr(self._context.strategy, "backward_has_collectives", False)
        if not is_tied_to_ranks and self._time(Tuning()) < math.inf:
            return True
        if self._is_interrupted:
            return False
        notice("autotune: a copy of this module cannot train on its own, so only the loader is tuned.")
        self._module, self._plain = IdleModule(), None
        self._seconds.clear()
        self._time(Tuning())
        return False

    def _tune_workers(self) -> None:
        wait, step = self._wait_seconds, self._step_seconds
        if wait < max(_SLOW_DATA_SECONDS, _SLOW_DATA_SHARE * (wait + step)):
            return
        if obstacle := next(filter(None, self._agree(self._obstacle_to_workers())), None):
            notice(f"autotune: the loader's workers stay as they are, since {obstacle}.")
            return
        cores = min(self._agree(_cores())) // self._context.trainer.num_devices or 1
        own = self._observed.loader.resumable.user_loader.num_workers
        workers = 2 * own or min(math.ceil(wait / step), cores)
        threads, free_cores = self._threads(), max(cores - workers, 1)
        if self._context.strategy.root_device.type == "cpu" and free_cores < threads:
            self._try(workers=workers, threads=free_cores)
        self._try(workers=workers, threads=None)
        if self._best.workers:
            while 2 * workers <= max(cores, _MIN_WORKER_LIMIT) and self._try(workers=2 * workers):
                workers *= 2
            self._try(prefetch_factor=4)

    def _obstacle_to_workers(self) -> str | None:
        loader, watch = self._observed.loader.resumable, self._observed.watch
        if not isinstance(loader, MapStyleLoader) or watch is None or not self._observed.indices:
            return "only those of a single map-style DataLoader can be changed safely"
        if loader.user_loader.num_workers:
            return None
        if not loader.is_length_exact:
            return "they would read ahead of a sampler that is not torch's, and may follow the training"
        return watch.obstacle()

    def _tune_step(self) -> None:
        context, settings = self._context, self._context.settings.torch
        has_one_shape = all(self._agree(self._observed.has_one_shape))
        if has_convolutions(context.module):
            if not settings.compile:  # The compiler chooses its own layout.
                self._try(channels_last=True)
            if has_one_shape and self._may_benchmark_cudnn():
                self._try(cudnn_benchmark=True)
        while context.strategy.root_device.type == "cpu" and (threads := self._threads()) > 1:
            if self._step_seconds > threads * _BUSY_SECONDS_PER_THREAD or not self._try(threads=threads // 2):
                break
        if has_one_shape and not settings.compile:
            is_static_faster = self._may_compile_static() and self._try(compile="static", channels_last=False)
            if not is_static_faster:
                self._try(compile=True, channels_last=False)

    def _may_benchmark_cudnn(self) -> bool:
        """Whether the fit is on CUDA, and the user has set neither the benchmark nor determinism."""
        is_set = self._context.settings.torch.benchmark is not None or torch.backends.cudnn.benchmark
        is_deterministic = torch.are_deterministic_algorithms_enabled() or torch.backends.cudnn.deterministic
        return self._context.strategy.root_device.type == "cuda" and not is_set and not is_deterministic

    def _may_compile_static(self) -> bool:
        """Whether the step is short, and the real fit's callbacks and settings allow `compile="static"`."""
        if self._step_seconds > _LAUNCH_BOUND_SECONDS or self._context.settings.updates.accumulate > 1:
            return False
        if not self._can_afford(Tuning(compile="static")):
            return False
        from ..compile.checks import check_run  # It imports torch's compiler, which is slow.
        from ..compile.refusal import Refusal

        try:
            check_run(self._context)
        except Refusal:
            return False
        return True

    def _threads(self) -> int:
        return self._best.threads or min(self._agree(torch.get_num_threads()))

    # Judging one candidate.

    def _try(self, **changes: Any) -> bool:
        """Make these changes to the best tuning if that is faster, and return whether it was."""
        best, candidate = self._best, replace(self._best, **changes)
        if candidate in self._seconds or not self._can_afford(candidate):
            return False
        share = self._time(candidate) / self._seconds[best]
        if _CLEARLY_FASTER < share < _FASTER and self._can_afford(best, candidate):
            best_seconds = self._time(best)
            share = self._time(candidate) / best_seconds
        if share < _FASTER:
            self._best = candidate
        return share < _FASTER

    def _can_afford(self, *tunings: Tuning) -> bool:
        needed = sum(map(self._expected_seconds, tunings))
        return self._spent + needed <= self._budget and not self._is_interrupted

    def _expected_seconds(self, tuning: Tuning) -> float:
        seconds = self._trial_seconds
        if tuning.workers:
            steps = 2 + ROUNDS * max(self._steps_per_round, tuning.workers)
            seconds += steps * (self._step_seconds + self._wait_seconds / 2)
        if tuning.compile or self._context.settings.torch.compile:
            seconds += _COMPILE_SECONDS + _COMPILE_SECONDS_PER_LAYER * len(list(self._module.modules()))
        return seconds

    def _time(self, tuning: Tuning) -> float:
        """Run a trial, and return the least time that this tuning has had on the slowest rank."""
        if tuning.compile:
            notice(f"autotune: compiling, for {tuning}.")
        seconds, problem = math.inf, ""
        try:
            seconds = self._run_trial(tuning)
        except DeviceError:  # The real fit could not go on either.
            raise
        except Exception as error:  # A candidate may fail in any way: out of memory, or with no compiler.
            text = printable(str(error).strip().partition("\n")[0])
            problem = text if isinstance(error, TrialError) else f"{type(error).__name__}: {text}"
        own = seconds, problem, perf_counter() - self._began, bool(self._context.state.signal)
        seconds, problem, self._spent, self._is_interrupted = map(max, zip(*self._agree(own), strict=True))
        self._seconds[tuning] = math.inf if problem else min(seconds, self._seconds.get(tuning, math.inf))
        outcome = f"passed over ({problem})" if problem else f"{seconds * 1e3:.3g} ms a batch"
        notice(f"autotune:   {tuning}: {outcome}")
        return self._seconds[tuning]

    def _run_trial(self, tuning: Tuning) -> float:
        trial = Trial(self._context, self._observed, tuning, self._steps_per_round)
        result = trial.run(self._module)
        if self._plain is None:
            self._plain = result.values
        elif not self._is_rounding(difference := self._plain.difference(result.values)):
            raise TrialError(f"its loss or gradients differ by {difference:.2g} of their size")
        return result.seconds if trial.has_workers else result.seconds + self._wait_seconds

    def _is_rounding(self, difference: float) -> bool:
        assert self._plain is not None
        epsilon = epsilon_of(self._context)
        if difference > tolerance(epsilon) and self._rounding_error is None:
            jittered = Trial(self._context, self._observed, Tuning(), 1).run_jittered(self._module)
            self._rounding_error = self._plain.difference(jittered)
        return difference <= tolerance(epsilon, self._rounding_error or 0)

    def _agree(self, value: Any) -> list[Any]:
        return self._context.strategy.gather_objects(value)


def _cores() -> int:
    """The cores that this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1

"""A trial: a few timed steps under one `Tuning`, in a fit of its own on a copy of the module.

Every step runs on the recorded batch. If the candidate has loader workers, they read real batches meanwhile,
and each step waits for one of those. The real module, optimizers, callbacks and loggers take no part.
"""

import gc
import io
import multiprocessing.queues
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, redirect_stdout
from dataclasses import dataclass, field
from itertools import cycle, islice, pairwise
from time import perf_counter
from types import MethodType
from typing import Any

from torch.utils.data import DataLoader

from treadle.loggers.logger import NullLogger

from .. import rng
from ..accelerator import accelerator_for
from ..checkpoint.resume.snapshot import digest
from ..context import RunContext
from ..core.callback import Callback
from ..core.module import Module
from ..core.module_hooks import DataHooks, EventHooks
from ..data.workers import WorkerInit, WorkerOptions, share_temporary_folder
from ..distributed import Strategy
from ..distributed.communicator import Communicator
from ..loops.fit_run import FitRun
from ..loops.steps import Call
from ..optimization.base import Updates
from ..optimization.checkpointing.options import OptionsSnapshot
from ..optimization.wrappers import parameters_of
from ..state import Stage, TrainerFn
from ..trainer import Trainer
from ..utils.copying import deep_copy, shared_with_copy
from ..utils.messages import silenced
from ..utils.signals import stop_signals_blocked
from ..utils.torch_private import copy_loader, on_each_collective, stop_workers
from .agreement import StepValues, epsilon_of, jitter
from .observation import Observation
from .tuning import TunedStep, Tuning, usual_step

ROUNDS = 3
"""A trial takes one step to warm up, and then this many timed rounds of steps."""
_LARGE_MODEL_BYTES = 2**24
_SAFE_LOSS_SCALE = 256.0  # At its first scale, fp16 overflows on purpose, and leaves no gradients to compare.

# These hooks shape the gradients, and so run in a trial. The others may save files or change the data.
_HOOKS_OF_AN_UPDATE = {
    *("on_before_zero_grad", "on_before_backward", "on_after_backward", "on_before_optimizer_step"),
}
_SKIPPED_HOOKS = {
    *(name for hooks in (DataHooks, EventHooks) for name, value in vars(hooks).items() if callable(value)),
    *("configure_model", "configure_callbacks", "training_epoch_end"),
} - _HOOKS_OF_AN_UPDATE
_KEPT_ARGUMENTS = ("precision", "gradient_clip_val", "gradient_clip_algorithm", "detect_anomaly")


@dataclass
class TrialResult:
    """What a trial measured."""

    seconds: float = 0
    """The time of one step. With loader workers, that includes the wait for them."""
    values: StepValues = field(default_factory=StepValues)
    """Those of the first step."""


class TrialError(Exception):
    """A candidate ran, but cannot be used. The text is shown to the user."""


class IdleModule(Module):
    """Stands in for a module that cannot be tried, so that its loader can still be tuned."""

    def training_step(self, batch: Any) -> None:
        """Take the batch, and do nothing."""

    def configure_optimizers(self) -> None:
        """There is nothing to train."""


class Trial(Callback):
    """One trial, and the callback that times its fit.

    Args:
        context: The real fit's.
        steps_per_round: With workers it is rounded up, since they deliver their batches in turn.
    """

    def __init__(
        self, context: RunContext, observed: Observation, tuning: Tuning, steps_per_round: int
    ) -> None:
        self._context, self._observed, self._tuning = context, observed, tuning
        self._user_loader = observed.loader.resumable.user_loader
        self._own_workers = self._user_loader.num_workers if observed.indices else 0
        self._workers = tuning.workers or self._own_workers
        self._steps_per_round = steps_per_round + -steps_per_round % (self._workers or 1)
        self._steps = 1 + ROUNDS * self._steps_per_round
        self._fetched: Iterator[Any] | None = None
        self._start_up_seconds = 0.0  # Of the workers.
        self._times: list[float] = []
        self._first_step = ExitStack()  # It is closed when that step ends.
        self._result = TrialResult()

    @property
    def has_workers(self) -> bool:
        """Whether the measured time includes the wait for data."""
        return self._workers > 0

    def run(self, original: Module) -> TrialResult:
        """Time the steps of a copy of the module."""
        self._fit(original, is_jittered=False)
        if len(self._times) <= ROUNDS:
            raise TrialError("its steps were cut short")
        rounds = [(end - start) / self._steps_per_round for start, end in pairwise(self._times)]
        # Other programs can only add time, so the least is the best estimate. But workers come in bursts.
        self._result.seconds = sum(rounds) / ROUNDS if self._workers else min(rounds)
        if self._workers and not self._user_loader.persistent_workers:
            self._result.seconds += self._start_up_seconds / self._observed.loader.length
        return self._result

    def run_jittered(self, original: Module) -> StepValues:
        """The first step of a copy whose weights differ in their last digits."""
        self._steps, self._workers = 1, 0
        self._fit(original, is_jittered=True)
        return self._result.values

    def _fit(self, original: Module, is_jittered: bool) -> None:
        with ExitStack() as stack:
            for manager in (rng.preserved(), silenced(), warnings.catch_warnings(action="ignore")):
                stack.enter_context(manager)
            stack.enter_context(redirect_stdout(io.StringIO()))
            stack.enter_context(self._tuning.torch_settings())
            if sum(parameter.nbytes for parameter in original.parameters()) > _LARGE_MODEL_BYTES:
                gc.collect()  # The last trial's copy is part of a cycle.
            stack.enter_context(self._first_step)
            # `configure_optimizers` may put a new scheduler on a real optimizer that it finds elsewhere.
            stack.callback(OptionsSnapshot(self._context.optimizer_config).restore)
            module = _independent_copy(original)
            for name in _SKIPPED_HOOKS:
                vars(module)[name] = MethodType(getattr(Module, name), module)
            vars(module)["transfer_batch_to_device"] = self._next_batch
            if is_jittered:
                jitter(module, epsilon_of(self._context))
            if self._workers:
                self._start_workers(stack)
            _TrialTrainer(self._context, self).try_out(module, self._tuning, self._steps)

    def _start_workers(self, stack: ExitStack) -> None:
        """Have workers read the recorded indices over and over. This process reads nothing."""
        loader: DataLoader[Any] = self._user_loader
        options = WorkerOptions(self._workers, self._tuning.prefetch_factor or loader.prefetch_factor)
        enough = self._steps + 8 * self._workers  # They must stay as busy as in the middle of an epoch.
        indices = list(islice(cycle(self._observed.indices), enough))
        changes = options.loader_attributes() | {
            "sampler" if loader.batch_sampler is None else "batch_sampler": indices,
            "worker_init_fn": WorkerInit(loader.worker_init_fn),
            "persistent_workers": False,
            "generator": None,
            "in_order": True,
        }
        began = perf_counter()
        share_temporary_folder()
        with stop_signals_blocked(), rng.preserved():
            self._fetched = iter(copy_loader(loader, **changes))
        stack.callback(stop_workers, self._fetched)
        self._start_up_seconds = perf_counter() - began

    def _next_batch(self, batch_idx: int, *_: object) -> Any:
        observed = self._observed
        if self._fetched is not None:
            batch = next(self._fetched)
            is_comparable = not self._own_workers and not observed.loader.draws_in_each_fetch
            if is_comparable and digest(batch) != observed.digests[batch_idx % len(observed.digests)]:
                raise TrialError("the workers gave other batches than this process")
        return deep_copy(observed.batch)  # A step may change its batch in place.

    def on_train_start(self, trainer: Trainer, pl_module: Module) -> None:
        """Check that the copy is what trains, and prepare to see its gradients."""
        real = self._context.optimizer_config.optimizers
        real_ids = {id(parameter) for optimizer in real for parameter in parameters_of(optimizer)}
        for optimizer in trainer.optimizers:
            if not real_ids.isdisjoint(map(id, parameters_of(optimizer))):
                raise TrialError("the optimizers hold parameters from outside the module")
            if not pl_module.automatic_optimization:  # The step may clear the gradients before it returns.
                note = self._result.values.note_gradients
                hook = optimizer.register_step_pre_hook(lambda *_: note(pl_module))  # noqa: B023
                self._first_step.enter_context(hook)
        if self._context.strategy.world_size > 1 and self._tuning == Tuning():
            self._first_step.enter_context(on_each_collective(_refuse_collective))
        if trainer.scaler is not None:
            trainer.scaler.load_state_dict(trainer.scaler.state_dict() | {"scale": _SAFE_LOSS_SCALE})

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: Module, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        """Keep the first step's values, and read the clock after each round."""
        if batch_idx == 0:
            self._first_step.close()
            loss = trainer.last_batch.loss
            self._result.values.loss = None if loss is None else float(loss)
            self._result.values.note_gradients(pl_module)
        if batch_idx % self._steps_per_round == 0:
            accelerator_for(trainer.strategy.root_device).synchronize()
            self._times.append(perf_counter())
        if batch_idx + 1 == self._steps or self._context.state.signal:
            trainer.terminate()


def _independent_copy(module: Module) -> Module:
    for shared in shared_with_copy(module):
        if isinstance(shared, Iterator | multiprocessing.queues.Queue):  # An open file is an iterator too.
            raise TrialError(f"the module holds a {type(shared).__name__}, which its copy would use as well")
    return deep_copy(module)


def _refuse_collective() -> None:
    """The ranks' trials can differ in length, so one would wait for the others forever."""
    raise TrialError("the step exchanges tensors with the other ranks")


def _of_the_real_fit(name: str, is_data: bool = False) -> Any:
    def read(trainer: "_TrialTrainer") -> Any:
        epoch = trainer._latest_run().running_epoch if is_data else None
        if epoch is not None and epoch.before_batch is not None:  # A step may draw from it, or change it.
            raise TrialError(f"the step uses trainer.{name}")
        return getattr(trainer.real.trainer, name)

    return property(read)


class _TrialTrainer(Trainer):
    """Trains on the real fit's device alone, writes nothing, and leaves signals to the real fit."""

    # `configure_optimizers` or a step may read these.
    datamodule = _of_the_real_fit("datamodule", is_data=True)
    estimated_stepping_batches = _of_the_real_fit("estimated_stepping_batches")
    max_epochs = _of_the_real_fit("max_epochs")
    max_steps = _of_the_real_fit("max_steps")
    num_training_batches = _of_the_real_fit("num_training_batches")
    train_dataloader = _of_the_real_fit("train_dataloader", is_data=True)
    current_epoch = _of_the_real_fit("current_epoch")

    def __init__(self, real: RunContext, trial: Trial) -> None:
        self.real = real
        super().__init__(
            **{name: real.trainer.arguments[name] for name in _KEPT_ARGUMENTS},
            compile=real.settings.torch.compile,  # type: ignore[arg-type]
            callbacks=[trial],
            logger=NullLogger(),
            limit_val_batches=0,
            enable_checkpointing=False,
            enable_model_summary=False,
            enable_progress_bar=False,
        )

    @property
    def global_step(self) -> int:
        """It goes on from the real fit's, since a step may weigh its losses by it."""
        return self.real.progress.global_step + self._progress.global_step

    def _choose_strategy(self) -> None:
        self.strategy = Strategy()
        self.strategy.attach(self.real.strategy.root_device, Communicator(), sync_batchnorm=False)

    def try_out(self, module: Module, tuning: Tuning, steps: int) -> None:
        """Fit the module under a tuning, on batches that are only their own indices."""
        tuned: list[TunedStep] = []

        def tune(call: Call, updates: Updates, stage: Stage, context: RunContext) -> tuple[Call, Updates]:
            step = TunedStep(call, updates, context, usual_step(call, updates, stage, context))
            step.use(tuning)
            tuned.append(step)
            return Call(step.run), step

        context = self._new_context(TrainerFn.FITTING, module, None, {"train": range(steps + 1)})
        context.compile_step = tune
        run = self._fit = FitRun(context)
        with self._running(run), run:
            run.train(run.find_resume_state(None, None, None))
        if tuned[0].tuning != tuning:
            raise TrialError("the step cannot be recorded as one graph")

"""What every entry point does to set a run up, and to clean up however the run ends."""

import sys
from contextlib import ExitStack
from dataclasses import replace
from types import TracebackType
from typing import Self

from treadle.loggers.folder import FolderLogger

from .. import rng
from ..accelerator import DeviceError
from ..checkpoint.manager import CheckpointManager
from ..checkpoint.parts import Load
from ..checkpoint.resume.state import Checkpoint, ResumeState
from ..checkpoint.runs.identity import ExperimentKey
from ..checkpoint.storage import attachments
from ..checkpoint.storage.reading import read_checkpoint
from ..context import RunContext
from ..core.hooks import overrides
from ..core.hyperparameters import logged_hyperparameters
from ..data.stage_loaders import StageLoaders
from ..distributed.environment import rank_info_from_env, running_alone
from ..metrics import metric_objects
from ..optimization.base import Updates
from ..state import Stage, TrainerFn
from ..utils.errors import bad_input
from ..utils.messages import throttled_warnings
from .attaching import attached, torch_switches
from .batches import BatchRunner
from .distributed_batches import DistributedBatchRunner
from .epoch import Epoch, LastBatch
from .evaluation import EvaluationLoop
from .requests import Requests
from .steps import Step


class Run:
    """The steps that `FitRun` and `EvaluationRun` share. The objects that they work on are in `context`.

    The Trainer uses a run in a `with` block, whose end undoes everything that the run has set up.
    """

    def __init__(self, context: RunContext) -> None:
        self.context = context
        self.requests = Requests(context, self._save_point)
        self.checkpoints = CheckpointManager(context)
        self.last_batch = LastBatch()
        self.experiment = ExperimentKey.of_run(
            context.module, context.datamodule, context.callbacks, context.trainer.arguments
        )
        self._evaluation_loops: dict[Stage, EvaluationLoop] = {}
        self._earlier_loaders: dict[str, StageLoaders] = {}  # Those of the fit that this one continues.
        self._cleanup = ExitStack()
        self._status = "success"  # What the loggers' `finalize` is told.
        self._is_nested = "_record" in vars(context.module)  # A hook of another run has started this one.

    def __enter__(self) -> Self:
        context = self.context
        for logger in context.loggers:
            if isinstance(logger, FolderLogger):
                logger.return_folder()
        is_launcher = context.strategy.world_size > 1 and rank_info_from_env() is None
        if is_launcher:  # This process only starts the ranks, and rank 0 takes over its logs.
            for logger in context.writing_loggers:
                logger.hand_over()
        with ExitStack() as cleanup:
            cleanup.enter_context(running_alone(context.strategy.world_size == 1))
            cleanup.enter_context(context.strategy.connect())
            cleanup.callback(context.heap.close)
            cleanup.enter_context(throttled_warnings())
            cleanup.enter_context(rng.last_seed_kept())
            cleanup.enter_context(torch_switches(context.settings.torch))
            cleanup.enter_context(attached(context, self._is_nested))
            self._cleanup = cleanup.pop_all()
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        state = self.context.state
        try:
            if error is not None:
                is_exit_by_signal = isinstance(error, SystemExit) and state.signal
                is_signal = isinstance(error, KeyboardInterrupt) or is_exit_by_signal
                self._status = "interrupted" if is_signal else "failed"
                state.interrupted = True
                self._write_pending_logs(error)
                self.context.hooks.on_exception(error)
            elif state.signal:
                self._status = "interrupted"
        finally:  # If `on_exception` has itself raised, the clean-up sees that exception.
            exception_info = sys.exc_info() if sys.exception() else (kind, error, traceback)
            self._cleanup.__exit__(*exception_info)

    def _write_pending_logs(self, error: BaseException) -> None:
        """Write what was logged before an exception, and clear the metrics that it left half filled."""
        if isinstance(error, DeviceError):  # The device would only raise again.
            return
        tracker = self.context.metric_tracker
        try:
            for stage_metrics in tracker.buffer.open_stages:
                stage_metrics.reset_metric_objects()
                if self.context.strategy.world_size == 1:  # Other ranks may be waiting in any collective.
                    tracker.add_point(stage_metrics)
                    tracker.write_points(stage_metrics)
        except Exception as second:  # It must not hide the first.
            error.add_note(f"The last logged values could not be written either: {second!r}")

    # Setting up.

    def _read_checkpoint(self, path: str, weights_only: bool | None) -> Checkpoint:
        """Read the checkpoint that this run starts from. Every rank does."""
        self.context.ckpt_path = path
        device_mesh = self.context.strategy.device_mesh
        checkpoint = read_checkpoint(path, "cpu", weights_only is not False, device_mesh)
        return attachments.reattach(checkpoint, path)

    def _open_logs(self) -> None:
        """Claim the log folders on rank 0, and tell the other ranks which they are."""
        context = self.context
        writes = bool(context.writing_loggers)
        opened = [logger.open() if writes else {} for logger in context.loggers]
        for logger, identity in zip(context.loggers, context.strategy.broadcast(opened), strict=True):
            if not writes:
                logger.follow(identity)
        context.profiler.log_dir = context.log_dir

    def _start_reporting(self) -> None:
        """Start the profiler, and have it, the checkpoint writer and the loggers end with the run."""
        context = self.context
        for logger in context.writing_loggers:
            # `_finish_writing` runs after `finalize`, in case a subclass's `finalize` leaves the log open.
            self._cleanup.callback(lambda logger: logger._finish_writing(self._status), logger)
            self._cleanup.callback(lambda logger: logger.finalize(self._status), logger)
        self._cleanup.callback(context.writer.close)
        context.profiler.start(context.log_dir, str(context.state.fn), context.strategy.global_rank)
        self._cleanup.callback(context.profiler.stop)

    def _set_up_model(self, resume: ResumeState) -> None:
        """Call `prepare_data`, `setup` and `configure_model`, move the model to its device, and load it."""
        context = self.context
        module, strategy = context.module, context.strategy
        for owner in (context.datamodule, module):
            if owner is not None and overrides(owner, "prepare_data"):
                rank = strategy.local_rank if owner.prepare_data_per_node else strategy.global_rank
                if rank == 0:
                    owner.prepare_data()
                strategy.barrier("prepare_data")
        # All ranks run `setup` with one RNG state, and a resumed fit with the one that it had at first.
        context.setup_rng_state = strategy.broadcast(context.setup_rng_state or rng.capture())
        rng.restore(context.setup_rng_state)
        context.hooks.setup(context.state.fn)
        with context.precision.default_type():
            module.configure_model()
        self._cleanup.enter_context(attached(context, self._is_nested))  # Again, for new submodules.
        self.checkpoints.load(resume, Load.AFTER_CONFIGURE_MODEL)
        context.precision.convert_module(module)
        strategy.autocast_type = context.precision.autocast_type
        strategy.set_up_model(module)
        self._cleanup.callback(self._release_device)
        if strategy.world_size > 1:
            gather = strategy.communicator.gather_data_parallel
            self._cleanup.enter_context(metric_objects.synced_through(gather))
        self.checkpoints.load(resume, Load.AFTER_SETUP)

    def _release_device(self) -> None:
        context = self.context
        if self._status != "failed" and not self._is_nested:  # A device that has failed would raise again.
            optimizers = context.optimizer_config.optimizers if context.optimization else []
            context.strategy.release(context.module, optimizers)

    def _log_hyperparameters(self) -> None:
        """Give the loggers the module's and the DataModule's hyperparameters."""
        context = self.context
        if not context.writing_loggers:
            return
        values = logged_hyperparameters(context.datamodule) if context.datamodule else {}
        values |= logged_hyperparameters(context.module)
        for logger in context.writing_loggers:
            if values and context.logs_hyperparameters:
                logger.log_hyperparams(values)
            if context.state.fn is TrainerFn.FITTING:
                logger.log_graph(context.module)

    # Building a stage's loaders, step and loop.

    def _has_data(self, name: str) -> bool:
        """Whether loaders were given for a stage, or a hook provides them."""
        is_given = self.context.given_loaders.get(name) is not None
        return is_given or bool(self.context.hooks.data_hook(f"{name}_dataloader"))

    def _loaders_of(self, name: str) -> StageLoaders:
        """The loaders of "train", "val", "test" or "predict". Their workers end with the run."""
        context = self.context
        if name in context.stage_loaders:
            return context.stage_loaders[name]
        self._check_data(name)
        given = context.given_loaders.get(name)
        get_loaders = context.hooks.data_hook(f"{name}_dataloader") if given is None else lambda: given
        is_optional = name == "val" and given is None and context.state.fn is TrainerFn.FITTING
        earlier = self._earlier_loaders.pop(name, None)
        loaders = context.stage_loaders[name] = StageLoaders(
            name, get_loaders, context.settings.data, context.progress, context.strategy, earlier, is_optional
        )
        self._cleanup.callback(loaders.close)
        return loaders

    def _check_data(self, name: str) -> None:
        fn = self.context.state.fn
        is_off = self.context.settings.data.limits[name] == 0
        if is_off and name == "train":  # Such a fit needs no data, and says that it trains nothing.
            return
        if not self._has_data(name):
            remedy = (
                f"Pass a loader or a DataModule to Trainer.{fn}, or define {name}_dataloader in the module."
            )
            raise bad_input(ValueError(f"There is no {name} data. {remedy}"))
        if is_off:
            raise bad_input(
                ValueError(f"limit_{name}_batches=0 leaves Trainer.{fn} nothing to run. Raise it.")
            )

    def _step_of(self, stage: Stage) -> Step:
        """The module's step for a stage. It is an error if the module does not define it."""
        module, name = self.context.module, stage.step_name
        has_default = stage is Stage.PREDICTING and overrides(module, "forward")
        if not overrides(module, name) and not has_default:
            problem = f"Trainer.{self.context.state.fn} needs {type(module).__name__}.{name}."
            raise bad_input(TypeError(f"{problem} Define it as {name}(self, batch, batch_idx)."))
        return Step(name, getattr(module, name))

    def _make_runner(self, stage: Stage, updates: Updates, several_loaders: bool = False) -> BatchRunner:
        """The object that runs a stage's batches, with its step in the run's precision or compiled."""
        context, step = self.context, self._step_of(stage)
        call = step.bind(several_loaders)
        if context.compile_step is None:
            call = call.in_precision(context)
        else:
            call, updates = context.compile_step(call, updates, stage, context)
        call = replace(call, function=context.strategy.wrap_step(call.function))
        kind = BatchRunner if context.strategy.world_size == 1 else DistributedBatchRunner
        return kind(context, self.requests, self.last_batch, stage, call, updates, "hiddens" in step.names)

    def _make_evaluation_loop(self, stage: Stage) -> EvaluationLoop:
        """The loop of an evaluation stage. This calls the stage's loader hook."""
        loaders = self._loaders_of(stage.data_name)
        runner = self._make_runner(stage, Updates(), several_loaders=len(loaders.load()) > 1)
        loop = EvaluationLoop(self.context, self.requests, stage, loaders, runner)
        self._evaluation_loops[stage] = loop
        return loop

    # During the run, and at its end.

    @property
    def running_epoch(self) -> Epoch | None:
        """The epoch of the evaluation stage that is running."""
        loop = self._evaluation_loops.get(self.context.state.stage or Stage.TRAINING)
        return loop.epoch if loop else None

    def _save_point(self) -> None:
        """Called between loop phases when the run stops or a save was requested.

        Evaluation has no state to save, so this does nothing. Fitting overrides it.
        """

    def _tear_down(self) -> None:
        """End a run that met no exception."""
        context = self.context
        for loaders in context.stage_loaders.values():
            loaders.close()
        with context.stopwatch.on("checkpoints"):
            context.writer.wait()
        context.strategy.barrier("the last checkpoint")
        context.state.stage = None
        if context.state.fn is TrainerFn.FITTING:
            context.hooks.on_fit_end()
        context.hooks.teardown(context.state.fn)

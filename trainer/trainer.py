"""The Trainer: its arguments, its entry points, and the properties through which hooks see a run.

It runs nothing itself. Each entry point builds a `RunContext`, and hands it to a `FitRun` or `EvaluationRun`.
"""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import timedelta
from functools import partial
from operator import attrgetter
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, Literal, Protocol, TypeVar, cast

import torch
from torch import Tensor
from torch.optim import Optimizer

from treadle.callbacks import EarlyStopping, ModelCheckpoint, ProgressBar
from treadle.loggers import Logger

from . import arguments
from .checkpoint.manager import SaveRequest
from .checkpoint.runs.identity import RunRecord
from .checkpoint.storage.writer import CheckpointWriter
from .context import RunContext, log_dir_of
from .core.callback import Callback
from .core.datamodule import DataModule
from .core.module import Module
from .data.limited import LimitedLoader
from .data.stage_loaders import StageLoaders
from .distributed import Strategy, choose_strategy
from .distributed.communicator import Communicator
from .loops.child_ranks import ChildRanks, ReturnedFit
from .loops.evaluation_run import EvaluationRun
from .loops.fit_run import FitRun
from .loops.interruption import stopping_on_signals
from .loops.run import Run
from .metrics.tracker import MonitoredValue
from .optimization.base import Optimization
from .optimization.config import SchedulerConfig
from .optimization.precision import Precision
from .porting import check_arguments, check_base_class, check_hooks, missing_attribute
from .profilers import Profiler
from .results import BatchResult, EpochResult, FitResult
from .results.kept_fields import KeptFields
from .settings import (
    DataSettings,
    Limits,
    OutputSettings,
    Settings,
    TorchSettings,
    UpdateSettings,
    ValidationSchedule,
    batches_or_fraction,
    check_count,
)
from .state import Progress, Request, Stage, StopReason, TrainerFn, TrainerState
from .utils import files
from .utils.messages import notice
from .utils.torch_private import uncompiled

if TYPE_CHECKING:
    from .autotune import Tuning
    from .context import CompileStep

T = TypeVar("T")
V = TypeVar("V")
T_co = TypeVar("T_co", covariant=True)
V_co = TypeVar("V_co", covariant=True)


# These protocols let a type checker infer the type of a result's outputs from the module's steps.


class _Fits(Protocol[T_co, V_co]):
    def training_step(self, *args: Any, **kwargs: Any) -> T_co: ...
    def validation_step(self, *args: Any, **kwargs: Any) -> V_co: ...


class _Validates(Protocol[T_co]):
    def validation_step(self, *args: Any, **kwargs: Any) -> T_co: ...


class _Tests(Protocol[T_co]):
    def test_step(self, *args: Any, **kwargs: Any) -> T_co: ...


class _Predicts(Protocol[T_co]):
    def predict_step(self, *args: Any, **kwargs: Any) -> T_co: ...


class _Setting(Generic[T]):
    """A read-only attribute of the Trainer that shows one of its `Settings`, such as `limits.min_epochs`."""

    def __init__(self, path: str, key: str | None = None) -> None:
        self._read = attrgetter(f"_settings.{path}")
        self._key = key

    def __get__(self, trainer: object, owner: type) -> T:
        if trainer is None:
            return cast(T, self)
        value = self._read(trainer)
        return cast(T, value[self._key] if self._key else value)

    def __set__(self, trainer: object, value: T) -> None:
        raise AttributeError("This setting is fixed once the Trainer is built. Pass it to the constructor.")


class Trainer:
    """Fits, validates, tests and predicts with a `Module`.

    Example:
        >>> run = Trainer(max_epochs=10).fit(model, train_loader, val_loader)
        >>> run.stop_reason, run.metrics["val_loss"], run.last_epoch.stack("loss")
    """

    def __init__(
        self,
        *,
        accelerator: str = "auto",
        strategy: str | Strategy = "auto",
        devices: list[int] | str | int = "auto",
        num_nodes: int = 1,
        mesh: dict[str, int] | None = None,
        precision: int | str | None = None,
        logger: Logger | Iterable[Logger] | bool | None = None,
        callbacks: list[Callback] | Callback | None = None,
        fast_dev_run: int | bool = False,
        max_epochs: int | None = None,
        min_epochs: int | None = None,
        max_steps: int = -1,
        min_steps: int | None = None,
        max_time: str | timedelta | dict[str, float] | None = None,
        limit_train_batches: int | float | None = None,
        limit_val_batches: int | float | None = None,
        limit_test_batches: int | float | None = None,
        limit_predict_batches: int | float | None = None,
        overfit_batches: int | float = 0.0,
        val_check_interval: int | float | str | timedelta | dict[str, float] | None = None,
        check_val_every_n_epoch: int | None = 1,
        val_every_n_steps: int | None = None,
        val_at_start: bool = False,
        num_sanity_val_steps: int | None = None,
        log_every_n_steps: int | None = None,
        enable_checkpointing: bool | None = None,
        enable_progress_bar: bool | None = None,
        enable_model_summary: bool | None = None,
        accumulate_grad_batches: int = 1,
        gradient_clip_val: int | float | None = None,
        gradient_clip_algorithm: str | None = None,
        deterministic: bool | Literal["warn"] | None = None,
        benchmark: bool | None = None,
        inference_mode: bool = True,
        use_distributed_sampler: bool = True,
        profiler: Profiler | str | None = None,
        detect_anomaly: bool = False,
        sync_batchnorm: bool = False,
        reload_dataloaders_every_n_epochs: int = 0,
        default_root_dir: str | Path | None = None,
        enable_autolog_hparams: bool = True,
        output_memory: int = 512 * 2**20,
        keep_outputs: bool | list[str] | None = None,
        compile: bool | Literal["static"] = False,
        autotune: bool = False,
        **unsupported: Any,
    ) -> None:
        """Check the arguments. Nothing is started or written until a run begins.

        Args:
            accelerator: "cpu", "gpu", or "auto" for a GPU if there is one.
            strategy: "ddp", "fsdp" or "fsdp_sharded", or a DDPStrategy or FSDPStrategy with options. "auto"
                is DDP for several ranks, and "fsdp_sharded" with a mesh.
            devices: How many ranks to run on each machine, or which GPUs.
            num_nodes: How many machines take part.
            mesh: Arrange the ranks along "replicate", "shard" and "tensor", with these sizes. One may be -1.
            precision: "32-true", "64-true", "bf16-mixed", "16-mixed", "bf16-true" or "16-true".
            logger: One or more loggers, or false for none. The default is TensorBoard.
            callbacks: Callbacks, which are called in this order.
            fast_dev_run: Run this many batches of each stage, and write nothing.
            max_epochs: Stop after this many epochs. -1 is no limit. With no limit at all, 1000.
            min_epochs: Do not stop early before this many epochs.
            max_steps: Stop at this global step. -1 is no limit.
            min_steps: Do not stop early before this global step.
            max_time: Stop after this much training, over all resumes, as "DD:HH:MM:SS".
            limit_train_batches: A number of batches per epoch, or a fraction of them.
            limit_val_batches: The same for each validation loader. 0 turns validation off.
            limit_test_batches: The same for each test loader.
            limit_predict_batches: The same for each prediction loader.
            overfit_batches: Train and validate on this many batches, or this fraction, unshuffled.
            val_check_interval: Validate after this many batches, this fraction of an epoch, or this time.
            check_val_every_n_epoch: Validate only in every nth epoch. Null counts batches across epochs.
            val_every_n_steps: Validate whenever global_step is a multiple of this, and not by epochs.
            val_at_start: Run and log a whole validation before the first update.
            num_sanity_val_steps: Validation batches to try before training: 2 by default, and -1 for all.
            log_every_n_steps: Send values to the loggers every so many steps: 50 by default.
            enable_checkpointing: Add a ModelCheckpoint if there is none (the default).
            enable_progress_bar: Show progress (the default).
            enable_model_summary: Print the model's layers when a fit begins (the default).
            accumulate_grad_batches: Make one update from this many batches, weighted by their sizes.
            gradient_clip_val: Clip the gradients to this norm or value.
            gradient_clip_algorithm: "norm" (the default) or "value".
            deterministic: Have torch use deterministic algorithms, or with "warn" prefer them.
            benchmark: Let cuDNN choose its kernels by timing them.
            inference_mode: Use torch.inference_mode in validate, test and predict, or else no_grad.
            use_distributed_sampler: Divide the batches between the ranks.
            profiler: "simple" tells where the time went, and "pytorch" writes a trace.
            detect_anomaly: Have autograd name the operation that gives a NaN.
            sync_batchnorm: Compute batch norm's statistics over all ranks.
            reload_dataloaders_every_n_epochs: Ask for the loaders again every so many epochs.
            default_root_dir: The folder or URL for logs and checkpoints. By default the current folder.
            enable_autolog_hparams: Give the loggers the saved hyperparameters.
            output_memory: The bytes of an epoch's outputs that are held in memory.
            keep_outputs: True moves the outputs beyond output_memory to disk, even if no hook reads them.
                False keeps only scalars from the start. A list keeps only the loss and the fields it names.
            compile: True compiles the steps with torch.compile; "static" captures the whole update.
            autotune: Time several ways to run the training step, and keep the fastest that gives the same
                step up to rounding.
            **unsupported: Lightning's other arguments, which are refused unless they are at their defaults.
        """
        self.arguments: dict[str, Any] = {
            name: value for name, value in locals().items() if name not in ("self", "unsupported")
        }
        """What the constructor was given, defaults included."""
        check_arguments(unsupported, list(self.arguments))
        check_count("fast_dev_run", int(fast_dev_run) if isinstance(fast_dev_run, bool) else fast_dev_run, 0)
        names = ("train", "val", "test", "predict")
        limits = {
            n: batches_or_fraction(f"limit_{n}_batches", self.arguments[f"limit_{n}_batches"]) for n in names
        }
        if overfit := batches_or_fraction("overfit_batches", overfit_batches, 0):
            limits |= {"train": overfit, "val": overfit}
        if fast_dev_run:
            limits = dict.fromkeys(names, int(fast_dev_run))
            max_epochs, max_steps, max_time = 1, int(fast_dev_run), None
            val_check_interval, check_val_every_n_epoch, num_sanity_val_steps = None, 1, 0
            val_every_n_steps, val_at_start = None, False
        if deterministic:
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # cuBLAS reads it when it starts.
        self._settings = Settings(
            Limits.parse(max_epochs, max_steps, max_time, min_epochs, min_steps),
            ValidationSchedule.parse(
                val_check_interval,
                check_val_every_n_epoch,
                val_every_n_steps,
                val_at_start,
                num_sanity_val_steps,
            ),
            UpdateSettings(accumulate_grad_batches, gradient_clip_val, gradient_clip_algorithm),
            OutputSettings(
                output_memory, keep_outputs, 50 if log_every_n_steps is None else log_every_n_steps
            ),
            TorchSettings(deterministic, benchmark, detect_anomaly, inference_mode, compile, autotune),
            DataSettings(limits, reload_dataloaders_every_n_epochs, overfit, use_distributed_sampler),
        )
        self._root_dir = files.resolve(default_root_dir or os.getcwd())
        self._choose_strategy()
        self._precision = Precision(precision, self.strategy.root_device)
        self.profiler = arguments.make_profiler(profiler)
        """The profiler, which by default measures nothing."""
        enabled = {name: value for name, value in self.arguments.items() if name.startswith("enable_")}
        self.callbacks = arguments.with_default_callbacks(callbacks, **enabled)
        """All callbacks, in the order in which they are called."""
        self.loggers = arguments.make_loggers(logger, self._root_dir)
        """All loggers."""
        self.state = TrainerState()
        """The entry point (`fn`) and the `stage` that are running."""
        self._logs_hyperparameters = enable_autolog_hparams
        self._fast_dev_run = bool(fast_dev_run)
        self._kept_fields = KeptFields(keep_outputs) if isinstance(keep_outputs, Sequence) else None
        self._progress = Progress()
        self._writer = CheckpointWriter()
        self._compile_step: CompileStep | None = None
        self._run: Run | None = None  # The latest run, which may still be under way.
        self._fit: FitRun | None = None  # The latest fit, which another call of `fit` continues.
        self._is_running = False
        if compile:
            self._enable_compile(compile)

    # Entry points.

    def fit(
        self,
        model: _Fits[T, V],
        train_dataloaders: Any = None,
        val_dataloaders: Any = None,
        datamodule: DataModule | None = None,
        ckpt_path: str | Path | None = None,
        weights_only: bool | None = None,
    ) -> FitResult[T, V]:
        """Train. Called again with the same module, it goes on from where it stopped.

        Args:
            model: The module.
            train_dataloaders: Any iterable of batches, a list or mapping of loaders, or a DataModule.
            val_dataloaders: The same for validation.
            datamodule: In place of the loaders.
            ckpt_path: `"last"` continues this experiment's newest run, or starts one. A path, or `"best"`,
                starts a new run from that checkpoint.
            weights_only: Pass `False` to load a checkpoint that needs to run code, if you trust it.
        """
        loaders = {"train": train_dataloaders, "val": val_dataloaders}
        context = self._new_context(TrainerFn.FITTING, model, datamodule, loaders)
        body = partial(self._run_fit, ckpt_path, weights_only)
        if self._child_ranks is None:
            return body(context)
        return self._child_ranks.run(context, body, self._fit_of(context.module))

    def _run_fit(
        self, ckpt_path: str | Path | None, weights_only: bool | None, context: RunContext
    ) -> FitResult[Any, Any]:
        if self._settings.torch.autotune and not self._fast_dev_run:
            from .autotune import Autotuner  # It builds on this module.

            context.autotuner = Autotuner(context)
        run = FitRun(context)
        earlier = self._fit_of(run.context.module)
        with self._running(run), stopping_on_signals(run), run:
            resume = run.find_resume_state(ckpt_path, weights_only, earlier)
            self._fit = run
            try:
                run.train(resume)
            finally:
                if not run.has_loop:  # A fit whose set-up failed leaves the one before it ready to go on.
                    self._fit = earlier
        return run.result(self.checkpoint_callback)

    def validate(
        self,
        model: _Validates[T] | None = None,
        dataloaders: Any = None,
        ckpt_path: str | Path | None = None,
        verbose: bool = True,
        datamodule: DataModule | None = None,
        weights_only: bool | None = None,
    ) -> EpochResult[T]:
        """Run one validation epoch.

        Args:
            model: The module. By default the latest run's, with its best checkpoint's weights if it has one.
            dataloaders: Any iterable of batches, a list or mapping of loaders, or a DataModule.
            ckpt_path: A checkpoint whose weights to load first: a path, `"best"` or `"last"`.
            verbose: Print the metrics.
            datamodule: In place of the loaders.
            weights_only: Pass `False` to load a checkpoint that needs to run code, if you trust it.
        """
        return self._evaluate(
            Stage.VALIDATING, model, dataloaders, datamodule, ckpt_path, weights_only, verbose
        )

    def test(
        self,
        model: _Tests[T] | None = None,
        dataloaders: Any = None,
        ckpt_path: str | Path | None = None,
        verbose: bool = True,
        datamodule: DataModule | None = None,
        weights_only: bool | None = None,
    ) -> EpochResult[T]:
        """Run one test epoch. The arguments are those of `validate`."""
        return self._evaluate(Stage.TESTING, model, dataloaders, datamodule, ckpt_path, weights_only, verbose)

    def predict(
        self,
        model: _Predicts[T] | None = None,
        dataloaders: Any = None,
        datamodule: DataModule | None = None,
        return_predictions: bool | None = None,
        ckpt_path: str | Path | None = None,
        weights_only: bool | None = None,
    ) -> EpochResult[T]:
        """Run `predict_step` on every batch. `result.cat()` joins the predictions.

        With `return_predictions=False` only scalars are kept. The other arguments are those of `validate`.
        """
        stage = Stage.PREDICTING
        return self._evaluate(
            stage, model, dataloaders, datamodule, ckpt_path, weights_only, keep=return_predictions
        )

    def save_checkpoint(
        self,
        filepath: str | Path,
        weights_only: bool | None = False,
        storage_options: Any = None,
        *,
        copies: Sequence[str] = (),
        replaces: Sequence[str] = (),
        save_frozen: bool = True,
        background: bool = False,
    ) -> None:
        """Write a checkpoint. With several ranks, call it on all of them.

        Args:
            filepath: A path or an fsspec URL.
            weights_only: Leave out all that only a resume needs.
            storage_options: Must be `None`; fsspec's own configuration holds a file system's options.
            copies: More paths that get the same content.
            replaces: Files to delete once the new ones are safe.
            save_frozen: False leaves out the weights that never trained, as in `ModelCheckpoint`.
            background: During a run, return once the state is copied, and write while training goes on.
        """
        self._latest_run()  # Raises if nothing has run yet.
        if storage_options is not None:
            raise TypeError(
                "storage_options is not supported. Give a remote file system its options through "
                "fsspec's configuration: fsspec.config.conf, or FSSPEC_* environment variables."
            )
        in_background = background and self._is_running
        request = SaveRequest([filepath, *copies], replaces, bool(weights_only), save_frozen, in_background)
        self.strategy.communicator.run_on_all_ranks("save_checkpoint", request)

    # Requests. Each takes effect before the next batch, on all ranks.

    def terminate(self) -> None:
        """End the run: no further step, validation or epoch-end hook. A fit can be resumed exactly."""
        self.state.pending_requests |= Request.TERMINATE

    def terminate_epoch(self) -> None:
        """Skip the rest of the running stage's epoch, which then ends as usual, with `complete=False`."""
        if not self._is_running:
            raise RuntimeError(
                "trainer.terminate_epoch() was called while no run was under way, so there is no epoch to "
                "end. Call it from a step or a hook."
            )
        self.state.pending_requests |= Request.END_EPOCH

    def time_is_up(self) -> None:
        """Ask the fit to stop as if `max_time` had been reached. `Timer` calls this."""
        self.state.time_is_up = True

    def request_save_point(self) -> None:
        """Have `Callback.on_save_point` run before the next batch, where a checkpoint resumes exactly."""
        self.state.pending_requests |= Request.SAVE

    @property
    def should_stop(self) -> bool:
        """Set this to stop the fit early, once `min_epochs` and `min_steps` are met."""
        return self.state.should_stop

    @should_stop.setter
    def should_stop(self, value: bool) -> None:
        self.state.should_stop = bool(value)

    # Where the run is.

    @property
    def current_epoch(self) -> int:
        """The epoch that is running, counted from 0; after a fit, the number of epochs that it finished."""
        return self._progress.epoch

    @property
    def global_step(self) -> int:
        """The number of updates so far: one per accumulation window, with any optimizers or splits."""
        return self._progress.global_step

    @property
    def batches_done(self) -> int:
        """The batches that the running stage has finished in this epoch, over all of its loaders."""
        epoch = self._run.running_epoch if self._run else None
        return epoch.batches_done if epoch else 0

    @property
    def is_last_batch(self) -> bool:
        """Whether the training batch that is running is known to be its epoch's last."""
        loaders = self._limited_loaders("train")
        return bool(loaders) and self._progress.batch_idx == loaders[0].last_position

    @property
    def is_filler_batch(self) -> bool:
        """Whether this rank has run out of data, and repeats a batch only to take part in the collectives."""
        return self.strategy.communicator.is_in_filler_step

    @property
    def training(self) -> bool:
        """Whether training is the running stage, or a fit is being set up."""
        return self._current_stage() is Stage.TRAINING

    @property
    def sanity_checking(self) -> bool:
        """Whether the sanity check is the running stage."""
        return self.state.stage is Stage.SANITY_CHECKING

    @property
    def validating(self) -> bool:
        """Whether validation is the running stage."""
        return self._current_stage() is Stage.VALIDATING

    @property
    def testing(self) -> bool:
        """Whether testing is the running stage."""
        return self._current_stage() is Stage.TESTING

    @property
    def predicting(self) -> bool:
        """Whether prediction is the running stage."""
        return self._current_stage() is Stage.PREDICTING

    @property
    def evaluating(self) -> bool:
        """Whether validation or testing is the running stage."""
        return self.validating or self.testing

    @property
    def stop_reason(self) -> StopReason | None:
        """Why the run is stopping or has stopped; `None` until then."""
        return self.state.stop_reason

    @property
    def interrupted(self) -> bool:
        """Whether an exception or a signal ended the latest run."""
        return self.state.interrupted or bool(self.state.signal)

    @property
    def ckpt_path(self) -> str | None:
        """The checkpoint that the latest run loaded."""
        return self._run.context.ckpt_path if self._run else None

    @property
    def continues_last(self) -> bool:
        """Whether the fit continues the run that wrote `ckpt_path`, as opposed to forking it."""
        return self._run is not None and self._run.context.continues_last

    @property
    def run_record(self) -> RunRecord | None:
        """The latest fit's identity: its `id`, and for a fork its `parent_path` and `parent_id`."""
        return self._fit.lineage.record if self._fit else None

    @property
    def tuning(self) -> "Tuning | None":
        """What `autotune` has chosen for the latest fit, or `None` if it has not made a choice."""
        autotuner = self._fit.context.autotuner if self._fit else None
        return autotuner.tuning if autotuner else None

    # What has been logged and collected.

    @property
    def last_batch(self) -> BatchResult[Any]:
        """The steps of the batch that ran last, in any stage."""
        return self._latest_run().last_batch.result()

    @property
    def last_batch_size(self) -> int:
        """The number of samples in that batch."""
        return self._latest_run().last_batch.size

    @property
    def last_batch_indices(self) -> Any:
        """That batch's indices in the dataset, if it came from a map-style DataLoader."""
        return self._latest_run().last_batch.indices

    @property
    def callback_metrics(self) -> dict[str, Tensor]:
        """A copy of the latest value of everything that has been logged."""
        return _as_tensors(self._run.context.metric_tracker.latest() if self._run else {})

    @property
    def logged_metrics(self) -> dict[str, Tensor]:
        """A copy of the latest values that the loggers were given."""
        return _as_tensors(self._run.context.metric_tracker.logged if self._run else {})

    @property
    def progress_bar_metrics(self) -> dict[str, float]:
        """The latest values logged with `prog_bar=True` that have reached the host."""
        return self._run.context.metric_tracker.progress_bar_values() if self._run else {}

    def monitor(self, name: str, strict: bool = True) -> MonitoredValue | None:
        """The latest logged value of `name`, for a decision such as stopping early or ranking checkpoints.

        Values from the sanity check, or from a validation that was cut short, do not count. The result is
        `None` while a step or hook that could log the name has yet to run. If the name is still missing
        after that, `strict` raises an error that lists the names that were logged.
        """
        return self._latest_run().context.metric_tracker.monitor(name, strict)

    def log_metrics(self, metrics: Mapping[str, float]) -> None:
        """Send values straight to the loggers, at `global_step`, without any reduction."""
        if self.is_global_zero and not self._fast_dev_run:
            for logger in self.loggers:
                logger.log_metrics(dict(metrics), self.global_step)

    # Settings, with their defaults filled in. Those without a setter are fixed.

    min_epochs = _Setting[int | None]("limits.min_epochs")
    min_steps = _Setting[int | None]("limits.min_steps")
    val_check_interval = _Setting[int | float]("validation.interval")
    check_val_every_n_epoch = _Setting[int | None]("validation.every_n_epochs")
    val_every_n_steps = _Setting[int | None]("validation.every_n_steps")
    val_at_start = _Setting[bool]("validation.at_start")
    num_sanity_val_steps = _Setting[int | float]("validation.sanity_batches")
    log_every_n_steps = _Setting[int]("outputs.log_every_n_steps")
    gradient_clip_val = _Setting[float | None]("updates.clip_value")
    gradient_clip_algorithm = _Setting[str | None]("updates.clip_algorithm")
    limit_train_batches = _Setting[int | float]("data.limits", "train")
    limit_val_batches = _Setting[int | float]("data.limits", "val")
    limit_test_batches = _Setting[int | float]("data.limits", "test")
    limit_predict_batches = _Setting[int | float]("data.limits", "predict")
    overfit_batches = _Setting[int | float]("data.overfit")
    reload_dataloaders_every_n_epochs = _Setting[int]("data.reload_every")

    @property
    def max_epochs(self) -> int:
        """The limit on epochs, or -1. Raise it and call `fit` again to train on."""
        return self._settings.limits.max_epochs

    @max_epochs.setter
    def max_epochs(self, value: int) -> None:
        check_count("max_epochs", value, -1)
        self._settings.limits.max_epochs = value

    @property
    def max_steps(self) -> int:
        """The limit on `global_step`, or -1. Raise it and call `fit` again to train on."""
        return self._settings.limits.max_steps

    @max_steps.setter
    def max_steps(self, value: int) -> None:
        check_count("max_steps", value, -1)
        self._settings.limits.max_steps = value

    @property
    def accumulate_grad_batches(self) -> int:
        """The batches in an accumulation window. It can be changed during a fit."""
        return self._settings.updates.accumulate

    @accumulate_grad_batches.setter
    def accumulate_grad_batches(self, value: int) -> None:
        check_count("accumulate_grad_batches", value, 1)
        self._settings.updates.accumulate = value

    @property
    def fast_dev_run(self) -> bool:
        """Whether this Trainer only tries a few batches, and writes nothing."""
        return self._fast_dev_run

    @property
    def estimated_stepping_batches(self) -> int | float:
        """The `global_step` at which the limits will stop the fit, or infinity. For `OneCycleLR`, say."""
        if self._fit is None:
            raise RuntimeError("estimated_stepping_batches needs the data. Read it in configure_optimizers.")
        return self._fit.estimated_steps()

    @property
    def estimated_seconds_left(self) -> float:
        """How long the fit will take to reach its limits at its pace so far. Infinity if that is unknown."""
        return self._fit.estimated_seconds_left() if self._fit else float("inf")

    # The module, callbacks, loggers and optimizers. Those that belong to a run are the latest run's.

    @property
    def module(self) -> Module:
        """The module of the latest run."""
        return self._latest_run().context.module

    model = lightning_module = module

    @property
    def datamodule(self) -> DataModule | None:
        """The DataModule of the latest run."""
        return self._run.context.datamodule if self._run else None

    @property
    def checkpoint_callbacks(self) -> list[ModelCheckpoint]:
        """The `ModelCheckpoint` callbacks."""
        return [callback for callback in self.callbacks if isinstance(callback, ModelCheckpoint)]

    @property
    def checkpoint_callback(self) -> ModelCheckpoint | None:
        """The first `ModelCheckpoint`."""
        return next(iter(self.checkpoint_callbacks), None)

    @property
    def early_stopping_callback(self) -> EarlyStopping | None:
        """The first `EarlyStopping`."""
        return next((callback for callback in self.callbacks if isinstance(callback, EarlyStopping)), None)

    @property
    def progress_bar_callback(self) -> ProgressBar | None:
        """The progress bar."""
        return next((callback for callback in self.callbacks if isinstance(callback, ProgressBar)), None)

    @property
    def logger(self) -> Logger | None:
        """The first logger."""
        return next(iter(self.loggers), None)

    @property
    def log_dir(self) -> str:
        """The first logger's folder, or else `default_root_dir`."""
        return log_dir_of([] if self._fast_dev_run else self.loggers, self._root_dir)

    @property
    def default_root_dir(self) -> str:
        """Where logs and checkpoints go by default."""
        return self._root_dir

    @property
    def precision(self) -> str:
        """The precision's full name, such as `"32-true"`."""
        return self._precision.name

    @property
    def scaler(self) -> torch.amp.GradScaler | None:
        """The loss scaler of `"16-mixed"`."""
        return self._precision.scaler

    @property
    def optimization(self) -> Optimization:
        """The object that implements a module's `manual_backward`, `clip_gradients` and toggles."""
        optimization = self._fit.context.optimization if self._fit else None
        if optimization is None:
            raise RuntimeError("There are no optimizers until fit has called configure_optimizers.")
        return optimization

    @property
    def optimizers(self) -> list[Optimizer]:
        """The optimizers of the latest fit."""
        optimization = self._fit.context.optimization if self._fit else None
        return optimization.config.optimizers if optimization else []

    @property
    def lr_scheduler_configs(self) -> list[SchedulerConfig]:
        """The schedulers of the latest fit, each with its interval and monitor."""
        optimization = self._fit.context.optimization if self._fit else None
        return optimization.config.schedulers if optimization else []

    # Data.

    @property
    def train_dataloader(self) -> Any:
        """The training loader or loaders, once they have been made."""
        return self._user_loaders("train")

    @property
    def val_dataloaders(self) -> Any:
        """The validation loader or loaders, once they have been made."""
        return self._user_loaders("val")

    @property
    def test_dataloaders(self) -> Any:
        """The test loader or loaders, once they have been made."""
        return self._user_loaders("test")

    @property
    def predict_dataloaders(self) -> Any:
        """The prediction loader or loaders, once they have been made."""
        return self._user_loaders("predict")

    @property
    def num_training_batches(self) -> int | float:
        """The batches in a training epoch, or infinity if that is not known."""
        return next((loader.length for loader in self._limited_loaders("train")), float("inf"))

    @property
    def num_val_batches(self) -> list[int | float]:
        """The batches of each validation loader."""
        return [loader.length for loader in self._limited_loaders("val")]

    @property
    def num_sanity_val_batches(self) -> list[int | float]:
        """The batches of each validation loader in the sanity check."""
        return [min(length, self._settings.validation.sanity_batches) for length in self.num_val_batches]

    @property
    def num_test_batches(self) -> list[int | float]:
        """The batches of each test loader."""
        return [loader.length for loader in self._limited_loaders("test")]

    @property
    def num_predict_batches(self) -> list[int | float]:
        """The batches of each prediction loader."""
        return [loader.length for loader in self._limited_loaders("predict")]

    # Ranks.

    @property
    def global_rank(self) -> int:
        """This process's rank in the whole job."""
        return self.strategy.global_rank

    @property
    def local_rank(self) -> int:
        """This process's rank on its machine."""
        return self.strategy.local_rank

    @property
    def node_rank(self) -> int:
        """This machine's number."""
        return self.strategy.node_rank

    @property
    def world_size(self) -> int:
        """The number of ranks."""
        return self.strategy.world_size

    @property
    def num_nodes(self) -> int:
        """The number of machines."""
        return self.strategy.num_nodes

    @property
    def num_devices(self) -> int:
        """The number of ranks on each machine."""
        return self.world_size // self.num_nodes

    @property
    def is_global_zero(self) -> bool:
        """Whether this is rank 0."""
        return self.strategy.is_global_zero

    def print(self, *args: Any, **kwargs: Any) -> None:
        """`print`, on each machine's local rank 0 only."""
        if self.local_rank == 0:
            print(*args, **kwargs)

    # Starting a run.

    def _choose_strategy(self) -> None:
        """Build the strategy from the arguments. A child rank does so again, once it knows its rank."""
        names = ("accelerator", "strategy", "devices", "num_nodes", "sync_batchnorm", "mesh")
        self.strategy = choose_strategy(*(self.arguments[name] for name in names))
        """The device (`root_device`), and the collectives `barrier`, `broadcast` and `gather_objects`."""
        self._child_ranks = ChildRanks.needed_by(self.strategy, str(self.arguments["strategy"]))
        if self._child_ranks:  # Between its runs, this process has no other rank to wait for.
            self.strategy.communicator = Communicator()
        self.strategy.communicator.register("save_checkpoint", self._save_on_this_rank)

    def _adopt(self, run: Run) -> None:
        """Make a run that took place on child ranks the latest."""
        self._run = run
        if isinstance(run, FitRun):
            self._fit = run

    def _new_context(
        self, fn: TrainerFn, model: object, datamodule: Any, loaders: dict[str, Any]
    ) -> RunContext:
        """Check what an entry point was given, and gather the objects for its run."""
        if self._is_running:
            raise RuntimeError(
                f"Trainer.{fn} was called during Trainer.{self.state.fn}. Use a second Trainer."
            )
        module: Any = uncompiled(model)
        check_base_class(module, Module, "model")
        check_hooks(module)
        if module is not model and self._compile_step is None:
            self._enable_compile(True)
            notice(
                "The module came wrapped by torch.compile, so its steps are compiled, with default options."
            )
        datamodule, loaders = arguments.separate_datamodule(datamodule, loaders, fn)
        if self._is_new_module(module):
            self.callbacks[:] = arguments.merge_callbacks(self.callbacks, module.configure_callbacks())
        elif datamodule is None and all(loader is None for loader in loaders.values()):
            datamodule, loaders = self._earlier_data(module)
        self.state.begin(fn)
        return RunContext(
            module=module,
            datamodule=datamodule,
            given_loaders=loaders,
            trainer=self,
            callbacks=self.callbacks,
            loggers=self.loggers,
            settings=self._settings,
            state=self.state,
            progress=self._progress,
            strategy=self.strategy,
            precision=self._precision,
            profiler=self.profiler,
            writer=self._writer,
            root_dir=self._root_dir,
            fast_dev_run=self._fast_dev_run,
            logs_hyperparameters=self._logs_hyperparameters,
            compile_step=self._compile_step,
            kept_fields=self._kept_fields,
        )

    def _earlier_data(self, module: Module) -> tuple[DataModule | None, dict[str, Any]]:
        """For a call without data: the latest DataModule, and the loaders of the module's latest fit."""
        fit = self._fit_of(module)
        if fit is None:
            return self.datamodule, {}
        return self.datamodule or fit.context.datamodule, fit.context.given_loaders

    def _enable_compile(self, mode: bool | str) -> None:
        from .compile import compiled  # It imports torch's compiler, which is slow.

        self._settings.torch.compile = mode
        self._compile_step = compiled

    @contextmanager
    def _running(self, run: Run) -> Iterator[None]:
        self._run = run
        self._is_running = True
        try:
            yield
        finally:
            self._is_running = False

    def _evaluate(
        self,
        stage: Stage,
        model: object,
        loaders: Any,
        datamodule: DataModule | None,
        ckpt_path: str | Path | None,
        weights_only: bool | None,
        verbose: bool = False,
        keep: bool | None = None,
    ) -> EpochResult[Any]:
        """What `validate`, `test` and `predict` do."""
        if model is None:
            if self._run is None:
                raise TypeError(f"Trainer.{stage} needs a module, since this Trainer has not run one yet.")
            model = self.module
            saver = self.checkpoint_callback
            if ckpt_path is None and saver is not None and saver.best_model_path:
                ckpt_path = "best"
        context = self._new_context(TrainerFn(stage.value), model, datamodule, {stage.data_name: loaders})
        fit = self._fit_of(context.module)
        if ckpt_path is None and isinstance(fit, ReturnedFit) and fit.saved.module_lacks_weights:
            ckpt_path = fit.saved.path
        options = (ckpt_path, weights_only, self._is_new_module(context.module), keep, verbose)
        body = partial(self._run_evaluation, stage, *options)
        return self._child_ranks.run(context, body, fit) if self._child_ranks else body(context)

    def _run_evaluation(
        self,
        stage: Stage,
        ckpt_path: str | Path | None,
        weights_only: bool | None,
        is_new_module: bool,
        keep: bool | None,
        verbose: bool,
        context: RunContext,
    ) -> EpochResult[Any]:
        run = EvaluationRun(context)
        if fit := self._fit_of(context.module):  # Training may have changed the module's hyperparameters.
            run.experiment = fit.lineage.record.experiment
        with self._running(run), stopping_on_signals(run), run:
            weights = run.find_weights(stage, ckpt_path, weights_only, self.run_record, fit is not None)
            return run.evaluate(stage, weights, is_new_module, keep, verbose)

    # Finding the run that a question is about.

    def _latest_run(self) -> Run:
        if self._run is None:
            raise RuntimeError("This Trainer has not run yet. Call fit, validate, test or predict first.")
        return self._run

    def _fit_of(self, module: Module) -> FitRun | None:
        """The latest fit, if it trained this module."""
        return self._fit if self._fit is not None and self._fit.context.module is module else None

    def _is_new_module(self, module: Module) -> bool:
        return self._run is None or self._run.context.module is not module

    def _current_stage(self) -> Stage | None:
        """The running stage. Before and after its epochs, a run is in the stage of its entry point."""
        if self.state.stage is not None or not self._is_running:
            return self.state.stage
        return Stage.TRAINING if self.state.fn is TrainerFn.FITTING else Stage(str(self.state.fn))

    def _stage_loaders(self, name: str) -> StageLoaders | None:
        """A stage's loaders in the latest run, or else in the latest fit."""
        for run in (self._run, self._fit):
            if run is not None and name in run.context.stage_loaders:
                return run.context.stage_loaders[name]
        return None

    def _limited_loaders(self, name: str) -> list[LimitedLoader]:
        stage_loaders = self._stage_loaders(name)
        return stage_loaders.loaders if stage_loaders else []

    def _user_loaders(self, name: str) -> Any:
        stage_loaders = self._stage_loaders(name)
        return stage_loaders.user_loaders if stage_loaders else None

    def _save_on_this_rank(self, request: SaveRequest) -> None:
        """Have the module's latest fit save, or else the latest run, which has only weights to save."""
        run = self._fit_of(self.module) or self._latest_run()
        if isinstance(run, ReturnedFit) and (not request.weights_only or run.saved.module_lacks_weights):
            run.saved.write(run.context, request.paths, request.replaces)
        else:
            run.checkpoints.save(request)
        if not self._is_running:  # A run closes the writer when it ends.
            self._writer.close()

    def __getstate__(self) -> dict[str, Any]:
        """A copy has the settings, callbacks, loggers and counters, but not the loaders or the module."""
        return vars(self) | {"_run": None, "_fit": None, "_is_running": False}

    if not TYPE_CHECKING:  # So that a type checker still catches a misspelt name.

        def __getattr__(self, name):
            if hasattr(type(self), name):  # A property raised AttributeError: let it show.
                return object.__getattribute__(self, name)
            if name.startswith("__"):  # Dynamo asks for `__bool__` here, and cannot trace the hint below.
                raise AttributeError(name)
            raise missing_attribute(name, dir(self))


def _as_tensors(values: Mapping[str, float]) -> dict[str, Tensor]:
    tensors = {}
    for name, value in values.items():
        dtype = torch.float64 if isinstance(value, float) else torch.int64
        tensors[name] = torch.tensor(value, dtype=dtype, device="cpu")
    return tensors

"""The Trainer: its arguments and its entry points."""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from datetime import timedelta
from pathlib import Path
from typing import Any, Literal, Protocol, TypeVar

from treadle.loggers import Logger

from . import assembly
from .callback import Callback
from .datamodule import DataModule
from .distributed import choose_strategy
from .module import Module
from .notices import notice
from .porting import check_arguments, check_base_class, check_hooks
from .precision import Precision
from .profilers import Profiler
from .results import EpochResult, FitResult
from .runs.equipment import Equipment
from .runs.evaluation import EvaluationRun
from .runs.fit import FitRun
from .runs.interruption import stopping_on_signals
from .runs.run import Run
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
from .state import Entry, Stage
from .storage import attachments, files
from .torch_private import uncompiled
from .view import TrainerView

T = TypeVar("T")
V = TypeVar("V")
T_co = TypeVar("T_co", covariant=True)
V_co = TypeVar("V_co", covariant=True)
R = TypeVar("R", bound=Run)


class _Fits(Protocol[T_co, V_co]):
    def training_step(self, *args: Any, **kwargs: Any) -> T_co: ...
    def validation_step(self, *args: Any, **kwargs: Any) -> V_co: ...


class _Validates(Protocol[T_co]):
    def validation_step(self, *args: Any, **kwargs: Any) -> T_co: ...


class _Tests(Protocol[T_co]):
    def test_step(self, *args: Any, **kwargs: Any) -> T_co: ...


class _Predicts(Protocol[T_co]):
    def predict_step(self, *args: Any, **kwargs: Any) -> T_co: ...


class Trainer(TrainerView):
    """Fits, validates, tests and predicts with a `Module`.

    Example:
        >>> run = Trainer(max_epochs=10).fit(model, train_loader, val_loader)
        >>> run.stop_reason, run.metrics["val_loss"], run.last_epoch.stack("loss")
    """

    def __init__(
        self,
        *,
        accelerator: str = "auto",
        strategy: str = "auto",
        devices: list[int] | str | int = "auto",
        num_nodes: int = 1,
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
        keep_outputs: bool | None = None,
        compile: bool | Literal["static"] = False,
        **unsupported: Any,
    ) -> None:
        """Check the arguments. Nothing is started or written until a run begins.

        Args:
            accelerator: "cpu", "gpu", or "auto" for a GPU if there is one.
            strategy: "ddp" or "fsdp" for several processes; "auto" is DDP when there are several.
            devices: How many processes to run on each machine, or which GPUs.
            num_nodes: How many machines take part.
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
            num_sanity_val_steps: Validation batches to try before training: 2 by default, and -1 for all.
            log_every_n_steps: Write a point to the loggers every so many steps: 50 by default.
            enable_checkpointing: Add a ModelCheckpoint if there is none (the default).
            enable_progress_bar: Show progress (the default).
            enable_model_summary: Print the model's layers when a fit begins (the default).
            accumulate_grad_batches: Make one update from this many batches, weighted by their sizes.
            gradient_clip_val: Clip the gradients to this norm or value.
            gradient_clip_algorithm: "norm" (the default) or "value".
            deterministic: Have torch use deterministic algorithms, or with "warn" prefer them.
            benchmark: Let cuDNN choose its kernels by timing them.
            inference_mode: Use torch.inference_mode in validate, test and predict, or else no_grad.
            use_distributed_sampler: Divide the batches between the processes.
            profiler: "simple" tells where the time went, and "pytorch" writes a trace.
            detect_anomaly: Have autograd name the operation that gives a NaN.
            sync_batchnorm: Compute batch norm's statistics over all processes.
            reload_dataloaders_every_n_epochs: Ask for the loaders again every so many epochs.
            default_root_dir: The folder or URL for logs and checkpoints. By default the current folder.
            enable_autolog_hparams: Give the loggers the saved hyperparameters.
            output_memory: The bytes of an epoch's outputs that are held in memory.
            keep_outputs: Past that, true moves outputs to disk even if nothing declares that it reads
                them. False keeps only scalars from the start.
            compile: True compiles the steps with torch.compile; "static" captures the whole update.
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
        if deterministic:
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # cuBLAS reads it when it starts.
        settings = Settings(
            Limits.parse(max_epochs, max_steps, max_time, min_epochs, min_steps),
            ValidationSchedule.parse(val_check_interval, check_val_every_n_epoch, num_sanity_val_steps),
            UpdateSettings(accumulate_grad_batches, gradient_clip_val, gradient_clip_algorithm),
            OutputSettings(
                output_memory, keep_outputs, 50 if log_every_n_steps is None else log_every_n_steps
            ),
            TorchSettings(deterministic, benchmark, detect_anomaly, inference_mode, compile),
            DataSettings(limits, reload_dataloaders_every_n_epochs, overfit, use_distributed_sampler),
        )
        root_dir = files.resolve(default_root_dir or os.getcwd())
        chosen = choose_strategy(accelerator, strategy, devices, num_nodes, sync_batchnorm)
        enabled = {name: value for name, value in self.arguments.items() if name.startswith("enable_")}
        self._equipment = Equipment(
            settings,
            chosen,
            Precision(precision, chosen.root_device),
            assembly.make_profiler(profiler),
            assembly.with_default_callbacks(callbacks, **enabled),
            assembly.make_loggers(logger, root_dir),
            root_dir,
            enable_autolog_hparams,
            self.arguments,
            is_dry=bool(fast_dev_run),
        )
        self._is_running, chosen.saver = False, self._save
        if compile:
            self._compile(compile)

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
        run = self._begin(
            FitRun, Entry.FITTING, model, datamodule, {"train": train_dataloaders, "val": val_dataloaders}
        )
        earlier = self._fit if self._fit is not None and self._fit.module is run.module else None
        with self._running(run), stopping_on_signals(run), run:
            origin = run.find_origin(ckpt_path, weights_only, earlier)
            self._fit = run
            try:
                run.train(origin)
            finally:  # A fit that never got under way leaves the one before it ready to go on.
                self._fit = run if run.continuation is not None else earlier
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
        background: bool = False,
    ) -> None:
        """Write a checkpoint. With several processes, call it on all of them.

        Args:
            filepath: A path or an fsspec URL.
            weights_only: Leave out all that only a resume needs.
            storage_options: Must be `None`; fsspec's own configuration holds a file system's options.
            copies: More paths that get the same content.
            replaces: Files to delete once the new ones are safe.
            background: During a run, return once the state is copied, and write while training goes on.
        """
        self._started()
        if storage_options is not None:
            raise TypeError(
                "storage_options is not supported. Give a remote file system its options through "
                "fsspec's configuration: fsspec.config.conf, or FSSPEC_* environment variables."
            )
        self.strategy.save_together([filepath, *copies], replaces, weights_only, background)

    def _save(
        self,
        paths: Sequence[str | Path],
        replaces: Sequence[str],
        weights_only: bool | None,
        background: bool,
    ) -> None:
        run, fit, writer = self._started(), self._fit, self._equipment.writer
        fit = fit if fit is not None and fit.module is run.module else None
        record = fit.lineage.record.to_json(self.global_step, fit.module, fit.datamodule) if fit else None
        background = background and self._is_running
        with fit.optimization.modes.saving() if fit and fit.optimization else nullcontext():
            if weights_only or fit is None or fit.continuation is None:
                checkpoint = run.checkpointing.gather(None, None, record)
            else:
                place, attached = attachments.take_out(fit.continuation.place())
                checkpoint = fit.checkpointing.gather(fit.continuation.configuration, place, record)
                checkpoint[attachments.KEY] = writer.relay.gather(attached, self.strategy)
            self.strategy.write_checkpoint(writer, checkpoint, paths, replaces, background)
        if not self._is_running:
            writer.close()
        if not background:
            self.strategy.barrier("save_checkpoint")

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
        if model is None:
            if self._run is None:
                raise TypeError(f"Trainer.{stage} needs a module, since this Trainer has not run one yet.")
            model, saver = self._run.module, self.checkpoint_callback
            if ckpt_path is None and saver is not None and saver.best_model_path:
                ckpt_path = "best"
        run = self._begin(EvaluationRun, Entry(stage.value), model, datamodule, {stage.data_name: loaders})
        is_new = self._run is None or self._run.module is not run.module
        if self._fit is not None and self._fit.module is run.module:  # Training may have changed its hparams.
            run.experiment = self._fit.lineage.record.experiment
        with self._running(run), stopping_on_signals(run), run:
            run.prepare(stage, ckpt_path, weights_only, self.run_record)
            if is_new:
                run.log_hyperparameters()
            return run.evaluate(stage, keep, verbose)

    def _begin(
        self, kind: type[R], entry: Entry, given: object, datamodule: Any, loaders: dict[str, Any]
    ) -> R:
        """Check what an entry point was given, and make its run."""
        if self._is_running:
            raise RuntimeError(
                f"Trainer.{entry} was called during Trainer.{self.state.fn}. Use a second Trainer."
            )
        model: Any = uncompiled(given)
        check_base_class(model, Module, "model")
        check_hooks(model)
        if model is not given and self._equipment.compiled is None:
            self._compile(True)
            notice(
                "The module came wrapped by torch.compile, so its steps are compiled, with default options."
            )
        datamodule, loaders = assembly.sort_data(datamodule, loaders, entry)
        if self._run is None or self._run.module is not model:
            self.callbacks[:] = assembly.merge_callbacks(self.callbacks, model.configure_callbacks())
        elif datamodule is None and all(loader is None for loader in loaders.values()):
            fit = self._fit if self._fit is not None and self._fit.module is model else None
            datamodule = self._run.datamodule or (fit.datamodule if fit else None)
            loaders = fit.loaders if fit else {}
        self.state.begin(entry)
        return kind(self, self._equipment, model, datamodule, loaders)

    @contextmanager
    def _running(self, run: Run) -> Iterator[None]:
        self._run, self._is_running = run, True
        try:
            yield
        finally:
            self._is_running = False

    def __getstate__(self) -> dict[str, Any]:
        """A copy has the settings, callbacks, loggers and counters, but not the loaders or the module."""
        return vars(self) | {"_run": None, "_fit": None, "_is_running": False}

    def _compile(self, mode: bool | str) -> None:
        from .compile import compiled  # It brings in torch's compiler.

        self._equipment.settings.torch.compile, self._equipment.compiled = mode, compiled

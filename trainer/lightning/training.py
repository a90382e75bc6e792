"""Lightning's side of Treadle's training loop: its hooks, its counters, its limits and its schedulers."""

import math
import sys
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ..core.hooks import Hook
from ..optimization import choose_optimization
from ..optimization.base import Optimization
from ..optimization.config import OptimizerConfig
from ..optimization.modes import OptimizerModes
from ..state import Stage, StopReason
from .data import Loaders
from .hooks import Listener, StageHooks
from .metrics import logging_interval
from .mixins import overridden

if TYPE_CHECKING:
    from .fit import Fit

_UPDATE_HOOKS = (
    "on_before_zero_grad",
    "optimizer_zero_grad",
    "on_before_backward",
    "backward",
    "on_after_backward",
    "on_before_optimizer_step",
)


class TrainingHooks(StageHooks):
    """Does for Lightning's fit loop what that would do around its batches and epochs.

    Lightning's objects stay the truth about the limits, optimizers, schedulers and callbacks, since programs
    change those during a fit. Treadle's settings follow them after each group of hooks.
    """

    _run: "Fit"

    def __init__(self, run: "Fit", loaders: Loaders) -> None:
        super().__init__(run, Stage.TRAINING, loaders)
        self._loop = self._trainer.fit_loop
        self._epoch_loop = self._loop.epoch_loop
        self._batches = self._epoch_loop.batch_progress
        self._progress = run.context.progress
        self._is_automatic = self._module.automatic_optimization
        self._outputs: dict[str, Any] = {}
        self._batch_under_way = -1  # A closure runs the step several times for one batch.
        self._optimizers: list[Any] = []
        self._own_backward: Listener | None = None
        # A loss that is no scalar or needs no gradient. Only the module's own `backward` can take it.
        self._odd_loss: Tensor | None = None
        self._profiling = run.cleanup.enter_context(ExitStack())  # Open while an epoch's batches run.
        self.continues_epoch = False
        """Whether the first epoch goes on from a checkpoint of Lightning's, so that it has had its start."""
        self._provide_batch_hooks(self._step, self._on_batch_start, self._on_batch_end)
        self._provide("on_train_start", self._on_start)
        self._provide("on_train_epoch_start", run.as_users("on_train_epoch_start", self._on_epoch_start))
        self._provide("on_after_update", self._on_after_update)
        self._provide("on_train_epoch_end", self._on_epoch_end)
        self._provide("on_train_end", self._on_end)
        self._provide("backward", self._bind("backward") or Tensor.backward)

    # Following Lightning's objects.

    def make_optimization(self) -> Optimization:
        """Treadle's optimization of the Trainer's optimizers. The schedulers stay Lightning's."""
        self._bind_update_hooks()
        return choose_optimization(self._context, self._optimizer_config(), ("batch",))

    def _optimizer_config(self) -> OptimizerConfig:
        self._optimizers = list(self._trainer.optimizers)
        wrapper = self._lightning.core.optimizer.LightningOptimizer
        config = OptimizerConfig(
            [one.optimizer if isinstance(one, wrapper) else one for one in self._optimizers]
        )
        config.modes = OptimizerModes([])  # A Lightning program calls `train` and `eval` on them itself.
        return config

    def _replace_optimizers(self) -> None:
        """Initialize the optimization again in place, since the loop holds it."""
        optimization: Any = self._context.optimization
        takes_optimizer_idx = (False,) if self._is_automatic else ()
        optimization.__init__(self._context, self._optimizer_config(), *takes_optimizer_idx)

    def _bind_update_hooks(self) -> None:
        listeners: dict[str, Listener | None] = {name: self._bind(name) for name in _UPDATE_HOOKS}
        self._own_backward = listeners["backward"]
        listeners["backward"] = self._backward if self._own_backward else None
        base = self._lightning.LightningModule
        clips = self._trainer.gradient_clip_val or overridden(
            self._module, base, "configure_gradient_clipping"
        )
        listeners["configure_gradient_clipping"] = self._clip if clips else None
        steps = overridden(self._module, base, "optimizer_step")
        listeners["optimizer_step"] = self._optimizer_step if steps else None
        for name, listener in listeners.items():
            setattr(self._context.hooks, name, Hook([listener] if listener else []))

    def _backward(self, loss: Tensor) -> None:
        """Call the module's `backward`. If there is an `_odd_loss`, `loss` is only the factor for it."""
        assert self._own_backward is not None
        odd_loss, self._odd_loss = self._odd_loss, None
        self._own_backward(loss if odd_loss is None else odd_loss * loss.detach())

    def _clip(self, optimizer: Any, *_: object) -> None:
        trainer = self._trainer
        value, algorithm = trainer.gradient_clip_val, trainer.gradient_clip_algorithm
        self._call(
            "configure_gradient_clipping",
            optimizer,
            gradient_clip_val=value,
            gradient_clip_algorithm=algorithm,
        )

    def _optimizer_step(self, epoch: int, batch_idx: int, _: object, closure: Callable[[], Any]) -> None:
        self._call(
            "optimizer_step", epoch, batch_idx, self._trainer.strategy._lightning_optimizers[0], closure
        )

    def follow(self) -> None:
        """Take over what a hook may have changed: the limits, the wish to stop, and the optimizers."""
        trainer, context, max_steps = self._trainer, self._context, self._epoch_loop.max_steps
        limits = context.settings.limits
        limits.max_epochs = self._loop.max_epochs
        if max_steps != -1:  # Lightning counts each optimizer's steps, and Treadle counts batches.
            max_steps = self._progress.global_step + max(0, max_steps - self._epoch_loop.global_step)
        limits.max_steps = max_steps
        context.state.should_stop = bool(trainer.should_stop) and self._loop._can_stop_early
        if trainer.should_stop and not context.state.should_stop:
            minimums = f"`min_epochs={trainer.min_epochs!r}` or `min_steps={trainer.min_steps!r}`"
            self._epoch_loop._warning_cache.info(
                f"Trainer was signaled to stop but the required {minimums} has not been met. Training will "
                "continue."
            )
        context.settings.updates.accumulate = trainer.accumulate_grad_batches
        if trainer.strategy._optimizers != self._optimizers:
            self._replace_optimizers()

    def _follow_validation_schedule(self) -> None:
        trainer, schedule = self._trainer, self._context.settings.validation
        seconds = getattr(trainer, "_val_check_time_interval", None)
        schedule.seconds = math.inf if seconds is None else seconds
        batches, every_n_epochs = trainer.val_check_batch, trainer.check_val_every_n_epoch
        is_whole_epoch = batches in (None, math.inf) or (every_n_epochs and batches == self._loop.max_batches)
        schedule.interval = 1.0 if is_whole_epoch else int(batches)
        if not self._load_validation_data():
            schedule.interval, every_n_epochs = 1.0, sys.maxsize
        schedule.every_n_epochs = every_n_epochs

    def _load_validation_data(self) -> bool:
        """Return whether this epoch has validation batches. Loaders are first requested when it has."""
        val_loop = self._epoch_loop.val_loop
        if not self._epoch_loop._should_check_val_epoch():
            return False
        if val_loop._combined_loader is None:
            self._trainer.validating = True
            val_loop.setup_data()
            self._trainer.training = True
        return not val_loop.skip

    def _skip_validation(self) -> None:
        self._run.loop.fit_state.validated_at_batch = self._progress.total_batches

    # The fit and its epochs.

    def _on_start(self) -> None:
        self._load_validation_data()
        getattr(self._loop, "_warn_if_modules_in_eval_mode", tuple)()
        self._call("on_train_start")
        self._prepare_epoch()

    def _prepare_epoch(self) -> None:
        self._bind_batch_hooks()
        self._bind_update_hooks()
        self._follow_validation_schedule()
        outputs = replace(self._context.settings.outputs, log_every_n_steps=logging_interval(self._trainer))
        self._context.settings = replace(self._context.settings, outputs=outputs)
        self.follow()

    def _on_epoch_start(self) -> None:
        epochs = self._loop.epoch_progress
        self._has_run_out = False
        if epochs.current.completed > self._progress.epoch:  # A resume has only to close this epoch.
            return
        if epochs.current.started <= self._progress.epoch:
            epochs.increment_ready()
            self._call("on_train_epoch_start")
            epochs.increment_started()
            self._run.start_batch_count()
        elif not self.continues_epoch:
            # Treadle repeats the call for an exact resume, and undoes its effects.
            self._call("on_train_epoch_start")
        self.continues_epoch = False
        self._prepare_epoch()
        self._profiling.enter_context(self._trainer.profiler.profile("run_training_epoch"))
        if self._context.state.should_stop:
            self._skip_validation()

    def _on_epoch_end(self) -> None:
        trainer, metrics, train_metrics = self._trainer, self._run.metrics, self._run.loop.train_metrics
        trainer.should_stop |= self._context.state.stop_reason is StopReason.EARLY_STOPPED
        self._end_batches()
        self._settle_batch()
        self._profiling.close()
        self._loop.epoch_progress.increment_processed()
        self._calls._call_callback_hooks(trainer, "on_train_epoch_end", monitoring_callbacks=False)
        self._calls._call_lightning_module_hook(trainer, "on_train_epoch_end")
        metrics.reduce(train_metrics, monitor=True)
        self._calls._call_callback_hooks(trainer, "on_train_epoch_end", monitoring_callbacks=True)
        metrics.reduce(train_metrics, monitor=True)
        metrics.write_epoch(train_metrics)
        self.finish_epoch()

    def finish_epoch(self) -> None:
        """What follows the epoch's end hooks. A checkpoint from one of them leaves it to the resume."""
        if self._batches.is_last_batch:
            self._step_schedulers("epoch", on_plateau=True)
        self._loop.epoch_progress.increment_completed()
        self.follow()

    def _on_end(self) -> None:
        if not self._run.requests.halted:
            self._trainer.should_stop |= self._context.state.stop_reason is StopReason.EARLY_STOPPED
            self._loop.done  # noqa: B018 (Reading it tells the user why the fit has stopped.)
            self._call("on_train_end")

    def before_validation(self) -> None:
        """Called when a validation within the fit begins."""
        self._end_batches()
        self._trainer.validating = True
        if not self._progress.batches_in_window:
            self._call("on_validation_model_zero_grad")

    def after_validation(self) -> None:
        """Called when it has ended."""
        self._trainer.training = True
        self.follow()

    # The batches.

    def _on_batch_start(self, batch: Any, batch_idx: int) -> int | None:
        batches, fetcher = self._batches, self._loaders.fetcher
        self._settle_batch()
        self._batch_under_way = self._progress.total_batches
        if batches.current.ready != batch_idx:
            self._epoch_loop._warning_cache.warn("train_dataloader yielded None, so that batch is skipped.")
            batches.increment_by(batch_idx - batches.current.ready)
        batches.increment_ready()
        if fetcher is None:
            batches.is_last_batch = batch_idx + 1 == self._loop.max_batches
        else:
            batch, batch_idx = fetcher._batch, fetcher._batch_idx
        if self._batch_start is not None:
            result = self._batch_start(batch, batch_idx)
            self.follow()
            if isinstance(result, int) and result == -1:
                self._skip_validation()
                self._step_schedulers("step", on_plateau=False)
                return -1
        batches.increment_started()
        return None

    def _step(self, batch: Any, batch_idx: int) -> Tensor | None:
        """Run the user's step. Its output goes to the hooks, and Treadle gets only the loss."""
        if self._batch_under_way != self._progress.total_batches:
            self._on_batch_start(batch, batch_idx)
        if not self._is_automatic:
            manual = self._epoch_loop.manual_optimization
            manual.on_run_start()  # The optimizers' steps count toward `global_step` until `on_run_end`.
            output = self._call_training_step(batch, batch_idx)
            manual.on_run_end()
            self._outputs = manual.output_result_cls.from_training_step_output(output).asdict()
            return None
        output = self._call_training_step(batch, batch_idx)
        automatic = self._epoch_loop.automatic_optimization
        if type(output) is Tensor:
            loss, self._outputs = output, {}
        elif type(output) is dict and isinstance(output.get("loss"), Tensor):
            loss, self._outputs = output["loss"], output
        else:
            result = automatic.output_result_cls.from_training_step_output(output)
            loss, self._outputs = result.closure_loss, result.extra
        if loss is None:
            self._epoch_loop._warning_cache.warn("`training_step` returned `None`, so the batch is skipped.")
            return None
        accumulate = self._trainer.accumulate_grad_batches
        self._outputs = {
            **self._outputs,
            "loss": loss.detach() if accumulate == 1 else loss.detach() / accumulate,
        }
        if automatic._skip_backward:
            return None
        if self._own_backward is None or (loss.requires_grad and loss.numel() == 1):
            return loss
        self._odd_loss = loss
        return torch.ones((), device=loss.device, requires_grad=True)

    def _call_training_step(self, batch: Any, batch_idx: int) -> Any:
        if self._loaders.fetcher is None:
            return self._call_step(batch, batch_idx) if self._takes_batch_idx else self._call_step(batch)
        output = self._call_fetching_step(batch)
        self._batches.is_last_batch = self._loaders.fetcher.done
        return output

    def _on_after_update(self) -> None:
        """Unlike the batch hooks, this runs on a rank that has run out of data too."""
        if self._is_automatic:
            counts = self._epoch_loop.automatic_optimization.optim_progress.optimizer
            done = 0 if self._has_run_out else 1
            counts.step.increment_by(done)
            counts.zero_grad.increment_by(done)
            if done:
                self._step_schedulers("step", on_plateau=False)
                if self._batches.is_last_batch:
                    self._step_schedulers("epoch", on_plateau=False)
        if self._epoch_loop.max_steps != -1:
            self.follow()

    def _on_batch_end(self, _: object, batch: Any, batch_idx: int) -> None:
        batches, fetcher = self._batches, self._loaders.fetcher
        outputs, self._outputs = self._outputs, {}
        if self._has_run_out:
            return
        if fetcher is not None:
            batch, batch_idx = fetcher._batch, fetcher._batch_idx
        batches.increment_processed()
        if self._bar is not None:
            self._update_bar(batches.is_last_batch, outputs, batch, batch_idx)
        if self._batch_end is not None:
            self._batch_end(outputs, batch, batch_idx)
        batches.increment_completed()
        self.follow()
        if self._context.strategy.world_size > 1:  # What follows must not differ between the ranks.
            return
        if self._trainer.should_stop:
            self._run.metrics.add_point(self._run.loop.train_metrics, is_forced=True)
        if (
            self._context.settings.limits.max_steps == self._progress.global_step
            and self._run.has_no_next_batch()
        ):
            loader = self._loaders.loaders[0]
            loader.length = loader.position  # The epoch is complete, so it is validated before the stop.

    def _settle_batch(self) -> None:
        """What Lightning does after a batch and any validation that follows it."""
        if self._epoch_loop._batches_that_stepped < self._progress.global_step:
            self._step_schedulers("step", on_plateau=True)
            self._epoch_loop._batches_that_stepped = self._progress.global_step

    def _end_batches(self) -> None:
        """Step the epoch's schedulers if the data has ended without a batch that was known to be the last."""
        if not (self._run.loop.fit_state.has_batches_left or self._batches.is_last_batch):
            self._batches.is_last_batch = True
            self._step_schedulers("epoch", on_plateau=False)

    def _step_schedulers(self, interval: str, on_plateau: bool) -> None:
        for config in self._trainer.strategy.lr_scheduler_configs:
            if config.interval == interval and config.reduce_on_plateau == on_plateau:
                self._epoch_loop._update_learning_rates(interval, on_plateau)
                return

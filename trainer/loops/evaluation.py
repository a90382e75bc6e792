"""The loop of the sanity check, validation, testing and prediction."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypedDict

import torch
from torch import nn

from .. import rng
from ..context import RunContext
from ..data.limited import LimitedLoader
from ..data.stage_loaders import StageLoaders
from ..metrics import metric_objects
from ..metrics.stage_metrics import StageMetrics
from ..results import EpochResult
from ..state import Request, Stage, TrainerFn
from .batches import BatchRunner
from .epoch import Epoch
from .requests import Requests

FLUSH_EVERY_N_BATCHES = 256
"""How often a loop empties the log buffer if nothing else does, so that its memory stays bounded."""


class SavedEvaluation(TypedDict):
    """What a checkpoint holds of an evaluation that is under way, apart from the loaders' positions."""

    has_started: bool
    epoch: dict[str, Any]
    stage_metrics: dict[str, Any]
    torchmetrics: dict[str, metric_objects.MetricState]
    rng: rng.RNGState


class EvaluationLoop:
    """Runs one stage's loaders, one after another, without gradients."""

    def __init__(
        self,
        context: RunContext,
        requests: Requests,
        stage: Stage,
        loaders: StageLoaders,
        runner: BatchRunner,
    ) -> None:
        self._context = context
        self._requests = requests
        self._stage = stage
        self._runner = runner
        self._hooks = context.hooks.for_stage(stage)
        self.loaders = loaders
        self.epoch: Epoch | None = None
        """The epoch that is under way, or else the one that ran last."""
        self.around_replay: Callable[[StageLoaders], AbstractContextManager[None]] = lambda _: nullcontext()
        """Gives a context that undoes the side effects of iterating a resumed loader up to its position."""
        self._saved: SavedEvaluation | None = None  # What was loaded, until `run` has restored it.
        self._is_under_way = False
        self._has_started = False  # Whether the epoch-start hook has run.

    def run(
        self,
        max_batches: int | float = math.inf,
        keep: bool | None = None,
        before_end_hook: Callable[[Epoch], None] | None = None,
        is_monitored: bool = True,
    ) -> EpochResult[Any]:
        """Run an epoch, or the rest of the one that `load_state_dict` was given.

        Args:
            max_batches: The most batches to take from each loader.
            keep: Overrides the Trainer's `keep_outputs`.
            before_end_hook: Runs between the epoch-end hooks and `on_*_end`, unless the run has halted.
            is_monitored: Whether callbacks and schedulers that monitor a metric may act on the values.
        """
        module, state = self._context.module, self._context.state
        self.loaders.load()
        epoch = self.epoch = Epoch(self._context, StageMetrics(self._stage, module, self.loaders.names), keep)
        if self._saved:
            epoch.load_state_dict(self._saved["epoch"])
        epoch.open()
        modes = [(submodule, submodule.training) for submodule in module.modules()]
        try:
            with self._without_gradients():
                self._start(epoch)
                self._run_loaders(epoch, max_batches)
                updates_monitors = epoch.is_complete and is_monitored
                has_ended = not self._requests.halted and epoch.call_end_hooks(
                    self._requests, updates_monitors
                )
                epoch.is_complete &= epoch.loader_idx == len(self.loaders.loaders)
                # A `terminate_epoch()` from here on is too late, and must not end the training epoch instead.
                self._requests.take(Request.END_EPOCH)
                result = epoch.close()
                self._is_under_way = False
                if has_ended and before_end_hook is not None:
                    before_end_hook(epoch)
                self._hooks.end()
                state.pending_requests &= ~Request.END_EPOCH
        finally:
            set_modes(modes)
            if state.fn is not TrainerFn.FITTING:
                # Tensors made in inference mode cannot be updated outside it, so the metrics get copies.
                metric_objects.restore(module, metric_objects.capture(module))
        self._hooks.model_train()
        return result

    def _without_gradients(self) -> AbstractContextManager[Any]:
        context = self._context
        is_distributed = context.strategy.world_size > 1 or context.strategy.device_mesh is not None
        # Within a fit, a tensor that the model caches in inference mode would break the next backward pass.
        if (
            is_distributed
            or context.state.fn is TrainerFn.FITTING
            or not context.settings.torch.inference_mode
        ):
            return torch.no_grad()
        return torch.inference_mode()

    def _start(self, epoch: Epoch) -> None:
        """Call the start hooks. If the stopped run had called them too, restoring afterwards undoes them."""
        self._has_started = self._saved is not None and self._saved["has_started"]
        if not self._has_started:
            self._restore_saved(epoch)
        self._is_under_way = True
        for loader in self.loaders.loaders:
            loader.resumable.set_epoch(epoch.number)
        if self._hooks.model_eval:
            self._hooks.model_eval()
        else:
            self._context.module.eval()
        self._hooks.start()
        self._context.strategy.sync_buffers()
        if self._has_started or self._requests.should_continue():
            self._hooks.epoch_start()
            self._has_started = True
        self._restore_saved(epoch)

    def _restore_saved(self, epoch: Epoch) -> None:
        if self._saved is not None:
            self._context.metric_tracker.buffer.flush()
            epoch.metrics.load_state_dict(self._saved["stage_metrics"])
            metric_objects.restore(self._context.module, self._saved["torchmetrics"])
            rng.restore(self._saved["rng"])
            self._saved = None

    def _run_loaders(self, epoch: Epoch, max_batches: int | float) -> None:
        """Run the batches that are left in all loaders, unless the run halts first."""
        loaders = self.loaders.loaders
        is_resumed = epoch.batches_done > 0
        while epoch.loader_idx < len(loaders) and not self._requests.halted:
            loader = loaders[epoch.loader_idx]
            with self.around_replay(self.loaders) if is_resumed else nullcontext():
                loader.open(epoch.number, max_batches)
            is_resumed = False
            self._run_batches(epoch, loader)
            if not self._requests.halted:
                self._close_loader(epoch, loader)
        epoch.resume_logging()

    def _run_batches(self, epoch: Epoch, loader: LimitedLoader) -> None:
        metric_tracker = self._context.metric_tracker
        while True:
            if self._requests.sync(loader.needs_rank_comparison) and not self._handle_requests(epoch, loader):
                return
            epoch.before_batch = metric_tracker.buffer.tick, epoch.outputs.count
            outcome = self._runner.run(epoch, loader)
            epoch.before_batch = None
            if outcome == "ran":
                self._runner.call_end_hook()
                if epoch.metrics.has_step_values:
                    metric_tracker.add_point(epoch.metrics)
                elif epoch.batches_done % FLUSH_EVERY_N_BATCHES == 0:
                    metric_tracker.buffer.flush(wait=False)
            elif outcome == "no more":
                return

    def _handle_requests(self, epoch: Epoch, loader: LimitedLoader) -> bool:
        """Act on what the ranks have agreed on between two batches. Returns whether to go on."""
        if self._requests.take(Request.END_EPOCH):
            epoch.is_complete = False
            self._close_loader(epoch, loader)
            epoch.resume_logging()
            self._context.hooks.on_terminate_epoch()
        return self._requests.apply() and epoch.is_complete

    def _close_loader(self, epoch: Epoch, loader: LimitedLoader) -> None:
        """Move on to the next loader, or past the last if the epoch was terminated."""
        if loader.resumable.is_open:
            loader.close()
            epoch.hiddens.clear()
            epoch.loader_idx = epoch.loader_idx + 1 if epoch.is_complete else len(self.loaders.loaders)

    def undo_failure(self) -> None:
        """After an exception, go back to the state from just before the failed batch or hook."""
        if self.epoch is not None and self._is_under_way:
            self.epoch.undo_failure()
            for loader in self.loaders.loaders:
                loader.restore_rng_before_wait()

    def state_dict(self) -> SavedEvaluation | None:
        """The evaluation that is under way, or that was loaded and has yet to go on."""
        if self._saved or self.epoch is None or not self._is_under_way:
            return self._saved
        return {
            "has_started": self._has_started,
            "epoch": self.epoch.state_dict(),
            "stage_metrics": self.epoch.metrics.state_dict(),
            "torchmetrics": metric_objects.capture(self._context.module),
            "rng": self._runner.rng_before_batch or rng.capture(),
        }

    def load_state_dict(self, state: SavedEvaluation) -> None:
        """Have the next `run` go on from where `state_dict` was called."""
        self._saved = state


def set_modes(modes: list[tuple[nn.Module, bool]]) -> None:
    """Put modules into train or eval mode, parents first. It calls `train`, which a module may override."""
    for module, is_training in modes:
        if module.training != is_training:
            module.train(is_training)

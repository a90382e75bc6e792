"""The loop of the sanity check, validation, testing and prediction."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import nn

from ..context import RunContext
from ..data.limited import LimitedLoader
from ..data.stage_loaders import StageLoaders
from ..metrics import stateful
from ..metrics.stage_metrics import StageMetrics
from ..results import EpochResult
from ..state import Request, Stage, TrainerFn
from ..utils import rng
from .batches import BatchRunner, Outcome
from .epoch import Epoch
from .requests import Requests


class EvaluationLoop:
    """Runs one stage's loaders, one after another, without gradients."""

    def __init__(
        self, context: RunContext, requests: Requests, stage: Stage, source: StageLoaders, runner: BatchRunner
    ) -> None:
        self._context, self._requests, self._stage = context, requests, stage
        self.loaders, self._runner = source, runner
        self._hooks = context.hooks.of_stage(stage)
        self.epoch: Epoch | None = None
        self._saved: dict[str, Any] | None = None
        self.around_replay: Callable[[StageLoaders], AbstractContextManager[None]] = lambda source: (
            nullcontext()
        )
        """Entered while a resumed loader runs again up to its position."""
        self._is_under_way = self._has_started = False

    def run(
        self,
        at_most: int | float = math.inf,
        keep: bool | None = None,
        conclude: Callable[[Epoch], None] | None = None,
    ) -> EpochResult[Any]:
        """Evaluate, or go on from the place that was loaded. `conclude` follows the epoch-end hooks."""
        context = self._context
        self.loaders.load()
        epoch = self.epoch = Epoch(
            context, StageMetrics(self._stage, context.module, self.loaders.names), keep
        )
        if self._saved:
            epoch.load_state_dict(self._saved["epoch"])
        epoch.open()
        modes = [(module, module.training) for module in context.module.modules()]
        try:
            with self._without_gradients():
                self._start(epoch)
                has_ended = self._run_loaders(epoch, self.loaders.loaders, at_most)
                has_ended = has_ended and epoch.end(self._requests, self._feeds_monitors(epoch))
                epoch.is_complete &= epoch.loader_idx == len(self.loaders.loaders)
                self._requests.take(Request.END_EPOCH)
                result, self._is_under_way = epoch.close(), False
                if has_ended and conclude is not None:
                    conclude(epoch)
                self._hooks.end()
                context.state.pending_requests &= (
                    ~Request.END_EPOCH
                )  # It came too late for the epoch that it meant.
        finally:
            set_modes(modes)
            if (
                context.state.fn is not TrainerFn.FITTING
            ):  # States made in inference mode could not be updated.
                stateful.restore(context.module, stateful.capture(context.module))
        self._hooks.model_train()
        return result

    def _start(self, epoch: Epoch) -> None:
        """Call the start hooks. A resumed evaluation is restored after those that had run before."""
        self._has_started = bool(self._saved and self._saved["has_started"])
        if not self._has_started:
            self._put_back()
        self._is_under_way = True
        for feed in self.loaders.loaders:
            feed.resumable.set_epoch(epoch.number)
        (self._hooks.model_eval or self._context.module.eval)()
        self._hooks.start()
        self._context.strategy.broadcast_buffers()
        if self._has_started or self._requests.should_continue():
            self._hooks.epoch_start()
            self._has_started = True
        self._put_back()

    def _run_loaders(self, epoch: Epoch, feeds: list[LimitedLoader], at_most: int | float) -> bool:
        """Run the batches that are left, and return whether the run goes on."""
        is_resumed = epoch.batches_done > 0
        while epoch.loader_idx < len(feeds) and not self._requests.halted:
            feed = feeds[epoch.loader_idx]
            with self.around_replay(self.loaders) if is_resumed else nullcontext():
                feed.open(epoch.number, at_most)
            is_resumed = False
            while self._goes_on(epoch, feed) and (outcome := self._run_batch(epoch, feed)) != "no more":
                if outcome == "ran":
                    self._end_batch(epoch)
            if self._requests.halted:
                break
            self._leave(epoch, feed)
        epoch.resume_logging()
        return not self._requests.halted

    def _run_batch(self, epoch: Epoch, feed: LimitedLoader) -> Outcome:
        epoch.batch_start = self._context.metric_tracker.buffer.tick, epoch.outputs.count
        outcome = self._runner.run(epoch, feed)
        epoch.batch_start = None
        return outcome

    def _goes_on(self, epoch: Epoch, feed: LimitedLoader) -> bool:
        requests = self._requests
        if not requests.sync(feed.is_fresh):
            return True
        if requests.take(Request.END_EPOCH):
            epoch.is_complete = False
            self._leave(epoch, feed)
            epoch.resume_logging()
            self._context.hooks.on_terminate_epoch()
        return requests.apply() and epoch.is_complete

    def _end_batch(self, epoch: Epoch) -> None:
        self._runner.announce_end()
        metric_tracker = self._context.metric_tracker
        if epoch.metrics.has_step_values:
            metric_tracker.add_point(epoch.metrics)
        elif epoch.batches_done % 256 == 0:
            metric_tracker.buffer.flush(wait=False)

    def _leave(self, epoch: Epoch, feed: LimitedLoader) -> None:
        if feed.resumable.is_open:
            feed.close()
            epoch.hiddens.clear()
            epoch.loader_idx = epoch.loader_idx + 1 if epoch.is_complete else len(self.loaders.loaders)

    def _feeds_monitors(self, epoch: Epoch) -> bool:
        return epoch.is_complete and self._stage is not Stage.SANITY_CHECKING

    def _without_gradients(self) -> AbstractContextManager[Any]:
        # Within a fit, a tensor that the model caches in inference mode would break the next backward pass.
        strategy = self._context.strategy
        is_plain = strategy.world_size == 1 and strategy.device_mesh is None
        is_fitting = self._context.state.fn is TrainerFn.FITTING
        if is_plain and not is_fitting and self._context.settings.torch.inference_mode:
            return torch.inference_mode()
        return torch.no_grad()

    def _put_back(self) -> None:
        """Undo what the start hooks did, in a resumed evaluation, to what the checkpoint holds."""
        if (saved := self._saved) and self.epoch is not None:
            self._context.metric_tracker.buffer.flush()
            self.epoch.metrics.load_state_dict(saved["ledger"])
            stateful.restore(self._context.module, saved["metrics"])
            rng.restore(saved["random"])
        self._saved = None

    def undo_failure(self) -> None:
        """After an exception, make the state that of the moment before the failed batch or hook."""
        if self.epoch is not None and self._is_under_way:
            self.epoch.undo_failure()
            for feed in self.loaders.loaders:
                feed.restore_rng_before_wait()

    def state_dict(self) -> dict[str, Any] | None:
        """The evaluation that is under way, if one is."""
        if self._saved or self.epoch is None or not self._is_under_way:
            return self._saved
        return {
            "has_started": self._has_started,
            "epoch": self.epoch.state_dict(),
            "ledger": self.epoch.metrics.state_dict(),
            "metrics": stateful.capture(self._context.module),
            "random": self._runner.random_before_batch or rng.capture(),
        }

    def load_state_dict(self, state: dict[str, Any] | None) -> None:
        """Have the next `run` go on from where `state_dict` was called."""
        self._saved = state


def set_modes(modes: list[tuple[nn.Module, bool]]) -> None:
    """Give each module its mode, parents first. It goes through `train`, which an adapter may override."""
    for module, is_training in modes:
        if module.training != is_training:
            module.train(is_training)

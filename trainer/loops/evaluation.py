"""The loop of the sanity check, validation, testing and prediction."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import nn

from .. import randomness
from ..data.feed import Feed
from ..data.source import Source
from ..metrics import stateful
from ..metrics.ledger import Ledger
from ..parts import Parts
from ..results import EpochResult
from ..state import Entry, Request, Stage
from .batches import BatchRunner, Outcome
from .control import Control
from .epoch import Epoch


class EvaluationLoop:
    """Runs one stage's loaders, one after another, without gradients."""

    def __init__(
        self, parts: Parts, control: Control, stage: Stage, source: Source, runner: BatchRunner
    ) -> None:
        self._parts, self._control, self._stage = parts, control, stage
        self.source, self._runner = source, runner
        self._hooks = parts.hooks.of_stage(stage)
        self.epoch: Epoch | None = None
        self._saved: dict[str, Any] | None = None
        self.around_replay: Callable[[Source], AbstractContextManager[None]] = lambda source: nullcontext()
        """Entered while a resumed loader runs again up to its position."""
        self._is_under_way = self._has_started = False

    def run(
        self,
        at_most: int | float = math.inf,
        keep: bool | None = None,
        conclude: Callable[[Epoch], None] | None = None,
    ) -> EpochResult[Any]:
        """Evaluate, or go on from the place that was loaded. `conclude` follows the epoch-end hooks."""
        parts = self._parts
        self.source.load()
        epoch = self.epoch = Epoch(parts, Ledger(self._stage, parts.module, self.source.names), keep)
        if self._saved:
            epoch.load_state_dict(self._saved["epoch"])
        epoch.open()
        modes = [(module, module.training) for module in parts.module.modules()]
        try:
            with self._without_gradients():
                self._start(epoch)
                has_ended = self._run_loaders(epoch, self.source.feeds, at_most)
                has_ended = has_ended and epoch.end(self._control, self._feeds_monitors(epoch))
                epoch.is_complete &= epoch.loader_idx == len(self.source.feeds)
                self._control.take(Request.END_EPOCH)
                result, self._is_under_way = epoch.close(), False
                if has_ended and conclude is not None:
                    conclude(epoch)
                self._hooks.end()
                parts.state.requests &= ~Request.END_EPOCH  # It came too late for the epoch that it meant.
        finally:
            set_modes(modes)
            if parts.state.fn is not Entry.FITTING:  # States made in inference mode could not be updated.
                stateful.restore(parts.module, stateful.capture(parts.module))
        self._hooks.model_train()
        return result

    def _start(self, epoch: Epoch) -> None:
        """Call the start hooks. A resumed evaluation is restored after those that had run before."""
        self._has_started = bool(self._saved and self._saved["has_started"])
        if not self._has_started:
            self._put_back()
        self._is_under_way = True
        for feed in self.source.feeds:
            feed.stream.set_epoch(epoch.number)
        (self._hooks.model_eval or self._parts.module.eval)()
        self._hooks.start()
        self._parts.strategy.agree_on_buffers()
        if self._has_started or self._control.goes_on():
            self._hooks.epoch_start()
            self._has_started = True
        self._put_back()

    def _run_loaders(self, epoch: Epoch, feeds: list[Feed], at_most: int | float) -> bool:
        """Run the batches that are left, and return whether the run goes on."""
        is_resumed = epoch.batches_done > 0
        while epoch.loader_idx < len(feeds) and not self._control.halted:
            feed = feeds[epoch.loader_idx]
            with self.around_replay(self.source) if is_resumed else nullcontext():
                feed.open(epoch.number, at_most)
            is_resumed = False
            while self._goes_on(epoch, feed) and (outcome := self._run_batch(epoch, feed)) != "no more":
                if outcome == "ran":
                    self._end_batch(epoch)
            if self._control.halted:
                break
            self._leave(epoch, feed)
        epoch.resume_logging()
        return not self._control.halted

    def _run_batch(self, epoch: Epoch, feed: Feed) -> Outcome:
        epoch.batch_start = self._parts.book.tape.tick, epoch.outputs.count
        outcome = self._runner.run(epoch, feed)
        epoch.batch_start = None
        return outcome

    def _goes_on(self, epoch: Epoch, feed: Feed) -> bool:
        control = self._control
        if not control.settle(feed.is_fresh):
            return True
        if control.take(Request.END_EPOCH):
            epoch.is_complete = False
            self._leave(epoch, feed)
            epoch.resume_logging()
            self._parts.hooks.on_terminate_epoch()
        return control.carry_out() and epoch.is_complete

    def _end_batch(self, epoch: Epoch) -> None:
        self._runner.announce_end()
        book = self._parts.book
        if epoch.ledger.has_step_values:
            book.add_point(epoch.ledger)
        elif epoch.batches_done % 256 == 0:
            book.tape.settle(wait=False)

    def _leave(self, epoch: Epoch, feed: Feed) -> None:
        if feed.stream.is_open:
            feed.close()
            epoch.hiddens.clear()
            epoch.loader_idx = epoch.loader_idx + 1 if epoch.is_complete else len(self.source.feeds)

    def _feeds_monitors(self, epoch: Epoch) -> bool:
        return epoch.is_complete and self._stage is not Stage.SANITY_CHECKING

    def _without_gradients(self) -> AbstractContextManager[Any]:
        # Within a fit, a tensor that the model caches in inference mode would break the next backward pass.
        strategy = self._parts.strategy
        is_plain = strategy.world_size == 1 and strategy.device_mesh is None
        is_fitting = self._parts.state.fn is Entry.FITTING
        if is_plain and not is_fitting and self._parts.settings.torch.inference_mode:
            return torch.inference_mode()
        return torch.no_grad()

    def _put_back(self) -> None:
        """Undo what the start hooks did, in a resumed evaluation, to what the checkpoint holds."""
        if (saved := self._saved) and self.epoch is not None:
            self._parts.book.tape.settle()
            self.epoch.ledger.load_state_dict(saved["ledger"])
            stateful.restore(self._parts.module, saved["metrics"])
            randomness.restore(saved["random"])
        self._saved = None

    def undo_failure(self) -> None:
        """After an exception, make the state that of the moment before the failed batch or hook."""
        if self.epoch is not None and self._is_under_way:
            self.epoch.undo_failure()
            for feed in self.source.feeds:
                feed.restore_rng_before_wait()

    def state_dict(self) -> dict[str, Any] | None:
        """The evaluation that is under way, if one is."""
        if self._saved or self.epoch is None or not self._is_under_way:
            return self._saved
        return {
            "has_started": self._has_started,
            "epoch": self.epoch.state_dict(),
            "ledger": self.epoch.ledger.state_dict(),
            "metrics": stateful.capture(self._parts.module),
            "random": self._runner.random_before_batch or randomness.capture(),
        }

    def load_state_dict(self, state: dict[str, Any] | None) -> None:
        """Have the next `run` go on from where `state_dict` was called."""
        self._saved = state


def set_modes(modes: list[tuple[nn.Module, bool]]) -> None:
    """Give each module its mode, parents first. It goes through `train`, which an adapter may override."""
    for module, is_training in modes:
        if module.training != is_training:
            module.train(is_training)

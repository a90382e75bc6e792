"""One call of `fit`."""

import math
import os
from dataclasses import replace
from functools import partial
from typing import Any

from torch.nn.parameter import is_lazy

from treadle.callbacks import ModelCheckpoint

from .. import randomness
from ..checkpoint import announce_resume, is_last_file
from ..data.memory import generator_states, restore_generators
from ..distributed.strategy import move_state
from ..hooks import overrides
from ..loops.epoch import Epoch
from ..loops.fit import FitLoop
from ..loops.resume import Place
from ..metrics import stateful
from ..notices import notice, warn
from ..optimization.base import Optimization
from ..optimization.choose import choose_optimization
from ..optimization.configuration import read_configuration
from ..optimization.rates import Rates
from ..results import FitResult
from ..results.types import FrozenMetrics
from ..state import Progress, Stage
from ..storage import files
from ..storage.reading import LAST, is_later
from .origin import Origin
from .run import Run


class FitRun(Run):
    """A fit. Afterwards it holds the place from which another call goes on."""

    loop: FitLoop | None = None
    optimization: Optimization | None = None
    _place: Place | None = None
    _stopped_at: Origin | None = None
    _trainable: frozenset[str] = frozenset()
    _rates_at_end: Rates | None = None
    _setup_random: randomness.RandomState | None = None

    def find_origin(
        self, ckpt_path: files.PathLike | None, weights_only: bool | None, earlier: "FitRun | None"
    ) -> Origin:
        """What this fit starts from. It is checked, as the module is, before anything is written."""
        self.step(Stage.TRAINING)
        if not overrides(self.module, "configure_optimizers"):
            raise TypeError(
                f"Trainer.fit needs {type(self.module).__name__}.configure_optimizers. Define it."
            )
        checkpoint, path = self.read(ckpt_path, weights_only), str(self.ckpt_path)
        if checkpoint is None:
            origin = Origin() if earlier is None else earlier._as_origin()
            origin.check_trainable(self._trainable_names())
            return origin
        if self.continues_last:
            self.checkpointing.check_same_experiment(checkpoint, path)
        if self.parts.strategy.is_global_zero:
            announce_resume(checkpoint, path)
        origin = Origin.of_checkpoint(checkpoint, path, self.parts.strategy)
        if origin.logs and not self.continues_last and _is_outdated_copy(checkpoint, path):
            origin.logs = ()
        return origin

    def _as_origin(self) -> Origin:
        """Where this fit stopped. After an exception, the epoch that it was in starts again."""
        assert self.optimization is not None and self.loop is not None and self._rates_at_end is not None
        progress, configuration, origin = (
            self.parts.progress,
            self.optimization.configuration,
            self._stopped_at,
        )
        if origin is None:
            origin = Origin(Progress(progress.epoch, progress.global_step), history=self.loop.course.history)
            notice(f"The last fit ended in an exception, so epoch {progress.epoch} starts again.")
        is_untouched = origin.rates is not None and self._rates_at_end.is_current()
        return replace(
            origin,
            configuration=configuration,
            rates=origin.rates if is_untouched else Rates(configuration),
            last_validation=self.loop.last_validation,
            trainable=self._trainable,
            sources=dict(self.sources),
        )

    def _note_end(self) -> None:
        """Note what the user may change before calling `fit` again."""
        assert self.optimization is not None
        self._trainable, self._rates_at_end = self._trainable_names(), Rates(self.optimization.configuration)

    def train(self, origin: Origin) -> None:
        """Fit, up to and including `teardown`."""
        self._set_up_from(origin)
        self.hooks.on_fit_start()
        if origin.configuration is None:
            self.log_hyperparameters()
        loop, place = self._build_loop()
        self._cleanup.callback(self._note_end)
        loop.course.history, loop.last_validation = list(origin.history), origin.last_validation
        if origin.place is not None:
            origin.place = place.load_state_dict(origin.place, origin.world_size)
        else:
            if loop.validation is not None and not origin.is_resumed:
                self._check_sanity(loop)
            loop.source.load()
            randomness.diverge(self.parts.strategy.global_rank)
        self._point_out_surprises()
        if not origin.has_optimizer_states:
            origin.checkpoint = None
        if self.control.goes_on():
            if limit := loop.timetable.limit_reached(loop.course):
                if self.parts.strategy.is_global_zero and self.parts.progress.global_step:
                    notice(f"Nothing is left to do: {limit.value} has been reached. Raise it to train on.")
                self._stopped_at, self.parts.state.stop_reason = self._here(), limit
                loop.advance_epoch()
            else:
                loop.run(partial(self._put_back, origin) if origin.is_resumed else None)
        self.tear_down()

    def _set_up_from(self, origin: Origin) -> None:
        """Everything up to `on_fit_start`."""
        place, self._earlier_sources = origin.place, origin.sources
        self.source("train")
        self.parts.progress.become(origin.progress)
        self.checkpointing.continue_logs(origin.logs)
        self.equipment.reset_callbacks(is_fresh=not origin.is_resumed)
        self.open_logs()
        self._setup_random = self.set_up(origin.checkpoint, place and place["setup_random"])
        for name in ("train", "val"):
            if (
                place
                and place[f"{name}_data"]
                and self.has_data(name)
                and self.parts.settings.data.limits[name]
            ):
                self.source(name).load_origin(place[f"{name}_data"])
        if (configuration := origin.configuration) is None:
            configuration = read_configuration(
                self.module.configure_optimizers(), self.module.automatic_optimization
            )
        self.optimizers = configuration.optimizers
        if origin.configuration is not None:
            move_state(self.optimizers, self.parts.strategy.root_device)
        self.optimization = choose_optimization(self.parts, configuration, self.step(Stage.TRAINING).names)
        self._load_optimizers(origin, again=False)

    def _load_optimizers(self, origin: Origin, again: bool) -> None:
        if origin.rates is not None:
            origin.rates.restore()
        if origin.checkpoint is not None and origin.has_optimizer_states and self.optimization is not None:
            self.checkpointing.load_optimizers(
                origin.checkpoint, str(self.ckpt_path), self.optimization.configuration, again
            )

    def _put_back(self, origin: Origin) -> None:
        """Undo what the start hooks did as they ran again, then let go of the checkpoint."""
        self._load_optimizers(origin, again=True)
        if origin.place is not None and self._place is not None:
            self._place.put_back(origin.place)
        origin.checkpoint = origin.place = None

    def _build_loop(self) -> tuple[FitLoop, Place]:
        assert self.optimization is not None
        validation = self.evaluation(Stage.VALIDATING) if self._has_validation() else None
        runner = self.runner(Stage.TRAINING, self.step(Stage.TRAINING), self.optimization)
        self.loop = FitLoop(
            self.parts, self.control, self.source("train"), runner, self.optimization, validation
        )
        self._place = Place(self.parts, self.control, self.loop)
        self.loop.after_batch = self.equipment.writer.check
        self.control.save_point = self._save_point
        self.book.may_still_log = self._may_still_log
        return self.loop, self._place

    def _has_validation(self) -> bool:
        has_data, has_step = self.has_data("val"), overrides(self.module, "validation_step")
        if self.equipment.settings.data.limits["val"] == 0:
            return False
        if has_data and not has_step:
            warn("There is validation data but no validation_step, so there is no validation.")
        return has_data and has_step and bool(self.source("val").load())

    def _check_sanity(self, loop: FitLoop) -> None:
        """Run a few validation batches, which leave no trace."""
        at_most = self.equipment.settings.validation.sanity_batches
        feeds = self.sources["val"].feeds
        if not at_most or any(feed.stream.is_one_shot for feed in feeds) or not self.control.goes_on():
            return
        if any(map(is_lazy, self.module.parameters())):
            notice(
                "There is no sanity check, since it would draw a lazy layer's weights in training's place."
            )
            return
        generators = generator_states(self.sources["val"].generators)
        with loop.training_side.set_aside():
            metrics = stateful.capture(self.module)
            self.equipment.state.stage = Stage.SANITY_CHECKING
            self.control.save_point = lambda: None
            self.hooks.on_sanity_check_start()
            if self.control.goes_on():
                self.evaluation(Stage.SANITY_CHECKING).run(at_most)
            self.hooks.on_sanity_check_end()
            self.control.save_point = self._save_point
            stateful.restore(self.module, metrics)
        self.book.forget()
        restore_generators(self.sources["val"].generators, generators)

    def _point_out_surprises(self) -> None:
        max_steps = self.parts.settings.limits.max_steps
        if not any(module.training for module in self.module.modules()):
            warn("The whole module is in eval mode, and trains that way. Call module.train() before fit.")
        if len(self.optimizers) > 1 and max_steps != -1 and self.parts.strategy.is_global_zero:
            notice(
                f"max_steps={max_steps} counts batches (or accumulation windows), not each optimizer's steps."
            )

    def place(self) -> dict[str, Any] | None:
        """This process's place: where the fit stopped, or else where it is."""
        if self._stopped_at is not None:
            return self._stopped_at.place
        return (
            None if self._place is None else self._place.state_dict() | {"setup_random": self._setup_random}
        )

    def _here(self) -> Origin:
        assert self.optimization is not None
        progress, rates = replace(self.parts.progress), Rates(self.optimization.configuration)
        return Origin(progress, self.place(), self.parts.strategy.world_size, rates=rates)

    def _save_point(self) -> None:
        assert self.loop is not None
        self.book.agree_on_steps(self.loop.ledger)
        if self.parts.state.stop_reason is not None:
            self._stopped_at = replace(self._here(), logs=self.checkpointing.logger_states())
        self.hooks.on_save_point()

    def result(self, saver: ModelCheckpoint | None) -> FitResult[Any, Any]:
        """What `Trainer.fit` returns."""
        loop, reason = self.loop, self.parts.state.stop_reason
        assert loop is not None and reason is not None
        resumed_last = self.ckpt_path if self.ckpt_path and is_last_file(self.ckpt_path) else None
        return FitResult(
            stop_reason=reason,
            global_step=self.parts.progress.global_step,
            metrics=FrozenMetrics(self.book.latest()),
            history=tuple(map(FrozenMetrics, loop.course.history)),
            last_epoch=loop.empty_result() if loop.last_epoch is None else loop.last_epoch,
            last_validation=loop.last_validation,
            best_checkpoint=(saver.best_model_path or None) if saver else None,
            last_checkpoint=(saver.last_model_path or resumed_last) if saver else None,
        )

    def _may_still_log(self) -> bool:
        """Whether a part of the run that could log a new name has yet to run."""
        assert self.loop is not None
        course, hooks = self.loop.course, self.hooks
        if self.loop.validation is not None and not course.has_validated:
            return True
        has_epoch_hooks = hooks.training_epoch_end or hooks.on_train_epoch_end or hooks.on_epoch_result
        return not self.parts.progress.total_batches or (not course.history and bool(has_epoch_hooks))

    def _trainable_names(self) -> frozenset[str]:
        return frozenset(
            name for name, parameter in self.module.named_parameters() if parameter.requires_grad
        )

    def estimated_steps(self) -> int | float:
        """The `global_step` at which the limits will stop this fit."""
        settings = self.equipment.settings
        limits = settings.limits
        most = math.inf if limits.max_steps == -1 else limits.max_steps
        batches = math.inf if limits.max_epochs == -1 else self.source("train").load()[0].length
        if batches == math.inf:
            return most
        return min(most, math.ceil(batches / settings.updates.accumulate) * max(limits.max_epochs, 1))

    @property
    def running_epoch(self) -> Epoch | None:
        """The epoch of the stage that is running."""
        return super().running_epoch or (self.loop.epoch if self.loop else None)


def _is_outdated_copy(checkpoint: dict[str, Any], path: str) -> bool:
    """Whether the run that wrote this `last.ckpt` went on after it was copied."""
    states = [state for state in checkpoint.get("callbacks", {}).values() if "best_k_models" in state]
    lasts = {os.path.join(state["dirpath"], LAST) for state in states if state["dirpath"]}
    return files.resolve(path) not in lasts and any(is_later(one, checkpoint["global_step"]) for one in lasts)

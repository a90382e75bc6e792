"""One call of `fit`: assembling its loop, from the start or from where an earlier one stopped."""

import math
from typing import Any

from . import randomness
from .checkpoint import Checkpoint, announce_resume, is_last_file
from .data.memory import generator_states, restore_generators
from .distributed.strategy import move_state
from .hooks import overrides
from .loops.epoch import Epoch
from .loops.fit import FitLoop
from .loops.resume import Place
from .loops.steps import Step
from .metrics import stateful
from .notices import notice, warn
from .optimization.automatic import AutomaticOptimization
from .optimization.base import Optimization
from .optimization.configuration import Configuration, read_configuration
from .optimization.manual import ManualOptimization
from .optimization.stepping import parameters_of
from .run import Run
from .state import Progress, Stage


class FitRun(Run):
    """A fit. Afterwards it holds the place from which another call goes on."""

    loop: FitLoop | None = None
    optimization: Optimization | None = None
    stopped_at: dict[str, Any] | None = None
    _place: Place | None = None
    _logs_at_stop: list[tuple[str, dict[str, Any]]] | None = None
    _trainable: frozenset[str] = frozenset()
    _setup_random: randomness.RandomState | None = None

    def prepare(self, checkpoint: Checkpoint | None, earlier: "FitRun | None") -> tuple[FitLoop, Any]:
        """Everything up to the first hook of training. Returns the loop, and what a resume puts back."""
        step = self.step(Stage.TRAINING)
        if not overrides(self.module, "configure_optimizers"):
            raise TypeError(
                f"Trainer.fit needs {type(self.module).__name__}.configure_optimizers. Define it."
            )
        if self.equipment.settings.data.limits["train"] == 0:
            raise ValueError(
                "limit_train_batches=0 leaves nothing to train on. To only evaluate, call Trainer.validate."
            )
        source = self.source("train", earlier)
        saved, world_size = self._find_place(checkpoint, earlier)
        self.open_logs()
        self._setup_random = self.set_up(checkpoint, saved and saved["setup_random"])
        validates = self._has_validation()
        if saved is not None:
            source.load_origin(saved["train_data"])
            if validates and saved["val_data"]:
                self.source("val", earlier).load_origin(saved["val_data"])
        optimization = self.optimization = self._optimization(step, earlier)
        resumes = checkpoint is not None and "optimizer_states" in checkpoint
        if checkpoint is not None and resumes:
            self.checkpointing.load_optimizers(
                checkpoint, str(self.ckpt_path), optimization.configuration, again=False
            )
        self.hooks.on_fit_start()
        if earlier is None:
            self.log_hyperparameters()
        validates = validates and bool(self.source("val", earlier).load())
        validation = self.evaluation(Stage.VALIDATING) if validates else None
        runner = self.runner(Stage.TRAINING, step, optimization)
        loop = self.loop = FitLoop(self.parts, self.control, source, runner, optimization, validation)
        place = self._place = Place(self.parts, self.control, loop)
        loop.after_batch, self.control.save_point = self.equipment.writer.check, self._save_point
        self.book.may_still_log = self._may_still_log
        if saved is not None:
            saved = place.load_state_dict(saved, world_size)
        elif validates and not resumes and earlier is None:
            self._check_sanity(loop)

        def put_back() -> None:
            if checkpoint is not None and resumes:
                self.checkpointing.load_optimizers(
                    checkpoint, str(self.ckpt_path), optimization.configuration, again=True
                )
                checkpoint.clear()
            if saved is not None:
                place.put_back(saved)

        if saved is None:
            source.load()
            randomness.diverge(self.equipment.strategy.global_rank)
        return loop, put_back if resumes or saved is not None else None

    def _find_place(
        self, checkpoint: Checkpoint | None, earlier: "FitRun | None"
    ) -> tuple[dict[str, Any] | None, int]:
        """Set the counters, and return this process's saved place and how many processes had one."""
        strategy, saved, counters = self.equipment.strategy, None, Progress()
        world_size = strategy.world_size
        if earlier is not None:
            if earlier._trainable != (now := self._trainable_names()):
                changed = sorted(earlier._trainable ^ now)
                raise RuntimeError(
                    "Calling fit again goes on with the same optimizers, but the trainable parameters have "
                    f"changed ({', '.join(changed[:5])}{', ...' * (len(changed) > 5)}). Use a new Trainer "
                    "for the new stage."
                )
            saved = earlier.stopped_at
            if saved is None:  # It met an exception, and the epoch that it was in starts again.
                counters = Progress(self.parts.progress.epoch, self.parts.progress.global_step)
            self.checkpointing.continue_logs(earlier._logs_at_stop or ())
        elif checkpoint is not None:
            path = str(self.ckpt_path)
            if self.continues_last:
                self.checkpointing.check_same_experiment(checkpoint, path)
            if strategy.global_rank == 0:
                announce_resume(checkpoint, path)
            if places := checkpoint.get("loop"):
                world_size = len(places)
                saved = places[strategy.global_rank if world_size == strategy.world_size else 0]
            elif "optimizer_states" in checkpoint:
                counters = Progress(checkpoint.get("next_epoch", 0), checkpoint.get("global_step", 0))
            if is_last_file(path):
                self.checkpointing.continue_logs(checkpoint.get("loggers", ()))
        self.parts.progress.become(Progress(**saved["progress"]) if saved else counters)
        return saved, world_size

    def _optimization(self, step: Step, earlier: "FitRun | None") -> Optimization:
        module, is_automatic = self.module, self.module.automatic_optimization
        if earlier is not None and earlier.optimization is not None:
            configuration = earlier.optimization.configuration
            move_state(configuration.optimizers, self.equipment.strategy.root_device)
        else:
            configuration = read_configuration(module.configure_optimizers(), is_automatic)
        self.optimizers = configuration.optimizers
        takes_turns = "optimizer_idx" in step.names
        if is_automatic:
            self._check_automatic(step, configuration)
            return AutomaticOptimization(self.parts, configuration, takes_turns)
        if takes_turns:
            raise TypeError(
                "In manual mode training_step runs once per batch. Remove its optimizer_idx argument."
            )
        return ManualOptimization(self.parts, configuration)

    def _check_automatic(self, step: Step, configuration: Configuration) -> None:
        if len(configuration.optimizers) > 1 and step.takes_only_varargs:
            raise TypeError(
                "With several optimizers, training_step(*args) does not say whether it runs once for each. "
                "Name its arguments: (batch, batch_idx, optimizer_idx) for a loss each, or (batch, "
                "batch_idx) for one loss."
            )
        if not any(
            p.requires_grad for optimizer in configuration.optimizers for p in parameters_of(optimizer)
        ):
            warn(
                "No parameter of the optimizers requires a gradient, so nothing is trained until one is "
                "unfrozen."
            )

    def _has_validation(self) -> bool:
        has_data, has_step = self.has_data("val"), overrides(self.module, "validation_step")
        if self.equipment.settings.data.limits["val"] == 0:
            return False
        if has_data and not has_step:
            warn("There is validation data but no validation_step, so there is no validation.")
        return has_data and has_step

    def _check_sanity(self, loop: FitLoop) -> None:
        """Run a few validation batches, which leave no trace."""
        at_most = self.equipment.settings.validation.sanity_batches
        feeds = self.sources["val"].feeds
        if not at_most or any(feed.stream.is_one_shot for feed in feeds) or not self.control.goes_on():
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

    def train(self, checkpoint: Checkpoint | None, earlier: "FitRun | None") -> None:
        """Fit, up to and including `teardown`."""
        loop, put_back = self.prepare(checkpoint, earlier)
        self._trainable = self._trainable_names()
        limits = self.equipment.settings.limits
        is_first = self.equipment.strategy.global_rank == 0
        if not any(module.training for module in self.module.modules()):
            warn(
                "The whole module is in eval mode, and stays so while it trains. Call module.train() before "
                "fit."
            )
        if len(self.optimizers) > 1 and limits.max_steps != -1 and is_first:
            notice(
                f"max_steps={limits.max_steps} counts batches (or accumulation windows), not each "
                "optimizer's steps."
            )
        if self.control.goes_on():
            if limit := loop.limit_reached():
                if is_first and self.parts.progress.global_step:
                    notice(f"Nothing is left to do: {limit.value} has been reached. Raise it to train on.")
                self.stopped_at, self.equipment.state.stop_reason = self.place(), limit
                loop.advance_epoch()
            else:
                loop.run(put_back)
        self._trainable = self._trainable_names()
        self.tear_down()

    def place(self) -> dict[str, Any] | None:
        """This process's place: where the fit stopped, or else where it is."""
        if self.stopped_at is not None or self._place is None:
            return self.stopped_at
        return self._place.state_dict() | {"setup_random": self._setup_random}

    def _save_point(self) -> None:
        assert self.loop is not None
        self.book.agree_on_steps(self.loop.ledger)
        if self.equipment.state.stop_reason is not None:
            self.stopped_at = self.place()
            self._logs_at_stop = self.checkpointing.logger_states()
        self.hooks.on_save_point()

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

"""Keeps the user's hooks around a stop and a resume from having their effects twice.

A resumed fit calls the start hooks again, since they may set up what no checkpoint holds: a resampled
dataset, a dropout rate, an open file. Each gets the RNG state and the counters that it saw the first time,
so that it sets up the same things. Whatever it does to state that was restored is then undone.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypedDict

from torch import Tensor

from ... import rng
from ...context import RunContext
from ...core.callback import Callback
from ...core.hooks import Hook
from ...data.generators import generator_states, restore_generators
from ...data.stage_loaders import StageLoaders
from ...data.stateful import StatefulLoader
from ...metrics import metric_objects
from ...state import Phase, Stage
from ...utils.messages import first_few, notice
from .attributes import OPTIMIZERS, Attributes, Numbers
from .collected import CollectedLists
from .snapshot import (
    DATAMODULE,
    USER_ENTRIES,
    WEIGHTS,
    Digests,
    OptimizerSnapshot,
    Snapshot,
    Undoable,
    digests_of,
    is_user_defined,
)
from .state import ResumeState

_FIT_HOOKS = ("on_fit_start", "on_train_start")
_EPOCH_HOOKS = ("on_train_epoch_start",)
_VALIDATION_HOOKS = ("on_validation_start", "on_validation_epoch_start")
# These run after a stop within an epoch, and once more when the resumed epoch or validation ends.
_END_HOOKS = ("training_epoch_end", "on_train_epoch_end", "on_epoch_result", "on_validation_end")

Occasion = tuple[int, ...]
"""What a hook starts: `()` is the fit, `(epoch,)` an epoch, and `(epoch, total_batches)` a validation."""
_FIT: Occasion = ()
_NO_DIGEST = -1  # No value has this digest.


@dataclass
class FirstCall:
    """What a start hook first saw. Of the RNG state, numbers and buffers, only what it changed is kept."""

    occasion: Occasion
    random: rng.RNGState = field(default_factory=dict)
    generators: dict[str, Any] = field(default_factory=dict)
    numbers: Numbers = field(default_factory=dict)
    buffers: dict[str, Tensor] = field(default_factory=dict)
    global_step: int | None = None
    """Only for the hooks of an epoch or a validation. The fit's hooks may tell a resume by it."""
    added_groups: list[tuple[int, int]] = field(default_factory=list)
    """For each optimizer, its number of parameter groups before and after the hook."""


class SavedState(TypedDict):
    """What a checkpoint holds of `StartHooks`."""

    calls: dict[str, dict[str, Any]]  # Each hook's latest `FirstCall`, by label.
    unrecorded: list[Occasion]  # Those whose hooks ran without being recorded, in a file of format 1.
    digests: Digests  # Of the weights and the callbacks at the stop.
    validation: Occasion | None  # The validation that was under way.
    before_validation: tuple[Occasion, Digests]  # The digests before that validation's hooks ran.
    groups: list[int] | None  # Each optimizer's number of parameter groups.
    attributes: Numbers  # The plain attributes that the run had changed.
    generators: dict[str, Any]  # The states of the generators among the plain attributes.


class StartHooks:
    """Wraps the user's start hooks for one fit. It records each first call, and undoes a repeated one.

    Args:
        context: The run, whose `hooks` are replaced by wrapped ones.
        undoables: The objects whose changes are undone.
        callbacks: The user's callbacks, if they are Lightning's and so not in `context`.
    """

    def __init__(self, context: RunContext, undoables: list[Undoable], callbacks: Sequence[Any] = ()) -> None:
        self._context = context
        self._config = context.optimizer_config
        self._undoables = undoables
        self._attributes = Attributes(context)
        self._values_at_start = self._attributes.values()
        self._calls: dict[str, FirstCall] = {}
        self._before_validation: tuple[Occasion, Digests] = ((), {})
        self._end_hook_changes: list[Snapshot] = []

        # What is known of the stopped run, if this one resumes it.
        self._loaded: SavedState | None = None  # Until `finish_resume`.
        self._digests_at_stop: Digests = {}
        self._numbers_at_stop: Numbers = {}
        self._groups_at_stop: list[int] | None = None
        self._validation_at_stop: Occasion | None = None  # Until its start hooks have run again.
        self._unrecorded: list[Occasion] = []
        self._has_new_settings = False
        self._has_new_hook = False  # Whether a hook has run that the stopped run did not have.

        self._wrapped: set[str] = set()
        for name in (*_FIT_HOOKS, *_EPOCH_HOOKS, *_VALIDATION_HOOKS, *_END_HOOKS):
            self._wrap(name)
        callbacks = callbacks or context.callbacks
        self.epoch_lists = CollectedLists(context, callbacks, "on_train_epoch_start")
        self.validation_lists = CollectedLists(context, callbacks, "on_validation_epoch_start")

    def _wrap(self, name: str) -> None:
        """Route the user's listeners of one hook through this class."""
        hooks = self._context.hooks
        listeners, labels = list(getattr(hooks, name)), []
        for index, owner in enumerate(hooks.owners_of(name)):
            if not is_user_defined(getattr(owner, name)):
                continue
            self._wrapped.add(name)
            label = _label(owner, name)
            labels.append(label)
            if labels.count(label) > 1:
                label += f" #{labels.count(label)}"
            if name in _END_HOOKS:
                listeners[index] = partial(self._call_end_hook, listeners[index])
            else:
                listeners[index] = partial(self._call_start_hook, name, label, listeners[index])
        setattr(hooks, name, Hook(listeners))

    # Calling the hooks.

    def _call_start_hook(self, name: str, label: str, listener: Callable[[], object]) -> None:
        if self._context.state.stage is Stage.SANITY_CHECKING:
            listener()
            return
        occasion, first = self._occasion(name), self._calls.get(label)
        if first is not None and first.occasion == occasion:
            self._call_again(label, listener, first)
        elif occasion in self._unrecorded:
            self._calls[label] = FirstCall(occasion)
            self._call_again(label, listener, self._calls[label])
        else:
            if name in _VALIDATION_HOOKS:
                self._note_state_before_validation(occasion)
            if self._loaded is not None:
                self._has_new_hook = True
            self._call_first(label, listener, occasion)
        if name in _VALIDATION_HOOKS:
            self._validation_at_stop = None
        if name in _FIT_HOOKS:  # What these set, such as a start time, is expected to differ in a resume.
            numbers = self._attributes.numbers()
            self._values_at_start |= {key: numbers[key] for key in numbers.keys() - self._numbers_at_stop}

    def _occasion(self, name: str) -> Occasion:
        progress = self._context.progress
        if name in _FIT_HOOKS:
            return _FIT
        return (progress.epoch,) if name in _EPOCH_HOOKS else (progress.epoch, progress.total_batches)

    def _note_state_before_validation(self, occasion: Occasion) -> None:
        """Validation's hooks may swap in other weights, which on a resume the fit's hooks may swap out."""
        if self._before_validation[0] != occasion and self._wrapped.intersection(_FIT_HOOKS):
            self._before_validation = occasion, self._digests()

    def _call_first(self, label: str, listener: Callable[[], object], occasion: Occasion) -> None:
        """Call a hook, and record the earlier values of what it changes."""
        attributes, groups_before = self._attributes, self._group_counts()
        before = FirstCall(occasion, rng.capture(), generator_states(self._generators()))
        if occasion != _FIT:
            before.global_step = self._context.progress.global_step
            before.numbers = attributes.numbers()
            before.buffers = attributes.small_buffers()
        self._calls[label] = before  # The hook itself may save a checkpoint.
        try:
            listener()
        except BaseException:  # Another call of `fit` makes this first call anew.
            del self._calls[label]
            rng.restore(before.random)
            raise
        rng_after = rng.capture(before.random)
        numbers_after = attributes.numbers() if before.numbers else {}
        self._calls[label] = FirstCall(
            occasion,
            random={name: state for name, state in before.random.items() if state != rng_after[name]},
            generators=before.generators,
            numbers={name: old for name, old in before.numbers.items() if old != numbers_after.get(name)},
            buffers=attributes.changed_buffers(before.buffers),
            global_step=before.global_step,
            added_groups=list(zip(groups_before, self._group_counts(), strict=False)),
        )

    def _call_again(self, label: str, listener: Callable[[], object], first: FirstCall) -> None:
        """Repeat a call that the stopped run made, and undo what it does to restored state."""
        context = self._context
        with self._in_eval_mode(), self._undoing(label, first):
            try:
                with (
                    self._as_first_seen(first),
                    context.metric_tracker.buffer.muted(),
                    metric_objects.preserved(context.module),
                ):
                    listener()
            finally:
                self._config.modes.finish()  # The hook may have switched modes, which is no change to undo.

    def _call_end_hook(self, listener: Callable[..., object], *arguments: object) -> None:
        """Call an end hook. If the fit has stopped, keep what the hook changes, for another `fit` to undo."""
        if self._context.state.stop_reason is None:
            listener(*arguments)
            return
        snapshots = [Snapshot(one) for one in self._undoables if one.name != USER_ENTRIES]
        listener(*arguments)
        for snapshot in snapshots:
            snapshot.forget_unchanged()
        self._end_hook_changes += snapshots

    # Repeating a call and undoing it.

    @contextmanager
    def _in_eval_mode(self) -> Iterator[None]:
        """Optimizers with modes convert the weights, so snapshots are taken and restored in one mode."""
        modes = self._config.modes
        modes.stop()
        try:
            yield
        finally:
            modes.finish()
            modes.resume()

    @contextmanager
    def _as_first_seen(self, first: FirstCall) -> Iterator[None]:
        """Go back to what a hook saw the first time. Afterwards, `_undoing` restores buffers and groups."""
        rng_state, generators = rng.capture(), generator_states(self._generators())
        correct = {} if first.occasion == _FIT else self._correct_numbers()
        rng.restore(first.random)
        restore_generators(self._generators(), first.generators)
        self._attributes.set_numbers({name: first.numbers[name] for name in first.numbers.keys() & correct})
        self._attributes.set_buffers(first.buffers)
        if not self._changes_stand(first):
            for optimizer, (before, after) in zip(self._config.optimizers, first.added_groups, strict=False):
                if len(optimizer.param_groups) >= after:  # `add_param_group` refuses a parameter twice.
                    del optimizer.param_groups[before:after]
        progress = self._context.progress
        global_step = progress.global_step
        if first.global_step is not None:
            progress.global_step = first.global_step
        try:
            yield
        finally:
            progress.global_step = global_step
            rng.restore(rng_state)
            restore_generators(self._generators(), generators)
            self._attributes.set_numbers(correct)

    @contextmanager
    def _undoing(self, label: str, first: FirstCall) -> Iterator[None]:
        """Undo what a repeated call does to restored state, and tell the user of a one-off change."""
        module, stands = self._context.module, self._changes_stand(first)
        at_stop, max_groups = self._digests_for(first), self._max_groups(first)
        snapshots = [Snapshot(undoable) for undoable in self._undoables]
        optimizers = OptimizerSnapshot(module, self._config)
        try:
            yield
        finally:
            parameters_after_hook = set(module.parameters())
            changed: list[str] = []
            for snapshot in snapshots:
                if snapshot.name == WEIGHTS:
                    changed = snapshot.changed_keys() if stands else snapshot.restore(at_stop)
                else:
                    snapshot.restore(at_stop)
            if self._config.modes:  # Switching modes changes the weights by rounding.
                changed = []
            if optimizers.have_options_changed():
                changed.append("the optimizers' settings")
            if not stands:
                optimizers.restore(max_groups, removed=parameters_after_hook - set(module.parameters()))
            if changed and first.occasion == _FIT:  # These hooks are where users make one-off changes.
                self._report_change(label, changed, stands)

    def _changes_stand(self, first: FirstCall) -> bool:
        """A fork with new settings keeps what the fit's start hooks do to the weights and optimizers."""
        return self._has_new_settings and first.occasion == _FIT

    def _digests_for(self, first: FirstCall) -> Digests:
        """The digests of the state that the stopped run had when it was last in this hook's stage."""
        digests = dict(self._digests_at_stop)
        validation, before_validation = self._before_validation
        if validation == self._validation_at_stop and first.occasion != validation:
            digests |= before_validation
        if WEIGHTS in digests:  # A buffer that is set back for the call is always restored afterwards.
            digests[WEIGHTS] = digests[WEIGHTS] | dict.fromkeys(first.buffers, _NO_DIGEST)
        return digests

    def _max_groups(self, first: FirstCall) -> list[int] | None:
        """New groups stay if they get the indices that they first had. If not, the checkpoint adds them."""
        counts = self._group_counts()
        is_in_order = all(now == then for now, (then, _) in zip(counts, first.added_groups, strict=False))
        return self._groups_at_stop if is_in_order else counts

    def _correct_numbers(self) -> Numbers:
        """The plain attributes that the stopped run had changed, and that have its values now."""
        numbers = self._attributes.numbers()
        return {name: value for name, value in self._numbers_at_stop.items() if numbers.get(name) == value}

    def _report_change(self, label: str, changed: list[str], stands: bool) -> None:
        names = first_few(changed)
        if stands:
            self._notice(f"{label} changed {names}. That stands, since this run has new settings.")
        else:
            self._notice(
                f"{label} ran again and changed {names}, which was undone to keep the resume exact. "
                "To make a change at a resume, make it in a new callback or between two calls of fit."
            )

    def around_replay(self, loaders: StageLoaders) -> AbstractContextManager[None]:
        """Undo the effects of loaders that reach their positions by producing their batches again.

        Such a loader may, for example, step an environment in the module.
        """
        resumables = [loader.resumable for loader in loaders.loaders]
        can_jump = all(one.is_length_exact or isinstance(one, StatefulLoader) for one in resumables)
        return nullcontext() if can_jump else self._undoing_replay()

    @contextmanager
    def _undoing_replay(self) -> Iterator[None]:
        snapshots = [Snapshot(undoable) for undoable in self._undoables]
        correct = self._correct_numbers()
        try:
            yield
        finally:
            for snapshot in snapshots:
                snapshot.restore(self._digests_at_stop)
            self._attributes.set_numbers(correct)

    # Saving and resuming.

    def state_dict(self, phase: Phase) -> SavedState:
        """The first calls, and the digests by which a resumed fit recognizes this one's state.

        `phase` is what the loop runs next, which decides the hooks that a resume will repeat.
        """
        if self._loaded is not None:
            return self._loaded
        validation = self._occasion("on_validation_start") if phase is Phase.VALIDATE else None
        values, at_start = self._attributes.values(), self._values_at_start
        return SavedState(
            calls={label: dict(vars(call)) for label, call in self._calls.items()},
            unrecorded=self._unrecorded,
            digests=self._digests_to_save(phase, validation),
            validation=validation,
            before_validation=self._before_validation if validation else ((), {}),
            groups=self._group_counts(),
            attributes={name: value for name, value in values.items() if value != at_start.get(name)},
            generators=generator_states(self._attributes.generators()),
        )

    def _digests_to_save(self, phase: Phase, validation: Occasion | None) -> Digests:
        """Digests read every weight, so a save takes them only if resuming from it has a hook to undo."""
        if validation is not None and validation == self._validation_at_stop:
            return self._digests_at_stop  # The resumed validation has not begun, so these still hold.
        repeated = {_FIT, validation}
        if phase is not Phase.NEXT_EPOCH:
            repeated.add(self._occasion("on_train_epoch_start"))
        called = {*self._unrecorded, *(call.occasion for call in self._calls.values())}
        has_stopped = self._context.state.stop_reason is not None  # Then the end hooks may need undoing.
        return self._digests() if has_stopped or repeated & called else {}

    def load_state_dict(self, state: SavedState, resume: ResumeState) -> None:
        """Prepare to repeat the stopped run's calls. This comes before `on_fit_start`."""
        state = self._loaded = state.copy()
        if resume.world_size != self._context.strategy.world_size:  # Digests are of one rank's shards.
            state["digests"] = {}
            state["before_validation"] = ((), {})
        self._calls = {label: FirstCall(**call) for label, call in state["calls"].items()}
        self._unrecorded = state["unrecorded"]
        self._before_validation = state["before_validation"]
        self._digests_at_stop = resume.digests_in_file | state["digests"]
        self._groups_at_stop = state["groups"]
        self._validation_at_stop = state["validation"]
        self._has_new_settings = resume.has_new_settings
        self._end_hook_changes = list(resume.end_hook_changes)
        if resume.digests_at_return is not None:
            self._accept_changes_between_fits(resume.digests_at_return, state)
        self._numbers_at_stop = state["attributes"]
        for name in self._numbers_at_stop:  # They count as changed in later checkpoints, too.
            self._values_at_start.pop(name, None)
        self._attributes.set_numbers(
            {name: value for name, value in self._numbers_at_stop.items() if name.startswith(OPTIMIZERS)}
        )
        restore_generators(self._attributes.generators(), state["generators"])

    def _accept_changes_between_fits(self, at_return: Digests, state: SavedState) -> None:
        """Treat what the user has changed between two calls of `fit` as the state at the stop."""
        for name, now in self._digests().items():
            before = at_return.get(name, now)
            changed = {key: value for key, value in now.items() if before.get(key) != value}
            self._digests_at_stop[name] = self._digests_at_stop.get(name, now) | changed
        values = self._attributes.values()
        state["attributes"] = {name: values[name] for name in state["attributes"].keys() & values}

    def finish_resume(self, unloaded_weights: Mapping[str, Any]) -> None:
        """Called once training's start hooks have run again. They may have made layers for these weights."""
        state, self._loaded = self._loaded, None
        if state is None:
            return
        self._unrecorded = [occasion for occasion in self._unrecorded if occasion == state["validation"]]
        if self._end_hook_changes:
            with self._in_eval_mode():
                while self._end_hook_changes:
                    self._end_hook_changes.pop().restore(self._digests_at_stop)
        if unloaded_weights:
            module = self._context.module
            late = {name: unloaded_weights[name] for name in module.state_dict() if name in unloaded_weights}
            self._context.strategy.load_model_state(module, late, strict=False)
        restore_generators(self._attributes.generators(), state["generators"])
        if not (state["validation"] or self._has_new_hook or self._has_new_settings):
            self._report_differences(state["attributes"])

    def _report_differences(self, attributes_at_stop: Numbers) -> None:
        """Name the weights and the plain attributes that are not as they were in the stopped run."""
        if WEIGHTS in self._digests_at_stop and not self._config.modes:
            now = digests_of(self._context.module.state_dict())
            names = [name for name, then in self._digests_at_stop[WEIGHTS].items() if now.get(name) != then]
            if names:
                self._notice(
                    f"The resume is not exact: the stopped run had other values in {first_few(names)}."
                )
        values = self._attributes.values()
        names = []
        for name, then in attributes_at_stop.items():
            is_nan = then != then
            if values.get(name, then) != then and not is_nan and not name.startswith("callbacks."):
                names.append(name)
        if names:
            self._notice(
                f"The stopped run had other values in {first_few(names)}, which no checkpoint holds. If "
                "training depends on them, the resume is not exact: use a buffer, or on_save_checkpoint."
            )

    def note_return(self, resume: ResumeState) -> None:
        """Called as `fit` returns, to tell the next call what has happened since the stop."""
        resume.end_hook_changes = self._end_hook_changes
        resume.digests_at_return = self._digests()

    def _digests(self) -> Digests:
        """The digests of the weights and the callbacks, if the user has any hook that could change them."""
        if not self._wrapped:
            return {}
        wanted = [one for one in self._undoables if one.name not in (DATAMODULE, USER_ENTRIES)]
        return {undoable.name: digests_of(undoable.read()) for undoable in wanted}

    def _generators(self) -> dict[str, Any]:
        """The generators in the loaders and among the plain attributes, by name."""
        found: dict[str, Any] = {}
        for stage, loaders in self._context.stage_loaders.items():
            found |= {stage + path: generator for path, generator in loaders.generators.items()}
        return found | self._attributes.generators()

    def _group_counts(self) -> list[int]:
        return [len(optimizer.param_groups) for optimizer in self._config.optimizers]

    def _notice(self, message: str) -> None:
        if self._context.strategy.is_global_zero:
            notice(message)


def _label(owner: object, name: str) -> str:
    """A name for one object's hook, by which messages and later runs refer to it."""
    if not isinstance(owner, Callback):
        return f"module.{name}"
    qualified_name: str = getattr(getattr(owner, name), "__qualname__", type(owner).__qualname__)
    label = qualified_name.rpartition("<locals>.")[2]
    return label if label.endswith(name) else f"{label} as {name}"

"""The user's hooks around a stop and a resume, kept from having their effects twice.

A resumed fit calls the start hooks again, since they may set up what no checkpoint holds: a resampled
dataset, a dropout rate, an open file. Each gets the RNG state and the counters that it saw the first time,
so that it sets up the same things. Whatever it does to state that was restored is then undone.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torch import Tensor

from ...context import RunContext
from ...core.callback import Callback
from ...core.datamodule import DataModule
from ...core.hooks import Hook
from ...data.loader_state import generator_states, restore_generators
from ...data.stage_loaders import StageLoaders
from ...metrics import stateful
from ...optimization.configuration import OptimizerConfig
from ...state import Stage
from ...utils import rng
from ...utils.messages import notice
from .attributes import Attributes, Numbers
from .snapshot import (
    DATAMODULE,
    EXTRAS,
    WEIGHTS,
    Digests,
    OptimizerSnapshot,
    Snapshot,
    digests_of,
    is_users,
    stateful_parts,
)

_PER_FIT = ("on_fit_start", "on_train_start")
_PER_EPOCH = ("on_train_epoch_start",)
_PER_VALIDATION = ("on_validation_start", "on_validation_epoch_start")
# These run after a stop within an epoch, and once more when the resumed epoch or validation ends.
_AFTER_STOP = ("training_epoch_end", "on_train_epoch_end", "on_epoch_result", "on_validation_end")


@dataclass
class FirstCall:
    """What a start hook found when it first ran, as far as it went on to change it."""

    occasion: tuple[int, ...]
    """Which epoch or validation it started; empty for a hook that starts the fit."""
    random: rng.RNGState = field(default_factory=dict)
    generators: dict[str, Any] = field(default_factory=dict)
    numbers: Numbers = field(default_factory=dict)
    buffers: dict[str, Tensor] = field(default_factory=dict)
    added_groups: list[tuple[int, int]] = field(default_factory=list)
    """For each optimizer, its number of parameter groups before and after the hook."""


@dataclass
class Leftovers:
    """What one call of `fit` tells the next about the time after its stop."""

    undo: list[Snapshot] = field(default_factory=list)
    """What the end hooks changed after the stop, as it was before."""
    digests: Digests = field(default_factory=dict)
    """The state when `fit` returned. What differs from it later is the user's own change."""


class StartHooks:
    """Wraps the user's start hooks of one fit. It notes their first calls, and undoes repeated ones."""

    def __init__(
        self,
        context: RunContext,
        configuration: OptimizerConfig,
        callbacks: Sequence[Callback],
        datamodule: DataModule | None,
        sources: Mapping[str, StageLoaders],
    ) -> None:
        self._context, self._configuration, self._sources = context, configuration, sources
        self._stateful = stateful_parts(context, configuration, callbacks, datamodule)
        self._attributes = Attributes(context.module, datamodule, callbacks)
        self._values_at_start = self._attributes.values()
        self._calls: dict[str, FirstCall] = {}
        self._resumed: dict[str, Any] | None = None  # The state that was loaded, until training goes on.
        self._at_stop: Digests = {}
        self._before_validation: tuple[tuple[int, ...], Digests] = ((), {})
        self._resumed_validation: tuple[int, ...] | None = None  # Until its start hooks have run again.
        self._numbers_at_stop: Numbers = {}
        self._groups_at_stop: list[int] | None = None
        self._unrecorded: list[tuple[int, ...]] = []  # Occasions that began without a record of the calls.
        self._has_new_settings = self._was_changed_on_purpose = False
        self._leftovers, self._earlier = Leftovers(), Leftovers()
        self._wrapped: set[str] = set()
        for name in (*_PER_FIT, *_PER_EPOCH, *_PER_VALIDATION, *_AFTER_STOP):
            self._wrap(name, context.hooks.owners_of(name))

    def _wrap(self, name: str, owners: list[Any]) -> None:
        listeners, labels = list(getattr(self._context.hooks, name)), []
        for index, owner in enumerate(owners):
            if not is_users(method := getattr(owner, name)):
                continue
            self._wrapped.add(name)
            label = f"module.{name}"
            if isinstance(owner, Callback):
                label = getattr(method, "__qualname__", type(owner).__qualname__).rpartition("<locals>.")[2]
                label += "" if label.endswith(name) else f" as {name}"
            labels.append(label)
            label += f" #{labels.count(label)}" if labels.count(label) > 1 else ""
            call = self._end if name in _AFTER_STOP else partial(self._start, name, label)
            listeners[index] = partial(call, listeners[index])
        setattr(self._context.hooks, name, Hook(listeners))

    def _occasion(self, name: str) -> tuple[int, ...]:
        progress = self._context.progress
        if name in _PER_FIT:
            return ()
        return (progress.epoch,) if name in _PER_EPOCH else (progress.epoch, progress.total_batches)

    def _start(self, name: str, label: str, listener: Callable[[], object]) -> None:
        if self._context.state.stage is Stage.SANITY_CHECKING:
            listener()
            return
        occasion, first = self._occasion(name), self._calls.get(label)
        if first is None or first.occasion != occasion:
            first = FirstCall(occasion) if occasion in self._unrecorded else None
        if first is None:
            if name in _PER_VALIDATION:
                self._note_training_state(occasion)
            self._was_changed_on_purpose |= self._resumed is not None
            self._call_first(label, listener, occasion)
        else:
            self._calls[label] = first
            self._call_again(name, label, listener, first)
        if name in _PER_VALIDATION:
            self._resumed_validation = None
        if name in _PER_FIT:  # What these set, such as the time at the start, may well differ in a resume.
            numbers = self._attributes.numbers()
            self._values_at_start |= {key: numbers[key] for key in numbers.keys() - self._numbers_at_stop}

    def _note_training_state(self, occasion: tuple[int, ...]) -> None:
        """A validation's hooks may swap other weights in. Training's start hooks would swap these back."""
        if self._before_validation[0] != occasion and self._wrapped.intersection(_PER_FIT):
            self._before_validation = occasion, self._digests()

    def _call_first(self, label: str, listener: Callable[[], object], occasion: tuple[int, ...]) -> None:
        attributes, groups = self._attributes, self._group_counts()
        call = FirstCall(occasion, rng.capture(), generator_states(self._generators()))
        if occasion:
            call.numbers, call.buffers = attributes.numbers(), attributes.small_buffers()
        self._calls[label] = call  # Already, since the hook may save a checkpoint.
        try:
            listener()
        except BaseException:  # Another `fit` makes this first call anew.
            del self._calls[label]
            rng.restore(call.random)
            raise
        random, numbers = rng.capture(call.random), attributes.numbers() if occasion else {}
        self._calls[label] = FirstCall(
            occasion,
            {name: state for name, state in call.random.items() if state != random[name]},
            call.generators,
            {name: value for name, value in call.numbers.items() if value != numbers.get(name)},
            attributes.changed_buffers(call.buffers),
            list(zip(groups, self._group_counts(), strict=False)),
        )

    def _call_again(self, name: str, label: str, listener: Callable[[], object], first: FirstCall) -> None:
        context, configuration = self._context, self._configuration
        with ExitStack() as stack:  # It is unwound from the bottom up.
            stack.enter_context(self._in_eval_mode())
            stack.enter_context(self._undoing(name, label, first))
            stack.callback(configuration.modes.finish)
            stack.enter_context(self._as_first_seen(first))
            stack.enter_context(context.metric_tracker.buffer.muted())
            stack.enter_context(stateful.preserved(context.module))
            listener()

    @contextmanager
    def _undoing(self, name: str, label: str, first: FirstCall) -> Iterator[None]:
        """Undo what a repeated call does to restored state. In a fork, changes at the fit's start stand."""
        module, configuration = self._context.module, self._configuration
        stands, at_stop = name in _PER_FIT and self._has_new_settings, self._digests_for(name, first)
        snapshots, most_groups = [Snapshot(part) for part in self._stateful], self._most_groups(first)
        optimizers = OptimizerSnapshot(module, configuration)
        try:
            yield
        finally:
            changed, parameters = [], set(module.parameters())
            for snapshot in snapshots:
                is_weights = snapshot.part.name == WEIGHTS
                if stands and is_weights:
                    keys = snapshot.changed_keys()
                else:
                    keys = snapshot.restore(at_stop.get(snapshot.part.name))
                changed += keys if is_weights and not configuration.modes else []
            if optimizers.has_other_settings():
                changed.append("the optimizers' settings")
            if not stands:
                optimizers.restore(most_groups, removed=parameters - set(module.parameters()))
            if changed and name in _PER_FIT:  # These hooks are where users make one-off changes.
                self._report(label, changed, stands)

    def _digests_for(self, name: str, first: FirstCall) -> Digests:
        """The state that the stopped run had when it was last in this hook's stage."""
        digests, (occasion, before_validation) = dict(self._at_stop), self._before_validation
        if name not in _PER_VALIDATION and occasion == self._resumed_validation:
            digests |= before_validation
        if WEIGHTS in digests:  # No change stands in a buffer that is set back for the call.
            digests[WEIGHTS] = digests[WEIGHTS] | dict.fromkeys(first.buffers, -1)
        return digests

    def _most_groups(self, first: FirstCall) -> list[int] | None:
        """New groups stay if they land where they did the first time. If not, the checkpoint adds them."""
        counts = self._group_counts()
        is_in_order = all(now == then for now, (then, _) in zip(counts, first.added_groups, strict=False))
        return self._groups_at_stop if is_in_order else counts

    def _report(self, label: str, changed: list[str], stands: bool) -> None:
        if stands:
            self._say(f"{label} changed {_some(changed)}. That stands, since this run has new settings.")
        else:
            self._say(
                f"{label} ran again and changed {_some(changed)}, which was undone to keep the resume exact. "
                "To make a change at a resume, make it in a new callback or between two calls of fit."
            )

    @contextmanager
    def _as_first_seen(self, first: FirstCall) -> Iterator[None]:
        """Go back to what a hook found the first time. The snapshots restore the buffers and the groups."""
        random, generators = rng.capture(), generator_states(self._generators())
        right = self._right_numbers() if first.occasion else {}
        rng.restore(first.random)
        restore_generators(self._generators(), first.generators)
        self._attributes.set_numbers({name: first.numbers[name] for name in first.numbers.keys() & right})
        self._attributes.set_buffers(first.buffers)
        may_stand = self._has_new_settings and not first.occasion
        for optimizer, (before, after) in zip(
            self._configuration.optimizers, first.added_groups, strict=False
        ):
            if len(optimizer.param_groups) >= after and not may_stand:  # It would refuse them a second time.
                del optimizer.param_groups[before:after]
        try:
            yield
        finally:
            rng.restore(random)
            restore_generators(self._generators(), generators)
            self._attributes.set_numbers(right)

    def _right_numbers(self) -> Numbers:
        """The attributes that the stopped run had changed, and that have its values now."""
        numbers = self._attributes.numbers()
        return {name: value for name, value in self._numbers_at_stop.items() if numbers.get(name) == value}

    @contextmanager
    def _in_eval_mode(self) -> Iterator[None]:
        """Optimizers with modes convert the weights, so snapshots are taken and restored in one mode."""
        modes = self._configuration.modes
        modes.stop()
        try:
            yield
        finally:
            modes.finish()
            modes.resume()

    @contextmanager
    def replaying(self) -> Iterator[None]:
        """A loader runs again up to its position inside. It may step an environment in the module."""
        snapshots, right = [Snapshot(part) for part in self._stateful], self._right_numbers()
        try:
            yield
        finally:
            for snapshot in snapshots:
                snapshot.restore(self._at_stop.get(snapshot.part.name))
            self._attributes.set_numbers(right)

    def _end(self, listener: Callable[..., object], *arguments: object) -> None:
        """Call an end hook. If the fit has stopped, keep what the hook changes, for another `fit` to undo."""
        if self._context.state.stop_reason is None:
            listener(*arguments)
            return
        snapshots = [Snapshot(part) for part in self._stateful if part.name != EXTRAS]
        listener(*arguments)
        for snapshot in snapshots:
            snapshot.forget_unchanged()
        self._leftovers.undo += snapshots

    def finish_resume(self, unloaded: Mapping[str, Any]) -> None:
        """Training's start hooks have run again. Say what is not as it was in the stopped run.

        `unloaded` has the checkpoint's weights for which there was no layer yet. The hooks may have made it.
        """
        resumed, self._resumed = self._resumed, None
        if resumed is None:
            return
        self._unrecorded = [occasion for occasion in self._unrecorded if occasion == resumed["validation"]]
        if undo := self._earlier.undo:
            with self._in_eval_mode():
                while undo:
                    snapshot = undo.pop()
                    snapshot.restore(self._at_stop.get(snapshot.part.name))
        module = self._context.module
        if unloaded:
            late = {name: unloaded[name] for name in module.state_dict() if name in unloaded}
            self._context.strategy.load_model_state(module, late, strict=False)
        restore_generators(self._attributes.generators(), resumed["generators"])
        if resumed["validation"] or self._was_changed_on_purpose or self._has_new_settings:
            return
        if WEIGHTS in self._at_stop and not self._configuration.modes:
            weights = digests_of(module.state_dict())
            if names := [name for name, then in self._at_stop[WEIGHTS].items() if weights.get(name) != then]:
                self._say(f"The resume is not exact: the stopped run had other values in {_some(names)}.")
        now = self._attributes.values()
        names = [name for name, then in resumed["attributes"].items() if now.get(name, then) != then == then]
        if names := [name for name in names if not name.startswith("callbacks.")]:
            self._say(
                f"The stopped run had other values in {_some(names)}, which no checkpoint holds. If training "
                "depends on them, the resume is not exact: use a buffer, or on_save_checkpoint."
            )

    def note_end(self) -> Leftovers:
        """`fit` returns. Only a fit that stopped within an epoch has kept anything to undo."""
        self._leftovers.undo[:0] = self._earlier.undo
        self._leftovers.digests = self._digests()
        return self._leftovers

    def state_dict(self, is_in_validation: bool) -> dict[str, Any]:
        """The first calls, and digests by which a resumed fit knows this one's state."""
        if self._resumed is not None:
            return self._resumed
        at_start, values = self._values_at_start, self._attributes.values()
        validation = self._occasion(_PER_VALIDATION[0]) if is_in_validation else None
        is_unchanged = validation is not None and validation == self._resumed_validation
        return {
            "calls": {label: dict(vars(call)) for label, call in self._calls.items()},
            "unrecorded": self._unrecorded,
            "digests": self._at_stop if is_unchanged else self._digests(),
            "validation": validation,
            "before_validation": self._before_validation if is_in_validation else ((), {}),
            "groups": self._group_counts(),
            "attributes": {name: value for name, value in values.items() if value != at_start.get(name)},
            "generators": generator_states(self._attributes.generators()),
        }

    def load_state_dict(
        self, state: dict[str, Any], in_file: Digests, earlier: Leftovers | None, has_new_settings: bool
    ) -> None:
        """Prepare a resume, before `on_fit_start`.

        Args:
            state: What `state_dict` returned.
            in_file: What `digests_in` returned for the checkpoint, if there is one.
            earlier: What `note_end` returned, if this is another call of `fit` on the same objects.
            has_new_settings: Whether this run is a fork whose settings differ from its parent's.
        """
        self._resumed, self._has_new_settings = dict(state), has_new_settings
        self._calls = {label: FirstCall(**call) for label, call in state["calls"].items()}
        self._unrecorded, self._groups_at_stop = state["unrecorded"], state["groups"]
        self._at_stop, self._before_validation = in_file | state["digests"], state["before_validation"]
        self._resumed_validation = state["validation"]
        if earlier is not None:
            self._earlier = earlier
            self._accept_changes_since(earlier.digests, self._resumed)
        self._numbers_at_stop = self._resumed["attributes"]
        for name in self._numbers_at_stop:  # They count as changed from now on, too.
            self._values_at_start.pop(name, None)
        restore_generators(self._attributes.generators(), state["generators"])

    def _accept_changes_since(self, at_end: Digests, resumed: dict[str, Any]) -> None:
        """What the user has changed between two calls of `fit` is the state to go on from."""
        for part, now in self._digests().items():
            changed = {key: value for key, value in now.items() if at_end.get(part, now).get(key) != value}
            self._at_stop[part] = self._at_stop.get(part, now) | changed
        values = self._attributes.values()
        resumed["attributes"] = {name: values[name] for name in resumed["attributes"].keys() & values}

    def _digests(self) -> Digests:
        """Of the weights and the callbacks, if there is any hook that could change them."""
        parts = [part for part in self._stateful if self._wrapped and part.name not in (DATAMODULE, EXTRAS)]
        return {part.name: digests_of(part.read()) for part in parts}

    def _generators(self) -> dict[str, Any]:
        sources = self._sources.items()
        in_loaders = {name + path: one for name, source in sources for path, one in source.generators.items()}
        return in_loaders | self._attributes.generators()

    def _group_counts(self) -> list[int]:
        return [len(optimizer.param_groups) for optimizer in self._configuration.optimizers]

    def _say(self, message: str) -> None:
        if self._context.strategy.is_global_zero:
            notice(message)


def digests_in(checkpoint: Mapping[str, Any]) -> Digests:
    """The digests of the callbacks', the DataModule's and the user's own entries in a checkpoint."""
    states = {**checkpoint.get("callbacks", {}), DATAMODULE: checkpoint.get("datamodule")}
    bulk = ("state_dict", "optimizer_states", "loop", "callbacks")
    states[EXTRAS] = {key: value for key, value in checkpoint.items() if key not in bulk}
    return {name: digests_of(state) for name, state in states.items() if isinstance(state, Mapping)}


def _some(names: Sequence[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")

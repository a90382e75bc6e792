"""How each stateful part of a run is saved and loaded. The table in `manager.py` gives their order."""

# ruff: noqa: D102 (`Part` documents the methods that its subclasses override.)

from collections.abc import Callable, Mapping
from enum import Enum, Flag, auto
from functools import partial
from typing import Any

from torch import nn

from treadle.callbacks import ModelCheckpoint, Timer

from ..context import RunContext
from ..core.callback import Callback
from ..core.hooks import overrides
from ..core.hyperparameters import checkpoint_entries
from ..optimization.checkpointing.optimizers import load_optimizers, optimizer_entries, save_optimizer
from ..state import TrainerFn
from ..utils.messages import notice
from .resume.snapshot import DATAMODULE, USER_ENTRIES, WEIGHTS, Undoable, is_dense_tensor, is_user_defined
from .resume.state import Checkpoint, LoggerState, ResumeState
from .storage import frozen
from .storage.placeholders import call_load_hook, restore
from .storage.training_weights import keeping_weights_as_read


class Load(Enum):
    """The step of a run's set-up at which a part is loaded.

    An evaluation has only `AFTER_CONFIGURE_MODEL` and `AFTER_SETUP`.
    """

    BEFORE_LOGGING = auto()  # Before `setup`, unless the optimizers' settings decide whether the run forks.
    BEFORE_SETUP = auto()
    AFTER_CONFIGURE_MODEL = auto()  # Before the module is converted, moved and sharded.
    AFTER_SETUP = auto()
    AFTER_CONFIGURE_OPTIMIZERS = auto()
    AFTER_ON_FIT_START = auto()


class AfterHooks(Flag):
    """How a part is protected from the start hooks, which a resume calls again."""

    NOTHING = 0
    UNDO = auto()
    RELOAD = auto()


class Part:
    """One row of the table. It holds no state itself, and finds the objects that do in the `RunContext`."""

    is_per_rank = False
    """Whether it is stored in `checkpoint["loop"][rank]`. Another call of `fit` needs only these parts."""
    is_in_weights_only = False
    """Whether `save_checkpoint(weights_only=True)` includes it."""

    def __init__(self, step: Load, after_hooks: AfterHooks = AfterHooks.NOTHING) -> None:
        self.step = step
        self.after_hooks = after_hooks

    def save(self, context: RunContext, into: dict[str, Any]) -> None:
        """Add the part's entries to the checkpoint, or to this rank's state if it `is_per_rank`."""
        raise NotImplementedError

    def load(self, context: RunContext, resume: ResumeState) -> None:
        """Restore the part, if `resume` has it. A fit that starts afresh does not, nor may an older file."""
        raise NotImplementedError

    def undoables(self, context: RunContext) -> list[Undoable]:
        """For `UNDO`: the objects that are copied before a start hook runs again, and restored after it."""
        raise NotImplementedError

    def reload(self, context: RunContext, resume: ResumeState) -> None:
        """For `RELOAD`: restore the part once more, after the start hooks."""
        self.load(context, resume)


class LoggerStates(Part):
    """Where each log stands. A logger takes the state of the saved logger of its class."""

    def save(self, context: RunContext, into: dict[str, Any]) -> None:
        into["loggers"] = logger_states(context)

    def load(self, context: RunContext, resume: ResumeState) -> None:
        if not context.strategy.is_global_zero:
            return
        unused = list(resume.logger_states)
        for logger in context.loggers:
            for index, (class_name, state) in enumerate(unused):
                if class_name == type(logger).__qualname__:
                    logger.load_state_dict(state)
                    del unused[index]
                    break


def logger_states(context: RunContext) -> list[LoggerState]:
    """Each logger's class name and state. Only rank 0 has any."""
    if not context.strategy.is_global_zero:
        return []
    return [(type(logger).__qualname__, logger.state_dict()) for logger in context.loggers]


class SetupRNGState(Part):
    """The RNG state that `setup` saw, so that an unseeded `random_split` comes out the same on a resume."""

    is_per_rank = True

    def save(self, context: RunContext, into: dict[str, Any]) -> None:
        into["setup_random"] = context.setup_rng_state

    def load(self, context: RunContext, resume: ResumeState) -> None:
        if resume.rank_state is not None:
            context.setup_rng_state = resume.rank_state["setup_random"]


class FrozenWeights(Part):
    """The weights that `save_frozen=False` leaves out. A load takes them from the module."""

    def save(self, context: RunContext, into: dict[str, Any]) -> None:
        """The manager leaves them out last of all, so that `on_save_checkpoint` sees every weight."""

    def load(self, context: RunContext, resume: ResumeState) -> None:
        module = context.module
        if resume.checkpoint is not None:
            frozen.fill_in(resume.checkpoint, module, resume.path, module.strict_loading)
        savers = [callback for callback in context.callbacks if isinstance(callback, ModelCheckpoint)]
        if context.state.fn is TrainerFn.FITTING and not all(saver.save_frozen for saver in savers):
            frozen.note_as_built(module, context.precision.stored_type)


class DataModuleState(Part):
    """The DataModule's `state_dict`."""

    def save(self, context: RunContext, into: dict[str, Any]) -> None:
        into["datamodule"] = context.datamodule.state_dict() if context.datamodule else {}

    def load(self, context: RunContext, resume: ResumeState) -> None:
        datamodule, checkpoint = context.datamodule, resume.checkpoint
        if datamodule is None or checkpoint is None:
            return
        # Lightning stores it under the name of the class.
        state = checkpoint.get("datamodule", checkpoint.get(type(datamodule).__qualname__))
        if state:
            state = restore(state, datamodule.state_dict, "checkpoint['datamodule']", resume.path)
            datamodule.load_state_dict(state)

    def undoables(self, context: RunContext) -> list[Undoable]:
        datamodule = context.datamodule
        if datamodule is None or not overrides(datamodule, "state_dict"):
            return []
        return [Undoable(DATAMODULE, datamodule.state_dict, datamodule.load_state_dict)]


class UserEntries(Part):
    """What `on_save_checkpoint` adds to a checkpoint, and `on_load_checkpoint` takes from it."""

    def save(self, context: RunContext, into: dict[str, Any]) -> None:
        """The manager calls `on_save_checkpoint` last of all, so that the hook sees every other entry."""

    def load(self, context: RunContext, resume: ResumeState) -> None:
        if resume.checkpoint is not None:
            with keeping_weights_as_read(resume.checkpoint):
                call_load_hook(context.hooks.on_load_checkpoint, resume.checkpoint, resume.path)

    def undoables(self, context: RunContext) -> list[Undoable]:
        found = []
        for owner in (context.datamodule, context.module, *context.callbacks):
            if owner is None:
                continue
            save: Callable[..., None] = owner.on_save_checkpoint
            load: Callable[..., None] = owner.on_load_checkpoint
            if is_user_defined(save) and is_user_defined(load):
                arguments = (context.trainer, context.module) if isinstance(owner, Callback) else ()
                found.append(_entries_added_by(context, partial(save, *arguments), partial(load, *arguments)))
        return found


def _entries_added_by(
    context: RunContext, save_hook: Callable[[Checkpoint], None], load_hook: Callable[[Checkpoint], None]
) -> Undoable:
    """One object's own entries. Its hooks are given a stand-in checkpoint, since they may read from it."""
    config = context.optimizer_config
    # With several ranks, reading an optimizer's state could need a collective.
    optimizers = config.optimizers if context.strategy.world_size == 1 else []

    def standard_entries() -> Checkpoint:
        return {
            "epoch": context.progress.epoch,
            "global_step": context.progress.global_step,
            "state_dict": context.module.state_dict(),
            "optimizer_states": [save_optimizer(context, optimizer) for optimizer in optimizers],
            "lr_schedulers": [scheduler.state.capture() for scheduler in config.schedulers],
            "callbacks": {},
            **checkpoint_entries(context.module),
        }

    def added_entries() -> Checkpoint:
        checkpoint = standard_entries()
        standard_keys = set(checkpoint)
        save_hook(checkpoint)
        return {key: value for key, value in checkpoint.items() if key not in standard_keys}

    return Undoable(USER_ENTRIES, added_entries, lambda entries: load_hook(standard_entries() | entries))


class Weights(Part):
    """The module's `state_dict`. The strategy gathers it from the ranks, or shards it again."""

    is_in_weights_only = True

    def save(self, context: RunContext, into: dict[str, Any]) -> None:
        into["state_dict"] = context.strategy.model_state(context.module)

    def load(self, context: RunContext, resume: ResumeState) -> None:
        if resume.checkpoint is None:
            return
        module, path = context.module, resume.path
        weights = restore(
            resume.checkpoint["state_dict"], module.state_dict, "checkpoint['state_dict']", path
        )
        try:
            context.strategy.load_model_state(module, weights, module.strict_loading)
        except RuntimeError as error:
            error.add_note(
                f"While loading {path}. To allow missing or extra keys, set module.strict_loading = False."
            )
            raise

    def undoables(self, context: RunContext) -> list[Undoable]:
        return [Undoable(WEIGHTS, context.module.state_dict, partial(_revert_weights, context))]


def _revert_weights(context: RunContext, state: dict[str, Any]) -> None:
    """Load a `state_dict` into a module in which a hook may have added layers or resized tensors."""
    module = context.module
    current = module.state_dict(keep_vars=True)
    for name, value in list(current.items()):
        if name not in state:
            _remove_layer(module, name, state)
            del current[name]
            continue
        if is_dense_tensor(value) and is_dense_tensor(state[name]) and value.shape != state[name].shape:
            value.data = state[name].to(value.device)
            value.grad = None
        current[name] = state[name]
    context.strategy.load_model_state(module, current, strict=False)


def _remove_layer(module: nn.Module, name: str, kept: Mapping[str, Any]) -> None:
    """Delete the outermost attribute on the path `name` that holds none of the weights in `kept`."""
    owner, prefix = module, ""
    for attribute in name.split("."):
        prefix += f"{attribute}."
        if not hasattr(owner, attribute):
            return
        if not any(key.startswith(prefix) for key in kept):
            delattr(owner, attribute)
            return
        owner = getattr(owner, attribute)


class CallbackStates(Part):
    """Each callback's `state_dict`, under its `state_key`. Only a fit loads them."""

    def save(self, context: RunContext, into: dict[str, Any]) -> None:
        states = {key: callback.state_dict() for key, callback in context.callbacks_by_key.items()}
        into["callbacks"] = {key: state for key, state in states.items() if state}

    def load(self, context: RunContext, resume: ResumeState) -> None:
        if resume.checkpoint is None or context.state.fn is not TrainerFn.FITTING:
            return
        for key, state in resume.checkpoint.get("callbacks", {}).items():
            callback = context.callbacks_by_key.get(key)
            if callback is None:
                notice(f"This run has no callback {key}, so its state in the checkpoint is not used.")
                continue
            entry = f"checkpoint['callbacks'][{key!r}]"
            callback.load_state_dict(restore(state, callback.state_dict, entry, resume.path))

    def undoables(self, context: RunContext) -> list[Undoable]:
        # In `on_train_start`, a ModelCheckpoint takes over its folder and a Timer starts. Both must stand.
        return [
            Undoable(key, callback.state_dict, callback.load_state_dict)
            for key, callback in context.callbacks_by_key.items()
            if is_user_defined(callback.state_dict) and not isinstance(callback, ModelCheckpoint | Timer)
        ]


class Optimizers(Part):
    """The optimizers and their schedulers. Another call of `fit` keeps them, and restores their options."""

    def save(self, context: RunContext, into: dict[str, Any]) -> None:
        into |= optimizer_entries(context, context.optimizer_config)

    def load(self, context: RunContext, resume: ResumeState, again: bool = False) -> None:
        if resume.optimizer_options is not None:
            resume.optimizer_options.restore()
        if resume.checkpoint is not None and resume.has_optimizer_states:
            is_complete = load_optimizers(
                context, resume.checkpoint, resume.path, context.optimizer_config, again, resume.is_newest
            )
            resume.awaits_parameters = not is_complete

    def undoables(self, context: RunContext) -> list[Undoable]:
        """None: a `state_dict` cannot undo new parameter groups, so `StartHooks` uses `OptimizerSnapshot`."""
        return []

    def reload(self, context: RunContext, resume: ResumeState) -> None:
        """Load again if a start hook adds parameters, or if the file has no record of the hooks' calls."""
        if resume.awaits_parameters or resume.rank_state is None:
            context.optimizer_config.modes.eval()
            self.load(context, resume, again=True)


class LoggedCurves(Part):
    """The thinned values that `FitResult.plot` draws, and their extremes. They are the same on all ranks."""

    is_per_rank = True

    def save(self, context: RunContext, into: dict[str, Any]) -> None:
        into["curves"] = context.curves.state_dict()

    def load(self, context: RunContext, resume: ResumeState) -> None:
        if resume.rank_state is not None:
            context.curves.load_state_dict(resume.rank_state.get("curves", {}))


class AutotuneChoice(Part):
    """What `autotune` has chosen. A fork with other settings, or a fit without `autotune`, leaves it."""

    is_per_rank = True

    def save(self, context: RunContext, into: dict[str, Any]) -> None:
        if context.autotuner is not None:
            into["autotune"] = context.autotuner.state_dict()

    def load(self, context: RunContext, resume: ResumeState) -> None:
        saved = resume.rank_state.get("autotune") if resume.rank_state else None
        if not saved or resume.has_new_settings:
            return
        if context.autotuner is not None:
            context.autotuner.load_state_dict(saved)
        elif any(saved["tuning"].values()):
            notice("The stopped run had autotune=True and this one has not, so the resume is not exact.")


class StartHookCalls(Part):
    """What each start hook saw at its first call, so that a resume can repeat the call. See `StartHooks`."""

    is_per_rank = True

    def save(self, context: RunContext, into: dict[str, Any]) -> None:
        assert context.start_hooks is not None and context.rank_state is not None
        into["start_hooks"] = context.start_hooks.state_dict(context.rank_state.phase)

    def load(self, context: RunContext, resume: ResumeState) -> None:
        assert context.start_hooks is not None
        if resume.rank_state is not None:
            resume.note_unloaded_weights(context.module)
            context.start_hooks.load_state_dict(resume.rank_state["start_hooks"], resume)

    def reload(self, context: RunContext, resume: ResumeState) -> None:
        """Load the layers that the hooks have made, and put optimizers with modes back into training."""
        assert context.start_hooks is not None
        context.start_hooks.finish_resume(resume.unloaded_weights)
        context.optimizer_config.modes.resume()


class LoopState(Part):
    """The attribute of the loop's `RankState` with this name. A state of `None` has nothing to restore."""

    is_per_rank = True

    def __init__(self, name: str, after_hooks: AfterHooks = AfterHooks.NOTHING) -> None:
        super().__init__(Load.AFTER_ON_FIT_START, after_hooks)
        self.name = name

    def save(self, context: RunContext, into: dict[str, Any]) -> None:
        into[self.name] = getattr(context.rank_state, self.name).state_dict()

    def load(self, context: RunContext, resume: ResumeState) -> None:
        if resume.rank_state is not None and resume.rank_state.get(self.name) is not None:
            getattr(context.rank_state, self.name).load_state_dict(resume.rank_state[self.name])


class RNGAndFlags(LoopState):
    """Training's RNG state, and each `requires_grad` and train or eval mode that the run has changed."""

    def reload(self, context: RunContext, resume: ResumeState) -> None:
        """Reopen the training loader as well, since that may draw random numbers."""
        assert context.rank_state is not None
        if resume.rank_state is not None:
            context.rank_state.finish_resume(resume.rank_state)

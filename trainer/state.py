"""Plain types that say where a run is and what has been asked of it."""

from dataclasses import dataclass, fields
from enum import Enum, IntFlag, StrEnum, auto


class TrainerFn(StrEnum):
    """The Trainer method that is running. Its value is the `stage` that `setup` receives."""

    FITTING = "fit"
    VALIDATING = "validate"
    TESTING = "test"
    PREDICTING = "predict"


class Stage(StrEnum):
    """The kind of epoch that is running."""

    TRAINING = "train"
    SANITY_CHECKING = "sanity_check"
    VALIDATING = "validate"
    TESTING = "test"
    PREDICTING = "predict"

    @property
    def hook_name(self) -> str:
        """The stage as its hooks spell it: the `validation` in `on_validation_start`."""
        return "validation" if self in (Stage.SANITY_CHECKING, Stage.VALIDATING) else self.value

    @property
    def data_name(self) -> str:
        """The stage as its data spells it: the `val` in `val_dataloader` and `limit_val_batches`."""
        return "val" if self.hook_name == "validation" else self.value

    @property
    def step_name(self) -> str:
        """The module's method that runs a batch."""
        return "training_step" if self is Stage.TRAINING else f"{self.hook_name}_step"


class Phase(StrEnum):
    """What a fit does next. Checkpoints store it, so a resume never has to infer it from the counters.

    The members are in the order of an epoch. `FitLoop.run` shows what each does.
    """

    START_EPOCH = auto()
    TRAIN = auto()  # Once for each batch.
    CLOSE_BATCHES = auto()  # The loader has run out, or the epoch was terminated.
    VALIDATE = auto()  # Only if it is due. It can also come between two batches.
    END_EPOCH = auto()
    NEXT_EPOCH = auto()  # Like START_EPOCH, but `Progress.epoch` is still that of the epoch that has ended.


class StopReason(Enum):
    """Why `fit` returned."""

    MAX_EPOCHS = "max_epochs"
    MAX_STEPS = "max_steps"
    MAX_TIME = "max_time"
    EARLY_STOPPED = "early_stopped"
    TERMINATED = "terminated"
    SIGNAL = "signal"


class Request(IntFlag):
    """What a hook, a step, the clock or a signal has asked for. The ranks agree on these between batches."""

    NONE = 0
    SAVE = 1
    VALIDATE = 2
    END_EPOCH = 4
    EARLY_STOP = 8
    OUT_OF_TIME = 16
    TERMINATE = 32
    SIGTERM = 64
    SIGINT = 128
    SIGHUP = 256
    SIGUSR1 = 512
    BLOCKED = 1024  # Added to a signal when a rank stops while it waits for a loader that is stuck.

    SIGNAL = SIGTERM | SIGINT | SIGHUP | SIGUSR1
    HALT = TERMINATE | SIGNAL


@dataclass(slots=True)
class Progress:
    """The counters of a fit. Only the fit loop advances them. The fields' names are keys in checkpoints."""

    epoch: int = 0
    global_step: int = 0  # The accumulation windows that have ended.
    batch_idx: int = 0
    total_batches: int = 0  # Over all epochs.
    batches_in_window: int = 0  # Those whose gradients are waiting for an optimizer step.

    def copy_from(self, other: "Progress") -> None:
        """Take another's counts in place, since many objects hold a reference to this one."""
        for field in fields(self):
            setattr(self, field.name, getattr(other, field.name))


@dataclass(slots=True)
class TrainerState:
    """What the Trainer is doing now."""

    fn: TrainerFn | None = None
    stage: Stage | None = None
    stop_reason: StopReason | None = None
    should_stop: bool = False
    time_is_up: bool = False
    interrupted: bool = False
    # What this rank has asked for, and the ranks have not yet agreed on.
    pending_requests: Request = Request.NONE
    # Signals have a field of their own, since a handler may run in the middle of `pending_requests |= ...`.
    signal: Request = Request.NONE

    def begin(self, fn: TrainerFn) -> None:
        """Reset every field for a new run."""
        for field in fields(self):
            setattr(self, field.name, field.default)
        self.fn = fn

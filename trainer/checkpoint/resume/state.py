"""What a run starts from: nothing, a checkpoint, or an earlier call of `fit`."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from torch import nn

from ...core.module import Module
from ...data.stage_loaders import StageLoaders
from ...distributed.strategy import Strategy
from ...optimization.checkpointing.options import OptionsSnapshot
from ...optimization.config import OptimizerConfig
from ...results import EpochResult
from ...state import Phase, Progress
from ...utils.messages import notice
from ..storage.placeholders import require
from .snapshot import Digests, Snapshot, digests_in

Checkpoint = dict[str, Any]
LoggerState = tuple[str, dict[str, Any]]
"""A logger's class name and its `state_dict`."""


@dataclass(kw_only=True)
class ResumeState:
    """What `CheckpointManager` restores a run from. The defaults describe a run that starts afresh.

    A file and another call of `fit` are resumed by the same steps. Both have a `rank_state`. A file has the
    weights, optimizers and callbacks in `checkpoint`, while another call finds them still in their objects.
    """

    progress: Progress = field(default_factory=Progress)
    rank_state: dict[str, Any] | None = None
    """The parts that each rank has for itself. Without them, training goes on from an epoch's start."""
    world_size: int = 1
    """The number of ranks that the stopped run had."""
    logger_states: Sequence[LoggerState] = ()
    """Where the logs stood, if they are continued."""

    # Only for a checkpoint.
    checkpoint: Checkpoint | None = None
    path: str = ""
    is_newest: bool = False
    """Whether the file was found as this run's newest, by `"last"` or for a requeued job."""
    has_new_settings: bool = False
    """Whether this is a fork whose settings differ from its parent's."""
    digests_in_file: Digests = field(default_factory=dict)
    unloaded_weights: dict[str, Any] = field(default_factory=dict)
    """The weights for which the module had no layer yet, under `strict_loading = False`."""
    awaits_parameters: bool = False
    """Whether the optimizers still lack parameters that a start hook added in the stopped run."""

    # Only for another call of `fit`.
    optimizer_config: OptimizerConfig | None = None
    """The earlier call's optimizers, which are used again."""
    optimizer_options: OptionsSnapshot | None = None
    """Their learning rates and other options at the stop, or as the user has set them since."""
    stage_loaders: dict[str, StageLoaders] = field(default_factory=dict)
    history: list[dict[str, float]] = field(default_factory=list)
    last_validation: EpochResult[Any] | None = None
    end_hook_changes: list[Snapshot] = field(default_factory=list)
    """The earlier values of whatever the end hooks changed after the stop."""
    failure_notice: str = ""
    """What to tell the user, if an exception ended the earlier call."""
    # How things stood when that call returned. Any difference from these is the user's own change.
    trainable_at_return: frozenset[str] = frozenset()
    options_at_return: OptionsSnapshot | None = None
    digests_at_return: Digests | None = None

    @classmethod
    def from_checkpoint(cls, checkpoint: Checkpoint, path: str, strategy: Strategy) -> "ResumeState":
        """Lightning's checkpoints have counters but no rank states, and one of weights alone has neither."""
        resume = cls(checkpoint=checkpoint, path=path)
        if rank_states := checkpoint.get("loop"):
            require(rank_states, "checkpoint['loop']", path)
            resume.world_size = len(rank_states)
            rank = strategy.global_rank if resume.world_size == strategy.world_size else 0
            resume.rank_state = rank_states[rank]
            resume.progress = Progress(**rank_states[rank]["progress"])
            resume.digests_in_file = digests_in(checkpoint)  # Before a load hook can change the entries.
        elif resume.has_optimizer_states:
            resume.progress = Progress(checkpoint.get("next_epoch", 0), checkpoint.get("global_step", 0))
        return resume

    def for_another_fit(self, module: nn.Module) -> "ResumeState":
        """A copy of the state that a call of `fit` left, with the user's changes since then taken in."""
        assert self.optimizer_config is not None and self.options_at_return is not None
        if self.failure_notice:
            notice(self.failure_notice)
        if changed := sorted(self.trainable_at_return ^ trainable_names(module)):
            names = ", ".join(changed[:5]) + (", ..." if len(changed) > 5 else "")
            raise RuntimeError(
                "Calling fit again goes on with the same optimizers, but the trainable parameters have "
                f"changed ({names}). Use a new Trainer for the new stage."
            )
        resume = replace(self, stage_loaders=dict(self.stage_loaders))
        if self.optimizer_options is None or not self.options_at_return.is_current():
            resume.optimizer_options = OptionsSnapshot(self.optimizer_config)
        if self.rank_state is not None:
            resume.rank_state = self.rank_state | {"last_epoch": None}  # The earlier call returned it.
        return resume

    @property
    def has_optimizer_states(self) -> bool:
        """Whether there is a checkpoint that holds more than weights."""
        return self.checkpoint is not None and "optimizer_states" in self.checkpoint

    @property
    def is_another_fit(self) -> bool:
        """Whether this continues an earlier call of `fit`, with the same objects."""
        return self.optimizer_config is not None

    @property
    def is_resumed(self) -> bool:
        """Whether training has begun before."""
        return self.has_optimizer_states or self.is_another_fit

    @property
    def progress_during_setup(self) -> Progress:
        """The counters up to `on_fit_start`. As in Lightning, those of a checkpoint come only after it."""
        if not self.is_another_fit:
            return Progress()
        if self.rank_state is not None and self.rank_state["fit_state"]["phase"] == Phase.NEXT_EPOCH:
            return replace(self.progress, epoch=self.progress.epoch + 1)
        return self.progress

    def note_unloaded_weights(self, module: Module) -> None:
        """Fill `unloaded_weights`, once the module has been loaded."""
        if self.checkpoint is not None and not module.strict_loading:
            saved, own = self.checkpoint["state_dict"], module.state_dict()
            self.unloaded_weights = {name: value for name, value in saved.items() if name not in own}

    def release(self) -> None:
        """Free the saved tensors, once all has been restored."""
        self.checkpoint = None
        self.rank_state = None
        self.unloaded_weights = {}


def trainable_names(module: nn.Module) -> frozenset[str]:
    """The names of the parameters that are not frozen."""
    return frozenset(name for name, parameter in module.named_parameters() if parameter.requires_grad)

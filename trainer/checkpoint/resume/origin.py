"""What a fit starts from: nothing, a checkpoint, or an earlier call of `fit`."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from torch import nn

from ...core.module import Module
from ...data.stage_loaders import StageLoaders
from ...distributed.strategy import Strategy
from ...optimization.configuration import OptimizerConfig
from ...optimization.options_snapshot import OptionsSnapshot
from ...results import EpochResult
from ...state import Phase, Progress
from ..content import Checkpoint
from .start_hooks import Leftovers


@dataclass
class ResumeState:
    """The defaults are those of a fit that starts afresh."""

    progress: Progress = field(default_factory=Progress)
    rank_state: dict[str, Any] | None = None
    """Where this process was, if that is known exactly."""
    world_size: int = 1
    """How many processes there were."""
    logs: Sequence[tuple[str, dict[str, Any]]] = ()
    """Where the logs stood, if they are continued."""
    checkpoint: Checkpoint | None = None
    optimizer_config: OptimizerConfig | None = None
    """An earlier call's optimizers, which are used again."""
    optimizer_options: OptionsSnapshot | None = None
    """Their learning rates at the stop, or as the user has set them since."""
    history: list[dict[str, float]] = field(default_factory=list)
    last_validation: EpochResult[Any] | None = None
    trainable: frozenset[str] | None = None
    """The parameters that the optimizers were training."""
    sources: dict[str, StageLoaders] = field(default_factory=dict)
    unloaded_weights: dict[str, Any] = field(default_factory=dict)
    """The checkpoint's weights for which the module had no layer, under `strict_loading = False`."""
    leftovers: Leftovers | None = None
    has_new_settings: bool = False
    """Whether this is a fork whose settings differ from its parent's."""

    @classmethod
    def of_checkpoint(cls, checkpoint: Checkpoint, strategy: Strategy) -> "ResumeState":
        """Lightning's checkpoints have counters but no place, and one of weights alone has neither."""
        origin = cls(checkpoint=checkpoint)
        if places := checkpoint.get("loop"):
            origin.world_size = len(places)
            place = origin.rank_state = places[
                strategy.global_rank if len(places) == strategy.world_size else 0
            ]
            origin.progress = Progress(**place["progress"])
        elif origin.has_optimizer_states:
            origin.progress = Progress(checkpoint.get("next_epoch", 0), checkpoint.get("global_step", 0))
        return origin

    @property
    def has_optimizer_states(self) -> bool:
        """Whether the checkpoint holds more than weights."""
        return self.checkpoint is not None and "optimizer_states" in self.checkpoint

    @property
    def is_resumed(self) -> bool:
        """Whether training has begun before."""
        return self.has_optimizer_states or self.optimizer_config is not None

    @property
    def progress_during_setup(self) -> Progress:
        """The counters up to `on_fit_start`. As in Lightning, those of a checkpoint come only after it."""
        if self.optimizer_config is None:
            return Progress()
        has_ended_epoch = (
            self.rank_state is not None and self.rank_state["fit_state"]["phase"] == Phase.NEXT_EPOCH
        )
        return replace(self.progress, epoch=self.progress.epoch + has_ended_epoch)

    def note_unloaded_weights(self, module: Module) -> None:
        """Fill `unloaded_weights`, once the module has been loaded."""
        if self.checkpoint is not None and not module.strict_loading:
            saved, own = self.checkpoint["state_dict"], module.state_dict()
            self.unloaded_weights = {name: value for name, value in saved.items() if name not in own}

    def check_trainable(self, module: nn.Module) -> None:
        """Refuse to go on with optimizers that were made for other parameters."""
        if self.trainable is not None and (changed := sorted(self.trainable ^ trainable_names(module))):
            raise RuntimeError(
                "Calling fit again goes on with the same optimizers, but the trainable parameters have "
                f"changed ({', '.join(changed[:5])}{', ...' * (len(changed) > 5)}). Use a new Trainer "
                "for the new stage."
            )


def trainable_names(module: nn.Module) -> frozenset[str]:
    """The names of the parameters that are not frozen."""
    return frozenset(name for name, parameter in module.named_parameters() if parameter.requires_grad)

"""The sanity check: a few validation batches before training, which leave no trace."""

from collections.abc import Callable

from torch.nn.parameter import is_lazy

from ..data.memory import generator_states, restore_generators
from ..data.source import Source
from ..metrics import stateful
from ..notices import notice
from ..parts import Parts
from ..state import Stage
from .control import Control
from .evaluation import EvaluationLoop
from .training_side import TrainingSide


def check_sanity(
    parts: Parts,
    control: Control,
    training_side: TrainingSide,
    source: Source,
    make_loop: Callable[[Stage], EvaluationLoop],
) -> None:
    """Run the check, unless it would use up the data or draw what training should."""
    at_most = parts.settings.validation.sanity_batches
    if not at_most or any(feed.stream.is_one_shot for feed in source.feeds) or not control.goes_on():
        return
    if any(map(is_lazy, parts.module.parameters())):
        notice("There is no sanity check, since it would draw a lazy layer's weights in training's place.")
        return
    generators = generator_states(source.generators)
    with training_side.set_aside(), stateful.preserved(parts.module):
        parts.state.stage = Stage.SANITY_CHECKING
        parts.hooks.on_sanity_check_start()
        if control.goes_on():
            make_loop(Stage.SANITY_CHECKING).run(at_most)
        parts.hooks.on_sanity_check_end()
    parts.state.stage = None
    parts.book.forget()
    restore_generators(source.generators, generators)

"""The sanity check: a few validation batches before training, which leave no trace."""

from collections.abc import Callable

from torch.nn.parameter import is_lazy

from ..context import RunContext
from ..data.loader_state import generator_states, restore_generators
from ..data.stage_loaders import StageLoaders
from ..metrics import stateful
from ..state import Stage
from ..utils.messages import notice
from .evaluation import EvaluationLoop
from .requests import Requests
from .training_side import TrainingSide


def check_sanity(
    context: RunContext,
    requests: Requests,
    training_side: TrainingSide,
    source: StageLoaders,
    make_loop: Callable[[Stage], EvaluationLoop],
) -> None:
    """Run the check, unless it would use up the data or draw what training should."""
    at_most = context.settings.validation.sanity_batches
    if (
        not at_most
        or any(feed.resumable.is_one_shot for feed in source.loaders)
        or not requests.should_continue()
    ):
        return
    if any(map(is_lazy, context.module.parameters())):
        notice("There is no sanity check, since it would draw a lazy layer's weights in training's place.")
        return
    generators = generator_states(source.generators)
    with training_side.set_aside(), stateful.preserved(context.module):
        context.state.stage = Stage.SANITY_CHECKING
        context.hooks.on_sanity_check_start()
        if requests.should_continue():
            make_loop(Stage.SANITY_CHECKING).run(at_most)
        context.hooks.on_sanity_check_end()
    context.state.stage = None
    context.metric_tracker.clear()
    restore_generators(source.generators, generators)

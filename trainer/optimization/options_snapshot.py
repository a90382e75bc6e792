"""Learning rates and the other options of optimizers, with their schedulers, as they stand at one moment."""

from .configuration import OptimizerConfig
from .options import LayerOptions, read_options, same, without, write_options


class OptionsSnapshot:
    """A snapshot. Hooks that run after a stop, or again after a resume, must not change these twice."""

    def __init__(self, configuration: OptimizerConfig) -> None:
        self._configuration = configuration
        self._options = [read_options(optimizer) for optimizer in configuration.optimizers]
        self._schedulers = [config.state.capture() for config in configuration.schedulers]

    def is_current(self) -> bool:
        """Whether no optimizer's option has changed since."""
        now = map(read_options, self._configuration.optimizers)
        return same([*map(self._restorable, self._options)], [*map(self._restorable, now)])

    def restore(self) -> None:
        """Put everything back."""
        for optimizer, options in zip(self._configuration.optimizers, self._options, strict=True):
            write_options(optimizer, self._restorable(options))
        for config, state in zip(self._configuration.schedulers, self._schedulers, strict=True):
            config.state.restore(state)

    def _restorable(self, options: list[LayerOptions]) -> list[LayerOptions]:
        """Less what belongs with the weights: an optimizer's train or eval mode, and a wrapper's state."""
        groups = (layer["groups"] for layer in without(options, self._configuration.modes.flags))
        return [{"groups": own, "attributes": {}} for own in groups]

"""Learning rates and the other options of optimizers, with their schedulers, as they stand at one moment."""

import copy

from .configuration import Configuration


class Rates:
    """A snapshot. Hooks that run after a stop, or again after a resume, must not change these twice."""

    def __init__(self, configuration: Configuration) -> None:
        self._configuration = configuration
        self._groups = [
            (optimizer, index, copy.deepcopy({key: value for key, value in group.items() if key != "params"}))
            for optimizer in configuration.optimizers
            for index, group in enumerate(optimizer.param_groups)
        ]
        self._schedulers = [copy.copy(config.scheduler.state_dict()) for config in configuration.schedulers]

    def is_current(self) -> bool:
        """Whether no optimizer's option has changed since."""
        then, now = ([options for *_, options in one._groups] for one in (self, Rates(self._configuration)))
        return repr(then) == repr(now)  # An option may be a tensor.

    def restore(self) -> None:
        """Put everything back."""
        for optimizer, index, options in self._groups:
            for key in options.keys() - self._configuration.modes.flags:
                optimizer.param_groups[index][key] = copy.deepcopy(options[key])
        for config, state in zip(self._configuration.schedulers, self._schedulers, strict=True):
            config.scheduler.load_state_dict(copy.copy(state))

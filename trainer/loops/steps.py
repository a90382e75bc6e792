"""Calling a user's step with the arguments that it asks for."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, replace
from inspect import Parameter
from typing import Any, Self

from ..context import RunContext
from ..utils.messages import did_you_mean, warn

_NAMES = ("batch", "batch_idx", "optimizer_idx", "hiddens", "dataloader_idx")
Arguments = tuple[Any, int, int, Any, int]
_BY_NAME = _NAMES[2:]
_ABBREVIATIONS = {
    "opt_idx": "optimizer_idx", "optim_idx": "optimizer_idx", "hidden": "hiddens",
    "loader_idx": "dataloader_idx", "dl_idx": "dataloader_idx", "dataset_idx": "dataloader_idx",
}  # fmt: skip


@dataclass(frozen=True, slots=True)
class Call:
    """A function of the first few `Arguments`. Most steps are one as they stand, and need no adapter."""

    function: Callable[..., Any]
    arity: int = len(_NAMES)

    def __call__(self, arguments: Arguments) -> Any:
        """Run the step."""
        return self.function(*arguments[: self.arity])

    def in_precision(self, context: RunContext) -> Self:
        """The same call, in the run's precision."""
        return replace(self, function=context.precision.wrap(self.function))


class Step:
    """A step method, whose signature is read once."""

    def __init__(self, name: str, method: Callable[..., Any]) -> None:
        self.name, self.method = name, method
        parameters = list(inspect.signature(method).parameters.values())
        self.names = [p.name for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        self._parameters = parameters
        if "dataloader_iter" in self.names:
            raise TypeError(f"Treadle leaves out Lightning's dataloader_iter. Have {name} take a batch.")
        if not any(p.kind not in (p.KEYWORD_ONLY, p.VAR_KEYWORD) for p in parameters):
            raise TypeError(f"{name} takes no batch. Define it as {name}(self, batch, batch_idx).")

    def bind(self, several_loaders: bool) -> Call:
        """The call that passes the method those of the `Arguments` that it takes."""
        unnamed = [0, 1, 4] if several_loaders and "dataloader_idx" not in self.names else [0, 1]
        positions: list[int] = []
        keywords: dict[str, int] = {}
        has_gap = False
        for parameter in self._parameters:
            if parameter.kind is Parameter.VAR_POSITIONAL:
                positions += [] if has_gap else unnamed
            elif (source := self._source(parameter, unnamed)) is None:
                has_gap = True
            elif has_gap or parameter.kind is Parameter.KEYWORD_ONLY:
                keywords[parameter.name] = source
            else:
                positions.append(source)
        method = self.method
        if positions == list(range(len(positions))) and not keywords:
            return Call(method, len(positions))

        def pass_on(*given: Any) -> Any:  # Not with itemgetter, which torch.compile cannot trace.
            by_name = {name: given[index] for name, index in keywords.items()}
            return method(*[given[index] for index in positions], **by_name)

        return Call(pass_on)

    def _source(self, parameter: Parameter, unnamed: list[int]) -> int | None:
        if parameter.name in _BY_NAME or (
            parameter.name == "batch_idx" and parameter.kind is Parameter.KEYWORD_ONLY
        ):
            return _NAMES.index(parameter.name)
        if parameter.kind is Parameter.VAR_KEYWORD:
            return None
        if unnamed and parameter.kind is not Parameter.KEYWORD_ONLY:
            return unnamed.pop(0)
        if parameter.default is Parameter.empty:
            raise TypeError(
                f"{self.name} takes {parameter.name!r}, which Treadle does not pass. After the batch and its "
                f"index, a step can take {', '.join(_BY_NAME)}.{did_you_mean(parameter.name, _BY_NAME)}"
            )
        if meant := _ABBREVIATIONS.get(parameter.name):
            warn(f"{self.name} takes {parameter.name!r}, which Treadle never passes. Did you mean {meant!r}?")
        return None

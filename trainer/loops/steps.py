"""Getting a batch into a user's step: moving it to the device, and passing the arguments the step takes."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, replace
from inspect import Parameter
from typing import Any, Self

from ..accelerator import move_to
from ..context import RunContext
from ..utils.messages import did_you_mean, warn

Arguments = tuple[Any, int, int, Any, int]
"""All that a step can be given, in the order of `_ARGUMENT_NAMES`."""
_ARGUMENT_NAMES = ("batch", "batch_idx", "optimizer_idx", "hiddens", "dataloader_idx")
# A step gets these only by naming them. The batch and its index go by position, under any name.
_PASSED_BY_NAME = _ARGUMENT_NAMES[2:]
_ABBREVIATIONS = {
    "opt_idx": "optimizer_idx", "optim_idx": "optimizer_idx", "hidden": "hiddens",
    "loader_idx": "dataloader_idx", "dl_idx": "dataloader_idx", "dataset_idx": "dataloader_idx",
}  # fmt: skip


@dataclass(frozen=True, slots=True)
class Call:
    """A step as a function of the first `arity` of the `Arguments`. Usually that is the method itself."""

    function: Callable[..., Any]
    arity: int = len(_ARGUMENT_NAMES)

    def __call__(self, arguments: Arguments) -> Any:
        """Run the step."""
        return self.function(*arguments[: self.arity])

    def in_precision(self, context: RunContext) -> Self:
        """The same call, in the run's precision."""
        return replace(self, function=context.precision.wrap(self.function))


class Step:
    """A step method such as `training_step`. Its signature is read and checked once, at set-up."""

    def __init__(self, name: str, method: Callable[..., Any]) -> None:
        self.name = name
        self.method = method
        self._parameters = list(inspect.signature(method).parameters.values())
        self.names = [p.name for p in self._parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        if "dataloader_iter" in self.names:
            raise TypeError(f"Treadle leaves out Lightning's dataloader_iter. Have {name} take a batch.")
        if all(p.kind in (p.KEYWORD_ONLY, p.VAR_KEYWORD) for p in self._parameters):
            raise TypeError(f"{name} takes no batch. Define it as {name}(self, batch, batch_idx).")

    def bind(self, several_loaders: bool) -> Call:
        """Return the call that passes the method those of the `Arguments` that it takes."""
        unclaimed = ["batch", "batch_idx"]
        if several_loaders and "dataloader_idx" not in self.names:
            unclaimed.append("dataloader_idx")
        positions: list[int] = []  # Both hold indices into the `Arguments`.
        keywords: dict[str, int] = {}
        has_skipped_parameter = False  # After one that keeps its default, the rest must go by keyword.
        for parameter in self._parameters:
            if parameter.kind is Parameter.VAR_POSITIONAL:
                if not has_skipped_parameter:
                    positions += map(_ARGUMENT_NAMES.index, unclaimed)
                continue
            argument = self._claim_argument(parameter, unclaimed)
            if argument is None:
                has_skipped_parameter = True
            elif has_skipped_parameter or parameter.kind is Parameter.KEYWORD_ONLY:
                keywords[parameter.name] = _ARGUMENT_NAMES.index(argument)
            else:
                positions.append(_ARGUMENT_NAMES.index(argument))
        method = self.method
        if positions == list(range(len(positions))) and not keywords:
            return Call(method, len(positions))

        def call_method(*given: Any) -> Any:  # Not with itemgetter, which torch.compile cannot trace.
            by_name = {name: given[index] for name, index in keywords.items()}
            return method(*[given[index] for index in positions], **by_name)

        return Call(call_method)

    def _claim_argument(self, parameter: Parameter, unclaimed: list[str]) -> str | None:
        """Return the name of the argument that a parameter gets, if any, and take it out of `unclaimed`."""
        name, is_keyword_only = parameter.name, parameter.kind is Parameter.KEYWORD_ONLY
        if name in _PASSED_BY_NAME or (name == "batch_idx" and is_keyword_only):
            return name
        if parameter.kind is Parameter.VAR_KEYWORD:
            return None
        if unclaimed and not is_keyword_only:
            return unclaimed.pop(0)
        if parameter.default is Parameter.empty:
            raise TypeError(
                f"{self.name} takes {name!r}, which Treadle does not pass. After the batch and its index, "
                f"a step can take {', '.join(_PASSED_BY_NAME)}.{did_you_mean(name, _PASSED_BY_NAME)}"
            )
        if meant := _ABBREVIATIONS.get(name):
            warn(f"{self.name} takes {name!r}, which Treadle never passes. Did you mean {meant!r}?")
        return None


def transfers_of(context: RunContext) -> list[Callable[[Any, int], Any]]:
    """The functions of `(batch, loader_idx)` that prepare a batch for the step. A plain CPU run has none."""
    device, precision, hooks = context.strategy.root_device, context.precision, context.hooks
    transfers: list[Callable[[Any, int], Any]] = []
    if precision.stored_type:
        transfers.append(lambda batch, _: precision.convert_batch(batch))
    if before := hooks.data_hook("on_before_batch_transfer"):
        transfers.append(before)
    if move := hooks.data_hook("transfer_batch_to_device"):
        transfers.append(lambda batch, loader_idx: move(batch, device, loader_idx))
    elif device.type != "cpu":
        transfers.append(lambda batch, _: move_to(batch, device))
    if after := hooks.data_hook("on_after_batch_transfer"):
        transfers.append(after)
    return [context.profiled("transfer", transfer) for transfer in transfers]

"""The table of a model's layers."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any, ClassVar

from torch import Tensor, nn
from torch.jit import ScriptModule
from torch.nn.parameter import is_lazy

from treadle.core.callback import Callback
from treadle.loggers.example import example_forward, has_lazy_layers
from treadle.settings import check_count
from treadle.utils.nested import named_leaves
from treadle.utils.tables import format_number, print_table

if TYPE_CHECKING:
    from treadle import Module, Trainer


class ModelSummary(Callback):
    """Prints the layers when `fit` starts, with their shapes if there is an `example_input_array`.

    Args:
        max_depth: How deep to list layers within layers: -1 for all, 0 for no summary.
    """

    _unsupported_overrides: ClassVar[Mapping[str, str]] = {
        "_max_depth": "Set max_depth",
        **dict.fromkeys(("summarize", "_summary", "_summarize_kwargs"), "Override on_fit_start"),
    }

    def __init__(self, max_depth: int = 1) -> None:
        check_count("max_depth", max_depth, -1)
        self.max_depth = max_depth

    def on_fit_start(self, trainer: Trainer, pl_module: Module) -> None:
        """Print the table."""
        if self.max_depth == 0:
            return
        layers = {
            name: layer
            for name, layer in pl_module.named_modules()
            if name and (self.max_depth == -1 or name.count(".") < self.max_depth)
        }
        # On every process, because a sharded forward pass needs them all.
        shapes = _shapes(pl_module, layers.values())
        if not trainer.is_global_zero:
            return
        rows = [
            (name, type(layer).__name__, _count(layer), "train" if layer.training else "eval")
            + (shapes.get(layer, ("", "")) if shapes else ())
            for name, layer in layers.items()
        ]
        header = ("Layer", "Type", "Params", "Mode") + (("In", "Out") if shapes else ())
        print_table(
            header, rows, right=["Params"], spare=["Mode", "In", "Out", "Type"], footer=_totals(pl_module)
        )


def _count(layer: nn.Module) -> str:
    parameters = list(layer.parameters())
    return "?" if any(map(is_lazy, parameters)) else f"{sum(p.numel() for p in parameters):,}"


def _totals(module: Module) -> str:
    known = [parameter for parameter in module.parameters() if not is_lazy(parameter)]
    total = sum(parameter.numel() for parameter in known)
    frozen = sum(parameter.numel() for parameter in known if not parameter.requires_grad)
    megabytes = sum(parameter.numel() * parameter.element_size() for parameter in known) / 1e6
    size = f"{megabytes:,.1f} MB" if megabytes >= 1 else f"{format_number(1000 * megabytes, 3)} kB"
    lines = [f"{total:,} parameters ({size}): {total - frozen:,} trainable, {frozen:,} frozen"]
    modes = [layer.training for layer in module.modules()]
    if not all(modes):
        lines.append(f"{modes.count(False):,} of {len(modes):,} modules are in eval mode")
    if has_lazy_layers(module):
        lines.append("Lazy layers get their sizes in the first step, and are not counted")
    return "\n".join(lines)


def _shapes(module: Module, layers: Iterable[nn.Module]) -> dict[nn.Module, tuple[str, str]]:
    """What went into and came out of each layer that the example reached."""
    shapes: dict[nn.Module, tuple[str, str]] = {}
    if module.example_input_array is None or has_lazy_layers(module):
        return shapes

    def note(layer: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        shapes.setdefault(layer, (_sizes((args, kwargs)), _sizes(output)))

    with ExitStack() as hooks, example_forward(module, module.example_input_array) as example:
        for layer in layers:
            if not isinstance(layer, ScriptModule):  # These take no hooks.
                hooks.enter_context(layer.register_forward_hook(note, with_kwargs=True))
        if isinstance(example, Mapping):
            module(**example)
        else:
            module(*(example if isinstance(example, tuple | list) else [example]))
    return shapes


def _sizes(value: Any) -> str:
    tensors = [leaf for _, leaf in named_leaves(value, "") if isinstance(leaf, Tensor)]
    sizes = ["nested" if tensor.is_nested else str(list(tensor.shape)) for tensor in tensors]
    return " ".join([*sizes[:3], "..."] if len(sizes) > 3 else sizes)

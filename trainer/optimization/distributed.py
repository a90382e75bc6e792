"""What several ranks add to optimization: weighting their losses, and averaging their gradients.

Each rank multiplies its loss by weight / unit, with the same unit on all ranks, and the strategy takes the
plain mean of the gradients. That is the weighted mean if the unit was the ranks' mean weight. If it was
only a guess, the gradients are corrected afterwards.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor

from ..context import RunContext
from ..distributed.data_parallel import DataParallelStrategy
from ..distributed.strategy import Weight
from ..utils.torch_private import call_after_backward
from .accumulation import AccumulationWindow, loss_weight, scale_gradients
from .automatic import AutomaticOptimization, loss_of
from .base import Optimization
from .config import OptimizerConfig
from .manual import ManualOptimization


class _OnRanks(Optimization):
    """Adds the state of the strategy's communication hook to each rank's part of a checkpoint."""

    _strategy: DataParallelStrategy

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"comm_hook": self._strategy.hook_state()}  # type: ignore[safe-super]

    def load_state_dict(self, state: dict[str, Any], with_gradients: bool) -> None:
        super().load_state_dict(state, with_gradients)
        if with_gradients and state.get("comm_hook"):
            self._strategy.load_hook_state(state["comm_hook"])


class DistributedAutomaticOptimization(_OnRanks, AutomaticOptimization):
    """Every rank counts every step into its window, with a weight of 0 if the step gave it no loss."""

    def __init__(self, context: RunContext, config: OptimizerConfig, takes_optimizer_idx: bool) -> None:
        super().__init__(context, config, takes_optimizer_idx)
        self._is_distributed = True
        # On the CPU a collective blocks, so the first unit serves the whole fit. That will not do if a hook
        # sees the gradients before they are corrected, or for fp16, which has no range to spare.
        uses_fp16 = self._scaler is not None or context.precision.stored_type is torch.float16
        is_on_cpu = self._strategy.root_device.type == "cpu"
        self._reuses_unit = is_on_cpu and not (uses_fp16 or self._hooks.on_after_backward)
        self._batch_unit: Weight = 0
        self._totals: dict[AccumulationWindow, Weight | None] = {}  # Of the windows that are averaged.
        self._trained_earlier: dict[AccumulationWindow, set[Tensor]] = {}  # Before the window's last step.

    def backward(
        self, optimizer_idx: int, output: Any, weight: float | None, share: float, updates_now: bool
    ) -> None:
        """Add the step's gradient to its window. If `on_after_backward` is defined, average it at once."""
        window, hooks = self.windows[optimizer_idx], self._hooks
        loss = loss_of(output)
        if not self._strategy.should_run_backward(loss is not None):
            loss = None
        weight = 0 if loss is None else loss_weight(output, weight)
        self._swap_in_shared_gradients(window)
        if window.total is None:
            self._zero_grad(window)
            window.unit, window.total = self._common_unit(weight, share), 0
        self._totals.pop(window, None)
        if not updates_now:
            self._note_trainable(window)
        if loss is not None:
            self._check_loss(loss)
            window.loss = loss
            loss = window.add(loss, weight)
            hooks.on_before_backward(loss)
            if (updates_now or hooks.on_after_backward) and not hooks.backward:
                loss = self._strategy.before_last_backward(loss, window.parameters())
            with nullcontext() if weight else _without_nan(window.parameters()):
                self._run_backward(loss if self._scaler is None else self._scaler.scale(loss), window)
        if hooks.on_after_backward:
            self._totals[window] = self._strategy.average_gradients(window.parameters(), window.total)
            if self._totals[window] is not None:  # Also on a rank without a loss: it may change gradients.
                hooks.on_after_backward()

    def _note_trainable(self, window: AccumulationWindow) -> None:
        """A parameter that is frozen later in this window still has a gradient to average."""
        trainable = [parameter for parameter in window.parameters() if parameter.requires_grad]
        self._trained_earlier.setdefault(window, set()).update(trainable)

    def _common_unit(self, weight: float, share: float) -> Weight:
        """Return the unit for a new window, from this rank's first weight in it."""
        accumulate = self._settings.accumulate
        if not (self._reuses_unit and self._batch_unit):
            self._batch_unit = self._strategy.mean_over_ranks(weight * share if accumulate > 1 else weight)
        unit = self._batch_unit * accumulate
        return torch.where(unit > 0, unit, 1) if isinstance(unit, Tensor) else unit or 1

    def _take_mean(self, window: AccumulationWindow, total: float) -> bool:
        self._last_total = total
        if window not in self._totals:
            self._totals[window] = self._strategy.average_gradients(window.parameters(), total)
        earlier = self._trained_earlier.pop(window, None)
        if earlier and (frozen := [p for p in window.parameters() if not p.requires_grad and p in earlier]):
            self._strategy.average_frozen(frozen, total)
        if (joint_total := self._totals.pop(window)) is None:
            return False
        if self._reuses_unit or self._settings.accumulate > 1 or earlier:  # Otherwise the unit was no guess.
            num_ranks = self._strategy.communicator.data_parallel_size
            scale_gradients(window.parameters(), window.unit * num_ranks / joint_total)
        return True

    def state_dict(self) -> dict[str, Any]:
        """Also the unit that is being reused, since the rounding depends on it."""
        return super().state_dict() | {"batch_unit": self._batch_unit if self._reuses_unit else 0}

    def load_state_dict(self, state: dict[str, Any], with_gradients: bool) -> None:
        """Load what `state_dict` returned. In an older checkpoint each rank has a unit of its own."""
        super().load_state_dict(state, with_gradients)
        self._batch_unit = state.get("batch_unit", 0)
        for window in self.windows:
            own = None if window.total is None else float(window.unit)
            if units := [unit for unit in self._strategy.gather_objects(own) if unit is not None]:
                self._swap_in_shared_gradients(window)
                self._note_trainable(window)
                scale_gradients(window.parameters(), (own or 0) / units[0])
                window.total = window.total or 0
                if own != units[0]:
                    window.unit = units[0]


class DistributedManualOptimization(_OnRanks, ManualOptimization):
    """Averages the gradients after every backward pass in a step, be it `manual_backward` or torch's own.

    What they held before the pass is the same on all ranks, so the mean keeps it.
    """

    def __init__(self, context: RunContext, config: OptimizerConfig) -> None:
        super().__init__(context, config)
        self._notices_backward = False  # Only within a step: elsewhere a rank may run one on its own.
        on_gradient = torch.compiler.disable(self._note_plain_backward)
        for parameter in self._all_parameters():
            if parameter.is_floating_point() or parameter.is_complex():
                was_trainable, parameter.requires_grad = parameter.requires_grad, True
                self._strategy.cleanup.enter_context(
                    parameter.register_post_accumulate_grad_hook(on_gradient)
                )
                parameter.requires_grad = was_trainable

    def optimizer_indices(self, weight: float) -> Sequence[int]:
        """Note that a step begins."""
        self._notices_backward = True
        return super().optimizer_indices(weight)

    def end_split(self) -> None:
        """Note that the step has ended."""
        self._notices_backward = False
        super().end_split()

    def _run_backward(self, loss: Tensor, *args: Any, **kwargs: Any) -> None:
        strategy, parameters = self._strategy, self._module_parameters()
        noticed, self._notices_backward = self._notices_backward, False
        loss = loss * self._relative_weight()
        if not (args or kwargs.get("create_graph") or self._hooks.backward):
            loss = strategy.before_last_backward(loss, parameters)
        with nullcontext() if self._weight else _without_nan(parameters):
            super()._run_backward(loss, *args, **kwargs)
        strategy.average_gradients(parameters, 1)
        self._notices_backward = noticed

    def _module_parameters(self) -> list[Tensor]:
        return list(self._context.module.parameters())

    def _relative_weight(self) -> Weight:
        """Return this rank's weight as a multiple of the ranks' mean."""
        return self._weight / self._strategy.mean_over_ranks(self._weight)

    def _note_plain_backward(self, parameter: Tensor) -> None:
        if self._notices_backward:
            self._notices_backward = False
            call_after_backward(torch.compiler.disable(self._average_plain_backward))

    def _average_plain_backward(self) -> None:
        """The loss of a plain `loss.backward()` could not be weighted, so weight the gradients."""
        strategy, parameters = self._strategy, self._module_parameters()
        if strategy.backward_has_collectives and len(set(strategy.gather_objects(self._weight))) > 1:
            raise RuntimeError(
                "loss.backward() has mixed the gradients of ranks whose batches differ in size, as it does "
                "under FSDP or sync_batchnorm. Call self.manual_backward(loss), which weights them."
            )
        scale_gradients([p for p in parameters if p.requires_grad], self._relative_weight())
        strategy.average_gradients(parameters, 1)
        self._notices_backward = True


@contextmanager
def _without_nan(parameters: list[Tensor]) -> Iterator[None]:
    """Guard a backward pass from a loss of no weight, which may be a mean over no samples.

    It has to run, because the other ranks may wait for collectives in it.
    """

    def clean(gradient: Tensor | None) -> Tensor | None:
        return None if gradient is None else gradient.nan_to_num(0, 0, 0)

    with ExitStack() as hooks:
        for parameter in parameters:
            if parameter.requires_grad:
                hooks.enter_context(parameter.register_hook(clean))
        yield

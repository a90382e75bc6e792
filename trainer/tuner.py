"""Finding a learning rate, by training a copy of the module while the rate rises."""

from __future__ import annotations

import math
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import chain, zip_longest
from typing import TYPE_CHECKING, Any, Literal, NoReturn, cast

import numpy as np
import torch

from treadle.loggers.logger import NullLogger

from . import rng
from .core.callback import Callback
from .data.generators import find_generators, generator_states, restore_generators
from .optimization.config import read_optimizer_config
from .results.curves import import_pyplot
from .utils import nested, omega
from .utils.copying import deep_copy
from .utils.messages import notice, warn
from .utils.torch_private import uncompiled

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure, SubFigure

    from .core.datamodule import DataModule
    from .core.module import Module
    from .trainer import Trainer

_SMOOTHING_WIDTH = 0.04  # The width of the curve's smoothing, as a share of the sweep.
_EMA_DECAY = 0.98  # The decay of the average that tells when the loss has diverged.

# The sweep's Trainer computes as the user's does, but has no other limit, output or side effect.
_SWEEP_ARGUMENTS: dict[str, Any] = {
    "max_epochs": -1,
    "max_time": None,
    "min_epochs": None,
    "min_steps": None,
    "limit_val_batches": 0,
    "num_sanity_val_steps": 0,
    "enable_checkpointing": False,
    "enable_model_summary": False,
    "keep_outputs": False,
    "profiler": None,
    "compile": False,
    "autotune": False,
}


@dataclass(frozen=True)
class LearningRateSweep:
    """What `Tuner.lr_find` measured.

    Attributes:
        lrs: The rate of each update.
        losses: The loss of each update, or NaN if it was skipped.
        mode: How the rates were spaced.
    """

    lrs: tuple[float, ...]
    losses: tuple[float, ...]
    mode: Literal["exponential", "linear"] = "exponential"

    @property
    def smoothed(self) -> list[float]:
        """The losses under a Gaussian filter. A trailing average would lag, and suggest too high a rate."""
        losses = np.array(self.losses)
        steps = np.arange(len(losses))
        known = np.isfinite(losses)
        distances = (steps[known, None] - steps[known]) / (_SMOOTHING_WIDTH * len(losses))
        weights = np.exp(-0.5 * distances**2)
        losses[known] = weights @ losses[known] / weights.sum(axis=1)
        return [float(loss) for loss in losses]

    @property
    def results(self) -> dict[str, list[float]]:
        """The rates and the smoothed losses under Lightning's keys, `"lr"` and `"loss"`."""
        return {"lr": list(self.lrs), "loss": self.smoothed}

    def suggestion(self, skip_begin: int = 10, skip_end: int = 1) -> float | None:
        """The rate at which the loss fell fastest on the way to its lowest, or `None` if it never fell."""
        curve = self.smoothed
        kept = [i for i in range(skip_begin, len(curve) - skip_end) if math.isfinite(curve[i])]
        lowest = min(kept, key=curve.__getitem__, default=0)
        kept = [i for i in kept if i <= lowest]
        if len(kept) < 2:
            return None
        slopes = np.gradient([curve[i] for i in kept], kept)
        return self.lrs[kept[slopes.argmin()]]

    def plot(self, suggest: bool = False, show: bool = False, ax: Axes | None = None) -> Figure | SubFigure:
        """Draw the smoothed loss by rate, on `ax` or in a new figure. `suggest` marks the suggestion."""
        pyplot = import_pyplot()
        axes: Axes = ax or pyplot.subplots()[1]
        curve = self.smoothed
        axes.plot(self.lrs, curve)
        axes.set(xlabel="Learning rate", ylabel="Loss", xscale="linear" if self.mode == "linear" else "log")
        if suggest and (rate := self.suggestion()) is not None:
            axes.plot(rate, curve[self.lrs.index(rate)], "ro", label=f"Suggested: {rate:.2g}")
            axes.legend()
        if show:
            pyplot.show()
        return axes.figure


class Tuner:
    """Finds settings for a Trainer by trial runs, which leave it as it was.

    Example:
        >>> sweep = Tuner(trainer).lr_find(model, train_loader)  # Sets `model.lr`.
        >>> sweep.plot(suggest=True).savefig("sweep.png")
    """

    def __init__(self, trainer: Trainer) -> None:
        self.trainer = trainer

    def lr_find(
        self,
        model: Module,
        train_dataloaders: Any = None,
        val_dataloaders: Any = None,
        dataloaders: None = None,
        datamodule: DataModule | None = None,
        method: Literal["fit"] = "fit",
        min_lr: float = 1e-8,
        max_lr: float = 1.0,
        num_training: int = 100,
        mode: Literal["exponential", "linear"] = "exponential",
        early_stop_threshold: float | None = 4.0,
        update_attr: bool = True,
        attr_name: str = "",
    ) -> LearningRateSweep:
        """Train a copy of `model` at rising rates, without the Trainer's callbacks, loggers and schedulers.

        Args:
            model: A module with one optimizer. Its weights and the RNG state stay as they are.
            train_dataloaders: As for `fit`.
            val_dataloaders: As for `fit`. The sweep does not validate.
            dataloaders: Must be `None`.
            datamodule: As for `fit`.
            method: Must be `"fit"`.
            min_lr: The first rate.
            max_lr: The last rate.
            num_training: The number of updates.
            mode: How the rates are spaced.
            early_stop_threshold: Stop once the loss is this many times its best; `None` for never.
            update_attr: Set the module's rate, as an attribute and in `hparams`, to the suggestion.
            attr_name: The name of that attribute, if not `lr` or `learning_rate`.
        """
        if method != "fit" or dataloaders is not None:
            raise ValueError("lr_find only trains. Pass train_dataloaders or datamodule, and no method.")
        model = cast("Module", uncompiled(model))
        name = _rate_attribute(model, attr_name) if update_attr else ""
        sweep = _Sweep(_rates(min_lr, max_lr, num_training, mode), early_stop_threshold)
        self._run(sweep, model, train_dataloaders, val_dataloaders, datamodule)
        result = LearningRateSweep(tuple(sweep.rates[: len(sweep.losses)]), tuple(sweep.losses), mode)
        if (rate := result.suggestion()) is None:
            warn(
                f"lr_find has no suggestion: in {len(result.lrs)} updates, the loss did not fall after the "
                "first 10. Try a larger num_training, or another min_lr and max_lr."
            )
        elif update_attr:
            self._set_rate(model, name, rate)
        return result

    def scale_batch_size(self, *args: Any, **kwargs: Any) -> NoReturn:
        """Raise an error: Treadle leaves out Lightning's batch size finder."""
        raise NotImplementedError(
            "Treadle has no batch size finder. Try sizes with Trainer(fast_dev_run=True), watch "
            "DeviceStatsMonitor, and make up the rest with accumulate_grad_batches."
        )

    def _set_rate(self, model: Module, name: str, rate: float) -> None:
        if name in model.hparams:
            omega.set_item(model.hparams, name, rate)
        if hasattr(model, name):
            setattr(model, name, rate)
        if self.trainer.optimizers and self.trainer.module is model:  # Another `fit` goes on with these.
            for group in self.trainer.optimizers[0].param_groups:
                group["lr"] = rate
        notice(f"lr_find set {name} to {rate:.3g}.")

    def _run(self, sweep: _Sweep, model: Module, train: Any, val: Any, data: DataModule | None) -> None:
        arguments: dict[str, Any] = {
            "max_steps": len(sweep.rates),
            "callbacks": [sweep],
            "logger": NullLogger(),
        }
        with rng.preserved(), sweep.undo:
            sweep_trainer = type(self.trainer)(**self.trainer.arguments | _SWEEP_ARGUMENTS | arguments)
            model_copy = deep_copy(model)
            vars(model_copy)["configure_callbacks"] = list  # It returns no callbacks.
            if model_copy.automatic_optimization:  # Drop the schedulers, unless a manual step uses them.
                configure = model_copy.configure_optimizers
                vars(model_copy)["configure_optimizers"] = lambda: (
                    read_optimizer_config(configure(), True).optimizers
                )
            sweep_trainer.fit(model_copy, train, val, datamodule=data)


class _Sweep(Callback):
    """Sets the rate of each update, and records the loss."""

    def __init__(self, rates: list[float], threshold: float | None) -> None:
        self.rates = rates
        self.threshold = threshold
        self.losses: list[float] = []
        self.undo = ExitStack()
        self._rank_losses: list[list[float]] = [[]]  # This rank's losses by update; the last is unfinished.

    def on_train_start(self, trainer: Trainer, pl_module: Module) -> None:
        if len(trainer.optimizers) != 1:
            raise ValueError(f"lr_find needs one optimizer, and the module has {len(trainer.optimizers)}.")

        def set_rate(optimizer: torch.optim.Optimizer, *_: object) -> None:
            for group in optimizer.param_groups:
                group["lr"] = self.rates[trainer.global_step]

        # A pre-hook also overrides a rate set by a warm-up in `optimizer_step` or by a manual scheduler.
        trainer.optimizers[0].register_step_pre_hook(set_rate)
        for _, loader in nested.named_leaves(trainer.train_dataloader, ""):
            generators = find_generators(loader)
            self.undo.callback(restore_generators, generators, generator_states(generators))

    def on_before_backward(self, trainer: Trainer, pl_module: Module, loss: torch.Tensor) -> None:
        if not pl_module.automatic_optimization:  # A manual step need not return its loss.
            self._rank_losses[-1].append(loss.item())

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: Module, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if pl_module.automatic_optimization and (loss := trainer.last_batch.loss) is not None:
            self._rank_losses[-1].append(float(loss))
        self._rank_losses += [[] for _ in range(trainer.global_step + 1 - len(self._rank_losses))]
        if self.threshold is not None and _has_diverged(self._rank_losses[:-1], self.threshold):
            trainer.terminate()

    def on_train_end(self, trainer: Trainer, pl_module: Module) -> None:
        by_update = zip_longest(*trainer.strategy.gather_objects(self._rank_losses), fillvalue=())
        joined = [list(chain(*per_rank)) for per_rank in by_update][: trainer.global_step]
        self.losses = [sum(losses) / len(losses) if losses else math.nan for losses in joined]


def _has_diverged(updates: list[list[float]], threshold: float) -> bool:
    """Whether the loss's moving average is NaN, or has risen too far above its minimum.

    It compares a distance and not a ratio, because a loss such as a log-likelihood may be negative.
    """
    averages = []
    total = weight = 0.0
    for losses in filter(None, updates):
        total = _EMA_DECAY * total + sum(losses) / len(losses)
        weight = _EMA_DECAY * weight + 1
        averages.append(total / weight)
    if not averages:
        return False
    best = min(averages)
    is_near_best = averages[-1] - best <= (threshold - 1) * abs(best)
    return not is_near_best


def _rates(first: float, last: float, count: int, mode: str) -> list[float]:
    if mode not in ("exponential", "linear"):
        raise ValueError(f"lr_find expected mode='exponential' or 'linear', received {mode!r}.")
    if not 0 < first < last or count < 2:
        raise ValueError(
            "lr_find expected 0 < min_lr < max_lr and a num_training of 2 or more, "
            f"received {first}, {last} and {count}."
        )
    spacing = np.linspace if mode == "linear" else np.geomspace
    return [float(rate) for rate in spacing(first, last, count)]


def _rate_attribute(model: Module, given: str) -> str:
    names = [given] if given else ["lr", "learning_rate"]
    for name in names:
        if hasattr(model, name) or name in model.hparams:
            return name
    raise AttributeError(
        f"lr_find cannot set the rate: {type(model).__name__} has no attribute or hyperparameter named "
        f"{' or '.join(names)}. Pass attr_name=..., or update_attr=False."
    )

"""The built-in callbacks. Each has Lightning's arguments, and can be subclassed as Lightning's can."""

from typing import TYPE_CHECKING, NoReturn

from treadle.core.callback import Callback

from .accumulation_scheduler import GradientAccumulationScheduler
from .device_stats import DeviceStatsMonitor
from .early_stopping import EarlyStopping
from .lambda_callback import LambdaCallback
from .learning_rate_monitor import LearningRateMonitor
from .model_checkpoint import ModelCheckpoint
from .model_summary import ModelSummary
from .prediction_writer import BasePredictionWriter, PredictionWriter
from .progress import ProgressBar
from .terminate_on_nan import TerminateOnNaN
from .throughput import ThroughputMonitor
from .timer import Timer
from .weight_averaging import EMAWeightAveraging, WeightAveraging

__all__ = [
    "BasePredictionWriter",
    "Callback",
    "DeviceStatsMonitor",
    "EMAWeightAveraging",
    "EarlyStopping",
    "GradientAccumulationScheduler",
    "LambdaCallback",
    "LearningRateMonitor",
    "ModelCheckpoint",
    "ModelSummary",
    "PredictionWriter",
    "ProgressBar",
    "TerminateOnNaN",
    "ThroughputMonitor",
    "Timer",
    "WeightAveraging",
]

_UNFREEZE = "Give the optimizer all parameters, and call requires_grad_ in on_train_epoch_start."
LEFT_OUT = {
    "BackboneFinetuning": _UNFREEZE,
    "BaseFinetuning": _UNFREEZE,
    "BatchSizeFinder": "Try sizes with Trainer(fast_dev_run=True), and watch DeviceStatsMonitor.",
    "Checkpoint": "Subclass ModelCheckpoint, or call trainer.save_checkpoint in Callback.on_save_point.",
    "LearningRateFinder": "Call treadle.Tuner(trainer).lr_find before fit.",
    "ModelPruning": "Call torch.nn.utils.prune in on_train_epoch_end.",
    "OnExceptionCheckpoint": "ModelCheckpoint writes last.ckpt at every save, and on SIGINT and SIGTERM.",
    "RichModelSummary": "Use ModelSummary.",
    "RichProgressBar": "Use ProgressBar.",
    "SpikeDetection": "Use TerminateOnNaN, or EarlyStopping(divergence_threshold=...).",
    "StochasticWeightAveraging": "Use WeightAveraging, with torch's SWALR as the scheduler.",
    "TQDMProgressBar": "Use ProgressBar.",
}
"""Lightning's other callbacks, each with the nearest thing."""

if not TYPE_CHECKING:  # Type checkers would take every name for valid.

    def __getattr__(name: str) -> NoReturn:
        if name in LEFT_OUT:  # `from ... import` would replace an AttributeError's message with its own.
            raise ImportError(f"Treadle has no {name}. {LEFT_OUT[name]}")
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

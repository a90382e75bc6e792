"""Runs an entry point on ranks that are child processes, as in a notebook, and brings their state back.

Rank 0 writes a `Report` to a temporary folder, and the calling process applies it to its own objects. After
a fit that folder also holds a whole checkpoint, from which another call of `fit` goes on.
"""

import pickle
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field, fields, replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, TypeVar

from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from treadle.callbacks import ModelCheckpoint

from .. import rng
from ..checkpoint.resume.state import Checkpoint, LoggerState, ResumeState
from ..checkpoint.runs.identity import RunRecord
from ..checkpoint.runs.lineage import Lineage
from ..checkpoint.storage import attachments
from ..checkpoint.storage.reading import read_checkpoint
from ..context import RunContext
from ..distributed import Strategy, choose_strategy
from ..distributed.environment import rank_info_from_env
from ..distributed.placement import start_method
from ..state import Progress, StopReason, TrainerState
from ..utils import files, nested
from ..utils.messages import first_few, warn
from .fit_run import FitRun
from .run import Run

T = TypeVar("T")


@dataclass
class SavedFit:
    """Where a fit on child ranks has stopped."""

    path: str
    record: RunRecord
    logger_states: Sequence[LoggerState]
    module_lacks_weights: bool = False
    """Whether some weights are only in the file, as are those of layers that the ranks made and sharded."""

    def read(self, module: nn.Module) -> Checkpoint:
        """The checkpoint, with the module's present weights, since the user may have changed them."""
        checkpoint = attachments.reattach(read_checkpoint(self.path, weights_only=False), self.path)
        saved = checkpoint["state_dict"]
        saved.update({name: own for name, own in module.state_dict().items() if _fits(saved.get(name), own)})
        return checkpoint

    def write(self, context: RunContext, paths: Sequence[files.PathLike], replaces: Sequence[str]) -> None:
        """Save that checkpoint for the user."""
        checkpoint = self.read(context.module)
        extracted = [attachments.extract(rank_state) for rank_state in checkpoint["loop"]]
        checkpoint["loop"] = [rank_state for rank_state, _ in extracted]
        checkpoint[attachments.KEY] = [attachment for _, found in extracted for attachment in found]
        context.writer.write(checkpoint, paths, replaces)


class ReturnedFit(FitRun):
    """Takes the place of a fit that ran on child ranks, as the Trainer's latest fit."""

    def __init__(self, context: RunContext, saved: SavedFit) -> None:
        super().__init__(context)
        self.saved = saved
        self.lineage = Lineage(context, self.experiment, None, False, self._cleanup)
        self.lineage.record = saved.record

    @property
    def can_continue(self) -> bool:
        """Always, since the fit was saved."""
        return True

    def state_for_another_fit(self, context: RunContext) -> ResumeState:
        """Read the state from the temporary checkpoint."""
        checkpoint = self.saved.read(context.module)
        resume = ResumeState.from_checkpoint(checkpoint, self.saved.path, context.strategy)
        resume.logger_states = self.saved.logger_states
        return resume


@dataclass(kw_only=True)
class Report:
    """Rank 0's state at the end of a run."""

    result: Any
    weights: dict[str, Any]
    new_layers: dict[str, bytes]
    """The pickled submodules that hooks such as `setup` have made, by name."""
    state: TrainerState
    progress: Progress
    ckpt_path: str | None
    metrics: dict[str, Any]
    datamodule_state: dict[str, Any]
    callback_states: list[dict[str, Any]]
    checkpoint_paths: list[tuple[str | None, str]]
    """Each `ModelCheckpoint`'s folder and last file."""
    log_versions: list[int | str | None]
    rng_state: rng.RNGState = field(default_factory=lambda: rng.capture(rng.HOST_RNGS))
    fit: SavedFit | None = None

    @classmethod
    def gather(cls, run: Run, result: Any, layers_before: dict[str, nn.Module], folder: Path) -> "Report":
        """Describe a run that has ended. All ranks must call this together."""
        context = run.context
        report = cls(
            result=result,
            weights=_on_host(context.module.state_dict()),
            new_layers=_new_layers(context.module, layers_before),
            state=context.state,
            progress=context.progress,
            ckpt_path=context.ckpt_path,
            metrics=context.metric_tracker.state_dict(),
            datamodule_state=_on_host(context.datamodule.state_dict()) if context.datamodule else {},
            callback_states=[_on_host(callback.state_dict()) for callback in context.callbacks],
            checkpoint_paths=[
                (one.dirpath and str(one.dirpath), one.last_model_path) for one in _savers(context)
            ],
            log_versions=[] if context.fast_dev_run else [logger.version for logger in context.loggers],
        )
        if isinstance(run, FitRun) and (stop := run.checkpoints.stopped_at) is not None:
            report.fit = SavedFit(str(folder / "fit.ckpt"), run.lineage.record, stop.logger_states)
            context.trainer.save_checkpoint(report.fit.path)
        return report

    def apply(self, context: RunContext) -> Run:
        """Bring the calling process's objects to this state, and return a stand-in for the run."""
        self._load_module(context)
        for name, value in asdict(self.state).items():
            setattr(context.state, name, value)
        context.progress.copy_from(self.progress)
        context.ckpt_path = self.ckpt_path
        context.metric_tracker.load_state_dict(self.metrics)
        if context.datamodule is not None and self.datamodule_state:
            context.datamodule.load_state_dict(self.datamodule_state)
        for callback, state in zip(context.callbacks, self.callback_states, strict=True):
            if state:
                callback.load_state_dict(state)
        for saver, (folder, last_path) in zip(_savers(context), self.checkpoint_paths, strict=True):
            saver.adopt(folder, last_path)
        for logger, version in zip(context.loggers, self.log_versions, strict=False):
            logger.adopt(version)
        rng.restore(self.rng_state)
        return ReturnedFit(context, self.fit) if self.fit else Run(context)

    def _load_module(self, context: RunContext) -> None:
        module = context.module
        for name, layer in self.new_layers.items():
            owner, _, attribute = name.rpartition(".")
            setattr(module.get_submodule(owner), attribute, pickle.loads(layer))
        context.precision.convert_module(module)
        own = module.state_dict()
        weights = {name: value for name, value in self.weights.items() if _fits(value, own.get(name))}
        module.load_state_dict(weights, strict=False)
        vars(module)["_trainer"] = context.trainer
        if left_out := [name for name in self.weights if name not in weights]:
            warn(
                f"This process's module has no place for {first_few(left_out)}, which were made on the "
                "ranks. After a fit, this Trainer's later runs and its checkpoints still have those weights."
            )
            if self.fit is not None:
                self.fit.module_lacks_weights = True


class ChildRanks:
    """Runs a Trainer's entry points on child ranks, and keeps the files of its latest fit."""

    def __init__(self, method: str) -> None:
        self._start_method = method
        self._fit_folder: TemporaryDirectory[str] | None = None

    @classmethod
    def needed_by(cls, strategy: Strategy, name: str) -> "ChildRanks | None":
        """`None` if there is one rank, if the ranks exist already, or if the launcher will start them."""
        method = start_method(name)
        has_to_start = strategy.world_size > 1 and strategy.num_nodes == 1 and rank_info_from_env() is None
        return cls(method) if method and has_to_start else None

    def run(self, context: RunContext, body: Callable[[RunContext], T], earlier: FitRun | None) -> T:
        """Call `body` with each rank's own context, and return rank 0's result.

        `earlier` is the Trainer's latest fit of this module. Its state comes back after Ctrl-C too.
        """
        from ..distributed.children import run_in_children  # torch's launcher is slow to import.

        folder = TemporaryDirectory(prefix="treadle-ranks-")
        report_file = Path(folder.name, "report")
        members = {one.name: getattr(context, one.name) for one in fields(context) if one.init}
        saved = earlier.saved if isinstance(earlier, ReturnedFit) else None
        for logger in context.writing_loggers:  # Its threads would be missing in a fork.
            logger._finish_writing("success")
        try:
            task = partial(_run_as_rank, members, body, saved, report_file)
            run_in_children(task, context.strategy.world_size, self._start_method)
        finally:
            if has_report := report_file.exists():
                report: Report = pickle.loads(report_file.read_bytes())
                report_file.unlink()
                alone = choose_strategy("cpu", "auto", 1, 1, False)
                context.trainer._adopt(report.apply(replace(context, strategy=alone)))
                self._fit_folder = folder if report.fit else self._fit_folder
        if not has_report:
            raise RuntimeError("The ranks exited before the run had ended.")
        result: T = report.result
        return result

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return ChildRanks, (self._start_method,)  # A copy must not delete the folder.


def _run_as_rank(
    members: dict[str, Any], body: Callable[[RunContext], Any], saved: SavedFit | None, report_file: Path
) -> None:
    """What each child does. `members` are those of the parent's context, which cannot itself be pickled."""
    trainer = members["trainer"]
    trainer._choose_strategy()  # The environment now says which rank this is.
    context = RunContext(**members | {"strategy": trainer.strategy})
    if saved is not None:
        trainer._adopt(ReturnedFit(replace(context), saved))
    layers_before = dict(context.module.named_modules())
    result = None
    try:
        result = body(context)
    finally:
        if result is not None or (
            context.state.stop_reason is StopReason.SIGNAL and not context.state.interrupted
        ):
            report = Report.gather(trainer._run, result, layers_before, report_file.parent)
            if context.strategy.is_global_zero:
                unfinished = report_file.with_suffix(".partial")
                unfinished.write_bytes(pickle.dumps(report))
                unfinished.rename(report_file)
            context.strategy.barrier("the report of the run")


def _savers(context: RunContext) -> list[ModelCheckpoint]:
    return [callback for callback in context.callbacks if isinstance(callback, ModelCheckpoint)]


def _on_host(state: dict[str, Any]) -> Any:
    """Gather shards and copy to the CPU. A tensor on a GPU would keep the parent from forking again."""

    def whole(tensor: Tensor) -> Tensor:
        return (tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor).detach().cpu()

    return nested.map_tensors(state, whole)


def _fits(value: object, own: object) -> bool:
    """Whether an entry of a `state_dict` can take the place of the module's `own`."""
    if not (isinstance(value, Tensor) and isinstance(own, Tensor)):
        return value is not None and own is not None
    return not is_lazy(own) and not own.is_meta and own.shape == value.shape


def _new_layers(module: nn.Module, before: dict[str, nn.Module]) -> dict[str, bytes]:
    """The outermost submodules that are not those of `before`, except any that are sharded or unpicklable."""
    new: dict[str, nn.Module] = {}
    for name, layer in module.named_modules():
        if before.get(name) is not layer and not name.startswith(tuple(f"{outer}." for outer in new)):
            new[name] = layer
    pickles = {}
    for name, layer in new.items():
        if all(type(parameter) is nn.Parameter for parameter in layer.parameters()):
            with suppress(pickle.PicklingError, AttributeError, TypeError):
                pickles[name] = pickle.dumps(layer)
    return pickles

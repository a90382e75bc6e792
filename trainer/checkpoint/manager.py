"""The table of a run's stateful parts, and the manager that saves and restores them in its order.

To add a stateful part, add one row to `PARTS`. For state that all ranks share, subclass `parts.Part` and
define `save` and `load`. For state of the loop, give `loops.rank_state.RankState` an attribute that has
`state_dict` and `load_state_dict`, and name it in a `LoopState` row.
"""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any, NamedTuple

from ..context import RunContext
from ..core.hyperparameters import checkpoint_entries
from ..distributed.communicator import DistributedCommunicator
from ..optimization.checkpointing.options import OptionsSnapshot
from ..utils.files import PathLike, is_url, resolve
from ..utils.messages import warn
from . import parts
from .parts import AfterHooks, Load, LoopState
from .resume.snapshot import Undoable
from .resume.state import Checkpoint, ResumeState
from .runs.lineage import Lineage
from .storage import SHARDED_KEYS, attachments, frozen, serialize
from .storage.reading import FORMAT, FORMAT_KEY, RUN_KEY

UNDO, RELOAD = AfterHooks.UNDO, AfterHooks.RELOAD

# A resume loads the parts from top to bottom, each at the step that its row names. It then calls the start
# hooks again. UNDO takes back what each of those hooks does to the part. When they have all run, the parts
# with RELOAD are restored once more, again from top to bottom.
PARTS: tuple[parts.Part, ...] = (
    parts.LoggerStates(Load.BEFORE_LOGGING),
    parts.SetupRNGState(Load.BEFORE_SETUP),
    parts.FrozenWeights(Load.AFTER_CONFIGURE_MODEL),
    parts.DataModuleState(Load.AFTER_SETUP, UNDO),
    parts.UserEntries(Load.AFTER_SETUP, UNDO),
    parts.Weights(Load.AFTER_SETUP, UNDO),
    parts.CallbackStates(Load.AFTER_SETUP, UNDO),
    parts.Optimizers(Load.AFTER_CONFIGURE_OPTIMIZERS, UNDO | RELOAD),
    parts.StartHookCalls(Load.AFTER_CONFIGURE_OPTIMIZERS, RELOAD),
    # The loop's state is loaded after `on_fit_start`. Each rank has its own.
    LoopState("progress"),  # The epoch, `global_step` and the batch counters.
    LoopState("fit_state"),  # The next phase, and the history.
    LoopState("conditions"),  # Torch's version, the device and the precision. They are only compared.
    parts.AutotuneChoice(Load.AFTER_ON_FIT_START),
    LoopState("metric_tracker", RELOAD),
    parts.LoggedCurves(Load.AFTER_ON_FIT_START),
    LoopState("train_metrics", RELOAD),
    LoopState("torchmetrics", RELOAD),
    LoopState("optimization", RELOAD),  # The accumulation window, with its gradients.
    LoopState("train_data", RELOAD),  # The position in the training data.
    LoopState("val_data"),
    LoopState("validation"),  # A validation that is under way.
    LoopState("epoch"),  # The outputs of the training epoch so far.
    LoopState("last_validation"),
    LoopState("last_epoch"),
    parts.RNGAndFlags("rng_and_flags", RELOAD),  # Last, since restoring the others may draw random numbers.
)


class SaveRequest(NamedTuple):
    """The arguments of `Trainer.save_checkpoint`, which describes them."""

    paths: Sequence[PathLike]
    replaces: Sequence[str]
    weights_only: bool
    save_frozen: bool
    background: bool


class CheckpointManager:
    """Saves and restores the `PARTS` of one run. All ranks must call its methods together."""

    def __init__(self, context: RunContext) -> None:
        self._context = context
        self.lineage: Lineage | None = None
        """Which run a fit is. Its record goes into every checkpoint."""
        self.stopped_at: ResumeState | None = None
        """Where the fit has stopped. Later checkpoints hold this state, whatever the end hooks do."""

    # Restoring.

    def load(self, resume: ResumeState, step: Load) -> None:
        """Load the parts that belong to this step of the run's set-up."""
        for part in PARTS:
            if part.step is step:
                part.load(self._context, resume)

    def undoables(self) -> list[Undoable]:
        """The objects whose changes `StartHooks` takes back when a start hook runs again."""
        marked = [part for part in PARTS if UNDO in part.after_hooks]
        return [undoable for part in marked for undoable in part.undoables(self._context)]

    def restore_after_hooks(self, resume: ResumeState) -> None:
        """Finish a resume. The loop calls this once the start hooks have run again."""
        for part in PARTS:
            if RELOAD in part.after_hooks:
                part.reload(self._context, resume)
        resume.release()

    # Saving.

    def note_stop(self) -> ResumeState:
        """Record that the fit stops here, for its last checkpoint and for another call of `fit`."""
        context = self._context
        context.optimizer_config.modes.stop()
        self.stopped_at = ResumeState(
            progress=replace(context.progress),
            rank_state=self._rank_state(),
            world_size=context.strategy.world_size,
            optimizer_options=OptionsSnapshot(context.optimizer_config),
        )
        return self.stopped_at

    def save(self, request: SaveRequest) -> None:
        """Gather a checkpoint and write it."""
        context = self._context
        # An optimizer with train and eval modes converts the weights, and a checkpoint holds those of eval.
        eval_weights = context.optimizer_config.modes.saving() if context.optimization else nullcontext()
        with context.stopwatch.on("checkpoints"), eval_weights:
            checkpoint = self._gather(request.weights_only)
            if not request.save_frozen:
                self._leave_out_frozen(checkpoint)
            self._write(checkpoint, request.paths, request.replaces, request.background)
        if not request.background:
            context.strategy.barrier("save_checkpoint")

    def _leave_out_frozen(self, checkpoint: Checkpoint) -> None:
        context, strategy = self._context, self._context.strategy
        optimizers = context.optimizer_config.optimizers if context.optimization else []
        optimized = [
            one for optimizer in optimizers for group in optimizer.param_groups for one in group["params"]
        ]
        holds_weights = strategy.is_global_zero or strategy.saves_shards
        found = frozen.find_frozen(checkpoint, context.module, optimized) if holds_weights else {}
        frozen.leave_out(checkpoint, strategy.broadcast(found))

    def _rank_state(self) -> dict[str, Any] | None:
        """The parts that differ between ranks, or `None` if there is no training loop to resume."""
        if self.stopped_at is not None:
            return self.stopped_at.rank_state
        if self._context.rank_state is None:
            return None
        state: dict[str, Any] = {}
        for part in PARTS:
            if part.is_per_rank:
                part.save(self._context, state)
        return state

    def _gather(self, weights_only: bool) -> Checkpoint:
        """The checkpoint's content, which is complete only on rank 0."""
        context = self._context
        # This comes first, since it flushes logged values, which the loggers' states must include.
        rank_state = None if weights_only else self._rank_state()
        checkpoint = self._header()
        for part in PARTS:
            is_wanted = rank_state is not None or part.is_in_weights_only
            if is_wanted and not part.is_per_rank:
                part.save(context, checkpoint)
        if rank_state is None:
            context.hooks.on_save_checkpoint(checkpoint)
            return checkpoint
        rank_state, own_attachments = attachments.extract(rank_state)
        checkpoint["loop"] = self._from_all_ranks(rank_state)
        context.hooks.on_save_checkpoint(checkpoint)
        checkpoint[attachments.KEY] = context.writer.relay.gather(own_attachments, context.strategy)
        return checkpoint

    def _header(self) -> Checkpoint:
        """The entries that describe a checkpoint. They come first, where they are quick to read."""
        context = self._context
        module, datamodule, progress = context.module, context.datamodule, context.progress
        header: Checkpoint = {FORMAT_KEY: FORMAT}
        if self.lineage is not None:
            header[RUN_KEY] = self.lineage.record.to_json(progress.global_step, module, datamodule)
        header["epoch"] = progress.epoch
        header["global_step"] = progress.global_step
        header |= checkpoint_entries(module)
        if datamodule is not None:
            header |= checkpoint_entries(datamodule, "datamodule_")
        return header

    def _from_all_ranks(self, rank_state: dict[str, Any]) -> Any:
        strategy = self._context.strategy
        if strategy.world_size == 1:
            return [rank_state]
        on_host = serialize.encode(rank_state, tensor=lambda tensor: tensor.detach().to("cpu", copy=True))
        return serialize.decode(strategy.gather_objects(on_host))

    def _write(
        self, checkpoint: Checkpoint, paths: Sequence[PathLike], replaces: Sequence[str], background: bool
    ) -> None:
        """Rank 0 writes the file. If the state is saved sharded, each rank first writes its own shards."""
        strategy, writer = self._context.strategy, self._context.writer
        pending = None
        if strategy.saves_shards and any(is_url(resolve(path)) for path in paths):
            warn("Shards cannot be written to a URL, so rank 0 gathers the checkpoint in one file.")
            for key in filter(checkpoint.__contains__, SHARDED_KEYS):
                checkpoint[key] = strategy.gather_state(checkpoint[key])
        elif strategy.saves_shards:
            from .storage import shards  # It imports torch.distributed.checkpoint, which is slow.

            assert isinstance(strategy.communicator, DistributedCommunicator)
            writer.wait()  # The other ranks wait in the broadcast, so none holds two copies of its shards.
            folder = strategy.broadcast(shards.new_folder(paths))
            group = strategy.communicator.process_groups().checkpoint_group
            checkpoint, pending = shards.start_saving(checkpoint, folder, group)
        if strategy.is_global_zero:
            writer.write(checkpoint, paths, replaces, background, pending)
        elif pending and not background:
            pending.written.result()

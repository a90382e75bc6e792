"""Lightning's side of Treadle's evaluation loop: the sanity check, validation, testing and prediction."""

from typing import TYPE_CHECKING, Any

import torch

from ..state import Request, Stage
from .data import Loaders
from .hooks import StageHooks
from .mixins import overridden

if TYPE_CHECKING:
    from .runs import LightningRun
    from .training import TrainingHooks


class EvaluationHooks(StageHooks):
    """Does for one of Lightning's evaluation or prediction loops what that would do around its batches.

    Args:
        training: The hooks of the training, if this is a validation within one.
    """

    def __init__(
        self,
        run: "LightningRun",
        stage: Stage,
        loaders: Loaders,
        loop: Any,
        training: "TrainingHooks | None" = None,
    ) -> None:
        super().__init__(run, stage, loaders)
        self._loop, self._training = loop, training
        self._is_predicting = stage is Stage.PREDICTING
        self._output: Any = None
        self._verified: object = None  # The loaders against which the hooks' signatures have been checked.
        self._keeps_predictions = False  # Whether a prediction writer needs them at the epoch's end.
        prefix = f"on_{stage.hook_name}"
        self._provide_batch_hooks(self._step, self._on_batch_start, self._on_batch_end)
        self._provide(f"{prefix}_model_eval", self._on_model_eval)
        self._provide(f"{prefix}_start", run.as_users(f"{prefix}_start", lambda: self._on("start")))
        on_epoch_start = run.as_users(f"{prefix}_epoch_start", lambda: self._on("epoch_start"))
        self._provide(f"{prefix}_epoch_start", on_epoch_start)
        self._provide(f"{prefix}_epoch_end", lambda: self._on("epoch_end"))
        self._provide(f"{prefix}_end", self._on_end)
        # Treadle restores the modes after the end hook, so an override that sets them must come later.
        self._sets_modes = not self._is_predicting and overridden(
            self._module, self._lightning.LightningModule, f"{prefix}_model_train"
        )
        if self._sets_modes:
            self._provide(f"{prefix}_model_train", lambda: self._on("model_train"))

    def _on(self, event: str) -> None:
        """Have Lightning's loop call the hooks of an event."""
        getattr(self._loop, f"_on_{'predict' if self._is_predicting else 'evaluation'}_{event}")()

    def _on_model_eval(self) -> None:
        loop = self._loop
        if self._training is not None:
            self._training.before_validation()
        self._bind_batch_hooks()
        loop.batch_progress.reset_on_run()
        if self._is_predicting:
            loop.epoch_batch_indices = [[] for _ in range(loop.num_dataloaders)]
            loop._predictions = [[] for _ in range(loop.num_dataloaders)]
        else:
            loop._has_run = False
        if self._verified is not loop._combined_loader:
            loop._verify_dataloader_idx_requirement()
            self._verified = loop._combined_loader
        self._on("model_eval")

    def _on_end(self) -> None:
        if not self._run.requests.halted:  # A resume finishes this evaluation.
            self._on("end")
        if not self._sets_modes:
            self._on("model_train")
        self._loop.on_iteration_done()
        self._run.metrics.loader_idx = 0
        if self._training is not None:
            self._training.after_validation()

    def _hook_arguments(self, batch: Any, indices: tuple[int, ...]) -> tuple[Any, ...]:
        """The batch and its indices. For a step that fetches its own batches, those of its latest."""
        fetcher = self._loaders.fetcher
        if fetcher is None:
            return batch, *indices
        arguments = fetcher._batch, fetcher._batch_idx, fetcher._dataloader_idx
        has_several_loaders = fetcher.combined_loader._mode == "sequential" and self._loop.num_dataloaders > 1
        return arguments if has_several_loaders else arguments[:2]

    def _on_batch_start(self, batch: Any, *indices: int) -> None:
        loop, loader_idx = self._loop, indices[1] if len(indices) > 1 else 0
        self._run.metrics.loader_idx = loader_idx
        loop.batch_progress.increment_ready()
        if not self._is_predicting:
            is_last_loader = loader_idx == len(self._loaders.loaders) - 1
            loop.batch_progress.is_last_batch = is_last_loader and self._is_last(loader_idx, indices[0])
        elif self._loaders.fetcher is None:
            self._keeps_predictions = loop._store_data_for_prediction_writer(indices[0], loader_idx)
        arguments = self._hook_arguments(batch, indices)
        if self._bar is not None:  # It makes each loader's bar here, and returns at once for later batches.
            getattr(self._bar, f"on_{self._stage.hook_name}_batch_start")(
                self._trainer, self._module, *arguments
            )
        if self._batch_start is not None:
            self._batch_start(*arguments)
        loop.batch_progress.increment_started()

    def _is_last(self, loader_idx: int, batch_idx: int) -> bool:
        return bool(batch_idx + 1 == self._loop.max_batches[loader_idx])

    def _step(self, batch: Any, batch_idx: int, dataloader_idx: int) -> None:
        """Run the user's step. Its output goes to the hooks as it is, so Treadle gets none to collect."""
        indices = (batch_idx, dataloader_idx) if len(self._loaders.loaders) > 1 else (batch_idx,)
        if not self._has_batch_start:
            self._on_batch_start(batch, *indices)
        if not self._is_predicting and self._stage is not Stage.SANITY_CHECKING:
            self._run.metrics.evaluation_step = self._loop._seen_batches_per_dataloader[dataloader_idx]
            self._loop._seen_batches_per_dataloader[dataloader_idx] += 1
            self._loop._has_run = True
        if self._loaders.fetcher is not None:
            self._output = self._call_fetching_step(batch)
            return
        self._output = self._call_step(batch, *indices[0 if self._takes_batch_idx else 1 :])

    def _on_batch_end(self, _: None, batch: Any, *indices: int) -> None:
        loop, arguments = self._loop, self._hook_arguments(batch, indices)
        output, self._output = self._output, None
        if self._has_run_out:
            return
        loader_idx = arguments[2] if len(arguments) > 2 else 0
        loop.batch_progress.increment_processed()
        if self._bar is not None:
            self._update_bar(self._is_last(loader_idx, arguments[1]), output, *arguments)
        if self._batch_end is not None:
            self._batch_end(output, *arguments)
        loop.batch_progress.increment_completed()
        if self._is_predicting:
            self._keep_prediction(output, loader_idx)
        if self._trainer._signal_connector.received_sigterm:
            self._context.state.signal |= Request.SIGTERM

    def _keep_prediction(self, output: Any, loader_idx: int) -> None:
        if output is None:
            self._loop._warning_cache.warn("predict returned None. If that is meant, ignore this warning.")
        if self._loop.return_predictions or self._keeps_predictions:
            on_cpu = self._lightning.utilities.move_data_to_device(output, torch.device("cpu"))
            self._loop._predictions[loader_idx].append(on_cpu)

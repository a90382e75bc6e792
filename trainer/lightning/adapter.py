"""The Trainer that runs Lightning programs: Lightning's own, with Treadle's loops in place of its four.

Lightning still checks the arguments, starts the ranks, calls the set-up hooks, reads and writes checkpoints
and tears down. Where it would run a loop, `runs.py` runs Treadle's. The hooks in `training.py` and
`evaluation.py` then call the user's, and keep Lightning's counters current, so that its properties,
callbacks and checkpoints need no change.
"""

import signal
from collections.abc import Iterator
from functools import cache, wraps
from importlib import import_module
from types import FrameType
from typing import Any

from . import strategies
from .mixins import Mixin, extend
from .runs import RESUME_KEY, Evaluation, Fit, SavedState

PACKAGES = {"lightning.pytorch": "UnifiedTrainer", "pytorch_lightning": "StandaloneTrainer"}
"""Each package, and the name in this module by which pickle finds its Trainer."""


@cache
def trainer_class(package: str) -> type:
    """The subclass of a package's Trainer that runs on Treadle's loops."""
    base = import_module(package).Trainer

    @wraps(base.__init__)  # LightningCLI and several libraries read the signature and the docstring.
    def __init__(self: Adapter, *args: Any, **kwargs: Any) -> None:
        Adapter.__init__(self, *args, **kwargs)

    names = {"__module__": __name__, "__qualname__": PACKAGES[package], "__doc__": base.__doc__}
    return type("Trainer", (Adapter, base), {"__init__": __init__, "_package": package, **names})


def __getattr__(name: str) -> type:
    for package, class_name in PACKAGES.items():
        if name == class_name:
            return trainer_class(package)
    raise AttributeError(name)


class Adapter(Mixin):
    """What the adapter adds to Lightning's Trainer."""

    _package: str
    _treadle_run: Fit | Evaluation | None = None
    """The run of the loop that is under way."""
    _state_to_resume: SavedState | None = None
    """Treadle's entry in the checkpoint that this call of `fit` has loaded."""
    _state_at_stop: SavedState | None = None
    """Where the latest fit stopped, for a checkpoint that is saved after it."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        given = kwargs.get("callbacks")
        given_ids = set(map(id, given)) if isinstance(given, list) else {id(given)}
        super().__init__(*args, **strategies.prepare_arguments(self._lightning, kwargs))
        bar = self.progress_bar_callback
        self._default_bar = None if id(bar) in given_ids else bar
        strategies.adapt(self._lightning, self.strategy)
        extend(self.fit_loop, _FitLoop)
        for loop in (
            self.fit_loop.epoch_loop.val_loop,
            self.validate_loop,
            self.test_loop,
            self.predict_loop,
        ):
            extend(loop, _EvaluationLoop)
        extend(self._checkpoint_connector, _Checkpoints)
        extend(self._data_connector, _Data)
        extend(self._signal_connector, _Signals)

    @property
    def _lightning(self) -> Any:
        """The package that this Trainer belongs to."""
        return import_module(self._package)

    def _run(self, *args: Any, **kwargs: Any) -> Any:
        strategies.check(self._lightning, self.strategy)
        try:
            return super()._run(*args, **kwargs)
        finally:
            self._state_to_resume = None

    @property
    def _results(self) -> Any:
        """Where `LightningModule.log` sends its values."""
        if self._treadle_run is None or self.predicting:
            return super()._results
        return self._treadle_run.metrics

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_treadle_run": None}


class _FitLoop(Mixin):
    def run(self) -> None:
        Fit(self.trainer).run()

    @property
    def _data_fetcher(self) -> "_NoFetcher":
        return _NoFetcher(self.trainer._lightning)

    @_data_fetcher.setter
    def _data_fetcher(self, fetcher: object) -> None:
        """`setup_data` would have it open the loaders, which starts workers and draws random numbers."""


class _NoFetcher:
    """Lets `setup_data` read the length of the training loaders without opening them."""

    def __init__(self, lightning: Any) -> None:
        self._modes = lightning.utilities.combined_loader._SUPPORTED_MODES

    def setup(self, combined: Any) -> None:
        combined._iterator = self._modes[combined._mode]["iterator"](combined.flattened, combined.limits)

    def __iter__(self) -> Iterator[Any]:
        return iter(())

    def teardown(self) -> None:
        pass


class _EvaluationLoop(Mixin):
    def run(self) -> Any:
        return Evaluation(self.trainer, self).run()


class _Checkpoints(Mixin):
    """Adds Treadle's resume state to Lightning's checkpoints, and takes it back."""

    def dump_checkpoint(self, weights_only: bool | None = False) -> dict[str, Any]:
        checkpoint: dict[str, Any] = super().dump_checkpoint(weights_only)
        run, state = self.trainer._treadle_run, self.trainer._state_at_stop
        if isinstance(run, Fit) and not weights_only:
            state = run.saved_state()
        if weights_only or state is None or not state.fits(self.trainer):
            return checkpoint
        return checkpoint | {RESUME_KEY: state.to_entry()}

    def _restore_modules_and_callbacks(self, path: Any = None, *args: Any, **kwargs: Any) -> None:
        super()._restore_modules_and_callbacks(path, *args, **kwargs)
        if entry := self._loaded_checkpoint.get(RESUME_KEY):
            is_trusted = (args[0] if args else kwargs.get("weights_only")) is False
            self.trainer._state_to_resume = SavedState.from_entry(entry, str(path), is_trusted)


class _Data(Mixin):
    def _requires_distributed_sampler(self, dataloader: Any) -> bool:
        """Treadle divides the data of an evaluation, since Lightning's sampler would repeat some samples."""
        is_evaluation = self.trainer.evaluating or self.trainer.sanity_checking
        return not is_evaluation and super()._requires_distributed_sampler(dataloader)


class _Signals(Mixin):
    """Lightning's handlers. During a fit, Treadle calls them once it has stopped and saved on all ranks."""

    def _sigterm_notifier_fn(self, number: int, frame: FrameType | None) -> None:
        self.received_sigterm = True

    def _slurm_sigusr_handler_fn(self, number: int, frame: FrameType | None) -> None:
        trainer = self.trainer
        if number == signal.SIGUSR1 and isinstance(trainer._treadle_run, Fit):  # Treadle requeues the job.
            trainer.save_checkpoint(trainer._checkpoint_connector.hpc_save_path(trainer.default_root_dir))
        else:
            super()._slurm_sigusr_handler_fn(number, frame)

"""The Trainer that runs Lightning programs: Lightning's own, with Treadle's loops in place of its four.

Lightning still checks the arguments, starts the ranks, calls the set-up hooks, reads and writes checkpoints
and tears down. Where it would run a loop, `runs.py` or `fit.py` runs Treadle's. The hooks in `training.py`
and `evaluation.py` then call the user's, and keep Lightning's counters current, so that its properties,
callbacks and checkpoints need no change.
"""

import re
import signal
from collections.abc import Callable, Iterator
from functools import cache, wraps
from importlib import import_module
from types import FrameType
from typing import Any

from . import strategies
from .checkpoints import Checkpoints
from .fit import Fit
from .mixins import Mixin, extend
from .runs import Evaluation

PACKAGES = {"lightning.pytorch": "UnifiedTrainer", "pytorch_lightning": "StandaloneTrainer"}
"""Each package, and the name in this module by which pickle finds its Trainer."""
OLDEST_VERSION = (2, 5, 5)


@cache
def trainer_class(package: str) -> type:
    """The subclass of a package's Trainer that runs on Treadle's loops."""
    base = import_module(package).Trainer
    if issubclass(base, Adapter):  # After `install()`, that import has already made and placed this class.
        return base  # type: ignore[no-any-return]

    @wraps(base.__init__)  # LightningCLI and several libraries read the signature and the docstring.
    def __init__(self: Adapter, *args: Any, **kwargs: Any) -> None:
        Adapter.__init__(self, *args, **kwargs)

    names = {"__module__": __name__, "__qualname__": PACKAGES[package], "__doc__": base.__doc__}
    methods = {
        name: _entry_point(name, getattr(base, name)) for name in ("fit", "validate", "test", "predict")
    }
    return type("Trainer", (Adapter, base), {"__init__": __init__, "_package": package, **methods, **names})


def _entry_point(name: str, original: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(original)
    def entry_point(self: Adapter, *args: Any, **kwargs: Any) -> Any:
        self._prepare_for(args[0] if args else kwargs.get("model"))
        return getattr(super(Adapter, self), name)(*args, **kwargs)

    return entry_point


def __getattr__(name: str) -> type:
    for package, class_name in PACKAGES.items():
        if name == class_name:
            return trainer_class(package)
    raise AttributeError(name)


def _check_version(lightning: Any) -> None:
    if tuple(map(int, re.findall(r"\d+", lightning.__version__)[:3])) < OLDEST_VERSION:
        raise NotImplementedError(
            f"Treadle does not support {lightning.__name__} {lightning.__version__}. Upgrade that to "
            f"{'.'.join(map(str, OLDEST_VERSION))} or later, or use Lightning's own Trainer."
        )


class Adapter(Mixin):
    """What the adapter adds to Lightning's Trainer."""

    _package: str
    _treadle_run: Fit | Evaluation | None = None
    """The run of the loop that is under way."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        given = [one for value in kwargs.values() for one in (value if isinstance(value, list) else [value])]
        if self._take_package_of(*given):
            self.__init__(*args, **kwargs)  # type: ignore[misc]
            return
        _check_version(self._lightning)
        self._arguments = kwargs
        super().__init__(*args, **strategies.prepare_arguments(self._lightning, kwargs))
        strategies.adapt(self._lightning, self.strategy)
        extend(self.fit_loop, _FitLoop)
        for loop in (
            self.fit_loop.epoch_loop.val_loop,
            self.validate_loop,
            self.test_loop,
            self.predict_loop,
        ):
            extend(loop, _EvaluationLoop)
        extend(self._checkpoint_connector, Checkpoints)
        extend(self._data_connector, _Data)
        extend(self._signal_connector, _Signals)

    @property
    def _lightning(self) -> Any:
        """The package that this Trainer belongs to."""
        return import_module(self._package)

    def _take_package_of(self, *objects: object) -> bool:
        """Become the other package's Trainer if one of the objects is from there. Returns whether it has."""
        modules = {cls.__module__ for one in objects for cls in type(one).__mro__}
        used = [package for package in PACKAGES if any(name.startswith(f"{package}.") for name in modules)]
        if len(used) != 1 or used == [self._package] or type(self) is not trainer_class(self._package):
            return False
        self.__class__ = trainer_class(used[0])
        return True

    def _prepare_for(self, model: object) -> None:
        """Called as an entry point begins. A new Trainer may learn only now which package is in use."""
        given = [self._arguments.get(name) for name in ("logger", "strategy", "plugins", "profiler")]
        is_open = self.lightning_module is None and all(isinstance(one, str | bool | None) for one in given)
        callbacks = self.callbacks
        if is_open and not self._arguments.get("callbacks") and self._take_package_of(model):
            added = [one for one in callbacks if isinstance(one, self._lightning.Callback)]  # By the Tuner.
            self.__init__(**self._arguments | {"callbacks": added})  # type: ignore[misc]
        strategies.check(self._lightning, self.strategy)

    def _run(self, model: Any, ckpt_path: Any = None, **kwargs: Any) -> Any:
        self._checkpoint_connector.expect(ckpt_path, kwargs)
        return super()._run(model, ckpt_path, **kwargs)

    @property
    def is_last_batch(self) -> bool:
        """Whether this is the epoch's last training batch. Without a length, that takes a look ahead."""
        run = self._treadle_run
        return bool(super().is_last_batch or (isinstance(run, Fit) and run.has_no_next_batch()))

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


class _Data(Mixin):
    def prepare_data(self) -> None:
        super().prepare_data()
        if self.trainer.training:
            self.trainer._checkpoint_connector.before_setup()

    def _resolve_sampler(self, dataloader: Any, shuffle: bool, mode: Any = None) -> Any:
        """Divide the samples of an evaluation without repeating any, as Lightning does only to predict."""
        trainer = self.trainer
        is_divided = mode != "train" and self._requires_distributed_sampler(dataloader)
        if not is_divided or len(dataloader.sampler) < trainer.world_size:
            return super()._resolve_sampler(dataloader, shuffle, mode)
        unrepeated = trainer._lightning.overrides.distributed.UnrepeatedDistributedSamplerWrapper
        return unrepeated(dataloader.sampler, shuffle=False, **trainer.distributed_sampler_kwargs)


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

"""Puts the adapter in the place of Lightning's `Trainer`, in this process and in those that it starts.

Every Python process under `treadle run` imports this file at start-up. So it imports neither torch nor
Lightning, and waits until the program does.
"""

import os
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

PACKAGES = ("lightning.pytorch", "pytorch_lightning")
STARTUP_FOLDER = os.path.join(os.path.dirname(__file__), "startup")
"""Holds a `sitecustomize` module, which Python imports at start-up when the folder is on `PYTHONPATH`."""


def install() -> None:
    """Make Lightning's `Trainer` run on Treadle's loop, as `treadle run` does.

    It holds for `lightning.pytorch` and `pytorch_lightning`, whether they are imported before or after this
    call, and for the Python processes that this one starts. Trainers that already exist are not changed.
    Calling it again does nothing.
    """
    install_in_child_processes()
    if any(isinstance(finder, _LightningFinder) for finder in sys.meta_path):
        return
    sys.meta_path.insert(0, _LightningFinder())
    for package in PACKAGES:
        if package in sys.modules:
            _replace_trainer(package)


def install_in_child_processes() -> None:
    """Have each Python that inherits this process's environment call `install` at start-up."""
    inherited = os.environ.get("PYTHONPATH")
    folders = inherited.split(os.pathsep) if inherited else []
    os.environ["PYTHONPATH"] = os.pathsep.join(dict.fromkeys([STARTUP_FOLDER, *folders]))


def _replace_trainer(package: str) -> None:
    """Redirect what refers to the `Trainer` of an imported package: names, subclasses and the CLI."""
    from .adapter import trainer_class

    original = sys.modules[f"{package}.trainer.trainer"].Trainer
    adapter = trainer_class(package)
    for name, module in list(sys.modules.items()):
        if issubclass(type(module), ModuleType) and not name.startswith("treadle."):
            # `vars` would make a module that is imported lazily load itself.
            namespace = object.__getattribute__(module, "__dict__")
            namespace.update({key: adapter for key, value in list(namespace.items()) if value is original})

    def redirected(values: Sequence[Any]) -> tuple[Any, ...]:
        return tuple(adapter if value is original else value for value in values)

    for subclass in original.__subclasses__():
        if not issubclass(subclass, adapter):
            subclass.__bases__ = redirected(subclass.__bases__)
    if cli := sys.modules.get(f"{package}.cli"):
        constructor = cli.LightningCLI.__init__
        constructor.__defaults__ = redirected(constructor.__defaults__)


class _LightningFinder:
    """An import hook that finds Lightning where Python would, and gives it a `_ReplacingLoader`."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in PACKAGES:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            if spec := finder.find_spec(name, path, target):
                if spec.loader is not None:  # A mere folder of that name has none.
                    spec.loader = _ReplacingLoader(spec.loader)  # type: ignore[assignment]
                return spec
        return None


class _ReplacingLoader:
    """Imports a Lightning package with its own loader, and then replaces its `Trainer`."""

    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        _replace_trainer(module.__name__)

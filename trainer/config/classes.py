"""Imports the class or function that a `class_path` names."""

import filecmp
import importlib
import pkgutil
import sys
from collections.abc import Iterable, Iterator, Sequence
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from treadle.callbacks import LEFT_OUT

from ..distributed import Strategy
from ..utils.messages import did_you_mean
from .signatures import parameters
from .tree import Location

_BUILT_IN = ("treadle.callbacks", "treadle.loggers", "torch.optim", "torch.optim.lr_scheduler", "torch.nn")
_LIGHTNING_ONLY = {
    "comment": "",
    "emit_nvtx": False,
    "extended": True,
    "leave": False,
    "multi_avg_fn": None,
    "process_position": 0,
    "purge_step": None,
    "record_module_names": True,
    "refresh_rate": 1,
    "table_kwargs": None,
}
"""Arguments that Lightning's built-in classes have and Treadle's lack, with their defaults."""


def is_lightning_only_default(target: Any, name: str, value: Any) -> bool:
    """Whether this argument exists only in Lightning and has its default, so that it can be dropped."""
    lacks = is_built_in(target) and all(parameter.name != name for parameter in parameters(target))
    return lacks and (name, value) in _LIGHTNING_ONLY.items()


def is_built_in(target: Any) -> bool:
    """Whether this is one of Treadle's callbacks, loggers or profilers."""
    return str(getattr(target, "__module__", "")).startswith(
        ("treadle.callbacks", "treadle.loggers", "treadle.profilers")
    )


def add_import_paths(folders: Iterable[str]) -> None:
    """Put `folders` at the front of `sys.path`."""
    sys.path[:] = dict.fromkeys([*folders, *sys.path])
    importlib.invalidate_caches()


def path_of(target: Any) -> str:
    """The import path of a class. One in the running script is named as other programs import it."""
    module = _script_name() if target.__module__ == "__main__" else target.__module__
    return f"{module}.{target.__qualname__}"


def find_class(name: str, bases: Sequence[type], where: Location) -> tuple[str, Any]:
    """Return the full path and the object for an import path, or the short name of a subclass of `bases`."""
    if name.startswith(("lightning.", "pytorch_lightning.")):
        raise where.error(f"{name} is Lightning's. Name Treadle's class instead: {name.rpartition('.')[2]}.")
    module, _, short_name = name.rpartition(".")
    if module == "treadle.callbacks" and short_name in LEFT_OUT:
        raise where.error(f"Treadle has no {short_name}. {LEFT_OUT[short_name]}")
    if module and "<locals>" not in name:
        if not all(map(str.isidentifier, name.split("."))):
            raise where.error(f"Expected an import path such as my_module.MyClass, received {name!r}.")
        return name, _import(name, where)
    if name in LEFT_OUT and not any(cls.__name__ == name for base in bases for cls in _subclasses(base)):
        return find_class(f"treadle.callbacks.{name}", bases, where)
    return _find_by_short_name(name, bases, where)


def _find_by_short_name(name: str, bases: Sequence[type], where: Location) -> tuple[str, Any]:
    known = dict(_built_in(bases))
    imported = {path_of(cls): cls for base in bases for cls in _subclasses(base)}
    # Built-in classes come first, so that what a config means does not depend on what is imported.
    for candidates in (known, imported):
        paths = [path for path in candidates if name in (path, path.rpartition(".")[2])]
        if len(paths) > 1:
            raise where.error(f"{name} could be {' or '.join(paths)}. Give the full path.")
        if paths:
            return paths[0], candidates[paths[0]]
        known |= candidates
    nearest = did_you_mean(name, [path.rpartition(".")[2] for path in known])
    advice = nearest or f" Give its module too: my_module.{name}."
    raise where.error(f"There is no class {name!r}.{advice}")


def _built_in(bases: Sequence[type]) -> Iterator[tuple[str, type]]:
    for module in map(importlib.import_module, ["treadle.distributed"] if Strategy in bases else _BUILT_IN):
        for name in getattr(module, "__all__", None) or dir(module):
            cls = getattr(module, name)
            if isinstance(cls, type) and (not bases or any(base in cls.__mro__ for base in bases)):
                yield f"{module.__name__}.{name}", cls


def _subclasses(base: type) -> Iterator[type]:
    yield base
    subclasses: list[type] = type.__subclasses__(base)
    for cls in subclasses:
        yield from _subclasses(cls)


def _script_name() -> str:
    """The name under which another program would import the running script."""
    main = sys.modules["__main__"]
    spec = getattr(main, "__spec__", None)
    name = str(spec.name if spec else Path(getattr(main, "__file__", "")).stem)
    return name if all(map(str.isidentifier, name.split("."))) else "__main__"


def _import(path: str, where: Location) -> Any:
    """Import a dotted path.

    Each module is looked for before it is imported. A misspelt name is then a `ConfigError`, while an
    `ImportError` inside the user's module keeps its traceback.
    """
    script = _script_name()
    first, *names = path.split(".")
    if path.startswith(f"{script}.") and hasattr(sys.modules["__main__"], path[len(script) + 1 :]):
        return getattr(sys.modules["__main__"], path[len(script) + 1 :])
    if first not in sys.modules and not find_spec(first):
        modules = {module.name for module in pkgutil.iter_modules()} - sys.stdlib_module_names
        nearest = did_you_mean(first, modules)
        raise where.error(f"There is no module {first!r} here, beside the config or installed.{nearest}")
    found: Any = importlib.import_module(first)
    _check_not_shadowed(found, where)
    for count, name in enumerate(names, 1):
        is_last = count == len(names) and hasattr(found, name)
        if hasattr(found, "__path__") and not is_last and find_spec(f"{found.__name__}.{name}"):
            found = importlib.import_module(f"{found.__name__}.{name}")
        elif hasattr(found, name):
            found = getattr(found, name)
        else:
            valid = dir(found) + [m.name for m in pkgutil.iter_modules(getattr(found, "__path__", []))]
            owner = getattr(found, "__name__", path)
            if file := getattr(found, "__file__", None):
                owner += f" ({file})"
            raise where.error(f"There is no {name!r} in {owner}.{did_you_mean(name, valid)}")
    return found


def _check_not_shadowed(module: Any, where: Location) -> None:
    """Raise if another file of the same name, such as an earlier config's `model.py`, was imported."""
    spec = PathFinder.find_spec(module.__name__)
    imported = getattr(module, "__file__", None) or ""
    wanted = getattr(spec, "origin", None) or ""
    if Path(imported).is_file() and Path(wanted).is_file() and not filecmp.cmp(imported, wanted):
        raise where.error(f"{wanted} cannot be imported, since {imported} already has its name. Rename one.")

"""Finding what a `class_path` names, and the arguments that it takes."""

import filecmp
import importlib
import inspect
import pkgutil
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NotRequired, get_origin

# Not public, but it alone follows `**kwargs` into base classes and reads hints under TYPE_CHECKING.
from jsonargparse._parameter_resolvers import get_signature_parameters
from typing_extensions import is_typeddict

from treadle.callbacks import LEFT_OUT

from ..utils.messages import did_you_mean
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
_VARIADIC = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)


@dataclass(frozen=True)
class Parameter:
    """One argument of a constructor."""

    name: str
    hint: Any
    kind: Any
    required: bool = False
    default: Any = inspect.Parameter.empty
    """Left empty for an argument reached through `**kwargs`, on a way that may change its default."""
    described_default: Any = None
    """As jsonargparse reads it from the source: `nn.Dropout(0.1)` is a `class_path` with `init_args`."""
    doc: str | None = None


@cache
def parameters(target: Callable[..., Any]) -> Sequence[Parameter]:
    """The arguments of a class or function, ending with `**kwargs` if it takes others too."""
    try:
        own = {} if is_typeddict(target) else inspect.signature(target).parameters
        resolved = get_signature_parameters(target, include_var_keyword=True, include_var_positional=True)
    except ValueError:  # Written in C.
        return [Parameter("kwargs", Any, inspect.Parameter.VAR_KEYWORD)]
    rest = next((p.annotation for p in own.values() if p.kind is p.VAR_KEYWORD), Any)
    found = []
    for p in resolved:
        optional = p.kind in _VARIADIC or get_origin(p.annotation) is NotRequired
        required = p.default is inspect.Parameter.empty and not optional
        default = own[p.name].default if p.name in own else inspect.Parameter.empty
        hint = rest if p.kind is inspect.Parameter.VAR_KEYWORD else p.annotation
        found.append(Parameter(p.name, hint, p.kind, required, default, p.default, p.doc))
    return found


def asks_for_nothing(target: Any, name: str, value: Any) -> bool:
    """Whether this is a default of Lightning's that LightningCLI wrote out, and Treadle has no use for."""
    lacks = is_built_in(target) and all(parameter.name != name for parameter in parameters(target))
    return lacks and (name, value) in _LIGHTNING_ONLY.items()


def is_built_in(target: Any) -> bool:
    """Whether this is one of Treadle's callbacks, loggers or profilers."""
    return str(getattr(target, "__module__", "")).startswith(
        ("treadle.callbacks", "treadle.loggers", "treadle.profilers")
    )


def search_in(folders: Iterable[str]) -> None:
    """Let imports find the modules in `folders`, ahead of installed ones."""
    sys.path[:] = dict.fromkeys([*folders, *sys.path])
    importlib.invalidate_caches()


def path_of(target: Any) -> str:
    """The import path of a class. One in the running script is named as other programs import it."""
    module = _script_name() if target.__module__ == "__main__" else target.__module__
    return f"{module}.{target.__qualname__}"


def find(name: str, bases: Sequence[type], where: Location) -> tuple[str, Any]:
    """The full path and the object for an import path, or for the short name of a subclass of `bases`."""
    if name.startswith(("lightning.", "pytorch_lightning.")):
        raise where.error(f"{name} is Lightning's. Name Treadle's class instead: {name.rpartition('.')[2]}.")
    module, _, short_name = name.rpartition(".")
    if module == "treadle.callbacks" and short_name in LEFT_OUT:
        raise where.error(f"Treadle has no {short_name}. {LEFT_OUT[short_name]}")
    if module and "<locals>" not in name:
        if not all(map(str.isidentifier, name.split("."))):
            raise where.error(f"Expected an import path such as my_module.MyClass, received {name!r}.")
        return name, _import(name, where)
    known = dict(_built_in(bases))
    # Built-in classes come first, so that what a config means does not depend on what is imported.
    for candidates in (known, {path_of(cls): cls for base in bases for cls in _subclasses(base)}):
        paths = [path for path in candidates if name in (path, path.rpartition(".")[2])]
        if len(paths) > 1:
            raise where.error(f"{name} could be {' or '.join(paths)}. Give the full path.")
        if paths:
            return paths[0], candidates[paths[0]]
        known |= candidates
    nearest = did_you_mean(name, [path.rpartition(".")[2] for path in known])
    if name in LEFT_OUT:
        return find(f"treadle.callbacks.{name}", bases, where)
    raise where.error(f"There is no class {name!r}.{nearest or f' Give its module too: my_module.{name}.'}")


def _built_in(bases: Sequence[type]) -> Iterator[tuple[str, type]]:
    for module in map(importlib.import_module, _BUILT_IN):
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
    main = sys.modules["__main__"]
    spec = getattr(main, "__spec__", None)
    name = str(spec.name if spec else Path(getattr(main, "__file__", "")).stem)
    return name if all(map(str.isidentifier, name.split("."))) else "__main__"


def _import(path: str, where: Location) -> Any:
    """Look before importing, so that an `ImportError` in the user's module keeps its traceback."""
    script = _script_name()
    first, *names = path.split(".")
    if path.startswith(f"{script}.") and hasattr(sys.modules["__main__"], path[len(script) + 1 :]):
        return getattr(sys.modules["__main__"], path[len(script) + 1 :])
    if first not in sys.modules and not find_spec(first):
        modules = {module.name for module in pkgutil.iter_modules()} - sys.stdlib_module_names
        nearest = did_you_mean(first, modules)
        raise where.error(f"There is no module {first!r} here, beside the config or installed.{nearest}")
    found: Any = importlib.import_module(first)
    _refuse_namesake(found, where)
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


def _refuse_namesake(module: Any, where: Location) -> None:
    """Python would hand back the `model.py` of an earlier config in place of this one's."""
    spec = PathFinder.find_spec(module.__name__)
    paths = [getattr(module, "__file__", None) or "", (spec and spec.origin) or ""]
    if all(Path(path).is_file() for path in paths) and not filecmp.cmp(paths[0], paths[1]):
        raise where.error(
            f"{paths[1]} cannot be imported, since {paths[0]} already has its name. Rename one."
        )

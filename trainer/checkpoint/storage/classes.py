"""Finding a class from the name that a checkpoint holds."""

import importlib
import sys
from contextlib import suppress
from typing import Any

SCRIPT_MODULES = ("__main__", "__mp_main__")
# Treadle's own classes that a checkpoint of format 1 may name, and where they are now.
_MOVED_CLASSES = {
    "treadle.storage.portable:AttributeDict": f"{__package__}.serialize:AttributeDict",
    "treadle.state:Entry": "treadle.state:TrainerFn",
    "treadle.metrics.logbook:Reading": "treadle.metrics.tracker:MonitoredValue",
}


def class_name(cls: Any) -> str:
    """The name under which `find_class` finds `cls`."""
    return f"{cls.__module__}:{cls.__qualname__}"


def find_class(name: str, may_import: bool = False) -> type | None:
    """The class of this name among those that exist. Importing runs code, so it is for trusted files."""
    module, _, qualname = _MOVED_CLASSES.get(name, name).partition(":")
    if may_import:
        with suppress(ImportError):
            importlib.import_module(module)
    found: Any = sys.modules.get(module)
    for part in qualname.split("."):
        found = getattr(found, "__dict__", {}).get(part)  # `getattr` might make a lazy module import.
    if isinstance(found, type):
        return found
    # It was defined in a function, or in a file that is the script on one side and imported on the other.
    namesakes = [cls for cls in _all_classes() if cls.__qualname__ == qualname]
    exact = [cls for cls in namesakes if cls.__module__ == module]
    loose = [cls for cls in namesakes if module in SCRIPT_MODULES or cls.__module__ in SCRIPT_MODULES]
    candidates = exact or loose
    return candidates[-1] if len({cls.__module__ for cls in candidates}) == 1 else None


def _all_classes() -> list[type]:
    """Every class there is; of those with the same bases, the newest comes last."""
    classes: list[type] = [object]
    seen: set[int] = set()
    child: type
    for cls in classes:
        for child in type.__subclasses__(cls):
            if id(child) not in seen:
                seen.add(id(child))
                classes.append(child)
    return classes

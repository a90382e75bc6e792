"""Gathering a config from a program's defaults, a checkpoint, files and overrides."""

import os
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

from ..checkpoint.storage.reading import CheckpointError, read_checkpoint
from ..state import TrainerFn
from ..trainer import Trainer
from .classes import path_of, search_in
from .layers import as_section, merge, override
from .record import CHECKPOINT_KEY
from .tree import Location, Scalar, Section, Tree, as_tree, from_python, is_null, is_reference, scalars
from .yaml_io import read_file, read_yaml

Setting = tuple[Scalar, Tree]
"""A dotted key and its value."""

_OBJECT_SECTIONS = ("model", "data", "trainer", "optimizer", "lr_scheduler")


@dataclass(frozen=True)
class Defaults:
    """What a program sets beneath every config."""

    model: Callable[..., Any] | None = None
    data: Callable[..., Any] | None = None
    trainer_class: type[Trainer] = Trainer
    trainer: Mapping[str, Any] = field(default_factory=dict)
    seed: bool | int = True

    @property
    def trainer_objects(self) -> dict[str, Any]:
        """The Trainer's arguments that a file cannot hold, such as callback objects."""
        return {name: value for name, value in self.trainer.items() if as_tree(value) is None}

    def settings(self) -> list[Setting]:
        """The defaults that a file can hold."""
        values: dict[str, Any] = {"seed_everything": self.seed}
        values |= {
            f"trainer.{name}": v for name, v in self.trainer.items() if name not in self.trainer_objects
        }
        return settings_from(values, "")

    def classes(self) -> Section:
        """The sections whose class the program supplies, unless the config names one."""
        targets = {"model": self.model, "data": self.data}
        specs = {name: {"class_path": path_of(one)} for name, one in targets.items() if one is not None}
        return dict(settings_from(specs, ""))


def settings_from(values: Mapping[str, Any], place: str) -> list[Setting]:
    """Settings for Python values by their dotted keys."""
    return [(Scalar(key, place), from_python(value, Location(place) / key)) for key, value in values.items()]


def gather(
    command: TrainerFn,
    paths: Sequence[str | os.PathLike[str]],
    overrides: Sequence[Setting],
    defaults: Defaults,
) -> Section:
    """All the layers as one config, with the folders of its modules made importable."""
    settings = [setting for path in paths for setting in _read_settings(path, command)]
    settings += [_included(key, value, Path()) for key, value in overrides]
    config = _layered(defaults, settings)
    checkpoint = dict(overrides).get(Scalar("ckpt_path"))
    if not paths and isinstance(checkpoint, Scalar) and checkpoint.value not in (None, "last", "best"):
        # Its config imports code, so only the person who gives the command can ask for that, not a file.
        names_model = defaults.model or any(key in ("model", "model.class_path") for key, _ in overrides)
        trusted = getattr(dict(overrides).get(Scalar("weights_only")), "value", None) is False
        stored = _stored_settings(checkpoint, required=not names_model, trusted=trusted)
        config = _layered(defaults, [*stored, *settings])
    _prepare_imports(config, [os.path.dirname(path) for path in paths])
    return config


def _layered(defaults: Defaults, settings: Sequence[Setting]) -> Section:
    config: Section = {}
    for key, value in [*defaults.settings(), *settings]:
        config = override(config, key, value)
    # Last, or arguments written without a class would belong to the default, and go if another is named.
    for name, spec in defaults.classes().items():
        config[name] = merge(spec, config[name], Location() / name) if name in config else spec
    return config


def _read_settings(path: str | os.PathLike[str], command: TrainerFn) -> list[Setting]:
    """A file's settings, then those in its section for this command."""
    content = read_file(path)
    per_command = {
        entry: as_section(content.pop(entry, None), Location(str(path)) / entry) for entry in TrainerFn
    }
    settings = [*content.items(), *per_command[command].items()]
    return [_included(key, value, Path(path).parent) for key, value in settings]


def _included(key: Scalar, value: Tree, folder: Path) -> Setting:
    """`model: resnet.yaml` stands for the content of that file."""
    if key in _OBJECT_SECTIONS and isinstance(value, Scalar) and value.endswith((".yaml", ".yml")):
        return key, read_file(folder / str(value))
    return key, value


def _stored_settings(path: Scalar, required: bool, trusted: bool) -> list[Setting]:
    where = Location(path.source) / "ckpt_path"
    try:
        text = read_checkpoint(str(path), "meta", weights_only=not trusted).get(CHECKPOINT_KEY)
    except (CheckpointError, OSError) as error:
        raise where.error(str(error)) from None
    if isinstance(text, str):
        stored = as_section(read_yaml(text, f"the config in {path}"), where)
        return [(key, value) for key, value in stored.items() if key not in ("weights_only", "output")]
    if required:
        raise where.error(f"{path} is not from a configured run, so it holds no config. Add --config FILE.")
    return []


def _prepare_imports(config: Section, beside_files: list[str]) -> None:
    """Search the current folder first. `import_paths` keeps the folders that served, for a later run."""
    given = config.pop("import_paths", [])
    for _, folder in scalars(given):
        if is_reference(folder):
            raise (Location(folder.source) / "import_paths").error(
                "This is read before references are resolved."
            )
    listed = [os.path.abspath(str(folder)) for _, folder in scalars(given) if not is_null(folder)]
    folders = [*map(os.path.abspath, [".", *reversed(beside_files)]), *listed]
    search_in(folders)
    script = getattr(sys.modules["__main__"], "__file__", None)
    folders += [os.path.dirname(os.path.abspath(script))] if script else []
    modules = {text.partition(".")[0] for _, text in scalars(config) if re.match(r"\w+\.", text)}
    modules.discard("treadle")  # The name of the command's own script.
    served = [
        folder
        for folder in dict.fromkeys(folders)
        if folder in listed or any(PathFinder.find_spec(module, [folder]) for module in modules)
    ]
    config[Scalar("import_paths")] = from_python(served, Location())

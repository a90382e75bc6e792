"""Builds one config out of layers: a script's defaults, a checkpoint's config, files and overrides.

`gather_config` collects the layers, and `merge` decides how a later layer changes an earlier one.
"""

import os
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

from ..checkpoint.storage.reading import CheckpointError, read_checkpoint
from ..core.module import Module
from ..state import TrainerFn
from ..trainer import Trainer
from ..utils.messages import did_you_mean, notice
from .classes import add_import_paths, find_class, path_of
from .record import CHECKPOINT_KEY
from .signatures import parameters
from .tree import (
    Location,
    Scalar,
    Section,
    Tree,
    as_tree,
    children,
    dotted,
    from_python,
    has_class_path,
    is_null,
    is_reference,
    scalars,
    split_key,
)
from .yaml_io import read_file, read_yaml

Setting = tuple[Scalar, Tree]
"""A dotted key and its value."""

SPEC_KEYS = ("class_path", "init_args", "dict_kwargs")
SCHEDULING_KEYS = ("interval", "frequency", "monitor", "strict", "name")
_OBJECT_PATHS = (("model",), ("data",), ("optimizer",), ("lr_scheduler",))
_CALLBACKS = ("trainer", "callbacks")
_OBJECT_SECTIONS = ("model", "data", "trainer", "optimizer", "lr_scheduler")


@dataclass(frozen=True)
class Defaults:
    """The values that a script gives `CLI` or `load_config`. Every config overrides them."""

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
        for name, value in self.trainer.items():
            if name not in self.trainer_objects:
                values[f"trainer.{name}"] = value
        return settings_from(values, "")

    def classes(self) -> Section:
        """The sections whose class the program supplies, unless the config names one."""
        targets = {"model": self.model, "data": self.data}
        specs = {name: {"class_path": path_of(one)} for name, one in targets.items() if one is not None}
        return dict(settings_from(specs, ""))


def settings_from(values: Mapping[str, Any], source: str) -> list[Setting]:
    """Convert Python values, by their dotted keys, to settings. Errors name `source`."""
    return [
        (Scalar(key, source), from_python(value, Location(source) / key)) for key, value in values.items()
    ]


def gather_config(
    command: TrainerFn,
    paths: Sequence[str | os.PathLike[str]],
    overrides: Sequence[Setting],
    defaults: Defaults,
) -> Section:
    """Merge the defaults, the files and the overrides into one config, and make its modules importable.

    Given `--ckpt_path FILE` and no config file, the config in that checkpoint is the first layer. If it has
    none, its model's hyperparameters are.
    """
    settings = [setting for path in paths for setting in _read_settings(path, command)]
    settings += [_included(key, value, Path()) for key, value in overrides]
    config = _layered(defaults, settings)
    file = dict(overrides).get(Scalar("ckpt_path"))
    if not paths and isinstance(file, Scalar) and file.value not in (None, "last", "best"):
        # A checkpoint's config imports code, so only the command line may ask for it, never a file.
        trusted = getattr(dict(overrides).get(Scalar("weights_only")), "value", None) is False
        config = _layered(defaults, [*_stored_settings(file, config, trusted), *settings])
    _prepare_imports(config, [os.path.dirname(path) for path in paths])
    return config


def _layered(defaults: Defaults, settings: Sequence[Setting]) -> Section:
    config: Section = {}
    for key, value in [*defaults.settings(), *settings]:
        config = override(config, key, value)
    # Default classes go in last. Otherwise naming another class would drop the arguments given so far.
    for name, spec in defaults.classes().items():
        config[name] = merge(spec, config[name], Location() / name) if name in config else spec
    return config


def _read_settings(path: str | os.PathLike[str], command: TrainerFn) -> list[Setting]:
    """A file's settings, then those in its section for this command."""
    content = read_file(path)
    per_command = {fn: as_section(content.pop(fn, None), Location(str(path)) / fn) for fn in TrainerFn}
    settings = [*content.items(), *per_command[command].items()]
    return [_included(key, value, Path(path).parent) for key, value in settings]


def _included(key: Scalar, value: Tree, folder: Path) -> Setting:
    """Replace the value in `model: resnet.yaml` by the content of that file."""
    if key in _OBJECT_SECTIONS and isinstance(value, Scalar) and value.endswith((".yaml", ".yml")):
        return key, read_file(folder / str(value))
    return key, value


def _stored_settings(path: Scalar, given: Section, trusted: bool) -> list[Setting]:
    """The settings of a checkpoint's config, or else its arguments for the model that `given` names."""
    where = Location(path.source) / "ckpt_path"
    try:
        checkpoint = read_checkpoint(str(path), "meta", weights_only=not trusted)
    except (CheckpointError, OSError) as error:
        raise where.error(str(error)) from None
    if isinstance(text := checkpoint.get(CHECKPOINT_KEY), str):
        stored = as_section(read_yaml(text, f"the config in {path}"), where)
        return [(key, value) for key, value in stored.items() if key not in ("weights_only", "output")]
    if not (model := _class_of(given.get("model", {}))):
        raise where.error(
            f"{path} is not from a configured run, so it holds no config. Add --config FILE, or name the "
            "classes with --model and --data."
        )
    _prepare_imports(dict(given), [])
    _, target = find_class(model, [Module], Location(path.source) / "model")
    arguments = _stored_arguments(checkpoint, target) if callable(target) else {}
    return settings_from({"model.init_args": arguments}, f"the hyperparameters in {path}")


def _stored_arguments(checkpoint: Mapping[str, Any], target: Callable[..., Any]) -> dict[str, Any]:
    """A checkpoint's hyperparameters that `target` takes, and that a config can hold as plain values."""
    names = {parameter.name for parameter in parameters(target)}
    stored = checkpoint.get("hyper_parameters", {})
    if checkpoint.get("hparams_name") in names:  # This one argument takes them all.
        stored = {checkpoint["hparams_name"]: stored}
    return {name: stored[name] for name in stored if name in names and _is_plain(as_tree(stored[name]))}


def _is_plain(tree: Tree | None) -> bool:
    """Whether a tree has neither references nor objects, which would read the environment or run code."""
    if tree is None or has_class_path(tree) or is_reference(tree):
        return False
    return isinstance(tree, Scalar) or all(_is_plain(child) for _, child in children(tree))


def _prepare_imports(config: Section, beside_files: list[str]) -> None:
    """Add the current folder, the files' folders and `import_paths` to `sys.path`.

    `import_paths` is then set to the folders that hold the config's modules, so that the saved config
    also works from another folder.
    """
    given = config.pop("import_paths", [])
    for _, folder in scalars(given):
        if is_reference(folder):
            raise (Location(folder.source) / "import_paths").error(
                "This is read before references are resolved."
            )
    listed = [os.path.abspath(str(folder)) for _, folder in scalars(given) if not is_null(folder)]
    folders = [*map(os.path.abspath, [".", *reversed(beside_files)]), *listed]
    add_import_paths(folders)
    script = getattr(sys.modules["__main__"], "__file__", None)
    if script:
        folders.append(os.path.dirname(os.path.abspath(script)))
    modules = {text.partition(".")[0] for _, text in scalars(config) if re.match(r"\w+\.", text)}
    modules.discard("treadle")  # The name of the command's own script.
    used = [
        folder
        for folder in dict.fromkeys(folders)
        if folder in listed or any(PathFinder.find_spec(module, [folder]) for module in modules)
    ]
    config[Scalar("import_paths")] = from_python(used, Location())


def override(config: Section, key: Scalar, value: Tree) -> Section:
    """Return `config` with `value` merged in at a dotted key."""
    for name in reversed(split_key(key) or [key]):
        value = {Scalar(name, key.source): value}
    assert isinstance(value, dict)
    return _merge_sections(config, value, Location())


def merge(old: Tree | None, new: Tree, where: Location) -> Tree:
    """Merge `new` into `old`. Mappings merge by key and callbacks by class; anything else is replaced."""
    if is_null(new) and new == "" and isinstance(old, dict | list):  # An empty section changes nothing.
        return old
    if where.path == _CALLBACKS and (has_class_path(new) or _names_class(new)):
        new = [new]
    if where.path == _CALLBACKS and isinstance(old, list) and isinstance(new, list) and new:
        return _merge_by_class(old, new, where)
    edits_callbacks = where.path == _CALLBACKS and isinstance(new, list)
    edits_keys = isinstance(new, dict) and not has_class_path(new)
    if is_reference(old) and new and (edits_callbacks or edits_keys):
        raise _reference_error(old, where)
    if isinstance(old, dict) and old and _is_class_for(old, new, where):
        new = {Scalar("class_path", getattr(new, "source", "")): new}
    return _merge_mapping(old, new, where) if isinstance(new, dict) else new


def _merge_mapping(old: Tree | None, new: Section, where: Location) -> Tree:
    """Merge a mapping into the earlier value, which may be a list, an object or another mapping."""
    if isinstance(old, list) and old and new and not has_class_path(new):
        return _edit_items(old, new, where)
    if old is not None and _names_class(old):
        old = {"class_path": old}
    if not isinstance(old, dict):
        return _merge_sections({}, new, where)
    if has_class_path(old) and has_class_path(new):
        if not _same_class(old, new):
            _announce_dropped(old, new, where)
            return _merge_sections({}, new, where)
        if "." not in _class_of(new):  # A short name for the class that is there already.
            new = new | {"class_path": old["class_path"]}
    if any(key in section for key in SPEC_KEYS for section in (old, new)):
        old, new = with_init_args(old, where), with_init_args(new, where)
    return _merge_sections(old, new, where)


def _is_class_for(old: Section, new: Tree, where: Location) -> bool:
    """Whether the value `new` names a class to go with the arguments in `old`, and does not replace them."""
    if not _names_class(new):
        return False
    is_object = where.path in _OBJECT_PATHS or any(key in old for key in SPEC_KEYS)
    return is_object or str(new).rpartition(".")[2][0].isupper()


def _announce_dropped(old: Section, new: Section, where: Location) -> None:
    if dropped := [name for name in _argument_names(old) if name not in _argument_names(new)]:
        notice(
            f"{dotted(where.path)}: {_class_of(new)} replaces {_class_of(old)}, so what was set for that "
            f"class is dropped: {', '.join(dropped)}."
        )


def _argument_names(spec: Section) -> list[str]:
    groups = [group for group in (spec, *map(spec.get, SPEC_KEYS)) if isinstance(group, dict)]
    return [str(name) for group in groups for name in group if name not in SPEC_KEYS]


def with_init_args(spec: Section, where: Location) -> Section:
    """Expand the short form `{class_path: A, x: 1}` to `{class_path: A, init_args: {x: 1}}`."""
    own_keys = SPEC_KEYS + (SCHEDULING_KEYS if where.path == ("lr_scheduler",) else ())
    full = {key: value for key, value in spec.items() if key in own_keys}
    loose = {key: value for key, value in spec.items() if key not in own_keys}
    if loose:
        given = as_section(full.get("init_args"), where / "init_args")
        for key in loose.keys() & given.keys():
            raise (where / key).error("This is given twice, inside init_args and beside it.")
        full["init_args"] = given | loose
    return full


def as_section(tree: Tree | None, where: Location) -> Section:
    """`tree`, which must be a mapping or empty."""
    if isinstance(tree, dict):
        return tree
    if tree is None or is_null(tree):
        return {}
    found = "a list" if isinstance(tree, list) else repr(tree)
    raise where.at(tree).error(f"Expected indented lines of the form 'key: value', received {found}.")


def _merge_sections(old: Section, new: Section, where: Location) -> Section:
    merged = dict(old)
    appends = [key for key in new if _appends(key, old, where)]
    for key, value in new.items():
        if key not in appends:
            merged[key] = merge(old.get(key), value, where / key)
    for key in appends:
        name = Scalar(key[:-1], key.source)
        earlier = merged.get(name, [])
        if is_reference(earlier):
            raise _reference_error(earlier, where / name)
        is_switch = isinstance(earlier, Scalar) and isinstance(earlier.value, bool | None)
        kept = [] if is_switch else _as_list(earlier)  # `logger: true` or `null` holds no item to keep.
        merged[name] = kept + _as_list(new[key])
    return merged


def _as_list(tree: Tree) -> list[Tree]:
    return tree if isinstance(tree, list) else [tree]


def _reference_error(reference: Scalar, where: Location) -> Exception:
    return where.error(
        f"This is the reference {reference}, so a part of it cannot be changed. Change the key that it names."
    )


def _appends(key: str, old: Section, where: Location) -> bool:
    """Whether `key` is `name+`, which appends to a list, and not a plain key such as the label `A+`."""
    return key.endswith("+") and (key[:-1] in old or where.path == ("trainer",))


def _merge_by_class(old: list[Tree], new: list[Tree], where: Location) -> list[Tree]:
    """Merge each new callback into the earlier one of its class, or append it if there is none."""
    merged = list(old)
    unpaired = list(range(len(old)))
    for item in new:
        same = [index for index in unpaired if _same_class(old[index], item)]
        if sum(_same_class(item, other) for other in new) < sum(_same_class(item, other) for other in old):
            raise _ambiguity_error(item, same, where)
        if same:
            unpaired.remove(same[0])
            merged[same[0]] = merge(old[same[0]], item, where / same[0])
        else:
            merged.append(item)
    return merged


def _edit_items(old: list[Tree], edits: Section, where: Location) -> Tree:
    """Change the items that `edits` names by index or class. Other keys go to the last object."""
    if not _class_of(old[-1]) and not all(type(key.value) is int for key in edits):
        return edits
    items = dict(enumerate(old))
    for key, value in edits.items():
        if type(key.value) is not int and not _names_class(key):
            value = {key: value}
            key = Scalar("-1", key.source)
        index = _index_of(key, old, where)
        if is_null(value) and _class_of(old[index]):
            items.pop(index, None)
        else:
            items[index] = merge(items.get(index), value, where.at(key) / index)
    return list(items.values())


def _index_of(key: Scalar, items: list[Tree], where: Location) -> int:
    if type(key.value) is int:
        if not -len(items) <= key.value < len(items):
            raise (where / key).error(f"The list has the indices 0 to {len(items) - 1}.")
        return key.value % len(items)
    same = [index for index, item in enumerate(items) if _same_class(item, key)]
    if not same:
        names = [_class_of(item).rpartition(".")[2] for item in items]
        remedy = did_you_mean(key, names) or f" Add one first, with '{where.path[-1]}+: {key}'."
        raise (where / key).error(f"The list has no {key}, only {', '.join(names)}.{remedy}")
    if len(same) > 1:
        raise _ambiguity_error(key, same, where)
    return same[0]


def _ambiguity_error(item: Tree, indices: list[int], where: Location) -> Exception:
    return where.at(item).error(
        f"The list has several of {_class_of(item)}, at the indices {indices}. Name one by its index, "
        f"as in '{where.path[-1]}: {{{indices[-1]}: {{...}}}}', or add another with '{where.path[-1]}+'."
    )


def _names_class(tree: Tree) -> bool:
    """Whether `tree` is text that looks like a class: a dotted path, or a capitalized name."""
    if not isinstance(tree, Scalar) or not isinstance(tree.value, str):
        return False
    return all(map(str.isidentifier, tree.split("."))) and ("." in tree or tree[0].isupper())


def _class_of(tree: Tree) -> str:
    """The class that `tree` names, in the long or the short form. It is empty if there is none."""
    if has_class_path(tree):
        return str(tree["class_path"])
    return str(tree) if _names_class(tree) else ""


def _same_class(one: Tree, other: Tree) -> bool:
    """Whether both name the same class, perhaps one of them by its short name."""
    first, second = _class_of(one), _class_of(other)
    return bool(first) and (first == second or first.endswith(f".{second}") or second.endswith(f".{first}"))

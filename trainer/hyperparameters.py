"""A constructor's arguments: remembered, stored in checkpoints and used to build the object again."""

import copy
import dataclasses
import inspect
from argparse import Namespace
from collections.abc import Collection, Mapping, Sequence
from types import FrameType
from typing import IO, Any, Self

from torch import Tensor, nn

from . import nested
from .notices import describe, did_you_mean, notice, warn
from .storage import files
from .storage.fingerprint import fingerprints
from .storage.portable import AttributeDict, UnstorableError, encode, unavailable
from .storage.reading import CheckpointError, read_checkpoint

_ABSENT = "(absent)"


@dataclasses.dataclass
class _Saved:
    current: AttributeDict = dataclasses.field(default_factory=AttributeDict)
    initial: AttributeDict = dataclasses.field(default_factory=AttributeDict)
    argument: str | None = None  # The constructor's argument that held them all, if one did.
    identity: dict[str, str] = dataclasses.field(default_factory=dict)
    logged: bool = True
    noticed: set[str] = dataclasses.field(default_factory=set)


class Hyperparameters:
    """Gives a class `save_hyperparameters`, `hparams` and `load_from_checkpoint`."""

    def save_hyperparameters(
        self,
        *args: Any,
        ignore: Sequence[str] | str | None = None,
        frame: FrameType | None = None,
        logger: bool = True,
    ) -> None:
        """Keep the constructor's arguments in `hparams`, and so in checkpoints. Call it in `__init__`.

        Args:
            args: The names of the arguments to keep, or one mapping or `Namespace` of values.
                All arguments by default.
            ignore: Names to leave out.
            frame: The frame from which to look for the constructor, if not the caller's.
            logger: Whether the loggers receive them.
        """
        saved = _saved(self)
        given = _constructor_arguments(self, frame or inspect.currentframe())
        if all(isinstance(name, str) for name in args):
            for name in set(args) - set(given):
                raise ValueError(
                    f"save_hyperparameters was given {name!r}, but the constructor's arguments are "
                    f"{list(given)}.{did_you_mean(name, given)}"
                )
            saved.current.update({name: given[name] for name in args or given})
        elif len(args) == 1 and isinstance(args[0], Mapping | Namespace):
            saved.current.update(vars(args[0]) if isinstance(args[0], Namespace) else args[0])
            saved.argument = next((name for name, value in given.items() if value is args[0]), None)
        elif args != (None,):
            raise TypeError(
                "save_hyperparameters expected names, or one mapping or Namespace, but received "
                f"{', '.join(map(describe, args))}. With no argument it keeps all of the constructor's."
            )
        for name in [ignore] if isinstance(ignore, str) else ignore or ():
            saved.current.pop(name, None)
        saved.initial = AttributeDict(saved.current | copy.deepcopy(_storable(saved.current)))
        saved.identity = fingerprints(saved.current)
        saved.logged = logger

    @property
    def hparams(self) -> AttributeDict:
        """The saved hyperparameters, by key or by attribute. Changes to them reach checkpoints."""
        return _saved(self).current

    @property
    def hparams_initial(self) -> AttributeDict:
        """The hyperparameters as `save_hyperparameters` found them."""
        initial = _saved(self).initial
        return AttributeDict(initial | copy.deepcopy(_storable(initial)))

    @classmethod
    def load_from_checkpoint(
        cls,
        checkpoint_path: files.PathLike | IO[bytes],
        map_location: Any = None,
        hparams_file: files.PathLike | None = None,
        strict: bool | None = None,
        weights_only: bool | None = None,
        **kwargs: Any,
    ) -> Self:
        """Build an object from a checkpoint's hyperparameters, and give it the checkpoint's state.

        Args:
            checkpoint_path: A path, fsspec URL or open file, written by Treadle or Lightning.
            map_location: As for `torch.load`. The module is on the CPU without it.
            hparams_file: A YAML file whose values replace the stored hyperparameters.
            strict: `False` allows missing and unexpected weights. The default is `strict_loading`.
            weights_only: `False` lets the file run code, so pass it only for a file that you trust.
            kwargs: Arguments for the constructor, which win over the stored ones.
        """
        checkpoint = read_checkpoint(checkpoint_path, map_location or "cpu", weights_only is not False)
        prefix = "" if issubclass(cls, nn.Module) else "datamodule_"
        if hparams_file is not None:
            checkpoint[f"{prefix}hyper_parameters"] = _read_yaml(hparams_file)
        if weights_only is not False:
            _leave_out_unusable(checkpoint, prefix)
        built: Any = cls(**_arguments_for(cls, checkpoint, prefix, kwargs, checkpoint_path))
        if isinstance(built, nn.Module):
            _load_module(built, checkpoint, strict, move=map_location is not None)
        elif state := checkpoint.get("datamodule", checkpoint.get(cls.__qualname__)):
            built.load_state_dict(state)
        return built  # type: ignore[no-any-return]


def checkpoint_entries(owner: Hyperparameters, prefix: str = "") -> dict[str, Any]:
    """What a checkpoint holds of an object's hyperparameters."""
    saved = _saved(owner)
    stored = _storable(saved.current)
    left_out = [name for name in saved.current if name not in stored]
    if not saved.noticed.issuperset(left_out):
        saved.noticed.update(left_out)
        notice(
            f"Checkpoints cannot hold the hyperparameters {left_out} of {type(owner).__name__}, so "
            f"load_from_checkpoint will ask for them. save_hyperparameters(ignore={left_out}) hides this."
        )
    entries = {
        "hyper_parameters": stored,
        "hparams_name": saved.argument or "kwargs",
        "hparams_left_out": left_out,
        "hparams_initial": _storable(saved.initial),
    }
    return {prefix + key: value for key, value in entries.items()}


def logged_hyperparameters(owner: Hyperparameters) -> dict[str, Any]:
    """The hyperparameters that are meant for the loggers."""
    return dict(owner.hparams) if _saved(owner).logged else {}


def identifying_values(owner: Hyperparameters) -> dict[str, str]:
    """Each hyperparameter as short text that is the same in every process, under dotted keys.

    The text was made by `save_hyperparameters`, so nothing that training does to a value changes it.
    """
    return dict(_saved(owner).identity)


def identifying_values_of_format_1(
    checkpoint: Mapping[str, Any], prefix: str = ""
) -> tuple[dict[str, str], list[str]]:
    """`identifying_values` of the object that a format 1 checkpoint was saved from.

    Also returns the hyperparameters that the file does not hold, or whose classes are not imported.
    Keys that are these names, or that start with one and a dot, cannot be compared.
    """
    initial = checkpoint.get(f"{prefix}hparams_initial", {})
    usable = {name: value for name, value in initial.items() if not unavailable(value)}
    left_out = {*checkpoint.get(f"{prefix}hparams_left_out", ()), *initial} - set(usable)
    return fingerprints(usable), sorted(left_out)


def differences(owner: Hyperparameters, checkpoint: Mapping[str, Any], prefix: str = "") -> list[str]:
    """A line for each hyperparameter that is neither what the checkpoint's run began nor ended with."""
    stored = checkpoint.get(f"{prefix}hyper_parameters", {})
    began = checkpoint.get(f"{prefix}hparams_initial", {})
    current = _storable(owner.hparams)
    lines = []
    for name in stored | current:
        then, now = stored.get(name, _ABSENT), current.get(name, _ABSENT)
        if not _same(now, then) and not _same(now, began.get(name, _ABSENT if began else then)):
            lines.append(f"{name}: {then!r} in the checkpoint, {owner.hparams.get(name, _ABSENT)!r} now")
    return lines


def _saved(owner: Hyperparameters) -> _Saved:
    if "_hyperparameters" not in vars(owner):
        vars(owner)["_hyperparameters"] = _Saved()
    return vars(owner)["_hyperparameters"]  # type: ignore[no-any-return]


def _constructor_arguments(owner: object, frame: FrameType | None) -> dict[str, Any]:
    """The arguments of each `__init__` of `owner` that is running. A subclass's win over its base's."""
    if dataclasses.is_dataclass(owner):
        return {field.name: getattr(owner, field.name) for field in dataclasses.fields(owner) if field.init}
    arguments: dict[str, Any] = {}
    while frame is not None:
        if frame.f_code.co_name == "__init__":
            names, _, keywords, values = inspect.getargvalues(frame)
            if names and values.get(names[0]) is owner:
                arguments |= {name: values[name] for name in names[1:] if name in values}
                arguments |= values.get(keywords or "", {})
        frame = frame.f_back
    return arguments


def _storable(values: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if _is_storable(value)}


def _is_storable(value: Any) -> bool:
    try:
        encode(value)
    except UnstorableError:
        return False
    # A constructor would call a class, so a file must not choose one.
    return not any(isinstance(leaf, type) for _, leaf in nested.named_leaves(value, ""))


def _same(first: Any, second: Any) -> bool:
    if not _is_storable(second):
        return False
    first, second = (encode(value, tensor=Tensor.tolist) for value in (first, second))
    return bool(first == second) or repr(first) == repr(second)  # NaN differs from itself.


def _read_yaml(path: files.PathLike) -> dict[str, Any]:
    import yaml

    with files.open_file(files.resolve(path), "rb") as file:
        values = yaml.safe_load(file)
    if not isinstance(values, dict):
        raise ValueError(f"hparams_file expected a YAML mapping, but {path} holds {describe(values)[:200]}.")
    return values


def _leave_out_unusable(checkpoint: dict[str, Any], prefix: str) -> None:
    """Count a value whose class this process lacks among those that the caller must pass."""
    stored = checkpoint.get(f"{prefix}hyper_parameters", {})
    usable = checkpoint[f"{prefix}hyper_parameters"] = _storable(stored)
    checkpoint.setdefault(f"{prefix}hparams_left_out", []).extend(set(stored) - set(usable))


def _arguments_for(
    cls: type, checkpoint: dict[str, Any], prefix: str, overrides: dict[str, Any], source: object
) -> dict[str, Any]:
    parameters = inspect.signature(cls).parameters
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    stored = dict(checkpoint.get(f"{prefix}hyper_parameters", {}))
    for name in ("_instantiator", "_class_path"):  # LightningCLI's notes to itself.
        stored.pop(name, None)
    missing = set(checkpoint.get(f"{prefix}hparams_left_out", ())) - set(stored) - set(overrides)
    argument: str = checkpoint.get(f"{prefix}hparams_name", "")
    if argument in parameters and parameters[argument].kind is not inspect.Parameter.VAR_KEYWORD:
        _demand(() if argument in overrides else missing, cls, source)
        inside = {name: value for name, value in overrides.items() if name not in parameters}
        beside = {name: value for name, value in overrides.items() if name in parameters}
        return {argument: AttributeDict(stored | inside)} | beside
    _demand([name for name in missing if takes_any or name in parameters], cls, source)
    return {name: value for name, value in stored.items() if takes_any or name in parameters} | overrides


def _demand(names: Collection[str], cls: type, source: object) -> None:
    if names:
        example = ", ".join(f"{name}=..." for name in sorted(names))
        raise CheckpointError(
            source,
            f"the hyperparameters {sorted(names)} could not be stored in it, or their classes are not "
            f"imported. Pass them: {cls.__name__}.load_from_checkpoint(path, {example}).",
        )


def _load_module(module: Any, checkpoint: dict[str, Any], strict: bool | None, move: bool) -> None:
    module.configure_model()
    module.on_load_checkpoint(checkpoint)
    weights = checkpoint["state_dict"]
    keys = module.load_state_dict(weights, strict=module.strict_loading if strict is None else strict)
    if keys is not None and (keys.missing_keys or keys.unexpected_keys):
        warn(
            f"The checkpoint lacks the weights {keys.missing_keys}, which keep their initial values, "
            f"and the module has no place for {keys.unexpected_keys}."
        )
    devices = [value.device for value in weights.values() if isinstance(value, Tensor)]
    if move and devices:
        module.to(devices[0])

"""Saves a constructor's arguments as hyperparameters, and rebuilds the object from a checkpoint's."""

import dataclasses
import inspect
import re
from argparse import Namespace
from collections.abc import Mapping, Sequence
from itertools import takewhile
from types import FrameType
from typing import IO, Any, Self

from torch import Tensor, nn

from ..checkpoint.storage import frozen, placeholders
from ..checkpoint.storage.reading import CheckpointError, read_checkpoint
from ..checkpoint.storage.serialize import AttributeDict, is_plain, unavailable
from ..utils import files, nested, omega
from ..utils.copying import deep_copy
from ..utils.fingerprint import fingerprints
from ..utils.messages import describe, did_you_mean, warn

_GIVEN_TWICE = re.compile(r"got multiple values for (?:keyword )?argument '(\w+)'")


@dataclasses.dataclass
class _Saved:
    """What `save_hyperparameters` keeps on its object."""

    current: AttributeDict = dataclasses.field(default_factory=AttributeDict)
    """The value of `hparams`. Like `initial`, it is a `DictConfig` if one was saved."""
    initial: AttributeDict = dataclasses.field(default_factory=AttributeDict)
    argument: str | None = None
    """The constructor's argument that held all the hyperparameters, if one did."""
    positional: list[str] = dataclasses.field(default_factory=list)
    """The names of the hyperparameters that were passed as `*args`."""
    identity: dict[str, str] = dataclasses.field(default_factory=dict)
    """A fingerprint of each value at the time it was saved. See `identifying_values`."""
    logged: bool = True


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
            args: The names of the arguments to keep, or one mapping, `Namespace` or `DictConfig` of values.
                All arguments by default.
            ignore: Names to leave out.
            frame: The frame from which to look for the constructor, if not the caller's.
            logger: Whether the loggers receive them.
        """
        saved = _saved(self)
        given, positional = _constructor_arguments(self, frame or inspect.currentframe())
        saved.positional = positional or saved.positional
        new: Any = {}
        if all(isinstance(name, str) for name in args):
            if unknown := [name for name in args if name not in given]:
                raise ValueError(
                    f"save_hyperparameters was given {unknown[0]!r}, but the constructor's arguments are "
                    f"{list(given)}.{did_you_mean(unknown[0], given)}"
                )
            new = {name: given[name] for name in args or given}
        elif len(args) == 1 and isinstance(args[0], Mapping | Namespace):
            new = vars(args[0]) if isinstance(args[0], Namespace) else args[0]
            saved.argument = next((name for name in reversed(given) if given[name] is args[0]), None)
        elif args != (None,):
            raise TypeError(
                "save_hyperparameters expected names, or one mapping or Namespace, but received "
                f"{', '.join(map(describe, args))}. With no argument it keeps all of the constructor's."
            )
        ignored = [ignore] if isinstance(ignore, str) else list(ignore or ())
        saved.current = _merged(saved.current, new, ignored)
        saved.initial = _snapshot(saved.current)
        saved.identity = fingerprints(saved.current)
        saved.logged = logger

    def remove_ignored_hparams(self, ignore_list: Sequence[str]) -> None:
        """Drop hyperparameters that a base class has saved."""
        self.save_hyperparameters(None, ignore=ignore_list, logger=_saved(self).logged)

    @property
    def hparams(self) -> AttributeDict:
        """The saved hyperparameters, by key or by attribute. Changes to them reach checkpoints."""
        return _saved(self).current

    @property
    def hparams_initial(self) -> AttributeDict:
        """The hyperparameters as `save_hyperparameters` found them."""
        initial: AttributeDict = _snapshot(_saved(self).initial)
        return initial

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
            weights_only: `False` unpickles the objects in the file, such as a module that was a
                hyperparameter. That can run code, so pass it only for a file that you trust.
            kwargs: Arguments for the constructor, which win over the stored ones.
        """
        checkpoint = read_checkpoint(checkpoint_path, map_location or "cpu", weights_only is not False)
        prefix = "" if issubclass(cls, nn.Module) else "datamodule_"
        if hparams_file is not None:
            checkpoint[f"{prefix}hyper_parameters"] = _read_yaml(hparams_file)
        built = _construct(cls, checkpoint, prefix, kwargs, checkpoint_path, trusted=weights_only is False)
        if isinstance(built, nn.Module):
            _load_module(built, checkpoint, checkpoint_path, strict, move=map_location is not None)
        elif state := checkpoint.get("datamodule", checkpoint.get(cls.__qualname__)):
            name = "checkpoint['datamodule']"
            built.load_state_dict(placeholders.restore(state, built.state_dict, name, checkpoint_path))
        return built  # type: ignore[no-any-return]


def checkpoint_entries(owner: Hyperparameters, prefix: str = "") -> dict[str, Any]:
    """The entries of a checkpoint that hold an object's hyperparameters."""
    saved = _saved(owner)
    values = omega.edited(saved.current) if omega.is_config(saved.current) else dict(saved.current)
    entries = {
        "hyper_parameters": values,
        "hparams_name": saved.argument or "kwargs",
        "hparams_positional": saved.positional,
    }
    return {prefix + key: value for key, value in entries.items()}


def logged_hyperparameters(owner: Hyperparameters) -> dict[str, Any]:
    """The hyperparameters that are meant for the loggers."""
    if not _saved(owner).logged:
        return {}
    values: dict[str, Any] = _with_configs_resolved(owner.hparams)
    return values


def identifying_values(owner: Hyperparameters) -> dict[str, str]:
    """A short fingerprint of each hyperparameter, by dotted key, which tells one experiment from another.

    The fingerprints are the same in every process. `save_hyperparameters` made them, so training does not
    change them by mutating an object. Only a number or string assigned to `hparams` since then counts.
    """
    saved = _saved(owner)
    now = omega.with_references_resolved(saved.current) if omega.is_config(saved.current) else saved.current
    plain = {name: value for name, value in now.items() if isinstance(value, int | float | str)}
    return saved.identity | fingerprints(plain)


def identifying_values_of_format_1(
    checkpoint: Mapping[str, Any], prefix: str = ""
) -> tuple[dict[str, str], list[str]]:
    """`identifying_values` of the object that a format 1 checkpoint was saved from.

    Also returns the hyperparameters that the file does not hold, or whose classes are not imported.
    Keys that are these names, or that start with one and a dot, cannot be compared.
    """
    initial = checkpoint.get(f"{prefix}hparams_initial", {})
    if omega.is_config(initial):  # From a file of Lightning.
        return fingerprints(initial), []
    usable = {name: value for name, value in initial.items() if not unavailable(value)}
    left_out = {*checkpoint.get(f"{prefix}hparams_left_out", ()), *initial} - set(usable)
    return fingerprints(usable), sorted(left_out)


def _saved(owner: Hyperparameters) -> _Saved:
    if "_hyperparameters" not in vars(owner):
        vars(owner)["_hyperparameters"] = _Saved()
    return vars(owner)["_hyperparameters"]  # type: ignore[no-any-return]


def _merged(current: Any, new: Any, ignored: list[str]) -> Any:
    """`current` updated with `new`, without `ignored`. A `DictConfig` stays one if it holds everything."""
    if omega.is_config(new) and set(current) <= set(new):
        return omega.edited(new, ignored)
    if omega.is_config(current):
        if not new:
            return omega.edited(current, ignored)
        current = AttributeDict(omega.as_dict(current))
    current.update(omega.as_dict(new))
    for name in ignored:
        current.pop(name, None)
    return current


def _constructor_arguments(owner: object, frame: FrameType | None) -> tuple[dict[str, Any], list[str]]:
    """The arguments of each `__init__` of `owner` that is running. A subclass's win over its base's.

    Also returns the names that a base class has for the outermost constructor's `*args`.
    """
    if dataclasses.is_dataclass(owner):
        fields = dataclasses.fields(owner)
        return {field.name: getattr(owner, field.name) for field in fields if field.init}, []
    arguments: dict[str, Any] = {}
    positional: list[str] = []
    while frame is not None:
        if frame.f_code.co_name == "__init__":
            names, varargs, keywords, values = inspect.getargvalues(frame)
            if names and values.get(names[0]) is owner:
                positional = _names_for(values.get(varargs or ""), arguments)
                arguments |= {name: values[name] for name in names[1:] if name in values}
                arguments |= values.get(keywords or "", {})
        frame = frame.f_back
    return arguments, positional


def _names_for(values: Any, arguments: dict[str, Any]) -> list[str]:
    """The names of the consecutive `arguments` whose values are the very objects in the tuple `values`."""
    if not isinstance(values, tuple):
        return []
    names = list(arguments)
    for start in range(len(names) - len(values) + 1):
        candidates = names[start : start + len(values)]
        if all(arguments[name] is value for name, value in zip(candidates, values, strict=True)):
            return candidates
    return []


def _snapshot(values: Any) -> Any:
    """A copy that later changes do not reach. Objects, which may be whole models, are not copied."""
    if omega.is_config(values):
        return omega.edited(values)
    return AttributeDict({name: deep_copy(one) if is_plain(one) else one for name, one in values.items()})


def _with_configs_resolved(value: Any) -> Any:
    if omega.is_config(value):
        return omega.resolved(value)
    if type(value) in (dict, AttributeDict):
        return {key: _with_configs_resolved(child) for key, child in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_with_configs_resolved, value))
    return Namespace(**_with_configs_resolved(vars(value))) if isinstance(value, Namespace) else value


def _holds_class(value: Any) -> bool:
    if omega.is_config(value):
        return False
    return isinstance(value, type) or any(_holds_class(child) for _, child in nested.items(value))


def _read_yaml(path: files.PathLike) -> dict[str, Any]:
    import yaml

    with files.open_file(files.resolve(path), "rb") as file:
        values = yaml.safe_load(file)
    if not isinstance(values, dict):
        raise ValueError(f"hparams_file expected a YAML mapping, but {path} holds {describe(values)[:200]}.")
    return values


def _construct(
    cls: type,
    checkpoint: dict[str, Any],
    prefix: str,
    overrides: dict[str, Any],
    path: object,
    trusted: bool,
) -> Any:
    """Call the constructor with the stored hyperparameters that it takes, and with `overrides`."""
    stored = checkpoint.get(f"{prefix}hyper_parameters", {})
    if isinstance(stored, placeholders.Placeholder):
        placeholders.require(stored, f"checkpoint['{prefix}hyper_parameters']", path)
    stored = vars(stored) if isinstance(stored, Namespace) else stored
    missing = {name: why for name, why in _unusable_reasons(stored, trusted).items() if name not in overrides}

    parameters = inspect.signature(cls).parameters.values()
    named = [one.name for one in parameters if one.kind not in (one.VAR_POSITIONAL, one.VAR_KEYWORD)]
    takes_kwargs = any(one.kind is one.VAR_KEYWORD for one in parameters)
    forwarded: list[str] = checkpoint.get(f"{prefix}hparams_positional", [])
    if takes_kwargs or not any(one.kind is one.VAR_POSITIONAL for one in parameters):
        forwarded = []
    known = {*named, *forwarded}
    if takes_kwargs:
        known |= _parameters_of_bases(cls)

    argument = checkpoint.get(f"{prefix}hparams_name")
    if argument in known:  # This one argument takes all the hyperparameters, as a mapping.
        if argument not in overrides:
            _raise_if_missing(missing, cls, path)
        inside = {name: value for name, value in overrides.items() if name not in known}
        keywords = {argument: _with_changes(stored, inside)}
        keywords |= {name: value for name, value in overrides.items() if name in known}
    else:
        needed = {name: why for name, why in missing.items() if takes_kwargs or name in known}
        _raise_if_missing(needed, cls, path)
        values = _with_changes(omega.as_dict(stored), {})
        keywords = {name: value for name, value in values.items() if takes_kwargs or name in known}
        keywords |= overrides

    by_position = [one.name for one in parameters if one.kind is one.POSITIONAL_ONLY]
    if forwarded:
        by_position += [one.name for one in parameters if one.kind is one.POSITIONAL_OR_KEYWORD] + forwarded
    unsaved = {name: f"{name} was not saved." for name in forwarded if name not in keywords}
    _raise_if_missing(unsaved, cls, path)
    positional = [keywords.pop(name) for name in takewhile(keywords.__contains__, by_position)]
    return _call_constructor(cls, positional, keywords, optional=set(keywords) - {*named, *overrides})


def _call_constructor(cls: type, positional: list[Any], keywords: dict[str, Any], optional: set[str]) -> Any:
    """Call `cls`, without those `optional` keywords that it passes to its base class itself.

    After `super().__init__(*args, depth=3, **kwargs)`, `depth` is a hyperparameter but no argument of the
    subclass. Neither its signature nor the checkpoint says so; only Python's error does.
    """
    try:
        return cls(*positional, **keywords)
    except TypeError as error:
        twice = _GIVEN_TWICE.search(str(error))
        if twice is None or twice[1] not in optional:
            raise
    rest = {name: value for name, value in keywords.items() if name != twice[1]}
    return _call_constructor(cls, positional, rest, optional - {twice[1]})


def _parameters_of_bases(cls: type) -> set[str]:
    """The named parameters that `**kwargs` can reach, through each constructor that has `**kwargs` too."""
    names: set[str] = set()
    for base in cls.__mro__:
        if inspect.isfunction(constructor := vars(base).get("__init__")):
            _, *parameters = inspect.signature(constructor).parameters.values()
            names |= {one.name for one in parameters if one.kind not in (one.VAR_POSITIONAL, one.VAR_KEYWORD)}
            if not any(one.kind is one.VAR_KEYWORD for one in parameters):
                break
    return names


def _with_changes(stored: Any, changes: dict[str, Any]) -> Any:
    """A copy of the stored hyperparameters with these changes, and without LightningCLI's private keys."""
    private_keys = ("_instantiator", "_class_path")
    if omega.is_config(stored):
        return omega.edited(stored, private_keys, changes)
    return AttributeDict(
        {name: value for name, value in stored.items() if name not in private_keys} | changes
    )


def _unusable_reasons(stored: Any, trusted: bool) -> dict[str, str]:
    """For each hyperparameter that the constructor cannot be given, a sentence that says why."""
    if omega.is_config(stored):
        return {}
    reasons = {}
    for name, value in stored.items():
        if problems := placeholders.explain(value, name):
            reasons[name] = problems[0]
        elif not trusted and _holds_class(value):  # The constructor may call it, which would run code.
            reasons[name] = f"{name} holds a class. If you trust the file, pass weights_only=False."
    return reasons


def _raise_if_missing(reasons: dict[str, str], cls: type, path: object) -> None:
    if reasons:
        example = ", ".join(f"{name}=..." for name in sorted(reasons))
        raise CheckpointError(
            path,
            f"the constructor needs the hyperparameters {sorted(reasons)}. {' '.join(reasons.values())} "
            f"To supply them yourself: {cls.__name__}.load_from_checkpoint(path, {example}).",
        )


def _load_module(
    module: Any, checkpoint: dict[str, Any], path: object, strict: bool | None, move: bool
) -> None:
    """Load the checkpoint's weights into a new module. `move` also moves it to their device."""
    module.configure_model()
    strict = module.strict_loading if strict is None else strict
    frozen.fill_in(checkpoint, module, path, strict)
    placeholders.call_load_hook(module.on_load_checkpoint, checkpoint, path)
    weights = placeholders.restore(
        checkpoint["state_dict"], module.state_dict, "checkpoint['state_dict']", path
    )
    keys = module.load_state_dict(weights, strict=strict)
    if keys is not None and (keys.missing_keys or keys.unexpected_keys):
        warn(
            f"The checkpoint lacks the weights {keys.missing_keys}, which keep their initial values, "
            f"and the module has no weights named {keys.unexpected_keys}."
        )
    devices = [value.device for value in weights.values() if isinstance(value, Tensor)]
    if move and devices:
        module.to(devices[0])

"""Checks a config's values against type hints, and turns them into Python values and `ObjectSpec`s."""

import dataclasses
import inspect
import sys
from collections import OrderedDict, abc, deque
from collections.abc import Collection, Sequence
from typing import Any, Union, get_args

import torch
from torch.optim.lr_scheduler import LRScheduler

from ..utils.messages import did_you_mean
from .classes import find_class, is_built_in, is_lightning_only_default, path_of
from .hints import (
    NO_FIT,
    alternatives,
    callables_in,
    classes_in,
    mismatch_error,
    origin,
    read_scalar,
    returned_classes,
)
from .layers import SPEC_KEYS, as_section, merge, with_init_args
from .object_spec import ObjectSpec, package_of
from .signatures import EMPTY, Kind, Parameter, described_default, has_var_keyword, parameters
from .tree import Location, Scalar, Section, Tree, as_tree, has_class_path, is_reference, scalars, to_python

_LISTS = (list, abc.Sequence, abc.MutableSequence, abc.Collection, abc.Iterable)
_CONTAINERS: dict[type, type] = {abc.Set: set} | dict.fromkeys(_LISTS, list)
_CONTAINERS |= {kind: kind for kind in (tuple, set, frozenset, deque)}
_MAPPINGS = (dict, abc.Mapping, abc.MutableMapping, OrderedDict)


@dataclasses.dataclass
class Checker:
    """Checks values. It also expands the tree in place: full class paths, `init_args` and defaults."""

    references_pending: bool = False
    """True in the pass before `${...}` is resolved. It skips those, and adds the defaults they may name."""

    def check(self, owner: Any, key: Any, hint: Any, where: Location) -> Any:
        """Check `owner[key]` against `hint`, and return its value or its `ObjectSpec`."""
        tree = owner[key]
        options = alternatives(hint)
        if self._is_pending(tree):
            return None
        if isinstance(tree, list):
            return self._sequence(tree, options, where)
        if isinstance(tree, Scalar):
            if (value := self._scalar(tree, options, where.at(tree))) is not NO_FIT:
                return value
            tree = {"class_path": tree}  # A bare class name is short for this.
        mappings = [option for option in options if origin(option) in _MAPPINGS]
        takes_objects = Any in options or classes_in(options) or callables_in(options)
        if not (has_class_path(tree) and takes_objects) and (mappings or Any in options):
            return self._mapping(tree, mappings[0] if mappings else dict, where)
        if not takes_objects:
            raise mismatch_error(tree, options, where)
        if not has_class_path(tree):
            return self._implied_object(tree, options, where)
        owner[key] = tree = with_init_args(tree, where)
        return self._object(tree, options, where)

    def arguments(self, spec: ObjectSpec, given: Section, extra: Collection[str] = ()) -> ObjectSpec:
        """Check the arguments `given` and add them to `spec`. `extra` lists names that `**kwargs` takes."""
        for key in list(given):
            if is_lightning_only_default(spec.target, key, to_python(given[key])):
                del given[key]
        settable = _settable(spec, given, extra)
        _check_names(spec, given, [parameter.name for parameter in settable])
        for parameter in settable:
            self._argument(spec, parameter, given)
        _move_positionals(spec, settable)
        keys = {key: key for key in given}  # The config's own keys, which know their lines.
        for parameter in settable:  # The saved config lists arguments in the signature's order.
            if parameter.name in keys:
                given[keys[parameter.name]] = given.pop(parameter.name)
        return spec

    def _is_pending(self, tree: Tree | None) -> bool:
        values = [tree.get(key) for key in SPEC_KEYS] if isinstance(tree, dict) else [tree]
        return self.references_pending and any(map(is_reference, values))

    def _argument(self, spec: ObjectSpec, parameter: Parameter, given: Section) -> None:
        name = parameter.name
        default = None if parameter.is_forwarded else as_tree(parameter.default)
        if name not in given:
            caller_may_pass_it = spec.is_factory and not spec.num_caller_args
            if parameter.required and not caller_may_pass_it:
                raise spec.location.error(f"{_name(spec.target)} needs the argument {name!r}.")
            if default is None or any(is_reference(scalar) for _, scalar in scalars(default)):
                return
            given[name] = default
        key = next(key for key in given if key == name)
        where = spec.location / key
        if default is not None and not has_class_path(default) and _equal(given[name], default):
            return  # The constructor's own default stands, even where it does not fit its hint.
        if isinstance(given[name], dict) and not has_class_path(given[name]):
            given[name] = merge(_default_object(spec.target, parameter), given[name], where)
        spec.kwargs[str(name)] = self.check(given, name, _hint(parameter), where)
        spec.locations[str(name)] = where.at(given[name])

    def _scalar(self, scalar: Scalar, options: list[Any], where: Location) -> Any:
        """Return a plain value or an imported object, or `NO_FIT` if the scalar names something to call."""
        if (value := read_scalar(scalar, options)) is not NO_FIT:
            return value
        classes = classes_in(options)
        factories = callables_in(options)
        if torch.Tensor in classes and isinstance(scalar.value, int | float):
            return ObjectSpec(torch.tensor, where, [scalar.value])
        is_name = isinstance(scalar.value, str) and scalar[:1].isidentifier()
        if not is_name:
            raise mismatch_error(scalar, options, where)
        for option in options:
            if origin(option) is type:  # The hint `type[X]` takes the class itself.
                (base_hint,) = get_args(option) or (Any,)
                bases = classes_in(alternatives(base_hint))
                _, found = find_class(scalar, bases, where)
                if any(_is_subclass(found, base) for base in bases or [object]):
                    return found
        if not factories and all(cls is torch.Tensor for cls in classes):
            raise mismatch_error(scalar, options, where)
        if torch.dtype in classes and isinstance(getattr(torch, scalar, None), torch.dtype):
            return getattr(torch, scalar)
        _, found = find_class(scalar, _bases(options), where)
        fits = any(_is_subclass(type(found), cls) for cls in classes) or (factories and callable(found))
        return found if fits and not isinstance(found, type) else NO_FIT

    def _sequence(self, items: list[Tree], options: list[Any], where: Location) -> Any:
        fitting = [o for o in options if origin(o) in _CONTAINERS and _item_hints(o, len(items)) is not None]
        if not fitting and torch.Tensor in options:
            return ObjectSpec(torch.tensor, where, [self._sequence(items, [Any], where)])
        if not fitting and Any not in options:
            raise mismatch_error(items, options, where)
        fitting = fitting or [list]
        hints_by_option = [_item_hints(option, len(items)) or [] for option in fitting]
        values = []
        for index, hints in enumerate(zip(*hints_by_option, strict=True)):
            item_location = (where / index).at(items[index])
            values.append(self.check(items, index, Union[hints], item_location))  # noqa: UP007
        container = _CONTAINERS[origin(fitting[0])]
        return values if container is list else ObjectSpec(container, where, [values])

    def _mapping(self, section: Section, hint: Any, where: Location) -> Any:
        key_hint, value_hint = get_args(hint) or (Any, Any)
        key_options = [str, Any] if key_hint is Any else alternatives(key_hint)  # So `no:` is a name.
        values = {}
        for key in section:
            if (name := read_scalar(key, key_options)) is NO_FIT:
                raise mismatch_error(key, key_options, where)
            values[name] = self.check(section, key, value_hint, where / key)
        return ObjectSpec(OrderedDict, where, [values]) if origin(hint) is OrderedDict else values

    def _implied_object(self, section: Section, options: list[Any], where: Location) -> ObjectSpec:
        """Check a mapping without a `class_path` as the arguments of the class that the hint names."""
        classes = classes_in(options)
        if len(classes) != 1 or all(p.kind is Kind.VAR_KEYWORD for p in parameters(classes[0])):
            nearest = next(filter(None, (did_you_mean(key, ["class_path"]) for key in section)), "")
            raise where.error(f"Expected a class_path that says which class this is.{nearest}")
        if "init_args" in section:
            return self._object({**section, "class_path": Scalar(path_of(classes[0]))}, options, where)
        return self.arguments(ObjectSpec(classes[0], where), section)

    def _object(self, section: Section, options: list[Any], where: Location) -> ObjectSpec:
        name = section["class_path"]
        if not isinstance(name, Scalar) or not isinstance(name.value, str):
            raise mismatch_error(name, [str], where / "class_path")
        at_class = (where / "class_path").at(name)
        path, target = find_class(str(name), _bases(options), at_class)
        section["class_path"] = Scalar(path, name.source, quoted=True)
        spec = _empty_spec(target, options, where.at(name) / "init_args")
        if spec is None:
            expected = " or ".join(cls.__name__ for cls in _bases(options))
            expected = f"subclass of {expected}" if expected else "class"
            raise at_class.error(f"Expected a {expected}, received {path}.")
        given = section["init_args"] = as_section(section.get("init_args"), spec.location)
        unchecked = as_section(section.get("dict_kwargs"), where / "dict_kwargs")
        names = [parameter.name for parameter in parameters(target)]
        for key in unchecked.keys() & names:
            given[key] = unchecked.pop(key)
        if unchecked and not has_var_keyword(parameters(target)):
            _check_names(spec, unchecked, names)
        self.arguments(spec, given)
        spec.kwargs |= self._mapping(unchecked, dict[str, Any], where / "dict_kwargs")
        if not given:
            del section["init_args"]
        return spec


def _settable(spec: ObjectSpec, given: Section, extra: Collection[str]) -> list[Parameter]:
    """The parameters that a config may set. `**kwargs` takes any name only if it is typed or built in."""
    settable: list[Parameter] = []
    for parameter in parameters(spec.target)[spec.num_caller_args :]:
        if parameter.kind is not Kind.VAR_KEYWORD:
            settable.append(parameter)
        elif is_built_in(spec.target) or alternatives(parameter.hint) != [Any]:
            others = [key for key in given if all(key != named.name for named in settable)]
            settable += [Parameter(name, parameter.hint, Kind.KEYWORD_ONLY) for name in others]
    return settable + [Parameter(name, Any, Kind.KEYWORD_ONLY) for name in extra]


def _empty_spec(target: Any, options: list[Any], where: Location) -> ObjectSpec | None:
    """A spec for `target` with no arguments yet, or `None` if what it returns fits none of `options`."""
    if not callable(target):
        return None
    made = target if isinstance(target, type) else getattr(target, "__annotations__", {}).get("return")
    # A function that does not name the class that it returns is trusted, unless it is Python's own.
    unknown = not isinstance(made, type) and package_of(target) not in sys.stdlib_module_names

    def makes(classes: Sequence[type]) -> bool:
        return any(unknown or _is_subclass(made, cls) for cls in classes)

    if makes(classes_in(options)):
        # A scheduler inside another, as in SequentialLR, is passed the outer one's optimizer.
        return ObjectSpec(target, where, num_caller_args=int(_is_subclass(made, LRScheduler)))
    for factory in callables_in(options):
        if makes(returned_classes(factory)):
            inputs = get_args(factory)[0]
            num_inputs = len(inputs) if isinstance(inputs, list) else 0
            return ObjectSpec(target, where, num_caller_args=num_inputs, is_factory=True)
        if _makes_callable(made):
            return ObjectSpec(target, where)
        if not isinstance(target, type) and not returned_classes(factory):
            return ObjectSpec(target, where, is_factory=True)  # This acts as `functools.partial`.
    return ObjectSpec(target, where) if Any in options else None


def _makes_callable(made: Any) -> bool:
    return isinstance(origin(made), type) and issubclass(origin(made), abc.Callable)  # type: ignore[arg-type]


def _is_subclass(cls: Any, base: type) -> bool:
    return isinstance(cls, type) and (getattr(base, "_is_protocol", False) or issubclass(cls, base))


def _bases(options: list[Any]) -> list[type]:
    return classes_in(options) + [
        cls for factory in callables_in(options) for cls in returned_classes(factory)
    ]


def _hint(parameter: Parameter) -> Any:
    """The parameter's hint, extended to accept the type of its default."""
    hint = parameter.hint
    default = parameter.default
    if parameter.kind is Kind.VAR_POSITIONAL:
        return list[hint]  # type: ignore[valid-type]
    if hint is EMPTY and type(default) in (str, tuple):
        return Union[type(default), Any]  # noqa: UP007
    return Union[hint, None] if default is None else hint  # noqa: UP007


def _item_hints(hint: Any, count: int) -> list[Any] | None:
    """A hint for each item of a container, or `None` if it is a tuple of another length."""
    args = get_args(hint) or (Any, ...)
    if origin(hint) is tuple and args[-1] is not ...:
        return list(args) if len(args) == count else None
    return [args[0]] * count


def _default_object(target: Any, parameter: Parameter) -> Tree | None:
    """The parameter's default object as a tree, so that a config can change some of its arguments."""
    default = described_default(target, parameter)
    if isinstance(default, type) and default is not EMPTY:
        return as_tree({"class_path": path_of(default)})
    if dataclasses.is_dataclass(default):
        values = {f.name: as_tree(getattr(default, f.name)) for f in dataclasses.fields(default) if f.init}
        return {Scalar(name): value for name, value in values.items() if value is not None}
    return as_tree(default) if has_class_path(default) else None


def _move_positionals(spec: ObjectSpec, settable: list[Parameter]) -> None:
    """Pass by position what cannot go by name: `*args`, positional-only arguments, and all before them."""
    unnamed = (Kind.POSITIONAL_ONLY, Kind.VAR_POSITIONAL)
    count = 0
    for number, parameter in enumerate(settable, 1):
        if parameter.kind in unnamed and parameter.name in spec.kwargs:
            count = number
    for parameter in settable[:count]:
        value = spec.kwargs.pop(parameter.name, parameter.default)
        if parameter.kind is not Kind.VAR_POSITIONAL:
            spec.args.append(value)
        elif value is not EMPTY:
            spec.args += value or []


def _check_names(spec: ObjectSpec, given: Section, names: list[str]) -> None:
    for key in given:
        if key not in names:
            advice = did_you_mean(key, [*names, *(SPEC_KEYS if spec.location.path else ())])
            if has_var_keyword(parameters(spec.target)) and spec.location.path[-1:] == ("init_args",):
                advice += " What is meant for its **kwargs goes under dict_kwargs, beside init_args."
            if not advice and len(names) <= 12:
                advice = f" It takes {', '.join(names) or 'none'}."
            raise (spec.location / key).error(f"{_name(spec.target)} has no argument {key!r}.{advice}")


def _equal(one: Tree, other: Tree) -> bool:
    """Compare two trees. Unlike `==`, this tells 1 from 1.0 and from `True`."""
    return repr(to_python(one)) == repr(to_python(other))


def _name(target: Any) -> str:
    return str(getattr(inspect.unwrap(target), "__name__", target))

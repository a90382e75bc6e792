"""Checking a tree against type hints, which turns it into values and recipes. Nothing is built here."""

import dataclasses
import inspect
import sys
from collections import OrderedDict, abc, deque
from collections.abc import Callable, Collection, Sequence
from inspect import Parameter as Kind
from typing import Any, Union, get_args

import torch
from torch.optim.lr_scheduler import LRScheduler

from ..utils.messages import did_you_mean
from .classes import Parameter, asks_for_nothing, find, is_built_in, parameters, path_of
from .hints import NO_FIT, alternatives, callables_in, classes_in, made_by, mismatch, origin, read_scalar
from .layers import SPEC_KEYS, as_section, merge, with_init_args
from .object_spec import ObjectSpec
from .tree import Location, Scalar, Section, Tree, as_tree, is_reference, is_spec, scalars, to_python

_LISTS = (list, abc.Sequence, abc.MutableSequence, abc.Collection, abc.Iterable)
_CONTAINERS: dict[type, type] = {abc.Set: set} | dict.fromkeys(_LISTS, list)
_CONTAINERS |= {kind: kind for kind in (tuple, set, frozenset, deque)}
_MAPPINGS = (dict, abc.Mapping, abc.MutableMapping, OrderedDict)


@dataclasses.dataclass
class Checker:
    """Checks values, and writes them out in full in their tree: short names, short forms and defaults."""

    references_pending: bool = False
    """Pass over references, which may be to the defaults that this pass writes."""

    def check(self, owner: Any, key: Any, hint: Any, where: Location) -> Any:
        """The value or recipe for `owner[key]`."""
        tree, options = owner[key], alternatives(hint)
        if self._is_pending(tree):
            return None
        if isinstance(tree, list):
            return self._sequence(tree, options, where)
        if isinstance(tree, Scalar):
            if (value := self._scalar(tree, options, where.at(tree))) is not NO_FIT:
                return value
            tree = {"class_path": tree}
        mappings = [option for option in options if origin(option) in _MAPPINGS]
        takes_objects = Any in options or classes_in(options) or callables_in(options)
        if not (is_spec(tree) and takes_objects) and (mappings or Any in options):
            return self._mapping(tree, mappings[0] if mappings else dict, where)
        if not takes_objects:
            raise mismatch(tree, options, where)
        if not is_spec(tree):
            return self._implied_object(tree, options, where)
        owner[key] = tree = with_init_args(tree, where)
        return self._object(tree, options, where)

    def arguments(self, recipe: ObjectSpec, given: Section, extra: Collection[str] = ()) -> ObjectSpec:
        """Fill `recipe` from `given`, in the signature's order. `extra` are names that `**kwargs` takes."""
        for key in [key for key in given if asks_for_nothing(recipe.target, key, to_python(given[key]))]:
            del given[key]
        taken = _taken(recipe, given, extra)
        _refuse_unknown(recipe, given, [parameter.name for parameter in taken])
        for parameter in taken:
            self._argument(recipe, parameter, given)
        _move_positionals(recipe, taken)
        in_order = {key: given.pop(key) for p in taken for key in list(given) if key == p.name}
        given.update(in_order)
        return recipe

    def _is_pending(self, tree: Tree | None) -> bool:
        parts = [tree.get(key) for key in SPEC_KEYS] if isinstance(tree, dict) else [tree]
        return self.references_pending and any(map(is_reference, parts))

    def _argument(self, recipe: ObjectSpec, parameter: Parameter, given: Section) -> None:
        name, default = parameter.name, as_tree(parameter.default)
        if name not in given:
            if parameter.required and not (recipe.deferred and not recipe.leading):
                raise recipe.location.error(f"{_name(recipe.target)} needs the argument {name!r}.")
            if default is None or any(is_reference(scalar) for _, scalar in scalars(default)):
                return
            given[name] = default
        key = next(key for key in given if key == name)
        where = recipe.location / key
        if default is not None and not is_spec(default) and _equal(given[name], default):
            return  # The constructor's own default stands, even where it does not fit its hint.
        if isinstance(given[name], dict) and not is_spec(given[name]):
            given[name] = merge(_starting_point(recipe.target, parameter), given[name], where)
        recipe.kwargs[str(name)] = self.check(given, name, _hint(parameter), where)
        recipe.locations[str(name)] = where.at(given[name])

    def _scalar(self, scalar: Scalar, options: list[Any], where: Location) -> Any:
        """A plain value or an imported object; `NO_FIT` for the name of something to call."""
        if (value := read_scalar(scalar, options)) is not NO_FIT:
            return value
        classes, factories = classes_in(options), callables_in(options)
        if torch.Tensor in classes and isinstance(scalar.value, int | float):
            return ObjectSpec(torch.tensor, where, [scalar.value])
        is_name = isinstance(scalar.value, str) and scalar[:1].isidentifier()
        for kind in (option for option in options if is_name and origin(option) is type):
            bases = classes_in(alternatives(*get_args(kind) or [Any]))
            _, found = find(scalar, bases, where)
            if any(_is_subclass(found, base) for base in bases or [object]):
                return found
        if not is_name or not (set(classes) - {torch.Tensor} or factories):
            raise mismatch(scalar, options, where)
        if torch.dtype in classes and isinstance(getattr(torch, scalar, None), torch.dtype):
            return getattr(torch, scalar)
        _, found = find(scalar, _bases(options), where)
        fits = any(_is_subclass(type(found), cls) for cls in classes) or (factories and callable(found))
        return found if fits and not isinstance(found, type) else NO_FIT

    def _sequence(self, items: list[Tree], options: list[Any], where: Location) -> Any:
        fitting = [o for o in options if origin(o) in _CONTAINERS and _item_hints(o, len(items)) is not None]
        if not fitting and torch.Tensor in options:
            return ObjectSpec(torch.tensor, where, [self._sequence(items, [Any], where)])
        if not fitting and Any not in options:
            raise mismatch(items, options, where)
        fitting = fitting or [list]
        hints = zip(*(_item_hints(option, len(items)) or [] for option in fitting), strict=True)
        values = [self.check(items, i, Union[hint], (where / i).at(items[i])) for i, hint in enumerate(hints)]  # noqa: UP007
        container = _CONTAINERS[origin(fitting[0])]
        return values if container is list else ObjectSpec(container, where, [values])

    def _mapping(self, section: Section, hint: Any, where: Location) -> Any:
        key_hint, value_hint = get_args(hint) or (Any, Any)
        key_options = [str, Any] if key_hint is Any else alternatives(key_hint)  # So `no:` is a name.
        values = {}
        for key in section:
            if (name := read_scalar(key, key_options)) is NO_FIT:
                raise mismatch(key, key_options, where)
            values[name] = self.check(section, key, value_hint, where / key)
        return ObjectSpec(OrderedDict, where, [values]) if origin(hint) is OrderedDict else values

    def _implied_object(self, section: Section, options: list[Any], where: Location) -> ObjectSpec:
        """An object of the very class that the hint names, such as a dataclass."""
        classes = classes_in(options)
        if len(classes) != 1 or not any(p.kind is not Kind.VAR_KEYWORD for p in parameters(classes[0])):
            nearest = next(filter(None, (did_you_mean(key, ["class_path"]) for key in section)), "")
            raise where.error(f"Expected a class_path that says which class this is.{nearest}")
        if "init_args" in section:
            return self._object({**section, "class_path": Scalar(path_of(classes[0]))}, options, where)
        return self.arguments(ObjectSpec(classes[0], where), section)

    def _object(self, spec: Section, options: list[Any], where: Location) -> ObjectSpec:
        name = spec["class_path"]
        if not isinstance(name, Scalar) or not isinstance(name.value, str):
            raise mismatch(name, [str], where / "class_path")
        at_class = (where / "class_path").at(name)
        path, target = find(str(name), _bases(options), at_class)
        spec["class_path"] = Scalar(path, name.source, quoted=True)
        recipe = _recipe(target, options, where.at(name) / "init_args")
        if recipe is None:
            expected = " or ".join(cls.__name__ for cls in _bases(options))
            raise at_class.error(
                f"Expected a {f'subclass of {expected}' if expected else 'class'}, received {path}."
            )
        given = spec["init_args"] = as_section(spec.get("init_args"), recipe.location)
        unchecked = as_section(spec.get("dict_kwargs"), where / "dict_kwargs")
        for key in unchecked.keys() & {parameter.name for parameter in parameters(target)}:
            given[key] = unchecked.pop(key)
        if unchecked and not _takes_any_keyword(target):
            _refuse_unknown(recipe, unchecked, [parameter.name for parameter in parameters(target)])
        self.arguments(recipe, given)
        recipe.kwargs |= self._mapping(unchecked, dict[str, Any], where / "dict_kwargs")
        if not given:
            del spec["init_args"]
        return recipe


def _taken(recipe: ObjectSpec, given: Section, extra: Collection[str]) -> list[Parameter]:
    """The arguments that a config may set. Open `**kwargs` take any name only if something checks it."""
    taken: list[Parameter] = []
    for parameter in parameters(recipe.target)[recipe.leading :]:
        if parameter.kind is not Kind.VAR_KEYWORD:
            taken.append(parameter)
        elif is_built_in(recipe.target) or alternatives(parameter.hint) != [Any]:
            others = [key for key in given if all(key != named.name for named in taken)]
            taken += [Parameter(name, parameter.hint, Kind.KEYWORD_ONLY) for name in others]
    return taken + [Parameter(name, Any, Kind.KEYWORD_ONLY) for name in extra]


def _recipe(target: Any, options: list[Any], where: Location) -> ObjectSpec | None:
    """An empty recipe for `target`, or `None` if what it makes is none of `options`."""
    if not callable(target):
        return None
    made = target if isinstance(target, type) else getattr(target, "__annotations__", {}).get("return")
    module = (getattr(target, "__module__", None) or "builtins").partition(".")[0]
    unknown = not isinstance(made, type) and module not in sys.stdlib_module_names

    def makes(classes: Sequence[type]) -> bool:
        return any(unknown or _is_subclass(made, cls) for cls in classes)

    if makes(classes_in(options)):
        # One inside another, as in SequentialLR, shares the outer scheduler's optimizer.
        return ObjectSpec(target, where, leading=int(_is_subclass(made, LRScheduler)))
    for factory in callables_in(options):
        if makes(made_by(factory)):
            inputs = get_args(factory)[0]
            return ObjectSpec(
                target, where, leading=len(inputs) if isinstance(inputs, list) else 0, deferred=True
            )
        if _makes_callable(made):
            return ObjectSpec(target, where)
        if not isinstance(target, type) and not made_by(factory):  # A function, with some of its arguments.
            return ObjectSpec(target, where, deferred=True)
    return ObjectSpec(target, where) if Any in options else None


def _makes_callable(made: Any) -> bool:
    return isinstance(origin(made), type) and issubclass(origin(made), abc.Callable)  # type: ignore[arg-type]


def _is_subclass(cls: Any, base: type) -> bool:
    return isinstance(cls, type) and (getattr(base, "_is_protocol", False) or issubclass(cls, base))


def _bases(options: list[Any]) -> list[type]:
    return classes_in(options) + [cls for factory in callables_in(options) for cls in made_by(factory)]


def _hint(parameter: Parameter) -> Any:
    """The hint, widened by what the default shows of the author's intent."""
    hint, default = parameter.hint, parameter.described_default
    if parameter.kind is Kind.VAR_POSITIONAL:
        return list[hint]  # type: ignore[valid-type]
    if hint is Kind.empty and type(default) in (str, tuple):
        return Union[type(default), Any]  # noqa: UP007
    return Union[hint, None] if default is None else hint  # noqa: UP007


def _item_hints(hint: Any, count: int) -> list[Any] | None:
    """A hint for each item of a container, or `None` if it is a tuple of another length."""
    args = get_args(hint) or (Any, ...)
    if origin(hint) is tuple and args[-1] is not ...:
        return list(args) if len(args) == count else None
    return [args[0]] * count


def _starting_point(target: Any, parameter: Parameter) -> Tree | None:
    """The default object, of which a config that names no class changes some arguments."""
    default = parameter.described_default
    for field in dataclasses.fields(target) if dataclasses.is_dataclass(target) else []:
        if field.name == parameter.name and callable(field.default_factory):
            default = field.default_factory()
    if isinstance(default, type) and default is not Kind.empty:
        return as_tree({"class_path": path_of(default)})
    if dataclasses.is_dataclass(default):
        values = {f.name: as_tree(getattr(default, f.name)) for f in dataclasses.fields(default) if f.init}
        return {Scalar(name): value for name, value in values.items() if value is not None}
    return as_tree(default) if is_spec(default) else None


def _move_positionals(recipe: ObjectSpec, taken: list[Parameter]) -> None:
    """Pass by position what cannot go by name: `*args`, positional-only arguments, and all before them."""
    unnamed = (Kind.POSITIONAL_ONLY, Kind.VAR_POSITIONAL)
    count = max(
        (n for n, p in enumerate(taken, 1) if p.kind in unnamed and p.name in recipe.kwargs), default=0
    )
    for parameter in taken[:count]:
        value = recipe.kwargs.pop(parameter.name, parameter.default)
        recipe.args += (value or []) if parameter.kind is Kind.VAR_POSITIONAL else [value]


def _refuse_unknown(recipe: ObjectSpec, given: Section, names: list[str]) -> None:
    for key in given:
        if key not in names:
            advice = did_you_mean(key, [*names, *(SPEC_KEYS if recipe.location.path else ())])
            if _takes_any_keyword(recipe.target) and recipe.location.path[-1:] == ("init_args",):
                advice += " What is meant for its **kwargs goes under dict_kwargs, beside init_args."
            if not advice and len(names) <= 12:
                advice = f" It takes {', '.join(names) or 'none'}."
            raise (recipe.location / key).error(f"{_name(recipe.target)} has no argument {key!r}.{advice}")


def _takes_any_keyword(target: Callable[..., Any]) -> bool:
    return any(parameter.kind is Kind.VAR_KEYWORD for parameter in parameters(target))


def _equal(one: Tree, other: Tree) -> bool:
    """Unlike `==`, this tells 1 from 1.0 and from `True`."""
    return repr(to_python(one)) == repr(to_python(other))


def _name(target: Any) -> str:
    return str(getattr(inspect.unwrap(target), "__name__", target))

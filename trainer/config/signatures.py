"""The parameters that a constructor takes, with their type hints, defaults and descriptions.

`inspect` supplies most of this. jsonargparse is asked the two things that a signature does not show: which
names `**kwargs` passes on, and the arguments with which a default object was constructed.
"""

import ast
import builtins
import dataclasses
import inspect
import sys
import typing
from collections import ChainMap
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cache
from types import ModuleType, SimpleNamespace
from typing import Any

import docstring_parser
import torch
from jsonargparse import ArgumentError, ArgumentParser, Namespace
from typing_extensions import is_typeddict

EMPTY: Any = inspect.Parameter.empty
Kind = inspect.Parameter


@dataclasses.dataclass(frozen=True)
class Parameter:
    """One parameter of a constructor or function."""

    name: str
    hint: Any
    kind: Any
    default: Any = EMPTY
    required: bool = False
    is_forwarded: bool = False
    """Whether it is reached through `**kwargs`. The subclass may then pass another default than `default`."""


@cache
def parameters(target: Callable[..., Any]) -> Sequence[Parameter]:
    """The parameters of a class or function, including those that it forwards to a base class.

    The last one is `**kwargs` if the target may accept further names.
    """
    if is_typeddict(target):
        return _typeddict_parameters(target)
    if getattr(target, "__init__", None) is torch.nn.Module.__init__:  # It rejects its `*args, **kwargs`.
        return []
    try:
        own = _declared(target)
    except ValueError:  # A function written in C has no signature.
        return [Parameter("kwargs", Any, Kind.VAR_KEYWORD)]
    if any(parameter.kind in (Kind.VAR_POSITIONAL, Kind.VAR_KEYWORD) for parameter in own):
        return _with_forwarded(target, own)
    return own


def has_var_keyword(found: Sequence[Parameter]) -> bool:
    """Whether `**kwargs` is among these parameters."""
    return any(parameter.kind is Kind.VAR_KEYWORD for parameter in found)


def described_default(target: Callable[..., Any], parameter: Parameter) -> Any:
    """A parameter's default as a config would write it, where that is possible.

    For example, the default `nn.Dropout(p=0.1)` becomes a `class_path` with `init_args`.
    """
    if dataclasses.is_dataclass(target):
        for field in dataclasses.fields(target):
            if field.name == parameter.name and callable(field.default_factory):
                return field.default_factory()
    default = parameter.default
    is_plain = isinstance(default, type | str | int | float | tuple | list | dict | None)
    if is_plain or dataclasses.is_dataclass(default):
        return default
    others = {other.name for other in parameters(target)} - {parameter.name}
    parser = ArgumentParser(exit_on_error=False)
    try:
        _add_arguments(parser, target, skip=others)
        described = parser.get_default(f"target.{parameter.name}")
    except (ArgumentError, ValueError, KeyError):
        return default
    return described.as_dict() if isinstance(described, Namespace) else described


def descriptions(target: Callable[..., Any]) -> dict[str, str]:
    """What the docstrings of a function, or of a class and its bases, say about each parameter."""
    documented: list[Any] = [target]
    if isinstance(target, type):
        documented = [one for base in reversed(target.__mro__) for one in (base, vars(base).get("__init__"))]
    return {
        parameter.arg_name: parameter.description or ""
        for one in filter(None, documented)
        for parameter in docstring_parser.parse(one.__doc__ or "").params
    }


def _declared(target: Callable[..., Any]) -> list[Parameter]:
    """The parameters in the target's own signature."""
    namespace = _namespace(target)
    found = []
    for one in inspect.signature(target).parameters.values():
        required = one.default is EMPTY and one.kind not in (Kind.VAR_POSITIONAL, Kind.VAR_KEYWORD)
        hint = _evaluate(one.annotation, namespace)
        found.append(Parameter(one.name, hint, one.kind, one.default, required))
    return found


def _typeddict_parameters(target: Any) -> list[Parameter]:
    found = []
    for name, annotation in target.__annotations__.items():
        hint = _evaluate(annotation, _namespace(target))
        required = name in target.__required_keys__ and typing.get_origin(hint) is not typing.NotRequired
        found.append(Parameter(name, hint, Kind.KEYWORD_ONLY, required=required))
    return found


def _with_forwarded(target: Callable[..., Any], own: list[Parameter]) -> list[Parameter]:
    """Replace `*args` and `**kwargs` by the parameters to which the target passes them on."""
    try:
        names = _add_arguments(ArgumentParser(exit_on_error=False), target, skip=set())
    except ValueError:  # jsonargparse cannot handle one of the hints.
        return own
    var_keyword = [one for one in own if one.kind is Kind.VAR_KEYWORD]
    inherited, ends_open = _inherited(target)
    if var_keyword and typing.get_origin(var_keyword[0].hint) is typing.Unpack:
        inherited = {one.name: one for one in parameters(typing.get_args(var_keyword[0].hint)[0])}
        ends_open = False

    declared = {one.name for one in own}
    forwarded = []
    for name in names:
        if name not in declared:
            one = inherited.get(name, Parameter(name, Any, Kind.KEYWORD_ONLY))
            needs_position = not var_keyword and one.kind is Kind.POSITIONAL_OR_KEYWORD
            kind = Kind.POSITIONAL_ONLY if needs_position else one.kind
            forwarded.append(dataclasses.replace(one, kind=kind, is_forwarded=True))
    reaches_base = any(one.name in inherited for one in forwarded)

    # jsonargparse 4 never lists `*args`, so it counts as the target's own unless a base class is reached.
    def is_kept(one: Parameter) -> bool:
        if one.kind is Kind.VAR_POSITIONAL:
            return one.name in names or not reaches_base
        return one.kind is not Kind.VAR_KEYWORD

    # A caller's leading arguments, such as an optimizer's parameters, must stay first.
    found = sorted([*filter(is_kept, own), *forwarded], key=lambda one: one.kind is Kind.KEYWORD_ONLY)
    return found if reaches_base and not ends_open else found + var_keyword


def _inherited(target: Callable[..., Any]) -> tuple[dict[str, Parameter], bool]:
    """The parameters of the base classes that `**kwargs` can reach, and whether the last has `**kwargs`."""
    found: dict[str, Parameter] = {}
    for base in getattr(target, "__mro__", ()):
        if inspect.isfunction(constructor := vars(base).get("__init__")):
            declared = _declared(constructor)[1:]
            found = {one.name: one for one in declared} | found
            if all(one.kind not in (Kind.VAR_POSITIONAL, Kind.VAR_KEYWORD) for one in declared):
                return found, False
    return found, True


def _add_arguments(parser: ArgumentParser, target: Callable[..., Any], skip: set[Any]) -> list[str]:
    """Add the target's parameters to `parser` under the key `target`, and return their names."""
    add: Any = parser.add_class_arguments if isinstance(target, type) else parser.add_function_arguments
    keys = add(target, "target", as_group=False, skip=skip, fail_untyped=False)
    return [key.removeprefix("target.") for key in keys]


def _namespace(target: Callable[..., Any]) -> Mapping[str, Any]:
    """The names that the target's hints may use. A class may inherit hints from its bases' modules."""
    owners = getattr(target, "__mro__", [inspect.unwrap(target)])
    modules = [sys.modules.get(getattr(owner, "__module__", "")) for owner in owners]
    present = [module for module in modules if module]
    return ChainMap(*map(vars, present), vars(builtins), *map(_TypeCheckingImports, present))


class _TypeCheckingImports(dict[str, Any]):
    """The names that a module imports under `if TYPE_CHECKING`, and so does not have at run time.

    Each is imported when a hint first asks for it.
    """

    def __init__(self, module: ModuleType) -> None:
        self._module = module

    def __missing__(self, name: str) -> Any:
        for statement in _type_checking_imports(self._module):
            if any(name == (alias.asname or alias.name.partition(".")[0]) for alias in statement.names):
                scope = {"__package__": self._module.__package__, "__name__": self._module.__name__}
                with suppress(ImportError):
                    exec(ast.unparse(statement), scope)
                    self[name] = scope[name]
        if name not in self:
            raise KeyError(name)
        return self[name]


@cache
def _type_checking_imports(module: ModuleType) -> list[ast.Import | ast.ImportFrom]:
    try:
        tree = ast.parse(inspect.getsource(module))
    except (OSError, TypeError):  # A built-in module, or one that was typed into a prompt.
        return []
    blocks = [
        node for node in tree.body if isinstance(node, ast.If) and "TYPE_CHECKING" in ast.unparse(node.test)
    ]
    return [node for block in blocks for node in block.body if isinstance(node, ast.Import | ast.ImportFrom)]


def _evaluate(annotation: Any, namespace: Mapping[str, Any]) -> Any:
    """A hint with the strings in it evaluated, or `Any` if they cannot be."""
    holder = SimpleNamespace(__annotations__={"hint": annotation})
    try:
        hint = typing.get_type_hints(holder, {}, namespace, include_extras=True)["hint"]
    except (NameError, AttributeError, TypeError, SyntaxError):
        return Any
    return hint.type if isinstance(hint, dataclasses.InitVar) else hint

"""Resolves `${other.key}` and `${oc.env:NAME}` in a config, through OmegaConf."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from omegaconf import Container, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from ..utils.messages import did_you_mean
from .tree import (
    MAX_VALUES,
    KeyPath,
    Location,
    Scalar,
    Section,
    Tree,
    children,
    dotted,
    from_python,
    is_reference,
    put,
    scalars,
    split_key,
)

# As on the command line, `data.size` is short for `data.init_args.size`.
_SHORT_KEY = re.compile(r"(\$\{(?:model|data|optimizer)\.)(?!init_args|class_path|dict_kwargs)")
# A `${` that is not escaped, then a key, or a resolver's name and its colon.
_OPENING = re.compile(r"(?<!\\)(?:\\\\)*\$\{\s*([^${}:\s]*)\s*(:?)")
_CHARACTERS_PER_VALUE = 20
_SYNTAX_ADVICE = "Write ${other.key} or ${oc.env:NAME}, or \\${ for the characters themselves."


def resolve_references(config: Section) -> dict[KeyPath, str]:
    """Replace each reference in `config` by its value.

    Returns:
        The references that a saved config must keep as written: those that depend on the environment,
        directly or through other keys, and those whose value would be taken for a reference.
    """
    references = [(path, scalar) for path, scalar in scalars(config) if is_reference(scalar)]
    meter = _ExpansionMeter(config)
    size = 0
    for path, reference in references:
        where = Location(reference.source, path)
        with _as_config_error(where):
            OmegaConf.create({"syntax": str(reference)})  # Raises for bad syntax.
            size += meter.measure(path, reference).size
        if size > MAX_VALUES:
            raise where.error(f"A config's references may expand to at most {MAX_VALUES:,} values.")

    view = OmegaConf.create(_for_omegaconf(config), flags={"allow_objects": True})
    as_written = {}
    for path, reference in references:
        where = Location(reference.source, path)
        with _as_config_error(where):
            value = _resolve(view, path)
        if "${" in repr(value) or meter.measure(path, reference).uses_environment:
            as_written[path] = str(reference)
        if type(value) is str:  # Text from the environment counts as unquoted, so that it can be a number.
            put(config, path, Scalar(value, where.source, quoted=not value))
        else:
            put(config, path, from_python(value, where))
    return as_written


class _Expansion(NamedTuple):
    """How many values a key expands to, and whether any comes from the environment."""

    size: int
    uses_environment: bool


class _ExpansionMeter:
    """Measures what references would expand to before OmegaConf, which sets no limit, expands them."""

    def __init__(self, config: Section) -> None:
        self._config = config
        self._known: dict[KeyPath, _Expansion] = {}

    def measure(self, path: KeyPath, tree: Tree) -> _Expansion:
        if path not in self._known:
            if isinstance(tree, Scalar):
                inner = list(self._measure_text(path, tree))
            else:
                inner = [self.measure((*path, key), child) for key, child in children(tree)]
            size = 1 + sum(one.size for one in inner)
            self._known[path] = _Expansion(size, any(one.uses_environment for one in inner))
        return self._known[path]

    def _measure_text(self, path: KeyPath, text: Scalar) -> Iterator[_Expansion]:
        where = Location(text.source, path)
        yield _Expansion(len(text) // _CHARACTERS_PER_VALUE, False)
        for name, is_resolver in _OPENING.findall(_with_full_keys(text)):
            if not is_resolver:
                yield self.measure(*self._find(name, where))
            elif name == "oc.env":
                yield _Expansion(0, True)
            elif name.startswith("oc."):  # These read other keys in ways that cannot be measured.
                raise where.error(f"{name} is not read. {_SYNTAX_ADVICE}")

    def _find(self, key: str, where: Location) -> tuple[KeyPath, Tree]:
        """The path and value of `key`, or of the first reference on the way. Each leading dot goes up."""
        dots = len(key) - len(key.lstrip("."))
        path: KeyPath = ()
        tree: Any = self._config
        start = where.path[:-dots] if dots else ()
        for name in [*start, *split_key(key)]:
            if is_reference(tree):
                break
            if isinstance(tree, list) and re.fullmatch(r"-?\d+", str(name)):
                name = int(name)
                exists = -len(tree) <= name < len(tree)
            else:
                exists = isinstance(tree, dict) and name in tree
            if not exists:
                keys = [dotted(other) for other, _ in scalars(self._config) if other != where.path]
                raise where.error(f"There is no key {key!r} to refer to.{did_you_mean(key, keys)}")
            path = (*path, name)
            tree = tree[name]
        return path, tree


def _with_full_keys(text: str) -> str:
    return _SHORT_KEY.sub(r"\1init_args.", text)


def _for_omegaconf(tree: Tree) -> Any:
    """Convert `tree` for OmegaConf. Scalars stay objects, so that a reference to `1.10` gets that text."""
    if isinstance(tree, dict):
        return {str(key): _for_omegaconf(child) for key, child in tree.items()}
    if isinstance(tree, list):
        return list(map(_for_omegaconf, tree))
    return _with_full_keys(tree) if is_reference(tree) else tree


def _resolve(view: Any, path: KeyPath) -> Any:
    for key in path:
        view = view[key if isinstance(key, int) else str(key)]
    return OmegaConf.to_container(view, resolve=True) if isinstance(view, Container) else view


@contextmanager
def _as_config_error(where: Location) -> Iterator[None]:
    try:
        yield
    except RecursionError:
        raise where.error("This reference leads back to itself.") from None
    except OmegaConfBaseException as error:
        message = str(error).splitlines()[0].rstrip(".")
        if missing := re.search(r"Environment variable '(.*?)' not found", message):
            remedy = f"Set it, or give a default, as in ${{oc.env:{missing[1]},default}}."
            raise where.error(f"The environment variable {missing[1]} is not set. {remedy}") from None
        raise where.error(f"{message}. {_SYNTAX_ADVICE}") from None

"""`${other.key}` and `${oc.env:NAME}`, through OmegaConf."""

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
_HOW = "Write ${other.key} or ${oc.env:NAME}, or \\${ for the characters themselves."


def resolve_references(config: Section) -> dict[KeyPath, str]:
    """Replace each reference in `config` by its value.

    Returns:
        The references that a saved config must keep as written: those that depend on the environment,
        directly or through other keys, and those whose value would be taken for a reference.
    """
    references = [(path, scalar) for path, scalar in scalars(config) if is_reference(scalar)]
    survey, size = _Survey(config), 0
    for path, reference in references:
        with _explained(where := Location(reference.source, path)):
            OmegaConf.create({"syntax": str(reference)})
            size += survey.reach(path, reference).size
        if size > MAX_VALUES:
            raise where.error(f"A config's references may expand to at most {MAX_VALUES:,} values.")

    view, as_written = OmegaConf.create(_view(config), flags={"allow_objects": True}), {}
    for path, reference in references:
        with _explained(where := Location(reference.source, path)):
            value = _value(view, path)
        if "${" in repr(value) or survey.reach(path, reference).environment:
            as_written[path] = str(reference)
        # Text from the environment has no quotes, so that it can be a number.
        is_text = type(value) is str
        put(config, path, Scalar(value, where.source, not value) if is_text else from_python(value, where))
    return as_written


class _Reach(NamedTuple):
    """How many values a key expands to, and whether any comes from the environment."""

    size: int
    environment: bool


class _Survey:
    """Follows references without expanding them, which OmegaConf would do without bound."""

    def __init__(self, config: Section) -> None:
        self._config = config
        self._known: dict[KeyPath, _Reach] = {}

    def reach(self, path: KeyPath, tree: Tree) -> _Reach:
        if path not in self._known:
            if isinstance(tree, Scalar):
                context = list(self._context(path, tree))
            else:
                context = [self.reach((*path, key), child) for key, child in children(tree)]
            self._known[path] = _Reach(1 + sum(p.size for p in context), any(p.environment for p in context))
        return self._known[path]

    def _context(self, path: KeyPath, text: Scalar) -> Iterator[_Reach]:
        where = Location(text.source, path)
        yield _Reach(len(text) // _CHARACTERS_PER_VALUE, False)
        for name, is_resolver in _OPENING.findall(_in_full(text)):
            if not is_resolver:
                yield self.reach(*self._find(name, where))
            elif name == "oc.env":
                yield _Reach(0, True)
            elif name.startswith("oc."):  # These reach keys in ways that cannot be followed.
                raise where.error(f"{name} is not read. {_HOW}")

    def _find(self, key: str, where: Location) -> tuple[KeyPath, Tree]:
        """What `key` names, or the reference that it leads through. Each leading dot is one level up."""
        dots = len(key) - len(key.lstrip("."))
        path: KeyPath = ()
        tree: Any = self._config
        for name in [*(where.path[:-dots] if dots else ()), *split_key(key)]:
            if is_reference(tree):
                break
            own = int(name) if re.fullmatch(r"-?\d+", str(name)) and isinstance(tree, list) else name
            if isinstance(tree, Scalar) or own not in (
                tree if isinstance(tree, dict) else range(-len(tree), len(tree))
            ):
                keys = [dotted(other) for other, _ in scalars(self._config) if other != where.path]
                raise where.error(f"There is no key {key!r} to refer to.{did_you_mean(key, keys)}")
            path, tree = (*path, own), tree[own]
        return path, tree


def _in_full(text: str) -> str:
    return _SHORT_KEY.sub(r"\1init_args.", text)


def _view(tree: Tree) -> Any:
    """`tree` for OmegaConf. Scalars go in as objects, so that a reference to `1.10` gets that text."""
    if isinstance(tree, dict):
        return {str(key): _view(child) for key, child in tree.items()}
    if isinstance(tree, list):
        return list(map(_view, tree))
    return _in_full(tree) if is_reference(tree) else tree


def _value(view: Any, path: KeyPath) -> Any:
    for key in path:
        view = view[key if isinstance(key, int) else str(key)]
    return OmegaConf.to_container(view, resolve=True) if isinstance(view, Container) else view


@contextmanager
def _explained(where: Location) -> Iterator[None]:
    try:
        yield
    except RecursionError:
        raise where.error("This reference leads back to itself.") from None
    except OmegaConfBaseException as error:
        message = str(error).splitlines()[0].rstrip(".")
        if missing := re.search(r"Environment variable '(.*?)' not found", message):
            remedy = f"Set it, or give a default, as in ${{oc.env:{missing[1]},default}}."
            raise where.error(f"The environment variable {missing[1]} is not set. {remedy}") from None
        raise where.error(f"{message}. {_HOW}") from None

"""`${other.key}` and `${oc.env:NAME}`, through OmegaConf."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from omegaconf import Container, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from ..notices import did_you_mean
from .tree import KeyPath, Scalar, Section, Tree, Where, dotted, from_python, is_reference, put, scalars

# As on the command line, `data.size` is short for `data.init_args.size`.
_SHORT_KEY = re.compile(r"(\$\{(?:model|data|optimizer)\.)(?!init_args|class_path|dict_kwargs)")


def resolve_references(config: Section) -> dict[KeyPath, str]:
    """Replace each reference in `config` by its value.

    Returns:
        The references that a saved config must keep as written: those that depend on the environment,
        directly or through other keys, and those whose value would be taken for a reference.
    """
    references = [(path, scalar) for path, scalar in scalars(config) if is_reference(scalar)]
    for path, reference in references:
        with _explained(config, Where(reference.place, path)):
            OmegaConf.create({"syntax": str(reference)})
    with_environment, without = (
        OmegaConf.create(_view(config, hide), flags={"allow_objects": True}) for hide in (False, True)
    )
    as_written = {}
    for path, reference in references:
        where = Where(reference.place, path)
        with _explained(config, where):
            value = _value(with_environment, path)
        if "${" in repr(value) or not _gives(without, path, value):
            as_written[path] = str(reference)
        # Text from the environment has no quotes, so that it can be a number.
        tree = (
            Scalar(value, where.place, quoted=not value) if type(value) is str else from_python(value, where)
        )
        put(config, path, tree)
    return as_written


def _view(tree: Tree, hide_environment: bool) -> Any:
    """`tree` for OmegaConf. Scalars go in as objects, so that a reference to `1.10` gets that text."""
    if isinstance(tree, dict):
        return {str(key): _view(child, hide_environment) for key, child in tree.items()}
    if isinstance(tree, list):
        return [_view(child, hide_environment) for child in tree]
    if not is_reference(tree):
        return tree
    return "${hidden:}" if hide_environment and "oc.env" in tree else _SHORT_KEY.sub(r"\1init_args.", tree)


def _value(config: Any, path: KeyPath) -> Any:
    for key in path:
        config = config[key if isinstance(key, int) else str(key)]
    return OmegaConf.to_container(config, resolve=True) if isinstance(config, Container) else config


def _gives(config: Container, path: KeyPath, value: object) -> bool:
    try:
        return bool(_value(config, path) == value)
    except OmegaConfBaseException:
        return False


@contextmanager
def _explained(config: Section, where: Where) -> Iterator[None]:
    try:
        yield
    except RecursionError:
        raise where.error("This reference leads back to itself.") from None
    except OmegaConfBaseException as error:
        message = str(error).splitlines()[0].rstrip(".")
        if missing := re.search(r"Environment variable '(.*?)' not found", message):
            message = f"The environment variable {missing[1]} is not set. Set it, or give a default, "
            message += f"as in ${{oc.env:{missing[1]},default}}."
        elif missing := re.search(r"key '(.*?)' not found", message):
            keys = [dotted(path) for path, _ in scalars(config) if path != where.path]
            message = f"There is no key {missing[1]!r} to refer to.{did_you_mean(missing[1], keys)}"
        else:
            message += ". Write ${other.key} or ${oc.env:NAME}, or \\${ for the characters themselves."
        raise where.error(message) from None

"""Converts OmegaConf configs to and from plain containers, for checkpoints and hyperparameters.

OmegaConf is optional. It is imported only once a config has been met, so the user has it installed.
"""

import copy
import re
import sys
from collections.abc import Iterable
from contextlib import nullcontext, suppress
from typing import Any

from . import nested

# Matches before each `${` that calls a resolver, except `oc.env` and `oc.select`, which only look values up.
_RESOLVER_CALL = re.compile(r"(?<!\\)(?=\$\{(?!\s*oc\.(env|select)\s*:|[^:{}]*(\$\{[^:{}]*\}[^:{}]*)*\}))")
_DOTTED_NAME = re.compile(r"[\w\-]+(?:\.[\w\-]+)*")


def is_config(value: Any) -> bool:
    """Whether `value` is a `DictConfig` or a `ListConfig`."""
    omegaconf = sys.modules.get("omegaconf")
    return omegaconf is not None and isinstance(value, omegaconf.Container)


def to_stored(config: Any) -> dict[str, Any]:
    """The config as plain, unresolved containers, from which `from_stored` can make it again.

    References in a subtree of a larger config, such as Hydra's `cfg.model`, may point outside the subtree. So
    `"context"` holds the values of the larger config that they mention, and `"keys"` leads to the subtree.
    """
    from omegaconf import OmegaConf

    content = OmegaConf.to_container(config)
    if not isinstance(content, dict | list):
        raise ValueError("The config as a whole is missing, None or a reference.")
    root, keys = _root_and_keys(config)
    context = _mentioned_values(OmegaConf.to_container(root), content) if keys else {}
    return {
        "content": content,
        "keys": keys if context else [],
        "context": context,
        "struct": OmegaConf.is_struct(config),
        "readonly": OmegaConf.is_readonly(config),
    }


def from_stored(stored: dict[str, Any]) -> Any:
    """Undo `to_stored`. No resolver runs."""
    from omegaconf import OmegaConf

    keys = stored["keys"]
    config = OmegaConf.create(
        _with_inserted(stored["context"], keys, stored["content"]), flags={"allow_objects": True}
    )
    for key in keys:
        config = config._get_node(key)
    OmegaConf.set_struct(config, stored["struct"])
    OmegaConf.set_readonly(config, stored["readonly"])
    return config


def resolved(config: Any) -> Any:
    """The config as dicts and lists, resolved. `???` and interpolations that fail stay as text."""
    from omegaconf import OmegaConf

    return _resolve(config, OmegaConf.to_container(config))


def with_references_resolved(config: Any) -> Any:
    """As `resolved`, but the call of a resolver stays as text, since it may give another value each time."""
    stored = to_stored(config)
    escaped = {name: _escape_resolvers(stored[name]) for name in ("content", "context")}
    return _resolve(from_stored(stored | escaped), stored["content"])


def edited(config: Any, remove: Iterable[str] = (), changes: dict[str, Any] | None = None) -> Any:
    """A copy of a `DictConfig` with keys removed and set, even if it is a struct or read-only."""
    from omegaconf import flag_override

    config = copy.deepcopy(config)
    with flag_override(config, ["struct", "readonly", "allow_objects"], [False, False, True]):
        for name in set(remove) & set(config.keys()):
            del config[name]
        for name, value in (changes or {}).items():
            config[name] = value
    return config


def set_item(mapping: Any, key: str, value: Any) -> None:
    """Set an item of any mapping, also of a read-only `DictConfig`."""
    writable = sys.modules["omegaconf"].read_write(mapping) if is_config(mapping) else nullcontext()
    with writable:
        mapping[key] = value


def as_dict(mapping: Any) -> dict[Any, Any]:
    """Any mapping's items as a dict. In a `DictConfig`, `???` and failing interpolations stay as text."""
    if not is_config(mapping):
        return dict(mapping)
    from omegaconf import OmegaConf
    from omegaconf.errors import OmegaConfBaseException

    items: Any = OmegaConf.to_container(mapping)
    for key in items:
        with suppress(OmegaConfBaseException):
            items[key] = mapping[key]
    return dict(items)


def _root_and_keys(config: Any) -> tuple[Any, list[Any]]:
    """The outermost config, against which references resolve, and the keys from it to `config`."""
    keys: list[Any] = []
    while (parent := config._get_parent()) is not None:
        keys.insert(0, config._key())
        config = parent
    return config, keys


def _with_inserted(outer: Any, keys: list[Any], content: Any) -> Any:
    """A copy of `outer` with `content` at `keys`."""
    if not keys:
        return content
    key, *rest = keys
    if isinstance(outer, list) and key < len(outer):
        return [*outer[:key], _with_inserted(outer[key], rest, content), *outer[key + 1 :]]
    outer = outer if isinstance(outer, dict) else {}
    return outer | {key: _with_inserted(outer.get(key), rest, content)}


def _mentioned_values(root: Any, content: Any) -> Any:
    """The part of `root` whose keys the interpolations in `content` name, directly or through others."""
    names: set[str] = set()
    kept: Any = {}
    while new := _names_in([content, kept]) - names:
        names |= new
        paths = [name.split(".") for name in names]
        kept = _prune(root, {key for path in paths for key in path}, {path[-1] for path in paths})
    return kept


def _names_in(plain: Any) -> set[str]:
    """The dotted names that occur in the interpolations within `plain`."""
    if isinstance(plain, dict | list):
        return set().union(*map(_names_in, plain.values() if isinstance(plain, dict) else plain))
    return set(_DOTTED_NAME.findall(plain)) if isinstance(plain, str) and "${" in plain else set()


def _prune(plain: Any, mentioned: set[str], last_keys: set[str]) -> Any:
    """Keep the leaves whose key is `mentioned`, and the whole subtrees whose key is among `last_keys`."""
    if not isinstance(plain, dict):
        return plain
    kept = {}
    for key, child in plain.items():
        if str(key) in (last_keys if isinstance(child, dict) else mentioned):
            kept[key] = child
        elif isinstance(child, dict) and (part := _prune(child, mentioned, last_keys)):
            kept[key] = part
    return kept


def _escape_resolvers(plain: Any) -> Any:
    """Escape the resolver calls within `plain`, so that OmegaConf takes them for text."""
    if isinstance(plain, dict):
        return {key: _escape_resolvers(child) for key, child in plain.items()}
    if isinstance(plain, list):
        return [_escape_resolvers(child) for child in plain]
    if not isinstance(plain, str) or not _RESOLVER_CALL.search(plain):
        return plain
    if re.search(r"\$\{\s*oc\.(env|select)|\\", plain):  # An escape would not parse in these.
        return plain.replace("${", "{")
    return _RESOLVER_CALL.sub(r"\\", plain)


def _resolve(config: Any, plain: Any) -> Any:
    """Replace each reference in `plain`, the unresolved content of `config`, by its value."""
    from omegaconf import OmegaConf
    from omegaconf.errors import OmegaConfBaseException

    for key, written in nested.items(plain):
        if isinstance(written, dict | list):
            _resolve(config[key], written)
        elif isinstance(written, str):
            try:
                value = config[key]
                plain[key] = OmegaConf.to_container(value, resolve=True) if is_config(value) else value
            except OmegaConfBaseException:
                plain[key] = written
    return plain

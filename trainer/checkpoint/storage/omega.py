"""OmegaConf configs as plain containers. OmegaConf is optional, and only imported by those who use it."""

import copy
import re
import sys
from collections.abc import Iterable
from contextlib import nullcontext, suppress
from typing import Any

# Each `${` but those of a plain reference and of the two resolvers that only look something up.
_RESOLVER_CALL = re.compile(r"(?<!\\)(?=\$\{(?!\s*oc\.(env|select)\s*:|[^:{}]*(\$\{[^:{}]*\}[^:{}]*)*\}))")
_DOTTED_NAME = re.compile(r"[\w\-]+(?:\.[\w\-]+)*")


def is_config(value: Any) -> bool:
    """Whether `value` is a `DictConfig` or a `ListConfig`."""
    omegaconf = sys.modules.get("omegaconf")
    return omegaconf is not None and isinstance(value, omegaconf.Container)


def take_apart(config: Any) -> dict[str, Any]:
    """What `build` needs to make the config again. Nothing is resolved.

    References in a part of a larger config, such as Hydra's `cfg.model`, may point outside that part.
    So `"context"` holds the values of the larger config that they mention, and no others.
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


def build(stored: dict[str, Any]) -> Any:
    """Undo `take_apart`. No resolver runs."""
    from omegaconf import OmegaConf

    keys = stored["keys"]
    config = OmegaConf.create(
        _inserted(stored["context"], keys, stored["content"]), flags={"allow_objects": True}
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
    stored = take_apart(config)
    escaped = {name: _escape_resolvers(stored[name]) for name in ("content", "context")}
    return _resolve(build(stored | escaped), stored["content"])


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
    with sys.modules["omegaconf"].read_write(mapping) if is_config(mapping) else nullcontext():
        mapping[key] = value


def as_dict(mapping: Any) -> dict[Any, Any]:
    """The items of any mapping. Of a `DictConfig`, `???` and failing interpolations come as text."""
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


def _inserted(outer: Any, keys: list[Any], content: Any) -> Any:
    """A copy of `outer` with `content` at `keys`."""
    if not keys:
        return content
    key, *rest = keys
    if isinstance(outer, list) and key < len(outer):
        return [*outer[:key], _inserted(outer[key], rest, content), *outer[key + 1 :]]
    outer = outer if isinstance(outer, dict) else {}
    return outer | {key: _inserted(outer.get(key), rest, content)}


def _mentioned_values(root: Any, content: Any) -> Any:
    """The part of `root` whose keys the interpolations in `content` name, directly or through others."""
    names: set[str] = set()
    kept: Any = {}
    while new := _names_in([content, kept]) - names:
        names |= new
        paths = [name.split(".") for name in names]
        kept = _keep(root, {key for path in paths for key in path}, {path[-1] for path in paths})
    return kept


def _names_in(plain: Any) -> set[str]:
    if isinstance(plain, dict | list):
        return set().union(*map(_names_in, plain.values() if isinstance(plain, dict) else plain))
    return set(_DOTTED_NAME.findall(plain)) if isinstance(plain, str) and "${" in plain else set()


def _keep(plain: Any, mentioned: set[str], whole: set[str]) -> Any:
    if not isinstance(plain, dict):
        return plain
    kept = {}
    for key, child in plain.items():
        if str(key) in (whole if isinstance(child, dict) else mentioned):
            kept[key] = child
        elif isinstance(child, dict) and (part := _keep(child, mentioned, whole)):
            kept[key] = part
    return kept


def _escape_resolvers(plain: Any) -> Any:
    if isinstance(plain, dict):
        return {key: _escape_resolvers(child) for key, child in plain.items()}
    if isinstance(plain, list):
        return [_escape_resolvers(child) for child in plain]
    if not isinstance(plain, str) or not _RESOLVER_CALL.search(plain):
        return plain
    if re.search(r"\$\{\s*oc\.(env|select)|\\", plain):  # An escape among their arguments would not parse.
        return plain.replace("${", "{")
    return _RESOLVER_CALL.sub(r"\\", plain)


def _resolve(config: Any, plain: Any) -> Any:
    """Replace each reference in `plain`, the unresolved content of `config`, by its value."""
    from omegaconf import OmegaConf
    from omegaconf.errors import OmegaConfBaseException

    for key, written in list(plain.items() if isinstance(plain, dict) else enumerate(plain)):
        if isinstance(written, dict | list):
            _resolve(config[key], written)
        elif isinstance(written, str):
            try:
                value = config[key]
                plain[key] = OmegaConf.to_container(value, resolve=True) if is_config(value) else value
            except OmegaConfBaseException:
                plain[key] = written
    return plain

"""OmegaConf configs as plain containers. OmegaConf is optional, and only imported by those who use it."""

import re
import sys
from typing import Any

# The start of a call of a resolver that is not OmegaConf's own, such as Hydra's `${now:%H-%M}`.
_CUSTOM_RESOLVER = re.compile(r"(?<!\\)(?=\$\{\s*(?!oc\.)[\w.\-]+\s*:)")


def is_config(value: Any) -> bool:
    """Whether `value` is a `DictConfig` or a `ListConfig`."""
    omegaconf = sys.modules.get("omegaconf")
    return omegaconf is not None and isinstance(value, omegaconf.Container)


def with_references_resolved(config: Any) -> Any:
    """The config as dicts and lists, with references followed but no custom resolver run.

    A custom resolver may give another value each time, so its call stays as text. So do `???`
    and references that lead nowhere.
    """
    from omegaconf import OmegaConf

    root, keys = _root_and_keys(config)
    escaped = OmegaConf.create(_escape_resolvers(OmegaConf.to_container(root)), flags={"allow_objects": True})
    for key in keys:
        escaped = escaped._get_node(key)
    return _resolve(escaped, OmegaConf.to_container(config))


def _root_and_keys(config: Any) -> tuple[Any, list[Any]]:
    """The outermost config, against which references resolve, and the keys from it to `config`."""
    keys: list[Any] = []
    while (parent := config._get_parent()) is not None:
        keys.insert(0, config._key())
        config = parent
    return config, keys


def _escape_resolvers(plain: Any) -> Any:
    if isinstance(plain, dict):
        return {key: _escape_resolvers(child) for key, child in plain.items()}
    if isinstance(plain, list):
        return [_escape_resolvers(child) for child in plain]
    return _CUSTOM_RESOLVER.sub(r"\\", plain) if isinstance(plain, str) else plain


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

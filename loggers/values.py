"""Names and hyperparameters in the forms that back ends can store."""

from argparse import Namespace
from collections.abc import Mapping, Sequence
from dataclasses import is_dataclass
from enum import Enum
from typing import Any

import numpy as np
from torch import Tensor

from treadle.utils import nested
from treadle.utils.messages import describe

from .logger import Params

_MAX_INT_BITS = 1023  # Back ends store numbers as floats.


def prefixed(metrics: Mapping[str, Any], prefix: str, join: str) -> Mapping[str, Any]:
    """Put a logger's prefix before each metric's name."""
    return {f"{prefix}{join}{name}": value for name, value in metrics.items()} if prefix else metrics


def number(name: str, value: Any) -> float:
    """Convert a logged value to a float."""
    try:
        return float(value.detach() if isinstance(value, Tensor) else value)
    except (TypeError, ValueError, RuntimeError):
        raise ValueError(
            f"log_metrics expected one number for {name!r}, and received {describe(value)}."
            " Reduce it to a number, or log it through `logger.experiment`."
        ) from None


def plain_params(params: Params) -> dict[str, Any]:
    """Convert hyperparameters to dicts, lists, numbers and text."""
    plain = _plain(params)
    if not isinstance(plain, dict):
        raise TypeError(
            f"log_hyperparams expected a mapping or a Namespace, and received {describe(params)}."
        )
    return plain


def _plain(value: Any) -> Any:
    if type(value) is int and value.bit_length() > _MAX_INT_BITS:
        return hex(value)
    if value is None or type(value) in (bool, int, float):
        return value
    if type(value) is str:  # A file's name may hold surrogates, which UTF-8 cannot encode.
        return value.encode(errors="backslashreplace").decode()
    if isinstance(value, np.floating):  # `tolist` leaves a `longdouble` as it is.
        return float(value)
    if isinstance(value, Enum):
        return value.name
    if isinstance(value, Tensor | np.ndarray | np.generic):
        try:
            return _plain(value.tolist()) if np.prod(value.shape) <= 100 else describe(value)
        except (RuntimeError, ValueError):  # Sparse, quantized, nested and meta tensors give no list.
            return "a tensor"
    if isinstance(value, Namespace):
        return _plain(vars(value))
    if hasattr(value, "__name__"):  # A class or a function, whose `str` may hold an address.
        return str(value.__name__)
    if isinstance(value, Mapping) or is_dataclass(value):
        return {str(key): _plain(child) for key, child in nested.items(value)}
    if isinstance(value, Sequence) and not isinstance(value, str | bytes | range):
        return [_plain(child) for child in value]
    return _plain(str.__str__(str(value)))


def flat_params(params: Mapping[str, Any], parent: str = "") -> dict[str, Any]:
    """Flatten nested dicts into one, with keys such as `optimizer/lr`."""
    flat = {}
    for key, value in params.items():
        if isinstance(value, dict) and value:
            flat.update(flat_params(value, f"{parent}{key}/"))
        else:
            flat[parent + key] = value
    return flat

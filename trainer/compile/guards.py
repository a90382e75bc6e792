"""Reading Dynamo's guards: to refuse early, to name what has changed, and to cover what they leave out.

A guard is one check of Python state, such as `self.beta == 0.5`. A graph runs only while all of its hold.
"""

import inspect
import os
import random
import re
from collections import OrderedDict
from collections.abc import Callable, Sequence
from operator import call
from types import FunctionType, ModuleType
from typing import Any

from torch import Tensor, nn

from .private import Guard
from .refusal import TO_A_BUFFER, Uncaptured, is_installed, refusal

Summaries = dict[str, tuple[object, str]]
_COUNTERS = re.compile(r"progress\.(batch_idx|global_step|total_batches)$")
_LIBRARIES = ("torch", "treadle", "builtins")
_WORDS_TO_OMIT = ("G", "call", "function", "dict", "type", "_modules", "_parameters", "_buffers")


def check_guards(guards: Sequence[Guard]) -> None:
    """Raise if the step read something that differs at every step, or that Dynamo would get wrong."""
    for source, value, kind, stack in guards:
        if kind != "TYPE_MATCH" and (counter := _COUNTERS.search(source)):
            raise refusal(f"training_step uses {counter[1]}, which changes at every step", TO_A_BUFFER, stack)
        if isinstance(value, random.Random):
            raise refusal("training_step draws from random", "Draw with torch.rand and its like", stack)
        if re.match(r"batch[\[.]", source) and kind != "TYPE_MATCH" and type(value) in (int, float, str):
            raise Uncaptured(f"the graph would hold {source}, a Python value of one batch", stack)
        if re.search(r"\._global_\w+_hooks$", source) and value:
            raise Uncaptured("a global module hook would run on the graph too")
        # What libraries cache are answers that never change, such as whether a package is there.
        if hasattr(type(value), "cache_info") and not is_installed(inspect.getfile(inspect.unwrap(value))):
            raise Uncaptured("Dynamo would skip the cache of a function", stack)


def summarize(guards: Sequence[Guard]) -> Summaries:
    """By the name that the user knows, a summary of each guarded value and where the step read it."""
    return {_readable(source): (_summary(value), stack) for source, value, _, stack in guards}


def difference(before: Summaries, now: Summaries) -> str:
    """The name of something that differs between two captures."""
    changed = [name for name in now if name in before and now[name][0] != before[name][0]]
    return min(filter(None, changed or now.keys() - before.keys()), key=len, default="Python state")


def _readable(source: str) -> str:
    """Turns Dynamo's `call.function.__self__._modules['body'].p` into `body.p`."""
    words = re.findall(r"\w+", source)
    return ".".join(word for word in words if word not in _WORDS_TO_OMIT and not re.match(r"_[_\d]", word))


def _summary(value: object) -> object:
    if isinstance(value, Tensor):
        return value.requires_grad, value.dtype
    if isinstance(value, int | float | str | FunctionType):
        return value
    return len(value) if isinstance(value, list | tuple | dict | set) else type(value)


class ExtraGuards:
    """Checks what Dynamo assumes without a guard, for the objects that its guards mention.

    That is: no method is replaced on its class, no missing attribute appears, no `OrderedDict` changes its
    keys or their order, and `os.getenv` keeps its answers.
    """

    def __init__(self) -> None:
        self._names: dict[tuple[int, str], str] = {}
        self._readers: list[Callable[[Any], object]] = []
        self._arguments: list[object] = []
        self._values: list[object] = []

    def add(self, guards: Sequence[Guard]) -> None:
        """Watch the objects of a new capture too."""
        for source, value, kind, _ in guards:
            name = _readable(source) or "the module"
            if value is os.getenv or value is os.environ:
                self._watch(os.environ, "an environment variable", dict, os.environ)
            elif isinstance(value, OrderedDict) and kind != "EMPTY_NN_MODULE_HOOKS_DICT":
                self._watch(value, name, tuple, value)
            elif hasattr(value, "__dict__") and (isinstance(value, nn.Module) or _is_users(value)):
                self._watch(value, f"an attribute of {name}", len, vars(value))
            for cls in (value if isinstance(value, type) else type(value)).__mro__:
                if _is_users(cls):
                    self._watch(cls, f"an attribute of {cls.__name__}", len, vars(cls))
                for key in vars(cls) if _is_users(cls) else ["forward"]:
                    if isinstance(vars(cls).get(key), FunctionType | staticmethod | classmethod):
                        self._watch(cls, f"{cls.__name__}.{key}", vars(cls).get, key)

    def _watch(self, owner: object, name: str, read: Callable[[Any], object], argument: object) -> None:
        if (id(owner), name) not in self._names:
            self._names[id(owner), name] = name
            self._readers.append(read)
            self._arguments.append(argument)
            self._values.append(read(argument))

    def change(self) -> str | None:
        """The name of something that is no longer as it was, or `None`."""
        if (values := list(map(call, self._readers, self._arguments))) == self._values:
            return None
        rows = zip(self._names.values(), values, self._values, strict=True)
        return next(name for name, now, then in rows if now != then)


def _is_users(value: object) -> bool:
    home = value.__name__ if isinstance(value, ModuleType) else getattr(value, "__module__", None)
    return str(home).partition(".")[0] not in _LIBRARIES

"""Holding back what a step logs, so that the bookkeeping stays outside its graph."""

from typing import Any

from torch import Tensor

from ..core.module import Module

# The arguments of `LogBuffer.record`: name, value, batch size and options.
Logged = tuple[str, Any, Any, tuple[Any, ...]]


class HeldLogs:
    """Inside `with`, `Module.log` only appends its arguments to the list that this yields."""

    def __init__(self, module: Module) -> None:
        self._namespaces = [vars(child) for child in module.modules() if isinstance(child, Module)]
        self._held: list[Logged] = []

    def _hold(self, name: str, value: Any, batch_size: Any, options: tuple[Any, ...]) -> None:
        self._held.append((name, value.detach() if isinstance(value, Tensor) else value, batch_size, options))

    def take(self) -> list[Logged]:
        """Remove what is held, and return it."""
        taken = list(self._held)
        self._held.clear()
        return taken

    def __enter__(self) -> list[Logged]:
        self._record, self._held = self._namespaces[0]["_record"], []
        for namespace in self._namespaces:
            namespace["_record"] = self._hold
        return self._held

    def __exit__(self, *exception: object) -> None:
        self._held = []
        for namespace in self._namespaces:
            namespace["_record"] = self._record

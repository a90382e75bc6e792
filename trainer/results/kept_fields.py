"""`Trainer(keep_outputs=[...])`: which fields of the steps' outputs are kept."""

from collections.abc import Collection, Sequence
from copy import copy
from dataclasses import is_dataclass
from typing import Any, Self

from ..state import Stage
from ..utils import nested
from ..utils.errors import bad_input
from ..utils.messages import did_you_mean

_ALWAYS_KEPT = ("loss", "loss_weight")  # `StepResult.loss` and `EpochResult.mean` read them.
_MOST_NAMES_SEEN = 1000


class KeptFields:
    """Picks the named fields from outputs. A Trainer has one, since each stage may return other fields."""

    def __init__(self, names: Sequence[str]) -> None:
        self.names = list(names)
        self._kept = {*names, *_ALWAYS_KEPT}
        self._parents = {name[:at] for name in names for at, char in enumerate(name) if char == "."}
        self._missing = set(names).difference(_ALWAYS_KEPT)
        self._seen: dict[str, None] = {}
        self._stages_seen: set[Stage] = set()
        self._is_for_predictions = False

    def for_predictions(self) -> Self:
        """A copy that keeps an output whole if none of its fields is named. Both note the same names as seen.

        A list that was written for training would otherwise leave nothing of a prediction.
        """
        fields = copy(self)
        fields._is_for_predictions = True
        return fields

    def flatten(self, output: Any, leaves: list[Any], prefix: str = "") -> nested.Structure:
        """`nested.flatten` for the kept fields. The others leave a dict, and are `None` in a class."""
        cls: type = type(output)
        kind = nested.kind_of(cls)
        if kind != "mapping" and not nested.field_names(cls):
            return nested.flatten(output, leaves)
        keeps_all = self._is_for_predictions and not prefix and not self._names_a_field_of(output)
        keys, children = [], []
        for key, value in nested.items(output):
            name = f"{prefix}{key}"
            if self._missing:
                self._note(name)
            if keeps_all or name in self._kept:
                children.append(nested.flatten(value, leaves))
            elif name in self._parents:
                children.append(self.flatten(value, leaves, f"{name}."))
            elif kind == "mapping" and not is_dataclass(cls):
                continue
            else:
                children.append(nested.flatten(None, leaves))
            keys.append(key)
        return cls, None if kind == "sequence" else tuple(keys), tuple(children)

    def _names_a_field_of(self, output: Any) -> bool:
        return any(str(key) in self.names or str(key) in self._parents for key, _ in nested.items(output))

    def _note(self, name: str) -> None:
        self._missing.discard(name)
        if name in self._kept:
            self._missing -= {inner for inner in self._missing if inner.startswith(f"{name}.")}
        if len(self._seen) < _MOST_NAMES_SEEN:
            self._seen[name] = None

    def check(self, stage: Stage, stages_of_run: Collection[Stage]) -> None:
        """Note that a stage has returned an output. Once all have, raise for a name that none had."""
        self._stages_seen.add(Stage.VALIDATING if stage is Stage.SANITY_CHECKING else stage)
        if self._missing and self._seen and self._stages_seen.issuperset(stages_of_run):
            name = min(self._missing)
            raise bad_input(
                ValueError(
                    f"keep_outputs names {name!r}, but the steps' outputs have only the fields "
                    f"{list(self._seen)[:20]}.{did_you_mean(name, self._seen)} If only some batches have "
                    "this field, return None for it in the others. If the list is meant for another stage, "
                    "set keep_outputs to None for this run."
                )
            )

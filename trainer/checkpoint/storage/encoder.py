"""Encoding the checkpoints of one Trainer."""

from collections import deque
from collections.abc import Callable
from typing import Any

from torch import Tensor

from ...utils.messages import notice
from . import pickling
from .serialize import Encoder, Place, describe_place

_LARGE_BYTES = 2**20
_HYPERPARAMETER_KEYS = ("hyper_parameters", "datamodule_hyper_parameters")
# What a resume gives to `placeholders.restore`. Any other key is read by `on_load_checkpoint` at most.
_RESTORED_KEYS = ("state_dict", "optimizer_states", "lr_schedulers", "callbacks", "datamodule", "loop")


class CheckpointEncoder(Encoder):
    """Says once what a load will need for each object, and pickles a large hyperparameter only once."""

    def __init__(self) -> None:
        super().__init__()
        self._announced: set[tuple[Any, ...]] = set()
        self._large: dict[Place, tuple[Any, object, pickling.Pickled]] = {}

    def encode(self, checkpoint: dict[str, Any], tensor: Callable[[Tensor], Any]) -> Any:
        """As `portable.encode`."""
        return self.run(checkpoint, "checkpoint", tensor)

    def dump(self, value: Any, place: Place, has_state: bool) -> pickling.Pickled:
        """Reuse the pickle of a large hyperparameter until one of its attributes is replaced or resized."""
        if has_state or place[1] not in _HYPERPARAMETER_KEYS:
            return pickling.dump(value)
        outline = _outline(value)
        if (known := self._large.pop(place, None)) and known[0] is value and known[1] == outline:
            pickled = known[2]
        else:
            pickled = pickling.dump(value)
        if len(pickled.data) >= _LARGE_BYTES:
            self._large[place] = (value, outline, pickled)
        return pickled

    def stored_object(self, value: Any, place: Place, record: dict[str, Any]) -> None:
        """Print what a load will need, once for each hyperparameter and each type under any other key."""
        is_hyperparameter = place[1] in _HYPERPARAMETER_KEYS
        key = place[1:3] if is_hyperparameter else (place[1], record["name"])
        topic = (*key, "problem" in record)
        if "plain" in record or topic in self._announced:
            return
        self._announced.add(topic)
        if is_hyperparameter:
            notice(_about_hyperparameter(place, record))
        elif consequence := _consequence(value, place, record):
            notice(f"{describe_place(place)} holds {record['name']}, {consequence}")


def _about_hyperparameter(place: Place, record: dict[str, Any]) -> str:
    name = place[2] if len(place) > 2 else ""
    if "problem" in record:
        needs = f"cannot be pickled ({record['problem']}), so load_from_checkpoint will ask for it"
    else:
        needs = "is pickled, so load_from_checkpoint will need weights_only=False or a value for it"
    return f"The hyperparameter {name!r} {needs}. save_hyperparameters(ignore={name!r}) leaves it out."


def _consequence(value: Any, place: Place, record: dict[str, Any]) -> str | None:
    is_restored = place[1] in _RESTORED_KEYS
    is_code = pickling.is_code(value) and not record.get("arrays")
    if "state" in record or (is_restored and is_code):
        return None
    if "problem" in record:
        return f"which cannot be pickled ({record['problem']}) and is left out of checkpoints."
    condition = "" if is_restored else " if on_load_checkpoint reads it"
    return f"which is stored as a pickle. A resume will need weights_only=False{condition}."


def _outline(value: Any, depth: int = 3) -> object:
    """A cheap summary that changes when an attribute is assigned, or a container grows or shrinks."""
    if isinstance(value, bool | int | float | str):
        return value
    length = len(value) if isinstance(value, list | dict | set | deque) else None
    attributes = getattr(value, "__dict__", {}) if depth and not isinstance(value, type) else {}
    return id(value), length, {name: _outline(child, depth - 1) for name, child in attributes.items()}

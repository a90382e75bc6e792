"""The file that `ckpt_path` means."""

import os

from treadle.callbacks import ModelCheckpoint

from ..checkpoint import Checkpoint
from ..notices import notice
from ..state import Entry
from ..storage import files
from ..storage.reading import LAST, find_last, is_later, read_checkpoint
from .equipment import Equipment


def find_checkpoint(ckpt_path: files.PathLike, equipment: Equipment) -> str | None:
    """The file that `ckpt_path` means, or `None` if a fit is to start afresh."""
    if ckpt_path not in ("last", "best"):
        return os.fspath(ckpt_path)
    savers = [callback for callback in equipment.callbacks if isinstance(callback, ModelCheckpoint)]
    if ckpt_path == "best" and savers and savers[0].best_model_path:
        return savers[0].best_model_path
    folders = [saver.dirpath for saver in savers if saver.dirpath]
    if not folders or any(not saver.dirpath and saver.save_last is not False for saver in savers):
        folders += [equipment.root_dir, *filter(None, (logger.root_dir for logger in equipment.loggers))]
    last = find_last(folders)
    if last is None and ckpt_path == "last" and equipment.state.fn is Entry.FITTING:
        notice(f"There is no {LAST} under {folders[0]}, so training starts afresh.")
        return None
    found = _best_beside(last, savers) if last and ckpt_path == "best" else last
    if found is None:
        raise FileNotFoundError(
            f'ckpt_path="{ckpt_path}" found no checkpoint under {folders[0]}. Give a path, or fit first, '
            "with a ModelCheckpoint that does not have save_last=False."
        )
    return found


def _best_beside(last: str, savers: list[ModelCheckpoint]) -> str | None:
    """The best file of the run that wrote `last`, whose folder may have moved since."""
    states = read_checkpoint(last, map_location="meta").get("callbacks", {})
    keys = [saver.state_key for saver in savers[:1] if saver.state_key in states] or list(states)
    for state in (states[key] for key in keys if states[key].get("best_model_path")):
        moved = os.path.dirname(last) + state["best_model_path"].removeprefix(state["dirpath"])
        return next(filter(files.exists, (moved, state["best_model_path"])), None)
    return None


def is_outdated_copy(checkpoint: Checkpoint, path: str) -> bool:
    """Whether the run that wrote this `last.ckpt` went on after it was copied."""
    states = [state for state in checkpoint.get("callbacks", {}).values() if "best_k_models" in state]
    lasts = {os.path.join(state["dirpath"], LAST) for state in states if state["dirpath"]}
    return files.resolve(path) not in lasts and any(is_later(one, checkpoint["global_step"]) for one in lasts)

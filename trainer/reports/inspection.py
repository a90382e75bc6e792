"""`treadle inspect`: describes a checkpoint without loading its tensors."""

import re
from collections import Counter
from typing import Any

from torch import Tensor

from ..checkpoint.resume.state import Checkpoint
from ..checkpoint.runs.identity import RunRecord
from ..checkpoint.storage import FORMAT_KEY, SHARDS_KEY
from ..checkpoint.storage.frozen import FROZEN_KEY
from ..checkpoint.storage.reading import skim_checkpoint
from ..optimization.checkpointing.settings import SETTINGS_KEY
from ..timing import TimeSpent
from ..utils import nested
from .run_settings import experiment_settings, optimizer_settings
from .summary import Best, RunSummary, timestamp

# Treadle's and Lightning's ModelCheckpoint spell their monitor in their `state_key`.
_MONITOR_IN_KEY = re.compile(r"'monitor': '(.*?)', 'mode': '(min|max)'")


def describe_checkpoint(path: str, weights_only: bool = True) -> dict[str, Any]:
    """What a checkpoint holds, as plain values by section. Entries that do not apply are left out."""
    checkpoint = skim_checkpoint(path, weights_only)
    summary = summary_in(checkpoint)
    is_treadles = FORMAT_KEY in checkpoint
    ranks = checkpoint.get("loop", ()) if is_treadles else ()
    file = {
        "path": path,
        "written by": "Treadle" if is_treadles else _other_writer(checkpoint),
        "saved at": summary.updated_at or None,
        "resumable": "optimizer_states" in checkpoint,
        "shards": checkpoint.get(SHARDS_KEY),
    }
    run = {
        "id": summary.id if is_treadles else None,
        "parent": summary.parent_checkpoint,
        "epoch": summary.epoch,
        "global step": summary.global_step,
        "ranks": len(ranks) or None,
        "callbacks": ", ".join(key.partition("{")[0] for key in checkpoint.get("callbacks", ())) or None,
    }
    weights = _describe_tensors(checkpoint["state_dict"])
    weights["frozen tensors left out"] = len(checkpoint.get(FROZEN_KEY, ())) or None
    best = vars(summary.best) if summary.best else {}
    sections = {
        "file": file,
        "run": run,
        "weights": weights,
        "optimizer state": _describe_tensors(checkpoint.get("optimizer_states")),
        "best": best,
        "metrics": summary.last_metrics,
    }
    described = {
        title: {name: value for name, value in entries.items() if value is not None}
        for title, entries in sections.items()
    }
    described["settings"] = summary.settings
    return {title: entries for title, entries in described.items() if entries}


def summary_in(checkpoint: Checkpoint) -> RunSummary:
    """As much of a run's summary as one of its checkpoints tells. Lightning's and older ones tell less."""
    record = RunRecord.of_checkpoint(checkpoint, callbacks=())
    saved_at = timestamp(record.saved_at) if record.saved_at else ""
    settings = experiment_settings(record.experiment)
    if SETTINGS_KEY in checkpoint:
        settings |= optimizer_settings(checkpoint[SETTINGS_KEY])
    elif groups := next(
        (state.get("param_groups") for state in checkpoint.get("optimizer_states", ())), None
    ):
        rate = groups[0].get("initial_lr", groups[0].get("lr"))
        settings |= {"optimizer.lr": rate} if isinstance(rate, float) else {}
    ranks = checkpoint.get("loop") if FORMAT_KEY in checkpoint else None
    latest = ranks[0]["metric_tracker"]["latest"] if ranks else {}
    return RunSummary(
        id=record.id,
        status="unknown",
        started_at=saved_at,
        updated_at=saved_at,
        settings=settings,
        parent_id=record.parent_id,
        parent_checkpoint=record.parent_path,
        epoch=checkpoint.get("epoch", 0),
        global_step=checkpoint.get("global_step", 0),
        best=_best_in(checkpoint),
        last_metrics={name: value for name, (value, _) in latest.items()},
        time=TimeSpent(step=ranks[0]["fit_state"]["earlier_seconds"] if ranks else 0),
    )


def _best_in(checkpoint: Checkpoint) -> Best | None:
    for key, state in checkpoint.get("callbacks", {}).items():
        if (named := _MONITOR_IN_KEY.search(key)) and "best_model_path" in state:
            score = state.get("best_model_score")  # Lightning's is a tensor, which is not read from a URL.
            known = None if score is None or getattr(score, "is_meta", False) else float(score)
            return Best(named[1], named[2], known, state["best_model_path"] or None)
    return None


def _other_writer(checkpoint: Checkpoint) -> str:
    version = checkpoint.get("pytorch-lightning_version")
    return f"Lightning {version}" if version else "another program"


def _describe_tensors(state: Any) -> dict[str, Any]:
    tensors = [leaf for leaf in nested.leaves_of(state) if isinstance(leaf, Tensor)]
    if not tensors:
        return {}
    dtypes = Counter(str(tensor.dtype).removeprefix("torch.") for tensor in tensors)
    return {
        "tensors": len(tensors),
        "elements": sum(tensor.numel() for tensor in tensors),
        "bytes": sum(tensor.numel() * tensor.element_size() for tensor in tensors),
        "dtypes": ", ".join(dtype for dtype, _ in dtypes.most_common()),
    }

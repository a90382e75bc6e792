"""Loaded into every process of a quick-start, so that the scripts themselves need no change.

It notes whose loop runs the first backward pass. With UNFUSED set, it passes `fused=False` to Adam and AdamW,
as docs/porting.md says for a comparison. Most libraries give their users no way to pass that.
"""

import os
import traceback

import torch

if os.environ.get("UNFUSED"):
    for optimizer in (torch.optim.Adam, torch.optim.AdamW):
        optimizer.__init__.__kwdefaults__["fused"] = False

_backward = torch.Tensor.backward


def _first_backward(*args, **kwargs):
    torch.Tensor.backward = _backward
    modules = [frame.f_globals["__name__"] for frame, _ in traceback.walk_stack(None)]
    with open(os.environ["LOOPS_FILE"], "a") as file:
        print(
            "treadle" if any(name.startswith("treadle.loops") for name in modules) else "lightning", file=file
        )
    return _backward(*args, **kwargs)


torch.Tensor.backward = _first_backward

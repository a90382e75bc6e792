"""Hints count also where their names are imported only for type checkers."""

from pathlib import Path

import pytest
import torch

import treadle

MODULE = """
from __future__ import annotations
from typing import TYPE_CHECKING
import treadle
if TYPE_CHECKING:
    import pathlib
    from not_installed import Thing
    from torch.nn import Module as Backbone
    from treadle.config import OptimizerCallable

class Net(treadle.Module):
    def __init__(self, body: Backbone, root: pathlib.Path, make: OptimizerCallable, thing: Thing):
        super().__init__()
        self.body, self.root, self.make, self.thing = body, root, make, thing
"""
CONFIG = """
model:
  class_path: lazily_hinted.Net
  init_args:
    body: {class_path: torch.nn.PReLU}
    root: data
    make: {class_path: torch.optim.SGD, init_args: {lr: 0.5}}
    thing: [1]
"""


def test_such_hints_convert_and_check_values():
    Path("lazily_hinted.py").write_text(MODULE)
    Path("run.yaml").write_text(CONFIG)
    model = treadle.load_config("run.yaml").model
    optimizer = model.make(model.parameters())
    assert (type(optimizer), optimizer.defaults["lr"]) == (torch.optim.SGD, 0.5)
    assert (type(model.body), model.root, model.thing) == (torch.nn.PReLU, Path("data"), [1])
    with pytest.raises(treadle.config.ConfigError, match="body"):
        treadle.load_config("run.yaml", {"model.body": 3})

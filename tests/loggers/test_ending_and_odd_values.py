"""Logging must neither fail a run for a hyperparameter nor keep a run from obeying a signal."""

import signal
import time

import numpy as np
import pytest
import torch
import yaml
from toys import trainer

import treadle
from treadle.loggers import CSVLogger, TensorBoardLogger, sender


class Line(treadle.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(()))

    def training_step(self, batch):
        return self.weight * batch

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def test_any_hyperparameter_is_logged(tmp_path):
    values = {
        "seed": 2**20000,
        "file": "a\udc80",
        "rate": np.longdouble(0.5),
        "graph": torch.eye(2).to_sparse(),
        "template": torch.empty(2, device="meta"),
    }
    logger = TensorBoardLogger(tmp_path)
    logger.log_hyperparams(values)
    logger.finalize("success")
    logged = yaml.safe_load(next(tmp_path.rglob("hparams.yaml")).read_text())
    assert list(logged.values()) == [hex(2**20000), "a\\udc80", 0.5, "a tensor", "a tensor"]


def test_a_signal_ends_the_wait_for_a_tracker(tmp_path, monkeypatch):
    monkeypatch.setattr(sender, "FIRST_PAUSE", 0.01)

    def refuse(kind, items):
        raise OSError("down")

    class Unreachable(CSVLogger):
        def finalize(self, status):
            queue = sender.Sender("it", refuse, lambda error: True)
            queue.submit("point")
            signal.raise_signal(signal.SIGTERM)
            queue.wait_out_outage(status)
            queue.close(1)

    began = time.monotonic()
    with pytest.raises(SystemExit):
        trainer(max_epochs=1, logger=Unreachable(tmp_path)).fit(Line(), [torch.ones(())])
    assert time.monotonic() - began < sender.SHORT_OUTAGE
    assert not sender.SIGNALLED.is_set()

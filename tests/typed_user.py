"""A user's file. `make lint` checks it with strict mypy, which must know its output type throughout."""

from dataclasses import dataclass
from typing import assert_type

import torch

import treadle


@dataclass
class Out:
    loss: torch.Tensor
    predictions: torch.Tensor


class Model(treadle.Module):
    def training_step(self, batch: torch.Tensor, batch_idx: int) -> Out:
        self.log("mean", batch.mean(), on_epoch=True)
        return Out(batch.sum(), batch)

    def validation_step(self, batch: torch.Tensor) -> dict[str, float]:
        return {"size": len(batch)}

    def predict_step(self, batch: torch.Tensor) -> torch.Tensor:
        return batch

    def training_epoch_end(self, result: treadle.EpochResult[Out]) -> None:
        assert_type(result.select(optimizer_idx=0).steps[0].output.predictions, torch.Tensor)


def main(data: list[torch.Tensor]) -> None:
    trainer = treadle.Trainer(max_epochs=1)
    run = trainer.fit(Model(), data, data)
    assert_type(run.last_epoch, treadle.EpochResult[Out])
    assert_type([step.output for step in run.last_epoch], list[Out])
    assert_type(run.last_validation, treadle.EpochResult[dict[str, float]] | None)
    assert_type(trainer.predict(Model(), data), treadle.EpochResult[torch.Tensor])
    assert_type(run.metrics["mean"], float)

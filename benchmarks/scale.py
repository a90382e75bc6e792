"""An epoch of a million steps: the time and memory per step, and the time to read its result."""

import time

import psutil
import torch
from contenders import out_of_sight

import treadle

STEPS, PARTS = 1_000_000, 10


class Tiny(treadle.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(2))
        self.marks = []

    def training_step(self, batch, batch_idx):
        if batch_idx % (STEPS // PARTS) == 0:
            self.mark()
        loss = self.weight.dot(batch)
        self.log("loss", loss, on_epoch=True)
        return loss

    def mark(self):
        self.marks.append((time.process_time(), psutil.Process().memory_info().rss))

    on_train_epoch_end = mark

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1e-9)


def main():
    model = Tiny()
    with out_of_sight():
        result = (
            treadle.Trainer(max_epochs=1, accelerator="cpu").fit(model, [torch.ones(2)] * STEPS).last_epoch
        )
    seconds, resident = zip(*model.marks, strict=True)
    per_step = [(seconds[part + 1] - seconds[part]) / (STEPS // PARTS) * 1e6 for part in range(PARTS)]
    print("µs of CPU time a step, in each tenth of the epoch:", " ".join(f"{part:.0f}" for part in per_step))
    print(
        f"Resident memory grew by {(resident[-2] - resident[1]) / (STEPS * (PARTS - 2) / PARTS):.0f} bytes a "
        "step.\n"
    )
    print("| Reading a million steps | ms |\n|---|--:|")
    readings = {
        'stack("loss")': lambda: result.stack("loss"),
        'cat("loss")': lambda: result.cat("loss"),
        'padded("loss")': lambda: result.padded("loss"),
        'mean("loss")': lambda: result.mean("loss"),
        "select(optimizer_idx=0)": lambda: result.select(optimizer_idx=0),
        "[step.loss for step in steps[:10_000]]": lambda: [step.loss for step in result.steps[:10_000]],
    }
    for name, read in readings.items():
        began = time.perf_counter()
        read()
        print(f"| `{name}` | {(time.perf_counter() - began) * 1e3:,.0f} |")


if __name__ == "__main__":
    main()

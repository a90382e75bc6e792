"""A module that only looks at its batches."""

import torch

import treadle

BARE = {
    "logger": False,
    "enable_checkpointing": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
    "num_sanity_val_steps": 0,
}


class Reader(treadle.Module):
    def __init__(self, look=lambda batch: batch):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))
        self.look, self.seen, self.validations = look, [], 0

    def training_step(self, batch):
        self.seen.append(self.look(batch))
        return -self.weight

    def validation_step(self, batch):
        self.validations += 1

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1)


def batches_of(loader, look=lambda batch: batch, ckpt_path=None, **options):
    """What `look` makes of each batch of a fit."""
    module = Reader(look)
    treadle.Trainer(**BARE | {"max_epochs": 1} | options).fit(module, loader, ckpt_path=ckpt_path)
    return module.seen

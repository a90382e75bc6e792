"""A small model, its data, and the hand-written loop that compiled fits are compared with."""

import torch
from torch import nn

import treadle

QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
QUIET |= {"enable_model_summary": False, "devices": 1}


def batches(sizes=(8, 8, 8, 5)):
    generator = torch.Generator().manual_seed(1)
    return [
        (torch.randn(size, 6, generator=generator), torch.randint(3, (size,), generator=generator))
        for size in sizes
    ]


def adam(module):
    return torch.optim.Adam(module.parameters(), lr=0.01)


class Net(treadle.Module):
    """It has batch norm and dropout. `optimize` gives an optimizer, or one with a scheduler for each step."""

    def __init__(self, optimize=adam):
        super().__init__()
        torch.manual_seed(0)
        self.body = nn.Sequential(
            nn.Linear(6, 16, bias=False), nn.BatchNorm1d(16), nn.Tanh(), nn.Dropout(0.25)
        )
        self.head = nn.Linear(16, 3)
        self.optimize = optimize

    def forward(self, x):
        return self.head(self.body(x))

    def loss(self, batch):
        return nn.functional.cross_entropy(self(batch[0]), batch[1])

    def training_step(self, batch, batch_idx):
        return self.loss(batch)

    def configure_optimizers(self):
        made = self.optimize(self)
        if isinstance(made, tuple):
            return {"optimizer": made[0], "lr_scheduler": {"scheduler": made[1], "interval": "step"}}
        return made


def fit(module, data=None, validation=None, *, compile="static", device="cpu", ckpt_path=None, **options):
    trainer = treadle.Trainer(compile=compile, accelerator=device, **(QUIET | {"max_epochs": 2} | options))
    torch.manual_seed(5)
    return trainer, trainer.fit(module, batches() if data is None else data, validation, ckpt_path=ckpt_path)


def by_hand(module, data=None, *, epochs=2, device="cpu", clip=None, before_epoch=None):
    """Train with `module.loss`, and return the optimizer and the losses."""
    made = module.to(device).optimize(module)
    optimizer, scheduler = made if isinstance(made, tuple) else (made, None)
    torch.manual_seed(5)
    losses = []
    for epoch in range(epochs):
        if before_epoch:
            before_epoch(module, epoch)
        for batch in batches() if data is None else data:
            optimizer.zero_grad()
            loss = module.loss([tensor.to(device) for tensor in batch])
            loss.backward()
            if clip:
                clip(module.parameters())
            optimizer.step()
            if scheduler:
                scheduler.step()
            losses.append(loss.item())
    return optimizer, torch.tensor(losses)


def assert_alike(found, expected, tolerance=2e-5):
    found, expected = (v.state_dict() if isinstance(v, nn.Module) else v for v in (found, expected))
    torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance, check_device=False)

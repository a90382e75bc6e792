"""On several ranks, too, a start hook that a resume runs again has its effects once."""

import torch
from distributed.ranks import on_ranks
from distributed.toys import Net, assert_same, loader, make_trainer

from treadle.callbacks import ModelCheckpoint


class Shrinks(Net):
    def on_train_epoch_start(self):
        self.loss(torch.stack(list(loader(4).dataset)).to(self.device))  # FSDP gathers the parameters for it.
        self.factor = torch.rand(()).item()

    def on_train_start(self):
        for parameter in self.parameters():
            parameter.detach().mul_(0.5)

    def training_step(self, batch, batch_idx):
        return self.loss(batch) * self.factor


def fit(strategy, folder, **options):
    saver, model = ModelCheckpoint(f"{strategy}/{folder}"), Shrinks(optimizer=torch.optim.AdamW)
    trainer = make_trainer(
        strategy=strategy, max_epochs=2, enable_checkpointing=True, callbacks=[saver], **options
    )
    trainer.fit(model, loader(24, shuffle=True), ckpt_path="last")
    return model


@on_ranks(2)
def test_a_resume_equals_no_stop(size):
    for strategy in ("ddp", "fsdp"):
        fit(strategy, "stopped", max_steps=4)
        assert_same(fit(strategy, "stopped"), fit(strategy, "unbroken"), rtol=0, atol=0)

"""chemprop: a message-passing network that regresses a property of small molecules."""

import numpy as np
import torch
from chemprop import data, models, nn
from lightning import pytorch as pl
from lightning.pytorch.callbacks import ModelCheckpoint

pl.seed_everything(0)
smiles = ["C" * length + group for length in range(1, 11) for group in ("", "O", "N", "Cl", "C(=O)O")]
points = [data.MoleculeDatapoint.from_smi(text, np.array([len(text) / 3.0])) for text in smiles]
train, val, test = (data.MoleculeDataset(part) for part in (points[:36], points[36:43], points[43:]))
scaler = train.normalize_targets()
val.normalize_targets(scaler)

head = nn.RegressionFFN(
    input_dim=16, hidden_dim=16, output_transform=nn.UnscaleTransform.from_standard_scaler(scaler)
)
model = models.MPNN(
    nn.BondMessagePassing(d_h=16), nn.MeanAggregation(), head, True, [nn.metrics.RMSE(), nn.metrics.MAE()]
)
checkpointing = ModelCheckpoint("checkpoints", "best-{epoch}-{val_loss:.2f}", "val_loss", save_last=True)
trainer = pl.Trainer(logger=False, accelerator="cpu", max_epochs=4, callbacks=[checkpointing])
trainer.fit(model, data.build_dataloader(train, 12), data.build_dataloader(val, shuffle=False))

test_loader = data.build_dataloader(test, shuffle=False)
scores = trainer.test(dataloaders=test_loader, weights_only=False)
best = models.MPNN.load_from_checkpoint(checkpointing.best_model_path)
models.save_model("model.pt", best)
outcome = {
    "weights": model.state_dict(),
    "scores": scores,
    "predictions": torch.cat(trainer.predict(models.load_model("model.pt"), test_loader)),
    "steps": trainer.global_step,
}
torch.save(outcome, "outcome.pt")

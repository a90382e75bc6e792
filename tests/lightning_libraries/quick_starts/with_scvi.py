"""scvi-tools: scVI, which stops early after a warm-up and reloads its best checkpoint, and then scANVI."""

import anndata
import numpy as np
import scvi
import torch
from scvi.train import SaveCheckpoint

scvi.settings.seed = 0
cells = anndata.AnnData(np.random.poisson(3, (200, 30)).astype(np.float32))
cells.obs["batch"] = np.random.choice(["a", "b"], 200)
cells.obs["kind"] = np.random.choice(["T", "B", "unknown"], 200)
scvi.model.SCVI.setup_anndata(cells, batch_key="batch")

model = scvi.model.SCVI(cells, n_hidden=16, n_latent=4)
checkpointing = SaveCheckpoint("checkpoints", monitor="elbo_validation", load_best_on_end=True)
model.train(
    max_epochs=30,
    accelerator="cpu",
    batch_size=64,
    callbacks=[checkpointing],
    early_stopping=True,
    early_stopping_warmup_epochs=4,
    early_stopping_patience=2,
    early_stopping_min_delta=1e6,  # No epoch improves by this much, so only the warm-up delays the stop.
)
model.save("saved")

scvi.settings.seed = 1
labelled = scvi.model.SCANVI.from_scvi_model(model, labels_key="kind", unlabeled_category="unknown")
labelled.train(max_epochs=2, accelerator="cpu")

outcome = {
    "weights": model.module.state_dict(),
    "latent": torch.tensor(scvi.model.SCVI.load("saved", cells).get_latent_representation()),
    "best": torch.tensor(
        scvi.model.SCVI.load(checkpointing.best_model_path, cells).get_latent_representation()
    ),
    "history": {name: torch.tensor(column.to_numpy(np.float32)) for name, column in model.history.items()},
    "epochs": model.trainer.current_epoch,
    "labelled": labelled.module.state_dict(),
    "labels": torch.tensor(labelled.predict(soft=True).to_numpy()),
}
torch.save(outcome, "outcome.pt")

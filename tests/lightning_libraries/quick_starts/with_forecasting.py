"""pytorch-forecasting: a Temporal Fusion Transformer, with the learning-rate finder and early stopping."""

import lightning.pytorch as pl
import numpy as np
import pandas as pd
import torch
from lightning.pytorch.callbacks import EarlyStopping, LearningRateMonitor
from lightning.pytorch.loggers import TensorBoardLogger
from pytorch_forecasting import QuantileLoss, TemporalFusionTransformer, TimeSeriesDataSet
from pytorch_forecasting.tuning import Tuner

pl.seed_everything(0)
sales = pd.DataFrame(
    {"shop": str(shop), "day": day, "sold": 5 + shop + np.sin(day / 2) + np.random.rand()}
    for shop in range(3)
    for day in range(40)
)
training = TimeSeriesDataSet(
    sales[sales.day < 36],
    time_idx="day",
    target="sold",
    group_ids=["shop"],
    max_encoder_length=8,
    max_prediction_length=4,
    static_categoricals=["shop"],
    time_varying_known_reals=["day"],
    time_varying_unknown_reals=["sold"],
)
validation = TimeSeriesDataSet.from_dataset(training, sales, predict=True, stop_randomization=True)
train_loader = training.to_dataloader(train=True, batch_size=16)
val_loader = validation.to_dataloader(train=False, batch_size=16)


def new_model():
    return TemporalFusionTransformer.from_dataset(
        training,
        hidden_size=8,
        dropout=0.1,
        loss=QuantileLoss(),
        optimizer="adam",
        reduce_on_plateau_patience=1,
    )


model = new_model()
trainer = pl.Trainer(
    max_epochs=3,
    accelerator="cpu",
    gradient_clip_val=0.1,
    limit_train_batches=3,
    callbacks=[EarlyStopping("val_loss", patience=10), LearningRateMonitor()],
    logger=TensorBoardLogger("lightning_logs"),
)
trainer.fit(model, train_dataloaders=train_loader, val_dataloaders=val_loader)
best = TemporalFusionTransformer.load_from_checkpoint(trainer.checkpoint_callback.best_model_path)
forecast = best.predict(val_loader, return_index=True, trainer_kwargs={"accelerator": "cpu"})

pl.seed_everything(1)
finder = Tuner(pl.Trainer(accelerator="cpu", logger=False)).lr_find(
    new_model(), train_dataloaders=train_loader, min_lr=1e-4, max_lr=1e-1, num_training=15
)
outcome = {
    "weights": model.state_dict(),
    "loaded": best.state_dict(),
    "forecast": forecast.output,
    "shops": list(map(int, forecast.index.shop)),
    "val_loss": trainer.callback_metrics["val_loss"].item(),
    "steps": trainer.global_step,
    "sweep": list(map(float, finder.results["loss"])),
}
torch.save(outcome, "outcome.pt")

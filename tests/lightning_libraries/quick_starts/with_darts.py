"""darts: N-BEATS with checkpoints, saved, loaded and trained further. darts imports `pytorch_lightning`."""

import numpy as np
import torch
from darts import TimeSeries
from darts.models import NBEATSModel
from pytorch_lightning.callbacks import EarlyStopping

series = TimeSeries.from_values(np.sin(np.arange(160, dtype=np.float32) / 3))
train, val = series.split_before(0.75)
model = NBEATSModel(
    input_chunk_length=12,
    output_chunk_length=4,
    num_stacks=2,
    layer_widths=16,
    n_epochs=3,
    random_state=0,
    model_name="waves",
    save_checkpoints=True,
    lr_scheduler_cls=torch.optim.lr_scheduler.ExponentialLR,
    lr_scheduler_kwargs={"gamma": 0.9},
    pl_trainer_kwargs={"accelerator": "cpu", "callbacks": [EarlyStopping("val_loss", patience=5)]},
)
model.fit(train, val_series=val)
forecast = model.predict(8)
backtest = model.historical_forecasts(val, forecast_horizon=2, retrain=False)

model.save("waves.pt")
loaded = NBEATSModel.load("waves.pt")
best = NBEATSModel.load_from_checkpoint("waves", best=True)
resumed = NBEATSModel.load_from_checkpoint("waves", best=False)
resumed.fit(train, val_series=val, epochs=4)

outcome = {
    "weights": model.model.state_dict(),
    "forecast": torch.tensor(forecast.values()),
    "backtest": torch.tensor(backtest.values()),
    "loaded": torch.tensor(loaded.predict(8).values()),
    "best": torch.tensor(best.predict(8, series=train).values()),
    "epochs": [model.epochs_trained, resumed.epochs_trained],
}
torch.save(outcome, "outcome.pt")

"""Optuna: a search whose bad trials the pruning callback ends."""

import lightning.pytorch as pl
import optuna
import torch
from optuna_integration import PyTorchLightningPruningCallback
from regression import Points, Regression


def objective(trial):
    pl.seed_everything(0)
    pruning = PyTorchLightningPruningCallback(trial, monitor="val_loss")
    trainer = pl.Trainer(accelerator="cpu", max_epochs=4, callbacks=[pruning])
    trainer.logger.log_hyperparams({"trial": trial.number})
    trainer.fit(Regression(lr=trial.suggest_float("lr", 1e-6, 1e-1, log=True)), datamodule=Points())
    pruning.check_pruned()
    trial.set_user_attr("checkpoint", trainer.checkpoint_callback.best_model_path)
    return trainer.callback_metrics["val_loss"].item()


study = optuna.create_study(pruner=optuna.pruners.MedianPruner(n_startup_trials=1, n_warmup_steps=1))
for lr in (1e-2, 1e-6, 5e-2, 1e-5):
    study.enqueue_trial({"lr": lr})
study.optimize(objective, n_trials=4)

best = Regression.load_from_checkpoint(study.best_trial.user_attrs["checkpoint"])
outcome = {
    "weights": best.state_dict(),
    "predictions": pl.Trainer(accelerator="cpu").predict(best, datamodule=Points()),
    "pruned": [trial.state is optuna.trial.TrialState.PRUNED for trial in study.trials],
    "reported": [trial.intermediate_values for trial in study.trials],
}
torch.save(outcome, "outcome.pt")

"""An Optuna search over a config's values, which ends poor trials early through `terminate()`."""

import optuna
from jsonargparse import auto_cli

import treadle


class Prune(treadle.Callback):
    """Reports each validation to Optuna, and stops the run if Optuna sees no promise in it."""

    def __init__(self, trial: optuna.Trial, monitor: str) -> None:
        self.trial, self.monitor = trial, monitor

    def on_monitor(self, trainer: treadle.Trainer, pl_module: treadle.Module) -> None:
        if trainer.validating and (reading := trainer.monitor(self.monitor)):
            self.trial.report(reading.value, trainer.current_epoch)
            if self.trial.should_prune():
                trainer.terminate()


def search(
    experiment: str, monitor: str, space: dict[str, tuple[float, float]], trials: int, epochs: int
) -> None:
    """Find the values that give the lowest `monitor`.

    Args:
        experiment: The config of the experiment.
        monitor: A value that its validation logs.
        space: For each dotted key of that config, the range to search on a log scale.
        trials: How many runs to start.
        epochs: The length of a run that is not pruned.
    """
    quiet = {"trainer.enable_progress_bar": False, "trainer.enable_model_summary": False}
    fixed = {**quiet, "trainer.max_epochs": epochs, "trainer.default_root_dir": "treadle_logs/search"}

    def objective(trial: optuna.Trial) -> float:
        values = {key: trial.suggest_float(key, low, high, log=True) for key, (low, high) in space.items()}
        pruning = {"callbacks": [Prune(trial, monitor)]}
        run = treadle.load_config(experiment, fixed | values, trainer_defaults=pruning).fit()
        if run.stop_reason is treadle.StopReason.TERMINATED:
            raise optuna.TrialPruned
        return run.metrics[monitor]

    pruner = optuna.pruners.MedianPruner(n_startup_trials=2)
    study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=0), pruner=pruner)
    study.optimize(objective, n_trials=trials)

    pruned = study.get_trials(states=[optuna.trial.TrialState.PRUNED])
    options = " ".join(f"--{key} {value:.3g}" for key, value in study.best_params.items())
    print(f"Pruned {len(pruned)} of {trials} trials. Best {monitor}: {study.best_value:.4f}, with {options}")


if __name__ == "__main__":
    auto_cli(search, as_positional=False)

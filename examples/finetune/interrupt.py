"""Fine-tune twice, once with an interruption, and compare: python examples/finetune/interrupt.py"""

import signal
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import treadle


class PressCtrlC(treadle.Callback):
    def on_after_update(self, trainer: treadle.Trainer, pl_module: treadle.Module) -> None:
        if trainer.global_step == trainer.max_steps // 2 - 1:
            signal.raise_signal(signal.SIGINT)


def main(more_configs: list[str]) -> None:
    def load(folder: str, *callbacks: treadle.Callback) -> treadle.Experiment:
        configs = [Path(__file__).with_name("config.yaml"), *more_configs]
        overrides = {"trainer.default_root_dir": folder}
        return treadle.load_config(configs, overrides, trainer_defaults={"callbacks": list(callbacks)})

    with TemporaryDirectory() as folder:
        before = load(folder).validate(ckpt_path=None, verbose=False).metrics["val/loss"]
        straight = load(folder).fit().metrics["val/loss"]
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A job in the background would ignore it.
    with TemporaryDirectory() as folder:
        try:
            load(folder, PressCtrlC()).fit()
        except KeyboardInterrupt:
            print("Interrupted. Building everything anew, and resuming.")
        resumed = load(folder).fit().metrics["val/loss"]

    print(f"Loss before: {before:.4f}\nWithout a stop: {straight!r}\nInterrupted and resumed: {resumed!r}")
    if resumed != straight:
        raise SystemExit("The losses differ.")


if __name__ == "__main__":
    main(sys.argv[1:])

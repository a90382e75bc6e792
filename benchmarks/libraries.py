"""Libraries built on Lightning, on its loop and on Treadle's: python benchmarks/libraries.py [NAME]...

It needs the environment of `make test-libraries`, and `make bench-libraries` runs it there. Each fit runs in
a fork of this process, so that imports do not count, and `install()` does not reach Lightning's turns.
"""

import logging
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor

import lightning
import numpy as np
import torch
from torch.utils.data import DataLoader, TensorDataset

import treadle.lightning

ROUNDS = 3
Fit = Callable[[int], object]
"""Builds a new model and trains it for some epochs, with the library's default logging and progress."""


def plain_lightning() -> Fit:
    class Classifier(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = torch.nn.Sequential(torch.nn.Linear(32, 64), torch.nn.ReLU(), torch.nn.Linear(64, 10))

        def training_step(self, batch, batch_idx):
            loss = torch.nn.functional.cross_entropy(self.net(batch[0]), batch[1])
            self.log("loss", loss, prog_bar=True)
            return loss

        def validation_step(self, batch, batch_idx):
            self.log("val_loss", torch.nn.functional.cross_entropy(self.net(batch[0]), batch[1]))

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    train, val = (TensorDataset(torch.randn(size, 32), torch.randint(10, (size,))) for size in (16000, 1600))
    loaders = DataLoader(train, batch_size=32, shuffle=True), DataLoader(val, batch_size=32)
    return lambda epochs: lightning.Trainer(accelerator="cpu", max_epochs=epochs).fit(Classifier(), *loaders)


def darts() -> Fit:
    from darts import TimeSeries
    from darts.models import NBEATSModel

    series = TimeSeries.from_values(np.sin(np.arange(6400, dtype=np.float32) / 3))
    options = {"num_stacks": 2, "layer_widths": 32, "pl_trainer_kwargs": {"accelerator": "cpu"}}
    return lambda epochs: NBEATSModel(24, 12, n_epochs=epochs, **options).fit(series)


def forecasting() -> Fit:
    import pandas as pd
    from pytorch_forecasting import NHiTS, TimeSeriesDataSet

    sales = pd.DataFrame(
        {"shop": str(shop), "day": day, "sold": shop + np.sin(day)} for shop in range(8) for day in range(200)
    )
    columns = {
        "time_idx": "day",
        "target": "sold",
        "group_ids": ["shop"],
        "time_varying_unknown_reals": ["sold"],
    }
    dataset = TimeSeriesDataSet(sales, max_encoder_length=24, max_prediction_length=6, **columns)
    loader = dataset.to_dataloader(train=True, batch_size=32)

    def fit(epochs):
        model = NHiTS.from_dataset(dataset, hidden_size=32, optimizer="adam")
        lightning.Trainer(accelerator="cpu", max_epochs=epochs).fit(model, loader)

    return fit


def chemprop() -> Fit:
    from chemprop import data, models, nn

    smiles = ["C" * length + group for length in range(1, 11) for group in ("", "O", "N", "Cl")] * 40
    molecules = data.MoleculeDataset([data.MoleculeDatapoint.from_smi(s, np.array([len(s)])) for s in smiles])
    molecules.cache = True
    loader = data.build_dataloader(molecules, batch_size=16)

    def fit(epochs):
        head = nn.RegressionFFN(input_dim=32, hidden_dim=32)
        model = models.MPNN(nn.BondMessagePassing(d_h=32), nn.MeanAggregation(), head)
        lightning.Trainer(accelerator="cpu", max_epochs=epochs).fit(model, loader)

    return fit


def scvi() -> Fit:
    import anndata
    from scvi.model import SCVI

    cells = anndata.AnnData(np.random.poisson(3, (6400, 50)).astype(np.float32))
    SCVI.setup_anndata(cells)
    return lambda epochs: SCVI(cells, n_hidden=32).train(epochs, accelerator="cpu", batch_size=64)


# What each name trains, and for how many epochs.
WORK = {
    plain_lightning: ("a LightningModule: a small MLP", 6),
    darts: ("darts: N-BEATS", 8),
    forecasting: ("pytorch-forecasting: N-HiTS", 6),
    chemprop: ("chemprop: a message-passing network", 12),
    scvi: ("scvi-tools: scVI", 12),
}
_fits: dict[str, Fit] = {}  # The forks inherit these, since closures cannot be pickled.


def time_fit(name: str, epochs: int, on_treadle: bool) -> float:
    """Seconds for one fit, after a short one that loads what is imported on first use."""
    with tempfile.TemporaryDirectory() as folder, open(os.devnull, "w") as nowhere:
        os.chdir(folder)
        for stream in (sys.stdout, sys.stderr):
            os.dup2(nowhere.fileno(), stream.fileno())
        if on_treadle:
            treadle.lightning.install()
        _fits[name](1)
        lightning.seed_everything(0)
        start = time.perf_counter()
        _fits[name](epochs)
        return time.perf_counter() - start


def in_fork(name: str, epochs: int, on_treadle: bool) -> float:
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as fork:
        return fork.submit(time_fit, name, epochs, on_treadle).result()


def main() -> None:
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    print(
        f"| Work, median of {ROUNDS} | Lightning, s | Treadle, s | Speed-up |\n|---|--:|--:|--:|", flush=True
    )
    for prepare, (title, epochs) in WORK.items():
        name = prepare.__name__
        if sys.argv[1:] and name not in sys.argv[1:]:
            continue
        _fits[name] = prepare()
        rounds = [(in_fork(name, epochs, False), in_fork(name, epochs, True)) for _ in range(ROUNDS)]
        theirs, ours = map(statistics.median, zip(*rounds, strict=True))
        ratio = statistics.median(before / after for before, after in rounds)
        print(f"| {title} | {theirs:.1f} | {ours:.1f} | {ratio:.2f}x |", flush=True)


if __name__ == "__main__":
    main()

"""Times reading and writing an epoch's outputs: python benchmarks/results.py [--samples 1000 1000000]

Each sample has a float, an integer, ten logits, a short text and 8 to 24 token ids, in shuffled batches of
64. A figure is the best of a few repeats. The last rows are plain Python on a list of the same outputs.
"""

import argparse
import csv
import re
import tempfile
import time
from functools import partial

import torch
from torch.utils.data import DataLoader, TensorDataset

import treadle
from treadle.results import export

QUIET = {"logger": False, "enable_progress_bar": False, "accelerator": "cpu", "devices": 1}


class Predictor(treadle.Module):
    def predict_step(self, batch, batch_idx):
        numbers, logits = batch
        score, label = logits.max(1)
        ids = numbers[:, None].expand(-1, 8 + batch_idx % 17).contiguous()
        texts = [f"sample {number}" for number in numbers.tolist()]
        return {"score": score, "label": label, "logits": logits, "text": texts, "ids": ids}


def write(result, suffix):
    with tempfile.TemporaryFile() as file:
        export.write_steps(result.steps, 1, f"predictions{suffix}", file)


def write_csv_by_hand(outputs):
    with tempfile.TemporaryFile("w", newline="") as file:
        for output in outputs:
            columns = [value if isinstance(value, list) else value.tolist() for value in output.values()]
            csv.writer(file).writerows(zip(*columns, strict=True))


def save_by_hand(outputs):
    with tempfile.TemporaryFile() as file:
        torch.save(outputs, file)


def best_seconds(action):
    seconds = []
    while len(seconds) < 5 and sum(seconds) < 2:
        start = time.perf_counter()
        action()
        seconds.append(time.perf_counter() - start)
    return min(seconds)


def measure(samples, pattern):
    loader = DataLoader(TensorDataset(torch.arange(samples), torch.randn(samples, 10)), 64, shuffle=True)
    result = treadle.Trainer(**QUIET).predict(Predictor(), loader)
    outputs = [step.output for step in result]
    actions = {
        'cat("logits")': partial(result.cat, "logits"),
        'cat("text")': partial(result.cat, "text"),
        'cat("ids", pad_value=0)': partial(result.cat, "ids", pad_value=0),
        'table("score")': partial(result.table, "score"),
        "table()": result.table,
        **{suffix: partial(write, result, suffix) for suffix in (".csv", ".jsonl", ".parquet", ".pt")},
        "by hand: torch.cat": lambda: torch.cat([output["logits"] for output in outputs]),
        "by hand: csv.writer": partial(write_csv_by_hand, outputs),
        "by hand: torch.save": partial(save_by_hand, outputs),
    }
    for name, action in actions.items():
        if re.search(pattern, name):
            print(f"{samples:>9,} samples  {name:26}{1000 * best_seconds(action):10.1f} ms", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, nargs="+", default=[1000, 1_000_000])
    parser.add_argument("--only", default="", help="A regular expression for the rows to measure.")
    arguments = parser.parse_args()
    for count in arguments.samples:
        measure(count, arguments.only)

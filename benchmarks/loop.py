"""Treadle beside the plain loop, Ignite and Lightning, each with its default settings.

Usage: python benchmarks/loop.py [--device cuda] [--rounds 3] [--only TEXT ...] [--chart FILE]
"""

import argparse
import statistics
from dataclasses import replace
from functools import partial

import torch
from contenders import CONTENDERS, race, speed_up
from workloads import gan, lstm, workloads

PEERS = ["plain", "Ignite", "Lightning"]
BREAKDOWN = ["plain, tuned", "Treadle, no fast paths"]


def races(device):
    """Each workload's name, and a function that gives its contenders' runs and its number of batches."""

    def of(make, names):
        work = make()
        for name in names:  # Imports and first calls are not what is measured.
            race(
                {
                    name: partial(
                        CONTENDERS[name], replace(work, epochs=1, loader=[next(iter(work.loader))] * 3)
                    )
                },
                1,
            )
        return {name: partial(CONTENDERS[name], work) for name in names}, work.steps

    for name, make in workloads(device).items():
        extra = BREAKDOWN if name in ("small MLP, TensorDataset", "small MLP, own Dataset") else []
        yield name, partial(of, make, ["Treadle", *PEERS, *extra])
    yield "GAN, two optimizers", partial(gan, device)
    yield "LSTM, 4 splits", partial(lstm, device)


def draw(results, path):
    import matplotlib.pyplot as plt

    figure, axes = plt.subplots(figsize=(8, 0.45 * len(results) + 1), layout="constrained")
    for offset, (peer, colour) in enumerate(zip(PEERS, ("#8d99ae", "#f4a261", "#6d44a8"), strict=True)):
        ratios = [speed_up(seconds, peer) for seconds in results.values()]
        bars = axes.barh(
            [row + 0.27 * offset for row in range(len(ratios))], ratios, 0.27, label=peer, color=colour
        )
        axes.bar_label(bars, fmt="%.2f", fontsize=7, padding=2)
    axes.set_yticks([row + 0.27 for row in range(len(results))], list(results))
    axes.set(xscale="log", xlabel="How many times as fast Treadle is (log scale)")
    axes.xaxis.set_major_formatter("{x:g}")
    axes.axvline(1, color="black", linewidth=0.8)
    axes.invert_yaxis()
    axes.margins(x=0.08)
    axes.legend(loc="upper right")
    figure.savefig(path, dpi=110)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", nargs="+", default=[""], help="run the workloads whose names contain these")
    parser.add_argument("--chart", help="write a chart to this PNG file")
    options = parser.parse_args()
    hardware = (
        torch.cuda.get_device_name() if options.device == "cuda" else f"{torch.get_num_threads()} CPU threads"
    )
    print(f"torch {torch.__version__}, {hardware}, medians of {options.rounds} interleaved rounds\n")
    print("| Work | Treadle, µs a batch | vs plain | vs Ignite | vs Lightning |\n|---|--:|--:|--:|--:|")
    results = {}
    for name, prepare in races(options.device):
        if any(text in name for text in options.only):
            runs, steps = prepare()
            seconds = results[name] = race(runs, options.rounds)
            ratios = " | ".join(f"{speed_up(seconds, peer):.2f}x" for peer in PEERS)
            print(
                f"| {name} | {statistics.median(seconds['Treadle']) / steps * 1e6:,.0f} | {ratios} |",
                flush=True,
            )
    columns = ["Treadle, no fast paths", "Treadle", "plain, tuned"]
    print(f"\n| Speed-up over the plain loop | {' | '.join(columns)} |\n|---|--:|--:|--:|")
    for name, seconds in results.items():
        if BREAKDOWN[0] in seconds:
            print(
                f"| {name} | "
                + " | ".join(f"{speed_up(seconds, 'plain', own):.2f}x" for own in columns)
                + " |"
            )
    if options.chart:
        draw(results, options.chart)


if __name__ == "__main__":
    main()

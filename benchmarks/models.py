"""Whole models under Treadle, Lightning and a plain loop, each with its defaults and in a process of its own.

Usage: python benchmarks/models.py [--models gpt cnn] [--contenders Treadle plain] [--turns 5] [--autotune]

After a warm-up the processes take turns of a step or a few, so that noise falls on all alike. Those that wait
are suspended, with their loaders' workers. The speed is that of the steps, with their data and logging, and
the peak memory is that of the whole run, with its checkpoint. It needs Linux.
"""

import argparse
import contextlib
import multiprocessing
import os
import random
import re
import resource
import signal
import statistics
import sys
import tempfile
import time
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import torch
from zoo import WORKLOADS

WARM_UP_STEPS = 3
KERNELS = re.compile(r"aten::(mm|addmm|bmm|baddbmm)$|conv|mkldnn_rnn|attention")


# What a contender's process does. `on_step(batch_idx)` is called as each step begins.


def with_plain_loop(workload, model, loader, stage, on_step):
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4)
    model.train(stage == "fit")
    with torch.inference_mode(stage != "fit"):
        for batch_idx, batch in enumerate(loader):
            on_step(batch_idx)
            loss = workload.loss(model, batch)
            if stage == "fit":
                loss.backward()
                optimizer.step()
                optimizer.zero_grad()


def with_trainer(base, trainer, workload, model, loader, stage, on_step, fused=None):
    class Module(base):
        def __init__(self):
            super().__init__()
            self.model = model

        def training_step(self, batch, batch_idx):
            on_step(batch_idx)
            loss = workload.loss(self.model, batch)
            self.log("loss", loss)
            return loss

        validation_step = training_step

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), 1e-4, fused=fused)

    getattr(trainer, stage)(Module(), loader)


def with_treadle(*arguments, fused=None, **options):
    import treadle

    trainer = treadle.Trainer(max_epochs=1, accelerator="cpu", **options)
    with_trainer(treadle.Module, trainer, *arguments, fused=fused)


def with_autotune(workload, model, loader, stage, on_step):
    """The fit expects to last five minutes. Its timed epoch is the first that begins after the trials."""
    import treadle

    class TimeOneEpoch(treadle.Callback):
        def on_train_epoch_start(self, trainer, module):
            self.is_timed = trainer.tuning is not None

        def on_train_batch_start(self, trainer, module, batch, batch_idx):
            if self.is_timed:
                on_step(batch_idx)

        def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
            if trainer.tuning is not None and not self.is_timed:
                trainer.terminate_epoch()

        def on_train_epoch_end(self, trainer, module):
            if self.is_timed:
                trainer.terminate()

    options = {"max_time": {"minutes": 5}, "callbacks": TimeOneEpoch(), "enable_checkpointing": False}
    trainer = treadle.Trainer(accelerator="cpu", autotune=True, **options)
    with_trainer(treadle.Module, trainer, workload, model, loader, stage, lambda _: None)
    with open("output") as output:
        return re.findall(r"autotune: (.*)", output.read())[-1]


def with_lightning(*arguments):
    import lightning

    with_trainer(lightning.LightningModule, lightning.Trainer(max_epochs=1, accelerator="cpu"), *arguments)


CONTENDERS = {"Treadle": with_treadle, "Lightning": with_lightning, "plain": with_plain_loop}


class Turns:
    """Sends the seconds of each turn to the main process, and waits there for the next turn."""

    def __init__(self, connection, steps_per_turn):
        self.connection, self.steps_per_turn = connection, steps_per_turn
        self.began = time.perf_counter()

    def on_step(self, batch_idx):
        if batch_idx >= WARM_UP_STEPS and (batch_idx - WARM_UP_STEPS) % self.steps_per_turn == 0:
            self.connection.send(time.perf_counter() - self.began)
            self.connection.recv()
            self.began = time.perf_counter()


def share_of_kernels(workload, model, stage):
    """The share of Treadle's step that is spent in matrix, convolution, recurrent and attention kernels."""
    profiler, times = torch.profiler.profile(), []

    def on_step(batch_idx):
        if batch_idx == WARM_UP_STEPS:
            profiler.start()
            times.append(time.perf_counter())
        elif batch_idx == WARM_UP_STEPS + workload.turn:
            times.append(time.perf_counter())
            profiler.stop()

    loader = workload.loader(WARM_UP_STEPS + workload.turn + 1)
    # Under a profiler Treadle leaves the update to torch, which takes the fused kernel only if it is asked.
    with_treadle(workload, model, loader, stage, on_step, fused=True, enable_checkpointing=False)
    events = [event for event in profiler.key_averages() if KERNELS.search(event.key)]
    return sum(event.self_cpu_time_total for event in events) / 1e6 / (times[1] - times[0])


def contend(contender, name, options, folder, connection):
    os.setpgid(0, 0)
    os.chdir(folder)
    with open("output", "w") as output:  # As in a batch job.
        os.dup2(output.fileno(), sys.stdout.fileno())
        os.dup2(output.fileno(), sys.stderr.fileno())
    for seed in (random.seed, np.random.seed, torch.manual_seed):
        seed(0)
    workload = WORKLOADS[name]
    model, loader = workload.model(), workload.loader(WARM_UP_STEPS + options.turns * workload.turn + 1)
    multiprocessing.set_start_method("fork", force=True)  # For loader workers, as in a script on Linux.
    train = CONTENDERS.get(contender, with_autotune)
    remark = train(workload, model, loader, options.stage, Turns(connection, workload.turn).on_step)
    peak_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    wants_share = contender == "Treadle" and not options.no_limit
    share = share_of_kernels(workload, model, options.stage) if wants_share else None
    connection.send((peak_bytes, share, remark))


# The main process.


@dataclass
class Measured:
    seconds: list[float] = field(default_factory=list)  # Of each turn.
    peak_bytes: int = 0
    kernel_share: float | None = None
    remark: str | None = None


class Contender:
    """A contender's process, which runs only during a call of `advance`."""

    def __init__(self, contender, name, options, cleanup):
        self.folder = cleanup.enter_context(tempfile.TemporaryDirectory())
        self.connection, theirs = multiprocessing.Pipe()
        arguments = contender, name, options, self.folder, theirs
        self.process = multiprocessing.Process(target=contend, args=arguments)
        self.process.start()
        theirs.close()
        cleanup.callback(self.kill)
        self.receive()  # The warm-up is over.

    def advance(self):
        os.killpg(self.process.pid, signal.SIGCONT)
        self.connection.send(None)
        return self.receive()

    def receive(self):
        try:
            message = self.connection.recv()
        except EOFError:
            with open(os.path.join(self.folder, "output")) as output:
                sys.exit(output.read())
        os.killpg(self.process.pid, signal.SIGSTOP)
        return message

    def kill(self):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.kill()
        self.process.join()


def race(name, options):
    results = {contender: Measured() for contender in options.contenders + ["autotune"] * options.autotune}
    with contextlib.ExitStack() as cleanup:
        processes = {contender: Contender(contender, name, options, cleanup) for contender in results}
        for turn in range(options.turns):
            for contender in list(results)[:: -1 if turn % 2 else 1]:
                results[contender].seconds.append(processes[contender].advance())
        for contender, result in results.items():
            result.peak_bytes, result.kernel_share, result.remark = processes[contender].advance()
    return results


def speed_up(own, other):
    """The median over the turns of how many times as fast `own` was."""
    return statistics.median(theirs / ours for theirs, ours in zip(other.seconds, own.seconds, strict=True))


def ratios_of(results):
    """The table's columns that are ratios. The first contender is compared with each of the others."""
    (_, own), *others = (item for item in results.items() if item[0] != "autotune")
    ratios = {}
    for name, other in others:
        speed = ratios[f"Speed vs {name}"] = speed_up(own, other)
        if name == "Lightning" and own.kernel_share:
            ratios["Limit"] = speed / own.kernel_share
        if name == "Lightning" and "autotune" in results:
            ratios["With autotune"] = speed_up(results["autotune"], other)
    return ratios | {f"Memory vs {name}": own.peak_bytes / other.peak_bytes for name, other in others}


def print_row(cells):
    print(f"| {' | '.join(cells)} |", flush=True)


def print_means(title, rows):
    means = map(statistics.geometric_mean, zip(*rows, strict=True))
    print_row([title, "", "", "", *(f"{mean:.2f}x" for mean in means)])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    add = parser.add_argument
    add_list = partial(add, nargs="+", metavar="NAME")
    add_list("--models", choices=WORKLOADS, default=list(WORKLOADS), help="any of: %(choices)s")
    add_list("--contenders", choices=CONTENDERS, default=list(CONTENDERS), help="the first against the rest")
    add("--turns", type=int, default=5, help="how many timed turns each contender takes")
    add("--stage", choices=["fit", "validate"], default="fit")
    add("--no-limit", action="store_true", help="do not profile the share of time in kernels")
    add("--autotune", action="store_true", help="also time Trainer(autotune=True), against Lightning")
    options = parser.parse_args()
    if options.autotune and (options.stage != "fit" or "Lightning" not in options.contenders[1:]):
        parser.error("--autotune needs the stage fit, and Lightning as a contender after the first.")
    multiprocessing.set_start_method("forkserver")
    multiprocessing.set_forkserver_preload(["torch._dynamo"])  # Every optimizer imports it, which is slow.
    print(f"torch {torch.__version__}, {torch.get_num_threads()} threads, medians of {options.turns} turns\n")
    rows, choices = {}, []
    for name in options.models:
        results = race(name, options)
        ratios, own = ratios_of(results), results[options.contenders[0]]
        if not rows:
            print_row(["Model", f"{options.contenders[0]}, ms a step", "Peak MB", "In kernels", *ratios])
            print("|---|" + "--:|" * (3 + len(ratios)))
        if options.autotune:
            choices.append(f"{name}: {results['autotune'].remark}")
        rows[name] = list(ratios.values())
        milliseconds = statistics.median(own.seconds) / WORKLOADS[name].turn * 1e3
        share = f"{own.kernel_share:.0%}" if own.kernel_share else ""
        cells = [name, f"{milliseconds:,.0f}", f"{own.peak_bytes / 1e6:,.0f}", share]
        print_row([*cells, *(f"{ratio:.2f}x" for ratio in ratios.values())])
    print_means("Geometric mean", rows.values())
    compute_bound = [row for name, row in rows.items() if WORKLOADS[name].is_compute_bound]
    if 0 < len(compute_bound) < len(rows):
        print_means("Of the compute-bound models", compute_bound)
    print("", *choices, sep="\n")


if __name__ == "__main__":
    main()

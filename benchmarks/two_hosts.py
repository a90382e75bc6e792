"""A job on two hosts under torchrun loses a rank, restarts, and ends with an unbroken job's weights.

The hosts are two network namespaces joined by a virtual cable, which this script makes and removes.
No interface is named to gloo, and the host's name resolves to none of their addresses.
Run it as root on Linux: `python benchmarks/two_hosts.py`.
"""

import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader

import treadle
from treadle.callbacks import ModelCheckpoint

ADDRESSES = ("10.77.0.1", "10.77.0.2")
FATAL_STEP = 27


class Autoencoder(treadle.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Dropout(0.2), nn.Linear(32, 8))

    def training_step(self, batch, batch_idx):
        if (self.global_step, self.global_rank) == (FATAL_STEP, 1) and os.path.exists("doomed"):
            os.remove("doomed")
            os.kill(os.getpid(), signal.SIGKILL)
        return nn.functional.mse_loss(self.layers(batch), batch)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 0.01)


def train():
    treadle.seed_everything(0)
    loader = DataLoader(torch.randn(250, 8), batch_size=8, shuffle=True)
    saver = ModelCheckpoint("checkpoints", every_n_train_steps=5)
    trainer = treadle.Trainer(accelerator="cpu", num_nodes=2, max_epochs=3, callbacks=saver)
    trainer.fit(Autoencoder(), loader, ckpt_path="last")


def ip(line):
    subprocess.run(["ip", *line.split()], check=True)


@contextmanager
def two_hosts():
    names = [f"treadle-{os.getpid()}-{number}" for number in range(2)]
    with ExitStack() as cleanup:
        for name in names:
            ip(f"netns add {name}")
            cleanup.callback(ip, f"netns delete {name}")
        ip(f"link add cable netns {names[0]} type veth peer name cable netns {names[1]}")
        for name, address in zip(names, ADDRESSES, strict=True):
            ip(f"-n {name} address add {address}/24 dev cable")
            ip(f"-n {name} link set cable up")
            ip(f"-n {name} link set lo up")
        yield names


def run_job(hosts, folder, is_doomed):
    """Returns the last checkpoint, the job's messages and its seconds."""
    folder.mkdir()
    if is_doomed:
        (folder / "doomed").touch()
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    began = time.monotonic()
    with ExitStack() as cleanup:
        output, agents = cleanup.enter_context(open(folder / "output", "w")), []
        for number, host in enumerate(hosts):
            torchrun = (
                "-m torch.distributed.run --nnodes 2 --nproc-per-node 1 --max-restarts 2 --rdzv-backend c10d "
                f"--rdzv-endpoint {ADDRESSES[0]}:29400 --local-addr {ADDRESSES[number]} "
                f"--rdzv-conf is_host={int(number == 0)}"
            )
            command = ["ip", "netns", "exec", host, sys.executable, *torchrun.split(), __file__, "train"]
            agents.append(
                subprocess.Popen(command, cwd=folder, env=environment, stdout=output, stderr=output)
            )
            cleanup.callback(agents[-1].wait)
            cleanup.callback(agents[-1].terminate)
        cleanup.push(lambda kind, *_: kind and print((folder / "output").read_text()))
        if any(statuses := [agent.wait(120) for agent in agents]):
            raise RuntimeError(f"torchrun ended with {statuses}.")
    checkpoint = torch.load(folder / "checkpoints/last.ckpt")
    return checkpoint, (folder / "output").read_text(), time.monotonic() - began


def main():
    with two_hosts() as hosts, tempfile.TemporaryDirectory() as folder:
        jobs = {name: run_job(hosts, Path(folder, name), name == "killed") for name in ("unbroken", "killed")}
    expected = jobs["unbroken"][0]["state_dict"]
    print("| Job | Steps | Resumes | Seconds | Largest difference in a weight |\n|---|---|---|---|---|")
    for name, (checkpoint, messages, seconds) in jobs.items():
        gap = max((checkpoint["state_dict"][key] - expected[key]).abs().max().item() for key in expected)
        print(
            f"| {name} | {checkpoint['global_step']} | {messages.count('Resuming')} | {seconds:.0f} | {gap} |"
        )
    print(
        "", *(line for line in messages.splitlines() if "Stopping." in line or "Resuming" in line), sep="\n"
    )
    sys.exit(gap != 0 or "Resuming" not in messages)


if __name__ == "__main__":
    train() if sys.argv[1:] == ["train"] else main()

"""A fork with another seed draws from that seed, finishes the open epoch, and resumes exactly."""

import pytest
import torch
from distributed.ranks import on_ranks
from distributed.toys import make_trainer
from torch.utils.data import DataLoader

import treadle
from treadle.callbacks import ModelCheckpoint

SAMPLES = 16


class Draws(treadle.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(()))
        self.samples, self.noise = [], []

    def training_step(self, batch):
        self.samples += batch.tolist()
        self.noise.append(torch.rand(()).item())
        return self.weight * self.noise[-1]

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def fit(folder, seed, path=None, size=1, **options):
    """Train for up to three epochs of four steps. Returns the module and the last checkpoint."""
    treadle.seed_everything(seed, verbose=False)
    trainer = make_trainer(
        max_epochs=3, enable_checkpointing=True, callbacks=[ModelCheckpoint(folder)], **options
    )
    loader = DataLoader(torch.arange(SAMPLES), 4 // size, shuffle=True)
    result = trainer.fit(module := Draws(), loader, ckpt_path=path)
    return module, result.last_checkpoint


def check_forks(step, size=1, **options):
    options["size"] = size
    unbroken, _ = fit(f"{step}/unbroken", 0, **options)
    base, path = fit(f"{step}/base", 0, max_steps=step, **options)
    same, first, second = (fit(f"{step}/seed{seed}", seed, path, **options)[0] for seed in range(3))
    assert (base.samples + same.samples, base.noise + same.noise) == (unbroken.samples, unbroken.noise)

    assert len({*same.noise, *first.noise, *second.noise}) == 3 * (12 - step)
    per_epoch = SAMPLES // size
    rest = -len(base.samples) % per_epoch
    assert first.samples[:rest] == second.samples[:rest] == same.samples[:rest]
    assert len({tuple(one.samples[rest : rest + per_epoch]) for one in (same, first, second)}) == 3

    for stop in (step + 1, 9):
        before, _ = fit(f"{step}/stop{stop}", 1, path, max_steps=stop, **options)
        after, _ = fit(f"{step}/stop{stop}", 1, "last", **options)
        assert (before.samples + after.samples, before.noise + after.noise) == (first.samples, first.noise)
    return first


@pytest.mark.parametrize("step", [2, 4])
def test_each_seed_gives_another_run(step, capsys):
    check_forks(step, devices=1)
    assert capsys.readouterr().err.count("follow from the new seed, 2.") == 1


@on_ranks(2)
def test_ranks_take_the_new_seed_and_still_share_the_data(size):
    for step in (2, 4):
        fork = check_forks(step, size)
        of_ranks = fork.trainer.strategy.gather_objects((fork.samples[-SAMPLES // size :], fork.noise))
        (samples, noise), (other_samples, other_noise) = of_ranks
        assert sorted(samples + other_samples) == list(range(SAMPLES))
        assert set(noise).isdisjoint(other_noise)

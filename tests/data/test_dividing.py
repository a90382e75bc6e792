"""Each rank's loader, run here one after another."""

import pytest
import torch
from checkpoints.resumable import Subclass
from data.loaders import INDICES, LOADERS
from torch.utils.data import DataLoader

from treadle import rng
from treadle.data.iterables import ReplayedLoader
from treadle.data.map_style import MapStyleLoader
from treadle.data.resumable import DataSharding

KINDS = {
    "plain": (MapStyleLoader, lambda: DataLoader(range(301), 2, shuffle=True)),
    "workers": (MapStyleLoader, lambda: DataLoader(range(301), 2, shuffle=True, num_workers=1)),
    "subclass": (ReplayedLoader, lambda: Subclass(range(301), 2, shuffle=True)),
}


def loader_of(kind, rank, seed):
    torch.manual_seed(seed)
    cls, make = KINDS[kind]
    return cls(make(), DataSharding(rank, 2, rng.ForkedRNG(rng.capture())))


def two_epochs(loader, position=None):
    batches = []
    for epoch in range(2):
        loader.open(epoch, None if epoch else position)
        batches += [fetched[0].tolist() for fetched in iter(loader.next, None)]
        loader.close()
    return batches


@pytest.mark.parametrize("kind", KINDS)
def test_each_sample_goes_to_one_rank_and_a_resume_finds_its_position(kind):
    first, second = (two_epochs(loader_of(kind, rank, seed=0)) for rank in range(2))
    assert sorted(index for batch in first[:76] + second[:75] for index in batch) == list(range(301))
    stopped, resumed = loader_of(kind, 1, seed=0), loader_of(kind, 1, seed=1)
    stopped.open(0)
    used = [stopped.next()[0].tolist() for _ in range(70)]
    resumed.load_state_dict(stopped.state_dict())
    position = stopped.position_state()
    stopped.close()
    assert used + two_epochs(resumed, position) == second


@pytest.mark.parametrize(
    ("cls", "name"),
    [(MapStyleLoader, "closure"), (MapStyleLoader, "buckets"), (ReplayedLoader, "subclass")],
)
def test_with_another_batch_size_the_ranks_share_the_unused_samples(cls, name):
    def make(rank, batch_size):
        rng.seed_everything(0, verbose=False)
        return cls(LOADERS[name](batch_size), DataSharding(rank, 2, rng.ForkedRNG(rng.capture())))

    seen = []
    for rank in range(2):
        stopped, resumed = make(rank, 3), make(rank, 2)
        stopped.open(0)
        seen += stopped.next()[0].tolist()
        resumed.load_state_dict(stopped.state_dict())
        resumed.open(0, stopped.position_state())
        seen += [value for batch, _ in iter(resumed.next, None) for value in batch.tolist()]
        assert not resumed.differences
    assert sorted(map(int, seen)) == INDICES

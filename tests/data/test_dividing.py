"""Each process's stream, run here one after another."""

import pytest
import torch
from checkpoints.resumable import Subclass
from data.loaders import INDICES, LOADERS
from torch.utils.data import DataLoader

from treadle.data.iterables import ReplayedLoader
from treadle.data.map_style import MapStyleLoader
from treadle.data.resumable import DataSharding
from treadle.utils import rng

KINDS = {
    "plain": (MapStyleLoader, lambda: DataLoader(range(301), 2, shuffle=True)),
    "workers": (MapStyleLoader, lambda: DataLoader(range(301), 2, shuffle=True, num_workers=1)),
    "subclass": (ReplayedLoader, lambda: Subclass(range(301), 2, shuffle=True)),
}


def stream_of(kind, rank, seed):
    torch.manual_seed(seed)
    stream, make = KINDS[kind]
    return stream(make(), DataSharding(rank, 2, rng.ForkedRNG(rng.capture())))


def two_epochs(stream, place=None):
    batches = []
    for epoch in range(2):
        stream.open(epoch, None if epoch else place)
        batches += [fetched[0].tolist() for fetched in iter(stream.next, None)]
        stream.close()
    return batches


@pytest.mark.parametrize("kind", KINDS)
def test_each_sample_goes_to_one_process_and_a_resume_finds_its_place(kind):
    first, second = (two_epochs(stream_of(kind, rank, seed=0)) for rank in range(2))
    assert sorted(index for batch in first[:76] + second[:75] for index in batch) == list(range(301))
    stopped, resumed = stream_of(kind, 1, seed=0), stream_of(kind, 1, seed=1)
    stopped.open(0)
    used = [stopped.next()[0].tolist() for _ in range(70)]
    resumed.load_state_dict(stopped.state_dict())
    place = stopped.place()
    stopped.close()
    assert used + two_epochs(resumed, place) == second


@pytest.mark.parametrize(
    ("stream", "name"),
    [(MapStyleLoader, "closure"), (MapStyleLoader, "buckets"), (ReplayedLoader, "subclass")],
)
def test_with_another_batch_size_the_ranks_share_the_unused_samples(stream, name):
    def make(rank, batch_size):
        rng.seed_everything(0, verbose=False)
        return stream(LOADERS[name](batch_size), DataSharding(rank, 2, rng.ForkedRNG(rng.capture())))

    seen = []
    for rank in range(2):
        stopped, resumed = make(rank, 3), make(rank, 2)
        stopped.open(0)
        seen += stopped.next()[0].tolist()
        resumed.load_state_dict(stopped.state_dict())
        resumed.open(0, stopped.place())
        seen += [value for batch, _ in iter(resumed.next, None) for value in batch.tolist()]
        assert not resumed.differences
    assert sorted(map(int, seen)) == INDICES

"""Each process's stream, run here one after another."""

import pytest
import torch
from checkpoints.resumable import Subclass
from torch.utils.data import DataLoader

from treadle import randomness
from treadle.data.indexed import IndexedStream
from treadle.data.iterables import IterableStream
from treadle.data.streams import Sharing

KINDS = {
    "plain": (IndexedStream, lambda: DataLoader(range(301), 2, shuffle=True)),
    "workers": (IndexedStream, lambda: DataLoader(range(301), 2, shuffle=True, num_workers=1)),
    "subclass": (IterableStream, lambda: Subclass(range(301), 2, shuffle=True)),
}


def stream_of(kind, rank, seed):
    torch.manual_seed(seed)
    stream, make = KINDS[kind]
    return stream(make(), Sharing(rank, 2, randomness.SideStreams(randomness.capture())))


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

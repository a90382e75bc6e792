"""How many samples a batch counts for, and batches that are not plain tensors."""

import pytest
import torch
from data.loaders import torchdata
from data.reading import BARE, Reader
from torch.nn.utils.rnn import pack_sequence, pad_sequence
from torch.utils.data import DataLoader, IterableDataset, default_collate

import treadle

pytestmark = pytest.mark.filterwarnings("ignore")
SEQUENCES = [torch.ones(length, 3) for length in (4, 3, 2, 1)]
PICTURES = [(torch.ones(3, 2, 2), torch.ones(boxes, 4)) for boxes in (1, 2, 3, 1, 2)]
ROWS = [(torch.ones(4), 0), None, (torch.ones(4), 1), None]


class Echo(treadle.Module):
    def validation_step(self, batch):
        return torch.zeros(())


class Graph:
    def __init__(self, nodes):
        self.nodes, self.parts = nodes, {"edges": torch.arange(4), "weights": torch.ones(4)}

    def to(self, device):
        return self


class Stream(IterableDataset):
    def __init__(self, items):
        self.items = items

    def __iter__(self):
        return iter(self.items)


def kept(items):
    return [item for item in items if item is not None]


def stacked_and_joined(items):
    images, boxes = zip(*items, strict=True)
    return torch.stack(images), torch.cat(boxes)


CASES = {
    "dropped": (ROWS, lambda items: default_collate(kept(items)), 2),
    "dropped, as wide as the batch": (ROWS, lambda items: default_collate(kept(items))[0], 2),
    "dropped text": (["a", None, "b", "c"], kept, 3),
    "dropped, time first": ([*SEQUENCES[:2], None], lambda items: pad_sequence(kept(items)), 2),
    "dropped, a pair of two": ([(torch.ones(3),) * 2, None], lambda items: default_collate(kept(items)), 1),
    "filtered, time first": ([torch.ones(9), *torch.ones(2, 5)], lambda items: pad_sequence(items[:2]), 2),
    "filtered, packed": (SEQUENCES, lambda items: pack_sequence(items[1:]), 3),
    "filtered, lists of images and boxes": (PICTURES, lambda items: tuple(zip(*items[1:], strict=True)), 4),
    "filtered, boxes joined": (PICTURES, lambda items: stacked_and_joined(items[1:]), 4),
    "filtered, in an object": (PICTURES, lambda items: Graph(stacked_and_joined(items[3:])[0]), 2),
    "a batch already": ([torch.ones(9, 1)], lambda items: items[0], 9),
    "batches joined": ([torch.ones(3, 2), torch.ones(4, 2)], torch.cat, 7),
    "time first": (SEQUENCES[:2], pad_sequence, 2),
    "time first, one sample": (SEQUENCES[:1], pad_sequence, 1),
    "time first with labels": (SEQUENCES[1:3], lambda items: (pad_sequence(items), torch.ones(2)), 2),
    "packed": (SEQUENCES[:2], pack_sequence, 2),
    "list of images": ([torch.ones(3, 2, 2)] * 2, list, 2),
    "nested": (SEQUENCES, torch.nested.nested_tensor, 4),
    "jagged": (SEQUENCES, lambda items: torch.nested.nested_tensor(items[1:], layout=torch.jagged), 3),
    "graph": (SEQUENCES, lambda items: Graph(torch.cat(items)), 4),
    "nodes and edges": (SEQUENCES, lambda items: (torch.cat(items), torch.ones(2, 7).long()), 4),
}


def sizes(loader):
    return [step.batch_size for step in treadle.Trainer(**BARE).validate(Echo(), loader, verbose=False)]


@pytest.mark.parametrize("wrap", [list, Stream])
@pytest.mark.parametrize("name", CASES)
def test_the_size_is_the_count_if_the_batch_bears_it_out(name, wrap):
    items, collate, size = CASES[name]
    assert sizes(DataLoader(wrap(items), len(items), collate_fn=collate)) == [size]


@pytest.mark.parametrize("workers", [0, 1])
def test_torchdata_counts_too_and_keeps_its_collate_fn(workers):
    loader = torchdata(
        SEQUENCES, 3, collate_fn=pad_sequence, num_workers=workers, persistent_workers=workers > 0
    )
    assert sizes(loader) == [3, 1]
    assert [batch.size(1) for batch in loader] == [3, 1]


def test_workers_count_too():
    items, collate, size = CASES["dropped, as wide as the batch"]
    assert sizes(DataLoader(items, 4, collate_fn=collate, num_workers=1)) == [size]


def test_a_dataset_that_reads_whole_batches():
    class Whole(list):
        def __getitems__(self, indices):
            return [torch.ones(len(indices), 2), torch.ones(len(indices), 2)]

    assert sizes(DataLoader(Whole(range(7)), 4, collate_fn=lambda batch: batch)) == [4, 3]


@pytest.mark.parametrize("layout", [torch.strided, torch.jagged])
def test_nested_tensors_and_graphs_run_and_are_cast(layout):
    graph = Graph(torch.ones(2))
    module = Reader()
    batch = {"text": torch.nested.nested_tensor(SEQUENCES, layout=layout), "graph": graph}
    treadle.Trainer(max_epochs=1, precision="bf16-true", **BARE).fit(module, [batch])
    text, cast = module.seen[0].values()
    assert {text.dtype, cast.nodes.dtype, cast.parts["weights"].dtype} == {torch.bfloat16}
    assert (cast.parts["edges"].dtype, graph.nodes.dtype) == (torch.int64, torch.float32)

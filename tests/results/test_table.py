"""`result.table()`. Each sample's value is its own position, so a right row has the two equal."""

import numpy as np
import pandas as pd
import pytest
import torch
from distributed.ranks import on_ranks
from distributed.toys import make_trainer
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import BatchSampler, DataLoader, IterableDataset, RandomSampler, default_collate
from toys import listener, net, trainer

from treadle.results import store

SAMPLES = 41


class Stream(IterableDataset):
    def __iter__(self):
        return iter(range(SAMPLES))


class OwnIteration(DataLoader):
    def __iter__(self):
        yield from super().__iter__()


def step(self, batch):
    values = torch.as_tensor(batch).reshape(-1)
    return {"loss": self.layers[3].bias.sum(), "value": values, "text": [str(int(one)) for one in values]}


def model():
    return net(training_step=step, validation_step=step, predict_step=step)


def shuffled(**options):
    return DataLoader(range(SAMPLES), **{"batch_size": 4, "shuffle": True} | options)


def assert_right(table):
    assert list(table) == ["index", "value", "text"]
    assert table["index"].tolist() == table["value"].tolist() == list(map(int, table["text"]))
    assert sorted(table["index"]) == list(range(SAMPLES))


def table_of(outputs, size=2, keys=()):
    data = DataLoader(range(size * len(outputs)), size)
    result = trainer().predict(net(predict_step=lambda self, batch, index: outputs[index]), data)
    return {name: [np.asarray(x).tolist() for x in column] for name, column in result.table(*keys).items()}


LOADERS = {
    "shuffled": shuffled,
    "workers": lambda: shuffled(num_workers=1),
    "sampler": lambda: DataLoader(range(SAMPLES), 4, sampler=torch.randperm(SAMPLES)),
    "batch sampler": lambda: DataLoader(
        range(SAMPLES), batch_sampler=np.split(np.arange(SAMPLES)[::-1], [3, 30])
    ),
    "batches of indices": lambda: DataLoader(
        torch.arange(SAMPLES), None, sampler=BatchSampler(RandomSampler(range(SAMPLES)), 4, False)
    ),
    "stream": lambda: DataLoader(Stream(), 4),
    "list": lambda: list(torch.arange(SAMPLES).split(4)),
}


@pytest.mark.parametrize("kind", LOADERS)
def test_the_index_is_the_samples_position(kind):
    result = trainer(output_memory=0).predict(model(), LOADERS[kind]())
    assert_right(result.table())
    assert result.table()["value"].tolist() == result.cat("value").tolist()


def resumed_table(make, data, ckpt_path="last"):
    stop = listener(on_train_batch_end=lambda one, *_: one.global_step == 3 and one.terminate())
    options = {"enable_checkpointing": True, "keep_outputs": True}
    assert not make(callbacks=[stop], **options).fit(model(), data()).last_epoch.complete
    return make(**options).fit(model(), data(), ckpt_path=ckpt_path).last_epoch.table()


@pytest.mark.parametrize("most_slots", [0, 4096])
@pytest.mark.parametrize("kind", ["shuffled", "stream"])
def test_after_a_resume(kind, most_slots, monkeypatch):
    monkeypatch.setattr(store, "MOST_SLOTS", most_slots)
    assert_right(resumed_table(trainer, LOADERS[kind]))


def test_after_a_resume_with_another_batch_size():
    sizes = iter([4, 7])
    assert_right(resumed_table(trainer, lambda: shuffled(batch_size=next(sizes))))


@on_ranks(2)
def test_on_several_ranks_and_across_their_resume(size):
    for kind in ("shuffled", "stream", "list"):
        assert_right(make_trainer().validate(model(), LOADERS[kind](), verbose=False).table())
    assert_right(resumed_table(make_trainer, shuffled))


def stop_early(size, kind):
    stop = listener(on_train_batch_end=lambda one, *_: one.global_step == 3 and one.terminate())
    make_trainer(callbacks=[stop], enable_checkpointing=True, keep_outputs=True).fit(model(), LOADERS[kind]())


@pytest.mark.parametrize("kind", ["shuffled", "stream"])
def test_after_a_resume_with_fewer_ranks(kind):
    on_ranks(2)(stop_early)(size=2, kind=kind)
    resuming = trainer(enable_checkpointing=True, keep_outputs=True)
    result = resuming.fit(model(), LOADERS[kind](), ckpt_path="checkpoints/last.ckpt").last_epoch
    assert len(result) > resuming.global_step  # Its first steps were those of two ranks.
    assert_right(result.table())


def test_a_position_that_is_not_known_is_none():
    dropping = DataLoader(range(6), 3, collate_fn=lambda items: default_collate([i for i in items if i != 1]))
    assert trainer().predict(model(), dropping).table()["index"] == [None, None, 3, 4, 5]
    for data in (OwnIteration(range(4), 2, shuffle=True), DataLoader({"a": 1, "b": 2}, 2, sampler="abab")):
        assert trainer().predict(model(), data).table()["index"] == [None] * 4
    combined = net(training_step=lambda self, batch: step(self, batch["b"]))
    result = trainer().fit(combined, {"a": shuffled(), "b": shuffled()}).last_epoch
    assert result.table()["index"] == [None] * SAMPLES


def sort_in_place(items):
    items.sort(key=lambda item: -len(item[0]))
    return pad_sequence([tokens for tokens, _ in items], batch_first=True)


def sort_with_lengths(items):
    return sort_in_place(items[:]), torch.tensor(sorted((len(tokens) for tokens, _ in items), reverse=True))


def sort_with_labels(items):
    return {"tokens": sort_in_place(items := items[:]), "labels": [label for _, label in items]}


def mix_up(items):
    labels = torch.tensor([label for _, label in items])
    return pad_sequence([tokens for tokens, _ in items], batch_first=True), labels, labels.flip(0)


@pytest.mark.parametrize(
    ("collate", "workers"), [(sort_in_place, 1), (sort_with_lengths, 0), (sort_with_labels, 0), (mix_up, 0)]
)
def test_a_collate_fn_that_sorts_gives_no_position(collate, workers):
    samples = [(torch.ones(index + 1), 7 * index) for index in range(200)]
    data = DataLoader(samples, 4, collate_fn=collate, num_workers=workers)
    table = trainer().predict(net(predict_step=lambda self, batch: torch.ones(4)), data).table()
    assert list(table["index"]) == (list(range(200)) if collate is mix_up else [None] * 200)


def test_a_stream_counts_the_samples_of_steps_that_returned_none():
    skipping = net(predict_step=lambda self, batch, index: None if index == 1 else batch)
    table = trainer().predict(skipping, LOADERS["stream"]()).table()
    assert table["index"].tolist() == table["output"].tolist() == [*range(4), *range(8, SAMPLES)]


def test_one_sample_in_each_step():
    result = trainer().predict(
        net(predict_step=lambda self, batch: batch.float().sum()), shuffled(batch_size=1)
    )
    assert result.table()["index"].tolist() == result.table()["output"].tolist() != list(range(SAMPLES))
    images = DataLoader(torch.arange(4.0)[:, None, None].expand(4, 3, 5), None, shuffle=True)
    table = trainer().predict(net(predict_step=lambda self, image: image[0]), images).table()
    assert [row.tolist() for row in table["output"]] == [[index] * 5 for index in table["index"]]


@pytest.mark.parametrize("most_slots", [1, 4096])
def test_which_fields_are_columns(most_slots, monkeypatch):
    monkeypatch.setattr(store, "MOST_SLOTS", most_slots)

    def output(width, **more):
        ids = torch.ones(2, width, dtype=torch.bfloat16)
        parts = {"boxes": [torch.zeros(width), torch.zeros(0)], "scores": [0.5, 1.5]}
        return {
            "loss": 1.0,
            "per_class": torch.ones(width + 1),
            "name": "ab",
            "ids": ids,
            "parts": parts,
        } | more

    assert table_of([output(1), None, output(2, late=np.array(["a", "b"]))]) == {
        "index": [0, 1, 4, 5],
        "ids": [[1], [1], [1, 1], [1, 1]],
        "parts.boxes": [[0], [], [0, 0], []],
        "parts.scores": [0.5, 1.5, 0.5, 1.5],
        "late": [None, None, "a", "b"],
    }
    assert list(table_of([output(1)], keys=["parts.scores"])) == ["index", "parts.scores"]
    with pytest.raises(ValueError, match="'per_class' has the length 3 in batch 1, of 2 samples"):
        table_of([output(1), output(2)], keys=["per_class"])
    with pytest.raises(ValueError, match=r"No field.*'loss' has a single value.*reduction='none'"):
        table_of([{"loss": 1.0}])
    assert table_of([{"loss": 1.0}, {"loss": 1.0, "found": [[], []]}]) == {"index": [2, 3], "found": [[], []]}
    assert table_of([{"index": torch.tensor([7, 9])}]) == {"index": [7, 9]}


@pytest.mark.parametrize("size", [2, 3])
def test_an_output_that_is_a_list_or_tuple(size):
    ones, texts, index = torch.ones(size), ["a"] * size, list(range(size))
    assert table_of([(ones, texts)], size) == {"index": index, "0": [1] * size, "1": texts}
    assert table_of([[ones, 2 * ones]], size) == {"index": index, "0": [1] * size, "1": [2] * size}
    assert table_of([texts], size) == table_of([tuple(texts)], size) == {"index": index, "output": texts}
    assert table_of([[torch.ones(5)] * size], size) == {"index": index, "output": [[1] * 5] * size}


def test_a_squeezed_last_batch_of_one():
    squeezing = net(predict_step=lambda self, batch: batch[:, None].expand(-1, 3).squeeze())
    table = trainer().predict(squeezing, shuffled()).table()
    assert np.stack(table["output"]).tolist() == [[index] * 3 for index in table["index"]]


def test_without_a_batch_size_the_fields_must_agree():
    def result(batches):
        return trainer().predict(net(predict_step=lambda self, batch: batch), batches)

    table = result([{"t": ["a", "b"], "n": 1}, {"t": ["c"], "n": 1}]).table()
    assert (list(table), table["index"].tolist(), table["t"]) == (["index", "t"], [0, 1, 2], ["a", "b", "c"])
    with pytest.raises(ValueError, match=r"size of batch 0 is not known.*table\('t'\)"):
        result([{"t": ["a", "b"], "u": ["c"]}]).table()


def test_pandas_takes_it_and_loaders_are_not_mixed():
    def wide(self, batch):
        return {
            "score": -batch.float(),
            "logits": batch[:, None].expand(-1, 3),
            "ids": [[1] * i for i in batch],
        }

    result = trainer().predict(net(predict_step=wide), [shuffled(), shuffled()])
    frame = pd.DataFrame(result.select(dataloader_idx=1).table()).nlargest(3, "score")
    assert (frame["index"].tolist(), frame["ids"].tolist()) == ([0, 1, 2], [[], [1], [1, 1]])
    assert frame["logits"].iloc[2].tolist() == [2, 2, 2]
    with pytest.raises(ValueError, match=r"select\(dataloader_idx=0\)"):
        result.table()

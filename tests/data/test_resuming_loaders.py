"""A resumed loader gives what the unbroken one does, or the unused samples, or says that it cannot."""

import itertools
import random
import shutil

import pytest
import torch
from data.loaders import INDICES, LOADERS, SIZE, Numbers, stream, torchdata
from data.reading import BARE, Reader, batches_of
from torch.utils.data import DataLoader, IterableDataset, Sampler, Subset, TensorDataset, get_worker_info

import treadle
from treadle.data.map_style import MapStyleLoader
from treadle.utils.messages import TreadleWarning

pytestmark = pytest.mark.filterwarnings("ignore", "error::treadle.utils.messages.TreadleWarning")
SAVED = {"enable_checkpointing": True, "ckpt_path": "last"}


def job(make, look=torch.Tensor.tolist, **options):
    treadle.seed_everything(0, verbose=False)
    return batches_of(make(), look, **options)


def assert_resumes_exactly(make, stops, look=torch.Tensor.tolist):
    parts = [job(make, look, max_epochs=3, max_steps=stop, **SAVED) for stop in (*stops, -1)]
    assert [batch for part in parts for batch in part] == job(make, look, max_epochs=3)


def indices_in(batches):
    return sorted(int(value) for batch in batches for value in batch)


@pytest.mark.parametrize("name", LOADERS)
def test_a_resume_is_exact_within_and_between_epochs(name):
    assert_resumes_exactly(lambda: LOADERS[name](3), stops=(1, 4, 6))


@pytest.mark.parametrize(
    ("name", "persistent"),
    [("dataset by epoch", True), ("buckets", False), ("hf shuffled", True), ("hf torchdata", True)],
)
def test_a_resume_is_exact_with_workers(name, persistent):
    assert_resumes_exactly(lambda: LOADERS[name](3, num_workers=2, persistent_workers=persistent), stops=[6])


@pytest.mark.parametrize("stop", [2, 4, 6])
def test_a_list_that_is_shuffled_in_place_resumes_in_the_same_process(stop):
    loader = LOADERS["shuffled files"](3)
    parts = [job(lambda: loader, max_epochs=3, max_steps=steps, **SAVED) for steps in (stop, -1)]
    assert parts[0] + parts[1] == job(lambda: LOADERS["shuffled files"](3), max_epochs=3)


def test_an_iterator_that_outlasts_epochs_is_named():
    class Cycles(Sampler):
        def __init__(self):
            self.turns = itertools.cycle(INDICES)

        def __iter__(self):
            return itertools.islice(self.turns, 5)

    def make():
        return DataLoader(INDICES, 3, sampler=Cycles())

    job(make, max_epochs=1, **SAVED)
    with pytest.warns(TreadleWarning, match="iterator `sampler.turns` cannot be saved"):
        job(make, max_epochs=2, **SAVED)


class Multiscale:
    """A `collate_fn` that changes its batches at every second call."""

    def __init__(self):
        self.calls = 0
        self.period = 2

    def __call__(self, samples):
        self.calls += 1
        return torch.tensor(samples) * (1 + self.calls // self.period % 2)


@pytest.mark.parametrize("stop", [2, 4, 6])
@pytest.mark.parametrize("is_combined", [False, True])
def test_a_counter_that_no_checkpoint_holds_is_named(stop, is_combined, caplog):
    def make():
        loader = DataLoader(INDICES, 3, collate_fn=Multiscale())
        return {"one": loader} if is_combined else loader

    caplog.set_level("INFO", "treadle")
    job(make, str, max_epochs=3, max_steps=stop, **SAVED)
    assert "counters" not in caplog.text
    job(make, str, max_epochs=3, **SAVED)
    assert caplog.text.count(f"counters: `collate_fn.calls` was {stop} and is 0. If") == 1


def test_a_counter_that_is_still_there_is_not_named(caplog):
    caplog.set_level("INFO", "treadle")
    loader = DataLoader(INDICES, 3, collate_fn=Multiscale())
    parts = [job(lambda: loader, max_epochs=3, max_steps=stop, **SAVED) for stop in (6, -1)]
    assert parts[0] + parts[1] == job(lambda: DataLoader(INDICES, 3, collate_fn=Multiscale()), max_epochs=3)
    assert "counters" not in caplog.text


def test_nested_loaders_resume_exactly():
    def make():
        return {"pair": [LOADERS["own lists"](3), LOADERS["shards"](5)], "one": LOADERS["closure"](6)}

    assert_resumes_exactly(make, (3, 4, 6), lambda batch: torch.cat([*batch["pair"], batch["one"]]).tolist())


def test_a_validation_stream_is_whole_again_after_a_resume_within_it():
    class Stops(Reader):
        def validation_step(self, batch):
            self.seen += batch["x"].tolist()
            if self.look and len(self.seen) == 4:
                self.trainer.terminate()

        def training_step(self, batch):
            return -self.weight

    seen = []
    for stops in (True, False):
        trainer = treadle.Trainer(**BARE | {"enable_checkpointing": True}, max_epochs=1, val_check_interval=1)
        trainer.fit(module := Stops(stops), [0, 0], torchdata(stream(False), 4), ckpt_path="last")
        seen += module.seen
    assert seen == INDICES * 2


def test_what_the_steps_tell_a_sampler_is_restored():
    class HardestFirst(Sampler):
        def __init__(self):
            self.losses = torch.zeros(SIZE)

        def __iter__(self):
            return iter(self.losses.argsort(stable=True).tolist())

    def make():
        samplers.append(HardestFirst())
        return DataLoader(INDICES, 3, sampler=samplers[-1])

    def look(batch):
        samplers[-1].losses[batch] += torch.rand(3)
        return batch.tolist()

    samplers = []
    assert_resumes_exactly(make, [2, 7], look)


@pytest.mark.parametrize("name", ["deep generator", "own lists", "endless stream", "torchdata", "combined"])
def test_a_batch_whose_step_failed_is_the_next_in_the_saved_state(name):
    def make():
        return [LOADERS["closure"](3), LOADERS["shards"](6)] if name == "combined" else LOADERS[name](3)

    def look(batch):
        return [int(value) for value in (torch.cat(batch) if name == "combined" else batch)]

    class Fails(Reader):
        def training_step(self, batch):
            if self.global_step == 2:
                self.trainer.save_checkpoint("failed.ckpt")
                raise MemoryError
            return super().training_step(batch)

    treadle.seed_everything(0, verbose=False)
    with pytest.raises(MemoryError):
        treadle.Trainer(max_epochs=1, **BARE).fit(failed := Fails(look), make())
    assert failed.seen + job(make, look, ckpt_path="failed.ckpt") == job(make, look)


@pytest.mark.parametrize(
    ("name", "workers"),
    [
        *((name, 0) for name in ("closure", "own lists", "endless sampler", "buckets", "shards", "subclass")),
        *((name, 0) for name in ("endless stream", "torchdata", "hf torchdata", "hf shuffled torchdata")),
        ("closure", 1),
        ("buckets", 1),
        ("shards", 2),
    ],
)
def test_with_another_batch_size_each_sample_comes_once(name, workers):
    def run(batch_size, **options):
        return job(lambda: LOADERS[name](batch_size, num_workers=workers), **options, **SAVED)

    first, second, rest = run(3, max_steps=1), run(1, max_steps=2), run(2)
    assert indices_in(first + second + rest) == INDICES
    assert list(map(len, first + second)) == [3, 1]
    assert max(map(len, rest)) == 2


def test_the_length_follows_another_batch_size():
    batches_of(DataLoader(INDICES, 4, shuffle=True), max_steps=1, **SAVED)
    module = Reader(lambda _: (module.trainer.num_training_batches, module.trainer.is_last_batch))
    treadle.Trainer(max_epochs=2, **BARE).fit(module, DataLoader(INDICES, 3, shuffle=True), ckpt_path="last")
    assert module.seen == [(4, False), (4, False), (4, True), *[(4, False)] * 3, (4, True)]


@pytest.mark.parametrize("hook", ["on_train_epoch_start", "on_train_epoch_end"])
def test_a_length_that_a_hook_sets_resumes_exactly(hook):
    def grow(self):
        self.data.indices = range(len(self.data) + 2)

    def run(**options):
        treadle.seed_everything(0, verbose=False)
        module = type("Grows", (Reader,), {hook: grow})(torch.Tensor.tolist)
        module.data = Subset(INDICES, range(4))
        trainer = treadle.Trainer(
            **BARE | {"enable_checkpointing": "max_steps" in options}, max_epochs=3, **options
        )
        trainer.fit(module, DataLoader(module.data, 2, shuffle=True), ckpt_path="last" if options else None)
        return module.seen

    unbroken = run()
    assert [batch for stop in (1, 2, 3, 4, 7, -1) for batch in run(max_steps=stop)] == unbroken


class Unsaved(Sampler):
    """Its order comes from outside."""

    def __init__(self, seed):
        self.order = lambda: random.Random(seed).sample(INDICES, SIZE)

    def __iter__(self):
        return iter(self.order())


class Rows(IterableDataset):
    def __init__(self, rows):
        self.read = lambda: rows

    def __iter__(self):
        return iter(self.read())


CHANGED = {
    "order of its samples": lambda new: DataLoader(INDICES, 2, sampler=Unsaved(new)),
    "dataset length was 12 and is 13": lambda new: DataLoader(range(12 + new), 2, shuffle=True),
    "contents of dataset.tensors": lambda new: DataLoader(TensorDataset(torch.arange(12) + new), 2),
    "contents of the list": lambda new: list(torch.arange(12).view(6, 2) + new),
    "contents of its batches": lambda new: DataLoader(Rows(range(new, 12)), 2),
    "ends before": lambda new: DataLoader(Rows(range(2 if new else 12)), 2),
    "in loader 'b', the contents": lambda new: {
        "a": DataLoader(INDICES),
        "b": DataLoader(range(new, 6 + new)),
    },
}


@pytest.mark.parametrize("message", CHANGED)
def test_a_resume_that_is_not_exact_names_what_differs(message):
    batches_of(CHANGED[message](0), max_steps=3, **SAVED)
    with pytest.warns(TreadleWarning, match=f"not exact. The train loader .*{message}"):
        batches_of(CHANGED[message](1), **SAVED)


def test_other_data_is_noticed_between_epochs_too():
    batches_of(DataLoader(INDICES, 2), **SAVED)
    with pytest.warns(TreadleWarning, match="dataset length was 12 and is 4"):
        assert len(batches_of(DataLoader(INDICES[:4], 2), max_epochs=2, **SAVED)) == 2


def test_a_batch_sampler_with_another_order_still_gives_each_sample_once():
    def make(seed):
        order = Unsaved(seed).order
        batches = type("Batches", (), {"__iter__": lambda _: zip(order()[::2], order()[1::2], strict=True)})
        return DataLoader(INDICES, batch_sampler=batches())

    first = batches_of(make(0), max_steps=3, **SAVED)
    with pytest.warns(TreadleWarning, match="order of its samples"):
        assert indices_in(first + batches_of(make(1), **SAVED)) == INDICES


def test_a_cache_or_a_step_that_changes_its_batch_is_no_difference():
    class Cached(Numbers):
        def __init__(self):
            self.cache = torch.zeros(SIZE)

        def __getitem__(self, index):
            self.cache[index] = index
            return index

    assert_resumes_exactly(lambda: DataLoader(Cached(), 3), stops=(2, 4, 6))
    shutil.rmtree("checkpoints")
    assert_resumes_exactly(lambda: LOADERS["shards"](3), [2], lambda batch: batch.add_(1).tolist())


def test_another_batch_size_after_a_worker_has_run_out_says_that_it_is_not_exact():
    class Uneven(IterableDataset):
        def __iter__(self):
            return iter(INDICES * 2 if get_worker_info().id else [])

    batches_of(DataLoader(Uneven(), 3, num_workers=2), max_steps=3, **SAVED)
    with pytest.warns(TreadleWarning, match="not exact"):
        batches_of(DataLoader(Uneven(), 2, num_workers=2), **SAVED)


def test_a_checkpoint_does_not_depend_on_the_names_of_treadles_loader_classes(monkeypatch):
    def make():
        return DataLoader(range(8), 2, shuffle=True)

    first = job(make, max_epochs=1, max_steps=2, **SAVED)
    monkeypatch.setattr("treadle.data.stage_loaders.MapStyleLoader", type("Renamed", (MapStyleLoader,), {}))
    assert first + job(make, max_epochs=1, **SAVED) == job(make, max_epochs=1)

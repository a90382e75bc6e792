"""The loader workers that autotune adds give the samples that the user's loader would have given."""

import multiprocessing
import os

import pytest
import torch
import toys
from autotune_toys import ConvNet, Images, fastest_with, images
from distributed.ranks import on_ranks
from torch.utils.data import DataLoader

import treadle
from treadle.autotune import Tuning


def fit(make_data, autotune=True, make_callback=lambda data: None, **options):
    module, data = ConvNet(), make_data()
    trainer = toys.trainer(max_epochs=3, autotune=autotune, callbacks=make_callback(data), **options)
    trainer.fit(module, data)
    return module, trainer.tuning


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"drop_last": True, "generator": 3},
        {"num_workers": 1},
        {"num_workers": 1, "persistent_workers": True},
    ],
)
def test_other_workers_change_neither_the_order_nor_the_weights(options):
    def make_data():
        generator = {"generator": torch.Generator().manual_seed(3)} if "generator" in options else {}
        return images(Images(46, noise="num_workers" in options), **options | generator)

    def count_workers(_):
        return toys.listener(
            on_train_batch_end=lambda *_: counts.append(len(multiprocessing.active_children()))
        )

    counts, workers = [], options.get("num_workers", 0) + 1
    with fastest_with(workers=workers):
        tuned, tuning = fit(make_data, make_callback=count_workers)
    plain, _ = fit(make_data, autotune=False)
    assert tuning == Tuning(workers=workers)
    assert set(counts[5:]) - {0} == {workers}
    assert tuned.seen == plain.seen
    toys.assert_equal(tuned, plain)
    assert not multiprocessing.active_children()


def test_augmentations_in_added_workers_differ_between_batches_and_epochs():
    values = []
    callback = toys.listener(
        on_train_batch_end=lambda _, __, batch, ___: values.extend(batch[0][:, 0, 0, 0].tolist())
    )
    with fastest_with(workers=1):
        _, tuning = fit(lambda: images(Images(noise=1), shuffle=False), make_callback=lambda _: callback)
    assert tuning.workers == 1
    assert len(set(values)) == 3 * 48


class Counting(Images):
    reads = 0

    def __getitem__(self, index):
        self.reads += 1
        return self.images[index] * self.reads / 100, index


class WithFile(Images):
    def __init__(self):
        super().__init__()
        self.file = open(os.devnull)  # noqa: SIM115


class WithModel(Images):
    def __init__(self):
        super().__init__()
        self.teacher = torch.nn.Linear(1, 1)


class ByProcess(Images):
    def __getitem__(self, index):
        return self.images[index] + (torch.utils.data.get_worker_info() is None), index


class OwnOrder:
    def __iter__(self):
        return iter(range(48))


@pytest.mark.parametrize(
    ("make_data", "reason"),
    [
        (lambda: images(Counting()), "the dataset changes during an epoch"),
        (lambda: images(WithFile()), "holds a TextIOWrapper"),
        (lambda: images(WithModel()), "holds a model"),
        (lambda: images(ByProcess()), "the workers gave other batches"),
        (lambda: DataLoader(Images(), 4, sampler=OwnOrder()), "a sampler that is not torch's"),
        (lambda: list(images()), "only those of a single map-style DataLoader"),
    ],
)
def test_a_loader_that_workers_would_change_gets_none(make_data, reason, capsys):
    with fastest_with(workers=1):
        tuned, tuning = fit(make_data)
    assert tuning == Tuning()
    assert reason in capsys.readouterr().err
    toys.assert_equal(tuned, fit(make_data, autotune=False)[0])


@pytest.mark.parametrize("is_mid_epoch", [False, True])
@pytest.mark.parametrize("in_place", [False, True])
def test_a_hooks_change_to_the_dataset_reaches_the_next_batch(is_mid_epoch, in_place):
    def make_callback(data):
        def change(trainer, *_):
            if trainer.global_step == (17 if is_mid_epoch else 12):
                images = data.dataset.images
                data.dataset.images = images.mul_(2) if in_place else images * 2

        return toys.listener(**{"on_train_batch_end" if is_mid_epoch else "on_train_epoch_start": change})

    with fastest_with(workers=1):
        tuned, tuning = fit(images, make_callback=make_callback)
    assert tuning.workers == (None if is_mid_epoch else 1)
    toys.assert_equal(tuned, fit(images, False, make_callback)[0])


@pytest.mark.cpu_only
@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
@on_ranks(2)
def test_ranks_take_the_choice_that_suits_the_slowest(size, strategy):
    options = {"accelerator": "cpu", "devices": size, "strategy": strategy}
    is_first = treadle.Trainer(**options).is_global_zero
    with fastest_with(workers=1, **{"channels_last": True} if is_first else {}):
        tuned, tuning = fit(lambda: images(Images(46)), **options)
    plain, _ = fit(lambda: images(Images(46)), autotune=False, **options)
    assert tuning == Tuning(workers=1)
    assert tuned.seen == plain.seen
    toys.assert_equal(tuned, plain)


@pytest.mark.cpu_only
@on_ranks(2)
def test_a_step_with_a_collective_is_not_tried(size):
    class Gathers(ConvNet):
        def training_step(self, batch, batch_idx):
            torch.distributed.all_reduce(torch.ones(1))
            return self.loss(batch)

    trainer = toys.trainer(max_epochs=2, autotune=True, accelerator="cpu", devices=size)
    with fastest_with(channels_last=True):
        trainer.fit(Gathers(), images())
    assert trainer.tuning == Tuning()

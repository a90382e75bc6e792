"""Whatever the loader, the ranks together see each sample once, and fillers reach nothing."""

import random
from collections import defaultdict

import numpy as np
import pytest
import torch
from distributed.ranks import on_ranks
from distributed.toys import Net, Own, assert_same, by_hand, loader, make_trainer, rank, samples
from distributed.whole_loaders import LOADERS, NUMBERS, SIZE, Stream
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, Subset, WeightedRandomSampler

import treadle


class Echo(Net):
    def __init__(self):
        super().__init__()
        self.epochs, self.own, self.fillers = [], [], []

    def training_step(self, batch):
        self.own.append(batch.tolist())
        return {"loss": self.scale.sum(), "values": batch}

    def training_epoch_end(self, result):
        self.epochs.append(result.cat("values").tolist())

    def validation_step(self, batch):
        self.log("count", float(len(batch)), reduce_fx="sum")
        return batch


@on_ranks(2, pytest.param(3, marks=pytest.mark.slow))
def test_each_sample_comes_once_in_every_epoch(size):
    wrong = {}
    for name, make in LOADERS.items():
        model = Echo()
        run = make_trainer(max_epochs=2, num_sanity_val_steps=1).fit(model, make(4), make(4))
        if list(map(sorted, model.epochs)) != [NUMBERS] * 2 or run.metrics["count"] != SIZE:
            wrong[name] = model.epochs, run.metrics["count"]
        elif name.startswith("ordered") and model.epochs[0] != NUMBERS:
            wrong[name] = model.epochs
    assert not wrong, wrong


@on_ranks(2, 3)
def test_the_last_global_batch_is_shared_or_dropped(size):
    for count in (4 * size + 3, 8 * size - 2):
        model, trainer = Echo(), make_trainer()
        trainer.fit(model, DataLoader(torch.arange(count), 4))
        assert model.own[-1] == torch.arange(4 * size, count).tensor_split(size)[rank()].tolist()
    full = SIZE - SIZE % (3 * size)
    for make in (
        lambda: DataLoader(NUMBERS, 3, drop_last=True),
        lambda: DataLoader(Stream(), 3, drop_last=True),
        lambda: DataLoader(NUMBERS, 3, sampler=DistributedSampler(NUMBERS, shuffle=False), drop_last=True),
        lambda: DataLoader(NUMBERS, 3, sampler=range(rank(), SIZE, size), drop_last=True),
    ):
        run = make_trainer().fit(model := Echo(), make())
        assert (sorted(model.epochs[0]), run.global_step) == (NUMBERS[:full], full // (3 * size))


@on_ranks(2)
def test_batch_norm_is_not_given_a_single_sample_by_sharing(size):
    assert make_trainer().fit(Net(nn.BatchNorm1d), loader(9)).global_step == 2


@on_ranks(2)
def test_a_sampler_that_divides_by_itself_keeps_its_batches_and_states_its_length(size):
    class Estimates(Echo):
        def configure_optimizers(self):
            self.estimate = self.trainer.estimated_stepping_batches
            return super().configure_optimizers()

    for sampler in (DistributedSampler(range(40)), range(rank(), 40, 2)):
        run = make_trainer().fit(model := Estimates(), data := DataLoader(range(40), 4, sampler=sampler))
        assert model.own == [batch.tolist() for batch in data]
        assert model.estimate == run.global_step == 5


@on_ranks(2)
def test_nothing_is_divided_without_use_distributed_sampler(size):
    whole = DistributedSampler(NUMBERS, num_replicas=1, rank=0, shuffle=False)
    for data in (DataLoader(NUMBERS, 4), DataLoader(NUMBERS, 4, sampler=whole), DataLoader(Stream(), 4)):
        make_trainer(use_distributed_sampler=False).fit(model := Echo(), data)
        assert model.own == [batch.tolist() for batch in data]


@on_ranks(2)
def test_weighted_samplers_draw_one_epoch_whatever_their_seeds(size):
    generator = torch.Generator().manual_seed(rank())
    sampler = WeightedRandomSampler(torch.arange(SIZE) + 1, 30, generator=generator)
    make_trainer().fit(model := Echo(), DataLoader(NUMBERS, 4, sampler=sampler))
    assert model.epochs[0] == list(
        WeightedRandomSampler(sampler.weights, 30, generator=generator.manual_seed(0))
    )


@on_ranks(2)
def test_loaders_that_cannot_be_divided_are_named(size):
    class Slices(DataLoader):
        def __iter__(self):
            return iter(self.dataset.split(4))

    with pytest.warns(treadle.TreadleWarning, match="Seed the split"):
        make_trainer().fit(Echo(), DataLoader(Subset(NUMBERS, random.Random(rank()).sample(NUMBERS, 30)), 4))
    with pytest.raises(ValueError, match="__iter__ does not use the loader's sampler"):
        make_trainer().fit(Echo(), Slices(torch.arange(8)))


@on_ranks(3)
def test_a_filler_reaches_no_attribute_and_no_all_gather(size):
    seen = []

    class Collects(Net):
        shared = []  # noqa: RUF012

        def on_validation_epoch_start(self):
            self.outputs, self.by_name, self.count = [], defaultdict(list), 0
            self.total, self.histogram = torch.zeros(()), np.zeros(3)

        def validation_step(self, batch):
            seen.append((self.trainer.is_filler_batch, self.all_gather(batch).flatten(0, 1).tolist()))
            self.outputs.append(batch)
            self.shared.append(batch)
            self.by_name["all"] += batch.tolist()
            self.count += len(batch)
            self.total += batch.sum()
            self.histogram += 1

        def on_validation_epoch_end(self):
            self.everything = self.all_gather(
                torch.cat(self.outputs) if self.outputs else torch.empty(0).long()
            )

    own = [torch.arange(5).split(3), [], [torch.arange(5, 8)]][rank()]
    make_trainer().validate(model := Collects(), Own(own))
    assert seen == [(rank() == 1, [0, 1, 2, 5, 6, 7]), (rank() > 0, [3, 4])]
    assert model.everything.tolist() == [list(range(8))]
    values = [value for batch in own for value in batch.tolist()]
    assert (model.by_name["all"], model.count, model.total) == (values, len(values), sum(values))
    assert len(model.shared) == len(model.outputs) == model.histogram[0] == len(own)


@on_ranks(2, 3)
def test_a_contrastive_loss_over_unequal_parts_and_fillers(size):
    class Contrastive(Net):
        def training_step(self, batch):
            own = self(batch)
            return (own @ self.all_gather(own, sync_grads=True).flatten(0, 1).T).logsumexp(1).mean()

        def loss(self, batch):
            return (self(batch) @ self(batch).T).logsumexp(1).mean()

    for count in (3 * size + 5, 3 * size + 1):
        make_trainer().fit(model := Contrastive(), loader(count))
        assert_same(model, by_hand(Contrastive(), samples(count).split(3 * size)))


@on_ranks(3)
def test_metrics_that_keep_lists_on_ranks_with_few_batches_or_none(size):
    from torchmetrics import AUROC, PearsonCorrCoef
    from torchmetrics.retrieval import RetrievalMAP

    def update(model, scores):
        model.auroc.update(scores[:, :3].softmax(1), scores[:, 1:].argmax(1))
        model.ranking.update(scores[:, 0].sigmoid(), scores[:, 1] > 0, indexes=(scores[:, 2] > 0).long())
        model.pearson.update(scores[:, 0], scores[:, 1])

    class Measures(Net):
        def __init__(self):
            super().__init__()
            self.auroc, self.ranking = AUROC("multiclass", num_classes=3), RetrievalMAP()
            self.pearson = PearsonCorrCoef()

        def validation_step(self, batch):
            update(self, batch)
            self.log_dict({"auroc": self.auroc, "pearson": self.pearson})

        def on_validation_epoch_end(self):
            self.log("ranking", self.ranking.compute())

    data, expected = samples(24), Measures()
    update(expected, data)
    own = [data[:18].split(6), [], [data[18:]]][rank()]
    for name, value in make_trainer().validate(Measures(), Own(own)).metrics.items():
        getattr(expected, name)._to_sync = False
        assert value == pytest.approx(getattr(expected, name).compute().item(), abs=1e-6)


@pytest.mark.slow
@on_ranks(2, 3)
def test_combined_loaders_divide_each_in_its_own_way(size):
    class Pairs(Echo):
        def training_step(self, batch):
            return super().training_step(batch["long"])

    short = DataLoader(range(13), 2, shuffle=True, generator=torch.Generator().manual_seed(rank()))
    for name in ("distributed", "own generator", "ordered stream"):
        make_trainer(max_epochs=2).fit(model := Pairs(), {"long": LOADERS[name](2), "short": short})
        assert list(map(sorted, model.epochs)) == [NUMBERS] * 2, name

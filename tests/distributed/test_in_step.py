"""Each sample counts once, and no rank's lone decision hangs the others."""

import os
import time
from collections import Counter
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from distributed.ranks import on_ranks
from distributed.toys import Net, Own, assert_same, by_hand, loader, make_trainer, rank, samples
from torch import nn
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, WeightedRandomSampler, random_split

import treadle
from treadle.callbacks import EarlyStopping, LambdaCallback
from treadle.distributed import rank_zero_only
from treadle.loggers import CSVLogger


class Echo(Net):
    """Returns and logs the numbers that it is given."""

    def training_step(self, batch, batch_idx):
        return {"loss": self.scale.sum(), "values": batch}

    def validation_step(self, batch, batch_idx):
        self.log("mean", batch.double().mean())
        self.log("count", float(len(batch)), reduce_fx="sum")
        return batch

    def predict_step(self, batch, batch_idx):
        return batch

    def training_epoch_end(self, result):
        self.seen = result.cat("values").tolist()
        self.log("seen", float(len(self.seen)), reduce_fx="sum")


@pytest.mark.parametrize("workers", [0, 1])
@on_ranks(2, 3)
def test_metrics_and_results_are_whole_and_in_order(size, workers):
    numbers = DataLoader(torch.arange(101), 8, num_workers=workers)
    result = make_trainer().validate(Echo(), numbers)
    assert result.metrics == {"mean": 50, "count": 101}
    assert result.cat().tolist() == make_trainer().predict(Echo(), numbers).cat().tolist() == list(range(101))


@on_ranks(3)
def test_ranks_with_unequal_numbers_of_batches(size):
    own = [[], list(torch.arange(20).split(3)), [torch.arange(20, 25)]][rank()]
    assert make_trainer().validate(Echo(), Own(own)).metrics == {"mean": 12, "count": 25}


@on_ranks(2)
def test_split_batches_and_wrapped_metrics_are_whole(size):
    from torchmetrics import MinMaxMetric, SumMetric

    class Splits(Net):
        truncated_bptt_steps = 2

        def validation_step(self, batch, hiddens):
            self.total.update(batch.sum())
            self.log_dict({"mean": batch.mean(), "total": self.total})

    model, data = Splits(), [torch.ones(1, 6), torch.zeros(2, 1), torch.full((2, 1), 2.0)]
    model.total = MinMaxMetric(SumMetric())
    expected = {"mean": 1, "total_raw": 10, "total_min": 10, "total_max": 10}
    assert make_trainer().validate(model, data).metrics == expected


@on_ranks(2)
def test_torchmetrics_count_no_filler(size):
    from torchmetrics import MeanMetric

    class Measures(Net):
        def validation_step(self, batch, batch_idx):
            self.metric(batch)
            self.log("mean", self.metric)

    model = Measures()
    model.metric = MeanMetric()
    assert make_trainer().validate(model, DataLoader(torch.arange(101.0), 8)).metrics == {"mean": 50}


@on_ranks(2)
def test_names_are_matched_whoever_logs_them(size):
    class Disagrees(Net):
        def training_step(self, batch, batch_idx):
            for name in ("a", "b", "lone")[:: 1 if rank() else -1][not rank() :]:
                self.log(name, float(len(name) + ord(name[0]) + rank()), on_epoch=True)
            return self.loss(batch)

    metrics = make_trainer(log_every_n_steps=1).fit(Disagrees(), loader(12)).metrics
    assert [metrics[name] for name in ("a_epoch", "b_step", "lone_epoch")] == [98.5, 99.5, 113]


@pytest.mark.parametrize("kind", ["shuffled", "weighted", "batches", "distributed"])
@on_ranks(2)
def test_a_sampler_keeps_its_distribution(size, kind):
    data, model = torch.arange(22), Echo()
    options = {
        "shuffled": {"shuffle": True, "batch_size": 3},
        "weighted": {"sampler": WeightedRandomSampler([0] * 20 + [1, 9], 400), "batch_size": 50},
        "batches": {"batch_sampler": BatchSampler(range(21, -1, -1), 5, drop_last=False)},
        "distributed": {"sampler": DistributedSampler(data), "batch_size": 3},
    }[kind]
    metrics = make_trainer(max_epochs=2).fit(model, DataLoader(data, **options)).metrics
    assert metrics["seen"] == len(model.seen)  # It is not reduced again.
    if kind == "weighted":
        assert Counter(model.seen) == {20: pytest.approx(40, abs=20), 21: pytest.approx(360, abs=20)}
    else:
        assert sorted(model.seen) == list(range(22)) != model.seen


@on_ranks(2)
def test_rng_state_agrees_through_setup_and_differs_in_steps(size):
    class Draws(Net):
        def setup(self, stage):
            self.part = random_split(range(100), [10, 90])[0].indices

        def training_step(self, batch, batch_idx):
            self.noise = torch.rand(()).item()
            return self.loss(batch)

    for seed in (0, rank()):
        model, trainer = Draws(seed=seed), make_trainer()
        trainer.fit(model, loader(6))
        first, second = trainer.strategy.gather_objects((model.part, model.noise))
        assert first[0] == second[0] and first[1] != second[1]


@pytest.mark.parametrize(
    ("hook", "askers", "steps"),
    [
        ("on_train_batch_end", (0, 1, 2), 3),
        ("on_train_batch_end", (1,), 4),
        ("on_train_batch_start", (0, 1, 2), 2),
        ("on_train_batch_start", (0, 2), 3),
    ],
)
@on_ranks(3)
def test_a_stop_acts_at_once_if_all_ask_and_else_a_batch_later(size, hook, askers, steps):
    def ask(trainer, module, *arguments):
        if arguments[-1] == 2 and rank() in askers:
            trainer.terminate()

    model = Net()
    run = make_trainer(callbacks=LambdaCallback(**{hook: ask})).fit(model, loader(90))
    assert (run.stop_reason, run.global_step) == (treadle.StopReason.TERMINATED, steps)
    assert_same(model, by_hand(Net(), samples(90).split(9)[:steps]))


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
@on_ranks(3)
def test_random_lone_requests_among_uneven_batches_change_nothing(size, strategy):
    import random

    class Pesters(treadle.Callback):
        dice, saves = random.Random(rank()), 0

        def ask(self, trainer, *arguments):
            if self.dice.random() < 0.3:
                trainer.request_save_point()

        on_train_batch_start = on_train_batch_end = on_validation_batch_end = on_after_update = ask

        def on_save_point(self, trainer, module):
            self.saves += 1

    class Validates(Net):
        def validation_step(self, batch, batch_idx):
            self.log("count", float(len(batch)), reduce_fx="sum")

    model, callback, rounds = Validates(), Pesters(), [samples(n).split(2) for n in (6, 6, 4, 2)]
    own = Own([batches[rank()] for batches in rounds if rank() < len(batches)])
    trainer = make_trainer(strategy=strategy, callbacks=callback, max_epochs=4)
    assert trainer.fit(model, own, own).metrics["count"] == 18
    assert trainer.strategy.gather_objects(callback.saves) == [callback.saves] * 3 and callback.saves > 4
    assert_same(model, by_hand(Net(), list(map(torch.cat, rounds)) * 4))


@on_ranks(2)
def test_a_collective_of_the_users_own_meets_a_filler_and_a_lone_request(size):
    class Reduces(Net):
        def training_step(self, batch, batch_idx):
            dist.all_reduce(torch.ones(1))
            if (batch_idx, rank()) == (0, 1):
                self.trainer.request_save_point()
            return self.loss(batch)

    model = Reduces()
    make_trainer().fit(model, loader(15))
    assert_same(model, by_hand(Net(), samples(15).split(6)))


@on_ranks(2)
def test_one_rank_ends_the_epoch_or_sets_should_stop(size):
    def ask(trainer, module, outputs, batch, batch_idx):
        if (batch_idx, rank()) == (1, 1):
            trainer.terminate_epoch() if trainer.current_epoch == 0 else setattr(trainer, "should_stop", True)

    run = make_trainer(callbacks=LambdaCallback(on_train_batch_end=ask), max_epochs=9).fit(Net(), loader(60))
    assert (run.stop_reason, run.global_step) == (treadle.StopReason.EARLY_STOPPED, 6)


@on_ranks(2)
def test_early_stopping_and_time_limits(size):
    stopper = EarlyStopping("mean", patience=2)
    numbers = DataLoader(torch.arange(9), 2)
    assert len(make_trainer(callbacks=stopper, max_epochs=9).fit(Echo(), numbers, numbers).history) == 3
    trainer = make_trainer(max_epochs=-1, max_time={"seconds": 0.05 if rank() else 1000})
    assert trainer.fit(Echo(), numbers, numbers).stop_reason is treadle.StopReason.MAX_TIME


@pytest.mark.parametrize("hook", ["on_train_batch_start", "on_train_batch_end"])
@on_ranks(3)
def test_collectives_in_a_batch_hook_that_a_filler_does_not_run(size, hook):
    gathered = []

    def collect(trainer, module, *arguments):
        gathered.append(module.all_gather(rank()).tolist())
        trainer.strategy.barrier()
        trainer.save_checkpoint(f"{arguments[-1]}.ckpt")
        assert trainer.strategy.broadcast(rank(), src=1) == 1
        if rank() == 0:
            trainer.request_save_point()

    own = Own([samples(2)] * (1 + 2 * (rank() > 0)))
    make_trainer(callbacks=LambdaCallback(**{hook: collect})).fit(Net(), own)
    assert gathered == [[0, 1, 2], [1, 2], [1, 2]][: len(own.batches)]
    assert torch.load("2.ckpt")["global_step"] == (3 if hook.endswith("end") else 2)


@on_ranks(2)
def test_files_and_data_preparation_come_from_rank_0(size):
    class Prepares(Echo):
        def prepare_data(self):
            time.sleep(0.1)
            with open("prepared", "x"):
                pass

        def setup(self, stage):
            assert os.path.exists("prepared")

    trainer = make_trainer(logger=CSVLogger("logs"), enable_checkpointing=True)
    numbers = DataLoader(torch.arange(9), 2)
    run = trainer.fit(Prepares(), numbers, numbers)
    assert (trainer.global_rank, trainer.world_size, trainer.is_global_zero) == (rank(), 2, rank() == 0)
    assert os.listdir(os.path.dirname(trainer.log_dir)) == ["version_0"] and os.path.exists(
        run.last_checkpoint
    )
    assert [trainer.strategy.reduce(torch.tensor(rank() + 1), None, op) for op in ("mean", "max")] == [1.5, 2]
    assert rank_zero_only(lambda: "ran")() == ["ran", None][rank()]


@on_ranks(2)
def test_a_trainer_for_one_device_runs_alone_within_a_job(size):
    if rank() == 0:
        assert make_trainer(devices=1).validate(Echo(), DataLoader(torch.arange(9), 2)).metrics["count"] == 9


@on_ranks(2)
def test_mistakes_get_an_error_on_every_rank(size):
    class GathersUnequal(Net):
        def training_step(self, batch, batch_idx):
            self.all_gather(batch.T)

    def save_on_first(trainer, module):
        if trainer.is_global_zero:
            trainer.save_checkpoint("alone.ckpt")

    with pytest.raises(ValueError, match=r"their first dimension, received \[\[4, 3\], \[4, 2\]\]"):
        make_trainer().fit(GathersUnequal(), loader(5))
    with pytest.raises(ValueError, match="Rank 1 and rank 0 built different models"):
        make_trainer().fit(Net(width=3 + rank()), loader(6))
    with pytest.raises(ValueError, match="is lazy"):
        make_trainer().fit(Net(nn.LazyLinear), loader(6))
    with pytest.raises(RuntimeError, match="rank 0 is at the start of save_checkpoint while rank 1"):
        make_trainer(callbacks=LambdaCallback(on_fit_end=save_on_first)).fit(Net(), loader(6))
    with pytest.raises(ValueError, match="started with 2 on each of 1"):
        make_trainer(devices=3)


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
@on_ranks(2)
def test_fit_again_then_test_the_best(size, strategy):
    class Tested(Net):
        def test_step(self, batch, batch_idx, dataloader_idx):
            self.log("loss", self.loss(batch))

    def stop_once(trainer, module):
        if trainer.global_step == 2:
            trainer.terminate()

    model, expected = Tested(momentum=0.9), by_hand(Net(momentum=0.9), samples(20).split(6))
    callback = LambdaCallback(on_after_update=stop_once)
    trainer = make_trainer(strategy=strategy, callbacks=callback, enable_checkpointing=True)
    assert [trainer.fit(model, loader(20)).global_step for _ in range(2)] == [2, 4]
    metrics = trainer.test(dataloaders={"a": loader(2), "b": loader(7)}).metrics
    assert list(metrics.values()) == pytest.approx([expected.loss(samples(n)).item() for n in (2, 7)])


@on_ranks(2)
def test_a_cycled_loader_with_fewer_batches_than_ranks(size):
    class Pairs(Net):
        def training_step(self, batch, batch_idx):
            return self.loss(batch["long"]) + self.loss(batch["short"])

    model, expected = Pairs(), Net()
    make_trainer().fit(model, {"long": loader(18), "short": loader(3)})
    expected.loss = lambda batch: Net.loss(expected, batch) + Net.loss(expected, samples(3))
    assert_same(model, by_hand(expected, samples(18).split(6)))


@on_ranks(2)
def test_a_step_calls_no_collective_beside_ddps(size):
    def other_collectives(steps):
        with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as reduces:  # noqa: SIM117
            with mock.patch.object(dist, "all_gather", wraps=dist.all_gather) as gathers:
                assert make_trainer().fit(Net(), loader(6 * steps)).global_step == steps
        return reduces.call_count + gathers.call_count

    assert other_collectives(21) - other_collectives(1) < 10  # A busy machine may hold a few steps up.


@pytest.mark.parametrize("missing", [[0], [1, 9], [1, 3, 5, 7, 9]])
@on_ranks(2)
def test_batches_that_are_none_are_skipped_and_predictions_stay_in_order(size, missing):
    numbers = DataLoader(
        range(10), collate_fn=lambda items: None if items[0] in missing else torch.tensor(items)
    )
    kept = [number for number in range(10) if number not in missing]
    assert make_trainer().predict(Echo(), numbers).cat().tolist() == kept
    assert make_trainer().validate(Echo(), numbers).metrics["mean"] == pytest.approx(sum(kept) / len(kept))

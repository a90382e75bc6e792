"""Several ranks stop and resume exactly, and their checkpoints open anywhere."""

import os
import pickle
import shutil
import threading
from glob import glob
from unittest import mock

import pytest
import torch
from distributed.ranks import on_ranks
from distributed.toys import Net, assert_same, by_hand, loader, make_trainer, rank, samples, weights
from torch import nn

import treadle
from treadle.callbacks import LambdaCallback, ModelCheckpoint


class Noisy(Net):
    def __init__(self, seed=0):
        super().__init__(nn.BatchNorm1d, seed=seed, optimizer=torch.optim.AdamW)

    def training_step(self, batch, batch_idx):
        loss = self.loss(nn.functional.dropout(batch, 0.3))
        self.log("loss", loss, on_epoch=True)
        return loss

    def validation_step(self, batch, batch_idx):
        self.log("val", self.loss(batch))


def augmented(samples):
    return torch.stack(samples) + torch.rand(())


def fit(strategy, folder, stop=None, ckpt_path=None, loading=None, **arguments):
    def maybe_stop(trainer, module, *given):
        calls.append(given)
        if len(calls) == stop[1]:
            trainer.terminate()

    calls, model = [], Noisy(seed=0 if ckpt_path is None else 1)
    callbacks = [ModelCheckpoint(folder), *([LambdaCallback(**{stop[0]: maybe_stop})] if stop else [])]
    arguments = {"max_epochs": 2, "accumulate_grad_batches": 2, "enable_checkpointing": True} | arguments
    trainer = make_trainer(strategy=strategy, callbacks=callbacks, **arguments)
    data = loader(29, shuffle=True, **loading or {}), loader(20)
    return model, trainer.fit(model, *data, ckpt_path=ckpt_path)


def assert_resumes_exactly(strategy, stops, **loading):
    expected, unbroken = fit(strategy, "unbroken", loading=loading)
    for number, stop in enumerate(stops):
        assert (
            fit(strategy, f"{number}", stop, loading=loading)[1].stop_reason is treadle.StopReason.TERMINATED
        )
        model, run = fit(strategy, f"{number}", ckpt_path="last", loading=loading)
        assert_same(model, expected, rtol=0, atol=0)
        assert run.history == unbroken.history, stop


@on_ranks(2, 3)
def test_a_stop_anywhere_then_a_resume_equals_no_stop(size):
    stops = [("on_train_batch_end", count) for count in (1, 2, 5)]
    stops += [("on_train_batch_start", 2), ("on_validation_batch_end", 1), ("on_train_epoch_end", 1)]
    assert_resumes_exactly("ddp", stops[size % 2 :: 2])


@on_ranks(3)
def test_a_resume_is_exact_with_workers_and_a_rank_that_runs_out(size):
    stops = [
        ("on_train_batch_end", 2),
        ("on_train_batch_end", 3),
    ]  # Ten batches: the fourth is rank 0's alone.
    assert_resumes_exactly("ddp", stops, num_workers=1, collate_fn=augmented)


@pytest.mark.parametrize("strategy", ["fsdp", "fsdp_sharded"])
@on_ranks(2)
def test_fsdp_resumes_exactly_with_pending_gradients(size, strategy):
    assert_resumes_exactly(strategy, [("on_train_batch_end", 3)])


@pytest.mark.parametrize("saver", ["ddp", "fsdp", "fsdp_sharded"])
@on_ranks(2)
def test_a_checkpoint_opens_in_one_process_and_under_any_strategy(size, saver):
    model, run = fit(saver, "first", max_epochs=1)
    saved = weights(model)
    assert list(torch.load(run.last_checkpoint, weights_only=True)["state_dict"]) == list(
        Noisy().state_dict()
    )
    torch.testing.assert_close(
        weights(Noisy.load_from_checkpoint(run.last_checkpoint)), saved, rtol=0, atol=0
    )
    first, second = (fit(loading, loading, ckpt_path=run.last_checkpoint)[0] for loading in ("ddp", "fsdp"))
    torch.testing.assert_close(weights(first)["layers.3.weight"], weights(second)["layers.3.weight"])


@pytest.mark.parametrize("saver", ["ddp", "fsdp_sharded"])
@on_ranks(2)
def test_another_world_size_keeps_weights_and_optimizer(size, saver):
    def check(trainer, module):
        torch.testing.assert_close(weights(module), saved, rtol=0, atol=0)
        assert {state["step"].item() for state in trainer.optimizers[0].state.values()} == {1}

    model, run = fit(saver, "two", ("on_train_batch_end", 2))
    saved = weights(model)
    options = {"max_epochs": 2, "callbacks": LambdaCallback(on_train_start=check)}
    data = (loader(29, shuffle=True), loader(20))
    alone = make_trainer(devices=1, **options).fit(Noisy(), *data, ckpt_path=run.last_checkpoint)
    assert alone.global_step == 1 + 6 + 10  # 17 samples of the first epoch were left.

    model, run = fit("auto", f"one{rank()}", ("on_train_batch_end", 2), devices=1)
    trainer = make_trainer(strategy=saver, **options)
    saved, path = trainer.strategy.broadcast((weights(model), run.last_checkpoint))
    assert trainer.fit(Noisy(), *data, ckpt_path=path).global_step == 1 + 4 + 5


class ByHand(Net):
    """It accumulates two batches in manual mode."""

    automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.manual_backward(self.loss(batch) / 2)
        if batch_idx % 2:
            self.optimizers().step()
            self.optimizers().zero_grad()


@pytest.mark.parametrize("is_manual", [False, True])
@on_ranks(2)
def test_pending_gradients_go_on_under_another_strategy(size, is_manual):
    def leg(strategy, **arguments):
        ckpt_path, is_alone = arguments.pop("ckpt_path", None), strategy == "alone"
        arguments |= {"devices": 1} if is_alone else {"strategy": strategy}
        trainer = make_trainer(accumulate_grad_batches=1 if is_manual else 2, **arguments)
        model = ByHand() if is_manual else Net()
        run = trainer.fit(model, loader(24, 6 if is_alone else 3), ckpt_path=ckpt_path)
        return model, run.last_checkpoint

    expected = by_hand(Net(), samples(24).split(12))
    for saver, others in [("fsdp", ["ddp", "alone"]), ("ddp", ["fsdp"]), ("alone", ["fsdp"])]:
        stop = LambdaCallback(on_train_batch_end=lambda trainer, *_: trainer.terminate())
        folder = f"alone{rank()}" if saver == "alone" else saver
        _, path = leg(saver, callbacks=[ModelCheckpoint(folder), stop], enable_checkpointing=True)
        for other in others:
            assert_same(leg(other, ckpt_path=path)[0], expected)


@pytest.mark.parametrize("strategy", ["ddp", "fsdp", "fsdp_sharded"])
@on_ranks(2)
def test_a_run_without_its_frozen_weights_resumes_exactly_and_loads(size, strategy):
    class Tuned(Net):
        def __init__(self):
            super().__init__(momentum=0.9)
            self.layers[0].requires_grad_(False)

    def tune(folder, **arguments):
        saver = ModelCheckpoint(folder, save_frozen=False)
        trainer = make_trainer(strategy=strategy, callbacks=saver, enable_checkpointing=True, **arguments)
        return (model := Tuned()), trainer.fit(model, loader(24), ckpt_path="last").last_checkpoint

    expected, _ = tune("unbroken")
    tune("broken", max_steps=2)
    model, path = tune("broken")
    assert list(torch.load(path)["state_dict"]) == ["scale", "layers.3.weight", "layers.3.bias"]
    assert_same(model, expected, rtol=0, atol=0)
    assert_same(Tuned.load_from_checkpoint(path), expected, rtol=0, atol=0)


@on_ranks(2)
def test_shards_go_with_the_last_file_that_needs_them(size):
    saver = ModelCheckpoint("kept", monitor="step", mode="min", every_n_train_steps=1)
    trainer = make_trainer(strategy="fsdp_sharded", callbacks=saver, enable_checkpointing=True)
    model = Noisy()
    trainer.fit(model, loader(24))
    assert (len(glob("kept/*.ckpt")), len(glob("kept/shards/*"))) == (2, 2)
    assert torch.load("kept/last.ckpt")["state_dict"]["layers.0.weight"].is_meta
    assert not torch.equal(Noisy.load_from_checkpoint(saver.best_model_path).scale, model.scale)
    assert_same(Noisy.load_from_checkpoint(shutil.copytree("kept", f"moved{rank()}") + "/last.ckpt"), model)

    for index in glob(f"moved{rank()}/shards/*/.metadata"):
        with open(index, "wb") as file:
            pickle.dump(os.getcwd, file)
    with pytest.raises(treadle.CheckpointError, match="getcwd, and loading that could run code"):
        Noisy.load_from_checkpoint(f"moved{rank()}/last.ckpt")
    shutil.rmtree(f"moved{rank()}/shards")
    with pytest.raises(treadle.CheckpointError, match="it is sharded"):
        Noisy.load_from_checkpoint(f"moved{rank()}/last.ckpt")


@on_ranks(2)
def test_training_goes_on_while_shards_are_written(size):
    from treadle.checkpoint.storage import shards

    def write_late(*arguments, write=shards._write):
        assert has_trained_on.wait(60)
        write(*arguments)

    def save_then_release(trainer, module, *_):
        if trainer.global_step == 1:
            saved.update(weights(module))
            trainer.save_checkpoint("early.ckpt", background=True)
        if trainer.global_step == 3:
            assert not os.path.exists("early.ckpt")
            trainer.strategy.barrier()
            has_trained_on.set()

    saved, has_trained_on = {}, threading.Event()
    trainer = make_trainer(mesh={"shard": 2}, callbacks=LambdaCallback(on_train_batch_end=save_then_release))
    with mock.patch.object(shards, "_write", write_late):
        trainer.fit(Net(), loader(18))
    assert len(glob("shards/*/*.distcp")) == 2
    torch.testing.assert_close(weights(Net.load_from_checkpoint("early.ckpt")), saved, rtol=0, atol=0)


@pytest.mark.parametrize(("fault", "message"), [("full", "No space"), ("unshared", "does not see the shard")])
@on_ranks(2)
def test_a_rank_that_cannot_write_its_shards_leaves_the_earlier_checkpoint(size, fault, message):
    import torch.distributed.checkpoint as dcp

    class Faulty(dcp.FileSystemWriter):
        def __init__(self, folder, **options):
            super().__init__(folder if rank() == 0 else "elsewhere", **options)

        def write_data(self, *arguments):
            if rank() == 1 and fault == "full":
                raise OSError("No space")
            return super().write_data(*arguments)

    model, trainer = Noisy(), make_trainer(strategy="fsdp_sharded")
    trainer.fit(model, loader(6))
    trainer.save_checkpoint("one.ckpt")
    failure = pytest.raises(OSError, match=message if rank() == 0 else None)
    with mock.patch.object(dcp, "FileSystemWriter", Faulty), failure:
        trainer.save_checkpoint("one.ckpt")
    trainer.strategy.barrier()
    assert len(glob("shards/*")) == 1
    assert_same(Noisy.load_from_checkpoint("one.ckpt"), model)


@on_ranks(2)
def test_shards_are_gathered_for_a_url(size):
    model, trainer = Noisy(), make_trainer(strategy="fsdp_sharded")
    trainer.fit(model, loader(6))
    with pytest.warns(treadle.TreadleWarning, match="gathers the checkpoint"):
        trainer.save_checkpoint("memory://sharded/one.ckpt")
    saved = weights(model)
    if rank() == 0:
        torch.testing.assert_close(weights(Noisy.load_from_checkpoint("memory://sharded/one.ckpt")), saved)

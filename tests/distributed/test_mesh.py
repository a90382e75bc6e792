"""A small transformer on a mesh of four ranks trains, counts and resumes as one process does."""

import functools
import math
import runpy
from pathlib import Path

import pytest
import torch
from distributed.ranks import on_ranks
from distributed.toys import QUIET, assert_same, make_trainer, rank
from torch import nn
from torch.utils.data import DataLoader

import treadle
from treadle.callbacks import LambdaCallback, ModelCheckpoint, PredictionWriter

EXAMPLE = Path(__file__).parents[2] / "examples/char_lm/transformer.py"
SHARD_TENSOR = {"shard": 2, "tensor": 2}
HYBRID = {"replicate": 2, "shard": 2}
REPLICATE_TENSOR = {"replicate": 2, "tensor": 2}
UPDATES = {"accumulate_grad_batches": 2, "gradient_clip_val": 0.2}
CODES = 11  # No mesh divides it.
slow = pytest.mark.slow


@functools.cache
def example():
    return runpy.run_path(str(EXAMPLE))


def texts(count):
    return torch.randint(CODES, (count, 5), generator=torch.Generator().manual_seed(count))


class Transformer(treadle.Module):
    def __init__(self, dropout=0.0, seed=0, adam=False):
        super().__init__()
        torch.manual_seed(seed)
        self.embedding = nn.Embedding(CODES, 8)
        self.blocks = nn.Sequential(*(example()["Block"](8, 4, dropout) for _ in range(2)))
        self.norm = nn.LayerNorm(8)
        self.head = nn.Linear(8, CODES)
        self.adam, self.is_split = adam, False

    def configure_model(self):
        mesh = self.device_mesh
        if mesh is not None and "tensor" in mesh.mesh_dim_names and not self.is_split:
            self.is_split = True
            self.split(mesh["tensor"])

    def split(self, mesh):
        from torch.distributed.tensor import Replicate
        from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

        for block in self.blocks:
            parallelize_module(block, mesh, example()["PLAN"])
        parallelize_module(self.head, mesh, ColwiseParallel(output_layouts=Replicate()))

    def forward(self, batch):
        return self.head(self.norm(self.blocks(self.embedding(batch[:, :-1]))))

    def loss(self, batch):
        return nn.functional.cross_entropy(self(batch).flatten(0, 1), batch[:, 1:].flatten())

    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        self.log("loss", loss, on_epoch=True)
        return loss

    def validation_step(self, batch, batch_idx):
        self.log("val", self.loss(batch))

    def predict_step(self, batch, batch_idx):
        return self(batch)

    def configure_optimizers(self):
        if self.adam:
            return torch.optim.AdamW(self.parameters(), 0.01)
        return torch.optim.SGD(self.parameters(), 0.3, momentum=0.9)


def by_hand(updates, loss_of=Transformer.loss, dropout=0.0):
    model = Transformer(dropout)
    optimizer = model.configure_optimizers()
    for update in updates:
        optimizer.zero_grad()
        loss_of(model, update).backward()
        assert nn.utils.clip_grad_norm_(model.parameters(), 0.2) > 0.2
        optimizer.step()
    return model


def loader_for(mesh, count, **options):
    """The ranks' batches together have 8 samples."""
    data_shards = mesh.get("replicate", 1) * mesh.get("shard", 1)
    return DataLoader(texts(count), 8 // data_shards, **options)


@pytest.mark.parametrize(
    "mesh", [SHARD_TENSOR, HYBRID, REPLICATE_TENSOR, {"tensor": 4}, {"replicate": 1} | SHARD_TENSOR], ids=str
)
@slow
@on_ranks(4)
def test_updates_equal_one_process_from_rank_zeros_weights(size, mesh):
    model = Transformer(seed=rank())
    make_trainer(mesh=mesh, **UPDATES).fit(model, loader_for(mesh, 41))
    assert model.device_mesh.mesh_dim_names == tuple(mesh)
    parts = mesh.get("shard", 1) * mesh.get("tensor", 1)
    assert model.blocks[0].up.weight.to_local().shape == (32 // parts, 8)
    assert_same(model, by_hand(texts(41).split(16)))


@slow
@on_ranks(4)
def test_dropout_goes_by_the_data_parallel_rank(size):
    def loss_with_each_ranks_dropout(model, update):
        losses = []
        for index, batch in enumerate(update.split(4)):
            torch.set_rng_state(states[index % 2 * 2])
            losses.append(model.loss(batch))
            states[index % 2 * 2] = torch.get_rng_state()
        return sum(losses) / len(losses)

    seen, model = [], Transformer(dropout=0.3)
    watcher = LambdaCallback(on_train_batch_start=lambda *_: seen.append(torch.get_rng_state()))
    trainer = make_trainer(mesh=SHARD_TENSOR, callbacks=watcher, **UPDATES)
    trainer.fit(model, loader_for(SHARD_TENSOR, 32))
    states = trainer.strategy.gather_objects(seen[0])
    assert [torch.equal(states[0], state) for state in states] == [True, True, False, False]
    assert_same(model, by_hand(texts(32).split(16), loss_with_each_ranks_dropout, dropout=0.3))


@slow
@on_ranks(4)
def test_each_sample_counts_once(size):
    from torchmetrics import CatMetric, SumMetric

    class Counts(Transformer):
        def validation_step(self, batch, batch_idx):
            super().validation_step(batch, batch_idx)
            self.log("count", float(len(batch)), reduce_fx="sum")
            self.total.update(batch.sum())
            self.log("total", self.total)
            self.firsts.update(batch[:, 0])
            gathered.append(self.all_gather(batch).reshape(-1, 5))

        def on_validation_epoch_end(self):
            self.log("firsts", float(len(self.firsts.compute())))

    gathered, model, data = [], Counts(), texts(24)
    model.total, model.firsts = SumMetric(), CatMetric()
    writer = PredictionWriter("predictions")
    trainer = make_trainer(mesh=SHARD_TENSOR, callbacks=writer)
    metrics = trainer.validate(model, loader_for(SHARD_TENSOR, 24), verbose=False).metrics
    expected = {"val": Transformer().loss(data).item(), "count": 24, "total": data.sum().item(), "firsts": 24}
    assert dict(metrics) == pytest.approx(expected)
    assert torch.equal(torch.cat(gathered), data)

    logits = Transformer()(texts(21)).detach()
    torch.testing.assert_close(trainer.predict(model, loader_for(SHARD_TENSOR, 21)).cat(), logits)
    torch.testing.assert_close(torch.cat([part["prediction"] for part in writer.read()]), logits)


@slow
@on_ranks(4)
def test_sequence_and_loss_parallelism(size):
    from torch.distributed.tensor import Replicate, Shard, parallel

    class Sequences(Transformer):
        def split(self, mesh):
            plan = {
                "blocks": parallel.PrepareModuleOutput(
                    output_layouts=Replicate(), desired_output_layouts=Shard(1)
                ),
                "norm": parallel.SequenceParallel(),
                "head": parallel.ColwiseParallel(input_layouts=Shard(1), use_local_output=False),
            }
            parallel.parallelize_module(self, mesh, plan)

    model = Sequences()
    with parallel.loss_parallel():
        run = make_trainer(mesh=REPLICATE_TENSOR, **UPDATES).fit(model, loader_for(REPLICATE_TENSOR, 32))
    assert_same(model, by_hand(texts(32).split(16)))
    assert run.last_epoch.stack("loss")[0].item() == pytest.approx(Transformer().loss(texts(32)[:4]).item())


def fit(mesh, folder, model, stop=None, ckpt_path=None, shuffle=False, **arguments):
    def maybe_stop(trainer, module, *given):
        calls.append(given)
        if len(calls) == stop:
            trainer.terminate()

    calls = []
    callbacks = [ModelCheckpoint(folder), LambdaCallback(on_train_batch_end=maybe_stop)]
    trainer = make_trainer(mesh=mesh, callbacks=callbacks, enable_checkpointing=True, **UPDATES | arguments)
    data = loader_for(mesh or {}, 41, shuffle=shuffle), loader_for(mesh or {}, 10)
    return trainer.fit(model, *data, ckpt_path=ckpt_path)


def assert_resumes_exactly(mesh, **arguments):
    arguments |= {"shuffle": True, "max_epochs": 2}
    expected, model = Transformer(0.3, adam=True), Transformer(0.3, adam=True)
    torch.manual_seed(0)
    unbroken = fit(mesh, "unbroken", expected, **arguments)
    torch.manual_seed(0)
    assert fit(mesh, "broken", model, stop=3, **arguments).global_step == 1  # Gradients are pending.
    model = Transformer(0.3, seed=1, adam=True)
    assert fit(mesh, "broken", model, ckpt_path="last", **arguments).history == unbroken.history
    assert_same(model, expected, rtol=0, atol=0)


@pytest.mark.parametrize("mesh", [SHARD_TENSOR, HYBRID], ids=str)
@slow
@on_ranks(4)
def test_a_stop_then_a_resume_equals_no_stop(size, mesh):
    assert_resumes_exactly(mesh)


def assert_resumes_elsewhere(saver, stop, others, **tolerance):
    stopped, expected = Transformer(), by_hand(texts(41).split(16))
    path = fit(folder="first", model=stopped, stop=stop, **saver).last_checkpoint
    assert_same(Transformer.load_from_checkpoint(path, map_location="cpu"), stopped, rtol=0, atol=0)
    for number, other in enumerate(others):
        model = Transformer(seed=1)
        folder = f"{number}" if other["mesh"] else f"alone{rank()}"
        fit(folder=folder, model=model, ckpt_path=path, **other)
        assert_same(model, expected, **tolerance)


@pytest.mark.parametrize(
    ("saver", "stop", "other"),
    [
        ({"mesh": SHARD_TENSOR}, 2, {"mesh": HYBRID}),
        ({"mesh": HYBRID}, 3, {"mesh": SHARD_TENSOR}),
        ({"mesh": SHARD_TENSOR, "strategy": "fsdp"}, 3, {"mesh": REPLICATE_TENSOR}),
    ],
    ids=str,
)
@slow
@on_ranks(4)
def test_a_resume_on_another_mesh_or_on_one_process_goes_on_within_the_epoch(size, saver, stop, other):
    assert_resumes_elsewhere(saver, stop, [other, {"mesh": None, "devices": 1}])


@slow
@on_ranks(4)
def test_plans_whose_gradients_would_be_wrong_are_refused(size):
    from torch.distributed.fsdp import fully_shard

    class OnDataRanks(Transformer):
        def configure_model(self):
            self.split(self.device_mesh)

    class NotReplicated(Transformer):
        def configure_model(self):
            fully_shard(self.head, mesh=self.device_mesh["shard"])

    class OwnData(Transformer):
        def training_step(self, batch, batch_idx):
            return self.loss(texts(4 + rank())[:4])

    with pytest.raises(ValueError, match="split between ranks that read different data"):
        make_trainer(strategy="fsdp").fit(OnDataRanks(), loader_for(HYBRID, 8))
    with pytest.raises(ValueError, match=r"head\.weight over only some of the ranks"):
        make_trainer(mesh=HYBRID).fit(NotReplicated(), loader_for(HYBRID, 8))
    with pytest.raises(RuntimeError, match='along "tensor" computed different gradients'):
        make_trainer(mesh=SHARD_TENSOR).fit(OwnData(), loader_for(SHARD_TENSOR, 8))


@pytest.mark.cuda
@pytest.mark.parametrize(("mesh", "other"), [(SHARD_TENSOR, HYBRID), (HYBRID, SHARD_TENSOR)], ids=str)
@on_ranks(4)
def test_four_ranks_on_one_gpu(size, mesh, other):
    on_gpu = {"accelerator": "gpu", "devices": [0] * 4}
    saver, others = on_gpu | {"mesh": mesh}, [on_gpu | {"mesh": other}]
    assert_resumes_elsewhere(saver, 3, others, rtol=1e-4, atol=1e-4)
    assert_resumes_exactly(mesh, **on_gpu)
    # Otherwise torch would start it in a step, and give every rank the RNG state of rank 0.
    assert torch.distributed.tensor._random._rng_tracker is not None


def test_a_mesh_gives_the_number_of_ranks_or_takes_what_is_left(monkeypatch):
    assert make_trainer(mesh={"tensor": 2, "replicate": 3}).world_size == 6
    for name, value in {"RANK": 5, "WORLD_SIZE": 8, "LOCAL_RANK": 1, "LOCAL_WORLD_SIZE": 4}.items():
        monkeypatch.setenv(name, str(value))
    ranks = make_trainer(mesh={"tensor": 2, "replicate": 2, "shard": -1}).strategy.communicator
    assert list(ranks.mesh.items()) == [("replicate", 2), ("shard", 2), ("tensor", 2)]
    assert (ranks.data_parallel_rank, ranks.data_parallel_size) == (2, 4)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"mesh": (2, 2)}, "sizes by name"),
        ({"mesh": {}}, "sizes by name"),
        ({"mesh": {"shards": 2}}, "Did you mean 'shard'"),
        ({"mesh": {"shard": 0}}, "a number of ranks"),
        ({"mesh": {"shard": 2.0}}, "a number of ranks"),
        ({"mesh": {"shard": -1, "tensor": -1}}, "several sizes of -1"),
        ({"mesh": SHARD_TENSOR, "devices": 2}, "needs 4 ranks, but the job has 2"),
        ({"mesh": {"shard": -1, "tensor": 2}, "devices": 3}, "a multiple of 2 ranks"),
        ({"mesh": HYBRID, "strategy": "ddp"}, "cannot be combined with DDP"),
    ],
)
def test_bad_meshes(arguments, message):
    with pytest.raises(ValueError, match=message):
        make_trainer(**arguments)


@slow
@on_ranks(4)
def test_the_example_trains_alike_on_one_process_ddp_fsdp_and_a_mesh(size):
    def loss(batch_size, **trainer):
        data = {"path": f"text{rank()}.txt", "length": 16, "batch_size": batch_size}
        trainer |= {"accelerator": "cpu", "max_epochs": 1, **QUIET}
        overrides = {"data": data, "model.width": 16, "trainer": trainer}
        return treadle.load_config(EXAMPLE.with_suffix(".yaml"), overrides).fit().metrics["val/loss"]

    Path(f"text{rank()}.txt").write_text("the quick brown fox jumps over the lazy dog\n" * 60)
    alone = loss(16, devices=1, default_root_dir=f"alone{rank()}")
    assert alone < 0.8 * math.log(256)
    by_blocks = {"class_path": "FSDPStrategy", "init_args": {"auto_wrap_policy": ["transformer.Block"]}}
    losses = [loss(4, strategy="ddp"), loss(4, strategy=by_blocks), loss(8, mesh=SHARD_TENSOR)]
    assert losses == pytest.approx([alone] * 3, rel=1e-4)

"""Several ranks make the update that one process makes on the joined batch."""

from functools import partial

import pytest
import torch
from distributed.ranks import on_ranks
from distributed.toys import Net, Own, assert_same, by_hand, loader, make_trainer, rank, samples, weights
from torch import nn
from torch.nn.utils import clip_grad_norm_, clip_grad_value_

from treadle.utils.torch_private import copy_each

both = pytest.mark.parametrize("strategy", ["ddp", "fsdp"])


@both
@pytest.mark.parametrize("accumulate", [1, 2])
@on_ranks(2, 3)
def test_uneven_batches_and_ranks(size, strategy, accumulate):
    model = Net(seed=rank(), momentum=0.9)  # Rank 0's weights count.
    make_trainer(strategy=strategy, max_epochs=2, accumulate_grad_batches=accumulate).fit(model, loader(20))
    assert_same(model, by_hand(Net(momentum=0.9), samples(20).split(3 * size * accumulate) * 2))


@both
@pytest.mark.parametrize("algorithm", ["norm", "value"])
@on_ranks(2)
def test_clipping(size, strategy, algorithm):
    model = Net(optimizer=torch.optim.AdamW)
    trainer = make_trainer(strategy=strategy, gradient_clip_val=0.05, gradient_clip_algorithm=algorithm)
    trainer.fit(model, loader(20))
    clip = {"norm": clip_grad_norm_, "value": clip_grad_value_}[algorithm]
    expected = by_hand(Net(optimizer=torch.optim.AdamW), samples(20).split(6), lambda p: clip(p, 0.05))
    assert_same(model, expected)


@both
@pytest.mark.parametrize("precision", ["bf16-mixed", "bf16-true", "64-true"])
@on_ranks(2)
def test_precision(size, strategy, precision):
    model = Net()
    make_trainer(strategy=strategy, precision=precision).fit(model, loader(20))
    expected = by_hand(Net().double(), samples(20).double().split(6))
    assert_same(model, expected, check_dtype=False, rtol=0, atol=1e-12 if precision == "64-true" else 0.015)


@both
@on_ranks(2)
def test_an_overflow_on_one_rank_skips_the_update_on_all(size, strategy):
    class Overflows(Net):
        def training_step(self, batch, batch_idx):
            return self.loss(batch) * (1e30 if (batch_idx, rank()) == (0, 1) else 1e-2)

    model = Overflows(lr=10)
    make_trainer(strategy=strategy, precision="16-mixed").fit(model, loader(12))
    assert_same(model, by_hand(Net(), [samples(12)[6:]]), rtol=0, atol=2e-3)


@both
@pytest.mark.parametrize("manual", [False, True])
@on_ranks(2, 3)
def test_synchronised_batch_norm_leaves_out_fillers(size, strategy, manual):
    model = (Manual if manual else Net)(nn.BatchNorm1d)
    make_trainer(strategy=strategy, sync_batchnorm=True).fit(model, loader(27, 4))
    assert_same(model, by_hand(Net(nn.BatchNorm1d), samples(27).split(4 * size)))
    assert "forward" not in vars(model.layers[1])


class Manual(Net):
    def __init__(self, *args):
        super().__init__(*args)
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.optimizers().zero_grad()
        loss = self.loss(batch)
        self.manual_backward(loss / 4, retain_graph=True)
        self.manual_backward(loss * 3 / 4)
        self.optimizers().step()


@on_ranks(3)
def test_manual_mode(size):
    model = Manual()
    make_trainer().fit(model, loader(23))
    assert_same(model, by_hand(Net(), samples(23).split(9)))


class Gan(Net):
    def __init__(self):
        super().__init__()
        self.critic = nn.Linear(2, 1)

    def training_step(self, batch, batch_idx, optimizer_idx):
        fake = self.critic(self(batch)).sigmoid().mean()
        return fake - self.critic(batch[:, :2]).sigmoid().mean() if optimizer_idx else -fake

    def configure_optimizers(self):
        return [torch.optim.SGD(part.parameters(), 0.5) for part in (self.layers, self.critic)]


@both
@on_ranks(2)
def test_two_optimizers(size, strategy):
    model, expected = Gan(), Gan()
    make_trainer(strategy=strategy).fit(model, loader(20))
    for batch in samples(20).split(6):
        for index, optimizer in enumerate(expected.configure_optimizers()):
            optimizer.zero_grad()
            expected.training_step(batch, 0, index).backward()
            optimizer.step()
    assert_same(model, expected)


@on_ranks(2)
def test_parameters_that_some_ranks_or_all_leave_unused(size):
    class Branches(Net):
        def __init__(self):
            super().__init__(weight_decay=0.1)
            self.sometimes, self.never = nn.Linear(4, 1), nn.Linear(4, 1)

        def loss(self, batch):
            chosen = batch[batch[:, 0] > 1]
            return super().loss(batch) + (self.sometimes(chosen).sum() / len(batch) if len(chosen) else 0)

    model = Branches()
    make_trainer().fit(model, loader(40))
    assert_same(model, by_hand(Branches(), samples(40).split(6)))
    assert model.never.weight.grad is None


@both
@on_ranks(2)
def test_one_rank_returns_none(size, strategy):
    class Skips(Net):
        def training_step(self, batch, batch_idx):
            loss = self.loss(batch)
            return None if batch_idx == 2 or (batch_idx, rank()) == (1, 0) else loss

    model, data = Skips(), samples(24)
    make_trainer(strategy=strategy).fit(model, loader(24))
    second = [data[9:12]] if strategy == "ddp" else []  # FSDP's backward pass needs all ranks.
    assert_same(model, by_hand(Net(), [data[:6], *second, data[18:]]))


@both
@on_ranks(3)
def test_a_rank_with_no_batch_at_all(size, strategy):
    model, data = Net(), samples(9)
    own = [[], [data[:2], data[5:]], [data[2:5]]][rank()]
    make_trainer(strategy=strategy).fit(model, Own(own))
    assert_same(model, by_hand(Net(), [data[:5], data[5:]]))


@on_ranks(2)
def test_loss_weight_and_a_mean_over_nothing(size):
    class Masked(Net):
        def training_step(self, batch, batch_idx):
            kept = batch[:, 0] > 0.3
            losses = (self(batch) - batch[:, :2]).square().mean(1)
            return {"loss": (losses * kept).sum() / kept.sum(), "loss_weight": kept.sum()}

    model, batches = Masked(), [batch[batch[:, 0] > 0.3] for batch in samples(60).split(6)]
    assert any((batch[:, 0] <= 0.3).all() for batch in samples(60).split(3))
    make_trainer().fit(model, loader(60))
    assert_same(model, by_hand(Net(), [batch for batch in batches if len(batch)]))


@both
@on_ranks(2)
def test_truncated_bptt_with_sequences_of_different_lengths(size, strategy):
    model, data = Net(), [samples(2, 2, 4), samples(3, 5, 4)]
    model.truncated_bptt_steps = 2
    make_trainer(strategy=strategy).fit(model, data)
    first, second, third = data[1].split(2, dim=1)
    assert_same(model, by_hand(Net(), [torch.cat([data[0], first]), second, third]))


@on_ranks(2)
def test_lbfgs(size):
    make = partial(Net, optimizer=torch.optim.LBFGS, max_iter=4, line_search_fn="strong_wolfe")
    model, expected = make(), make().double()
    make_trainer(precision="64-true").fit(model, loader(14))
    optimizer = expected.configure_optimizers()

    def closure(batch):
        optimizer.zero_grad()
        (loss := expected.loss(batch)).backward()
        return loss

    for batch in samples(14).double().split(6):
        optimizer.step(partial(closure, batch))
    assert_same(model, expected)


@pytest.mark.parametrize("declared", [True, False])
@on_ranks(2)
def test_sparse_gradients(size, declared):
    class Looks(Net):
        def __init__(self):
            super().__init__()
            self.table = nn.Embedding(10, 4, sparse=declared)

        def loss(self, batch):
            rows = nn.functional.embedding((batch[:, 0].abs() * 3).long(), self.table.weight, sparse=True)
            return super().loss(batch + rows)

    model = Looks()
    make_trainer().fit(model, loader(20))
    assert_same(model, by_hand(Looks(), samples(20).split(6)))
    assert model.table.weight.grad.is_sparse


@on_ranks(2)
def test_gradients_flow_back_through_all_gather(size):
    class Contrastive(Net):
        def training_step(self, batch, batch_idx):
            own = self(batch)
            return (own @ self.all_gather(own, sync_grads=True).flatten(0, 1).T).logsumexp(1).mean()

        def loss(self, batch):
            return (self(batch) @ self(batch).T).logsumexp(1).mean()

    model = Contrastive()
    make_trainer().fit(model, loader(18))
    assert_same(model, by_hand(Contrastive(), samples(18).split(6)))


@on_ranks(2)
def test_buffers_follow_rank_0_and_no_filler(size):
    class Counts(Net):
        def __init__(self):
            super().__init__(nn.BatchNorm1d)
            self.register_buffer("seen", torch.zeros(()))

        def training_step(self, batch, batch_idx):
            self.seen += len(batch)
            return self.loss(batch)

        def validation_step(self, batch, batch_idx):
            first, second = self.all_gather(self.layers[1].running_mean)
            assert torch.equal(first, second)

    model, data = Counts(), samples(8)
    make_trainer().fit(model, Own([[data[:2]], [data[2:5], data[5:]]][rank()]), loader(6))
    expected = weights(by_hand(Counts(), [data[:2]]))
    assert model.seen == 2 and model.layers[1].num_batches_tracked == 1
    torch.testing.assert_close(model.layers[1].running_mean, expected["layers.1.running_mean"])


@on_ranks(2)
def test_the_module_chooses_what_to_shard(size):
    from torch.distributed.fsdp import fully_shard

    class Chooses(Net):
        def configure_model(self):
            fully_shard(self.layers[0], mesh=self.device_mesh)
            fully_shard(self.layers, mesh=self.device_mesh)

        def validation_step(self, batch, batch_idx):
            self.log("loss", self.loss(batch))

    model = Chooses(width=6)
    run = make_trainer(strategy="fsdp", max_epochs=2, num_sanity_val_steps=1).fit(
        model, loader(20), loader(7)
    )
    expected = by_hand(Net(width=6), samples(20).split(6) * 2)
    assert model.layers[0].weight.to_local().shape == (3, 4)
    assert_same(model, expected)
    assert run.metrics["loss"] == pytest.approx(expected.loss(samples(7)).item())


@on_ranks(2)
def test_default_sharding_of_tied_weights_blocks_and_outputs_changed_in_place(size):
    class Transformer(Net):
        def __init__(self):
            super().__init__()
            self.table, self.head, self.mix = nn.Embedding(11, 8), nn.Linear(8, 11), nn.Linear(8, 8)
            self.head.weight = self.table.weight
            self.body = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, 0, batch_first=True), 2)

        def loss(self, batch):
            tokens = (batch.abs() * 2).long()
            logits = self.head(self.mix(self.body(self.table(tokens))).relu_())
            return nn.functional.cross_entropy(logits.flatten(0, 1), tokens.flatten())

    model = Transformer()
    make_trainer(strategy="fsdp").fit(model, loader(20))
    assert model.body.layers[1].linear1.weight.to_local().shape == (8, 8)
    assert_same(model, by_hand(Transformer(), samples(20).split(6)))


def test_copy_each_converts_types_and_layouts():
    sources = [torch.arange(6.0).view(2, 3).T, torch.ones(2, dtype=torch.bfloat16)]
    targets = [torch.zeros(3, 2), torch.zeros(2)]
    copy_each(targets, sources)
    torch.testing.assert_close(targets, sources, check_dtype=False)

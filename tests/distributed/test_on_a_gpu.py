"""What one GPU can show: NCCL with one rank, and two ranks that share the GPU over gloo."""

import warnings

import pytest
import torch
from distributed.ranks import on_ranks
from distributed.toys import Net, Own, assert_same, by_hand, loader, make_trainer, rank, samples
from torch import nn

from treadle.callbacks import LambdaCallback, ModelCheckpoint
from treadle.distributed import DDPStrategy

pytestmark = pytest.mark.cuda
CLOSE = {"rtol": 1e-4, "atol": 1e-4}


@pytest.mark.parametrize("strategy", ["ddp", "fsdp", "fsdp_sharded"])
@on_ranks(1)
def test_nccl_trains_saves_and_resumes(size, strategy):
    options = {"accelerator": "gpu", "devices": 1, "strategy": strategy, "enable_checkpointing": True}
    options |= {"accumulate_grad_batches": 2, "gradient_clip_val": 0.5}
    make_trainer(callbacks=ModelCheckpoint("."), max_steps=2, **options).fit(Net(momentum=0.9), loader(20))
    model = Net(seed=1, momentum=0.9)
    make_trainer(callbacks=ModelCheckpoint("."), **options).fit(model, loader(20), ckpt_path="last")
    assert "nccl" in torch.distributed.get_backend()
    expected = by_hand(Net(momentum=0.9), samples(20).split(6), lambda p: nn.utils.clip_grad_norm_(p, 0.5))
    assert_same(model, expected, **CLOSE)


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
@pytest.mark.parametrize("precision", ["16-mixed", "bf16-mixed"])
@on_ranks(1)
def test_nccl_in_mixed_precision(size, strategy, precision):
    class Small(Net):  # The first loss scale must not overflow.
        def training_step(self, batch, batch_idx):
            return self.loss(batch) / 100

    model = Small(lr=10)
    make_trainer(accelerator="gpu", devices=1, strategy=strategy, precision=precision).fit(model, loader(20))
    assert_same(model, by_hand(Net(), samples(20).split(3)), rtol=0, atol=0.02)


@on_ranks(1)
def test_an_exchange_over_nccl_never_waits_for_the_gpu(size):
    def hook(state, bucket):  # The simulator's own futures hold CPU tensors, which DDP would copy back.
        torch.distributed.all_reduce(bucket.buffer())
        (future := torch.futures.Future()).set_result(bucket.buffer())
        return future

    options = DDPStrategy(bucket_cap_mb=1e-5, ddp_comm_hook=hook)
    strategy = make_trainer(accelerator="gpu", devices=1, strategy=options).strategy
    model, batch = Net(), samples(3).cuda()
    expected = torch.autograd.grad(model.loss(samples(3)), model.parameters())
    with strategy.connect(), warnings.catch_warnings(action="ignore"):
        strategy.set_up_model(model)
        parameters = list(model.parameters())
        for mode in ("default", "error"):
            model.zero_grad()
            torch.cuda.set_sync_debug_mode(mode)
            loss = model.loss(batch) * 3 / strategy.mean_over_ranks(3)
            strategy.before_last_backward(loss, parameters).backward()
            total = strategy.average_gradients(parameters, 3)
        torch.cuda.set_sync_debug_mode("default")
    assert total == 3
    torch.testing.assert_close([parameter.grad.cpu() for parameter in parameters], list(expected), **CLOSE)


@on_ranks(2)
def test_a_users_sync_batch_norm_keeps_its_forward_and_leaves_out_fillers(size):
    class Checks(Net):
        def on_train_batch_start(self, batch, batch_idx):
            assert "forward" not in vars(self.layers[1])

    model, data = Checks(nn.SyncBatchNorm), samples(11)
    own = [[data[:4], data[7:]], [data[4:7]]][rank()]
    make_trainer(accelerator="gpu", devices=[0, 0]).fit(model, Own(own))
    assert_same(model, by_hand(Net(nn.BatchNorm1d), data.split(7)), **CLOSE)


@pytest.mark.parametrize("manual", [False, True])
@on_ranks(2)
def test_uneven_accumulation_and_an_unused_parameter(size, manual):
    class Plain(Net):
        def __init__(self):
            super().__init__(weight_decay=0.1)
            self.never = nn.Linear(1, 1)
            self.automatic_optimization = not manual

        def training_step(self, batch, batch_idx):
            if not manual:
                return self.loss(batch)
            self.optimizers().zero_grad()
            self.loss(batch).backward()
            return self.optimizers().step()

    model, accumulate = Plain(), 1 if manual else 2
    trainer = make_trainer(accelerator="gpu", devices=[0, 0], accumulate_grad_batches=accumulate)
    trainer.fit(model, loader(35))
    assert_same(model, by_hand(Plain(), samples(35).split(6 * accumulate)), **CLOSE)


@pytest.mark.parametrize("synchronised", [False, True])
@on_ranks(2)
def test_two_ranks_on_one_gpu(size, synchronised):
    class Weighs(Net):
        def training_step(self, batch, batch_idx):
            return {"loss": self.loss(batch), "loss_weight": batch.new_tensor(len(batch))}

        def predict_step(self, batch, batch_idx):
            return batch

    def check_device(trainer, module):
        assert module.device.type == "cuda"
        assert isinstance(module.layers[1], nn.SyncBatchNorm) == synchronised

    middle = nn.BatchNorm1d if synchronised else nn.Identity
    model, callback = Weighs(middle), LambdaCallback(on_train_start=check_device)
    trainer = make_trainer(accelerator="gpu", devices=[0, 0], sync_batchnorm=synchronised, callbacks=callback)
    trainer.fit(model, loader(27, 4))
    assert_same(model, by_hand(Net(middle), samples(27).split(8)), **CLOSE)
    assert type(model.layers[1]) is middle
    assert torch.equal(trainer.predict(model, loader(27, 4)).cat(), samples(27))

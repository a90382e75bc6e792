"""What one GPU can show: NCCL with one rank, and two ranks that share the GPU over gloo."""

import warnings

import pytest
import torch
from distributed.ranks import on_ranks
from distributed.toys import Net, assert_same, by_hand, loader, make_trainer, samples
from torch import nn

from treadle.callbacks import LambdaCallback, ModelCheckpoint
from treadle.distributed import gradients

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
    strategy = make_trainer(accelerator="gpu", devices=1, strategy="ddp").strategy
    model, batch = Net(), samples(3).cuda()
    # The unit may lie on the GPU. The total weight is always a number on the host.
    unit, total = torch.tensor(3.0, dtype=torch.float64, device="cuda"), 3.0
    expected = torch.autograd.grad(model.loss(samples(3)), model.parameters())
    with (
        strategy.connect(),
        pytest.MonkeyPatch.context() as patch,
        warnings.catch_warnings(action="ignore"),
    ):
        patch.setattr(gradients, "_BUCKET_BYTES", 16)
        strategy.set_up_model(model)
        parameters = list(model.parameters())
        for mode in ("default", "error"):
            model.zero_grad()
            torch.cuda.set_sync_debug_mode(mode)
            strategy.before_last_backward(parameters, unit, total)
            model.loss(batch).backward()
            assert strategy.finish_gradients(parameters, unit, total)
        torch.cuda.set_sync_debug_mode("default")
    torch.testing.assert_close([parameter.grad.cpu() for parameter in parameters], list(expected), **CLOSE)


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

    middle = nn.BatchNorm1d if synchronised else nn.Identity
    model, callback = Weighs(middle), LambdaCallback(on_train_start=check_device)
    trainer = make_trainer(accelerator="gpu", devices=[0, 0], sync_batchnorm=synchronised, callbacks=callback)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(gradients, "_BUCKET_BYTES", 16)
        trainer.fit(model, loader(27, 4))
    assert_same(model, by_hand(Net(middle), samples(27).split(8)), **CLOSE)
    assert torch.equal(trainer.predict(model, loader(27, 4)).cat(), samples(27))

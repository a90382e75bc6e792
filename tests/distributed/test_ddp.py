"""torch's DDP under the Trainer: its options, and the steps that it could not run on its own."""

import warnings
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from distributed.ranks import on_ranks
from distributed.toys import Net, Own, assert_same, by_hand, loader, make_trainer, rank, samples
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import clip_grad_value_
from torch.utils.checkpoint import checkpoint

import treadle
from treadle.callbacks import ModelCheckpoint
from treadle.distributed import DDPStrategy
from treadle.distributed.step_sync import StepSync

SMALL_BUCKETS = {"bucket_cap_mb": 1e-6}  # One for each parameter.
EXACT = {"rtol": 0, "atol": 0}


def recording(events):
    def hook(state, bucket):
        events.append(bucket.buffer().dtype)
        return default_hooks.allreduce_hook(None, bucket)

    return DDPStrategy(ddp_comm_hook=hook, **SMALL_BUCKETS)


@on_ranks(2)
def test_equal_batches_give_the_bits_of_a_hand_written_ddp_loop(size):
    model, expected = Net(momentum=0.9), Net(momentum=0.9)
    make_trainer().fit(model, loader(24))
    wrapped, optimizer = DistributedDataParallel(expected), expected.configure_optimizers()
    for batch in samples(24).split(3)[rank() :: 2]:
        optimizer.zero_grad()
        (wrapped(batch) - batch[:, :2]).square().mean().backward()
        optimizer.step()
    assert_same(model, expected, **EXACT)


@pytest.mark.parametrize("static_graph", [False, True])
@on_ranks(2)
def test_buckets_leave_in_their_own_type_during_a_windows_last_backward_pass(size, static_graph):
    class Marks(Net):
        def __init__(self):
            super().__init__()
            self.unused = nn.Linear(1, 1) if static_graph else None

        def training_step(self, batch, batch_idx):
            events.append("step")
            batch.requires_grad_().register_hook(lambda _: events.append("the input's gradient"))
            return self.loss(batch)

    events = []
    strategy = recording(events)
    strategy.static_graph = static_graph
    make_trainer(strategy=strategy, accumulate_grad_batches=2, precision="bf16-true").fit(Marks(), loader(24))
    assert events.count(torch.bfloat16) == 2 * len(list(Marks().parameters()))
    second_window = events[len(events) // 2 :]
    assert second_window[:3] == ["step", "the input's gradient", "step"]
    assert second_window[3] == torch.bfloat16 or static_graph
    assert second_window[3:].index("the input's gradient") > (2 if static_graph else 0)


class Changeable(Net):
    """Its last layer is used by no, one or two reentrant checkpoints, and another layer only now and then."""

    def __init__(self, checkpoints=0):
        super().__init__(weight_decay=0.1)
        self.checkpoints = checkpoints
        self.sometimes, self.never = nn.Linear(4, 1), nn.Linear(4, 1)

    def loss(self, batch):
        hidden, chosen = self.layers[:3](batch), batch[batch[:, 0] > 1]
        head = partial(checkpoint, self.layers[3], use_reentrant=True) if self.checkpoints else self.layers[3]
        output = head(hidden) * head(-hidden) if self.checkpoints == 2 else head(hidden)
        extra = self.sometimes(chosen).sum() / len(batch) if len(chosen) else 0
        return (output * self.scale - batch[:, :2]).square().mean() + extra


@pytest.mark.slow
@on_ranks(2, 3)
def test_unused_parameters_and_reentrant_checkpoints_under_each_option(size):
    options = [{}, {"gradient_as_bucket_view": True}, {"ddp_comm_hook": default_hooks.allreduce_hook}]
    for option in options:
        for checkpoints, accumulate in [(0, 1), (1, 2), (2, 1)]:
            model, strategy = Changeable(checkpoints), DDPStrategy(**option, **SMALL_BUCKETS)
            make_trainer(strategy=strategy, accumulate_grad_batches=accumulate).fit(model, loader(41))
            assert_same(model, by_hand(Changeable(checkpoints), samples(41).split(3 * size * accumulate)))
            assert model.never.weight.grad is None


@on_ranks(2)
def test_unfreezing_and_freezing(size):
    class Thaws(Net):
        def loss(self, batch):
            self.steps = getattr(self, "steps", 0) + 1
            self.layers[0].requires_grad_(self.steps in (3, 4, 7))
            return super().loss(batch)

    model = Thaws(weight_decay=0.1)
    make_trainer().fit(model, loader(47))
    assert_same(model, by_hand(Thaws(weight_decay=0.1), samples(47).split(6)))


@on_ranks(2)
def test_a_parameter_that_is_frozen_within_a_window(size):
    class Freezes(Net):
        def on_train_batch_start(self, batch, batch_idx):
            self.layers[0].requires_grad_(batch_idx != 1)

    model, expected = Freezes(), Freezes()
    make_trainer(accumulate_grad_batches=2).fit(model, loader(23))
    make_trainer(devices=1, accumulate_grad_batches=2).fit(expected, loader(23, 3 * size))
    assert_same(model, expected)


@on_ranks(2)
def test_gradients_keep_their_graph(size):
    class SecondOrder(Net):
        def backward(self, loss):
            with warnings.catch_warnings(action="ignore"):
                loss.backward(create_graph=True)

        def on_before_optimizer_step(self, optimizer):
            assert self.scale.grad.requires_grad

    model = SecondOrder()
    make_trainer(strategy=DDPStrategy(gradient_as_bucket_view=True)).fit(model, loader(23))
    assert_same(model, by_hand(Net(), samples(23).split(6)))


@on_ranks(2)
def test_a_saved_window_whose_ranks_have_units_of_their_own(size):
    class Stops(Net):
        def on_train_batch_end(self, outputs, batch, batch_idx):
            if batch_idx == 0 and not self.trainer.ckpt_path:
                window = self.trainer.optimization.windows[0]
                window.unit *= 1 + rank()
                for parameter in self.parameters():
                    parameter.grad /= 1 + rank()
                self.trainer.terminate()

    for ckpt_path in (None, "last"):
        model, saving = Stops(), {"enable_checkpointing": True, "callbacks": ModelCheckpoint(".")}
        make_trainer(accumulate_grad_batches=2, **saving).fit(model, loader(24), ckpt_path=ckpt_path)
    assert_same(model, by_hand(Net(), samples(24).split(12)))


@on_ranks(2)
def test_options_from_yaml(size):
    hooks = "torch.distributed.algorithms.ddp_comm_hooks"
    Path(f"job{rank()}.yaml").write_text(f"""
        model: distributed.toys.Net
        trainer:
          max_epochs: 1
          enable_checkpointing: false
          logger: false
          strategy:
            class_path: DDPStrategy
            init_args:
              ddp_comm_hook: {hooks}.powerSGD_hook.powerSGD_hook
              ddp_comm_wrapper: {hooks}.default_hooks.fp16_compress_wrapper
              ddp_comm_state:
                class_path: {hooks}.powerSGD_hook.PowerSGDState
                init_args: {{process_group: null, start_powerSGD_iter: 2}}
    """)
    experiment = treadle.load_config(f"job{rank()}.yaml")
    experiment.trainer.fit(experiment.model, loader(24))
    state = experiment.trainer.strategy.ddp_comm_state
    assert state.iter == 4 and state.error_dict[0].dtype is torch.float16


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
@on_ranks(2, 3)
def test_on_after_backward_sees_what_one_process_would(size, strategy):
    class Clips(Net):
        def on_after_backward(self):
            for parameter in self.parameters():
                parameter.grad.clamp_(-0.05, 0.05)

    for accumulate in (1, 2):
        model, expected = Clips(), Clips()
        make_trainer(strategy=strategy, accumulate_grad_batches=accumulate).fit(model, loader(23))
        make_trainer(devices=1, accumulate_grad_batches=accumulate).fit(expected, loader(23, 3 * size))
        assert_same(model, expected)


@on_ranks(2)
def test_a_rank_without_a_loss_clips_too(size):
    class Skips(Net):
        def training_step(self, batch, batch_idx):
            return None if batch_idx == 1 or (batch_idx, rank()) == (0, 0) else self.loss(batch)

        def on_after_backward(self):
            clip_grad_value_(self.parameters(), 0.05)

    model, data = Skips(), samples(18)
    make_trainer().fit(model, loader(18))
    assert_same(model, by_hand(Net(), [data[3:6], data[12:]], lambda p: clip_grad_value_(p, 0.05)))


@on_ranks(2)
def test_a_mean_over_nothing_does_not_spoil_its_window(size):
    class Masked(Net):
        def training_step(self, batch, batch_idx):
            kept = batch[:, 0] > 0.3
            losses = (self(batch) - batch[:, :2]).square().mean(1)
            return {"loss": (losses * kept).sum() / kept.sum(), "loss_weight": kept.sum()}

    model, batches = Masked(), [batch[batch[:, 0] > 0.3] for batch in samples(60).split(12)]
    make_trainer(accumulate_grad_batches=2).fit(model, loader(60))
    assert_same(model, by_hand(Net(), batches))


class PlainBackward(Net):
    automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.optimizers().zero_grad()
        self.loss(batch).backward()
        clip_grad_value_(self.parameters(), 0.05)
        self.optimizers().step()


@on_ranks(2, 3)
def test_a_plain_backward_call_in_manual_mode(size):
    model, data = PlainBackward(), samples(14)
    own = [[data[:2], data[9:]], [data[2:5]], [data[5:9]]][rank()]
    make_trainer().fit(model, Own(own))
    batches = [data[: 9 if size == 3 else 5], data[9:]]
    assert_same(model, by_hand(Net(), batches, lambda p: clip_grad_value_(p, 0.05)))


@on_ranks(2)
def test_a_manual_gan_with_toggled_optimizers(size):
    class Gan(Net):
        automatic_optimization = False

        def __init__(self):
            super().__init__()
            self.critic = nn.Linear(2, 1)

        def training_step(self, batch, batch_idx):
            for sign, optimizer in zip((-1, 1), self.optimizers(), strict=True):
                with self.toggled_optimizer(optimizer):
                    optimizer.zero_grad()
                    self.manual_backward(sign * self.critic(self(batch)).sigmoid().mean())
                    optimizer.step()

        def configure_optimizers(self):
            return [torch.optim.SGD(part.parameters(), 0.5) for part in (self.layers, self.critic)]

    model, expected = Gan(), Gan()
    make_trainer().fit(model, loader(23))
    make_trainer(devices=1).fit(expected, loader(23, 3 * size))
    assert_same(model, expected)


@on_ranks(2)
def test_fp16_compression(size):
    model, expected = Net(), by_hand(Net(), samples(23).split(6))
    make_trainer(strategy=DDPStrategy(ddp_comm_hook=default_hooks.fp16_compress_hook)).fit(model, loader(23))
    assert_same(model, expected, rtol=0, atol=1e-3)
    assert not torch.allclose(model.scale, expected.scale, rtol=0, atol=1e-6)


@pytest.mark.parametrize("compresses", [False, True])
@on_ranks(3)
def test_a_resume_within_a_window_is_exact(size, compresses):
    class Stops(Net):
        def training_step(self, batch, batch_idx):
            return {"loss": self.loss(batch), "loss_weight": 1 + batch[0, 0].abs()}

        def on_train_batch_end(self, outputs, batch, batch_idx):
            if batch_idx == self.stops_at:
                self.trainer.terminate()

    def fit(stops_at, folder, ckpt_path=None):
        model, strategy = Stops(width=40), DDPStrategy(bucket_cap_mb=1e-4)
        model.stops_at = stops_at
        if compresses:
            state = powerSGD_hook.PowerSGDState(None, start_powerSGD_iter=2, min_compression_rate=1)
            strategy = DDPStrategy(ddp_comm_hook=powerSGD_hook.powerSGD_hook, ddp_comm_state=state)
        saving = {"enable_checkpointing": True, "callbacks": ModelCheckpoint(folder)}
        trainer = make_trainer(strategy=strategy, accumulate_grad_batches=2, **saving)
        trainer.fit(model, loader(108), ckpt_path=ckpt_path)
        assert not compresses or state.error_dict
        return model

    fit(6, "stopped")
    assert_same(fit(None, "stopped", "last"), fit(None, "whole"), **EXACT)


@on_ranks(2)
def test_buffers_can_stay_each_ranks_own(size):
    model = Net(nn.BatchNorm1d)
    make_trainer(strategy=DDPStrategy(broadcast_buffers=False)).fit(model, loader(12))
    means = [torch.empty(5), torch.empty(5)]
    dist.all_gather(means, model.layers[1].running_mean)
    assert not torch.equal(*means)


@on_ranks(2)
def test_unused_parameters_can_be_an_error(size):
    with pytest.raises(RuntimeError, match=r"no rank has a gradient .* \[1, 4\], \[1\]\]"):
        make_trainer(strategy=DDPStrategy(find_unused_parameters=False)).fit(Changeable(), loader(12))


@on_ranks(2)
def test_torch_compile_splits_its_graph_where_the_buckets_end(size):
    def backend(graph, inputs):
        graphs.append(graph)
        return graph.forward

    model, graphs = Net(width=150_000, lr=1e-6), []
    model.loss = torch.compile(model.loss, backend=backend)
    make_trainer(strategy=DDPStrategy(**SMALL_BUCKETS)).fit(model, loader(18))
    assert len(graphs) > 1
    assert_same(model, by_hand(Net(width=150_000, lr=1e-6), samples(18).split(6)))


def test_bad_options():
    with pytest.raises(ValueError, match="need a ddp_comm_hook"):
        DDPStrategy(ddp_comm_wrapper=default_hooks.fp16_compress_wrapper)
    with pytest.raises(ValueError, match="bucket_cap_mb expected"):
        DDPStrategy(bucket_cap_mb=0)


@on_ranks(3)
def test_uneventful_batches_send_no_step_message_but_a_request_still_arrives(size):
    class Stops(Net):
        def on_train_batch_end(self, outputs, batch, batch_idx):
            sent.append(messages.call_count)
            if (batch_idx, rank()) == (5, 1):
                self.trainer.terminate()

    model, sent = Stops(), []
    with mock.patch.object(StepSync, "_send", autospec=True, side_effect=StepSync._send) as messages:
        make_trainer().fit(model, loader(90))
    assert len(sent) == 7 and sent[1] == sent[5] < sent[6]
    assert_same(model, by_hand(Net(), samples(90).split(9)[:7]))


@on_ranks(2)
def test_what_ddp_cannot_follow_is_an_error_with_its_remedy(size):
    class SharesLater(Changeable):
        def on_train_batch_end(self, outputs, batch, batch_idx):
            self.checkpoints = 2

    class Moves(Net):
        def on_train_batch_end(self, outputs, batch, batch_idx):
            self.double().float()

    with pytest.raises(RuntimeError, match="use_reentrant=False"):
        make_trainer().fit(SharesLater(), loader(12))
    with pytest.raises(RuntimeError, match="Move a copy"):
        make_trainer().fit(Moves(), loader(12))
    with pytest.raises(RuntimeError, match=r"Call self\.manual_backward"):
        make_trainer(strategy="fsdp").fit(PlainBackward(), Own([samples(2 + rank())]))

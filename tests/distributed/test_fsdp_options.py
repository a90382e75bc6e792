"""FSDP's options, and its mixed precision."""

import pytest
import torch
from distributed.ranks import on_ranks
from distributed.toys import Net, assert_same, by_hand, loader, make_trainer, samples
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import treadle.distributed


def fsdp(**options):
    return treadle.distributed.FSDPStrategy(**options)


class Wire(TorchDispatchMode):
    """Records the type of every all-gather and reduce-scatter of FSDP's."""

    def __init__(self):
        super().__init__()
        self.gathers, self.reductions = [], []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if "_allgather_base" in str(function):
            self.gathers.append(args[0].dtype)
        if "_reduce_scatter_base" in str(function):
            self.reductions.append(args[0].dtype)
        return function(*args, **kwargs or {})


def nested_block(width):
    return nn.Sequential(nn.LayerNorm(width), nn.Linear(width, width))


@on_ranks(2)
def test_mixed_precision_puts_bf16_on_the_wire_and_keeps_the_weights(size):
    from torch.distributed.fsdp import MixedPrecisionPolicy

    def autocast_loss(batch):
        with torch.autocast("cpu", torch.bfloat16):
            return Net.loss(expected, batch)

    expected = Net(nested_block)
    expected.loss = autocast_loss
    by_hand(expected, samples(12).split(6))
    careful = fsdp(mixed_precision=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
    for strategy, reduced in ((careful, torch.float32), ("fsdp", torch.bfloat16)):
        model = Net(nested_block)
        with Wire() as wire:
            make_trainer(strategy=strategy, precision="bf16-mixed").fit(model, loader(12))
        assert (set(wire.gathers), set(wire.reductions)) == ({torch.bfloat16}, {reduced})
        assert_same(model, expected, rtol=0, atol=2e-3)
    with torch.no_grad():  # Outside of a step there is no autocast.
        torch.testing.assert_close(model(samples(3)), expected(samples(3)), rtol=0, atol=0.02)
    with pytest.warns(treadle.TreadleWarning, match="precision of its first run"):
        make_trainer(strategy="fsdp").fit(model, loader(6))


@on_ranks(2)
def test_options_change_the_collectives_and_not_the_result(size):
    class Block(nn.Sequential):
        def __init__(self, width):
            super().__init__(nn.Linear(width, width), nn.Tanh(), nn.Linear(width, width))
            self.calls = []
            self[1].register_forward_hook(lambda *_: self.calls.append(1))

    expected = by_hand(Net(Block), samples(12).split(6))
    for options, gathers, calls in (
        ({}, 2 * 4, 1),
        ({"auto_wrap_policy": {Block}}, 2 * 3, 1),
        ({"auto_wrap_policy": lambda layer: isinstance(layer, Block)}, 2 * 3, 1),
        ({"reshard_after_forward": False}, 4, 1),
        ({"auto_wrap_policy": [Block], "activation_checkpointing_policy": [Block]}, 2 * 3, 2),
    ):
        model = Net(Block)
        with Wire() as wire:
            make_trainer(strategy=fsdp(**options)).fit(model, loader(12))
        assert (len(wire.gathers), len(model.layers[1].calls)) == (2 * gathers, 2 * calls), options
        assert_same(model, expected)


@on_ranks(2)
def test_options_that_would_have_no_effect_are_refused(size):
    with pytest.raises(ValueError, match="matches no submodule of Net"):
        make_trainer(strategy=fsdp(auto_wrap_policy={nn.LSTM})).fit(Net(), loader(6))
    with pytest.raises(ValueError, match="shards nothing"):
        make_trainer(strategy=fsdp(reshard_after_forward=False), mesh={"replicate": 2}).fit(Net(), loader(6))


@pytest.mark.parametrize(
    "options",
    [
        {"auto_wrap_policy": nn.Linear},
        {"activation_checkpointing_policy": "Block"},
        {"reshard_after_forward": 2},
        {"mixed_precision": "bf16"},
        {"state_dict_type": "local"},
    ],
    ids=str,
)
def test_bad_options(options):
    with pytest.raises((ValueError, TypeError), match=f"{next(iter(options))} expected"):
        fsdp(**options)


def test_one_strategy_object_serves_several_trainers():
    strategy = fsdp()
    trainers = [make_trainer(strategy=strategy, devices=count) for count in (2, 3)]
    assert [trainer.world_size for trainer in trainers] == [2, 3]

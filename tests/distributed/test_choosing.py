"""The Trainer's hardware arguments, and launches that cannot work."""

import sys
import types

import pytest
import torch
from distributed.toys import Net, loader, make_trainer

from treadle.distributed.environment import slurm_rendezvous


def test_the_world_size_is_known_before_anything_starts():
    assert make_trainer().world_size == 1
    assert make_trainer(devices="3", strategy="ddp_find_unused_parameters_true").world_size == 3
    assert not torch.distributed.is_initialized()


def test_torchrun_gives_the_ranks(monkeypatch):
    for name, value in {"RANK": 5, "WORLD_SIZE": 6, "LOCAL_RANK": 1, "LOCAL_WORLD_SIZE": 2}.items():
        monkeypatch.setenv(name, str(value))
    for trainer in (make_trainer(), make_trainer(devices=2, num_nodes=3)):
        assert (trainer.global_rank, trainer.local_rank, trainer.node_rank, trainer.num_nodes) == (5, 1, 2, 3)
    with pytest.raises(ValueError, match="started with 2 on each of 3"):
        make_trainer(devices=2, num_nodes=2)


def test_a_batch_script_is_not_yet_a_job(monkeypatch):
    monkeypatch.setenv("SLURM_NTASKS", "8")
    monkeypatch.setenv("SLURM_PROCID", "0")
    assert make_trainer().world_size == 1


@pytest.mark.parametrize(
    ("nodes", "first"),
    [("a1", "a1"), ("a1,b2", "a1"), ("gpu[007-009,012],cpu1", "gpu007"), ("r[1,2]n[03-04].x", "r1n03.x")],
)
def test_slurms_first_host(monkeypatch, nodes, first):
    monkeypatch.setenv("SLURM_STEP_NODELIST", nodes)
    monkeypatch.setenv("SLURM_JOB_ID", "123456")
    assert slurm_rendezvous()["MASTER_ADDR"] == first


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"strategy": "ddp_sharded"}, 'Use strategy="ddp"'),
        ({"strategy": "deepspeed_stage_3"}, 'Use strategy="fsdp"'),
        ({"strategy": "fdsp"}, "Did you mean 'fsdp'"),
        ({"strategy": object()}, "an object of type object"),
        ({"devices": 0}, "a number of CPU processes"),
        ({"devices": [0, 1]}, "a number of CPU processes"),
        ({"num_nodes": 0}, "num_nodes"),
        ({"accelerator": "gpu"}, "torch sees no GPU"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(ValueError, match=message):
        make_trainer(**arguments)


def test_a_notebook_cannot_span_machines(monkeypatch):
    monkeypatch.setitem(sys.modules, "__main__", types.ModuleType("__main__"))
    monkeypatch.setattr(sys, "argv", [""])
    with pytest.raises(RuntimeError, match=r"notebook.*Put the training in a script"):
        make_trainer(devices=2, num_nodes=2).fit(Net(), loader(6))


def test_several_machines_need_a_rendezvous_address(monkeypatch):
    monkeypatch.delenv("MASTER_ADDR", raising=False)
    with pytest.raises(RuntimeError, match=r"MASTER_ADDR.* is not set"):
        make_trainer(num_nodes=2).fit(Net(), loader(6))

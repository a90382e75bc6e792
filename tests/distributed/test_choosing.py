"""The Trainer's hardware arguments, and launches that cannot work."""

import os
import socket
import subprocess
import sys
import types

import pytest
import torch
from distributed.toys import Net, loader, make_trainer

from treadle.distributed import environment, network, rank_zero_only
from treadle.distributed.environment import slurm_rendezvous
from treadle.loggers import CSVLogger


def as_slurm_task(monkeypatch, task, tasks, nodes=1, **others):
    monkeypatch.setattr(environment, "_independence", environment._Independence())  # As in a new process.
    variables = {"PROCID": task, "LOCALID": task // nodes, "STEP_NUM_TASKS": tasks, "STEP_NUM_NODES": nodes}
    for name, value in (variables | {"JOB_ID": 7} | others).items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))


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


@pytest.mark.parametrize(
    ("variables", "world_size"),
    [({"PTY_PORT": 1}, 1), ({"JOB_NAME": "bash"}, 1), ({"JOB_NAME": "interactive"}, 4), ({}, 4)],
)
def test_a_shell_from_srun_runs_alone(monkeypatch, variables, world_size):
    as_slurm_task(monkeypatch, 0, 4, **variables)
    assert make_trainer().world_size == world_size


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize(("command", "world_size"), [(["sh"], 1), (["sh", "-c", "echo; read line"], 4)])
def test_the_tasks_own_command_outweighs_variables_that_a_shell_has_passed_on(
    monkeypatch, command, world_size
):
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as task:
        if command == ["sh"]:
            os.write(task.stdin.fileno(), b"echo\n")
        task.stdout.readline()
        as_slurm_task(monkeypatch, 0, 4, TASK_PID=task.pid, PTY_PORT=1, JOB_NAME="bash")
        assert make_trainer().world_size == world_size


@pytest.mark.parametrize("nodes", [1, 2])
def test_with_one_device_each_task_trains_and_logs_by_itself(monkeypatch, nodes):
    class Logs(Net):
        def on_train_end(self):
            self.logger.log_metrics({"done": rank_zero_only(lambda: 1.0)()}, 0)

    as_slurm_task(monkeypatch, 1, 2, nodes)
    for _ in range(2):
        logger = CSVLogger(".")
        trainer = make_trainer(devices=1, logger=logger)
        trainer.fit(Logs(), loader(6))
        with open(f"{logger.log_dir}/metrics.csv") as file:
            assert "done" in file.read()
        assert trainer.run_record.job.endswith("@1")
        assert make_trainer().world_size == 2 and not environment.is_rank_zero()


@pytest.mark.parametrize("interface", ["eth1", None])
def test_a_name_that_means_loopback_gives_way_to_the_route_to_the_first_machine(monkeypatch, interface):
    store = torch.distributed.HashStore()
    store.set("treadle/master/1", "192.0.2.1")  # What the other machine takes MASTER_ADDR to mean.
    monkeypatch.setattr(os, "environ", {"MASTER_ADDR": "127.0.1.1"})
    monkeypatch.setattr(socket, "gethostname", lambda: "127.0.1.1")
    monkeypatch.setattr(network, "_interface_towards", {"192.0.2.1": interface}.get)
    if interface is None:
        with pytest.raises(RuntimeError, match=r"Set GLOO_SOCKET_IFNAME .* 192\.0\.2\.1"):
            network.choose_gloo_interface(store, 0, 2)
    else:
        network.choose_gloo_interface(store, 0, 2)
        assert os.environ["GLOO_SOCKET_IFNAME"] == interface


def test_several_machines_need_a_rendezvous_address(monkeypatch):
    monkeypatch.delenv("MASTER_ADDR", raising=False)
    with pytest.raises(RuntimeError, match=r"MASTER_ADDR.* is not set"):
        make_trainer(num_nodes=2).fit(Net(), loader(6))

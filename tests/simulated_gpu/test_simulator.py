"""The simulated GPU catches the mistakes that it claims to, and computes what the CPU does."""

import copy
import io
import os
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import simulated_gpu

pytestmark = [
    pytest.mark.cuda,
    pytest.mark.skipif(not simulated_gpu.is_active(), reason="run by `make test-simulated-gpu`"),
]


@pytest.fixture
def x():
    return torch.arange(4.0, device="cuda")


@pytest.mark.parametrize(
    "mix",
    [
        lambda x: x + torch.ones(4),
        lambda x: torch.ones(1, 4) @ x,
        lambda x: torch.stack([x.sum(), torch.tensor(1.0)]),
        lambda x: torch.tensor(1.0).add_(x.sum()),
        lambda x: torch.ones(4)[x.long()],
        lambda x: x.index_select(0, torch.tensor([0])),
        lambda x: torch._foreach_add_([x], [torch.ones(4)]),
    ],
)
def test_tensors_on_different_devices_are_refused(x, mix):
    with pytest.raises(RuntimeError, match="same device"):
        mix(x)


def test_scalars_and_indices_may_lie_on_the_host(x):
    assert (x * torch.tensor(2.0))[torch.tensor([3, 1])].tolist() == [6, 2]


def test_numpy_and_generators_do_not_cross_devices(x):
    with pytest.raises(TypeError, match="convert cuda:0"):
        x.numpy()
    with pytest.raises(RuntimeError, match="device type for generator"):
        x.normal_(generator=torch.Generator())


@pytest.mark.parametrize(
    "wait",
    [
        lambda x: x[0].item(),
        lambda x: bool(x.sum() > 0),
        lambda x: x.cpu(),
        lambda x: torch.ones(1).cuda(),
        lambda x: x.nonzero(),
        lambda x: x[x > 1],
        lambda x: x[torch.tensor([0, 1])],
        lambda x: torch.equal(x, x + 1),
        lambda x: torch.cuda.current_stream().synchronize(),
    ],
)
def test_a_hidden_wait_is_counted_and_can_be_forbidden(x, wait, request):
    before = simulated_gpu.wait_count()
    wait(x)
    assert simulated_gpu.wait_count() == before + 1
    request.addfinalizer(lambda: torch.cuda.set_sync_debug_mode("default"))
    torch.cuda.set_sync_debug_mode("error")
    with pytest.raises(RuntimeError, match="synchronizing"):
        wait(x)


@pytest.mark.parametrize(
    "wait",
    [
        lambda x: torch.cuda.synchronize(),
        lambda x: torch.accelerator.synchronize(),
        lambda x: torch.cuda.current_stream().record_event().synchronize(),
        lambda x: torch.empty(4).copy_(x, non_blocking=True),  # Its destination is not pinned.
    ],
)
def test_other_waits_are_counted(x, wait):
    before = simulated_gpu.wait_count()
    wait(x)
    assert simulated_gpu.wait_count() == before + 1


def test_a_training_step_does_not_wait():
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout()).cuda()
    optimizer, before = torch.optim.Adam(model.parameters()), simulated_gpu.wait_count()
    loss = model(torch.randn(3, 4).pin_memory().to("cuda", non_blocking=True)).sum()
    loss.backward()
    optimizer.step()
    loss.to("cpu", non_blocking=True)
    assert simulated_gpu.wait_count() == before


def test_a_non_blocking_copy_is_garbage_until_its_own_event_is_reached(x):
    first = x.to("cpu", non_blocking=True)
    event = torch.cuda.current_stream().record_event()
    second = x.add_(1).to("cpu", non_blocking=True)
    assert first.is_pinned() and first.isnan().all()
    assert not event.query() and first.isnan().all()
    assert event.query() and first.tolist() == [0, 1, 2, 3]
    event.synchronize()
    assert second.isnan().all()
    torch.cuda.synchronize()
    assert second.tolist() == [1, 2, 3, 4]


def test_the_device_sees_its_own_copies_in_order(x):
    assert x.to("cpu", non_blocking=True).to("cuda", non_blocking=True).tolist() == [0, 1, 2, 3]


def test_the_device_has_its_own_rng_state(x):
    torch.manual_seed(0)
    on_host, on_device = torch.get_rng_state(), torch.cuda.get_rng_state()
    drawn = torch.rand_like(x)
    assert torch.equal(torch.get_rng_state(), on_host) and not torch.equal(torch.rand_like(x), drawn)
    torch.cuda.set_rng_state(on_device)
    assert torch.equal(torch.rand_like(x), drawn)


def test_a_graph_runs_only_when_replayed_and_sees_only_device_memory_change(x):
    graph, factor = torch.cuda.CUDAGraph(), torch.tensor(2.0)
    with torch.cuda.graph(graph):
        result = x.add_(1) * factor
    assert x.tolist() == [0, 1, 2, 3]
    factor.fill_(100)
    x.fill_(5)
    graph.replay()
    graph.replay()
    assert (x.tolist(), result.tolist()) == ([7] * 4, [14] * 4)


def test_a_wait_cannot_be_captured(x):
    with pytest.raises(RuntimeError, match="capturing"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        x.sum().item()


def test_a_forked_worker_cannot_use_the_device(x):
    with pytest.raises(RuntimeError, match="forked subprocess"):
        next(iter(DataLoader(x, num_workers=1, multiprocessing_context="fork")))


def test_memory_is_accounted_for():
    before = torch.cuda.memory_allocated()
    block = torch.empty(1000, device="cuda")
    assert torch.cuda.memory_allocated() == before + 4000
    block.untyped_storage().resize_(0)
    assert torch.cuda.memory_allocated() == before


def test_views_resizes_copies_and_files_keep_values_and_device(x):
    x.view(2, 2).t()[0].zero_()
    file = io.BytesIO()
    torch.save(x, file)
    file.seek(0)
    for same in (copy.deepcopy(x), torch.load(file), torch.mul(x, 1, out=x.new_empty(0))):
        assert same.is_cuda and same.tolist() == [0, 1, 0, 3]


@pytest.mark.parametrize(
    ("make", "inputs", "tolerance"),
    [
        (lambda: nn.Sequential(nn.Conv2d(2, 2, 2), nn.BatchNorm2d(2), nn.Dropout(0.3)), (3, 2, 4, 4), 0),
        (lambda: nn.Embedding(10, 2, sparse=True), None, 0),
        (lambda: nn.LSTM(2, 3), (4, 3, 2), 1e-5),
        (lambda: nn.GRU(2, 3), (4, 3, 2), 1e-5),
        (lambda: nn.TransformerEncoderLayer(4, 2, 8, dropout=0), (3, 2, 4), 1e-5),
    ],
    ids=["convolution", "sparse embedding", "lstm", "gru", "transformer"],
)
def test_layers_train_as_on_the_cpu(make, inputs, tolerance):
    def trained(device):
        torch.manual_seed(0)
        model = make().to(device)
        batch = torch.randn(inputs) if inputs else torch.tensor([1, 5, 1])
        output = model(batch.to(device))
        (output[0] if isinstance(output, tuple) else output).sin().sum().backward()
        torch.optim.SGD(model.parameters(), lr=0.1).step()
        return model.cpu().state_dict()

    with simulated_gpu.sharing_host_rng():
        torch.testing.assert_close(trained("cuda"), trained("cpu"), rtol=0, atol=tolerance)


def test_a_new_process_can_have_two_devices_and_initialises_them_on_first_use():
    script = """
import pytest, torch
assert torch.cuda.device_count() == 2 and not torch.cuda.is_initialized()
with torch.cuda.device(1):
    second = torch.ones(2, device="cuda") + 1
assert torch.cuda.is_initialized() and second.device.index == 1
with pytest.raises(RuntimeError, match="same device"):
    second + torch.ones(2, device="cuda")
with pytest.raises(RuntimeError, match="invalid device"):
    second.to("cuda:2")
"""
    subprocess.run([sys.executable, "-c", script], env=os.environ | {"SIMULATED_GPUS": "2"}, check=True)

"""LearningRateMonitor and DeviceStatsMonitor."""

import sys

import psutil
import pytest
import torch
from callback_toys import Line, Points, batches, make_trainer, stop_at
from torch.optim.lr_scheduler import StepLR

from treadle.callbacks import DeviceStatsMonitor, LearningRateMonitor, ModelCheckpoint, ThroughputMonitor


class Halving(Line):
    def __init__(self, interval):
        super().__init__()
        self.interval = interval

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=2**-4)
        return [optimizer], [{"scheduler": StepLR(optimizer, 1, 0.5), "interval": self.interval}]


@pytest.mark.parametrize(
    ("scheduled", "logged", "exponents"),
    [
        ("step", None, {3: 6, 6: 9}),
        ("epoch", None, {0: 4, 4: 5}),
        ("step", "epoch", {0: 4, 4: 8}),
        ("epoch", "step", {3: 4, 6: 5}),
    ],
)
def test_each_point_is_the_rate_that_the_update_used(scheduled, logged, exponents):
    log, monitor = Points(), LearningRateMonitor(logged)
    make_trainer(monitor, logger=log, max_epochs=2, log_every_n_steps=3).fit(Halving(scheduled), batches())
    assert log.series("lr-SGD") == [(step, 2**-exponent) for step, exponent in exponents.items()]
    assert monitor.lrs == {"lr-SGD": [2**-exponent for exponent in exponents.values()]}


def test_a_resume_repeats_no_point():
    log = Points()
    for extra, path in [([stop_at(6)], None), ([], "saves/last.ckpt")]:
        callbacks = LearningRateMonitor(), ModelCheckpoint("saves"), *extra
        trainer = make_trainer(*callbacks, logger=log, max_epochs=3, enable_checkpointing=True)
        trainer.fit(Halving("epoch"), batches(), ckpt_path=path)
    assert log.series("lr-SGD") == [(0, 2**-4), (4, 2**-5), (8, 2**-6)]


def test_optimizers_and_groups_get_names_of_their_own():
    class Groups(Line):
        def configure_optimizers(self):
            groups = [{"params": [self.net.weight], "name": "body"}, {"params": [], "lr": 0.2}]
            return torch.optim.Adam(groups, lr=0.1, weight_decay=0.3), torch.optim.Adam(
                [self.net.bias], lr=0.4
            )

    log = Points()
    make_trainer(LearningRateMonitor(None, True, True), logger=log, max_steps=1).fit(Groups(), batches())
    expected = {"lr-Adam/body": 0.1, "lr-Adam/pg2": 0.2, "lr-Adam/pg2-weight_decay": 0.3, "lr-Adam-1": 0.4}
    assert (expected | {"lr-Adam-1-momentum": 0.9}).items() <= log.points[0][1].items()


@pytest.mark.cpu_only
def test_device_stats_hold_this_process_memory():
    log = Points()
    make_trainer(DeviceStatsMonitor(), logger=log, max_epochs=1, log_every_n_steps=2).fit(
        Line(), batches(), batches(1)
    )
    memory = pytest.approx(psutil.Process().memory_info().rss, rel=0.2)
    assert log.series("DeviceStatsMonitor/process_rss_bytes") == [(2, memory), (4, memory)]
    assert log.series("DeviceStatsMonitor/validate/process_rss_bytes") == [(4, memory)]


@pytest.mark.cpu_only
def test_device_stats_name_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "psutil", None)
    with pytest.raises(ModuleNotFoundError, match="pip install psutil"):
        make_trainer(DeviceStatsMonitor(), max_epochs=1).fit(Line(), batches())


@pytest.mark.cuda
def test_gpu_memory_and_throughput():
    log, ballast = Points(), torch.empty(2**20, device="cuda")
    monitors = DeviceStatsMonitor(), ThroughputMonitor()
    trainer = make_trainer(
        *monitors, logger=log, max_epochs=1, log_every_n_steps=4, accelerator="cuda", devices=1
    )
    trainer.fit(Line(), batches())
    assert log.series("DeviceStatsMonitor/allocated_bytes.all.current")[0][1] >= ballast.nbytes
    assert log.series("train/device/samples_per_sec")[0][1] > 0

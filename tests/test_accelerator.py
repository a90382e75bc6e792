"""A new kind of device is one class and one entry in a table."""

import pytest
import torch

from treadle import accelerator, rng
from treadle.accelerator import ACCELERATORS, CUDAAccelerator, choose_device_type


class Imaginary(CUDAAccelerator):
    generator = torch.Generator()

    @staticmethod
    def is_available():
        return True

    @staticmethod
    def is_initialized():
        return True

    def get_rng_state(self):
        return self.generator.get_state()

    def set_rng_state(self, state):
        self.generator.set_state(state)


@pytest.fixture
def imaginary(monkeypatch):
    monkeypatch.setattr(accelerator, "ACCELERATORS", {"hpu": Imaginary, **ACCELERATORS})
    yield
    accelerator.accelerator_for.cache_clear()


def test_it_can_be_chosen(imaginary):
    assert [choose_device_type(name) for name in ("auto", "gpu", "hpu", "cpu")] == [
        "hpu",
        "hpu",
        "hpu",
        "cpu",
    ]


def test_its_rng_state_is_captured_and_restored(imaginary):
    state = rng.capture()
    drawn = torch.rand(1, generator=Imaginary.generator)
    assert rng.capture(state)["hpu"] != state["hpu"]
    rng.restore(state)
    assert torch.rand(1, generator=Imaginary.generator) == drawn

"""Any stop, then a resume in fresh objects, equals no stop."""

import os
import tempfile

import pytest
from checkpoints.resumable import HOOKS, LOADERS, OPTIMIZERS, Setup, Stop, attempt
from hypothesis import given, settings
from hypothesis import strategies as st

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(autouse=True)
def _no_syncing(monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)  # These runs write thousands of files.


def assert_equals_unbroken(setup, stops):
    with tempfile.TemporaryDirectory(dir=".") as root:
        expected = attempt(setup, f"{root}/unbroken")
        for stop in [*stops, None]:
            found = attempt(setup, f"{root}/broken", stop)
    for name, value in expected.items():
        assert found[name] == value, name


setups = st.builds(
    Setup,
    loader=st.sampled_from(list(LOADERS)),
    optimizers=st.sampled_from(["one", "joint", "indexed", "manual"]),
    optimizer=st.sampled_from(list(OPTIMIZERS)),
    scheduler=st.sampled_from(["step", "epoch", "plateau", "sequential", "wrapped"]),
    effects=st.booleans(),
    accumulate=st.integers(1, 3),
    splits=st.booleans(),
    validate_every=st.sampled_from([1.0, 2, 3]),
    limit=st.sampled_from([1.0, 3]),
    reload=st.integers(0, 2),
    cuts_epoch=st.booleans(),
)
stops = st.builds(
    Stop,
    st.sampled_from(["terminate", "signal", "crash", "max_steps", "pause", "retry"]),
    st.sampled_from(HOOKS),
    st.integers(1, 7),
)


@settings(max_examples=30)
@given(setups, st.lists(stops, min_size=1, max_size=4))
def test_any_run_stopped_anywhere_equals_the_unbroken_run(setup, stops):
    assert_equals_unbroken(setup, stops)


@pytest.mark.parametrize("hook", HOOKS)
def test_a_stop_in_each_hook(hook):
    setup = Setup(accumulate=2, splits=True, scheduler="plateau", epochs=2)
    assert_equals_unbroken(setup, [Stop("terminate", hook, 1), Stop("signal", hook, 2)])


def test_a_second_stop_before_the_resumed_validation_goes_on():
    stops = [Stop("terminate", "on_validation_batch_start", 2), Stop("signal", "on_train_start", 1)]
    assert_equals_unbroken(Setup(effects=True, epochs=2), stops)


MID_EPOCH_THEN_BETWEEN_EPOCHS = [
    Stop("terminate", "on_train_batch_end", 1),
    Stop("terminate", "on_train_batch_start", 7),
    Stop("signal", "on_train_epoch_end", 1),
]


@pytest.mark.parametrize("loader", LOADERS)
def test_each_kind_of_loader(loader):
    assert_equals_unbroken(Setup(loader), MID_EPOCH_THEN_BETWEEN_EPOCHS)


@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.parametrize(
    "loader", ["shuffled", "own sampler", "iterable", "subclass", "torchdata", "torchdata iterable"]
)
def test_augmentation_in_workers(loader, persistent):
    assert_equals_unbroken(Setup(loader, workers=2, persistent=persistent), MID_EPOCH_THEN_BETWEEN_EPOCHS)


@pytest.mark.cuda
@pytest.mark.parametrize("precision", ["32-true", "16-mixed"])
def test_on_a_gpu(precision):
    setup = Setup(accelerator="gpu", precision=precision, accumulate=2, splits=True)
    assert_equals_unbroken(
        setup, [*MID_EPOCH_THEN_BETWEEN_EPOCHS, Stop("signal", "on_validation_batch_end", 1)]
    )

"""A captured RNG state is the generators' true one, although it is read anew only after they changed."""

import ctypes
import importlib
import random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from treadle import rng

MOVES = {
    "uniform": lambda: (np.random.rand(), random.random()),
    "gaussian": lambda: (np.random.randn(), random.gauss()),
    "a block": lambda: (np.random.bytes(4 * 624), random.getrandbits(32 * 624)),
    "seed": lambda: (np.random.seed(1), random.seed(1)),
    "nothing": lambda: None,
}


@given(st.lists(st.sampled_from([*MOVES, "go back"]), max_size=12))
def test_a_capture_is_what_the_libraries_report(moves):
    earlier = latest = rng.capture()
    for move in moves:
        rng.restore(earlier) if move == "go back" else MOVES[move]()
        earlier, latest = latest, rng.capture()
        name, keys, *rest = np.random.get_state()
        version, words, gauss = random.getstate()
        assert latest["numpy"] == (name, keys.tobytes(), *rest)
        assert latest["random"] == (version, np.array(words, np.uint32).tobytes(), gauss)


def test_a_spare_gaussian_that_the_user_puts_back_is_seen():
    np.random.seed(0)
    np.random.randn()
    with_spare, spare = np.random.get_state(), np.random.randn()
    rng.capture()
    np.random.set_state(with_spare)
    rng.restore(rng.capture())
    assert np.random.randn() == spare


def test_an_unchanged_state_is_not_read_again():
    first, second = rng.capture(), rng.capture()
    assert first["numpy"] is second["numpy"] and first["random"] is second["random"]


@pytest.mark.parametrize("string_at", [None, lambda address, size: b""], ids=["missing", "shows no change"])
def test_the_state_is_right_where_a_generators_memory_cannot_be_read(monkeypatch, string_at):
    before = dict(vars(rng))
    if string_at is None:
        monkeypatch.delattr(ctypes, "string_at")
    else:
        monkeypatch.setattr(ctypes, "string_at", string_at)
    try:
        importlib.reload(rng)
        rng.capture()
        MOVES["uniform"]()
        with rng.preserved():
            expected = MOVES["uniform"]()
        assert MOVES["uniform"]() == expected
    finally:
        vars(rng).update(before)

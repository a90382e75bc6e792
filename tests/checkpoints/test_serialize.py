import dataclasses
import enum
import io
import subprocess
import sys
from argparse import Namespace
from collections import Counter, OrderedDict, defaultdict, deque, namedtuple
from datetime import date, datetime, timedelta
from pathlib import Path

import numpy as np
import pytest
import torch

from treadle.checkpoint.storage.placeholders import Unavailable
from treadle.checkpoint.storage.reading import CheckpointError
from treadle.checkpoint.storage.serialize import TAG, decode, encode, is_plain, unavailable

Point = namedtuple("Point", "x y")


class Colour(enum.StrEnum):
    RED = "red"


class Access(enum.IntFlag):
    READ = 1
    WRITE = 2


@dataclasses.dataclass(frozen=True, slots=True)
class Slotted:
    folder: Path
    colour: Colour


class Outputs(OrderedDict):
    pass


def through_a_file(value):
    file = io.BytesIO()
    torch.save(encode(value), file)
    file.seek(0)
    return decode(torch.load(file, weights_only=True))


@pytest.mark.parametrize(
    "value",
    [
        Path("a/b"),
        [[1, -(2**3000)], (0.5, 2**3000), {2**3000: None}, {"seed": 2**3000}],
        Colour.RED,
        Access.READ | Access.WRITE,
        Slotted(Path("x"), Colour.RED),
        Point(1, [Path("p")]),
        {Colour.RED: 1, (1, 2): 2},
        {TAG: "path", "value": "not a path"},
        {1, "a"},
        frozenset({Colour.RED}),
        deque([1, 2], maxlen=3),
        Namespace(lr=0.1),
        Counter({30: 1}),
        defaultdict(list, a=[1]),
        Outputs(loss=1),
        [b"", b"\xff", bytearray(b"a"), range(1, 9, 2), 1j, 2**100, torch.bfloat16, torch.Size([2])],
        [timedelta(days=1, microseconds=1), date(2020, 1, 2), datetime(2020, 1, 2, 3)],
        (Slotted, Point, Outputs, dict, tuple, list),
    ],
    ids=lambda value: type(value).__name__,
)
def test_a_value_comes_back_equal_and_of_its_type(value):
    back = through_a_file(value)
    assert back == value
    assert type(back) is type(value)
    assert isinstance(value, set) or repr(back) == repr(value)


def test_numpy_numbers_become_pythons_wherever_they_are():
    back = through_a_file({np.int64(1): [np.float64(0.1), Point(np.bool_(True), np.str_("a"))]})
    assert repr(back) == "{1: [0.1, Point(x=True, y='a')]}"


@pytest.mark.parametrize(
    "array",
    [np.arange(6, dtype="u4").reshape(2, 3).T, np.array(["a", "bc"]), np.zeros((0, 2)), np.array(1.5)],
)
def test_arrays_keep_their_dtype_and_can_be_written_to(array):
    back = through_a_file(array)
    np.testing.assert_array_equal(back, array, strict=True)
    assert back.flags.writeable


def test_a_state_dict_keeps_its_layers_versions():
    state = torch.nn.BatchNorm1d(2).state_dict()
    assert through_a_file(state)._metadata == {"": {"version": 2}}


def test_a_local_dataclass_comes_back_without_running_its_constructor():
    calls = []

    @dataclasses.dataclass
    class Local:
        width: int

        def __post_init__(self):
            calls.append(self.width)
            self.double = 2 * self.width

    back = through_a_file(Local(3))
    assert (type(back), back.width, back.double, calls) == (Local, 3, 6, [3])


def test_a_class_of_the_script_is_found_where_the_script_is_imported():
    stored = encode(Slotted(Path("x"), Colour.RED)) | {"class": "__main__:Slotted"}
    assert decode(stored) == Slotted(Path("x"), Colour.RED)


@pytest.mark.parametrize("value", [len, torch.nn.ReLU(), torch.nn.ReLU, np.array([None])])
def test_an_object_that_is_not_unpickled_names_its_key_when_it_is_used(value):
    back = through_a_file({"callbacks": [0, {"f": value}]})
    assert not is_plain(value)
    with pytest.raises(CheckpointError, match=r"checkpoint\['callbacks'\]\[1\]\['f'\].*weights_only=False"):
        back["callbacks"][1]["f"](1)


@pytest.mark.parametrize("kind", ["class", "enum", "namedtuple", "dataclass", "dict"])
def test_a_file_can_neither_import_a_module_nor_reach_any_class(kind):
    for name in ("this:Zen", f"{subprocess.__name__}:Popen"):
        back = decode({"state": [{TAG: kind, "class": name, "value": []}]})
        assert back == {"state": [Unavailable(name)]}
        assert unavailable(back) == [name]
    assert "this" not in sys.modules

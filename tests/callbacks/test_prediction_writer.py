import os
import weakref
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from callback_toys import make_trainer
from torch.utils.data import DataLoader

import treadle
from treadle.callbacks import BasePredictionWriter, PredictionWriter


class Doubles(treadle.Module):
    def __init__(self, wrap=lambda doubled: doubled):
        super().__init__()
        self.wrap = wrap

    def predict_step(self, batch):
        return self.wrap(2 * batch)


def numbers(count, **arguments):
    return DataLoader(range(count), batch_size=2, **arguments)


def write(writer, module, data):
    make_trainer(writer).predict(module, data, return_predictions=False)
    return list(writer.read())


@pytest.mark.parametrize("folder", ["out[1]", "memory://predictions"])
def test_every_row_is_written_beside_its_index(folder):
    records = write(
        PredictionWriter(folder, overwrite=True), Doubles(), [numbers(25, shuffle=True), numbers(2)]
    )
    assert [(r["dataloader_idx"], r["batch_idx"]) for r in records] == [(0, i) for i in range(13)] + [(1, 0)]
    assert sorted(index for record in records[:-1] for index in record["indices"]) == list(range(25))
    assert all(record["prediction"].tolist() == [2 * i for i in record["indices"]] for record in records)


def test_dataclasses_and_numpy_come_back_without_running_code():
    @dataclass
    class Out:
        values: np.ndarray
        words: np.ndarray
        top: np.float32

    module = Doubles(lambda doubled: Out(doubled.cpu().numpy()[::-1], np.array(["a", "b"]), np.float32(0.5)))
    prediction = write(PredictionWriter("out"), module, numbers(2))[0]["prediction"]
    assert (prediction["values"].tolist(), prediction["words"], prediction["top"]) == (
        [2, 0],
        ["a", "b"],
        0.5,
    )
    with pytest.raises(TypeError, match="cannot store an object of type object"):
        write(PredictionWriter("other"), Doubles(lambda _: object()), numbers(2))


def test_only_the_returned_row_is_written_and_nothing_is_held():
    alive = weakref.WeakSet()

    def one_row(_):
        assert len(alive) <= 1
        alive.add(row := torch.zeros(1000, 100)[0])
        return row

    write(PredictionWriter("out"), Doubles(one_row), numbers(10))
    assert max(entry.stat().st_size for entry in os.scandir("out")) < 4000


def test_an_earlier_prediction_is_neither_mixed_in_nor_lost():
    write(PredictionWriter("out"), Doubles(), numbers(6))
    torch.save(1, "out/mine.pt")
    with pytest.raises(FileExistsError, match="overwrite=True"):
        write(PredictionWriter("out"), Doubles(), numbers(2))
    assert len(list(PredictionWriter("out").read())) == 3
    assert len(write(PredictionWriter("out", overwrite=True), Doubles(), numbers(2))) == 1
    assert os.path.exists("out/mine.pt")


def test_a_writer_that_cannot_write_fails_before_the_first_step():
    with pytest.raises(TypeError, match="needs write_on_epoch_end"):
        make_trainer(BasePredictionWriter("epoch")).predict(Doubles(pytest.fail), numbers(2))

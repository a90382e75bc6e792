"""`treadle predict --output`, in each format."""

import csv
import io
import json
import sys
from pathlib import Path

import psutil
import pytest
import torch
from pyarrow import parquet
from torch.utils.data import DataLoader
from toys import QUIET

import treadle
from treadle.config import CLI
from treadle.results import export, table

TEXTS = ["=1+1", 'a "b",\nc', "größe", "@x", "-5"]


class Predictor(treadle.Module):
    def __init__(self, samples: int = 5, loaders: int = 1):
        super().__init__()
        self.samples, self.loaders = samples, loaders

    def predict_dataloader(self):
        loaders = [DataLoader(range(self.samples), 2, shuffle=True) for _ in range(self.loaders)]
        return loaders if self.loaders > 1 else loaders[0]

    def predict_step(self, batch, batch_idx, dataloader_idx=0):
        self.batches_run.append(batch_idx)
        return self.output(batch, batch_idx, dataloader_idx)


def mixed(batch, *_):
    return {
        "=score": batch / 2,
        "text": [TEXTS[index] for index in batch],
        "grid": batch[:, None, None].expand(-1, 2, 2),
        "ids": [torch.arange(index) for index in batch],
        "loss": batch.sum(),
    }


EXPECTED = [
    {"index": i, "=score": i / 2, "text": TEXTS[i], "grid": [[i, i], [i, i]], "ids": list(range(i))}
    for i in range(5)
]


@pytest.fixture
def predict(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(table, "_PART_BYTES", 1)  # Each step is a part of its own.
    monkeypatch.setattr(Predictor, "batches_run", [], raising=False)

    def run(path, output=mixed, *words):
        monkeypatch.setattr(Predictor, "output", staticmethod(output), raising=False)
        arguments, defaults = ["predict", "--output", path, *words], QUIET | {"devices": 1}
        CLI(Predictor, args=arguments, seed_everything_default=False, trainer_defaults=defaults)
        return Path(path)

    return run


def read(path):
    if path.suffix == ".parquet":
        rows = parquet.read_table(path).to_pylist()
    elif path.suffix == ".jsonl":
        rows = [json.loads(line, parse_constant=pytest.fail) for line in path.read_text("utf-8").splitlines()]
    else:
        with path.open(encoding="utf-8", newline="") as file:
            rows = list(csv.DictReader(file))
    return sorted(rows, key=lambda row: (row.get("dataloader_idx"), row["index"]))


@pytest.mark.parametrize("suffix", [".jsonl", ".parquet"])
def test_a_row_for_each_sample(suffix, predict, capsys):
    assert read(predict(f"out{suffix}")) == EXPECTED
    assert "Left out loss" in capsys.readouterr().err


def test_text_stays_text_in_a_spreadsheet(predict):
    rows = read(predict("out.CSV"))
    assert [row["text"] for row in rows] == ["'=1+1", TEXTS[1], TEXTS[2], "'@x", "'-5"]
    assert rows[2] == {
        "index": "2",
        "'=score": "1.0",
        "text": "größe",
        "grid": "[[2, 2], [2, 2]]",
        "ids": "[0, 1]",
    }


def test_a_torch_file_has_each_batchs_output(predict):
    def output(batch, *_):
        return mixed(batch) | {"half": batch.bfloat16(), "flag": batch > 1, "array": batch.cpu().numpy()}

    batches = torch.load(predict("out.pt", output), weights_only=True)
    assert [len(batch["text"]) for batch in batches] == [2, 2, 1]
    for batch in batches:
        expected = output(batch["array"]) | {"array": batch["array"]}
        assert batch.pop("text") == expected.pop("text")
        torch.testing.assert_close(batch, expected, rtol=0, atol=0)


@pytest.mark.parametrize("suffix", [".jsonl", ".parquet"])
def test_loaders_with_other_fields_and_columns_whose_type_widens(suffix, predict):
    def output(batch, batch_idx, loader_idx):
        return {"b": [None, 1, 1.5][batch_idx : batch_idx + 1] * len(batch)} if loader_idx else {"a": batch}

    rows = read(predict(f"out{suffix}", output, "--model.loaders=2"))
    assert rows[:5] == [{"dataloader_idx": 0, "index": i, "a": i, "b": None} for i in range(5)]
    assert sorted(row["b"] or 0 for row in rows[5:]) == [0, 0, 1, 1, 1.5]


def test_json_has_no_nan(predict):
    rows = read(predict("out.jsonl", lambda batch, *_: {"a": batch / 0, "b": (batch / batch)[:, None]}))
    assert rows[:2] == [{"index": 0, "a": None, "b": [None]}, {"index": 1, "a": None, "b": [1]}]


def test_keep_outputs_chooses_the_columns_from_yaml(predict):
    Path("keep.yaml").write_text("trainer:\n  keep_outputs: [text]\n")
    path = predict(
        "out.jsonl", lambda batch, *_: mixed(batch) | {"sets": [{1}] * len(batch)}, "-c", "keep.yaml"
    )
    assert read(path) == [{"index": index, "text": text} for index, text in enumerate(TEXTS)]


def late_failure(batch, batch_idx, _):
    return [{1} if batch_idx == 2 else 1] * len(batch)


@pytest.mark.parametrize(
    ("path", "output", "words", "message", "batches"),
    [
        ("out.xlsx", mixed, [], ".csv, .jsonl, .parquet or .pt", 0),
        ("out.parquet", mixed, [], "pip install pyarrow", 0),
        ("out.csv", mixed, ["--return_predictions=false"], "nothing to write", 0),
        ("out.csv", mixed, ["--trainer.keep_outputs=[txt]"], "Did you mean 'text'", 1),
        ("out.csv", lambda batch, *_: batch.sum(), [], "No field", 1),
        ("out.csv", lambda batch, *_: {"a": [{1}, {2}]}, [], "cannot store the field 'a'", 1),
        ("out.csv", late_failure, [], "cannot store", 3),
    ],
)
def test_an_error_is_early_and_leaves_the_old_file(
    path, output, words, message, batches, predict, capsys, monkeypatch
):
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    Path("old").mkdir()
    Path("old", path).write_text("old")
    with pytest.raises(SystemExit, match="2"):
        predict(f"old/{path}", output, *words)
    assert message in capsys.readouterr().err
    assert len(Predictor.batches_run) == batches
    assert [file.read_text() for file in Path("old").iterdir()] == ["old"]


@pytest.mark.parametrize("suffix", [".pt", ".parquet"])
def test_outputs_are_not_pulled_into_memory(suffix):
    class Watched(io.FileIO):
        peak = 0

        def write(self, data):
            self.peak = max(self.peak, psutil.Process().memory_info().rss)
            return memoryview(data).nbytes

    model = type("Large", (treadle.Module,), {"predict_step": lambda self, batch: torch.zeros(4, 2**16)})()
    result = treadle.Trainer(**QUIET, devices=1, output_memory=2**22).predict(
        model, DataLoader(range(800), 4)
    )
    before = psutil.Process().memory_info().rss
    with Watched("empty", "w") as file:
        export.write_steps(result.steps, 1, f"out{suffix}", file)
    assert 0 < file.peak < before + 100 * 2**20  # The outputs have 200 MB.

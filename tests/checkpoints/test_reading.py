import os
import zipfile
from pathlib import Path

import pytest
import torch

from treadle.checkpoint.storage.reading import CheckpointError, read_checkpoint
from treadle.checkpoint.storage.serialize import AttributeDict

GOOD = {"treadle_format": 1, "state_dict": {"w": torch.ones(10_000)}}


class MakesAFolder:
    def __reduce__(self):
        return os.mkdir, ("ran",)


def edited(change):
    def write(path):
        torch.save(GOOD, path)
        path.write_bytes(change(path.read_bytes()))

    return write


def other_archive(path):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("notes.txt", "hello")


@pytest.mark.parametrize(
    ("write", "cause"),
    [
        (Path.touch, "empty"),
        (edited(lambda data: data[: len(data) // 2]), "truncated"),
        (edited(lambda data: data[:20_000] + b"\x01" + data[20_001:]), "checksum"),
        (lambda path: path.write_text("<html>Not found</html>"), "not a file of torch.save"),
        (other_archive, "torch cannot read it"),
        (lambda path: torch.save({"w": torch.ones(1)}, path), r"keys \['w'\].*load_state_dict"),
        (lambda path: torch.save(GOOD | {"treadle_format": 3}, path), "format is 3.*Upgrade"),
        (lambda path: torch.save(GOOD | {"x": {"__treadle__": "?", "value": 1}}, path), "malformed"),
    ],
)
def test_a_bad_file_is_named_with_the_cause(tmp_path, write, cause):
    write(tmp_path / "bad.ckpt")
    with pytest.raises(CheckpointError, match=rf"bad\.ckpt: .*{cause}"):
        read_checkpoint(tmp_path / "bad.ckpt")


def test_a_missing_file_is_named():
    with pytest.raises(FileNotFoundError, match=r"no checkpoint at .*gone\.ckpt"):
        read_checkpoint("gone.ckpt")


def test_code_in_a_file_runs_only_on_request():
    torch.save(GOOD | {"extra": MakesAFolder()}, "a.ckpt")
    with pytest.raises(CheckpointError, match=r"mkdir.*weights_only=False"):
        read_checkpoint("a.ckpt")
    assert not os.path.exists("ran")
    read_checkpoint("a.ckpt", weights_only=False)
    assert os.path.exists("ran")


@pytest.mark.parametrize("weights_only", [True, False])
def test_a_format_1_file_names_attribute_dict_by_its_old_module(weights_only):
    def stored(**items):
        old_name = "treadle.storage.portable:AttributeDict"
        return {"__treadle__": "dict", "value": list(items.items()), "class": old_name}

    torch.save(GOOD | {"hyper_parameters": {"net": stored(width=8, head=stored(classes=3))}}, "a.ckpt")
    net = read_checkpoint("a.ckpt", weights_only=weights_only)["hyper_parameters"]["net"]
    assert net == {"width": 8, "head": {"classes": 3}}
    assert type(net) is type(net.head) is AttributeDict
    assert net.head.classes == 3


def test_a_file_written_without_checksums_loads():
    torch.serialization.set_crc32_options(False)
    try:
        torch.save(GOOD, "a.ckpt")
    finally:
        torch.serialization.set_crc32_options(True)
    assert read_checkpoint("a.ckpt")["state_dict"]["w"].sum() == 10_000

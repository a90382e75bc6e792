import errno
import os
import resource
import threading

import fsspec
import pytest
import torch

from treadle.checkpoint.storage.reading import read_checkpoint
from treadle.checkpoint.storage.writer import CheckpointWriter
from treadle.utils import files
from treadle.utils.files import ensure_writable, remove_abandoned, write_atomically


def state(value, size=4):
    return {"treadle_format": 1, "state_dict": {"w": torch.full((size,), float(value))}}


def value_in(path):
    return read_checkpoint(path)["state_dict"]["w"][0].item()


@pytest.fixture(params=["local", "memory"])
def folder(request, tmp_path):
    return str(tmp_path / "run") if request.param == "local" else f"memory://{tmp_path.name}/run"


def names(folder):
    filesystem, path = fsspec.url_to_fs(folder)
    return sorted(os.path.basename(entry) for entry in filesystem.ls(path, detail=False))


def test_copies_are_written_and_older_files_deleted(folder):
    writer = CheckpointWriter()
    writer.write(state(1), [f"{folder}/a[1].ckpt", f"{folder}/last.ckpt"], background=True)
    writer.write(state(2), [f"{folder}/b[2].ckpt", f"{folder}/last.ckpt"], [f"{folder}/a[1].ckpt"], True)
    writer.write(state(3), [f"{folder}/last.ckpt"], [f"{folder}/last.ckpt", f"{folder}/gone.ckpt"])
    assert names(folder) == ["b[2].ckpt", "last.ckpt"]
    assert (value_in(f"{folder}/b[2].ckpt"), value_in(f"{folder}/last.ckpt")) == (2, 3)


def test_a_link_is_replaced_and_its_target_kept():
    CheckpointWriter().write(state(1), ["best.ckpt"])
    os.symlink("best.ckpt", "last.ckpt")
    CheckpointWriter().write(state(2), ["last.ckpt"])
    assert (value_in("best.ckpt"), value_in("last.ckpt")) == (1, 2)


def test_the_newest_last_is_found(folder):
    assert not list(files.find(folder, "last.ckpt"))
    for run in ("b", "c", "a"):
        CheckpointWriter().write(
            state(0), [f"{folder}/{run}/checkpoints/last.ckpt", f"{folder}/{run}/other.ckpt"]
        )
        if "://" not in folder:
            os.utime(f"{folder}/{run}/checkpoints/last.ckpt", (0, "bca".index(run)))
    assert max(files.find(folder, "last.ckpt"))[1] == f"{folder}/a/checkpoints/last.ckpt"


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_a_background_write_holds_the_state_at_the_time_of_the_call(monkeypatch, device):
    go, save = threading.Event(), torch.save
    monkeypatch.setattr(torch, "save", lambda *args: go.wait(20) and save(*args))
    weight = torch.ones(2, 3, 4, 5, device=device).to(memory_format=torch.channels_last)
    row, history = torch.ones(1000, 1000, device=device)[0], [1]
    tensors = {"a": weight, "tied": weight.detach(), "row": row, "sparse": torch.eye(2).to_sparse()}
    writer = CheckpointWriter()
    writer.write({"state_dict": tensors, "history": history}, ["a.ckpt"], background=True)
    weight.zero_(), history.append(2)
    assert not os.path.exists("a.ckpt")
    go.set()
    writer.close()
    back = torch.load("a.ckpt", weights_only=True)
    saved = back["state_dict"]
    assert back["history"] == [1] and saved["a"].eq(1).all() and saved["a"].device.type == "cpu"
    assert saved["a"].data_ptr() == saved["tied"].data_ptr() and saved["a"].stride() == weight.stride()
    assert saved["sparse"].to_dense().equal(torch.eye(2))
    assert os.path.getsize("a.ckpt") < 20_000


def test_buffers_are_used_again(monkeypatch):
    written = []
    monkeypatch.setattr(torch, "save", lambda content, file: written.append(content["state_dict"]["w"]))
    writer = CheckpointWriter()
    for value in range(2):
        writer.write(state(value), ["a.ckpt"])
    assert written[0] is written[1]


def test_a_full_disk_fails_once_and_leaves_the_older_file():
    writer = CheckpointWriter()
    writer.write(state(1), ["run/old.ckpt", "run/last.ckpt"])
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**22, limits[1]))
    try:
        writer.write(state(2, 2**21), ["run/new.ckpt", "run/last.ckpt"], ["run/old.ckpt"], background=True)
        with pytest.raises(OSError, match=r"new\.ckpt.*File too large") as raised:
            writer.wait()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    writer.close()
    assert raised.value.errno == errno.EFBIG
    assert names("run") == ["last.ckpt", "old.ckpt"] and value_in("run/last.ckpt") == 1


def test_a_network_file_system_that_was_away_is_tried_again(monkeypatch):
    def stale_once(descriptor):
        monkeypatch.setattr(os, "fsync", fsync)
        raise OSError(errno.ESTALE, "Stale file handle")

    fsync = os.fsync
    monkeypatch.setattr(os, "fsync", stale_once)
    CheckpointWriter().write(state(1), ["run/a.ckpt"])
    assert names("run") == ["a.ckpt"] and value_in("run/a.ckpt") == 1


def test_copies_are_made_where_there_are_no_hard_links(monkeypatch):
    def refuse(source, target):
        raise OSError(errno.EPERM, "Operation not permitted")

    monkeypatch.setattr(os, "link", refuse)
    CheckpointWriter().write(state(1), ["run/a.ckpt", "run/last.ckpt"])
    assert names("run") == ["a.ckpt", "last.ckpt"] and value_in("run/last.ckpt") == 1


def test_abandoned_temporary_files_go_and_a_live_writers_stay(tmp_path):
    for name in (".treadle-0123.tmp", "notes.tmp"):
        (tmp_path / name).touch()
    write_atomically(lambda file: remove_abandoned(str(tmp_path)), [str(tmp_path / "a.ckpt")])
    assert names(str(tmp_path)) == ["a.ckpt", "notes.tmp"]


def test_a_folder_that_cannot_be_written_is_named(tmp_path):
    ensure_writable(tmp_path / "fine")
    assert names(str(tmp_path / "fine")) == []
    (tmp_path / "file").touch()
    with pytest.raises(OSError, match=r"cannot be written to .*file/run.*dirpath"):
        ensure_writable(tmp_path / "file" / "run")

"""Checkpoints on a real S3 server, which is sometimes away."""

import io
import random
import shutil
import signal
import threading
from types import SimpleNamespace

import fsspec
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from toys import Net, assert_equal, by_hand, listener, loader, trainer

from treadle.callbacks import ModelCheckpoint
from treadle.checkpoint.storage import writer
from treadle.checkpoint.storage.writer import CheckpointWriter
from treadle.utils import files, outage
from treadle.utils.files import ensure_writable, write_atomically, write_once

pytest_plugins = ["servers"]


@pytest.fixture(autouse=True)
def _short_pauses(monkeypatch):
    monkeypatch.setattr(outage, "FIRST_PAUSE", 0.01)
    monkeypatch.setattr(outage, "LONGEST_PAUSE", 0.05)


def state(value):
    return {"state_dict": {"w": torch.full((4,), float(value))}}


def load(content):
    return torch.load(io.BytesIO(content), weights_only=True)


def values(s3):
    return {key: load(s3.read(key))["state_dict"]["w"][0].item() for key in s3.keys()}  # noqa: SIM118


def refuse(s3, count, wanted=lambda request: True):
    """Answer 503 to the next so many of the wanted requests."""
    refusals = iter([True] * count)
    s3.status, s3.refuses = 503, lambda request: wanted(request) and next(refusals, False)


def test_a_save_is_one_upload_and_one_copy(s3):
    saves = CheckpointWriter()
    saves.write(state(1), [f"{s3.url}/a[1].ckpt", f"{s3.url}/last.ckpt"])
    s3.requests.clear()
    saves.write(state(2), [f"{s3.url}/b.ckpt", f"{s3.url}/last.ckpt"], [f"{s3.url}/a[1].ckpt"])
    assert [request[:2] for request in s3.requests] == [
        ("PUT", "b.ckpt"),
        ("HEAD", "b.ckpt"),
        ("COPY", "last.ckpt"),
        ("DELETE", "a[1].ckpt"),
    ]
    assert values(s3) == {"b.ckpt": 2, "last.ckpt": 2}
    assert saves.seconds_of_last_save > 0


def test_a_cache_before_the_url_hides_no_newer_checkpoint(s3):
    folder, saves = f"simplecache::{s3.url}/run", CheckpointWriter()
    ensure_writable(folder)
    for step in (1, 2):
        saves.write(state(step), [f"{folder}/a.ckpt", f"{folder}/last.ckpt"])
        assert load(files.read_bytes(f"{folder}/last.ckpt"))["state_dict"]["w"][0] == step
    assert values(s3) == {"run/a.ckpt": 2, "run/last.ckpt": 2}


def test_one_save_may_go_to_a_disk_and_a_bucket(s3):
    CheckpointWriter().write(state(1), ["a.ckpt", f"{s3.url}/a.ckpt"])
    assert files.read_bytes("a.ckpt") == s3.read("a.ckpt")


def test_a_versioned_bucket_keeps_no_trace_of_anything_but_checkpoints(s3):
    s3.enable_versioning()
    ensure_writable(f"{s3.url}/probed")
    assert s3.keys_ever() == []
    for epochs in (1, 2):
        saver = ModelCheckpoint(f"{s3.url}/run")
        model = Net()
        fitting = trainer(enable_checkpointing=True, callbacks=[saver], max_epochs=epochs)
        fitting.fit(model, loader(), ckpt_path="last")
    assert_equal(model, by_hand(Net(), loader(), epochs=2))
    assert not [key for key in s3.keys_ever() if key.endswith((".tmp", "probe"))]
    assert "run/last.ckpt" in s3.keys()  # noqa: SIM118


def test_a_folder_whose_objects_were_all_deleted_is_empty(s3):
    s3.enable_versioning()
    s3.write("root/run/old", b"old")
    files.remove(f"{s3.url}/root/run/old")
    files.list_names(f"{s3.url}/root")
    assert files.list_names(f"{s3.url}/root/run") == []


def test_files_that_another_process_adds_are_seen(s3):
    folder = f"{s3.url}/run"
    s3.write("run/a.ckpt", b"a")
    assert files.list_names(folder) == ["a.ckpt"] and not files.exists(f"{folder}/last.ckpt")
    s3.write("run/last.ckpt", b"last")
    assert files.exists(f"{folder}/last.ckpt")
    assert files.list_names(folder) == ["a.ckpt", "last.ckpt"]
    s3.write("run/inner/last-v1.ckpt", b"last")
    assert files.list_names(folder) == ["a.ckpt", "inner", "last.ckpt"]
    found = [path for _, path in files.find(folder, "last*.ckpt")]
    assert found == [f"{folder}/inner/last-v1.ckpt", f"{folder}/last.ckpt"]


@pytest.mark.parametrize("size", [10, 11 * 2**20])
def test_an_upload_that_breaks_off_leaves_the_old_object(s3, size):
    fsspec.config.conf["s3"]["default_block_size"] = 5 * 2**20

    def write(file):
        file.write(bytes(size))
        raise ConnectionResetError

    s3.write("last.ckpt", b"old")
    with pytest.raises(ConnectionResetError):
        write_once(write, [f"{s3.url}/last.ckpt"])
    assert s3.keys() == ["last.ckpt"] and s3.read("last.ckpt") == b"old"


def test_a_refused_part_of_a_large_upload_is_retried(s3):
    fsspec.config.conf["s3"]["default_block_size"] = 5 * 2**20
    weight = torch.arange(2 * 2**20, dtype=torch.float32)
    refuse(s3, 1, lambda request: request.method == "PUT")
    CheckpointWriter().write({"state_dict": {"w": weight}}, [f"{s3.url}/a.ckpt"])
    assert load(s3.read("a.ckpt"))["state_dict"]["w"].equal(weight)


def test_small_files_and_reads_outlast_an_outage(s3):
    source = io.BytesIO(b"profile")
    refuse(s3, 2)
    write_atomically(lambda file: shutil.copyfileobj(source, file), [f"{s3.url}/profile.txt"])
    refuse(s3, 2)
    assert files.read_bytes(f"{s3.url}/profile.txt") == b"profile"


@pytest.mark.parametrize(
    ("options", "kept"),
    [
        ({}, [20]),
        ({"save_top_k": -1}, range(1, 21)),
        ({"monitor": "score", "save_top_k": 2}, [5, 6]),
    ],
)
def test_training_goes_on_through_an_outage(s3, options, kept, capsys):
    def after_batch(fitting, *_):
        fitting.lightning_module.log("score", abs(fitting.global_step - 5.4))
        if fitting.global_step == 3:
            s3.status = 503

    def at_the_end(fitting):
        s3.wait_for_refusals(2)
        assert fitting.global_step == 20 and "step=5.ckpt" not in s3.keys()  # noqa: SIM118
        refuse(s3, 3)

    saver = ModelCheckpoint(s3.url, "{step}", every_n_train_steps=1, **options)
    watcher, model = listener(on_train_batch_end=after_batch, on_train_end=at_the_end), Net()
    trainer(enable_checkpointing=True, callbacks=[watcher, saver]).fit(model, loader(80))

    saved = {key: load(s3.read(key)) for key in s3.keys()}  # noqa: SIM118
    assert {key: one["global_step"] for key, one in saved.items()} == {
        "last.ckpt": 20,
        **{f"step={step}.ckpt": step for step in kept},
    }
    for checkpoint in saved.values():
        expected = by_hand(Net(), list(loader(80))[: checkpoint["global_step"]])
        torch.testing.assert_close(checkpoint["state_dict"], expected.state_dict(), rtol=0, atol=0)
    said = capsys.readouterr().err
    assert "Retrying for up to 30 minutes" in said and "Waiting until s3://" in said and "Reached" in said


def test_a_run_with_all_its_files_in_a_bucket_outlasts_an_outage(s3):
    def fit(epochs, *callbacks):
        model = Net()
        options = {"enable_checkpointing": True, "logger": True, "default_root_dir": s3.url}
        trainer(**options, callbacks=list(callbacks), max_epochs=epochs).fit(
            model, loader(), loader(), ckpt_path="last"
        )
        return model

    def switch(fitting, *_):
        s3.status = 503 if 2 <= fitting.global_step < 18 else None

    s3.enable_versioning()
    fit(4, listener(on_train_batch_end=switch))
    assert any(request.refused for request in s3.requests)
    assert_equal(fit(5), by_hand(Net(), loader(), epochs=5))
    checkpoints = [key.split("/", 1)[1] for key in s3.keys() if key.endswith(".ckpt")]  # noqa: SIM118
    assert checkpoints == ["version_0/checkpoints/epoch=4-step=25.ckpt", "version_0/checkpoints/last.ckpt"]


def test_an_outage_leaves_pythons_rng_alone(s3):
    del fsspec.config.conf["s3"]["config_kwargs"]["retries"]  # As users have it.
    before = random.getstate()
    refuse(s3, 2)
    CheckpointWriter().write(state(1), [f"{s3.url}/a.ckpt"])
    assert random.getstate() == before and values(s3) == {"a.ckpt": 1}


def test_an_outage_holds_two_snapshots_at_most(s3, monkeypatch):
    made, empty_like = [], writer._empty_like
    monkeypatch.setattr(writer, "_empty_like", lambda tensor: made.append(0) or empty_like(tensor))
    saves = CheckpointWriter()
    with s3.outage():
        for step in range(10):
            saves.write(state(step), [f"{s3.url}/{step}.ckpt"], background=True)
        assert saves.is_pending(f"{s3.url}/4.ckpt")
    saves.close()
    assert len(made) == 2 and not saves.is_pending(f"{s3.url}/4.ckpt")
    assert values(s3) == {f"{step}.ckpt": step for step in range(10)}


def test_training_waits_if_there_is_no_room_for_queued_saves(s3, monkeypatch, capsys):
    def full(folder):
        s3.status = None
        return SimpleNamespace(free=0)

    monkeypatch.setattr(shutil, "disk_usage", full)
    saves, s3.status = CheckpointWriter(), 503
    for step in range(3):
        saves.write(state(step), [f"{s3.url}/{step}.ckpt"], background=True)
    saves.close()
    assert values(s3) == {f"{step}.ckpt": step for step in range(3)}
    assert "has no room" in capsys.readouterr().err


def test_training_waits_for_a_store_that_works_but_has_fallen_behind(s3, monkeypatch):
    monkeypatch.setattr(writer, "LONGEST_LAG", 0)
    saves = CheckpointWriter()
    for step in range(3):
        saves.write(state(step), [f"{s3.url}/{step}.ckpt"], background=True)
        assert set(range(step)) <= set(values(s3).values())
    saves.close()


def test_an_old_file_stays_until_its_replacement_is_safe(s3):
    saves, last = CheckpointWriter(), f"{s3.url}/last.ckpt"
    saves.write(state(0), [f"{s3.url}/0.ckpt", last])
    s3.status, s3.refuses = 503, lambda request: request.method != "DELETE"
    for step in (1, 2, 3):
        saves.write(state(step), [f"{s3.url}/{step}.ckpt", last], [f"{s3.url}/{step - 1}.ckpt"], True)
    s3.wait_for_refusals(3)
    assert values(s3) == {"0.ckpt": 0, "last.ckpt": 0}
    s3.status = None
    saves.close()
    assert values(s3) == {"3.ckpt": 3, "last.ckpt": 3}


names = st.sampled_from("abcd")


@given(st.lists(st.tuples(st.sets(names, min_size=1), st.sets(names), st.booleans()), max_size=8))
def test_queued_saves_end_as_if_each_had_been_written_in_turn(saves):
    stored, is_down, expected, queue = {}, threading.Event(), {}, CheckpointWriter()

    def upload(write, paths):
        if is_down.is_set():
            raise ConnectionError
        write(content := io.BytesIO())
        stored.update(dict.fromkeys(paths, load(content.getvalue())["state_dict"]["w"][0].item()))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(files, "write_once", upload)
        patch.setattr(writer, "_remove_all", lambda paths: [stored.pop(path, None) for path in paths])
        for step, (written, deleted, fails) in enumerate(saves):
            paths, replaces = ([f"memory://queue/{name}" for name in sorted(x)] for x in (written, deleted))
            (is_down.set if fails else is_down.clear)()
            queue.write(state(step), paths, replaces, background=True)
            expected = {path: value for path, value in expected.items() if path not in replaces}
            expected |= dict.fromkeys(paths, step)
        is_down.clear()
        queue.close()
    assert stored == expected


def test_a_save_fails_once_none_has_succeeded_for_long(s3, monkeypatch):
    monkeypatch.setattr(outage, "LIMIT", 0.1)
    saves = CheckpointWriter()
    with s3.outage(), pytest.raises(OSError, match=r"a\.ckpt.*Every attempt has failed"):
        saves.write(state(1), [f"{s3.url}/a.ckpt"])
    assert len(s3.requests) > 1
    saves.write(state(2), [f"{s3.url}/a.ckpt"])
    assert values(s3) == {"a.ckpt": 2}


def test_ctrl_c_ends_the_wait_for_a_store_that_is_down(s3, monkeypatch):
    monkeypatch.setattr(writer, "notice", lambda text: signal.default_int_handler(signal.SIGINT, None))
    saves = CheckpointWriter()
    with s3.outage():
        with pytest.raises(KeyboardInterrupt):
            saves.write(state(1), [f"{s3.url}/a.ckpt"])
        saves.close()
    assert not saves.is_pending(f"{s3.url}/a.ckpt") and s3.keys() == []


@pytest.mark.parametrize("look", [files.exists, files.list_names, lambda url: list(files.find(url, "*"))])
def test_an_outage_is_never_taken_for_an_empty_folder(s3, look, monkeypatch):
    monkeypatch.setattr(outage, "BRIEF_LIMIT", 0)
    s3.write("run/last.ckpt", b"last")
    with s3.outage(), pytest.raises(OSError):
        look(f"{s3.url}/run")


def test_no_permission_and_no_bucket_fail_at_once(s3):
    with s3.outage(403):
        with pytest.raises(OSError, match=r"cannot be written to s3://.*AccessDenied"):
            ensure_writable(f"{s3.url}/run")
        with pytest.raises(OSError, match=r"a\.ckpt.*AccessDenied"):
            CheckpointWriter().write(state(1), [f"{s3.url}/a.ckpt"])
    assert len(s3.requests) == 2
    with pytest.raises(OSError, match=r"cannot be written to .*bucket does not exist"):
        ensure_writable(f"{s3.url}-misspelt/run")
    assert not files.exists(f"{s3.url}-misspelt")

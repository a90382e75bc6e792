"""Outputs that have a reader, in checkpoints: large ones are written once, into files beside them."""

import dataclasses
import os
import shutil
from pathlib import Path

import pytest
import torch
from distributed.ranks import on_ranks
from distributed.toys import make_trainer
from toys import Net, listener, trainer

from treadle.callbacks import ModelCheckpoint
from treadle.checkpoint.storage import attachments, writer
from treadle.utils import files

pytest_plugins = ["servers"]

MB = 2**20
STEPS = 12


@dataclasses.dataclass
class Note:
    step: int


class Reader(Net):
    """Each step returns `size` bytes that are filled with its batch."""

    size = MB * 3 // 4

    def training_step(self, batch, batch_idx):
        values = torch.full((self.size // 4,), float(batch))
        return {"loss": self.layers[3].bias.sum(), "values": values, "tags": {int(batch)}, "note": Note(1)}

    def training_epoch_end(self, result):
        self.seen = [(step["values"].unique().item(), step["tags"]) for step in result]


EVERYTHING = [(step, {step}) for step in range(STEPS)]


def fit(folder, stop_at=None, ckpt_path=None, model=None, saving=None, on_batch=None, **options):
    def after_batch(fitting, *_):
        if on_batch:
            on_batch(fitting)
        if fitting.global_step == stop_at:
            fitting.terminate()

    model = model or Reader()
    saver = ModelCheckpoint(folder, **{"every_n_train_steps": 1} | (saving or {}))
    callbacks = [saver, listener(on_train_batch_end=after_batch)]
    fitting = trainer(enable_checkpointing=True, callbacks=callbacks, output_memory=2 * MB, **options)
    fitting.fit(model, range(STEPS), ckpt_path=ckpt_path)
    return model


def beside(folder):
    return files.list_names(os.path.join(folder, attachments.FOLDER))


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def test_outputs_are_written_once_over_saves_and_resumes(s3):
    fit(s3.url, stop_at=7)
    assert len(s3.read("last.ckpt")) < MB and beside(s3.url)
    assert fit(s3.url, ckpt_path="last").seen == EVERYTHING
    uploads = [request for request in s3.requests if request.method == "PUT"]
    pieces = [upload.size for upload in uploads if upload.key.startswith(attachments.FOLDER)]
    assert (STEPS - 2) * Reader.size < sum(pieces) < (STEPS + 0.5) * Reader.size
    assert max(upload.size for upload in uploads if upload.key.endswith(".ckpt")) < 1.1 * MB


def test_outputs_outlast_an_outage(s3):
    def switch(fitting):
        s3.status = 503 if 2 <= fitting.global_step < 9 else None

    fit(s3.url, stop_at=9, on_batch=switch)
    assert fit(s3.url, ckpt_path="last").seen == EVERYTHING


def test_a_save_copies_no_large_outputs_into_memory(monkeypatch):
    copied, empty_like = [], writer._empty_like
    monkeypatch.setattr(writer, "_empty_like", lambda one: copied.append(one.nbytes) or empty_like(one))
    fit("run", stop_at=11, saving={"every_n_train_steps": 11})
    assert sum(copied) < MB < sum(map(len, contents(f"run/{attachments.FOLDER}").values()))


def test_small_outputs_stay_inside_the_file():
    model = Reader()
    model.size = 400
    fit("run", stop_at=5, model=model)
    assert beside("run") == []
    shutil.copy("run/last.ckpt", "alone.ckpt")
    assert fit("other", ckpt_path="alone.ckpt").seen == EVERYTHING


def test_a_checkpoint_after_a_finished_validation_holds_no_outputs():
    class Validates(Net):
        def validation_step(self, batch):
            return torch.ones(MB)

        def validation_epoch_end(self, result):
            pass

    fitting = trainer(
        enable_checkpointing=True, callbacks=[ModelCheckpoint("run", save_on_train_epoch_end=False)]
    )
    fitting.fit(Validates(), [[torch.ones(1, 4), torch.ones(1, 1)]], range(3))
    assert sum(map(len, contents("run").values())) < MB / 4


def test_files_go_when_no_checkpoint_needs_them():
    fit("run", stop_at=6, saving={"save_top_k": 0})
    shutil.copy("run/last.ckpt", "run/kept.ckpt")
    needed = beside("run")
    fit("run", ckpt_path="last", saving={"save_top_k": 0}, max_epochs=2, stop_at=STEPS + 1)
    assert beside("run") == needed
    assert fit("other", ckpt_path="run/kept.ckpt").seen == EVERYTHING
    os.remove("run/kept.ckpt")
    fit("run", ckpt_path="last", saving={"save_top_k": 0}, max_epochs=3, stop_at=2 * STEPS + 1)
    assert os.listdir("run") == ["last.ckpt"]


def test_a_kill_between_the_outputs_and_their_checkpoint_loses_and_leaves_nothing(monkeypatch):
    fit("run", stop_at=4)
    before, replace = beside("run"), os.replace

    def die_at_a_checkpoint(source, target):
        if target.endswith(".ckpt"):
            raise OSError("killed")
        replace(source, target)

    with monkeypatch.context() as patch, pytest.raises(OSError, match="killed"):
        patch.setattr(os, "replace", die_at_a_checkpoint)
        fit("run", ckpt_path="last", model=type("Reader", (Reader,), {"size": MB})())
    strays = set(beside("run")) - set(before)
    assert strays and fit("run", ckpt_path="last").seen == EVERYTHING
    assert strays.isdisjoint(beside("run"))


@pytest.mark.parametrize("filename", ["{step}", "{step}/model"])
def test_the_files_are_found_after_the_folder_has_moved(filename):
    fit("run", stop_at=5, saving={"filename": filename})
    os.rename("run", "moved")
    named = f"moved/{filename.replace('{step}', 'step=5')}.ckpt"
    assert fit("other", ckpt_path=named).seen == EVERYTHING
    assert fit("moved", ckpt_path="last").seen == EVERYTHING


def test_a_fork_leaves_its_parents_files_and_does_not_depend_on_them():
    fit("parent", stop_at=5)
    before = contents("parent")
    fit("fork", ckpt_path="parent/last.ckpt", stop_at=8)
    assert contents("parent") == before
    shutil.rmtree("parent")
    assert fit("fork", ckpt_path="last").seen == EVERYTHING


def test_a_run_never_deletes_the_files_of_another_in_its_folder():
    fit("other", stop_at=5)
    shutil.copytree(f"other/{attachments.FOLDER}", f"run/{attachments.FOLDER}")  # Its checkpoint is to come.
    fit("run", saving={"save_top_k": 0}, max_epochs=2, stop_at=STEPS + 1)
    assert beside("run") == beside("other") != []


@pytest.mark.parametrize("damage", [os.remove, lambda path: os.truncate(path, 100)])
def test_a_lost_file_matters_only_to_a_reader(damage):
    fit("run", stop_at=5)
    damage(f"run/{attachments.FOLDER}/{beside('run')[0]}")
    model = Reader.load_from_checkpoint("run/last.ckpt")
    trainer().validate(model, [[torch.ones(1, 4), torch.ones(1, 1)]], ckpt_path="run/last.ckpt")
    with pytest.raises(RuntimeError, match=r"(missing|damaged).*treadle_outputs.*keep_outputs=False"):
        fit("fork", ckpt_path="run/last.ckpt")

    model.training_epoch_end = lambda result: losses.extend(result.stack("loss"))
    losses = []
    fit("fork", ckpt_path="run/last.ckpt", model=model, keep_outputs=False)
    assert len(losses) == STEPS


@on_ranks(2)
def test_each_ranks_outputs_are_written_once_and_come_back(size):
    def run(stop_at=None, ckpt_path=None):
        model = Reader()
        stop = listener(on_train_batch_end=lambda one, *_: one.global_step == stop_at and one.terminate())
        callbacks = [ModelCheckpoint("run", every_n_train_steps=1), stop]
        fitting = make_trainer(callbacks=callbacks, enable_checkpointing=True, max_epochs=1)
        fitting.fit(model, torch.utils.data.DataLoader(range(STEPS)), ckpt_path=ckpt_path)
        return model, fitting

    _, fitting = run(stop_at=4)
    sizes = {path.name: len(content) for path, content in contents("run").items()}
    fitting.strategy.barrier()
    assert sizes["last.ckpt"] < MB
    assert 8 * Reader.size < sum(sizes.values()) < 9 * Reader.size
    assert run(ckpt_path="last")[0].seen == EVERYTHING

"""Jobs that are started again, from an old file or after they have finished."""

import shutil
from pathlib import Path

import lightning
import pytest
import torch
from toys import Net, assert_equal, listener, loader, net, trainer

import treadle
from treadle.callbacks import EarlyStopping, EMAWeightAveraging, ModelCheckpoint, Timer
from treadle.loggers import CSVLogger


def job(model=None, ckpt_path="last", **options):
    fitting = trainer(enable_checkpointing=True, **options)
    return fitting.fit(model or Net(), loader(), loader(), ckpt_path=ckpt_path)


def test_an_old_copy_of_last_spares_the_newer_file_and_its_log():
    backup = Path("backup/last.ckpt")
    backup.parent.mkdir()
    shutil.copy(job(logger=CSVLogger("logs"), default_root_dir="logs").last_checkpoint, backup)
    newest = job(logger=CSVLogger("logs"), default_root_dir="logs", max_epochs=4).last_checkpoint
    log = Path(newest).parents[1] / "metrics.csv"
    rows = log.read_text()
    job(ckpt_path=backup, logger=CSVLogger("logs"), default_root_dir="logs", max_epochs=2)
    assert (torch.load(newest)["global_step"], log.read_text()) == (20, rows)


def test_a_finished_run_with_averaging_ends_on_the_average_again():
    first, second = Net(), Net()
    for model in (first, second):
        job(model, max_epochs=2, callbacks=[EMAWeightAveraging(decay=0.9)])
    assert_equal(first, second)


def test_a_run_that_stopped_early_stays_stopped():
    runs = [job(max_epochs=9, callbacks=[EarlyStopping("val", min_delta=9, patience=1)]) for _ in range(2)]
    assert [(run.stop_reason, run.global_step) for run in runs] == [
        (treadle.StopReason.EARLY_STOPPED, 10)
    ] * 2


def test_a_callback_that_serves_a_second_trainer_leaves_the_first_ones_best_alone():
    saver = ModelCheckpoint(monitor="val")
    first, second = (job(ckpt_path=None, max_epochs=epochs, callbacks=[saver]) for epochs in (1, 3))
    assert first.best_checkpoint != second.best_checkpoint
    assert Path(first.best_checkpoint).exists()


def test_last_looks_in_the_default_folder_too():
    def savers():
        return [ModelCheckpoint("rarely", every_n_train_steps=99, save_last=False), ModelCheckpoint()]

    job(callbacks=savers())
    assert job(net(training_step=lambda *_: 1 / 0), callbacks=savers()).global_step == 5


def test_a_save_from_an_epoch_end_hook_resumes_with_its_later_listeners():
    def make():
        return net(on_train_epoch_end=lambda self: self.log("epoch_done", self.current_epoch))

    save = listener(on_train_epoch_end=lambda t: t.current_epoch or t.save_checkpoint("first.ckpt"))
    unbroken = job(make(), None, max_epochs=2, callbacks=[save])
    assert job(make(), "first.ckpt", max_epochs=2, callbacks=[save]).history == unbroken.history


def test_lightnings_timer_and_average_are_taken_over():
    methods = {name: getattr(Net, name) for name in ("loss", "training_step", "configure_optimizers")}
    model = type("Theirs", (lightning.LightningModule,), methods)()
    model.layers = Net().layers
    callbacks = [
        lightning.pytorch.callbacks.Timer(),
        lightning.pytorch.callbacks.EMAWeightAveraging(decay=0.9),
    ]
    theirs = lightning.Trainer(max_epochs=1, logger=False, enable_progress_bar=False, callbacks=callbacks)
    theirs.fit(model, loader())
    timer, average = Timer(), EMAWeightAveraging(decay=0.9)
    job(ckpt_path=theirs.checkpoint_callback.best_model_path, max_epochs=2, callbacks=[timer, average])
    assert average.n_averaged == 10


def test_a_lower_top_k_after_a_resume_keeps_fewer():
    for epochs, count in ((3, 3), (4, 1)):
        job(
            max_epochs=epochs,
            callbacks=[ModelCheckpoint("top", monitor="step", mode="max", save_top_k=count)],
        )
        assert len(list(Path("top").glob("epoch=*"))) == count


def test_a_misspelt_name_in_the_filename_gets_a_warning():
    with pytest.warns(treadle.TreadleWarning, match="Did you mean 'val'"):
        job(callbacks=[ModelCheckpoint(filename="{vall:.2f}")])


@pytest.mark.cpu_only
def test_a_resume_on_another_number_of_threads_says_that_it_is_not_exact(capsys):
    first = trainer()
    first.fit(Net(), loader())
    first.save_checkpoint("one.ckpt")
    torch.set_num_threads(2)
    try:
        trainer(max_epochs=2).fit(Net(), loader(), ckpt_path="one.ckpt")
    finally:
        torch.set_num_threads(1)
    assert "the number of threads was 1 and is 2" in capsys.readouterr().err

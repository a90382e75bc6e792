"""Scores belong to the run that measured them, and files hold what their scores say."""

from pathlib import Path

import pytest
import torch
from torchmetrics import MeanAbsoluteError, MeanSquaredError
from toys import Net, assert_equal, by_hand, listener, loader, net, trainer

import treadle
from treadle.callbacks import ModelCheckpoint


def fit_with_scores(scores, **options):
    saver = ModelCheckpoint("files", monitor="val", save_last=False, **options)
    model = net(validation_step=lambda self, batch: self.log("val", scores[self.current_epoch]))
    fitter = trainer(max_epochs=len(scores), enable_checkpointing=True, callbacks=[saver])
    fitter.fit(model, loader(4), loader(4))
    return saver


def epoch_in(path):
    return torch.load(path)["epoch"]


@pytest.mark.parametrize("has_counter", [True, False])
def test_scores_that_round_to_one_name_leave_the_best_file(has_counter):
    scores = [0.52, 0.51, 0.53, 0.9]
    saver = fit_with_scores(scores, filename="{val:.1f}", save_top_k=3, enable_version_counter=has_counter)
    assert epoch_in(saver.best_model_path) == 1
    assert all(scores[epoch_in(path)] == score for path, score in saver.best_k_models.items())
    assert set(Path("files").resolve().glob("*.ckpt")) == set(map(Path, saver.best_k_models))


def test_a_fixed_name_holds_the_best_weights():
    saver = fit_with_scores([3.0, 1.0, 2.0], filename="best")
    assert Path(saver.best_model_path).name == "best.ckpt"
    assert epoch_in(saver.best_model_path) == 1


def test_the_best_is_known_when_every_file_is_kept():
    saver = fit_with_scores([1.0, 3.0, 2.0], save_top_k=-1, mode="max")
    assert (epoch_in(saver.best_model_path), saver.best_model_score) == (1, 3)


def test_a_name_that_is_also_logged_per_step_is_monitored_by_its_mean():
    def validation_step(self, batch, batch_idx):
        self.log("val", [[0.0, 2.0], [9.0, 1.0]][self.current_epoch][batch_idx], on_step=True, on_epoch=True)

    saver = ModelCheckpoint(monitor="val")
    fitter = trainer(max_epochs=2, enable_checkpointing=True, callbacks=[saver])
    fitter.fit(net(validation_step=validation_step), loader(4), loader(8))
    assert (epoch_in(saver.best_model_path), saver.best_model_score) == (0, 1)


def test_two_callbacks_of_one_class_each_get_their_own_state_back():
    class Counter(treadle.Callback):
        def __init__(self, count=0):
            self.count = count

        def state_dict(self):
            return {"count": self.count}

        def load_state_dict(self, state):
            self.count = state["count"]

    stopped, counters = trainer(max_steps=2, callbacks=[Counter(1), Counter(2)]), [Counter(), Counter()]
    stopped.fit(Net(), loader())
    stopped.save_checkpoint("stop.ckpt")
    trainer(callbacks=counters).fit(Net(), loader(), ckpt_path="stop.ckpt")
    assert [counter.count for counter in counters] == [1, 2]


def test_tied_weights_are_still_tied_after_a_resume():
    def tied():
        model = Net()
        model.layers.insert(2, torch.nn.Linear(8, 8)).insert(3, torch.nn.Linear(8, 8))
        model.layers[3].weight = model.layers[2].weight
        return model

    stopped, model = trainer(max_steps=2), tied()
    stopped.fit(tied(), loader())
    stopped.save_checkpoint("stop.ckpt")
    trainer().fit(model, loader(), ckpt_path="stop.ckpt")
    assert_equal(model, by_hand(tied(), loader()))


def test_a_sum_logged_at_a_batchs_start_is_not_weighted_by_the_batch():
    def on_train_batch_start(self, batch, batch_idx):
        self.log("batches", 1.0, on_step=False, on_epoch=True, reduce_fx=sum)

    assert trainer().fit(net(on_train_batch_start=on_train_batch_start), loader(18)).metrics["batches"] == 5


def test_a_metric_composed_of_others_starts_each_epoch_afresh():
    def validation_step(self, batch):
        self.both.update(torch.full((2,), self.current_epoch + 2.0), torch.zeros(2))
        self.log("both", self.both)

    model = net(validation_step=validation_step)
    model.both = (MeanAbsoluteError() + MeanSquaredError()) / 2
    run = trainer(max_epochs=2, num_sanity_val_steps=2).fit(model, loader(4), loader(8))
    assert [epoch["both"] for epoch in run.history] == [(2 + 4) / 2, (3 + 9) / 2]


def test_a_test_reports_none_of_the_fits_values():
    model, fitter = net(test_step=lambda self, batch: self.log("test", 1.0)), trainer()
    fitter.fit(model, loader(), loader())
    assert dict(fitter.test(model, loader()).metrics) == {"test": 1}


def test_an_earlier_validate_does_not_feed_a_fits_monitor():
    model, fitter = Net(), trainer(enable_checkpointing=True, callbacks=[ModelCheckpoint(monitor="val")])
    fitter.validate(model, loader())
    with pytest.raises(ValueError, match="never logged"):
        fitter.fit(model, loader())


def test_a_test_from_a_hook_of_the_same_trainer_is_refused():
    model = Net()
    tester = listener(on_train_epoch_end=lambda fitter: fitter.test(model, loader()))
    with pytest.raises(RuntimeError, match="Trainer"):
        trainer(max_epochs=2, callbacks=[tester]).fit(model, loader())


class Tuned(Net):
    def __init__(self, lr=1e-6):
        super().__init__()
        self.save_hyperparameters()
        self.lr = lr

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=self.lr)


def test_the_rate_that_a_sweep_chose_is_the_one_that_is_saved():
    model, fitter = Tuned(), trainer()
    suggestion = treadle.Tuner(fitter).lr_find(model, loader(), num_training=30).suggestion()
    fitter.fit(model, loader())
    fitter.save_checkpoint("tuned.ckpt")
    assert Tuned.load_from_checkpoint("tuned.ckpt").lr == suggestion != 1e-6


def test_a_second_sweep_starts_from_the_same_weights():
    model, tuner = Tuned(), treadle.Tuner(trainer())
    first, second = (tuner.lr_find(model, loader(), num_training=30).results for _ in range(2))
    assert first == second

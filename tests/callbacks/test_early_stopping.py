import math

import pytest
from callback_toys import Line, batches, make_trainer, stop_at

from treadle import StopReason
from treadle.callbacks import EarlyStopping, ModelCheckpoint


class Scripted(Line):
    """Logs the script's value for each `every` steps of training."""

    def __init__(self, script, every=4):
        super().__init__()
        self.script, self.every = script, every

    def validation_step(self, batch):
        self.log("val", float(self.script[self.global_step // self.every - 1]))


@pytest.mark.parametrize(
    ("script", "arguments", "epochs", "reason"),
    [
        ([5, 4, 4, 4, 1, 1], {"patience": 2}, 4, "has not improved on 4 in 2 checks"),
        ([5, 6, 4, 6, 6, 1], {"patience": 2}, 5, "has not improved"),
        ([5, 4.75, 4.5, 1, 1, 1], {"patience": 2, "min_delta": 0.5}, 3, "has not improved on 5"),
        ([1, 2, 3, 2, 9, 9], {"patience": 1, "mode": "max"}, 4, "has not improved on 3"),
        ([5, 4, 3, 2, 1, 0], {"stopping_threshold": 3}, 4, "stopping threshold"),
        ([5, 9, 3, 2, 1, 0], {"divergence_threshold": 8}, 2, "divergence threshold"),
        ([5, math.nan, 3, 2, 1, 0], {}, 2, "not finite"),
        ([5, math.nan, math.nan, 2, 1, 0], {"check_finite": False, "patience": 2}, 3, "has not improved"),
    ],
)
def test_stops_after_the_right_epoch(script, arguments, epochs, reason):
    stopping = EarlyStopping("val", **arguments)
    run = make_trainer(stopping, max_epochs=6).fit(Scripted(script), batches(), batches(1))
    assert (run.stop_reason, run.global_step) == (StopReason.EARLY_STOPPED, 4 * epochs)
    assert stopping.stopped_epoch == epochs - 1
    assert reason in stopping.stopping_reason_message


@pytest.mark.parametrize("every", [1, 2])
def test_patience_counts_validations_when_they_have_their_own_schedule(every):
    trainer = make_trainer(EarlyStopping("val", patience=2), max_epochs=9, val_check_interval=every)
    assert trainer.fit(Scripted([1] * 36, every), batches(), batches(1)).global_step == 3 * every


def test_a_stale_value_uses_up_no_patience():
    stopping = EarlyStopping("val", patience=1, check_on_train_epoch_end=True)
    trainer = make_trainer(stopping, max_epochs=9, check_val_every_n_epoch=3)
    assert trainer.fit(Scripted([1] * 9), batches(), batches(1)).global_step == 4 * 6


@pytest.mark.parametrize("step", [5, 8, 10])
def test_a_resumed_run_stops_where_an_unbroken_one_does(step):
    def fit(*extra, **arguments):
        callbacks = [EarlyStopping("val", patience=3), ModelCheckpoint("saves"), *extra]
        trainer = make_trainer(*callbacks, max_epochs=9, enable_checkpointing=True)
        return trainer.fit(Scripted([1] * 9), batches(), batches(1), **arguments)

    fit(stop_at(step))
    assert fit(ckpt_path="saves/last.ckpt").global_step == 16


def test_a_missing_monitor_is_an_error_that_lists_the_names_unless_allowed():
    with pytest.raises(Exception, match=r"(?s)val_loss.*'val'"):
        make_trainer(EarlyStopping("val_loss"), max_epochs=2).fit(Line(), batches(), batches(1))
    trainer = make_trainer(EarlyStopping("val_loss", strict=False), max_epochs=2)
    assert trainer.fit(Line(), batches(), batches(1)).stop_reason is StopReason.MAX_EPOCHS


@pytest.mark.parametrize("arguments", [{"mode": "low"}, {"patience": -1}])
def test_bad_arguments_are_refused(arguments):
    with pytest.raises(ValueError, match=next(iter(arguments))):
        EarlyStopping("val", **arguments)

"""A hyperparameter search makes many fits in one process."""

import gc
import weakref

import psutil
from callback_toys import Line, batches

import treadle
from treadle import callbacks


def test_fits_leave_nothing_behind():
    process, alive = psutil.Process(), weakref.WeakSet()

    def after(fits):
        for _ in range(fits):
            extras = [
                callbacks.EarlyStopping("val"),
                callbacks.EMAWeightAveraging(),
                callbacks.LearningRateMonitor(),
            ]
            trainer, model = treadle.Trainer(accelerator="cpu", max_epochs=2, callbacks=extras), Line()
            trainer.fit(model, batches(2), batches(1))
            alive.update([trainer, model, trainer.logger])
        del trainer, model, extras
        gc.collect()
        return process.num_threads(), process.num_fds()

    threads, descriptors = after(2)
    later_threads, later_descriptors = after(10)
    assert later_threads <= threads
    assert later_descriptors <= descriptors
    assert not alive

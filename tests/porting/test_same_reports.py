"""What hooks, logs and checkpoints are told is the same under both libraries."""

import csv
import os

import pytest
import torch
import torchmetrics
from both_libraries import TREADLE, assert_alike, loader, outcome, under_both
from torch.optim.lr_scheduler import StepLR


def test_the_log_holds_the_same_points_one_step_later():
    def script(lib):
        class Model(lib.Classifier):
            def configure_optimizers(self):
                optimizer = super().configure_optimizers()
                return [optimizer], [{"scheduler": StepLR(optimizer, 1, 0.5), "interval": "step"}]

        monitor = lib.callbacks.LearningRateMonitor(log_momentum=True)
        logger = lib.loggers.CSVLogger("logs")
        trainer = lib.Trainer(max_epochs=2, logger=logger, log_every_n_steps=2, callbacks=[monitor])
        trainer.fit(Model(), loader(), loader(8))
        with open(f"{logger.log_dir}/metrics.csv") as file:
            rows = list(csv.DictReader(file))
        return {
            (int(row["step"]) - (lib is TREADLE), name): float(value)
            for row in rows
            for name, value in row.items()
            if value and name != "step"
        }

    theirs, ours = under_both(script)
    assert ours == pytest.approx(theirs)


def test_the_best_checkpoints_have_the_same_names_and_test_the_same(tmp_path_factory):
    def script(lib):
        folder = tmp_path_factory.mktemp("saves")
        saver = lib.callbacks.ModelCheckpoint(
            folder, "{epoch}-{step}-{val:.2f}", "val", save_top_k=2, save_last=True
        )
        trainer = lib.Trainer(max_epochs=3, enable_checkpointing=True, callbacks=[saver])
        trainer.fit(lib.Classifier(), loader(), loader(8))
        trainer.test(dataloaders=loader(), ckpt_path="best", verbose=False)
        best = lib.Classifier.load_from_checkpoint(saver.best_model_path)
        return outcome(trainer, best, files=sorted(os.listdir(folder)))

    assert len(assert_alike(script)["files"]) == 3


def test_values_computed_in_epoch_end_hooks():
    def script(lib):
        class Model(lib.Classifier):
            def __init__(self):
                super().__init__()
                self.accuracy, self.best = (
                    torchmetrics.Accuracy("multiclass", num_classes=3),
                    torchmetrics.MaxMetric(),
                )
                self.losses = []

            def on_train_start(self):
                self.best.reset()

            def validation_step(self, batch, batch_idx):
                self.accuracy(self(batch[0]), batch[1])
                self.losses.append(self.loss(batch))
                self.log("accuracy", self.accuracy)

            def on_validation_epoch_end(self):
                self.best(self.accuracy.compute())
                self.log_dict({"best": self.best.compute(), "mean": torch.stack(self.losses).mean()})
                self.losses.clear()

            def on_train_epoch_end(self):
                metrics = self.trainer.callback_metrics
                self.log("gap", metrics["mean"] - 2 * metrics["loss_epoch"])

        trainer = lib.Trainer(max_epochs=3)
        trainer.fit(model := Model(), loader(), loader(40, seed=1))
        return outcome(trainer, model)

    assert_alike(script)


@pytest.mark.parametrize("loaders", [1, 2])
def test_a_prediction_writer_receives_the_same(loaders):
    def script(lib):
        received = []

        class Writer(lib.callbacks.BasePredictionWriter):
            def write_on_batch_end(
                self, trainer, module, prediction, indices, batch, batch_idx, dataloader_idx
            ):
                received.append((prediction, indices, batch_idx, dataloader_idx))

            def write_on_epoch_end(self, trainer, module, predictions, indices):
                received.append((predictions, indices))

        data = loader(10) if loaders == 1 else [loader(10), loader(3)]
        lib.Trainer(callbacks=[Writer("batch_and_epoch")]).predict(lib.Classifier(), data)
        return received

    theirs, ours = under_both(script)
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


@pytest.mark.parametrize("loaders", [1, 2])
def test_batch_hooks_receive_a_loader_index_only_if_there_are_several(loaders):
    def script(lib):
        received = []

        class Model(lib.Classifier):
            def on_validation_batch_end(self, outputs, batch, *indices):
                received.append(indices)

        lib.Trainer().validate(Model(), [loader(16)] * loaders, verbose=False)
        return received

    theirs, ours = under_both(script)
    assert ours == theirs

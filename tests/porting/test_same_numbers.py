"""Whole projects, which train to the same weights and metrics under both libraries."""

import pytest
import torch
import torchmetrics
from both_libraries import assert_alike, loader, outcome
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader


def fit(lib, model, train=None, val=None, **arguments):
    trainer = lib.Trainer(**{"max_epochs": 3} | arguments)
    trainer.fit(model, train or loader(shuffle=True), val or loader(20, seed=1))
    return outcome(trainer, model, step=trainer.global_step)


def test_a_classifier_with_a_datamodule_one_cycle_and_early_stopping():
    def script(lib):
        class Data(lib.DataModule):
            def setup(self, stage):
                self.train, self.val = torch.utils.data.random_split(loader(60).dataset, [40, 20])

            def train_dataloader(self):
                return DataLoader(self.train, 8, shuffle=True)

            def val_dataloader(self):
                return DataLoader(self.val, 8, generator=torch.Generator())

            def test_dataloader(self):
                return loader(20, seed=2)

        class Model(lib.Classifier):
            def __init__(self, lr):
                super().__init__()
                self.save_hyperparameters()

            def configure_optimizers(self):
                optimizer = torch.optim.AdamW(self.parameters(), fused=False)
                cycle = lr_scheduler.OneCycleLR(
                    optimizer, self.hparams.lr, self.trainer.estimated_stepping_batches
                )
                return {"optimizer": optimizer, "lr_scheduler": {"scheduler": cycle, "interval": "step"}}

        stopping = lib.callbacks.EarlyStopping("val", min_delta=0.05, patience=2)
        trainer = lib.Trainer(max_epochs=20, callbacks=[stopping], gradient_clip_val=0.5)
        trainer.fit(model := Model(0.3), datamodule=Data())
        result = outcome(trainer, model, stopped=stopping.stopped_epoch)
        trainer.test(model, datamodule=Data(), verbose=False)
        result["metrics"]["test"] = trainer.callback_metrics["test"].item()
        return result

    assert 2 < assert_alike(script)["stopped"] < 19


def test_a_manual_gan():
    def script(lib):
        class GAN(lib.Module):
            def __init__(self):
                super().__init__()
                self.automatic_optimization = False
                self.make, self.judge = nn.Linear(2, 4), nn.Linear(4, 1)

            def training_step(self, batch):
                maker, judge = self.optimizers()
                fake = self.make(torch.randn(8, 2))
                self.toggle_optimizer(maker)
                self.manual_backward(made := nn.functional.softplus(-self.judge(fake)).mean())
                self.clip_gradients(maker, gradient_clip_val=0.1, gradient_clip_algorithm="norm")
                maker.step()
                maker.zero_grad()
                self.untoggle_optimizer(maker)
                with self.toggled_optimizer(judge):
                    judged = nn.functional.softplus(self.judge(fake.detach()) - self.judge(batch[0])).mean()
                    self.manual_backward(judged)
                    judge.step()
                    judge.zero_grad()
                self.log_dict({"made": made, "judged": judged}, prog_bar=True)

            def on_train_epoch_end(self):
                self.lr_schedulers().step()

            def configure_optimizers(self):
                both = [
                    torch.optim.Adam(net.parameters(), 0.01, fused=False) for net in (self.make, self.judge)
                ]
                return both, [lr_scheduler.StepLR(both[0], 1)]

        trainer = lib.Trainer(max_epochs=3)
        trainer.fit(model := GAN(), loader())
        return outcome(trainer, model)

    assert_alike(script)


def test_warm_up_in_optimizer_step():
    def script(lib):
        class Model(lib.Classifier):
            def optimizer_step(self, epoch, batch_idx, optimizer, optimizer_closure):
                optimizer.step(closure=optimizer_closure)
                for group in optimizer.param_groups:
                    group["lr"] = 0.1 * min(1.0, (self.trainer.global_step + 1) / 6)

        return fit(lib, Model())

    assert_alike(script)


def test_lbfgs():
    def script(lib):
        class Model(lib.Classifier):
            def training_step(self, batch, batch_idx):
                return self.loss(batch)

            def configure_optimizers(self):
                return torch.optim.LBFGS(self.parameters(), lr=0.1, max_iter=3)

        return fit(lib, Model(), max_epochs=2)

    assert_alike(script)


@pytest.mark.parametrize("monitor", ["val", "loss_epoch"])
def test_a_plateau_scheduler(monitor):
    def script(lib):
        class Model(lib.Classifier):
            def configure_optimizers(self):
                self.sgd = super().configure_optimizers()
                plateau = lr_scheduler.ReduceLROnPlateau(self.sgd, patience=0, threshold=0.3, factor=0.5)
                return {"optimizer": self.sgd, "lr_scheduler": plateau, "monitor": monitor}

        return fit(lib, model := Model(), max_epochs=5) | {"lr": model.sgd.param_groups[0]["lr"]}

    assert assert_alike(script)["lr"] < 0.1


@pytest.mark.parametrize("container", [list, dict])
def test_several_training_and_validation_loaders(container):
    def script(lib):
        class Model(lib.Classifier):
            def training_step(self, batch, batch_idx):
                return self.loss(batch[0]) + self.loss(batch[1])

        train = [loader(40), loader(16, seed=3)]
        train = dict(enumerate(train)) if container is dict else train
        return fit(lib, Model(), train, [loader(20, seed=1), loader(12, seed=2)])

    assert assert_alike(script)["step"] == 15


@pytest.mark.parametrize(("mode", "steps"), [("min_size", 6), ("max_size", 15), ("max_size_cycle", 15)])
def test_combined_loaders(mode, steps):
    def script(lib):
        class Model(lib.Classifier):
            def training_step(self, batch, batch_idx):
                return sum(self.loss(part) for part in batch.values() if part is not None)

        loaders = {"long": loader(40, shuffle=True), "short": loader(16, seed=3, shuffle=True)}
        trainer = lib.Trainer(max_epochs=3)
        trainer.fit(model := Model(), lib.CombinedLoader(loaders, mode))
        return outcome(trainer, model, step=trainer.global_step)

    assert assert_alike(script)["step"] == steps


def test_fine_tuning_with_frozen_layers():
    def script(lib):
        class Model(lib.Classifier):
            def __init__(self):
                super().__init__()
                self.net[:2].requires_grad_(False).eval()

            def on_train_epoch_start(self):
                if self.current_epoch == 2:
                    self.net[:2].requires_grad_(True).train()
                    self.optimizers().add_param_group({"params": self.net[:2].parameters(), "lr": 0.01})

            def configure_optimizers(self):
                return torch.optim.SGD(self.net[2:].parameters(), lr=0.1)

        return fit(lib, Model())

    assert assert_alike(script)["weights"]["net.1.num_batches_tracked"] == 4


def test_torchmetrics_objects_and_collections():
    def script(lib):
        class Model(lib.Classifier):
            def __init__(self):
                super().__init__()
                task = {"task": "multiclass", "num_classes": 3}
                self.accuracy = torchmetrics.Accuracy(**task)
                scores = [
                    torchmetrics.F1Score(**task, average="macro"),
                    torchmetrics.Recall(**task),
                    torchmetrics.AUROC(**task),
                ]
                self.scores = torchmetrics.MetricCollection(scores, prefix="val/")

            def training_step(self, batch, batch_idx):
                self.accuracy(logits := self(batch[0]), batch[1])
                self.log("accuracy", self.accuracy, on_step=True, on_epoch=True)
                return nn.functional.cross_entropy(logits, batch[1])

            def validation_step(self, batch, batch_idx):
                self.scores.update(self(batch[0]), batch[1])
                self.log_dict(self.scores)

        return fit(lib, Model())

    assert len(assert_alike(script)["metrics"]) == 6


def test_custom_backward_clipping_and_scheduler_step():
    def script(lib):
        class Model(lib.Classifier):
            def backward(self, loss):
                (2 * loss).backward()

            def configure_gradient_clipping(self, optimizer, gradient_clip_val, gradient_clip_algorithm):
                if self.current_epoch:
                    self.clip_gradients(optimizer, gradient_clip_val, gradient_clip_algorithm)

            def on_after_batch_transfer(self, batch, dataloader_idx):
                return batch[0] + self.trainer.training, batch[1]

            def lr_scheduler_step(self, scheduler, metric):
                scheduler.step(self.current_epoch + 0.5)

            def configure_optimizers(self):
                optimizer = super().configure_optimizers()
                return [optimizer], [lr_scheduler.CosineAnnealingWarmRestarts(optimizer, 4)]

        return fit(lib, Model(), gradient_clip_val=0.05, gradient_clip_algorithm="value")

    assert_alike(script)


@pytest.mark.parametrize(
    "flags",
    [
        {"precision": "bf16-mixed"},
        {"precision": "bf16-true"},
        {"precision": 64},
        {"fast_dev_run": True},
        {"fast_dev_run": 3},
        {"overfit_batches": 2},
        {"overfit_batches": 0.5},
        {"limit_train_batches": 0.6, "limit_val_batches": 1},
        {"limit_val_batches": 0},
        {"check_val_every_n_epoch": 2},
        {"val_check_interval": 0.5},
        {"val_check_interval": 3},
        {"val_check_interval": 5, "check_val_every_n_epoch": None},
        {"max_steps": 8},
        {"accumulate_grad_batches": 2},
        {"inference_mode": False, "detect_anomaly": True},
    ],
    ids=str,
)
def test_trainer_flags(flags):
    def script(lib):
        events = []

        class Model(lib.Classifier):
            def on_train_start(self):
                trainer = self.trainer
                events.append((trainer.estimated_stepping_batches, trainer.num_training_batches, self.dtype))
                events.append((trainer.limit_train_batches, trainer.limit_val_batches, trainer.max_epochs))

            def on_validation_batch_start(self, batch, batch_idx):
                events.append((self.current_epoch, self.global_step, batch[0].sum().item(), batch[0].dtype))

        train = loader(shuffle="overfit_batches" in flags)
        return fit(lib, Model(), train, **flags) | {"events": events}

    accumulates = "accumulate_grad_batches" in flags
    assert_alike(script, rounding=1e-5 * accumulates, apart=["loss_step"] * accumulates)


@pytest.mark.parametrize(
    "flags", [{}, {"min_epochs": 3}, {"min_steps": 10}, {"min_epochs": 2, "min_steps": 3}], ids=str
)
def test_should_stop_waits_for_the_minimum(flags):
    def script(lib):
        class Model(lib.Classifier):
            def on_train_batch_end(self, *_):
                if self.global_step == 2:
                    self.trainer.should_stop = True

        return fit(lib, Model(), max_epochs=5, **flags)

    assert_alike(script, apart=["epoch"])


@pytest.mark.parametrize("every", [0, 1, 2])
def test_reloading_the_loaders(every):
    def script(lib):
        calls = []

        class Model(lib.Classifier):
            def train_dataloader(self):
                calls.append(("train", self.current_epoch))
                return loader(16 + 8 * self.current_epoch)

            def val_dataloader(self):
                calls.append(("val", self.current_epoch))
                return loader(16, seed=self.current_epoch)

        trainer = lib.Trainer(max_epochs=4, reload_dataloaders_every_n_epochs=every)
        trainer.fit(model := Model())
        return outcome(trainer, model, calls=sorted(calls))

    assert_alike(script)


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("EMAWeightAveraging", {"decay": 0.7, "use_buffers": False}),
        ("WeightAveraging", {"use_buffers": False}),
        ("GradientAccumulationScheduler", {"scheduling": {1: 2, 2: 4}}),
    ],
)
def test_callbacks_that_change_the_weights(name, arguments):
    def script(lib):
        return fit(lib, lib.Classifier(), callbacks=[getattr(lib.callbacks, name)(**arguments)])

    assert_alike(script, rounding=1e-5, apart=["loss_step"])

"""Each mistake gets an early error that names the cause and the remedy."""

import pytest
import torch
from torch.optim import SGD
from toys import Net, dataset, loader, net, trainer

import treadle


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_epoch": 3}, "Did you mean 'max_epochs'"),
        ({"max_epochs": "3"}, "max_epochs expected a whole number.*'3'"),
        ({"max_time": "12:00"}, "DD:HH:MM:SS"),
        ({"accumulate_grad_batches": 0}, "accumulate_grad_batches.*at least 1"),
        ({"limit_val_batches": 1.5}, "limit_val_batches.*fraction"),
        ({"val_check_interval": 0}, "limit_val_batches=0"),
        ({"gradient_clip_val": -1}, "gradient_clip_val"),
        ({"gradient_clip_algorithm": "nrom"}, "'norm' or 'value'"),
        ({"precision": "bf16-mix"}, "Did you mean 'bf16-mixed'"),
        ({"accelerator": "tpu"}, "accelerator expected one of"),
        ({"profiler": "advanced"}, "'simple', 'pytorch'"),
        ({"callbacks": [treadle.callbacks.Timer]}, "the class Timer. Pass an instance"),
        ({"logger": "csv"}, "logger expected a treadle Logger"),
        ({"callbacks": [treadle.callbacks.ModelCheckpoint()]}, "enable_checkpointing=False, but"),
        ({"gpus": 1}, 'accelerator="gpu"'),
        ({"plugins": ["x"]}, "leaves out.*precision="),
        ({"compile": "yes"}, "compile expected one of"),
    ],
)
def test_a_bad_argument(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        trainer(**options)


def returning(make):
    return {"training_step": lambda self, batch: make(self.loss(batch))}


def logging(*arguments, **options):
    return {"on_train_batch_start": lambda self, *_: self.log(*arguments, **options)}


def configuring(make):
    return {"configure_optimizers": lambda self: make(SGD(self.parameters()))}


@pytest.mark.parametrize(
    ("members", "message"),
    [
        (
            returning(lambda loss: (loss, 1)),
            "training_step returned an object of type tuple. Expected a tensor",
        ),
        (returning(lambda loss: {"Loss": loss}), r"a dict with the keys \['Loss'\]"),
        (returning(lambda loss: loss.item()), "training_step returned [0-9.]+. Expected"),
        (returning(lambda loss: loss.detach()), "no gradient.*detach"),
        (returning(lambda loss: loss.expand(3)), r"shape \[3\].*mean"),
        ({"training_step": treadle.Module.training_step}, "needs Net.training_step"),
        ({"configure_optimizers": treadle.Module.configure_optimizers}, "needs Net.configure_optimizers"),
        ({"training_step": lambda self: None}, "takes no batch"),
        ({"training_step": lambda self, batch, index, hidden: None}, "Did you mean 'hiddens'"),
        ({"training_step": lambda self, dataloader_iter: None}, "leaves out.*dataloader_iter"),
        ({"training_step": lambda self, *args: None} | configuring(lambda o: [o, o]), "Name its arguments"),
        (
            {"training_step": lambda self, batch: self.manual_backward(self.loss(batch))},
            "automatic_optimization = False",
        ),
        (
            {"training_step": lambda self, batch, optimizer_idx: None, "automatic_optimization": False},
            "Remove its optimizer_idx",
        ),
        ({"on_epoch_end": lambda self: None}, "never calls. Use on_train_epoch_end"),
        ({"training_step_end": lambda self, outputs: None}, "never calls.*on_train_batch_end"),
        ({"truncated_bptt_steps": 2.5}, "truncated_bptt_steps expected a whole number"),
        (
            configuring(lambda o: (o, torch.optim.lr_scheduler.StepLR(o, 1))),
            r"StepLR where an optimizer.*\[schedulers\]",
        ),
        (configuring(lambda o: {"optimizer": o, "scheduler": None}), "Did you mean 'lr_scheduler'"),
        (
            configuring(lambda o: ([o], [torch.optim.lr_scheduler.ReduceLROnPlateau(o)])),
            "needs a value to watch",
        ),
        (logging("x", torch.ones(2)), r"self.log\('x'\) expected one number.*mean"),
        (logging("x", {"a": 1}), "log_dict"),
        (logging("x", 1, reduce_fx="summ"), "Did you mean 'sum'"),
        (logging("x", 1, enable_graph=True), "holds no graph"),
        ({"on_fit_start": lambda self: self.log("x", 1)}, "cannot be called from this hook"),
        ({"on_train_epoch_end": lambda self: self.log("x", 1, on_step=True)}, "outside a batch"),
        ({"on_train_start": lambda self: self.trainer.validate(self, loader())}, "Use a second Trainer"),
    ],
)
def test_a_bad_module(members, message):
    with pytest.raises((TypeError, ValueError, RuntimeError), match=message):
        trainer().fit(net(**members), loader())


@pytest.mark.parametrize(
    ("options", "arguments", "message"),
    [
        ({}, (), "no train data"),
        ({}, ([],), "empty"),
        ({}, (dataset(),), "Wrap it in a DataLoader"),
        ({}, (loader(), None, treadle.DataModule()), "both loaders and a DataModule"),
        ({"val_check_interval": 9}, (loader(), loader()), "more than an epoch's 5 batches"),
        ({"limit_train_batches": 0.1}, (loader(),), "no batch at all"),
    ],
)
def test_bad_data(options, arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        trainer(**options).fit(Net(), *arguments)


def test_a_module_of_another_base_class():
    with pytest.raises(TypeError, match=r"Linear\. Derive it from Treadle's Module"):
        trainer().fit(torch.nn.Linear(1, 1), loader())


def test_manual_mode_refuses_settings_that_would_do_nothing():
    with pytest.raises(ValueError, match=r"gradient_clip_val would do nothing.*clip_gradients"):
        trainer(gradient_clip_val=1).fit(net(automatic_optimization=False), loader())


@pytest.mark.parametrize(
    ("name", "meant"),
    [
        ("on_train_epoch_ends", "on_train_epoch_end"),
        ("on_val_epoch_end", "on_validation_epoch_end"),
        ("on_fit_strat", "on_fit_start"),
    ],
)
def test_a_misspelt_hook_gets_a_warning(name, meant):
    with pytest.warns(treadle.TreadleWarning, match=f"{name} is not a hook.*{meant}"):
        trainer().fit(net(**{name: lambda self: None}), loader())


@pytest.mark.filterwarnings("error")
def test_ordinary_helper_methods_get_none():
    helpers = {
        name: lambda self: None for name in ("step", "shared_step", "text_step", "setup_data", "on_epoch")
    }
    assert trainer().fit(net(**helpers), loader()).global_step == 5


def test_lightnings_names_point_to_treadles():
    with pytest.raises(ImportError, match=r"Use treadle\.Module"):
        from treadle import LightningModule  # noqa: F401
    with pytest.raises(ImportError, match=r"Subclass treadle\.loggers\.Logger"):
        from treadle.loggers import CometLogger  # noqa: F401
    with pytest.raises(NotImplementedError, match=r"torch\.onnx\.export"):
        net().to_onnx("model.onnx")
    with pytest.raises(AttributeError, match=r"trainer\.max_epochs"):
        _ = trainer().fit_loop

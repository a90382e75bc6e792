import dataclasses
import enum
from argparse import Namespace
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import treadle
from treadle.hyperparameters import checkpoint_entries, differences, logged_hyperparameters
from treadle.storage.reading import CheckpointError


class Norm(enum.Enum):
    L1 = 1


@dataclasses.dataclass
class Augment:
    crop: int = 3


class Net(treadle.Module):
    def __init__(self, width=2, activation=None, **extras):
        super().__init__()
        self.save_hyperparameters()
        self.layer = nn.Linear(1, width)

    def training_step(self, batch):
        return self.layer(batch).sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def saved(module, data=None, **arguments):
    trainer = treadle.Trainer(max_steps=1, logger=False, enable_progress_bar=False, accelerator="cpu")
    trainer.fit(module, None if data else [torch.ones(1, 1)], datamodule=data)
    trainer.save_checkpoint("a.ckpt", **arguments)
    return "a.ckpt"


@pytest.mark.parametrize("weights_only", [False, True])
def test_paths_numpy_numbers_enums_and_dataclasses_load_safely_and_keep_their_type(weights_only):
    extras = {"root": Path("data"), "norm": Norm.L1, "augment": Augment(5)}
    module = Net(np.int64(3), **extras)
    path = saved(module, weights_only=weights_only)
    assert torch.load(path, weights_only=True)["hyper_parameters"]["width"] == 3
    loaded = Net.load_from_checkpoint(path)
    assert loaded.hparams == {"width": 3, "activation": None, **extras}
    assert loaded.layer.weight.equal(module.layer.weight)


@pytest.mark.parametrize("activation", [nn.Tanh(), torch.tanh, nn.Tanh, [Augment]])
def test_code_among_the_hyperparameters_needs_trust_or_a_value(activation):
    path = saved(Net(activation=activation))
    assert repr(Net.load_from_checkpoint(path, weights_only=False).hparams.activation) == repr(activation)
    with pytest.raises(CheckpointError, match=r"Net.load_from_checkpoint\(path, activation=...\)"):
        Net.load_from_checkpoint(path)
    assert Net.load_from_checkpoint(path, activation=activation).hparams.activation is activation


def test_a_value_whose_class_is_not_imported_is_demanded():
    checkpoint = torch.load(saved(Net(augment=Augment())))
    checkpoint["hyper_parameters"]["augment"]["class"] = "elsewhere:Other"
    torch.save(checkpoint, "b.ckpt")
    with pytest.raises(CheckpointError, match=r"b\.ckpt.*augment"):
        Net.load_from_checkpoint("b.ckpt")
    assert Net.load_from_checkpoint("b.ckpt", augment=None).hparams.augment is None


def test_a_subclass_adds_its_arguments_and_an_enclosing_module_does_not():
    class Child(Net):
        def __init__(self, depth, *, secret="x"):
            super().__init__(width=depth + 1)
            self.save_hyperparameters(ignore="secret")

    class Outer(treadle.Module):
        def __init__(self, other=1):
            super().__init__()
            self.inner = Child(4)

    assert Outer().inner.hparams == {"width": 5, "activation": None, "depth": 4}
    assert Child.load_from_checkpoint(saved(Child(4))).layer.out_features == 5


def test_names_choose_arguments_and_a_wrong_one_is_an_error():
    class Picky(treadle.Module):
        def __init__(self, name, rate=0.1, depth=2):
            super().__init__()
            self.save_hyperparameters(name, logger=False)

    assert Picky("rate").hparams == {"rate": 0.1}
    assert logged_hyperparameters(Picky("rate")) == {}
    with pytest.raises(ValueError, match="Did you mean 'rate'"):
        Picky("rat")


def test_one_namespace_goes_back_to_the_argument_that_held_it():
    class Configured(Net):
        def __init__(self, options):
            treadle.Module.__init__(self)
            self.save_hyperparameters(options)
            self.layer = nn.Linear(1, options.width)

    loaded = Configured.load_from_checkpoint(saved(Configured(Namespace(width=3, rate=1))), rate=2)
    assert loaded.hparams == {"width": 3, "rate": 2}


def test_a_file_of_hyperparameters_replaces_the_stored_ones():
    Path("hparams.yaml").write_text("note: edited")
    assert (
        Net.load_from_checkpoint(saved(Net(note="a")), hparams_file="hparams.yaml").hparams.note == "edited"
    )


def test_a_warm_start_takes_the_weights_that_fit():
    class Headed(Net):
        def configure_model(self):
            self.head = nn.Linear(2, 1)

    module = Net()
    path = saved(module)
    with pytest.raises(RuntimeError, match=r"head\.weight"):
        Headed.load_from_checkpoint(path)
    with pytest.warns(UserWarning, match=r"head\.weight"):
        assert Headed.load_from_checkpoint(path, strict=False).layer.weight.equal(module.layer.weight)


def test_a_datamodule_gets_its_arguments_and_state_back():
    class Data(treadle.DataModule):
        def __init__(self, size):
            self.save_hyperparameters()

        def train_dataloader(self):
            return [torch.ones(self.hparams.size, 1)]

        def state_dict(self):
            return {"mean": 0.5}

        def load_state_dict(self, state):
            self.mean = state["mean"]

    loaded = Data.load_from_checkpoint(saved(Net(), Data(7)))
    assert (loaded.hparams, loaded.mean) == ({"size": 7}, 0.5)


def test_differences_lists_changes_but_not_those_that_the_run_made_itself():
    def build(**changes):
        return Net(
            **{"activation": nn.Tanh(), "sizes": [1], "fill": float("nan"), "w": torch.ones(2)} | changes
        )

    module = build()
    module.hparams.sizes.append(2)
    assert module.hparams_initial.sizes == [1]
    checkpoint = checkpoint_entries(module)
    assert differences(build(), checkpoint) == differences(module, checkpoint) == []
    assert differences(build(width=3, new=1), checkpoint) == [
        "width: 2 in the checkpoint, 3 now",
        "new: '(absent)' in the checkpoint, 1 now",
    ]

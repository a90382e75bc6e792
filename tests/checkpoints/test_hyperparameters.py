import dataclasses
import enum
import re
import runpy
from argparse import Namespace
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from omegaconf import DictConfig, ListConfig, OmegaConf
from torch import nn

import treadle
from treadle.checkpoint.storage.reading import CheckpointError, read_checkpoint
from treadle.core.hyperparameters import (
    identifying_values,
    identifying_values_of_format_1,
    logged_hyperparameters,
)
from treadle.utils.fingerprint import fingerprints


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


class Passing(Net):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)


class Fixing(Net):
    def __init__(self, *args, extra=1, **kwargs):
        super().__init__(*args, activation="fixed", **kwargs)


class FixingByPosition(Net):
    def __init__(self, **kwargs):
        super().__init__(3, **kwargs)


class OnlyPositional(Net):
    def __init__(self, extra, /, *args):
        super().__init__(*args)


class Configured(Net):
    def __init__(self, cfg):
        treadle.Module.__init__(self)
        self.save_hyperparameters(cfg)
        self.layer = nn.Linear(1, cfg.width)


class PassingConfig(Configured):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)


class RenamingConfig(Configured):
    def __init__(self, options):
        super().__init__(options)


@pytest.mark.parametrize(
    "build",
    [
        lambda: Passing(3, "relu", note=1),
        lambda: Fixing(3, extra=2),
        lambda: FixingByPosition(activation="relu"),
        lambda: OnlyPositional("x", 3, "relu"),
        lambda: PassingConfig(Namespace(width=3)),
        lambda: RenamingConfig(OmegaConf.create({"width": 3})),
    ],
)
def test_a_subclass_that_passes_its_arguments_on_is_built_again(build):
    module = build()
    loaded = type(module).load_from_checkpoint(saved(module))
    assert loaded.hparams == module.hparams
    assert loaded.layer.weight.equal(module.layer.weight)


def test_an_argument_that_a_subclass_fixes_cannot_be_overridden_in_silence():
    with pytest.raises(TypeError, match="multiple values for keyword argument 'activation'"):
        Fixing.load_from_checkpoint(saved(Fixing(3)), activation="other")


@pytest.fixture
def resolver_calls():
    calls = []
    OmegaConf.register_resolver("counted", lambda: calls.append(1) or 5)
    yield calls
    OmegaConf.clear_resolver("counted")


WRITTEN = {"width": 3, "same": "${width}", "later": "???", "lost": "${nowhere}", "sizes": [1, "${counted:}"]}


@pytest.mark.parametrize("build", [Configured, lambda cfg: Net(cfg=cfg), lambda cfg: Net(cfg=[{"a": cfg}])])
def test_a_config_comes_back_as_it_was_written_and_no_resolver_runs(build, resolver_calls):
    config = OmegaConf.create(WRITTEN)
    OmegaConf.set_struct(config, True)
    OmegaConf.set_readonly(config, True)
    module = build(config)
    hparams = type(module).load_from_checkpoint(saved(module)).hparams
    back = hparams if build is Configured else hparams.cfg
    back = back[0]["a"] if isinstance(back, list) else back
    assert isinstance(back, DictConfig) and OmegaConf.to_container(back) == WRITTEN
    assert OmegaConf.is_struct(back) and OmegaConf.is_readonly(back) and back.same == 3
    assert resolver_calls == []


def test_a_part_of_a_config_keeps_what_it_refers_to_and_nothing_else():
    shared = {"train": {"width": "${base}", "key": "s3cret"}, "base": 3}
    whole = OmegaConf.create(shared | {"model": {"width": "${train.width}", "sizes": ["${...base}"]}})
    loaded = Configured.load_from_checkpoint(saved(Configured(whole.model)), note="new")
    assert (loaded.hparams.width, loaded.hparams.sizes, loaded.hparams.note) == (3, [3], "new")
    assert b"s3cret" not in Path("a.ckpt").read_bytes()
    sizes = Net.load_from_checkpoint(saved(Net(sizes=whole.model.sizes))).hparams.sizes
    assert isinstance(sizes, ListConfig) and sizes[0] == 3


def test_loggers_receive_a_configs_values(resolver_calls):
    expected = WRITTEN | {"same": 3, "sizes": [1, 5]}
    assert logged_hyperparameters(Configured(OmegaConf.create(WRITTEN))) == expected
    assert logged_hyperparameters(Net(cfg=OmegaConf.create(WRITTEN)))["cfg"] == expected


def test_a_hyperparameter_can_be_dropped_again():
    module = Configured(OmegaConf.create({"width": 3, "key": "s3cret"}))
    module.remove_ignored_hparams(["key"])
    assert isinstance(module.hparams, DictConfig) and module.hparams == module.hparams_initial == {"width": 3}


def test_a_tensor_that_autograd_computed_can_be_a_hyperparameter():
    scale = torch.ones(2, requires_grad=True) * 2
    assert Net.load_from_checkpoint(saved(Net(scale=scale))).hparams_initial.scale.tolist() == [2, 2]


TABLE = dict.fromkeys(range(5000), 1)


class Vocabulary:
    def __init__(self, *words):
        self.words = list(words)


@pytest.mark.parametrize(
    ("one", "same", "other"),
    [
        (1, 1.0, 1.5),
        ((1, 2), [1, 2], [2, 1]),
        ({"a", "b"}, {"b", "a"}, {"a"}),
        (nn.ReLU, nn.ReLU, nn.GELU),
        (partial(torch.optim.SGD, lr=1), partial(torch.optim.SGD, lr=1), partial(torch.optim.SGD, lr=2)),
        (nn.Linear(2, 3), nn.Linear(2, 3).eval(), nn.Linear(2, 3, bias=False)),
        (torch.ones(9), torch.ones(9), torch.ones(9).index_fill(0, torch.tensor(8), 2)),
        (list(range(5000)), tuple(range(5000)), [0, 2, *range(2, 5000)]),
        (TABLE, dict(reversed(TABLE.items())), TABLE | {7: 2}),
        (re.compile("a"), re.compile("a"), re.compile("b")),
        (object(), object(), None),
        (Vocabulary("a"), Vocabulary("a"), Vocabulary("b")),
        ({"lr": 1}, Namespace(lr=1), {"lr": 2}),
        (OmegaConf.create({"a": 1, "m": {"lr": "${a}"}}).m, {"lr": 1}, {"lr": "${a}"}),
    ],
)
def test_identifying_values_tell_settings_apart_and_nothing_else(one, same, other):
    first, second, third = (identifying_values(Net(setting=value)) for value in (one, same, other))
    assert first == second != third


def test_identifying_values_follow_an_assignment_but_not_an_object_that_changes():
    module = Net(words=Vocabulary("a"), augment=Augment())
    before = identifying_values(module)
    module.hparams.words.words.append("b")
    assert identifying_values(module) == before
    module.hparams.width = 9
    assert identifying_values(module) == before | {"width": "9"}
    assert (before["width"], before["augment.crop"]) == ("2", "3")


def test_a_function_has_one_name_whether_its_file_is_run_or_imported():
    Path("script.py").write_text(
        "from treadle.utils.fingerprint import fingerprints\n"
        "def gelu(): pass\n"
        "seen = fingerprints({'f': gelu})\n"
    )
    seen = [runpy.run_path("script.py", run_name=name)["seen"] for name in ("__main__", "script")]
    assert seen == [{"f": "script.gelu"}] * 2


def test_what_format_1_left_out_is_demanded():
    checkpoint = torch.load(Path(__file__).with_name("format_1.ckpt"))
    checkpoint["hparams_left_out"] = ["activation"]
    torch.save(checkpoint, "old.ckpt")
    with pytest.raises(CheckpointError, match=r"left out when the file was saved.*activation=\.\.\."):
        Net.load_from_checkpoint("old.ckpt")
    assert identifying_values_of_format_1(read_checkpoint("old.ckpt"))[1] == ["activation"]


def test_lambdas_and_closures_differ_by_their_code_and_their_numbers():
    def scaling(factor):
        def scale(x):
            return factor * x

        return scale

    def texts():
        functions = [lambda x: x + 1, lambda x: x - 1, lambda x: x + 2, lambda x: x.exp(), lambda x: x.log()]
        return [fingerprints({"f": function})["f"] for function in (*functions, scaling(1), scaling(2))]

    assert texts() == texts() and len(set(texts())) == 7


@pytest.mark.filterwarnings("ignore:Sparse CSR")
def test_a_sparse_tensor_can_be_a_hyperparameter():
    module = Net(graph=torch.eye(2).to_sparse_csr())
    assert Net.load_from_checkpoint(saved(module)).hparams.graph.to_dense().equal(torch.eye(2))

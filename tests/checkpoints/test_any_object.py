"""A save never fails for what it is given, and only a load that needs an object needs to trust the file."""

import os
import threading
from collections import UserDict, defaultdict
from functools import partial
from operator import itemgetter

import numpy as np
import pytest
import torch
from callback_toys import Line, assert_same, batches, make_trainer
from torch import nn
from torch.testing._internal.two_tensor import TwoTensor

import treadle
from treadle.checkpoint.storage.reading import CheckpointError, read_checkpoint


class Vocabulary:
    """Counts how often any instance is unpickled."""

    unpickled = 0

    def __init__(self, size=2):
        self.words = [f"word {number}" for number in range(size)]

    def __setstate__(self, state):
        Vocabulary.unpickled += 1
        vars(self).update(state)


class Meter:
    def __init__(self, total=0):
        self.total = total

    def update(self, value):
        self.total += value

    def state_dict(self):
        return {"total": self.total}

    def load_state_dict(self, state):
        self.total = state["total"]


class Hostile:
    def __reduce__(self):
        raise ValueError("no pickle")

    def state_dict(self):
        raise ValueError("no state")


class Batch(UserDict):
    pass


class Holder(Line):
    """Saves `extra`, and hands it to `use` on a load."""

    def __init__(self, extra=None, use=None):
        super().__init__()
        vars(self).update(extra=extra, use=use)

    def on_save_checkpoint(self, checkpoint):
        checkpoint["extra"] = self.extra

    def on_load_checkpoint(self, checkpoint):
        if self.use:
            self.use(checkpoint)


class Headed(Line):
    def __init__(self, head, make=None):
        super().__init__()
        self.save_hyperparameters()
        self.net = head


def fit(module, *callbacks, epochs=1, **arguments):
    trainer = make_trainer(*callbacks, max_epochs=epochs, accelerator="cpu")
    trainer.fit(module, batches(2), **arguments)
    return trainer


def saved(module, *callbacks, **arguments):
    fit(module, *callbacks, **arguments).save_checkpoint("a.ckpt")
    return "a.ckpt"


def cycle():
    ring = [1]
    ring.append({"ring": ring})
    return ring


def deep(levels):
    nest = []
    for _ in range(levels):
        nest = [nest]
    return nest


def test_whatever_is_saved_the_file_opens_safely_and_a_resume_that_does_not_need_it_works():
    class Local:
        pass

    with open(os.devnull) as file:
        extras = [
            *(lambda: 1, Local, Local(), threading.Lock(), file, (x for x in "ab"), os, Hostile()),
            *(cycle(), deep(5000), {Vocabulary(): {Vocabulary()}}, np.array([None]), np.datetime64(1, "D")),
            *(nn.LazyLinear(1), nn.UninitializedBuffer(), torch.Generator(), torch.strided, ValueError("x")),
            TwoTensor(torch.ones(1), torch.ones(1)),
            torch.nested.nested_tensor([torch.ones(1), torch.ones(2)], layout=torch.jagged),
            torch.ones(1).as_subclass(type("Image", (torch.Tensor,), {})),
            defaultdict(lambda: 0, a=1),
        ]
        path = saved(Holder(extras))
    assert torch.serialization.get_unsafe_globals_in_checkpoint(path) == []
    assert len(torch.load(path, weights_only=True)["extra"]) == len(extras)
    fit(whole := Holder(), epochs=2)
    unpickled = Vocabulary.unpickled
    fit(resumed := Holder(), epochs=2, ckpt_path=path)
    assert_same(resumed.state_dict(), whole.state_dict())
    assert Vocabulary.unpickled == unpickled
    assert len(read_checkpoint(path, "meta", weights_only=False)["extra"]) == len(extras)


def test_a_checkpoint_that_holds_itself_is_saved():
    module = Holder()
    module.on_save_checkpoint = lambda checkpoint: checkpoint.update(me=checkpoint)
    assert_same(torch.load(saved(module))["state_dict"], module.state_dict())


def test_a_trusted_load_gives_the_objects_back():
    shared = torch.arange(3.0)
    extra = {
        "words": Vocabulary(),
        "ring": cycle(),
        "batch": Batch(ids=shared),
        "two": TwoTensor(shared, shared + 1),
        "call": partial(torch.add, shared, other=np.ones(3)),
    }
    back = read_checkpoint(saved(Holder(extra)), weights_only=False)["extra"]
    assert back["words"].words == extra["words"].words
    assert back["ring"][1]["ring"] is back["ring"]
    assert type(back["batch"]) is Batch and back["batch"]["ids"].equal(shared)
    assert back["two"].b.tolist() == [1, 2, 3]
    assert back["call"].args[0].equal(shared) and back["call"].keywords["other"].tolist() == [1, 1, 1]
    assert read_checkpoint("a.ckpt")["extra"]["batch"]["ids"].equal(shared)


@pytest.mark.parametrize(
    "use",
    [
        lambda checkpoint: checkpoint["extra"]["words"],
        lambda checkpoint: checkpoint.get("extra").get("words"),
        lambda checkpoint: next(iter(checkpoint["extra"].values())).words,
    ],
)
def test_a_hook_that_reads_an_object_needs_trust_and_the_first_save_says_so(use, capsys):
    trainer = fit(Holder({"words": Vocabulary()}))
    for _ in range(2):
        trainer.save_checkpoint("a.ckpt")
    assert capsys.readouterr().err.count("A resume will need weights_only=False if on_load_checkpoint") == 1
    message = r"checkpoint\['extra'\]\['words'\] holds an object of type Vocabulary.*weights_only=False"
    with pytest.raises(CheckpointError, match=message):
        fit(Holder(use=use), ckpt_path="a.ckpt")
    with pytest.raises(CheckpointError, match=message):
        Holder.load_from_checkpoint("a.ckpt", use=use)
    assert fit(Holder(use=use), epochs=2, ckpt_path="a.ckpt", weights_only=False).global_step == 4


def test_a_hook_that_reads_what_could_not_be_pickled_is_told_why():
    with pytest.raises(CheckpointError, match=r"\['extra'\].*could not be pickled.*no pickle"):
        Holder.load_from_checkpoint(saved(Holder(Hostile())), use=itemgetter("extra"), weights_only=False)


def test_a_hook_may_change_a_checkpoint_that_holds_objects():
    def use(checkpoint):
        del checkpoint["extra"]
        checkpoint["state_dict"] = {"net.weight": torch.ones(1, 3), "net.bias": torch.ones(1)}

    assert Holder.load_from_checkpoint(saved(Holder(Vocabulary())), use=use).net.bias.item() == 1


@pytest.mark.parametrize("weights_only", [True, False])
def test_an_object_with_a_state_dict_needs_no_trust(weights_only):
    norm, live = nn.BatchNorm1d(2), nn.BatchNorm1d(2)
    norm(torch.randn(4, 2))

    def use(checkpoint):
        live.load_state_dict(checkpoint["extra"].state_dict())

    Holder.load_from_checkpoint(saved(Holder(norm)), use=use, weights_only=weights_only)
    assert_same(live.state_dict(), norm.state_dict())


def test_a_stored_state_is_a_state_dict_and_does_not_pass_for_its_object():
    stored = read_checkpoint(saved(Holder(Meter(5))))["extra"]
    assert dict(stored) == {"total": 5}
    for use in (lambda: stored.total, lambda: stored.update(1)):
        with pytest.raises(CheckpointError, match=r"Meter.*weights_only=False.*load_state_dict"):
            use()


class Counting(treadle.Callback):
    def __init__(self, **more):
        self.state = {"meters": [Meter()], "call": partial(max, 1), "inline": lambda: 1, **more}

    def on_train_batch_end(self, *_):
        self.state["meters"][0].update(self.state["call"](self.state["inline"]()))

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


def test_a_callback_whose_state_holds_meters_and_functions_resumes_without_trust(capsys):
    path = saved(Line(), Counting(lock=threading.Lock()))
    assert "weights_only" not in capsys.readouterr().err
    with pytest.warns(UserWarning, match=r"\['lock'\] could not be stored"):
        fit(Line(), resumed := Counting(lock=threading.Lock()), epochs=3, ckpt_path=path)
    assert resumed.state["meters"][0].total == 6


def test_a_callback_whose_state_holds_another_object_resumes_with_trust(capsys):
    path = saved(Line(), Counting(words=Vocabulary(3)))
    assert "A resume will need weights_only=False." in capsys.readouterr().err
    with pytest.raises(CheckpointError, match=r"\['words'\] holds an object of type Vocabulary"):
        fit(Line(), Counting(words=Vocabulary()), ckpt_path=path)
    make_trainer(Counting()).validate(Line(), batches(1), ckpt_path=path, verbose=False)
    fit(Line(), resumed := Counting(words=Vocabulary()), ckpt_path=path, weights_only=False)
    assert len(resumed.state["words"].words) == 3


def test_a_module_among_the_hyperparameters_is_rebuilt_and_its_weights_are_stored_once(capsys):
    def build():
        return Headed(nn.Sequential(nn.Linear(3, 50_000), nn.Linear(50_000, 1)), partial(max, 1))

    module = build()
    module.net[0].bias.requires_grad_(False)
    module.lr = 0.0
    fit(module).save_checkpoint("a.ckpt", weights_only=True)
    assert capsys.readouterr().err.count("load_from_checkpoint will need weights_only=False") == 2
    assert os.path.getsize("a.ckpt") < 1.1 * sum(weight.nbytes for weight in module.parameters())
    with pytest.raises(CheckpointError, match=r"weights_only=False.*head=\.\.\., make=\.\.\."):
        Headed.load_from_checkpoint("a.ckpt")
    loaded = Headed.load_from_checkpoint("a.ckpt", weights_only=False)
    assert_same(loaded.state_dict(), module.state_dict())
    assert [weight.requires_grad for weight in loaded.parameters()] == [True, False, True, True]
    assert loaded.hparams.make(3) == 3
    make_trainer().validate(build(), batches(1), ckpt_path="a.ckpt", verbose=False)


def test_a_resume_needs_none_of_the_hyperparameters():
    def build():
        torch.manual_seed(0)
        return Headed(nn.Linear(3, 1), lambda: 1)

    fit(whole := build(), epochs=2)
    fit(resumed := build(), epochs=2, ckpt_path=saved(build()))
    assert_same(resumed.state_dict(), whole.state_dict())
    with pytest.raises(
        CheckpointError, match=r"make holds the function <lambda>, which could not be pickled"
    ):
        Headed.load_from_checkpoint("a.ckpt", weights_only=False)


def test_a_large_hyperparameter_is_saved_as_it_is_now():
    words = Vocabulary(100_000)
    trainer = fit(Headed(nn.Linear(3, 1), words))
    trainer.save_checkpoint("a.ckpt")
    words.words[5] = "replaced"
    trainer.save_checkpoint("a.ckpt")
    assert Headed.load_from_checkpoint("a.ckpt", weights_only=False).hparams.make.words == words.words

"""On a torch that lacks one of the private names that Treadle uses, training gives the same result."""

import importlib
import multiprocessing
import pkgutil
import re
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import treadle
from treadle.compile import private
from treadle.utils import torch_private

NAMES = re.findall(r'find\("(torch.*?)"\)', Path(torch_private.__file__).read_text())
QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}


class Missing:
    """Hides an attribute that a class inherits, which cannot be deleted."""

    def __get__(self, instance, owner):
        raise AttributeError


def hide(patch, name):
    module, _, path = name.partition(":")
    path, _, attribute = re.sub(r"(?<=_execution_engine)\..*", "", path).rpartition(".")
    owner = pkgutil.resolve_name(f"{module}:{path}")
    if attribute in vars(owner):
        patch.delattr(owner, attribute)
    else:
        patch.setattr(owner, attribute, Missing(), raising=False)


@contextmanager
def torch_without(*names):
    """The names are gone while Treadle looks for them. Then they return, since torch itself uses them."""
    before = dict(vars(torch_private))
    try:
        with pytest.MonkeyPatch.context() as patch:
            for name in names:
                hide(patch, name)
                assert torch_private.find(name) is None
            importlib.reload(torch_private)
        yield
    finally:
        vars(torch_private).update(before)


class Regressor(treadle.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 1)

    def training_step(self, batch, batch_idx):
        return self.layer(batch[0]).square().mean()

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=0.1)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1)]


def trained(num_workers=0, **options):
    torch.manual_seed(0)
    model = Regressor()
    loader = DataLoader(TensorDataset(torch.randn(12, 4)), 4, shuffle=True, num_workers=num_workers)
    trainer = treadle.Trainer(max_epochs=2, **QUIET, **options)
    trainer.fit(model, loader)
    return model.state_dict(), trainer.global_step


@pytest.mark.parametrize("name", NAMES)
def test_training_without_one_name(name):
    expected = trained()
    with torch_without(name):
        torch.testing.assert_close(trained(), expected)


@pytest.mark.parametrize("options", [{"num_workers": 1}, {"precision": "16-mixed"}], ids=str)
def test_training_without_any(options):
    expected = trained(**options)
    children = multiprocessing.active_children()
    with torch_without(*NAMES):
        torch.testing.assert_close(trained(**options), expected)
    assert set(multiprocessing.active_children()) <= set(children)


def test_tensors_are_copied_and_their_changes_seen():
    with torch_without(*NAMES):
        tensors = [torch.zeros(2, 3, dtype=torch.bfloat16).T, torch.zeros(())]
        version = torch_private.version_of(tensors)
        assert torch_private.version_of(tensors) == version
        torch_private.copy_each(tensors, [torch.ones(3, 2), torch.ones(())])
        assert torch_private.version_of(tensors) != version
    assert all((tensor == 1).all() for tensor in tensors)


@pytest.mark.cuda
def test_batches_are_pinned():
    with torch_without(*NAMES):
        batch = torch_private.pin({"x": [torch.ones(2)], "name": "a"})
    assert batch["x"][0].is_pinned() and batch["name"] == "a"


def test_an_optimizer_whose_hooks_cannot_be_seen_takes_its_own_step(monkeypatch):
    optimizer = torch.optim.SGD([torch.zeros(1)])
    assert torch_private.is_step_plain(optimizer) and not torch_private.is_profiled()
    del optimizer._optimizer_step_post_hooks
    monkeypatch.delattr(torch.autograd.profiler, "_is_profiler_enabled")
    assert not torch_private.is_step_plain(optimizer) and torch_private.is_profiled()


def test_a_copied_loader_shares_no_workers_under_another_name():
    loader = DataLoader(range(4))
    loader.renamed_iterator = iter(loader)
    assert torch_private.copy_loader(loader).renamed_iterator is None


@pytest.mark.parametrize("name", ["torch:_C._dynamo.eval_frame.set_eval_frame", "torch:_foreach_sqrt"])
def test_static_compilation_is_refused(monkeypatch, name):
    monkeypatch.setattr(
        private, "find", lambda wanted: None if wanted == name else torch_private.find(wanted)
    )
    with pytest.raises(RuntimeError, match=f"needs {name.replace(':', '.')}.*or use compile=True"):
        trained(compile="static")


def test_no_other_file_names_a_private_part_of_torch():
    folders = {Path(package.__file__).parent for package in (treadle, treadle.callbacks, treadle.loggers)}
    files = [file for folder in folders for file in folder.rglob("*.py")]
    found = {
        file.name for file in files if re.search(r"\btorch(\.\w+)*(\.| import )_[a-zA-Z]", file.read_text())
    }
    assert found == {"torch_private.py", "private.py"}

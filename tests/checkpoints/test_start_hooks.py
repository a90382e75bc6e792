"""Start hooks and loaders that have effects: a resume runs them again, and equals the unbroken run."""

import copy
import os
import time
from collections import defaultdict

import numpy as np
import pytest
import schedulefree
import torch
from omegaconf import OmegaConf
from torch import nn
from torch.utils.data import DataLoader, Subset
from toys import assert_equal, trainer

import treadle
from treadle.callbacks import EMAWeightAveraging

pytestmark = pytest.mark.filterwarnings("ignore:Detected call of")
SAMPLES = torch.randn(12, 4, generator=torch.Generator().manual_seed(1))


@pytest.fixture(autouse=True)
def _no_syncing(monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)


class Plain(treadle.Module):
    def __init__(self):
        super().__init__()
        self.net = nn.Linear(4, 4)
        self.register_buffer("scale", torch.ones(()))
        self.register_buffer("validated", torch.zeros(()))
        self.shift = 0.0

    def forward(self, batch):
        return self.net(batch * self.scale + self.shift)

    def training_step(self, batch):
        return (self(batch) - torch.rand_like(batch)).square().mean()

    def validation_step(self, batch):
        self.validated += self(batch).sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.net.parameters(), 0.1, momentum=0.5)

    def train_dataloader(self):
        self.samples = SAMPLES.clone()
        return DataLoader(self.samples, 4, shuffle=True)

    def val_dataloader(self):
        return DataLoader(SAMPLES, 6)


class Resamples(Plain):
    def on_train_epoch_start(self):
        self.samples.normal_()


class ResamplesWithOwnGenerator(Plain):
    def __init__(self):
        super().__init__()
        self.generator = torch.Generator().manual_seed(0)

    def on_train_epoch_start(self):
        self.samples.normal_(generator=self.generator)


class DrawsOnce(Plain):
    def on_fit_start(self):
        self.noise = torch.rand(4)
        nn.init.normal_(self.net.weight)

    def on_train_start(self):
        self.shift = (self.noise + torch.rand(4)).to(self.device)
        self.scale *= 0.9


class Anneals(Plain):
    def on_train_epoch_start(self):
        self.scale = self.scale * 0.5
        self.shift = self.scale.item()


class SyncsTeacher(Plain):
    def __init__(self):
        super().__init__()
        self.teacher = copy.deepcopy(self.net).requires_grad_(False)

    def on_train_epoch_start(self):
        self.teacher.load_state_dict(self.net.state_dict())

    def forward(self, batch):
        return self.net(batch + self.teacher(batch))


class MakesTeacher(Plain):
    strict_loading = False

    def on_fit_start(self):
        self.teacher = copy.deepcopy(self.net).requires_grad_(False)

    forward = SyncsTeacher.forward


class ResetsOptimizer(Plain):
    def on_train_epoch_start(self):
        optimizer = self.optimizers()
        optimizer.zero_grad(set_to_none=False)
        optimizer.param_groups[0]["lr"] *= 0.5
        for state in optimizer.state.values():
            state["momentum_buffer"].zero_()


class AddsGroup(Plain):
    def __init__(self):
        super().__init__()
        self.body = nn.Linear(4, 4).requires_grad_(False)

    def on_train_epoch_start(self):
        if self.current_epoch == 1:
            self.optimizers().add_param_group({"params": self.body.requires_grad_().parameters(), "lr": 0.05})

    def forward(self, batch):
        return self.net(self.body(batch))


class Grows(Plain):
    def __init__(self):
        super().__init__()
        self.blocks = nn.Sequential()

    def on_train_epoch_start(self):
        self.blocks.append(nn.Linear(4, 4).to(self.device))
        self.optimizers().add_param_group({"params": self.blocks[-1].parameters()})

    def on_load_checkpoint(self, checkpoint):
        while f"blocks.{len(self.blocks)}.bias" in checkpoint["state_dict"]:
            self.blocks.append(nn.Linear(4, 4).to(self.device))

    def forward(self, batch):
        return self.blocks(self.net(batch))


class ReplacesLayer(Plain):
    def on_train_epoch_start(self):
        self.net = nn.Linear(4, 4).to(self.device)
        self.optimizers().param_groups[0]["params"] = list(self.net.parameters())
        self.optimizers().state.clear()


class SavesItsOwn(Plain):
    def __init__(self):
        super().__init__()
        self.shifts = []

    def on_train_start(self):
        self.shifts.append(0.5)

    def on_train_epoch_start(self):
        self.shifts.append(0.25)

    def on_save_checkpoint(self, checkpoint):
        checkpoint["shifts"] = self.shifts

    def on_load_checkpoint(self, checkpoint):
        self.shifts = checkpoint["shifts"]

    def forward(self, batch):
        return self.net(batch + sum(self.shifts))


class ChangesInValidation(Plain):
    def on_validation_start(self):
        self.scale *= 0.9

    def on_validation_epoch_start(self):
        self.offset = torch.rand(()).item()

    def validation_step(self, batch):
        self.validated += self.offset + torch.rand(()).item()


class ChangesAtTheEnds(Plain):
    def on_validation_end(self):
        self.scale *= 0.9

    def on_train_epoch_end(self):
        self.net.bias.data *= 0.5


class StepsEnvironment(Plain):
    def episode(self):
        for batch in SAMPLES.split(4):
            self.scale *= 0.9
            yield batch

    def train_dataloader(self):
        return type("Episodes", (), {"__iter__": lambda _: self.episode()})()

    val_dataloader = train_dataloader


class ScheduleFree(Anneals):
    def configure_optimizers(self):
        return schedulefree.AdamWScheduleFree(self.parameters(), 0.05)


class SwitchesScheduleFree(ScheduleFree):
    def on_train_start(self):
        self.optimizers().train()

    def on_validation_start(self):
        self.optimizers().eval()

    def on_validation_end(self):
        self.optimizers().train()


class Level:
    """A curriculum: each epoch has two more samples."""

    level = 2

    def state_dict(self):
        return {"level": self.level}

    def load_state_dict(self, state):
        self.level = state["level"]


class Curriculum(Level, treadle.Callback):
    def on_train_epoch_start(self, trainer, module):
        self.level += 2
        module.shift = self.level / 10


class Growing(Level, treadle.DataModule):
    def train_dataloader(self):
        self.subset = Subset(SAMPLES, range(12))
        return DataLoader(self.subset, 4)


class RaisesLevel(Plain):
    def on_train_epoch_start(self):
        data = self.trainer.datamodule
        data.level += 1
        data.subset.indices = [(index + data.level) % 12 for index in range(12)]


class OwnAverage(treadle.Callback):
    """It swaps its weights in for validation, and takes its loaded state only when the fit starts."""

    loaded = None

    def on_fit_start(self, trainer, module):
        if self.loaded is not None or not hasattr(self, "other"):
            self.other = (module.net.weight if self.loaded is None else self.loaded).detach().clone()
        self.other, self.loaded = self.other.to(module.device), None

    def on_train_batch_end(self, trainer, module, *_):
        self.other.lerp_(module.net.weight.detach(), 0.5)

    def on_validation_start(self, trainer, module):
        module.net.weight.data, self.other = self.other, module.net.weight.data

    on_validation_end = on_validation_start

    def state_dict(self):
        return {"other": self.other}

    def load_state_dict(self, state):
        if hasattr(self, "other"):
            self.other = state["other"]
        else:
            self.loaded = state["other"]


class ReplacesOptimizerState(Plain):
    def on_train_epoch_start(self):
        self.trainer.optimizers[0].state = defaultdict(dict)


class ReadsGlobalStep(Plain):
    def on_train_epoch_start(self):
        self.shift = self.global_step / 10


class CountingSGD(torch.optim.SGD):
    steps = 0

    def step(self, closure=None):
        self.steps += 1
        self.param_groups[0]["lr"] = 0.1 / self.steps
        return super().step(closure)


class CountsInOptimizer(Plain):
    def configure_optimizers(self):
        return CountingSGD(self.net.parameters())


class GradientNoise(treadle.Callback):
    def __init__(self):
        self.generator = torch.Generator().manual_seed(0)

    def on_before_optimizer_step(self, trainer, module, optimizer):
        module.net.bias.grad += torch.rand(4, generator=self.generator).to(module.device)


class HoldsUnresolvedConfig(Plain):
    def __init__(self):
        super().__init__()
        self.config = OmegaConf.create({"later": "???", "lost": "${nowhere}", "level": 0})
        self.save_hyperparameters({"config": self.config})

    def on_train_epoch_start(self):
        self.config.level += 1

    def forward(self, batch):
        return self.net(batch + self.config.level)

    def on_save_checkpoint(self, checkpoint):
        checkpoint["extras"] = (self.config, 2**20000)

    def on_load_checkpoint(self, checkpoint):
        self.config = checkpoint["extras"][0]


class SavesCycle(Plain):
    def __init__(self):
        super().__init__()
        self.tree = {"visits": torch.zeros(()), "children": []}
        self.tree["children"] += [{"parent": self.tree}, self.tree["children"]]

    def on_train_epoch_start(self):
        self.tree["visits"] += 1

    def forward(self, batch):
        return self.net(batch + self.tree["visits"].item())

    def on_save_checkpoint(self, checkpoint):
        checkpoint["tree"], checkpoint["visits"] = self.tree, self.tree["visits"]

    def on_load_checkpoint(self, checkpoint):
        self.tree["visits"] = checkpoint["visits"]


MODULES = (
    *(ReplacesOptimizerState, ReadsGlobalStep, CountsInOptimizer, HoldsUnresolvedConfig, SavesCycle),
    *(Resamples, ResamplesWithOwnGenerator, DrawsOnce, Anneals, SyncsTeacher, ResetsOptimizer, AddsGroup),
    *(Grows, ReplacesLayer, SavesItsOwn, ChangesInValidation, ChangesAtTheEnds, StepsEnvironment),
    *(MakesTeacher, ScheduleFree, SwitchesScheduleFree),
)
CASES = {
    **{kind.__name__: (kind, list, None) for kind in MODULES},
    "callback's state": (Plain, lambda: [Curriculum()], None),
    "DataModule's state": (RaisesLevel, list, Growing),
    "callback's generator": (Plain, lambda: [GradientNoise()], None),
    "own average": (Plain, lambda: [OwnAverage()], None),
    "weight averaging": (Anneals, lambda: [EMAWeightAveraging(decay=0.5)], None),
}
WITHIN_EPOCH = [("on_train_batch_end", 4), ("max_steps", 3)]  # The first is within an accumulation window.
ELSEWHERE = [("on_validation_start", 2), ("on_validation_batch_end", 4), ("on_train_epoch_end", 2)]
STOP_EVERYWHERE = (
    *("ReplacesOptimizerState", "ReadsGlobalStep"),
    *("ChangesInValidation", "ChangesAtTheEnds", "StepsEnvironment", "SwitchesScheduleFree"),
    *("own average", "weight averaging"),
)


def stopper(hook, call):
    calls = iter(range(1, 100))
    method = lambda self, trainer, *_: next(calls) == call and trainer.terminate()  # noqa: E731
    return type("Stopper", (treadle.Callback,), {hook: method})()


def start(case, stop=(None, 0), **options):
    kind, callbacks, data = CASES[case]
    torch.manual_seed(0)
    hook, call = stop
    stoppers = [stopper(hook, call)] if hook not in (None, "max_steps") else []
    fitting = trainer(
        max_epochs=3,
        max_steps=call if hook == "max_steps" else -1,
        accumulate_grad_batches=2,
        callbacks=[*callbacks(), *stoppers],
        **options,
    )
    return fitting, kind(), data and data()


@pytest.mark.parametrize("case", CASES)
def test_a_resume_and_another_fit_equal_no_stop(case, subtests):
    unbroken, expected, data = start(case)
    unbroken.fit(expected, datamodule=data)
    stops = WITHIN_EPOCH + ELSEWHERE if case in STOP_EVERYWHERE else WITHIN_EPOCH[:1]
    for number, stop in enumerate(stops):
        saving = {"enable_checkpointing": True, "default_root_dir": str(number)}
        stopped, module, data = start(case, stop, **saving)
        path = stopped.fit(module, datamodule=data).last_checkpoint
        with subtests.test("from the file", stop=stop):
            resumed, fresh, fresh_data = start(case)
            torch.manual_seed(1)
            resumed.fit(fresh, datamodule=fresh_data, ckpt_path=path)
            assert_equal(fresh, expected)
        with subtests.test("fit again", stop=stop):
            stopped.max_steps = -1
            stopped.fit(module, datamodule=data)
            assert_equal(module, expected)


def test_a_schedule_free_optimizer_is_switched_as_in_a_plain_loop():
    fitting, module, _ = start("ScheduleFree", limit_val_batches=0)
    fitting.accumulate_grad_batches = 1
    fitting.fit(module)

    _, expected, _ = start("ScheduleFree")
    optimizer, loader = (
        expected.to(fitting.strategy.root_device).configure_optimizers(),
        expected.train_dataloader(),
    )
    optimizer.train()
    for _ in range(3):
        expected.on_train_epoch_start()
        for batch in loader:
            optimizer.zero_grad()
            expected.training_step(batch.to(expected.scale.device)).backward()
            optimizer.step()
    optimizer.eval()
    assert_equal(module, expected.cpu())


def test_unusual_buffers_and_lazy_layers_pass_through():
    module = Anneals()
    module.net = nn.LazyLinear(4)
    unusual = [torch.empty(0), torch.eye(2).to_sparse(), torch.ones(2, dtype=torch.cfloat).conj()]
    for index, buffer in enumerate([*unusual, torch.tensor(torch.nan)]):
        module.register_buffer(f"unusual_{index}", buffer)
    fitting = trainer(max_steps=1, accelerator="cpu")
    fitting.fit(module)
    fitting.max_steps = -1
    assert (fitting.fit(module).global_step, module.scale.item()) == (3, 0.5)


class Resets(Plain):
    def __init__(self, bias=1.0):
        super().__init__()
        self.save_hyperparameters()

    def on_train_start(self):
        nn.init.constant_(self.net.bias, self.hparams.bias)

    def on_train_batch_start(self, batch, batch_idx):
        self.first_bias = getattr(self, "first_bias", self.net.bias.tolist())


def stopped_file(module):
    return trainer(max_steps=2, enable_checkpointing=True).fit(module).last_checkpoint


def test_a_one_off_change_is_undone_aloud_unless_the_settings_are_new(capsys):
    path = stopped_file(parent := Resets())
    trainer().fit(same := Resets(), ckpt_path=path)
    assert same.first_bias == parent.net.bias.tolist()
    assert "module.on_train_start ran again and changed net.bias, which was undone" in capsys.readouterr().err
    trainer().fit(fork := Resets(2.0), ckpt_path=path)
    assert fork.first_bias == [2.0] * 4
    assert "module.on_train_start changed net.bias. That stands" in capsys.readouterr().err


@pytest.mark.parametrize("frozen", ["bias", "weight"])
def test_a_fork_freezes_what_its_own_settings_say(frozen):
    class Freezes(Plain):
        def __init__(self, frozen):
            super().__init__()
            self.save_hyperparameters()

        def on_train_start(self):
            self.net.get_parameter(self.hparams.frozen).requires_grad_(False)

    trainer().fit(module := Freezes(frozen), ckpt_path=stopped_file(Freezes("bias")))
    assert [name for name, one in module.net.named_parameters() if not one.requires_grad] == [frozen]


def test_a_new_callbacks_changes_stand():
    class Change(treadle.Callback):
        def on_train_start(self, trainer, module):
            nn.init.constant_(module.net.bias, 3.0)
            trainer.optimizers[0].param_groups[0]["lr"] = 0.0

    resumed = trainer(callbacks=[Change()])
    resumed.fit(module := Resets(), ckpt_path=stopped_file(Resets()))
    assert module.net.bias.tolist() == [3.0] * 4


def test_changes_between_two_fits_stand():
    class Halves(ChangesAtTheEnds):
        def on_train_epoch_start(self):
            self.scale *= 0.5

    fitting, module = trainer(max_steps=1, limit_val_batches=0), Halves()
    fitting.fit(module)
    module.scale.fill_(1.0)  # The hook would take this to the value that it had at the stop.
    nn.init.constant_(module.net.bias, 8.0)
    fitting.optimizers[0].param_groups[0]["lr"], fitting.max_steps = 0.0, -1
    fitting.fit(module)
    assert (module.scale.item(), module.net.bias.tolist()) == (1.0, [4.0] * 4)


class Decays(Plain):
    def on_train_epoch_start(self):
        self.shift += 0.5


def test_a_plain_attribute_changes_once_in_the_same_objects(capsys):
    fitting, module = trainer(max_epochs=2, max_steps=4), Decays()
    fitting.fit(module)
    fitting.max_steps = -1
    fitting.fit(module)
    assert module.shift == 1.0 and "exact" not in capsys.readouterr().err


class DecaysHyperparameter(Plain):
    def __init__(self, temperature=1.0):
        super().__init__()
        self.save_hyperparameters()

    def on_train_batch_end(self, *_):
        self.hparams.temperature *= 0.5


class DecaysUnsavedBuffer(Plain):
    def __init__(self):
        super().__init__()
        self.register_buffer("scale", torch.ones(()), persistent=False)

    def on_train_batch_end(self, *_):
        self.scale *= 0.5


class DecaysArray(Plain):
    def __init__(self):
        super().__init__()
        self.class_weights = np.ones(2)

    def on_train_batch_end(self, *_):
        self.class_weights *= 0.5


class TimesEpochs(Plain):
    def on_train_epoch_start(self):
        self.started, self.counter = time.time(), time.perf_counter()


class Mines(Plain):
    def on_train_epoch_start(self):
        self.shift = self.net.bias.detach().clone()


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        (Anneals, {}, None),
        (Decays, {}, "other values in module.shift, which no checkpoint holds"),
        (DecaysHyperparameter, {}, "other values in module.hparams.temperature, which no"),
        (DecaysUnsavedBuffer, {}, "other values in module.scale, which no checkpoint holds"),
        (DecaysArray, {}, "other values in module.class_weights, which no checkpoint holds"),
        (TimesEpochs, {}, None),
        (Mines, {}, "other values in module.shift, which no checkpoint holds"),
        (Plain, {"precision": "bf16-mixed"}, "not exact, since the precision was 32-true and is bf16-mixed"),
    ],
)
def test_a_resume_that_is_not_exact_says_which_part_differs(kind, options, message, capsys):
    path = trainer(max_epochs=2, max_steps=4, enable_checkpointing=True).fit(kind()).last_checkpoint
    trainer(max_epochs=2, **options).fit(kind(), ckpt_path=path)
    said = capsys.readouterr().err
    assert "exact" not in said if message is None else message in said


def test_a_file_from_within_a_step_says_so(capsys):
    class Saves(Plain):
        def on_after_backward(self):
            self.trainer.save_checkpoint("within.ckpt")

    trainer(max_steps=2).fit(Saves())
    assert trainer().fit(Plain(), ckpt_path="within.ckpt").global_step == 3
    assert "saved in the middle of a batch" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("kind", "hook", "has_digests"),
    [
        (ChangesAtTheEnds, "on_train_batch_end", False),
        (ChangesInValidation, "on_train_batch_end", False),
        (ChangesInValidation, "on_validation_batch_end", True),
        (Anneals, "on_train_batch_end", True),
        (Anneals, "on_monitor", False),  # Its last call comes after the epoch has ended.
        (DrawsOnce, "on_train_batch_end", True),
    ],
)
def test_a_save_takes_digests_only_if_its_resume_repeats_a_hook(kind, hook, has_digests):
    save = lambda self, trainer, *_: trainer.save_checkpoint("saved.ckpt")  # noqa: E731
    trainer(max_epochs=2, callbacks=[type("Saver", (treadle.Callback,), {hook: save})()]).fit(kind())
    assert bool(torch.load("saved.ckpt")["loop"][0]["start_hooks"]["digests"]) == has_digests


def test_the_last_epoch_is_never_given_up(capsys):
    path = stopped_file(Plain())
    run = trainer().fit(Plain(), list(SAMPLES.split(3)), ckpt_path=path)
    assert (len(run.last_epoch), run.last_epoch.complete) == (4, True)
    assert "goes on from the start of epoch 0" in capsys.readouterr().err


class Wide(Plain):
    def validation_step(self, batch):
        self.log("seen", 1.0)
        return {"loss": batch.sum(), "wide": torch.ones(2**18)}

    def validation_epoch_end(self, result):
        assert result.cat("wide").numel() == 2 * 2**18

    def training_step(self, batch):
        self.log("loss", loss := super().training_step(batch), on_step=False, on_epoch=True)
        return loss


@pytest.mark.parametrize("limit", [{"max_epochs": 2}, {"max_epochs": 2, "max_steps": 5}])
def test_a_finished_job_that_is_run_again_has_the_last_scalars_and_no_bulk(limit):
    first, again = (trainer(enable_checkpointing=True, **limit).fit(Wide(), ckpt_path="last") for _ in "12")
    for then, now in ((first.last_epoch, again.last_epoch), (first.last_validation, again.last_validation)):
        assert (now.epoch, now.complete, now.metrics) == (then.epoch, then.complete, then.metrics)
        assert now.cat("loss").tolist() == then.cat("loss").tolist()
    folder = os.path.dirname(first.last_checkpoint)
    sizes = [os.path.getsize(f"{parent}/{name}") for parent, _, names in os.walk(folder) for name in names]
    assert max(sizes) < 2**18

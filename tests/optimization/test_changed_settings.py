"""A fit that starts from a checkpoint applies the optimizer and scheduler settings that have changed."""

import logging
from functools import partial

import pytest
import torch
from torch.optim import SGD, Adam, AdamW, RMSprop
from torch.optim import lr_scheduler as lrs
from toys import Net, assert_equal, batches, trainer

from treadle.checkpoint.storage.reading import CheckpointError, read_checkpoint
from treadle.optimization.checkpointing.changes import changed_settings
from treadle.optimization.config import read_optimizer_config
from treadle.utils.messages import log

DATA = batches(*[2] * 20)


class Model(Net):
    def __init__(self, scheduler=None, optimizer=SGD, groups=None, hook=None, **options):
        super().__init__()
        self.make = scheduler, optimizer, groups, {"lr": 0.1} | options
        self.hook, self.seen = hook, []

    @property
    def rates(self):
        return [float(groups[0]["lr"]) for groups in self.seen]

    def configure_optimizers(self):
        scheduler, kind, groups, options = self.make
        optimizer = kind(groups(self) if groups else self.parameters(), **options)
        if scheduler is None:
            return optimizer
        return [optimizer], [{"scheduler": scheduler(optimizer), "interval": "step", "monitor": "flat"}]

    def training_step(self, batch, batch_idx):
        self.log("flat", 1.0)
        groups = self.trainer.optimizers[0].param_groups
        if self.hook:
            self.hook(self.global_step, groups)
        self.seen.append([group | {"lr": float(group["lr"])} for group in groups])
        return self.loss(batch)


def fit(model, steps, parent=None, name="run.ckpt"):
    fitting = trainer(max_steps=steps)
    fitting.fit(model, DATA, ckpt_path=parent)
    fitting.save_checkpoint(name)
    return model


def fork(first, second, recorded=True):
    fit(first, 6, name="base.ckpt")
    if not recorded:
        content = torch.load("base.ckpt", weights_only=True)
        del content["optimizer_settings"]
        torch.save(content, "base.ckpt")
    return fit(second, 12, "base.ckpt")


def by_hand(model, steps=12):
    """The rates of a plain loop, which also trains the model."""
    returned = read_optimizer_config(model.configure_optimizers(), True)
    optimizer, rates = returned.optimizers[0], []
    for batch in DATA[:steps]:
        rates.append(float(optimizer.param_groups[0]["lr"]))
        optimizer.zero_grad()
        model.loss(batch).backward()
        optimizer.step()
        for config in returned.schedulers:
            config.scheduler.step(*[1.0] * config.reduce_on_plateau)
    return rates


@pytest.fixture
def lines():
    found = []
    handler = logging.Handler()
    handler.emit = lambda record: record.msg.startswith("Applying") and found.append(record.msg)
    log.addHandler(handler)
    yield found
    log.removeHandler(handler)


class Warmup(lrs.LRScheduler):
    """It stops counting when it hands over, as GradualWarmupScheduler does."""

    def __init__(self, optimizer, after):
        self.after = after
        super().__init__(optimizer)

    def get_lr(self):
        return [base * (self.last_epoch + 1) / 3 for base in self.base_lrs]

    def step(self):
        (self.after if self.last_epoch >= 2 else super()).step()


def lr_of(optimizer):
    return optimizer.defaults["lr"]


SCHEDULERS = {
    "none": None,
    "step": partial(lrs.StepLR, step_size=2, gamma=0.5),
    "multistep": partial(lrs.MultiStepLR, milestones=[3, 8]),
    "exponential": partial(lrs.ExponentialLR, gamma=0.9),
    "multiplicative": partial(lrs.MultiplicativeLR, lr_lambda=lambda step: 0.8),
    "lambda": partial(lrs.LambdaLR, lr_lambda=lambda step: step / 10),
    "constant": partial(lrs.ConstantLR, total_iters=8),
    "linear": partial(lrs.LinearLR, total_iters=8),
    "polynomial": partial(lrs.PolynomialLR, total_iters=20, power=2),
    "cosine": partial(lrs.CosineAnnealingLR, T_max=15, eta_min=0.005),
    "restarts": partial(lrs.CosineAnnealingWarmRestarts, T_0=4, T_mult=2, eta_min=0.001),
    "cyclic": lambda o: lrs.CyclicLR(o, lr_of(o), 0.2, 4),
    "onecycle": lambda o: lrs.OneCycleLR(o, lr_of(o), 20),
    "plateau": partial(lrs.ReduceLROnPlateau, patience=1, factor=0.5),
    "sequential": lambda o: lrs.SequentialLR(o, [lrs.LinearLR(o), lrs.CosineAnnealingLR(o, 20, 0.001)], [4]),
    "chained": lambda o: lrs.ChainedScheduler([lrs.LinearLR(o), lrs.ExponentialLR(o, 0.9)]),
    "holding": lambda o: Warmup(o, lrs.CosineAnnealingLR(o, 20, 0.001)),
}


@pytest.mark.parametrize("recorded", [True, False])
@pytest.mark.parametrize("name", SCHEDULERS)
def test_a_lower_rate_goes_on_along_its_own_schedule(name, recorded, lines):
    make = partial(Model, SCHEDULERS[name], momentum=0.5)
    model = fork(make(), make(lr=0.013), recorded)
    if recorded or name != "plateau":  # Such a file does not tell how often the rate was reduced.
        assert model.rates == pytest.approx(by_hand(make(lr=0.013))[6:])
    assert len(lines) == 1 and "-> 0.013" in lines[0]


@pytest.mark.parametrize("recorded", [True, False])
@pytest.mark.parametrize("name", SCHEDULERS)
def test_unchanged_settings_go_on_exactly_and_in_silence(name, recorded, lines):
    make = partial(Model, SCHEDULERS[name], momentum=0.5)
    model, expected = fork(make(), make(), recorded), make()
    assert model.rates == by_hand(expected)[6:]
    assert_equal(model, expected)
    assert not lines


def warm_up(steps):
    return lambda o: lrs.LambdaLR(o, lambda step: min(1, step / steps))


def sequential(milestone):
    return lambda o: lrs.SequentialLR(
        o, [lrs.LinearLR(o, total_iters=9), lrs.ExponentialLR(o, 0.9)], [milestone]
    )


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        (partial(lrs.CosineAnnealingLR, T_max=6), partial(lrs.CosineAnnealingLR, T_max=12), "T_max 6 -> 12"),
        (lambda o: lrs.OneCycleLR(o, 0.1, 6), lambda o: lrs.OneCycleLR(o, 0.1, 15), "total_steps 6 -> 15"),
        (
            lambda o: lrs.CosineAnnealingWarmRestarts(o, 4),
            lambda o: lrs.CosineAnnealingWarmRestarts(o, 3),
            "T_0",
        ),
        (lambda o: lrs.MultiStepLR(o, [2]), lambda o: lrs.MultiStepLR(o, [2, 9]), "milestones [2] -> [2, 9]"),
        (sequential(3), sequential(8), "milestones [3] -> [8]"),
        (warm_up(4), warm_up(10), "steps 4 -> 10"),
        (SCHEDULERS["lambda"], lambda o: lrs.LambdaLR(o, lambda step: 1 / (1 + step)), "lr_lambda"),
        (SCHEDULERS["onecycle"], None, "scheduler OneCycleLR -> none"),
    ],
)
def test_a_changed_schedule_is_joined_at_the_saved_step(old, new, said, lines):
    model = fork(Model(old), Model(new))
    assert model.rates == pytest.approx(by_hand(Model(new))[6:])
    assert len(lines) == 1 and said in lines[0]
    assert new or model.seen[0][0]["momentum"] == 0


def test_a_new_decay_factor_applies_from_the_saved_rate():
    model = fork(Model(SCHEDULERS["exponential"]), Model(partial(lrs.ExponentialLR, gamma=0.5)))
    assert model.rates == pytest.approx([0.1 * 0.9**6 * 0.5**step for step in range(6)])


@pytest.mark.parametrize("recorded", [True, False])
@pytest.mark.parametrize("old", ["none", "cosine", "plateau"])
def test_another_scheduler_starts_from_its_beginning(old, recorded, lines):
    model = fork(Model(SCHEDULERS[old]), Model(SCHEDULERS["linear"]), recorded)
    assert model.rates == by_hand(Model(SCHEDULERS["linear"]), 6)
    assert "LinearLR, from its beginning" in lines[0]


def test_a_schedule_that_ends_before_the_saved_step_is_refused():
    with pytest.raises(CheckpointError, match="total_steps 20 -> 4"):
        fork(Model(SCHEDULERS["onecycle"]), Model(lambda o: lrs.OneCycleLR(o, 0.1, 4)))


@pytest.mark.parametrize("recorded", [True, False])
@pytest.mark.parametrize(
    ("kind", "options"),
    [(AdamW, {"weight_decay": 0.3}), (Adam, {"betas": (0.5, 0.9), "eps": 1e-3}), (SGD, {"momentum": 0.9})],
)
def test_other_options_are_applied_and_the_moments_kept(kind, options, recorded):
    make = partial(Model, optimizer=kind, foreach=False)
    model, expected = fork(make(), make(**options), recorded), make()
    optimizer = expected.configure_optimizers()
    for step, batch in enumerate(DATA[:12]):
        optimizer.param_groups[0].update(options if step == 6 else {})
        optimizer.zero_grad()
        expected.loss(batch).backward()
        optimizer.step()
    assert_equal(model, expected)


@pytest.mark.parametrize(
    ("kind", "option"), [(Adam, "amsgrad"), (RMSprop, "centered"), (RMSprop, "momentum")]
)
def test_an_option_that_needs_more_state_can_be_switched_on(kind, option):
    model = fork(Model(optimizer=kind, lr=1e-3), Model(optimizer=kind, lr=1e-3, **{option: True}))
    assert model.seen[-1][0][option] and model.loss(DATA[0]).isfinite()


def by_layer(last_rate):
    return lambda m: [
        {"params": m.layers[0].parameters()},
        {"params": m.layers[3].parameters(), "lr": last_rate},
    ]


def test_one_groups_rate_changes_alone(lines):
    make = partial(Model, SCHEDULERS["exponential"])
    model = fork(make(groups=by_layer(0.05)), make(groups=by_layer(0.01)))
    assert [group["lr"] for group in model.seen[0]] == pytest.approx([0.1 * 0.9**6, 0.01 * 0.9**6])
    assert "lr 0.05 -> 0.01 in group 1" in lines[0]


@pytest.mark.parametrize("groups", [by_layer(0.1), lambda m: reversed(list(m.parameters()))])
@pytest.mark.parametrize("name", ["none", "step", "lambda", "plateau"])
def test_moments_follow_their_parameters_into_other_groups(groups, name):
    make = partial(Model, SCHEDULERS[name], momentum=0.9)
    model, expected = fork(make(), make(groups=groups)), make()
    by_hand(expected)
    assert_equal(model, expected)


@pytest.mark.parametrize("name", ["none", "step", "cosine"])
def test_a_tensor_as_the_rate(name, lines):
    def make(rate):
        return Model(SCHEDULERS[name], lr=torch.tensor(rate))

    assert fork(make(0.1), make(0.1)).rates == by_hand(make(0.1))[6:] and not lines
    model = fork(make(0.1), make(0.01))
    assert model.rates == pytest.approx(by_hand(make(0.01))[6:], rel=1e-5)
    assert isinstance(model.trainer.optimizers[0].param_groups[0]["lr"], torch.Tensor)


@pytest.mark.parametrize("recorded", [True, False])
def test_another_optimizer_class_starts_afresh(recorded, lines):
    model = fork(Model(optimizer=Adam), Model(momentum=0.9), recorded)
    expected = fit(Model(optimizer=Adam), 6)
    optimizer = SGD(expected.parameters(), 0.1, momentum=0.9)
    for batch in DATA[6:12]:
        optimizer.zero_grad()
        expected.loss(batch).backward()
        optimizer.step()
    assert_equal(model, expected)
    assert "-> SGD, whose state starts afresh" in lines[0]


def halve_once(step, groups):
    if step == 2:
        groups[0].update(lr=groups[0]["lr"] / 2, weight_decay=0.25)


def test_what_a_hook_set_is_state(lines):
    model = fork(Model(hook=halve_once), Model(hook=halve_once))
    assert (model.rates[0], model.seen[0][0]["weight_decay"], lines) == (0.05, 0.25, [])
    model = fork(Model(hook=halve_once), Model(hook=halve_once, lr=0.01))
    assert (model.rates[0], model.seen[0][0]["weight_decay"]) == (0.01, 0.25)
    make = partial(Model, SCHEDULERS["linear"], hook=halve_once)
    assert fork(make(), make(lr=0.01)).rates == pytest.approx(fit(make(lr=0.01), 12).rates[6:])


def test_how_the_update_is_computed_is_no_setting(lines):
    model = fork(Model(optimizer=Adam), Model(optimizer=Adam, foreach=True))
    assert model.seen[0][0]["foreach"] and not lines


def test_a_fork_resumes_exactly_and_forks_again(lines):
    make = partial(Model, SCHEDULERS["cosine"], momentum=0.9)
    whole = fork(make(), make(lr=0.02))
    fit(make(lr=0.02), 9, "base.ckpt", name="fork.ckpt")
    lines.clear()
    assert_equal(fit(make(lr=0.02), 12, "fork.ckpt"), whole)
    assert not lines
    assert fit(make(), 12, "fork.ckpt").rates == pytest.approx(by_hand(make())[9:])


def test_changed_settings_lists_what_differs():
    fit(Model(), 2)
    for model, expected in ((Model(), []), (Model(weight_decay=0.5), ["weight_decay 0 -> 0.5"])):
        configuration = read_optimizer_config(model.configure_optimizers(), True)
        assert changed_settings(read_checkpoint("run.ckpt"), configuration) == expected


def test_a_second_fit_after_a_fork_that_added_a_scheduler():
    whole = fork(Model(), Model(SCHEDULERS["linear"]))
    model, fitting = Model(SCHEDULERS["linear"]), trainer(max_steps=9)
    fitting.fit(model, DATA, ckpt_path="base.ckpt")
    fitting.max_steps = 12
    fitting.fit(model, DATA)
    assert model.rates == whole.rates


def test_last_keeps_what_a_hook_set_in_a_file_without_the_record(caplog, monkeypatch):
    def run(steps):
        model = Model(hook=halve_once)
        fitting = trainer(max_steps=steps, enable_checkpointing=True)
        return model, fitting.fit(model, DATA, ckpt_path="last").last_checkpoint

    monkeypatch.setattr(log, "propagate", True)
    content = torch.load(path := run(6)[1], weights_only=True)
    del content["optimizer_settings"]
    torch.save(content, path)
    assert_equal(run(12)[0], fit(Model(hook=halve_once), 12))
    assert "lr is 0.05 in the file and 0.1 in configure_optimizers" in caplog.text


def test_a_schedule_of_transformers_resumes_and_can_be_lengthened(lines):
    schedule = pytest.importorskip("transformers.optimization").get_cosine_schedule_with_warmup

    def make(steps):
        return Model(partial(schedule, num_warmup_steps=8, num_training_steps=steps))

    assert fork(make(20), make(20)).rates == by_hand(make(20))[6:] and not lines
    assert fork(make(20), make(30)).rates == by_hand(make(30))[6:]
    assert "num_training_steps 20 -> 30" in lines[0]

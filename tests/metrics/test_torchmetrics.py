"""torchmetrics' wrappers, wherever they are held, against the same objects driven by hand."""

import collections
import copy
import types

import pytest
import torch
import torchmetrics as tm
from torchmetrics.classification import MulticlassAccuracy, MulticlassPrecision, MulticlassRecall
from torchmetrics.wrappers import Running
from toys import Points, listener, net, trainer

import treadle

# The first two batches, which the sanity check sees, are all right.
DATA = [
    (torch.tensor(guess), torch.tensor(truth))
    for guess, truth in [([0, 1], [0, 1]), ([2, 0], [2, 0]), ([2, 2], [1, 2]), ([0, 1], [2, 2])]
]


def accuracy(average="micro"):
    return MulticlassAccuracy(3, average=average)


def classwise(**options):
    return tm.ClasswiseWrapper(accuracy(None), **options)


class Confusions(tm.Metric):
    """Keeps all that it has seen in plain attributes."""

    def __init__(self, scale=1):
        super().__init__()
        self.scale, self.seen, self.recent = scale, 0, collections.deque(maxlen=3)
        self.wrong = collections.defaultdict(lambda: 0)

    def update(self, guess, truth):
        self.seen += len(truth)
        self.recent.append(guess.sum())
        self.last_truth = truth
        for label in truth[guess != truth].tolist():
            self.wrong[label] += 1

    def compute(self):
        return self.scale * torch.tensor([self.seen, sum(self.recent), self.wrong[1], self.wrong[2]])


class PerOutput(tm.MultioutputWrapper):
    def update(self, guess, truth):
        super().update(torch.stack([guess, truth], 1), torch.stack([truth, truth], 1))


class PerTask(tm.MultitaskWrapper):
    def update(self, guess, truth):
        super().update({"a": guess, "b": truth}, {"a": truth, "b": truth})


METRICS = {
    "minmax": lambda: tm.MinMaxMetric(accuracy()),
    "classwise": classwise,
    "tracker": lambda: tm.MetricTracker(tm.MetricCollection([accuracy()])),
    "bootstrap": lambda: tm.BootStrapper(accuracy(), 2, sampling_strategy="multinomial"),
    "running": lambda: Running(accuracy(), window=3),
    "multioutput": lambda: PerOutput(accuracy(), 2),
    "multitask": lambda: PerTask({"a": tm.MinMaxMetric(accuracy()), "b": accuracy()}),
    "composed": lambda: 1 - accuracy(),
    "groups": lambda: tm.MetricCollection([MulticlassPrecision(3), MulticlassRecall(3), classwise()]),
    "custom": Confusions,
}


def make_all():
    return {name: make() for name, make in METRICS.items()}


def start(metrics):
    metrics["tracker"].increment()


def update(metrics, batch):
    torch.manual_seed(0)  # For the bootstrap.
    for metric in metrics.values():
        metric.update(*batch)


def read(metrics):
    values = {name: metric.compute() for name, metric in metrics.items()}
    return repr(values | {"all": metrics["tracker"].compute_all()})


def by_hand(epochs):
    metrics, readings = make_all(), []
    for _ in range(epochs):
        start(metrics)
        for batch in DATA:
            update(metrics, batch)
        readings.append(read(metrics))
    return readings


class Keeper(treadle.Callback):
    pass


class Scored(treadle.Module):
    """Drives all of `METRICS` in one stage, and never resets them."""

    def __init__(self, home, stage, stop_at=None):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))
        self.stage, self.stop_at, self.readings = stage, stop_at, []
        keeper, metrics = Keeper(), make_all()
        self.get, self.get_keeper = lambda: metrics, lambda: keeper
        if home == "submodules":
            self.metrics = torch.nn.ModuleDict(metrics)
        elif home == "containers":
            self.helper = types.SimpleNamespace(metrics=[metrics])
        else:
            keeper.metrics = metrics

    def configure_callbacks(self):
        return [self.get_keeper()]

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1)

    def on_train_epoch_start(self):
        if self.stage == "train":
            start(self.get())

    def on_validation_epoch_start(self):
        start(self.get())

    def training_step(self, batch, batch_idx):
        if self.stage == "train":
            self.validation_step(batch, batch_idx)
        return self.weight

    def validation_step(self, batch, batch_idx):
        update(self.get(), batch)
        if (self.current_epoch, batch_idx) == self.stop_at:
            self.trainer.terminate()

    def on_train_epoch_end(self):
        if self.stage == "train":
            self.on_validation_epoch_end()

    def on_validation_epoch_end(self):
        reading = read(self.get())
        if not self.trainer.sanity_checking:
            self.readings.append(reading)

    def fit(self, ckpt_path=None):
        fitter = trainer(max_epochs=3, num_sanity_val_steps=2, enable_checkpointing=True)
        fitter.fit(self, DATA, DATA if self.stage == "val" else None, ckpt_path=ckpt_path)
        return self.readings


@pytest.mark.parametrize(
    ("home", "stage"),
    [("submodules", "val"), ("containers", "val"), ("callback", "val"), ("submodules", "train")],
)
@pytest.mark.cpu_only  # It compares printed tensors, and holds metrics that nothing moves to a GPU.
def test_neither_the_sanity_check_nor_a_resume_leaves_a_trace(home, stage):
    before = Scored(home, stage, stop_at=(1, 1)).fit()
    assert before + Scored(home, stage).fit("last") == by_hand(3)


def validating(step, **attributes):
    model = net(validation_step=step, training_step=lambda self, batch: self.layers[3].bias.sum())
    for name, value in attributes.items():
        setattr(model, name, value)
    return model


def test_a_metric_that_the_sanity_check_creates_starts_empty():
    def step(self, batch):
        self.counts["samples"].update(len(batch[0]))

    model = validating(step, counts=collections.defaultdict(tm.SumMetric))
    trainer(num_sanity_val_steps=2).fit(model, DATA, DATA)
    assert model.counts["samples"].compute() == 8


def test_a_resume_keeps_a_metrics_changed_setting():
    def run(scale, **options):
        model = validating(lambda self, batch: self.metric.update(*batch), metric=Confusions(scale))
        trainer(enable_checkpointing=True, **options).fit(model, DATA, DATA, ckpt_path="last")
        return model.metric.compute()[0]

    assert (run(1, max_epochs=1), run(10, max_epochs=2)) == (8, 160)


def logged_per_step_and_epoch(metric, log):
    def step(self, batch):
        self.metric(*batch)
        log(self, on_step=True, on_epoch=True)

    logger = Points()
    result = trainer(logger=logger).validate(validating(step, metric=metric), DATA, verbose=False)
    return result.metrics, logger


@pytest.mark.parametrize("duplicates", [False, True])
def test_a_collections_dicts_get_the_names_that_it_gives_them(duplicates):
    members = {"all": accuracy(), "a": classwise(), "b": classwise(prefix=None if duplicates else "again")}
    collection = tm.MetricCollection(members, prefix="val/")
    twin = copy.deepcopy(collection)
    steps = [twin(*batch) for batch in DATA]
    metrics, logger = logged_per_step_and_epoch(
        collection, lambda self, **how: self.log_dict(self.metric, **how)
    )
    assert metrics == {f"{name}_epoch": value.item() for name, value in twin.compute().items()}
    assert len(metrics) == 7
    for name in steps[0]:
        assert [value for _, value in logger.of(f"{name}_step")] == [step[name].item() for step in steps]


def test_a_dict_is_logged_under_its_name_and_each_key():
    metric = classwise(labels=["x", "y", "z"], prefix="of_")
    metrics, logger = logged_per_step_and_epoch(
        metric, lambda self, **how: self.log("acc", self.metric, **how)
    )
    assert metrics == {"acc_of_x_epoch": 1, "acc_of_y_epoch": 0.5, "acc_of_z_epoch": 0.5}
    assert [value for _, value in logger.of("acc_of_z_step")] == [0, 1, 1, 0]


def test_a_key_of_a_training_metric_can_be_monitored_and_survives_a_resume():
    def step(self, batch):
        self.metric.update(*batch)
        self.log("m", self.metric, on_step=False, on_epoch=True)
        return self.layers[3].bias.sum()

    def run(**options):
        model = net(training_step=step)
        model.metric = PerTask({"a": tm.MinMaxMetric(accuracy()), "b": accuracy()})
        watch = listener(on_train_batch_end=lambda trainer, *_: trainer.monitor("m_a_max"))
        return trainer(callbacks=[watch], enable_checkpointing=True, **options).fit(
            model, DATA, ckpt_path="last"
        )

    run(max_steps=3)
    assert run().history == ({"m_a_raw": 0.625, "m_a_max": 0.625, "m_a_min": 0.625, "m_b": 1},)


@pytest.mark.cpu_only  # Nothing moves its metric to a GPU.
def test_a_callback_logs_a_metric_that_it_holds():
    class Scorer(treadle.Callback):
        def __init__(self):
            self.metrics = {"accuracy": accuracy()}

        def on_validation_batch_end(self, trainer, module, outputs, batch, batch_idx):
            self.metrics["accuracy"].update(*batch)
            self.log_dict(self.metrics)

    scorer = Scorer()
    result = trainer(callbacks=[scorer]).validate(validating(lambda self, batch: None), DATA, verbose=False)
    assert (result.metrics, scorer.metrics["accuracy"].update_count) == ({"accuracy": 0.625}, 0)


def score(self, batch):
    self.metric(*batch)
    self.log("acc", self.metric)
    return self.layers[3].bias.sum()


def test_one_metric_for_two_loaders_or_two_stages_is_refused():
    with pytest.raises(ValueError, match=r"'acc/a'.*clone"):
        trainer().validate(validating(score, metric=accuracy()), {"a": iter(DATA), "b": iter(DATA)})
    model = net(training_step=score, validation_step=score)
    model.metric = accuracy()
    with pytest.raises(ValueError, match="mix both"):
        trainer().fit(model, DATA, DATA)


def test_two_stages_may_share_a_metric_that_is_reset_between_them():
    model = net(
        training_step=score, validation_step=score, on_validation_start=lambda self: self.metric.reset()
    )
    model.metric = accuracy()
    assert trainer().fit(model, DATA[2:], DATA).history == ({"acc": 0.625},)


@pytest.mark.parametrize(
    ("log", "message"),
    [
        (lambda self, index: self.log("x", self.b if index else self.a), "which torchmetrics object"),
        (lambda self, index: self.log("x", torch.ones(()) if index else self.a), "which torchmetrics object"),
        (lambda self, index: self.log("x", self.a, metric_attribute="b"), "metric_attribute='b'"),
    ],
)
def test_a_name_stands_for_one_metric(log, message):
    model = validating(lambda self, batch, index: log(self, index), a=accuracy(), b=accuracy())
    with pytest.raises(ValueError, match=message):
        trainer().validate(model, DATA)

import copy
import math
import pickle

import pytest
import torch
from callback_toys import Line, assert_same, batches, make_trainer, stop_at
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_avg_fn, get_ema_multi_avg_fn
from torch.utils.data import DataLoader

from treadle.callbacks import EMAWeightAveraging, LambdaCallback, ModelCheckpoint, WeightAveraging


def normed():
    return Line(
        net=lambda: nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Dropout(0.2), nn.Linear(4, 1))
    )


def by_hand(epochs, when=lambda step: True, **arguments):
    """The trained model, torch's own average of it, and the average's validation loss."""
    model = normed()
    optimizer, average = model.configure_optimizers(), AveragedModel(model, **arguments)
    for step, batch in enumerate(batches() * epochs):
        optimizer.zero_grad()
        model.loss(batch).backward()
        optimizer.step()
        if when(step):
            average.update_parameters(model)
    return model, average.module.eval()


def floats(state):
    return {name: value for name, value in state.items() if value.is_floating_point()}


class FromSecondEpoch(WeightAveraging):
    def should_update(self, step_idx=None, epoch_idx=None):
        return epoch_idx is not None and epoch_idx >= 1


EMA = {"multi_avg_fn": get_ema_multi_avg_fn(0.8), "use_buffers": True}


@pytest.mark.parametrize(
    ("callback", "arguments"),
    [
        (WeightAveraging(), {"use_buffers": True}),
        (WeightAveraging(use_buffers=False), {}),
        (WeightAveraging(avg_fn=get_ema_avg_fn(0.8)), EMA),
        (EMAWeightAveraging(decay=0.8), EMA),
        (
            EMAWeightAveraging(decay=0.8, update_every_n_steps=2, update_starting_at_step=3),
            EMA | {"when": lambda step: step in (4, 6, 8, 10)},
        ),
        (FromSecondEpoch(), {"use_buffers": True, "when": lambda step: step in (7, 11)}),
    ],
)
def test_the_module_ends_with_the_average_that_torch_computes(callback, arguments):
    _, average = by_hand(3, **arguments)
    make_trainer(callback, max_epochs=3).fit(model := normed(), batches(), batches(1))
    torch.testing.assert_close(floats(model.state_dict()), floats(average.state_dict()))


def test_validation_and_checkpoints_see_the_average_and_training_is_untouched():
    trained, average = by_hand(2, **EMA)
    saves = ModelCheckpoint("saves", monitor="val", save_weights_only=True), ModelCheckpoint("whole")
    trainer = make_trainer(EMAWeightAveraging(decay=0.8), *saves, max_epochs=2, enable_checkpointing=True)
    run = trainer.fit(normed(), batches(), batches(1))
    assert run.metrics["val"] == pytest.approx(average.loss(batches(1)[0]).item())
    for path in (saves[0].best_model_path, "whole/last.ckpt"):
        assert_same(floats(torch.load(path)["state_dict"]), floats(average.state_dict()))
    assert_same(torch.load("whole/last.ckpt")["current_model_state"], trained.state_dict())


def test_until_the_first_average_validation_sees_the_training_weights():
    plain = make_trainer(max_epochs=1).fit(normed(), batches(), batches(1))
    assert (
        make_trainer(FromSecondEpoch(), max_epochs=1).fit(normed(), batches(), batches(1)).metrics
        == plain.metrics
    )


@pytest.mark.parametrize("make", [lambda: EMAWeightAveraging(decay=0.8), FromSecondEpoch])
@pytest.mark.parametrize("again", ["from the file", "same objects"])
@pytest.mark.parametrize(
    ("step", "hook"),
    [
        (6, "on_train_batch_end"),
        (8, "on_train_epoch_end"),
        (10, "on_train_batch_end"),
        (12, "on_validation_batch_end"),
    ],
)
def test_a_stop_and_a_resume_equal_no_stop(make, again, step, hook):
    def build(*extra):
        return make_trainer(make(), ModelCheckpoint("saves"), *extra, max_epochs=4, enable_checkpointing=True)

    data = batches(), batches(3)
    expected = make_trainer(make(), max_epochs=4).fit(whole := normed(), *data)
    trainer = build(stop_at(step, hook))
    model = normed()
    assert trainer.fit(model, *data).global_step == step
    if again == "same objects":
        run = trainer.fit(model, *data)
    else:
        run = build().fit(model := normed(), *data, ckpt_path="saves/last.ckpt")
    assert_same(model.state_dict(), whole.state_dict())
    assert run.history == expected.history


def test_weights_that_the_user_puts_in_after_fit_are_the_ones_saved():
    trainer = make_trainer(WeightAveraging(), max_epochs=1)
    trainer.fit(model := Line(), batches())
    nn.init.ones_(model.net.weight)
    trainer.save_checkpoint("mine.ckpt")
    assert_same(torch.load("mine.ckpt")["state_dict"], model.state_dict())


def test_masks_indices_and_tied_weights_survive():
    model = Line()
    model.twin = model.net
    constants = {"mask": torch.tensor([0, -math.inf]), "ids": torch.arange(600), "on": torch.tensor([True])}
    for name, value in constants.items():
        model.register_buffer(name, value.clone())
    trainer = make_trainer(
        EMAWeightAveraging(), ModelCheckpoint("saves"), max_epochs=1, enable_checkpointing=True
    )
    trainer.fit(model, batches())
    assert_same(model.named_buffers(recurse=False), constants)
    assert_same(torch.load("saves/last.ckpt")["state_dict"], model.state_dict())


def test_an_average_of_16_bit_weights_moves():
    class Jump(Line):
        def on_train_batch_start(self, batch, batch_idx):
            nn.init.constant_(self.net.weight, 2.0 if batch_idx else 1.0)

    trainer = make_trainer(EMAWeightAveraging(decay=0.999), max_epochs=1, precision="bf16-true")
    trainer.fit(model := Jump(lr=0.0), batches(101))
    assert model.net.weight[0, 0].item() == pytest.approx(2 - 0.999**100, abs=2**-8)


def stopped_run(model):
    """The checkpoint of one epoch under averaging, as `torch.load` gives it."""
    callbacks = WeightAveraging(), ModelCheckpoint("saves")
    make_trainer(*callbacks, max_epochs=1, enable_checkpointing=True).fit(model, batches(), batches(1))
    return torch.load("saves/last.ckpt")


def resumed_weights(model):
    """The training weights with which a resume begins, and the average with which it ends."""
    seen = {}
    look = LambdaCallback(on_fit_start=lambda _, module: seen.update(copy.deepcopy(module.state_dict())))
    trainer = make_trainer(WeightAveraging(), look, max_epochs=1)
    trainer.fit(model, batches(), batches(1), ckpt_path="saves/last.ckpt")
    return {name: tensor.cpu() for name, tensor in seen.items()}, model.state_dict()


def doubled(state):
    state["net.weight"] = 2 * state["net.weight"]


def shifted_in_place(state):
    state["net.weight"].data.add_(1)


def widened(state):
    state["net.weight"] = torch.cat([state["net.weight"], torch.ones(1, 3)])
    state["net.bias"] = torch.cat([state["net.bias"], torch.ones(1)])


def renamed(state):
    for name in list(state):
        state[name.replace("net.", "net.0.")] = state.pop(name)


@pytest.mark.parametrize(
    ("change", "net", "calls"),
    [
        (doubled, None, 2),
        (shifted_in_place, None, 2),
        (widened, lambda: nn.Linear(3, 2), 2),
        (renamed, lambda: nn.Sequential(nn.Linear(3, 1)), 1),
        (len, None, 1),
    ],
)
def test_what_a_load_hook_does_to_the_state_dict_reaches_both_sets_of_weights(change, net, calls):
    class Changing(Line):
        calls = 0

        def on_load_checkpoint(self, checkpoint):
            self.calls += 1
            change(checkpoint["state_dict"])

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.05)

    stored = stopped_run(Changing())
    training, average = resumed_weights(model := Changing(net=net))
    for got, expected in ((training, stored["current_model_state"]), (average, stored["state_dict"])):
        change(expected)
        assert_same(got, expected)
    assert model.calls == calls


def test_hooks_that_undo_each_other_leave_the_training_weights_exact():
    class Compact(Line):
        def on_save_checkpoint(self, checkpoint):
            checkpoint["state_dict"] = {"w": checkpoint["state_dict"]["net.weight"]}

        def on_load_checkpoint(self, checkpoint):
            checkpoint["state_dict"] = self.state_dict() | {"net.weight": checkpoint["state_dict"]["w"]}

    stored = stopped_run(Compact())
    assert_same(resumed_weights(Compact())[0], stored["current_model_state"])


def test_lazy_layers_resume():
    def lazy():
        return Line(net=lambda: nn.Sequential(nn.LazyLinear(4), nn.LazyBatchNorm1d(), nn.LazyLinear(1)))

    make_trainer(WeightAveraging(), max_epochs=2).fit(whole := lazy(), batches(), batches(1))
    stopped_run(lazy())
    trainer = make_trainer(WeightAveraging(), max_epochs=2)
    trainer.fit(model := lazy(), batches(), batches(1), ckpt_path="saves/last.ckpt")
    assert_same(model.state_dict(), whole.state_dict())


def subclasses(base):
    """Ways in which people subclass Lightning's callback."""

    class EvenBatches(base):
        def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
            if batch_idx % 2 == 0:
                super().on_train_batch_end(trainer, module, outputs, batch, batch_idx)

    class FirstEpochs(base):
        def should_update(self, step_idx=None, epoch_idx=None):
            return epoch_idx is not None

        def on_train_epoch_end(self, trainer, module):
            if trainer.current_epoch < 2:
                super().on_train_epoch_end(trainer, module)

    class ValidatesTrainingWeights(base):
        def on_validation_epoch_start(self, trainer, module):
            pass

        def on_validation_epoch_end(self, trainer, module):
            pass

    class KeepsTrainingWeights(base):
        def on_train_end(self, trainer, module):
            pass

    class OwnHooks(base):
        def on_fit_start(self, trainer, module):
            pass

        on_validation_start = on_validation_end = on_fit_start

    class UsesTheAverageModel(base):
        def on_train_epoch_end(self, trainer, module):
            module.log("average", self._average_model.module.loss(batches(1)[0]), batch_size=1)
            self._swap_models(module)
            module.log("swapped", module.loss(batches(1)[0]), batch_size=1)
            self._swap_models(module)

    return {cls.__name__: cls for cls in locals().values() if cls is not base}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", subclasses(object))
def test_a_subclass_does_what_it_does_under_lightning(name):
    lightning = pytest.importorskip("lightning.pytorch")
    methods = ("loss", "validation_step", "configure_optimizers")

    class Peer(lightning.LightningModule):
        def training_step(self, batch):
            return self.loss(batch)

    for method in methods:
        setattr(Peer, method, getattr(Line, method))
    peer = Peer()
    peer.lr, peer.net = 0.05, Line().net
    theirs = lightning.Trainer(
        callbacks=[subclasses(lightning.callbacks.WeightAveraging)[name]()],
        **{f"enable_{part}": False for part in ("checkpointing", "progress_bar", "model_summary")},
        logger=False,
        accelerator="cpu",
        max_epochs=3,
    )
    theirs.fit(peer, DataLoader(batches(), None), DataLoader(batches(1), None))
    ours = make_trainer(subclasses(WeightAveraging)[name](), max_epochs=3, accelerator="cpu")
    run = ours.fit(model := Line(), batches(), batches(1))
    torch.testing.assert_close(model.state_dict(), peer.state_dict())
    assert run.metrics == pytest.approx({key: float(value) for key, value in theirs.callback_metrics.items()})


def test_a_subclass_that_swaps_the_weights_its_own_way_is_refused():
    with pytest.raises(TypeError, match="_swap_models would have no effect"):
        make_trainer(type("Mine", (WeightAveraging,), {"_swap_models": lambda self, module: None})())


def test_it_can_be_sent_to_another_process():
    assert pickle.loads(pickle.dumps(EMAWeightAveraging(decay=0.5))).decay == 0.5


@pytest.mark.cuda
@pytest.mark.parametrize("device", [None, "cpu"])
def test_it_resumes_on_a_gpu(device):
    def fit(*extra, **arguments):
        callbacks = WeightAveraging(device), ModelCheckpoint("saves"), *extra
        trainer = make_trainer(
            *callbacks, max_epochs=3, accelerator="cuda", devices=1, enable_checkpointing=True
        )
        trainer.fit(model := normed(), batches(), batches(1), **arguments)
        return model.state_dict()

    expected = fit()
    fit(stop_at(6))
    assert_same(fit(ckpt_path="saves/last.ckpt"), expected)

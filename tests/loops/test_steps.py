"""What a step receives, and truncated BPTT."""

from dataclasses import dataclass

import pytest
import torch
from torch import nn
from toys import listener, loader, net, trainer

import treadle


@pytest.mark.parametrize(
    ("step", "expected"),
    [
        (lambda self, batch: (), ()),
        (lambda self, x, number: (number,), (2,)),
        (lambda self, batch, batch_idx, which: (batch_idx, which), (2, 1)),
        (lambda self, batch, dataloader_idx: (dataloader_idx,), (1,)),
        (lambda self, batch, dataloader_idx, number: (number, dataloader_idx), (2, 1)),
        (
            lambda self, batch, *, dataloader_idx, batch_idx, other=7: (batch_idx, dataloader_idx, other),
            (2, 1, 7),
        ),
        (lambda self, *args, **kwargs: args[1:], (2, 1)),
    ],
)
def test_a_step_gets_what_it_asks_for(step, expected):
    result = trainer().validate(net(validation_step=step), [loader(4), loader(12)])
    assert result.steps[-1].output == expected


def test_transfer_hooks_come_in_order_and_the_datamodules_win():
    class Data(treadle.DataModule):
        def predict_dataloader(self):
            return ["batch"]

        def on_before_batch_transfer(self, batch, dataloader_idx):
            return batch + " before"

    model = net(
        on_before_batch_transfer=lambda self, batch, _: "the module's",
        transfer_batch_to_device=lambda self, batch, device, _: f"{batch} {device}",
        on_after_batch_transfer=lambda self, batch, _: batch + " after",
        predict_step=lambda self, batch: batch,
    )
    predicting = trainer()
    output = predicting.predict(model, Data()).steps[0].output
    assert output == f"batch before {predicting.strategy.root_device} after"


@dataclass
class Sequences:
    tokens: torch.Tensor
    labels: torch.Tensor
    name: str


@pytest.mark.parametrize("time_dim", [0, 1])
def test_splits_cut_tensors_of_two_dimensions_and_pass_all_else(time_dim):
    tokens, labels = torch.arange(10).view(2, 5).movedim(1, time_dim), torch.arange(2)
    step = lambda self, batch, hiddens: {"batch": batch, "hiddens": None}  # noqa: E731
    model = net(truncated_bptt_steps=2, tbptt_time_dim=time_dim, predict_step=step)
    result = trainer().predict(model, [{"all": Sequences(tokens, labels, "text")}])
    splits = [step["batch"]["all"] for step in result]
    assert [split.tokens.tolist() for split in splits] == [
        part.tolist() for part in tokens.split(2, time_dim)
    ]
    assert all(torch.equal(split.labels, labels) and split.name == "text" for split in splits)


def test_tensors_that_disagree_on_the_length_are_named():
    with pytest.raises(ValueError, match=r"batch\['x'\] has 5, batch\['y'\] has 4.*tbptt_split_batch"):
        trainer().fit(net(truncated_bptt_steps=2), [{"x": torch.ones(2, 5), "y": torch.ones(2, 4)}])


class Lstm(treadle.Module):
    truncated_bptt_steps = 2

    def __init__(self, as_dict=False):
        super().__init__()
        self.lstm, self.as_dict, self.received = nn.LSTM(1, 3, batch_first=True), as_dict, []

    def training_step(self, batch, hiddens):
        self.received.append(hiddens)
        outputs, state = self.lstm(batch, tuple(hiddens.values()) if self.as_dict and hiddens else hiddens)
        hiddens = dict(zip("hc", state, strict=True)) if self.as_dict else state
        return {"loss": outputs.mean(), "outputs": outputs, "hiddens": hiddens}

    validation_step = training_step

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


@pytest.mark.parametrize("as_dict", [False, True])
@pytest.mark.parametrize("carry", [False, True])
def test_hiddens_are_detached_carried_and_not_collected(as_dict, carry):
    model = Lstm(as_dict)
    model.tbptt_carry_hiddens = carry
    run = trainer(max_epochs=2).fit(model, [torch.randn(2, 4, 1)] * 2)
    assert [state is None for state in model.received] == [True, False, not carry, False] * 2
    states = [state.values() if as_dict else state for state in model.received if state is not None]
    assert not any(part.requires_grad for state in states for part in state)
    assert list(run.last_epoch.steps[0].output) == ["loss", "outputs"]
    assert run.global_step == 4


def test_evaluation_in_splits_equals_the_whole_sequence():
    model, batch = Lstm(), torch.randn(2, 5, 1)
    result = trainer().validate(model, [batch])
    torch.testing.assert_close(result.cat("outputs", dim=1), model.lstm(batch)[0].detach())
    assert result.mean("loss") == pytest.approx(model.lstm(batch)[0].mean().item(), abs=1e-7)


def test_a_hook_sees_the_whole_batch_and_lightnings_outputs():
    seen = []
    heard = listener(
        on_train_batch_end=lambda trainer, outputs, *_: seen.append((trainer.last_batch, outputs))
    )
    run = trainer(callbacks=[heard]).fit(Lstm(), [torch.randn(2, 6, 1)])
    ((batch, outputs),) = seen
    assert [step.split_idx for step in batch.steps] == [0, 1, 2]
    assert batch.loss == run.last_epoch.stack("loss").mean()
    assert outputs["loss"] == batch.steps[-1].loss
    assert not outputs["loss"].requires_grad


def test_a_traceback_from_a_step_has_few_frames_of_treadles():
    with pytest.raises(ZeroDivisionError) as caught:
        trainer().fit(net(training_step=lambda self, batch, batch_idx: 1 / 0), loader())
    names = [entry.name for entry in caught.traceback if entry.frame.f_globals["__name__"][:7] == "treadle"]
    assert names == ["fit", "_run_fit", "train", "run", "_train_batch", "run", "_run_steps"]

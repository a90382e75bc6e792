"""`compile=True` compiles each step once, whole, and changes no number."""

import pickle
from dataclasses import dataclass
from functools import partial

import pytest
import torch
from compile_toys import Net, assert_alike, batches, fit

EVEN = batches((8, 8, 8))


@pytest.fixture
def graphs(monkeypatch):
    """The graphs that `torch.compile` makes. They run as they are."""
    made = []

    def backend(graph, inputs):
        made.append(graph)
        return graph

    torch.compiler.reset()
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=backend))
    return made


@pytest.fixture
def whole_graphs(graphs, monkeypatch):
    """A graph break is an error."""
    monkeypatch.setattr(torch, "compile", partial(torch.compile, fullgraph=True))
    return graphs


@dataclass
class Out:
    loss: torch.Tensor
    index: int


class Talkative(Net):
    def training_step(self, batch, batch_idx):
        loss = self.loss(batch) * (1 + batch_idx)
        self.log("loss", loss, on_epoch=True, prog_bar=True)
        self.log_dict({"twice": 2 * loss, "index": batch_idx}, on_epoch=True, batch_size=len(batch[0]))
        return Out(loss, batch_idx)

    def validation_step(self, batch, batch_idx):
        self.log("val", self.loss(batch))
        return {"scores": self(batch[0])}

    test_step = validation_step


def test_logs_outputs_and_batch_idx_cause_no_break_and_no_recompile(whole_graphs, device):
    module, eager = Talkative(), Talkative()
    _, run = fit(module, EVEN, EVEN, compile=True, device=device)
    _, expected = fit(eager, EVEN, EVEN, compile=False, device=device)
    assert len(whole_graphs) == 2  # Training's, and one for both the sanity check and validation.
    assert_alike(module, eager, tolerance=0)
    assert run.history == expected.history
    assert [step.output.index for step in run.last_epoch] == [0, 1, 2]
    assert_alike(run.last_validation.cat("scores"), expected.last_validation.cat("scores"), tolerance=0)


def test_every_stage_is_compiled_and_the_module_stays_plain(whole_graphs):
    module = Talkative()
    trainer, _ = fit(module, EVEN, compile=True)
    trainer.save_checkpoint("model.ckpt")
    tested = trainer.test(module, EVEN, verbose=False)
    predicted = trainer.predict(module, [x for x, _ in EVEN])
    assert len(whole_graphs) == 3
    assert_alike(predicted.cat(), tested.cat("scores"))
    assert list(torch.load("model.ckpt")["state_dict"]) == list(Net().state_dict())
    assert_alike(pickle.loads(pickle.dumps(module)), module, tolerance=0)


class Recurrent(Net):
    truncated_bptt_steps = 2

    def __init__(self):
        super().__init__()
        self.cell = torch.nn.Linear(2, 16)

    def training_step(self, batch, batch_idx, hiddens):
        hiddens = (self.cell(batch[0]) + (0 if hiddens is None else hiddens)).tanh()
        self.log("loss", loss := torch.nn.functional.cross_entropy(self.head(hiddens), batch[1]))
        return {"loss": loss, "hiddens": hiddens}


def test_hiddens_take_one_graph_for_the_first_split_and_one_for_the_rest(whole_graphs):
    module, eager = Recurrent(), Recurrent()
    fit(module, EVEN, compile=True)
    fit(eager, EVEN, compile=False)
    assert len(whole_graphs) == 2
    assert_alike(module, eager, tolerance=0)


class Manual(Net):
    automatic_optimization = False

    def training_step(self, batch, batch_idx):
        optimizer = self.optimizers()
        optimizer.zero_grad()
        loss = self.loss(batch)
        self.log("loss", loss, on_epoch=True)
        self.manual_backward(loss)
        optimizer.step()
        self.log("number", loss.item() + self.global_step, on_epoch=True)


def test_a_step_that_breaks_the_graph_still_gives_the_same_numbers(graphs):
    module, eager = Manual(), Manual()
    _, run = fit(module, EVEN, compile=True)
    _, expected = fit(eager, EVEN, compile=False)
    assert 1 <= len(graphs) <= 3
    assert_alike(module, eager, tolerance=0)
    assert run.history == expected.history

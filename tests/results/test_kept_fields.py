"""`Trainer(keep_outputs=[...])`."""

from collections import namedtuple
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from toys import batches, loader, net, trainer


def test_a_model_output_is_kept_without_its_logits():
    from transformers.modeling_outputs import CausalLMOutputWithPast

    def step(self, batch):
        logits = self.layers(batch[0])
        return CausalLMOutputWithPast(self.loss(batch), logits, SimpleNamespace(keys=logits), (logits,))

    fitting = trainer(keep_outputs=["loss", "hidden_states"])
    result = fitting.fit(net(training_step=step), batches(3, 2)).last_epoch
    output = result.steps[0].output
    assert (type(output), list(output), output.logits) == (
        CausalLMOutputWithPast,
        ["loss", "hidden_states"],
        None,
    )
    assert result.cat("hidden_states.0").shape == (5, 1)
    assert fitting.last_batch.steps[0].output.logits.shape == (2, 1)
    with pytest.raises(ValueError, match=r"keep_outputs keeps only \['loss', 'hidden_states'\]"):
        result.cat("logits")


def test_kept_fields_may_be_nested_go_to_disk_and_keep_the_mean_right():
    Out = namedtuple("Out", "loss loss_weight parts logits")
    outputs = [Out(float(i), i, {"box": torch.full((999,), i), "mask": 1}, torch.ones(9)) for i in range(40)]
    model = net(predict_step=lambda self, batch: outputs[batch])
    result = trainer(keep_outputs=["parts.box"], output_memory=10_000).predict(model, range(40))
    assert result.cat("parts.box")[::999].tolist() == list(range(40))
    assert (result.steps[0].output.logits, list(result.steps[0]["parts"])) == (None, ["box"])
    assert result.mean("loss") == np.average(range(40), weights=range(40))


def with_predictions(self, batch):
    return {"loss": self.loss(batch), "preds": self.layers(batch[0])}


@pytest.mark.parametrize("sanity_steps", [0, 2])
def test_a_field_needs_to_be_in_only_one_stage(sanity_steps):
    model = net(
        training_step=lambda self, batch: {"loss": self.loss(batch)}, validation_step=with_predictions
    )
    fitting = trainer(keep_outputs=["preds"], num_sanity_val_steps=sanity_steps)
    assert fitting.fit(model, loader(), loader()).last_validation.cat("preds").shape == (20, 1)
    assert fitting.predict(model, loader()).cat().shape == (20, 1)

    fitting = trainer(keep_outputs=["pred"], num_sanity_val_steps=sanity_steps)
    with pytest.raises(ValueError, match=r"keep_outputs names 'pred'.*Did you mean 'preds'"):
        fitting.fit(model, loader(), loader())
    assert fitting.global_step == (0 if sanity_steps else 5)


def test_a_prediction_of_which_no_field_is_named_is_kept_whole():
    model = net(
        training_step=with_predictions,
        predict_step=lambda self, batch: {"ids": batch[1], "text": ["a"] * len(batch[1])},
    )
    fitting = trainer(keep_outputs=["preds"])
    fitting.fit(model, loader())
    assert list(fitting.predict(model, loader()).table()) == ["index", "ids", "text"]
    assert trainer(keep_outputs=["loss"]).predict(model, loader()).cat("text") == ["a"] * 20
    assert list(trainer(keep_outputs=["loss", "ids"]).predict(model, loader()).table()) == ["index", "ids"]


def test_reading_a_field_that_was_dropped_from_a_dict_names_keep_outputs():
    model = net(test_step=lambda self, batch: {"preds": batch[1]})
    with pytest.raises(KeyError, match=r"no 'preds': keep_outputs keeps only \['loss'\]"):
        trainer(keep_outputs=["loss"]).test(model, loader()).cat("preds")


def test_an_unknown_field_is_an_error_after_the_first_batch():
    fitting = trainer(keep_outputs=["loss", "logits"])
    with pytest.raises(ValueError, match=r"'logits'.*only the fields \['loss', 'preds'\]"):
        fitting.fit(net(training_step=with_predictions), loader())
    assert fitting.global_step == 0


@pytest.mark.parametrize("value", ["preds", [], [1], 3])
def test_keep_outputs_is_checked(value):
    with pytest.raises(ValueError, match="keep_outputs expected"):
        trainer(keep_outputs=value)

"""Combinations that a first reading of the loop does not suggest, and that real projects have."""

import multiprocessing
from collections.abc import MutableMapping
from types import SimpleNamespace

import psutil
import pytest
import torch
import torchmetrics
from torch import nn
from torch.utils.data import DataLoader
from toys import Net, Points, assert_close, assert_equal, batches, by_hand, listener, loader, net, trainer

import treadle
from treadle.callbacks import EarlyStopping


def test_a_layer_that_overrides_train_is_called_after_validation():
    class Adapter(nn.Identity):
        def train(self, mode=True):
            self.is_merged = not mode
            return super().train(mode)

    model = Net()
    model.adapter = Adapter()
    trainer().fit(model, loader(), loader())
    assert not model.adapter.is_merged


@pytest.mark.parametrize("hook", ["on_train_start", "on_train_epoch_start", "on_train_epoch_end"])
def test_fit_again_puts_back_a_rate_that_hooks_change(hook):
    def halve(self):
        self.optimizers().param_groups[0]["lr"] /= 2

    model, expected = net(**{hook: halve}), net(**{hook: halve})
    fitting = trainer(max_epochs=3, max_steps=7)
    fitting.fit(model, loader())
    fitting.max_steps = -1
    fitting.fit(model, loader())
    trainer(max_epochs=3).fit(expected, loader())
    assert_equal(model, expected)


def test_fit_again_keeps_a_rate_that_the_user_has_set():
    fitting, model = trainer(), Net()
    fitting.fit(model, loader())
    fitting.optimizers[0].param_groups[0]["lr"], fitting.max_epochs = 0.0, 2
    fitting.fit(model, loader())
    assert_equal(model, by_hand(Net(), loader()))


def test_a_second_trainer_can_run_the_module_from_a_hook():
    fitting = trainer(
        max_epochs=2, callbacks=[listener(on_train_epoch_end=lambda t: trainer().test(t.module, loader()))]
    )
    model = Net()
    assert [list(epoch) for epoch in fitting.fit(model, loader(), loader()).history] == [["val"]] * 2
    assert model.trainer is fitting


def test_another_module_starts_afresh_on_a_used_trainer():
    fitting = trainer(max_epochs=6, enable_checkpointing=True, callbacks=[EarlyStopping("val", patience=1)])
    first, second = (fitting.fit(Net(), loader(), loader()) for _ in range(2))
    assert (first.global_step, first.history) == (second.global_step, second.history)


def test_token_counts_given_to_log_weigh_the_splits():
    def step(self, batch, hiddens):
        tokens = batch[batch > 0]
        self.log("mean", tokens.mean(), batch_size=len(tokens))

    data = [torch.tensor([[1.0, 1, 1, 1], [2, 2, 2, 2]]), torch.tensor([[3.0, 3, 9, 0], [3, 3, 0, 0]])]
    result = trainer().validate(net(validation_step=step, truncated_bptt_steps=2), data)
    assert result.metrics["mean"] == pytest.approx(33 / 13)


def test_a_custom_splitter_that_passes_a_matrix_whole():
    def split(self, batch, size):
        return [(batch[0], part) for part in batch[1].split(size, dim=1)]

    step = lambda self, batch, hiddens: {"loss": batch[1].mean(), "hiddens": None}  # noqa: E731
    model = net(validation_step=step, tbptt_split_batch=split, truncated_bptt_steps=4)
    assert trainer().validate(model, [(torch.ones(1, 16), torch.arange(5.0).view(1, 5))]).mean("loss") == 2


def test_a_time_major_batch_has_its_size_second():
    model = net(validation_step=lambda self, batch, hiddens: None, truncated_bptt_steps=9, tbptt_time_dim=0)
    assert [step.batch_size for step in trainer().validate(model, [torch.ones(7, 2), torch.ones(3, 8)])] == [
        2,
        8,
    ]


def test_hiddens_that_cannot_be_detached_are_named():
    def step(self, batch, hiddens):
        return {"loss": (loss := self.loss(batch)), "hiddens": SimpleNamespace(h=loss)}

    with pytest.raises(TypeError, match=r"SimpleNamespace.*Detach them yourself"):
        trainer().fit(net(training_step=step), loader())


def test_an_abbreviated_argument_gets_a_warning():
    with pytest.warns(treadle.TreadleWarning, match="Did you mean 'optimizer_idx'"):
        trainer().fit(net(training_step=lambda self, batch, index, opt_idx=0: self.loss(batch)), loader())


def counting(fail_at=None):
    def step(self, batch, batch_idx):
        self.count.update(1)
        self.log("count", self.count)
        if batch_idx == self.fail_at:
            raise KeyError

    model = net(validation_step=step, fail_at=fail_at)
    model.count = torchmetrics.SumMetric()
    return model


def test_metrics_are_clean_after_an_exception_and_usable_after_inference_mode():
    model = counting(fail_at=3)
    with pytest.raises(KeyError):
        trainer().validate(model, loader())
    model.fail_at = None
    assert trainer().validate(model, loader()).metrics["count"] == 5
    assert trainer().fit(model, loader(), loader()).metrics["count"] == 5


def test_metrics_that_share_their_state_still_do_after_the_sanity_check():
    def step(self, batch):
        self.scores.update(batch[0][:, 0] > 0, batch[1][:, 0] > 0)
        self.log_dict(self.scores)

    def scores():
        return torchmetrics.MetricCollection(
            [torchmetrics.Precision("binary"), torchmetrics.Recall("binary")]
        )

    model, (inputs, targets) = net(validation_step=step), loader().dataset.tensors
    model.scores = scores()
    expected = {name: value.item() for name, value in scores()(inputs[:, 0] > 0, targets[:, 0] > 0).items()}
    assert (
        trainer(max_epochs=2, num_sanity_val_steps=2).fit(model, loader(), loader()).history
        == (expected,) * 2
    )


def test_an_optimizer_that_perturbs_through_data_gets_a_fresh_gradient():
    class Sharp(torch.optim.SGD):
        def step(self, closure):
            parameters = self.param_groups[0]["params"]
            for parameter in parameters:
                parameter.data += 0.5
            self.zero_grad()
            closure()
            for parameter in parameters:
                parameter.data -= 0.5
            super().step()

    model, expected = net(configure_optimizers=lambda self: Sharp(self.parameters(), lr=0.1)), Net()
    trainer().fit(model, batches(4))
    Sharp(expected.parameters(), lr=0.1).step(lambda: expected.loss(batches(4)[0]).backward())
    assert_equal(model, expected)


def test_a_lazy_layer_gets_the_plain_loops_weights():
    model, expected = Net(), Net()
    model.layers[0], expected.layers[0] = nn.LazyLinear(8), nn.LazyLinear(8)
    torch.manual_seed(1)
    trainer(num_sanity_val_steps=2).fit(model, loader(shuffle=True), loader())
    torch.manual_seed(1)
    assert_equal(model, by_hand(expected, loader(shuffle=True)))


def test_lowering_the_accumulation_within_a_window():
    def lower(trainer, outputs, batch, batch_idx):
        trainer.accumulate_grad_batches = 8 if batch_idx == 0 else 1

    model = Net()
    trainer(accumulate_grad_batches=8, callbacks=[listener(on_train_batch_end=lower)]).fit(
        model, batches(4, 4, 4)
    )
    assert_close(model, by_hand(Net(), batches(12)))


def test_max_steps_at_the_end_of_a_loader_whose_length_is_a_hint():
    data = DataLoader(loader().dataset, batch_sampler=[[0, 1], [2, 3]])
    run = trainer(max_epochs=-1, max_steps=4).fit(Net(), data, loader())
    assert (run.last_epoch.complete, [list(epoch) for epoch in run.history]) == (True, [["val"]] * 2)


def test_the_users_own_error_is_never_replaced():
    class Full(Points):
        def log_metrics(self, metrics, step=None):
            raise OSError("disk full")

    def step(self, batch):
        self.log("x", 1)
        if self.global_step:
            raise KeyError("mine")
        return Net.training_step(self, batch, 0)

    with pytest.raises(KeyError, match="disk full"):
        trainer(logger=Full()).fit(net(training_step=step), loader())
    model = net(
        train_dataloader=lambda self: self.datset,
        configure_optimizers=lambda self: self.trainer.estimated_stepping_batches,
    )
    with pytest.raises(AttributeError, match="datset"):
        trainer().fit(model)


def test_a_users_mapping_is_not_changed_by_being_split():
    class Bag(MutableMapping):
        def __init__(self):
            self.items_ = {"x": torch.ones(1, 4)}

        __getitem__ = lambda self, key: self.items_[key]  # noqa: E731
        __setitem__ = lambda self, key, value: self.items_.update({key: value})  # noqa: E731
        __delitem__ = lambda self, key: self.items_.pop(key)  # noqa: E731
        __iter__ = lambda self: iter(self.items_)  # noqa: E731
        __len__ = lambda self: len(self.items_)  # noqa: E731

    bag = Bag()
    assert (
        len(
            trainer().validate(
                net(validation_step=lambda self, b, hiddens: None, truncated_bptt_steps=2), [bag]
            )
        )
        == 2
    )
    assert bag["x"].shape == (1, 4)


def predicted(*outputs, **options):
    return trainer(**options).predict(
        net(predict_step=lambda self, index: outputs[index]), range(len(outputs))
    )


def test_odd_outputs():
    class Image(torch.Tensor):
        pass

    lock = multiprocessing.Lock()
    assert predicted(torch.ones(2).as_subclass(Image)).cat().tolist() == [1, 1]
    assert predicted(torch.eye(2).max(1)).cat("indices").tolist() == [0, 1]
    assert predicted(lock).steps[0].output is lock
    assert predicted(torch.ones(2), torch.ones(0)).mean() == 1
    assert predicted(torch.ones(2).bool(), torch.ones(1).bool()).padded(pad_value=-100).tolist() == [
        [[1, 1]],
        [[1, -100]],
    ]
    assert ["a" in step for step in predicted({"a": 1}, {"b": 2})] == [True, False]


def test_long_lists_count_against_the_budget():
    lists = [[0.5] * (1000 + length) for length in range(30)]
    result = predicted(*lists, output_memory=1000)
    assert ([step.output for step in result], len(result._store.layouts)) == (lists, 1)


def test_spilled_outputs_take_one_descriptor_however_many_blocks_are_read():
    result = predicted(*[torch.ones(2**20)] * 24, output_memory=0)
    before = psutil.Process().num_fds()
    outputs = [step.output for step in result]
    assert sum(output.sum() for output in outputs) == 24 * 2**20
    assert psutil.Process().num_fds() - before <= 1


def test_a_list_of_batches_beside_a_loader_is_a_loader():
    assert [step.dataloader_idx for step in trainer().validate(Net(), [loader(4), batches(2, 2)])] == [
        0,
        1,
        1,
    ]


@pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.Adam])
def test_an_optimizer_with_state_of_its_own_can_go_on(kind):
    def configure(self):
        optimizer = kind(self.parameters(), lr=0.1)
        optimizer.state["calls"] = torch.zeros(())
        return optimizer

    fitting, model = trainer(), net(configure_optimizers=configure)
    fitting.fit(model, loader())
    fitting.max_epochs = 2
    assert fitting.fit(model, loader()).global_step == 10

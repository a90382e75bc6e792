import pytest
import torch
from torch.optim import LBFGS, SGD
from torch.optim.lr_scheduler import ExponentialLR, ReduceLROnPlateau
from toys import Net, Points, assert_close, assert_equal, batches, by_hand, listener, loader, net, trainer

import treadle


def halves(self):
    return [SGD(self.layers[index].parameters(), lr=0.1) for index in (0, 3)]


def with_scheduler(make, **options):
    def configure(self):
        optimizer = SGD(self.parameters(), lr=1e-3)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": make(optimizer), **options}}

    return configure


@pytest.mark.parametrize("as_data", [list, iter])
@pytest.mark.parametrize(
    ("sizes", "count", "joined"), [((4,) * 5, 4, (16, 4)), ((8, 8, 2), 3, (18,)), ((1, 9, 3), 2, (10, 3))]
)
def test_accumulation_gives_the_large_batchs_gradient(sizes, count, joined, as_data):
    model = Net()
    run = trainer(accumulate_grad_batches=count).fit(model, as_data(batches(*sizes)))
    assert_close(model, by_hand(Net(), batches(*joined)))
    assert run.global_step == len(joined)
    assert run.last_epoch.steps[0].loss == Net().loss(batches(*sizes)[0])


@pytest.mark.parametrize("as_weight", [int, torch.tensor])
def test_loss_weight_counts_in_place_of_the_size(as_weight):
    def step(self, batch, batch_idx):
        used = (0, 1, 3)[batch_idx]
        return {"loss": self.loss([part[:used] for part in batch]), "loss_weight": as_weight(used)}

    model, data = net(training_step=step), batches(4, 4, 4)
    with pytest.warns(treadle.TreadleWarning, match="loss is nan"):
        run = trainer(accumulate_grad_batches=3).fit(model, data)
    joined = [torch.cat([data[1][part][:1], data[2][part][:3]]) for part in (0, 1)]
    assert_close(model, by_hand(Net(), [joined]))
    assert run.last_epoch.mean("loss") == pytest.approx(Net().loss(joined).item())


@pytest.mark.parametrize("own_backward", [False, True])
@pytest.mark.parametrize("shared", [False, True])
def test_with_accumulation_no_loss_leaks_into_another_optimizer(shared, own_backward):
    def owned(model):
        first, last = model.layers[0], model.layers[3]
        return [[first.weight, first.bias], [last.weight, last.bias] + [first.weight] * shared]

    def step(self, batch, optimizer_idx):
        return self.loss(batch) * (1, -3)[optimizer_idx]

    members = {"backward": lambda self, loss: loss.backward()} if own_backward else {}
    model = net(
        training_step=step, configure_optimizers=lambda self: [SGD(p, lr=0.1) for p in owned(self)], **members
    )
    expected, data = Net(), batches(4, 4)
    for one in (model, expected):
        one.layers[0].bias.requires_grad_(False)
    trainer(accumulate_grad_batches=2).fit(model, data)

    parameters = [[p for p in group if p.requires_grad] for group in owned(expected)]
    first = [torch.autograd.grad(step(expected, data[0], index), parameters[index]) for index in (0, 1)]
    for index in (0, 1):
        second = torch.autograd.grad(step(expected, data[1], index), parameters[index])
        for parameter, *gradients in zip(parameters[index], first[index], second, strict=True):
            parameter.data -= 0.1 * sum(gradients) / 2
    assert_close(model, expected)
    assert [p.requires_grad for p in model.parameters()] == [True, False, True, True]


def test_one_loss_steps_every_optimizer_and_is_clipped_as_a_whole():
    model, expected = net(configure_optimizers=halves), Net()
    run = trainer(gradient_clip_val=0.1).fit(model, loader())
    trainer(gradient_clip_val=0.1).fit(expected, loader())
    assert_equal(model, expected)
    assert (run.global_step, len(run.last_epoch)) == (5, 5)


def test_frequencies_give_each_optimizer_its_run_of_batches():
    def configure(self):
        return [{"optimizer": o, "frequency": n} for o, n in zip(halves(self), (2, 1), strict=True)]

    model = net(
        configure_optimizers=configure, training_step=lambda self, batch, optimizer_idx: self.loss(batch)
    )
    run = trainer().fit(model, loader())
    expected = Net()
    for batch, index in zip(loader(), (0, 0, 1, 0, 0), strict=True):
        by_hand(expected, [batch], halves(expected)[index])
    assert_equal(model, expected)
    assert [step.optimizer_idx for step in run.last_epoch] == [0, 0, 1, 0, 0]


def test_manual_mode():
    def step(self, batch):
        for optimizer in self.optimizers():
            assert isinstance(optimizer, SGD)
            with self.toggled_optimizer(optimizer):
                optimizer.zero_grad()
                self.manual_backward(self.loss(batch))
                self.clip_gradients(optimizer, 0.1)
                optimizer.step()
        return "anything"

    model, expected = (
        net(training_step=step, configure_optimizers=halves, automatic_optimization=False),
        Net(),
    )
    run = trainer().fit(model, loader())
    for batch in loader():
        for optimizer in halves(expected):
            expected.zero_grad()
            expected.loss(batch).backward()
            torch.nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], 0.1)
            optimizer.step()
    assert_equal(model, expected)
    assert (run.global_step, [step.output for step in run.last_epoch]) == (5, ["anything"] * 5)


def test_manual_fp16_scales_and_unscales():
    def step(self, batch):
        self.optimizers().zero_grad()
        self.manual_backward(self.loss(batch))
        self.clip_gradients(self.optimizers(), 0.1)
        self.optimizers().step()

    manual, automatic = net(training_step=step, automatic_optimization=False), Net()
    trainer(precision="16-mixed", max_epochs=3).fit(manual, loader())
    trainer(precision="16-mixed", max_epochs=3, gradient_clip_val=0.1).fit(automatic, loader())
    assert_equal(manual, automatic)
    assert not torch.equal(manual.layers[0].weight, Net().layers[0].weight)


def test_none_skips_the_update_and_the_scheduler():
    configure = with_scheduler(lambda optimizer: ExponentialLR(optimizer, 0.5), interval="step")
    model = net(
        training_step=lambda self, batch, index: None if index % 2 else self.loss(batch),
        configure_optimizers=configure,
    )
    fitting, expected = trainer(), Net()
    run = fitting.fit(model, loader())
    for count, batch in enumerate(list(loader())[::2]):
        by_hand(expected, [batch], SGD(expected.parameters(), lr=1e-3 * 0.5**count))
    assert_equal(model, expected)
    assert (run.global_step, [step.loss is None for step in run.last_epoch]) == (
        5,
        [False, True, False, True, False],
    )


def test_when_fp16_skips_an_update_the_scheduler_waits():
    configure = with_scheduler(lambda optimizer: ExponentialLR(optimizer, 0.5), interval="step")
    step = lambda self, batch, index: self.loss(batch) * (1e9 if index == 1 else 1e-3)  # noqa: E731
    fitting = trainer(precision="16-mixed")
    fitting.fit(net(training_step=step, configure_optimizers=configure), loader())
    assert (fitting.lr_scheduler_configs[0].scheduler.last_epoch, fitting.scaler.get_scale()) == (4, 2.0**15)


def test_lbfgs_is_collected_and_logged_once_per_batch():
    def step(self, batch):
        self.log("calls", 1, on_step=False, on_epoch=True, reduce_fx="sum")
        return self.loss(batch)

    model = net(training_step=step, configure_optimizers=lambda self: LBFGS(self.parameters(), max_iter=4))
    run = trainer().fit(model, loader())
    expected = Net()
    optimizer = LBFGS(expected.parameters(), max_iter=4)
    for batch in loader():

        def closure(batch=batch):
            optimizer.zero_grad()
            (loss := expected.loss(batch)).backward()
            return loss

        optimizer.step(closure)
    assert_equal(model, expected)
    assert (len(run.last_epoch), run.metrics["calls"]) == (5, 5)


@pytest.mark.parametrize(
    ("options", "count"), [({}, 4), ({"check_val_every_n_epoch": 2}, 2), ({"val_check_interval": 0.5}, 8)]
)
def test_a_plateau_scheduler_steps_once_per_fresh_value(options, count):
    seen, logger = [], Points()
    model = net(
        configure_optimizers=with_scheduler(ReduceLROnPlateau, monitor="val"),
        lr_scheduler_step=lambda self, scheduler, metric: seen.append(float(metric)),
    )
    trainer(max_epochs=4, logger=logger, num_sanity_val_steps=1, **options).fit(model, loader(16), loader())
    assert seen == [value for _, value in logger.of("val")]
    assert len(seen) == count


def test_a_monitor_that_is_never_logged_is_an_early_error():
    heard = listener()
    model = net(configure_optimizers=with_scheduler(ReduceLROnPlateau, monitor="vall"))
    with pytest.raises(treadle.MonitorError, match=r"Did you mean 'val'\? The logged names are \['val'\]"):
        trainer(max_epochs=9, callbacks=[heard]).fit(model, loader(), loader())
    assert heard.heard.count("on_train_epoch_start") == 1


def test_a_group_added_during_the_run_is_cleared_and_stepped():
    def add(self):
        if self.current_epoch == 1:
            self.zero_grad()
            self.optimizers().add_param_group({"params": self.layers[3].parameters()})

    model = net(configure_optimizers=lambda self: halves(self)[0], on_train_epoch_start=add)
    trainer(max_epochs=2).fit(model, loader())
    expected = Net()
    assert_equal(model, by_hand(by_hand(expected, loader(), halves(expected)[0]), loader()))


def test_reentrant_checkpointing_with_an_optimizer_for_each_loss():
    def fitted(call):
        def training_step(self, batch, optimizer_idx):
            return (call(self.layers[3], self.layers[0](batch[0])) - optimizer_idx).square().mean()

        def configure(self):
            return [torch.optim.SGD(self.layers[index].parameters(), lr=0.1) for index in (0, 3)]

        model = net(training_step=training_step, configure_optimizers=configure)
        trainer(accumulate_grad_batches=2).fit(model, loader())
        return model

    recomputed = fitted(lambda layer, x: torch.utils.checkpoint.checkpoint(layer, x, use_reentrant=True))
    assert_equal(recomputed, fitted(lambda layer, x: layer(x)))


@pytest.mark.parametrize("stage", ["training_step", "validation_step"])
def test_weights_that_a_step_swaps_are_seen_under_autocast(stage):
    seen = []

    def step(self, batch, batch_idx):
        with torch.no_grad():
            own = self.layers(batch[0])
            self.layers[3].bias.data.add_(64)
            seen.append((self.layers(batch[0]) - own).mean().item())
            self.layers[3].bias.data.sub_(64)
        return self.loss(batch)

    trainer(precision="bf16-mixed").fit(net(**{stage: step}), batches(4), batches(4))
    assert seen == [pytest.approx(64, abs=1)]


@pytest.mark.parametrize(
    "options", [{}, {"accumulate_grad_batches": 2, "gradient_clip_val": 1.0}, {"precision": "16-mixed"}]
)
def test_without_an_optimizer_the_steps_run_and_the_fit_resumes(options):
    model, first = net(configure_optimizers=lambda self: None), trainer(**options)
    with pytest.warns(treadle.TreadleWarning, match="updates no weights"):
        steps = first.fit(model, loader()).global_step
        first.save_checkpoint("run.ckpt")
        run = trainer(max_epochs=2, **options).fit(model, loader(), ckpt_path="run.ckpt")
    assert (len(run.last_epoch), run.global_step) == (5, 2 * steps)
    assert_equal(model, Net())

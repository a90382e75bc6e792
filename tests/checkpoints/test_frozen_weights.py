import pytest
import torch
from toys import Net, assert_equal, listener, loader, net, trainer

import treadle
from treadle.callbacks import EMAWeightAveraging, ModelCheckpoint

BASE = ["layers.0.weight", "layers.0.bias"]
HEAD = ["layers.3.weight", "layers.3.bias"]


class Tuned(Net):
    def __init__(self, dropout=0.5):
        super().__init__(dropout)
        self.layers[0].requires_grad_(False)


def fit(model, *callbacks, ckpt_path=None, save_frozen=False, **options):
    callbacks = [ModelCheckpoint(save_frozen=save_frozen), *callbacks]
    fitter = trainer(callbacks=callbacks, enable_checkpointing=True, **{"max_epochs": 2} | options)
    return fitter.fit(model, loader(shuffle=True), ckpt_path=ckpt_path)


def saved_names(run):
    return list(torch.load(run.last_checkpoint)["state_dict"])


@pytest.mark.parametrize(
    ("precision", "callbacks"),
    [
        ("32-true", list),
        ("bf16-true", list),
        ("64-true", list),
        ("32-true", lambda: [EMAWeightAveraging(decay=0.5)]),
    ],
)
def test_a_run_without_its_frozen_weights_resumes_exactly_and_loads(precision, callbacks):
    whole = Tuned()
    fit(whole, *callbacks(), precision=precision, default_root_dir="whole", save_frozen=True)
    assert saved_names(fit(Tuned(), *callbacks(), precision=precision, max_steps=7)) == HEAD
    resumed = Tuned()
    run = fit(resumed, *callbacks(), precision=precision, ckpt_path="last")
    assert saved_names(run) == HEAD
    assert_equal(resumed, whole)
    scores = [
        trainer(precision=precision).test(model, loader(), path).metrics
        for model, path in [(whole, None), (Tuned(), run.last_checkpoint), (resumed, run.last_checkpoint)]
    ]
    assert scores[0] == scores[1] == scores[2]
    loaded = Tuned.load_from_checkpoint(run.last_checkpoint)
    assert_equal(loaded.to(whole.dtype).float(), whole.float())


def test_other_frozen_weights_are_refused():
    class Other(Tuned):
        def __init__(self):
            super().__init__()
            self.layers[0].weight.data[3, 2] += 1e-6

    path = fit(Tuned()).last_checkpoint
    loads = [
        lambda: Other.load_from_checkpoint(path, strict=False),
        lambda: fit(Other(), ckpt_path=path),
        lambda: trainer().test(Other(), loader(), path),
    ]
    for load in loads:
        with pytest.raises(treadle.CheckpointError, match=r"layers\.0\.weight differ .* same pretrained"):
            load()


def test_a_weight_that_trained_and_was_then_frozen_is_saved_also_by_later_fits():
    model = Net()
    freeze = listener(on_train_epoch_end=lambda _: model.layers[0].requires_grad_(False))
    run = fit(model, freeze)
    assert saved_names(run) == saved_names(fit(model)) == BASE + HEAD
    assert saved_names(fit(Tuned(), ckpt_path=run.last_checkpoint, max_epochs=3)) == BASE + HEAD


def test_a_frozen_weight_that_a_hook_updates_is_saved():
    model = Tuned()
    run = fit(model, listener(on_after_update=lambda _: model.layers[0].bias.data.mul_(0.9)))
    assert saved_names(run) == ["layers.0.bias", *HEAD]


def test_a_weight_that_no_optimizer_has_is_left_out_and_one_that_has_yet_to_train_is_not():
    model = net(configure_optimizers=lambda self: torch.optim.SGD(self.layers[3].parameters(), lr=0))
    assert saved_names(fit(model)) == HEAD

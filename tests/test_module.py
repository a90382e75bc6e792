import copy
import pickle
import subprocess
import sys

import pytest
import torch
from toys import Net, Points, assert_equal, by_hand, dataset, listener, loader, trainer

import treadle


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda module: pickle.loads(pickle.dumps(module))])
def test_a_module_can_be_copied_during_and_after_a_run(duplicate):
    copies, model = [], Net()
    heard = listener(on_train_epoch_end=lambda trainer: copies.append(duplicate(trainer.module)))
    trainer(callbacks=[heard]).fit(model, loader())
    for made in (*copies, duplicate(model)):
        assert_equal(made, model)
        trainer().fit(made, loader())
        assert_equal(made, by_hand(Net(), loader(), epochs=2))


def test_a_step_can_be_called_by_hand():
    with pytest.warns(treadle.TreadleWarning, match="no Trainer is running"):
        assert Net().validation_step(next(iter(loader())), 0) > 0


def test_a_datamodule_from_datasets_serves_every_entry_point():
    data = treadle.DataModule.from_datasets(
        dataset(8), [dataset(4), dataset(2)], dataset(6), dataset(5), batch_size=2
    )
    running, model = trainer(), Net()
    assert running.fit(model, data).global_step == 4
    assert (len(running.validate()), len(running.test()), len(running.predict().cat())) == (3, 3, 5)


def test_from_datasets_gives_the_constructor_the_loader_options_that_it_takes():
    class Sized(treadle.DataModule):
        def __init__(self, batch_size, note):
            self.given = batch_size, note

    class Open(treadle.DataModule):
        def __init__(self, **options):
            self.given = options

    assert Sized.from_datasets(dataset(8), batch_size=4, note="a").given == (4, "a")
    assert Open.from_datasets(dataset(8), batch_size=4).given == {"batch_size": 4, "num_workers": 0}


def test_from_datasets_makes_a_loader_of_each_dataset_at_any_depth():
    data = treadle.DataModule.from_datasets({"a": [dataset(8), dataset(4)], "b": dataset(2)}, batch_size=2)
    loaders = data.train_dataloader()
    assert [len(one) for one in (*loaders["a"], loaders["b"])] == [4, 2, 1]


def test_the_modules_callbacks_replace_the_trainers_of_the_same_type():
    own = treadle.callbacks.EarlyStopping("val", patience=9)
    model = Net()
    model.configure_callbacks = lambda: own
    running = trainer(callbacks=[treadle.callbacks.EarlyStopping("other")])
    running.fit(model, loader(), loader())
    assert running.callbacks == [own]


def test_torchs_switches_hold_for_the_run_alone():
    def switches():
        return (
            torch.are_deterministic_algorithms_enabled(),
            torch.is_anomaly_enabled(),
            torch.backends.cudnn.benchmark,
        )

    seen = []
    heard = listener(on_train_start=lambda _: seen.append(switches()))
    trainer(deterministic=True, detect_anomaly=True, callbacks=[heard]).fit(Net(), loader())
    trainer(benchmark=True, callbacks=[heard]).fit(Net(), loader())
    assert [*seen, switches()] == [(True, True, False), (False, False, True), (False, False, False)]


def test_importing_treadle_brings_in_no_optional_weight():
    heavy = [
        "fsspec",
        "rich",
        "tensorboard",
        "jsonargparse",
        "torch._dynamo",
        "torch.distributed.fsdp",
        "torchmetrics",
    ]
    code = (
        f"import sys; from treadle import Trainer; print([name for name in {heavy} if name in sys.modules])"
    )
    assert (
        subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
        == "[]\n"
    )


def test_what_hooks_can_read_of_the_trainer():
    seen = []

    def read(trainer, *_):
        seen.append(
            (trainer.is_last_batch, trainer.batches_done, trainer.last_batch_size, trainer.last_batch_indices)
        )

    data, options = (loader(6), loader(12)), {"limit_val_batches": 2, "num_sanity_val_steps": None}
    running = trainer(logger=Points(), callbacks=[listener(on_train_batch_end=read)], **options)
    run = running.fit(Net(), *data)
    assert seen == [(False, 1, 4, [0, 1, 2, 3]), (True, 2, 2, [4, 5])]
    assert (running.train_dataloader, running.val_dataloaders) == data
    assert (running.num_training_batches, running.num_val_batches, running.estimated_stepping_batches) == (
        2,
        [2],
        2,
    )
    assert (running.limit_train_batches, running.limit_val_batches, running.num_sanity_val_steps) == (
        1.0,
        2,
        2,
    )
    assert running.logged_metrics == {"val": run.metrics["val"]}
    with pytest.raises(AttributeError, match="Pass it to the constructor"):
        running.limit_val_batches = 1


def test_freeze_and_unfreeze():
    model = Net()
    assert model.freeze() is model
    assert not (model.training or any(parameter.requires_grad for parameter in model.parameters()))
    assert model.unfreeze() is model
    assert model.training
    assert all(parameter.requires_grad for parameter in model.parameters())

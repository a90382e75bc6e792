"""The steps get the samples that the user's loaders would give a plain loop."""

import pytest
import torch
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    RandomSampler,
    Sampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)
from toys import listener, net, trainer


def recorder(**members):
    """A module that notes its training batches in `.seen` and its validation batches in `.validated`."""

    def training_step(self, batch):
        self.seen.append(batch.tolist())

    def validation_step(self, batch):
        self.validated.append(batch.tolist())

    return net(seen=[], validated=[], training_step=training_step, validation_step=validation_step, **members)


def seen_with_a_resume(make_model, stop_at, **options):
    first, second = make_model(), make_model()
    stopped = trainer(max_steps=stop_at, **options)
    stopped.fit(first)
    stopped.save_checkpoint("stop.ckpt")
    trainer(**options).fit(second, ckpt_path="stop.ckpt")
    return first.seen + second.seen


SAMPLES = torch.arange(20)
SHUFFLED = {
    "shuffle": lambda: DataLoader(SAMPLES, 2, shuffle=True),
    "weighted": lambda: DataLoader(SAMPLES, 2, sampler=WeightedRandomSampler([1] * 20, 20)),
    "batch sampler": lambda: DataLoader(
        SAMPLES, batch_sampler=BatchSampler(RandomSampler(SAMPLES), 2, False)
    ),
    "sampler of batches": lambda: DataLoader(
        SAMPLES, None, sampler=BatchSampler(RandomSampler(SAMPLES), 2, False)
    ),
}


@pytest.mark.parametrize("kind", SHUFFLED)
def test_every_epoch_is_shuffled_as_in_a_plain_loop(kind):
    model, data = recorder(), SHUFFLED[kind]()
    torch.manual_seed(1)
    expected = [batch.tolist() for _ in range(3) for batch in data]
    torch.manual_seed(1)
    trainer(max_epochs=3).fit(model, data)
    assert model.seen == expected


@pytest.mark.parametrize("kind", SHUFFLED)
def test_overfitting_repeats_the_same_whole_batches(kind):
    model = recorder()
    trainer(max_epochs=3, overfit_batches=2).fit(model, SHUFFLED[kind]())
    assert model.seen == model.seen[:2] * 3
    assert torch.tensor(model.seen).shape == (6, 2)


def test_overfitting_keeps_to_the_samplers_part_of_the_dataset():
    model = recorder()
    train, val = (DataLoader(SAMPLES, 2, sampler=SubsetRandomSampler(part)) for part in ([9, 8, 7], [15, 16]))
    trainer(max_epochs=2, overfit_batches=1).fit(model, train, val)
    assert model.seen == [model.seen[0]] * 2
    assert set(model.seen[0]) < {7, 8, 9}
    assert set(model.validated[0]) == {15, 16}


def test_an_endless_random_stream_is_not_reseeded_by_validation():
    def endless():
        while True:
            yield torch.randint(1000, (2,))

    model = recorder()
    torch.manual_seed(1)
    expected = [torch.randint(1000, (2,)).tolist() for _ in range(9)]
    torch.manual_seed(1)
    trainer(max_epochs=3, limit_train_batches=3, limit_val_batches=2).fit(model, endless(), endless())
    assert model.seen == expected
    assert len(set(map(tuple, model.validated))) == 6


@pytest.mark.parametrize(("validate_every", "made_in"), [(2, [1, 3, 5]), (3, [2, 5])])
def test_validation_data_is_reloaded_though_not_every_epoch_validates(validate_every, made_in):
    model = recorder(val_dataloader=lambda self: [torch.tensor([self.current_epoch])])
    options = {"reload_dataloaders_every_n_epochs": 2, "check_val_every_n_epoch": validate_every}
    trainer(max_epochs=6, **options).fit(model, [SAMPLES])
    assert model.validated[1:] == [[epoch] for epoch in made_in[1:]]


@pytest.mark.parametrize("stop_at", [3, 4, 6])
def test_a_resume_keeps_the_schedule_of_reloads(stop_at):
    def make_model():
        return recorder(train_dataloader=lambda self: [torch.tensor([self.current_epoch])] * 2)

    seen = seen_with_a_resume(make_model, stop_at, max_epochs=7, reload_dataloaders_every_n_epochs=3)
    assert seen == [[epoch // 3 * 3] for epoch in range(7) for _ in range(2)]


@pytest.mark.parametrize("stop_at", [4, 6])
def test_a_resume_keeps_the_samplers_epoch_and_drop_last_and_skips_only_once(stop_at):
    class Rotating(Sampler):
        def set_epoch(self, epoch):
            self.epoch = epoch

        def __len__(self):
            return 7

        def __iter__(self):
            return iter(SAMPLES[:7].roll(self.epoch).tolist())

    def make_model():
        return recorder(train_dataloader=lambda _: DataLoader(SAMPLES, 2, sampler=Rotating(), drop_last=True))

    expected = [pair for epoch in range(4) for pair in SAMPLES[:7].roll(epoch)[:6].view(3, 2).tolist()]
    assert seen_with_a_resume(make_model, stop_at, max_epochs=4) == expected


def test_a_stream_of_unknown_length_resumes_up_to_max_steps():
    class Stream:
        def __iter__(self):
            return iter(SAMPLES[:6].view(3, 2))

    stop = listener(on_train_batch_end=lambda fitter, *_: fitter.global_step == 2 and fitter.terminate())
    first, second, stopped = recorder(), recorder(), trainer(max_epochs=-1, max_steps=7, callbacks=[stop])
    stopped.fit(first, Stream())
    stopped.save_checkpoint("stop.ckpt")
    trainer(max_epochs=-1, max_steps=7).fit(second, Stream(), ckpt_path="stop.ckpt")
    assert first.seen + second.seen == ([[0, 1], [2, 3], [4, 5]] * 3)[:7]

import gc
import tracemalloc

import numpy as np
import psutil
import pytest
import torch
from toys import listener, net, trainer

from treadle.results import store

MB = 2**20


def resident():
    gc.collect()
    return psutil.Process().memory_info().rss


def rows(self, batch, batch_idx):
    return {"loss": self.layers[3].bias.sum(), "row": torch.full((1000,), batch_idx)}


def test_only_the_row_of_a_huge_tensor_is_kept_and_the_heap_stays_flat():
    model = net(predict_step=lambda self, batch: torch.ones(4096, 1024)[0])
    before = resident()
    result = trainer().predict(model, range(600))
    assert resident() - before < 500 * MB  # A few freed temporaries stay in the heap; all would be 9,600 MB.
    assert result.steps[0].output.untyped_storage().nbytes() == 4096
    assert result.cat().sum() == 600 * 1024


def test_past_the_budget_outputs_go_to_disk():
    model = net(predict_step=lambda self, batch: torch.full((MB // 4,), float(batch)))
    before = resident()
    result = trainer(output_memory=8 * MB).predict(model, range(400))
    assert resident() - before < 150 * MB
    assert [step.output[-1] for step in result] == list(range(400))


@pytest.mark.parametrize("reader", ["training_epoch_end", "on_epoch_result", "keep_outputs"])
def test_a_declared_reader_gets_everything(reader):
    model = net(
        training_step=rows, **{reader: lambda self, result: None} if reader == "training_epoch_end" else {}
    )
    options = {"on_epoch_result": {"callbacks": [listener()]}, "keep_outputs": {"keep_outputs": True}}.get(
        reader, {}
    )
    result = trainer(output_memory=20_000, **options).fit(model, range(50)).last_epoch
    assert result.stack("row")[:, 0].tolist() == list(range(50))


@pytest.mark.parametrize("options", [{"output_memory": 20_000}, {"keep_outputs": False}])
def test_with_no_reader_only_scalars_stay_and_nothing_is_silently_partial(options, capsys):
    seen = []
    hook = lambda self, *_: seen.append(int(self.trainer.last_batch.steps[0]["row"][0]))  # noqa: E731
    result = (
        trainer(max_epochs=2, **options)
        .fit(net(training_step=rows, on_train_batch_end=hook), range(50))
        .last_epoch
    )
    assert (len(result.stack("loss")), seen) == (50, list(range(50)) * 2)
    assert result.steps[0].loss is not None
    for read in (lambda: result.cat("row"), lambda: result.steps[0].output, lambda: result.steps[0]["row"]):
        with pytest.raises(RuntimeError, match="keep_outputs=True"):
            read()
    assert capsys.readouterr().err.count("only their scalars are kept") == ("output_memory" in options)


def test_a_step_that_returns_only_a_loss_costs_under_100_bytes():
    loss, steps = torch.ones(()), 10_000
    evaluating, model = trainer(), net(validation_step=lambda self, batch: loss)
    tracemalloc.start()
    result = evaluating.validate(model, range(steps))
    in_python = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    in_blocks = sum(block.nbytes for block in result._store.state_dict()["scalars"])
    assert (in_python + in_blocks) / steps < 100


def detections(index):
    sizes = torch.randint(4, (16,), generator=torch.Generator().manual_seed(index)).tolist()
    return {
        "loss": torch.tensor(float(index), requires_grad=True),
        "parts": {"box": torch.tensor(2.0), "pair": (torch.tensor(1.0), torch.ones(index))},
        "images": [{"boxes": torch.full((size, 4), index), "scores": np.ones(size)} for size in sizes],
        "by_id": {f"id {index}": [1] * (index % 7)},
    }


@pytest.mark.parametrize("keep", [False, True])
def test_outputs_of_ever_new_shapes_need_no_more_layouts(keep):
    model = net(training_step=lambda self, batch: detections(batch))
    result = trainer(keep_outputs=keep, output_memory=50_000).fit(model, range(900)).last_epoch
    assert result._rows["layout"][500:].max() == result._rows["layout"][500]
    assert result.stack("loss").tolist() == list(range(900))
    assert (result.mean("parts.box"), result.mean("parts.pair.0")) == (2, 1)
    for index in range(0, 900, 99) if keep else ():
        torch.testing.assert_close(result.steps[index].output, detections(index), rtol=0, atol=0)


@pytest.mark.cuda
def test_ragged_outputs_are_copied_without_waiting_for_the_gpu(monkeypatch):
    def step(self, batch):
        torch.cuda.set_sync_debug_mode("error")
        return [torch.full((size, 4), batch, device=self.device) for size in (batch % 5, 2)]

    monkeypatch.setattr(store, "MOST_SLOTS", 0)
    model = net(predict_step=step, on_predict_batch_end=lambda *_: torch.cuda.set_sync_debug_mode("default"))
    boxes = trainer(accelerator="gpu").predict(model, range(50)).cat()
    assert [box.tolist() for box in boxes] == [[[i] * 4] * size for i in range(50) for size in (i % 5, 2)]

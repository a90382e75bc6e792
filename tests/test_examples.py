"""Each example, briefly, from its own YAML file."""

import re
import runpy
import sys
from pathlib import Path
from pydoc_data.topics import topics

import pytest
import torch

import treadle
from treadle.config import main

EXAMPLES = Path(__file__).parent.parent / "examples"


@pytest.fixture(autouse=True)
def _own_imports(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))


@pytest.fixture
def fit(capsys):
    def run(example, *options):
        main(["fit", "--config", str(EXAMPLES / example / "config.yaml"), *options])
        return capsys.readouterr().out

    return run


def number_after(words, text):
    return float(re.search(rf"{words}\D*(\d+(\.\d+)?)", text)[1])


def test_digits_reaches_97_percent_and_its_checkpoint_is_enough_to_test(fit, capsys):
    assert number_after("Accuracy on held-out images", fit("digits")) >= 97
    main(["test", "--ckpt_path", "treadle_logs/version_0/checkpoints/last.ckpt"])
    assert number_after("test/accuracy", capsys.readouterr().out) >= 0.96


def test_char_lm_learns_and_reads_a_windows_file_as_the_plain_one(fit):
    text = "Größe: the quick brown fox\njumps over the lazy dog.\n" * 40
    Path("plain.txt").write_bytes(text.encode())
    Path("windows.txt").write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    small = ["--data.length=24", "--model.split_length=10", "--model.width=32", "--trainer.max_epochs=4"]
    plain, windows = (
        fit("char_lm", f"--data.path={name}", *small).partition("Perplexity")[2]
        for name in ("plain.txt", "windows.txt")
    )
    assert plain == windows
    assert number_after("held-out text", plain) < number_after("by chance", plain) / 10
    assert "quick" in plain


def test_char_lm_runs_on_its_default_text(fit):
    assert "Sample:" in fit("char_lm", "--trainer.fast_dev_run=true")


def test_gan_draws_closer_to_digits_than_noise_and_logs_images(fit):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    out = fit("gan", "--trainer.max_epochs=8")
    assert number_after("nearest real digit", out) < 0.8 * number_after("for noise", out)
    events = EventAccumulator("treadle_logs/version_0", size_guidance={"images": 0}).Reload()
    assert [(image.width, image.height) for image in events.Images("digits")] == [(80, 80)] * 8
    assert len(events.Scalars("loss/generator")) == len(events.Scalars("loss/discriminator")) == 8


@pytest.fixture
def tiny_gpt2():
    """A config that names a small, untrained GPT-2 in a folder."""
    from transformers import GPT2Config, GPT2LMHeadModel, GPT2Tokenizer

    tokenizer = GPT2Tokenizer().train_new_from_iterator([topics["types"]], vocab_size=300)
    tokenizer.save_pretrained("tiny")
    torch.manual_seed(0)
    config = GPT2Config(vocab_size=len(tokenizer), n_positions=256, n_embd=16, n_layer=1, n_head=2)
    GPT2LMHeadModel(config).save_pretrained("tiny")
    Path("text.txt").write_text(topics["types"], "utf-8")
    settings = ["model.name: tiny", "data.path: text.txt", "data.held_out: 8", "optimizer.lr: 1e-2"]
    Path("tiny.yaml").write_text("\n".join(settings))
    return "tiny.yaml"


def test_finetune_ends_on_the_same_loss_after_an_interruption(tiny_gpt2, capsys):
    runpy.run_path(str(EXAMPLES / "finetune/interrupt.py"))["main"]([tiny_gpt2])
    out = capsys.readouterr().out
    assert "Interrupted. " in out
    straight = number_after("Without a stop", out)
    assert number_after("Interrupted and resumed", out) == straight < number_after("Loss before", out)


def test_finetune_saves_only_the_adapter_and_ends_in_a_folder_that_peft_loads(tiny_gpt2):
    from peft import AutoPeftModelForCausalLM

    experiment = treadle.load_config([EXAMPLES / "finetune/config.yaml", tiny_gpt2], {"data.path": None})
    run = experiment.fit()
    assert all("lora_" in name for name in torch.load(run.last_checkpoint)["state_dict"])
    loaded = AutoPeftModelForCausalLM.from_pretrained(f"{experiment.trainer.log_dir}/adapter")
    tokens = torch.arange(9)[None]
    logits = loaded(tokens).logits
    assert torch.equal(logits, experiment.model.network.eval()(tokens).logits)
    with loaded.disable_adapter():
        assert not torch.equal(logits, loaded(tokens).logits)


def test_finetune_weighs_accumulated_batches_by_their_tokens(tiny_gpt2):
    def weights(batch_size, accumulate):
        overrides = {
            "data.batch_size": batch_size,
            "data.max_tokens": 256,
            "optimizer": {"class_path": "SGD", "lr": 1.0},
            "lr_scheduler": None,
            "ckpt_path": None,
            "trainer": {"max_steps": 1, "accumulate_grad_batches": accumulate, "val_every_n_steps": None},
        }
        experiment = treadle.load_config([EXAMPLES / "finetune/config.yaml", tiny_gpt2], overrides)
        for layer in experiment.model.modules():
            if isinstance(layer, torch.nn.Dropout):
                layer.p = 0.0
        experiment.fit()
        return experiment.model.state_dict()

    torch.testing.assert_close(weights(batch_size=2, accumulate=4), weights(batch_size=8, accumulate=1))


def test_search_prunes_some_trials(monkeypatch, capsys):
    words = ["--config", EXAMPLES / "search/config.yaml", "--experiment", EXAMPLES / "digits/config.yaml"]
    monkeypatch.setattr(sys, "argv", ["search.py", *map(str, words), "--trials=4", "--epochs=2"])
    runpy.run_path(str(EXAMPLES / "search/search.py"), run_name="__main__")
    out = capsys.readouterr().out
    assert 1 <= number_after("Pruned", out) <= 2
    assert number_after("Best val/loss", out) < 0.5

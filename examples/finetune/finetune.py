"""Fine-tuning a pretrained Hugging Face language model on paragraphs of unequal length."""

import math
import re
from dataclasses import dataclass
from pathlib import Path
from pydoc_data.topics import topics

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer

import treadle

PADDING = -100  # The label that the model's loss ignores.


@dataclass
class Output:
    loss: Tensor
    loss_weight: Tensor
    """The number of predicted tokens, so that each counts the same in an update and in a mean."""


class LanguageModel(treadle.Module):
    """A causal language model.

    Args:
        name: Its name on the Hugging Face Hub, or a folder.
    """

    def __init__(self, name: str) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.network = AutoModelForCausalLM.from_pretrained(name).train()  # It arrives in evaluation mode.

    def score(self, tokens: Tensor) -> Output:
        present = tokens != PADDING
        loss = self.network(input_ids=tokens * present, attention_mask=present, labels=tokens).loss
        return Output(loss, loss_weight=present[:, 1:].sum())

    def training_step(self, tokens: Tensor) -> Output:
        output = self.score(tokens)
        self.log("train/loss", output.loss, prog_bar=True)
        return output

    def validation_step(self, tokens: Tensor) -> Output:
        return self.score(tokens)

    def validation_epoch_end(self, result: treadle.EpochResult[Output]) -> None:
        self.log("val/loss", result.mean("loss"), prog_bar=True)

    def on_fit_end(self) -> None:
        if (loss := self.trainer.callback_metrics.get("val/loss")) is not None:
            self.print(f"Loss on held-out text: {loss:.4f} (perplexity {math.exp(loss):.1f})")


class Paragraphs(treadle.DataModule):
    """The paragraphs of a text, of which the last tenth is held out.

    Args:
        tokenizer: Its name on the Hugging Face Hub, or a folder.
        path: A UTF-8 text file. By default, the help texts that come with Python.
        max_tokens: Longer paragraphs are cut to this.
    """

    def __init__(
        self, tokenizer: str, path: Path | None = None, max_tokens: int = 64, batch_size: int = 4
    ) -> None:
        super().__init__()
        text = path.read_text("utf-8-sig") if path else "\n\n".join(topics.values())
        words = [paragraph.split() for paragraph in re.split(r"\n\s*\n", text)]
        # Drop duplicates, or a paragraph could be in both the training and the held-out set.
        paragraphs = list(dict.fromkeys(" ".join(paragraph) for paragraph in words if len(paragraph) > 3))
        if len(paragraphs) < 10:
            raise SystemExit(f"{path} has {len(paragraphs)} paragraphs. It needs ten, between empty lines.")
        encoded = AutoTokenizer.from_pretrained(tokenizer)(paragraphs, truncation=True, max_length=max_tokens)
        tokens = [torch.tensor(ids) for ids in encoded["input_ids"]]
        cut = len(tokens) * 9 // 10
        self.train, self.val, self.batch_size = tokens[:cut], tokens[cut:], batch_size

    def train_dataloader(self) -> DataLoader:
        return DataLoader(self.train, self.batch_size, shuffle=True, collate_fn=pad)

    def val_dataloader(self) -> DataLoader:
        return DataLoader(self.val, self.batch_size, collate_fn=pad)


def pad(paragraphs: list[Tensor]) -> Tensor:
    return pad_sequence(paragraphs, batch_first=True, padding_value=PADDING)

"""A character-level LSTM, trained by truncated backpropagation through time."""

import math
from dataclasses import dataclass
from pathlib import Path
from pydoc_data.topics import topics

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

import treadle

Batch = tuple[Tensor, Tensor]
State = tuple[Tensor, Tensor]


@dataclass
class Output:
    loss: Tensor
    hiddens: State


def python_help() -> str:
    """The help texts that come with Python, without their tables and underlines."""
    lines = "\n".join(topics.values()).splitlines()
    return "\n".join(line.strip() for line in lines if not line.strip().startswith(tuple("+|-=*")))


class Text(treadle.DataModule):
    """A text as passages of equal length. The last tenth of them is held out.

    Args:
        path: A UTF-8 text file. By default, the help texts that come with Python.
        length: The characters in a passage.
    """

    def __init__(self, path: Path | None = None, length: int = 256, batch_size: int = 16) -> None:
        super().__init__()
        text = path.read_text("utf-8-sig") if path else python_help()
        if len(text) <= 10 * length:
            raise SystemExit(
                f"{path} has {len(text)} characters, too few for ten passages. Lower data.length."
            )
        self.alphabet = sorted(set(text))
        code_of = {character: code for code, character in enumerate(self.alphabet)}
        passages = torch.tensor([code_of[character] for character in text]).unfold(0, length + 1, length)
        self.train, self.val = passages.tensor_split([len(passages) * 9 // 10])
        self.batch_size = batch_size

    def train_dataloader(self) -> DataLoader:
        return DataLoader(TensorDataset(self.train[:, :-1], self.train[:, 1:]), self.batch_size, shuffle=True)

    def val_dataloader(self) -> DataLoader:
        return DataLoader(TensorDataset(self.val[:, :-1], self.val[:, 1:]), self.batch_size)


class CharLM(treadle.Module):
    """Predicts each character from those before it.

    Args:
        width: The size of the LSTM's state.
        split_length: The characters through which a gradient flows back.
    """

    def __init__(self, width: int = 128, split_length: int = 32) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.truncated_bptt_steps = split_length
        self.lstm = nn.LSTM(32, width, batch_first=True)

    def setup(self, stage: str) -> None:
        if not hasattr(self, "alphabet"):  # These layers' sizes depend on the text.
            self.alphabet = self.trainer.datamodule.alphabet
            self.embedding = nn.Embedding(len(self.alphabet), self.lstm.input_size)
            self.head = nn.Linear(self.lstm.hidden_size, len(self.alphabet))

    def forward(self, codes: Tensor, state: State | None) -> tuple[Tensor, State]:
        features, state = self.lstm(self.embedding(codes), state)
        return self.head(features), state

    def score(self, split: Batch, state: State | None) -> Output:
        codes, following = split
        logits, state = self(codes, state)
        return Output(nn.functional.cross_entropy(logits.flatten(0, 1), following.flatten()), state)

    def training_step(self, split: Batch, hiddens: State | None) -> Output:
        output = self.score(split, hiddens)
        self.log("train/loss", output.loss, prog_bar=True)
        return output

    def validation_step(self, split: Batch, hiddens: State | None) -> Output:
        return self.score(split, hiddens)

    def validation_epoch_end(self, result: treadle.EpochResult[Output]) -> None:
        self.log("val/perplexity", math.exp(result.mean("loss")), prog_bar=True)

    def on_train_end(self) -> None:
        if (perplexity := self.trainer.callback_metrics.get("val/perplexity")) is not None:
            self.print(f"Perplexity on held-out text: {perplexity:.2f} (by chance: {len(self.alphabet)})")
            self.print(f"Sample:\n{self.sample(300)}")

    @torch.no_grad()
    def sample(self, length: int, temperature: float = 0.6) -> str:
        code, state, text = torch.zeros(1, 1, dtype=torch.long, device=self.device), None, ""
        for _ in range(length):
            logits, state = self(code, state)
            code = torch.multinomial((logits[0] / temperature).softmax(-1), 1)
            text += self.alphabet[code.item()]
        return "".join(character for character in text if character.isprintable() or character == "\n")

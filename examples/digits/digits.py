"""A classifier for scikit-learn's handwritten digits."""

from dataclasses import dataclass

import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset, random_split

import treadle

Batch = tuple[Tensor, Tensor]


@dataclass
class Output:
    loss: Tensor
    correct: Tensor


class Classifier(treadle.Module):
    """A small convolutional network.

    Args:
        width: The channels of the first convolution.
        dropout: The share of features that is dropped before the last layer.
    """

    def __init__(self, width: int = 32, dropout: float = 0.2) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.layers = nn.Sequential(
            nn.Conv2d(1, width, 3, padding=1),
            nn.ReLU(),
            nn.Conv2d(width, 2 * width, 3, stride=2, padding=1),
            nn.ReLU(),
            nn.Flatten(),
            nn.Dropout(dropout),
            nn.Linear(2 * width * 4 * 4, 10),
        )

    def score(self, batch: Batch) -> Output:
        images, labels = batch
        logits = self.layers(images)
        return Output(nn.functional.cross_entropy(logits, labels), logits.argmax(1) == labels)

    def training_step(self, batch: Batch) -> Output:
        output = self.score(batch)
        self.log("train/loss", output.loss, prog_bar=True)
        return output

    def validation_step(self, batch: Batch) -> Output:
        return self.score(batch)

    def validation_epoch_end(self, result: treadle.EpochResult[Output]) -> None:
        self.log("val/loss", result.mean("loss"))
        self.log("val/accuracy", result.cat("correct").double().mean(), prog_bar=True)

    def test_step(self, batch: Batch) -> None:
        self.log("test/accuracy", self.score(batch).correct.double().mean())

    def predict_step(self, batch: Batch) -> Tensor:
        return self.layers(batch[0]).argmax(1)

    def on_fit_end(self) -> None:
        if (accuracy := self.trainer.callback_metrics.get("val/accuracy")) is not None:
            self.print(f"Accuracy on held-out images: {accuracy:.1%}")


class Digits(treadle.DataModule):
    """1,797 images of 8 by 8 pixels, of which 300 are for validation and 300 for testing."""

    def __init__(self, batch_size: int = 32) -> None:
        super().__init__()
        self.batch_size = batch_size

    def setup(self, stage: str) -> None:
        digits = load_digits()
        images = torch.tensor(digits.images, dtype=torch.float32).unsqueeze(1) / 16
        dataset = TensorDataset(images, torch.tensor(digits.target))
        same_every_time = torch.Generator().manual_seed(0)
        self.train, self.val, self.test = random_split(dataset, [1197, 300, 300], same_every_time)

    def train_dataloader(self) -> DataLoader:
        return DataLoader(self.train, self.batch_size, shuffle=True)

    def val_dataloader(self) -> DataLoader:
        return DataLoader(self.val, batch_size=128)

    def test_dataloader(self) -> DataLoader:
        return DataLoader(self.test, batch_size=128)

    def predict_dataloader(self) -> DataLoader:
        return self.test_dataloader()

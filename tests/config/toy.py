"""A user's project, which the tests copy into a folder of its own."""

import enum
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from datetime import timedelta
from pathlib import Path
from types import ModuleType
from typing import Any, Literal, NamedTuple, NotRequired, TypedDict

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import treadle


@dataclass
class Prediction:
    value: torch.Tensor
    first_input: torch.Tensor


class Line(treadle.Module):
    """A small regression.

    Args:
        width: The size of the hidden layer.
    """

    def __init__(self, width: int = 4, inputs: int = 3, note: str = "plain", fail: bool = False):
        super().__init__()
        if fail:
            raise ValueError("the model's own complaint")
        self.width, self.note = width, note
        self.layers = nn.Sequential(nn.Linear(inputs, width), nn.Dropout(0.2), nn.Linear(width, 1))

    def loss(self, batch):
        return nn.functional.mse_loss(self.layers(batch[0]), batch[1])

    def training_step(self, batch):
        return self.loss(batch)

    def validation_step(self, batch):
        self.log("val/loss", self.loss(batch))

    def test_step(self, batch):
        self.log("test/loss", self.loss(batch))

    def predict_step(self, batch):
        return Prediction(self.layers(batch[0]), batch[0][:, 0])


class Wide(Line):
    def __init__(self, factor: int = 2, **kwargs):
        kwargs.setdefault("width", 8)
        super().__init__(**kwargs)


class Scaled(Line):
    def __init__(self, scale: float = 1.0, label: str = ""):
        super().__init__()
        self.save_hyperparameters()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)

    def test_step(self, batch):
        self.log("scale", self.hparams.scale)


class Points(treadle.DataModule):
    def __init__(self, inputs: int = 3, batch_size: int = 4):
        super().__init__()
        self.batch_size = batch_size
        x = torch.randn(10, inputs)
        self.points = TensorDataset(x, x.sum(1, keepdim=True))

    def train_dataloader(self):
        return DataLoader(self.points, self.batch_size, shuffle=True)

    def val_dataloader(self):
        return DataLoader(self.points, self.batch_size)

    test_dataloader = predict_dataloader = val_dataloader


class Colour(enum.Enum):
    RED = "r"
    BLUE = "b"


@dataclass
class Shape:
    depth: int = 1
    name: str = "net"
    sizes: list[int] = field(default_factory=list)


class Size(NamedTuple):
    height: int
    unit: str = "px"


class Entry(TypedDict):
    count: int
    label: NotRequired[str]


class Typed(treadle.Module):
    """Keeps what it is given."""

    def __init__(
        self,
        rate: float = 0.5,
        count: int = 0,
        text: str = "",
        maybe: str | None = "set",
        flag: bool = True,
        amount: int | float = 0,
        mode: Literal["no", "mean", 16] = "mean",
        path: Path | None = None,
        colour: Colour = Colour.RED,
        span: timedelta | None = None,
        pair: tuple[int, float] = (0, 0.0),
        labels: list[str] | None = None,
        table: dict[int, str] | None = None,
        size: Size | None = None,
        entry: Entry | None = None,
        anything: Any = None,
        untyped="en",
        shape: Shape = Shape(depth=5),  # noqa: B008
        layer: nn.Module = nn.Dropout(p=0.1, inplace=True),  # noqa: B008
        layers: dict[str, list[nn.Module]] | None = None,
        function: Callable[[torch.Tensor], torch.Tensor] | None = None,
        kind: type[nn.Module] = nn.ReLU,
        library: ModuleType | None = None,
        dtype: torch.dtype = torch.float32,
        optimizer: Callable[[Iterable], torch.optim.Optimizer] = torch.optim.SGD,
    ):
        super().__init__()
        self.given = dict(locals())


class Needy(treadle.Module):
    def __init__(self, size: int, **rest):
        super().__init__()
        self.rest = rest


class Tagged(torch.optim.SGD):
    def __init__(self, *args, tag: str = "", **kwargs):
        super().__init__(*args, **kwargs)
        self.tag = tag


def make_layer(size: int) -> nn.Module:
    return nn.Linear(size, size)


def mark(trainer, module):
    module.note = "marked"

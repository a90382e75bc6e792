"""The whole models that `models.py` trains, each with its data and its loss."""

import io
import random
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, Dataset


def classify(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1])


def predict_next_token(model, batch):
    return F.cross_entropy(model(batch[:, :-1]).flatten(0, 1), batch[:, 1:].flatten())


@dataclass(frozen=True)
class Workload:
    """`loader(n)` gives `n` batches, and `turn` steps take about half a second on two cores."""

    model: Callable[[], nn.Module]
    loader: Callable[[int], DataLoader]
    turn: int
    loss: Callable = classify
    is_compute_bound: bool = True


# Data.


class Repeated(Dataset):
    """A few samples in turn, so that a long run needs no more memory than a short one."""

    def __init__(self, samples, length, transform=None):
        self.samples, self.length, self.transform = samples, length, transform

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        sample = self.samples[index % len(self.samples)]
        return self.transform(sample) if self.transform else sample


def batches_of(batch_size, make_sample, transform=None, collate=None):
    def loader(batches):
        samples = [make_sample() for _ in range(4 * batch_size)]
        dataset = Repeated(samples, batches * batch_size, transform)
        return DataLoader(dataset, batch_size, shuffle=True, collate_fn=collate)

    return loader


def image(size):
    return torch.randn(3, size, size), random.randrange(10)


def image_and_mask(size):
    return torch.randn(3, size, size), torch.randint(4, (size, size))


def tokens(vocabulary, length):
    return torch.randint(vocabulary, (length + 1,))


def cut_to_any_length(samples):
    return torch.stack(samples)[:, : random.randint(32, len(samples[0]))]


def photograph():
    """A JPEG file of ImageNet's usual size, with smooth shapes and some grain, and its label."""
    from PIL import Image

    shapes = Image.fromarray(np.random.randint(32, 224, (12, 16, 3), np.uint8)).resize((500, 375))
    pixels = np.asarray(shapes) + np.random.randint(0, 24, (375, 500, 3), np.uint8)
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "JPEG", quality=90)
    return file.getvalue(), random.randrange(10)


def decode_and_augment(sample):
    from PIL import Image, ImageEnhance, ImageOps

    picture = Image.open(io.BytesIO(sample[0])).convert("RGB")
    side = random.randint(200, picture.height)
    left, top = random.randint(0, picture.width - side), random.randint(0, picture.height - side)
    picture = picture.resize((64, 64), Image.Resampling.BICUBIC, (left, top, left + side, top + side))
    if random.random() < 0.5:
        picture = ImageOps.mirror(picture)
    for enhancer in (ImageEnhance.Brightness, ImageEnhance.Contrast, ImageEnhance.Color):
        picture = enhancer(picture).enhance(random.uniform(0.6, 1.4))
    return torch.from_numpy(np.array(picture)).permute(2, 0, 1) / 127.5 - 1, sample[1]


# Models.


def convolution(before, after, kernel=3, stride=1, groups=1, activation=nn.ReLU):
    layer = nn.Conv2d(before, after, kernel, stride, kernel // 2, groups=groups, bias=False)
    return nn.Sequential(layer, nn.BatchNorm2d(after), activation())


def classifier(layers, channels):
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, 10))


class Residual(nn.Module):
    def __init__(self, *layers, shortcut=None):
        super().__init__()
        self.body, self.shortcut = nn.Sequential(*layers), shortcut or nn.Identity()

    def forward(self, inputs):
        return self.body(inputs) + self.shortcut(inputs)


def resnet():
    """ResNet-18."""
    layers, before = [convolution(3, 64, 7, 2), nn.MaxPool2d(3, 2, 1)], 64
    for after in (64, 64, 128, 128, 256, 256, 512, 512):
        stride = after // before
        body = convolution(before, after, 3, stride), convolution(after, after, activation=nn.Identity)
        shortcut = convolution(before, after, 1, stride, activation=nn.Identity) if stride > 1 else None
        layers += [Residual(*body, shortcut=shortcut), nn.ReLU()]
        before = after
    return classifier(layers, before)


def cnn(widths):
    layers = []
    for before, after in zip((3, *widths), widths, strict=False):
        layers += [convolution(before, after), nn.MaxPool2d(2)]
    return classifier(layers, widths[-1])


def mobilenet():
    """MobileNetV2."""
    layers, before = [convolution(3, 32, 3, 2, activation=nn.ReLU6)], 32
    stages = (16, 1, 1), (24, 2, 2), (32, 3, 2), (64, 4, 2), (96, 3, 1), (160, 3, 2), (320, 1, 1)
    for after, blocks, first_stride in stages:
        for stride in [first_stride] + [1] * (blocks - 1):
            wide = before if after == 16 else 6 * before
            block = [] if wide == before else [convolution(before, wide, 1, activation=nn.ReLU6)]
            block += [
                convolution(wide, wide, 3, stride, groups=wide, activation=nn.ReLU6),
                convolution(wide, after, 1, activation=nn.Identity),
            ]
            layers.append(Residual(*block) if before == after else nn.Sequential(*block))
            before = after
    return classifier([*layers, convolution(before, 1280, 1, activation=nn.ReLU6)], 1280)


class UNet(nn.Module):
    def __init__(self, widths=(16, 32, 64, 128)):
        super().__init__()

        def block(before, after):
            return nn.Sequential(convolution(before, after), convolution(after, after))

        narrow, wide = widths[-2::-1], widths[:0:-1]
        self.down = nn.ModuleList(map(block, (3, *widths), widths))
        self.enlarge = nn.ModuleList(map(partial(nn.ConvTranspose2d, kernel_size=2, stride=2), wide, narrow))
        self.up = nn.ModuleList(map(block, wide, narrow))
        self.head = nn.Conv2d(widths[0], 4, 1)

    def forward(self, features):
        skipped = []
        for block in self.down[:-1]:
            skipped.append(block(features))
            features = F.max_pool2d(skipped[-1], 2)
        features = self.down[-1](features)
        for enlarge, block in zip(self.enlarge, self.up, strict=True):
            features = block(torch.cat([enlarge(features), skipped.pop()], 1))
        return self.head(features)


class GPT(nn.Module):
    def __init__(self, vocabulary=20_000, width=192, depth=4, longest=256):
        super().__init__()
        self.words, self.positions = nn.Embedding(vocabulary, width), nn.Embedding(longest, width)
        layer = nn.TransformerEncoderLayer(
            width, 6, 4 * width, dropout=0, activation="gelu", batch_first=True, norm_first=True
        )
        self.body = nn.TransformerEncoder(layer, depth, nn.LayerNorm(width), enable_nested_tensor=False)
        self.head = nn.Linear(width, vocabulary, bias=False)

    def forward(self, words):
        length = words.size(1)
        mask = nn.Transformer.generate_square_subsequent_mask(length)
        return self.head(self.body(self.words(words) + self.positions.weight[:length], mask, is_causal=True))


def distilgpt2():
    """Hugging Face's model with distilgpt2's shape. Random weights take as long, and need no download."""
    from transformers import GPT2Config, GPT2LMHeadModel

    return GPT2LMHeadModel(GPT2Config(n_layer=6, use_cache=False))


class LSTM(nn.Module):
    """The medium language model for the Penn Treebank."""

    def __init__(self, vocabulary=10_000, width=650):
        super().__init__()
        self.words, self.head = nn.Embedding(vocabulary, width), nn.Linear(width, vocabulary)
        self.body = nn.LSTM(width, width, 2, batch_first=True)

    def forward(self, words):
        return self.head(self.body(self.words(words))[0])


def recommender(rows=300_000, width=64, fields=16):
    head = nn.Linear(fields * width, 256), nn.ReLU(), nn.Linear(256, 10)
    return nn.Sequential(nn.Embedding(rows, width), nn.Flatten(), *head)


WORKLOADS = {
    "resnet": Workload(resnet, batches_of(32, partial(image, 96)), 1),
    "cnn": Workload(partial(cnn, (32, 64, 128, 256)), batches_of(64, partial(image, 64)), 2),
    "mobilenet": Workload(mobilenet, batches_of(32, partial(image, 96)), 2),
    "unet": Workload(UNet, batches_of(8, partial(image_and_mask, 128)), 2),
    "gpt": Workload(GPT, batches_of(16, partial(tokens, 20_000, 128)), 2, predict_next_token),
    "gpt-varying": Workload(
        GPT, batches_of(8, partial(tokens, 20_000, 256), collate=cut_to_any_length), 2, predict_next_token
    ),
    "distilgpt2": Workload(
        distilgpt2,
        batches_of(4, partial(tokens, 50_257, 127)),
        1,
        lambda model, batch: model(batch, labels=batch).loss,
    ),
    "lstm": Workload(LSTM, batches_of(20, partial(tokens, 10_000, 35)), 1, predict_next_token),
    "embeddings": Workload(
        recommender,
        batches_of(512, lambda: (tokens(300_000, 15), random.randrange(10))),
        3,
        is_compute_bound=False,
    ),
    "jpeg": Workload(
        partial(cnn, (8, 16, 32)), batches_of(64, photograph, decode_and_augment), 3, is_compute_bound=False
    ),
}

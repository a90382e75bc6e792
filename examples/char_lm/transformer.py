"""A character-level transformer that trains alike on one process, under DDP or FSDP, and on a mesh."""

import math

import torch
from torch import Tensor, nn
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import treadle

# Each rank along "tensor" computes some of the attention heads, and a part of the feed-forward layer.
PLAN = {
    "query": ColwiseParallel(),
    "key": ColwiseParallel(),
    "value": ColwiseParallel(),
    "mix": RowwiseParallel(),
    "up": ColwiseParallel(),
    "down": RowwiseParallel(),
}


class Block(nn.Module):
    def __init__(self, width: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.head_size = width // heads
        self.attention_norm = nn.LayerNorm(width)
        self.query, self.key, self.value, self.mix = (nn.Linear(width, width, bias=False) for _ in range(4))
        self.feed_forward_norm = nn.LayerNorm(width)
        self.up = nn.Linear(width, 4 * width)
        self.down = nn.Linear(4 * width, width)
        self.dropout = nn.Dropout(dropout)

    def attend(self, features: Tensor) -> Tensor:
        # The number of heads is left open, since under tensor parallelism a rank has only some of them.
        query, key, value = (
            layer(features).unflatten(-1, (-1, self.head_size)).transpose(1, 2)
            for layer in (self.query, self.key, self.value)
        )
        heads = nn.functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        return self.mix(heads.transpose(1, 2).flatten(2))

    def forward(self, features: Tensor) -> Tensor:
        features = features + self.dropout(self.attend(self.attention_norm(features)))
        hidden = nn.functional.gelu(self.up(self.feed_forward_norm(features)))
        return features + self.dropout(self.down(hidden))


class CharTransformer(treadle.Module):
    """Predicts each character from those before it.

    Args:
        width: The size of each position's features.
        heads: The attention heads in a block. The mesh's "tensor" size must divide it.
        depth: The number of blocks.
        max_length: The most characters in a passage.
        max_codes: The most different characters in the text.
    """

    def __init__(
        self,
        width: int = 64,
        heads: int = 4,
        depth: int = 2,
        dropout: float = 0.0,
        max_length: int = 64,
        max_codes: int = 256,
    ) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.embedding = nn.Embedding(max_codes, width)
        self.positions = nn.Embedding(max_length, width)
        self.blocks = nn.ModuleList(Block(width, heads, dropout) for _ in range(depth))
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, max_codes)
        self.is_split = False

    def setup(self, stage: str) -> None:
        text = self.trainer.datamodule
        needed = {"max_codes": len(text.alphabet), "max_length": text.train.size(1) - 1}
        for name, least in needed.items():
            if self.hparams[name] < least:
                raise SystemExit(f"This text needs --model.{name} {least}.")

    def configure_model(self) -> None:
        """Apply the tensor-parallel plan, once. Treadle then shards the blocks if it is asked to."""
        mesh = self.device_mesh
        if self.is_split or mesh is None or "tensor" not in mesh.mesh_dim_names:
            return
        if self.hparams.heads % mesh["tensor"].size():
            raise SystemExit(f"{mesh['tensor'].size()} ranks cannot share {self.hparams.heads} heads evenly.")
        for block in self.blocks:
            parallelize_module(block, mesh["tensor"], PLAN)
        self.is_split = True

    def forward(self, codes: Tensor) -> Tensor:
        features = self.embedding(codes) + self.positions(torch.arange(codes.size(1), device=codes.device))
        for block in self.blocks:
            features = block(features)
        return self.head(self.norm(features))

    def loss(self, batch: tuple[Tensor, Tensor]) -> Tensor:
        codes, following = batch
        return nn.functional.cross_entropy(self(codes).flatten(0, 1), following.flatten())

    def training_step(self, batch: tuple[Tensor, Tensor]) -> Tensor:
        loss = self.loss(batch)
        self.log("train/loss", loss, prog_bar=True)
        return loss

    def validation_step(self, batch: tuple[Tensor, Tensor]) -> None:
        self.log("val/loss", self.loss(batch), prog_bar=True)

    def on_train_end(self) -> None:
        if (loss := self.trainer.callback_metrics.get("val/loss")) is not None:
            self.print(f"Perplexity on held-out text: {math.exp(loss):.2f}")

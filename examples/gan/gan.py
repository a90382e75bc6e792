"""A GAN that draws handwritten digits: two optimizers, and one training step that serves both."""

import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.utils.data import DataLoader

import treadle

DISCRIMINATOR, GENERATOR = 0, 1


def network(inputs: int, width: int, outputs: int) -> nn.Sequential:
    hidden = [nn.Linear(inputs, width), nn.LeakyReLU(0.2), nn.Linear(width, width), nn.LeakyReLU(0.2)]
    return nn.Sequential(*hidden, nn.Linear(width, outputs))


class GAN(treadle.Module):
    """A generator and a discriminator of 8 by 8 images.

    Args:
        noise: The size of the generator's input.
        width: The size of both networks' hidden layers.
        lr: Both optimizers' learning rate.
    """

    def __init__(self, noise: int = 16, width: int = 128, lr: float = 2e-3, batch_size: int = 64) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.generator = nn.Sequential(network(noise, width, 64), nn.Sigmoid())
        self.discriminator = network(64, width, 1)
        self.register_buffer("preview_noise", torch.randn(256, noise))
        self.images = torch.tensor(load_digits().data, dtype=torch.float32) / 16

    def train_dataloader(self) -> DataLoader:
        return DataLoader(self.images, self.hparams.batch_size, shuffle=True)

    def configure_optimizers(self) -> list[torch.optim.Optimizer]:
        networks = [self.discriminator, self.generator]
        return [torch.optim.Adam(net.parameters(), self.hparams.lr, betas=(0.5, 0.999)) for net in networks]

    def training_step(self, real: Tensor, optimizer_idx: int) -> Tensor:
        # No detach is needed: a loss reaches only the parameters of its own optimizer.
        fake = self.generator(torch.randn(len(real), self.hparams.noise, device=self.device))
        softplus = nn.functional.softplus
        if optimizer_idx == GENERATOR:
            return softplus(-self.discriminator(fake)).mean()
        return softplus(-self.discriminator(real)).mean() + softplus(self.discriminator(fake)).mean()

    @torch.no_grad()
    def training_epoch_end(self, result: treadle.EpochResult[Tensor]) -> None:
        self.log("loss/discriminator", result.select(optimizer_idx=DISCRIMINATOR).mean(), prog_bar=True)
        self.log("loss/generator", result.select(optimizer_idx=GENERATOR).mean(), prog_bar=True)

        fake = self.generator(self.preview_noise).cpu()
        self.log("distance", torch.cdist(fake, self.images).min(1).values.mean(), prog_bar=True)
        if isinstance(self.logger, treadle.loggers.TensorBoardLogger):
            tiles = nn.functional.pad(fake[:64].view(8, 8, 8, 8), (1, 1, 1, 1))
            sheet = tiles.transpose(1, 2).reshape(1, 80, 80)
            self.logger.experiment.add_image("digits", sheet, self.global_step)

    def on_fit_end(self) -> None:
        if "distance" in (metrics := self.trainer.callback_metrics):
            noise = torch.cdist(torch.rand(256, 64), self.images).min(1).values.mean()
            self.print(
                f"Losses: discriminator {metrics['loss/discriminator']:.3f}, "
                f"generator {metrics['loss/generator']:.3f}\n"
                f"Distance to the nearest real digit: {metrics['distance']:.2f} (for noise: {noise:.2f})\n"
                f"To see the images: tensorboard --logdir {self.trainer.log_dir}"
            )

"""A Hydra application on Treadle's own classes, which it imports only after Hydra has changed folder."""

from pathlib import Path

import hydra
import torch


@hydra.main(version_base="1.3", config_path="conf", config_name="ported")
def main(config):
    import treadle

    class Line(treadle.Module):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(1, 1)

        def training_step(self, batch):
            return self.layer(batch).sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=config.lr)

    trainer = treadle.Trainer(accelerator="cpu", devices=2, max_epochs=1)
    trainer.logger.log_hyperparams({"lr": config.lr})
    trainer.fit(Line(), torch.utils.data.DataLoader(torch.ones(4, 1)))
    Path(f"rank{trainer.global_rank}").write_text(hydra.utils.get_original_cwd())


if __name__ == "__main__":
    main()

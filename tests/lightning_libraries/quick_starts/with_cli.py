"""A LightningCLI script, with a linked argument and the CLI's own hooks."""

import torch
from lightning.pytorch.cli import LightningCLI
from regression import Points, Regression


class CLI(LightningCLI):
    def add_arguments_to_parser(self, parser):
        parser.link_arguments("data.batch_size", "model.width")

    def after_fit(self):
        torch.save({"weights": self.model.state_dict(), "steps": self.trainer.global_step}, "outcome.pt")

    def after_predict(self):
        outcome = {"weights": self.model.state_dict(), "predictions": self.trainer.predict_loop.predictions}
        torch.save(outcome, "outcome.pt")


if __name__ == "__main__":
    CLI(Regression, Points)

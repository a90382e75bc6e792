"""A Hydra application. It names Lightning only in its config, and Hydra changes its working folder."""

import hydra
import torch
from hydra.utils import get_class, get_method, instantiate
from omegaconf import OmegaConf


@hydra.main(version_base="1.3", config_path="conf", config_name="train")
def main(config):
    get_method("lightning.seed_everything")(config.seed)
    model, data, trainer = (instantiate(config[name]) for name in ("model", "data", "trainer"))
    trainer.logger.log_hyperparams(OmegaConf.to_container(config.model))
    trainer.fit(model, datamodule=data)
    outcome = {"weights": model.state_dict(), "scores": trainer.test(datamodule=data, ckpt_path="best")}
    best = get_class(config.model._target_).load_from_checkpoint(trainer.checkpoint_callback.best_model_path)
    outcome["predictions"] = trainer.predict(best, datamodule=data)
    if trainer.is_global_zero:
        torch.save(outcome, "outcome.pt")


if __name__ == "__main__":
    main()

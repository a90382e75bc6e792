seed: 0
model: {_target_: regression.Regression, width: 8, lr: 0.01}
data: {_target_: regression.Points, batch_size: "${model.width}"}
trainer:
  _target_: lightning.pytorch.trainer.Trainer
  _convert_: all
  accelerator: cpu
  devices: 1
  max_epochs: 3
  default_root_dir: ${hydra:runtime.output_dir}
  logger: {_target_: lightning.pytorch.loggers.CSVLogger, save_dir: "${hydra:runtime.output_dir}"}
  callbacks:
    - {_target_: lightning.pytorch.callbacks.ModelCheckpoint, monitor: val_loss, save_last: true}
    - {_target_: lightning.pytorch.callbacks.RichProgressBar}
hydra:
  job: {chdir: true}
  run: {dir: outputs}
  sweep: {dir: outputs}

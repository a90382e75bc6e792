seed_everything: 0
data: {batch_size: 16}
optimizer: {class_path: AdamW, init_args: {lr: 0.02}}
lr_scheduler: {class_path: StepLR, init_args: {step_size: 1, gamma: 0.5}}
trainer:
  accelerator: cpu
  max_epochs: 3
  logger: {class_path: CSVLogger, init_args: {save_dir: logs}}
  callbacks:
    - {class_path: EarlyStopping, init_args: {monitor: val_loss}}
    - {class_path: ModelCheckpoint, init_args: {dirpath: checkpoints, save_last: true}}

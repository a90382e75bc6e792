# treadle fit --config examples/digits/config.yaml
seed_everything: 7

model:
  class_path: digits.Classifier
  init_args:
    width: 32
    dropout: 0.2

data:
  class_path: digits.Digits
  init_args:
    batch_size: 32

optimizer:
  class_path: AdamW
  init_args:
    lr: 5e-3

lr_scheduler:
  class_path: CosineAnnealingLR
  init_args:
    T_max: ${trainer.max_epochs}

trainer:
  max_epochs: 15
  callbacks:
    - class_path: ModelCheckpoint
      init_args:
        monitor: val/loss

# treadle fit --config examples/gan/config.yaml
seed_everything: 7

model:
  class_path: gan.GAN
  init_args:
    noise: 16
    width: 128
    lr: 2e-3
    batch_size: 64

trainer:
  max_epochs: 100

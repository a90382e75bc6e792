# treadle fit --config examples/char_lm/config.yaml [--data.path book.txt]
seed_everything: 7

model:
  class_path: char_lm.CharLM
  init_args:
    width: 128
    split_length: 32

data:
  class_path: char_lm.Text
  init_args:
    length: 256
    batch_size: 16

optimizer:
  class_path: AdamW
  init_args:
    lr: 1e-2

trainer:
  max_epochs: 3
  gradient_clip_val: 1.0

# treadle fit --config examples/char_lm/transformer.yaml
#
# The batch size is each data-parallel rank's. These train on the same batches of 32, to the same result:
#   DDP:    --data.batch_size 16 --trainer.devices 2
#   FSDP:   --data.batch_size 16 --trainer.devices 2 --trainer.strategy fsdp
#   A mesh: --data.batch_size 16 --trainer.mesh "{shard: 2, tensor: 2}"
seed_everything: 7

model:
  class_path: transformer.CharTransformer
  init_args:
    width: 64
    heads: 4
    depth: 2

data:
  class_path: char_lm.Text
  init_args:
    length: 64
    batch_size: 32

optimizer:
  class_path: AdamW
  init_args:
    lr: 1e-2

trainer:
  max_epochs: 2
  gradient_clip_val: 1.0

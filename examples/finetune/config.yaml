# treadle fit --config examples/finetune/config.yaml [--data.path book.txt]
# Stop it with Ctrl+C at any time. The same command goes on from there.
seed_everything: 7
ckpt_path: last

model:
  class_path: finetune.LanguageModel
  init_args:
    name: distilbert/distilgpt2

data:
  class_path: finetune.Paragraphs
  init_args:
    tokenizer: ${model.init_args.name}
    max_tokens: 64
    batch_size: 2

optimizer:
  class_path: AdamW
  init_args:
    lr: 2e-3

lr_scheduler:
  class_path: OneCycleLR
  init_args:
    max_lr: ${optimizer.init_args.lr}
    total_steps: ${trainer.max_steps}
    pct_start: 0.25  # The warm-up.
    anneal_strategy: linear
    cycle_momentum: false
  interval: step

trainer:
  default_root_dir: treadle_logs/finetune
  max_steps: 16
  accumulate_grad_batches: 4
  gradient_clip_val: 1.0
  val_every_n_steps: 8
  num_sanity_val_steps: 0
  log_every_n_steps: 1
  callbacks:
    - class_path: ModelCheckpoint
      init_args:
        monitor: val/loss
        save_frozen: false  # Checkpoints hold the adapter, and not the pretrained weights.

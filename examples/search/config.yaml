# python examples/search/search.py --config examples/search/config.yaml
experiment: examples/digits/config.yaml
monitor: val/loss
trials: 12
epochs: 5
space:
  optimizer.lr: [1e-4, 1e-1]
  optimizer.weight_decay: [1e-4, 1.0]
  model.dropout: [0.02, 0.6]

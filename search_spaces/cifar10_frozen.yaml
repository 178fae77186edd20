# Corrupted CIFAR-10 on a frozen DINOv2-S, sized for a GPU.
data:
  source: corrupted-cifar10
model:
  backbone: auto
  input_size: 224
proxy:
  guard: false  # The shortcut is there by construction.
  scored_on: one_fold
  cv_folds: 3
train:
  epochs: 4
  lr: {low: 8e-4, high: 4e-3, log: true}
  weight_decay: {low: 0.03, high: 3, log: true}
methods:
  erm:
  meta_mixup:
    train: {epochs: 1}
    gamma: {low: 0.7, high: 0.95}
    zeta: {low: 0.1, high: 3, log: true}
  selecmix:
    auxiliary: proxy
    pool: auto
    negatives: {low: 0.3, high: 0.7}
  logit_adjust:
    eta: {low: 0.95, high: 1.2}
matrix:
  data.bias_ratio: [0.95, 0.98, 0.99, 0.995]
search:
  trials: 4

# Corrupted CIFAR-10 with the meta-learning paper's network, an ImageNet ResNet-18 trained whole. Sized for a GPU.
data:
  source: corrupted-cifar10
  bias_ratio: 0.99
model:
  backbone: resnet18.a1_in1k
  pretrained: true
  input_size: 128
proxy:
  guard: false  # The shortcut is there by construction.
  scored_on: one_fold
  cv_folds: 4
train:
  epochs: 2
  head_start: best  # From a random head, the backbone learns the corruptions first.
  flip: true
  crop: 2
  warmup: 0.05
  decay_norms: false
  weight_decay: 0.05
  lr: {low: 8e-5, high: 4e-4, log: true}
methods:
  erm:
    train: {head_start: plain}
  meta_mixup: &meta_mixup
    train: {epochs: 1}
    gamma: {low: 0.7, high: 0.95}
  zeta_0: {<<: *meta_mixup, method: meta_mixup, zeta: 0}
  selecmix:
    auxiliary: proxy
    pool: auto
  logit_adjust:
    eta: {low: 0.95, high: 1.15}
    hard_share: {low: 0.1, high: 0.3}
search:
  trials: 3
  final_seeds: 2
  grace: 1

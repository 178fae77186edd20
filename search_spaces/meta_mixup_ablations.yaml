# Each label changes one thing from meta_mixup's defaults, and has its learning rate tuned.
data:
  source: colored-mnist
  bias_ratio: 0.99
train:
  lr: {low: 5e-4, high: 8e-3, log: true}
methods:
  erm:
  meta_mixup:
  gamma_0.6: {method: meta_mixup, gamma: 0.6}
  gamma_0.75: {method: meta_mixup, gamma: 0.75}
  gamma_0.95: {method: meta_mixup, gamma: 0.95}
  zeta_0: {method: meta_mixup, zeta: 0}
  zeta_0.1: {method: meta_mixup, zeta: 0.1}
  zeta_10: {method: meta_mixup, zeta: 10}
  zeta_100: {method: meta_mixup, zeta: 100}
  mix_biased: {method: meta_mixup, mixed_sets: biased}
  mix_unbiased: {method: meta_mixup, mixed_sets: unbiased}
  mix_nothing: {method: meta_mixup, mixed_sets: unmixed}
  split_accuracy: {method: meta_mixup, split: accuracy}
  split_confidence: {method: meta_mixup, split: confidence}
  split_oracle: {method: meta_mixup, split: oracle}
  split_random: {method: meta_mixup, split: random}
  paper:
    method: meta_mixup
    split: accuracy
    zeta: 10
    mixing: beta
    mixed_loss_reaches: head
    train: {epochs: 10, weight_decay: 0, schedule: constant}
search:
  trials: 4

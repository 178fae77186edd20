# Does the meta step help on your photos? raydebias tune --space zeta_ablation --data PATH
data:
  source:  # From --data.
  max_image_size: 168
model:
  backbone: auto
train:
  epochs: 3
  batch_size: 128
  min_steps: 12
  lr: {low: 1e-3, high: 1.5e-2, log: true}
  weight_decay: {low: 1e-2, high: 10, log: true}
methods:
  erm: {}
  zeta_0: &meta_mixup {method: meta_mixup, zeta: 0, gamma: {low: 0.6, high: 0.95}}
  zeta_1: {<<: *meta_mixup, zeta: 1}
  zeta_10: {<<: *meta_mixup, zeta: 10}
search:
  trials: 4

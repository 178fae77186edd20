# own_images as format 1 had it. Studies that began with it resume with it: never edit it.
data:
  source:  # From --data.
model:
  backbone: auto
train:
  batch_size: 128
  min_steps: 100  # Small data still gets enough steps.
methods:
  erm:
    train:
      epochs: 10
      lr: {low: 2e-4, high: 1e-2, log: true}
      weight_decay: {low: 1e-3, high: 3, log: true}
  logit_adjust:
    train:
      epochs: 10
      lr: {low: 5e-4, high: 1e-2, log: true}
      weight_decay: {low: 0.03, high: 3, log: true}
    eta: {low: 0.3, high: 1.6}
  meta_mixup:
    train:
      epochs: 3
      lr: {low: 5e-4, high: 5e-3, log: true}
    gamma: {low: 0.3, high: 0.9}
    zeta: {low: 0.1, high: 3, log: true}
search:
  trials: 10

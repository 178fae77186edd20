# The papers' Colored MNIST table, with the same ranges at every ratio.
data:
  source: colored-mnist
proxy:
  screen_labels: true
train:
  crop: {low: 1, high: 2}  # Shifts, which the papers do not use. all_methods.yaml has none.
  lr: {low: 1e-3, high: 6e-3, log: true}
  weight_decay: {low: 0.05, high: 1, log: true}
methods:
  erm:
    train:
      epochs: 24  # It learns from the few conflicts slowly, and more slowly still when they are shifted.
      crop: {low: 0, high: 1}
      lr: {low: 2e-3, high: 1.2e-2, log: true}
      weight_decay: {low: 3e-3, high: 0.1, log: true}
  meta_mixup:
    train: {epochs: 3}
    gamma: {low: 0.5, high: 0.95}
    zeta: {low: 0.1, high: 3, log: true}
  selecmix:
    train: {epochs: 8}
    temperature: {low: 0.1, high: 0.5, log: true}
    q: {low: 0.5, high: 1}
    pool: auto
  logit_adjust:
    train: {epochs: 12}
    eta: {low: 0.9, high: 1.3}
    hard_share: {low: 0.04, high: 0.2, log: true}
matrix:
  data.bias_ratio: [0.95, 0.98, 0.99, 0.995]
search:
  trials: 10
  grace: 1  # An early score on a few dozen hard images says too little to stop a trial.

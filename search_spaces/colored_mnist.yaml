# The papers' Colored MNIST table, with the same ranges at every ratio.
data:
  source: colored-mnist
train:
  lr: {low: 5e-4, high: 8e-3, log: true}
  weight_decay: {low: 1e-2, high: 1, log: true}
methods:
  erm:
    train: {epochs: 15}
  meta_mixup:
    train:
      epochs: {low: 2, high: 6}
      weight_decay: {low: 0.3, high: 3, log: true}
    gamma: {low: 0.5, high: 0.95}
    zeta: {low: 0.03, high: 3, log: true}
  selecmix:
    temperature: {low: 0.05, high: 1, log: true}
    q: {low: 0, high: 1}
    pool: {low: 128, high: 2048, log: true}
  logit_adjust:
    eta: {low: 0.8, high: 1.5}
matrix:
  data.bias_ratio: [0.95, 0.98, 0.99, 0.995]
search:
  trials: 16

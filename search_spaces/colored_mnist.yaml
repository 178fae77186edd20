# The papers' Colored MNIST table, with the same ranges at every ratio.
data:
  source: colored-mnist
  seed: 1  # The ranges were set on seed 0.
proxy:
  scored_on: one_fold  # The validation split alone holds 25 conflicts at 0.995.
  cv_folds: 4
train:
  crop: 2  # Shifts, which the papers do not use. all_methods.yaml has none.
  schedule: constant
  average: 0.5
  lr: {low: 2e-3, high: 5e-3, log: true}
  weight_decay: {low: 0.1, high: 0.5, log: true}
methods:
  erm:
    train:
      epochs: 24  # It learns from the few conflicts slowly, and averaging holds it back.
      crop: 1
      schedule: cosine
      average: 0
      lr: {low: 3e-3, high: 8e-3, log: true}
      weight_decay: {low: 5e-3, high: 0.04, log: true}
  meta_mixup:
    train: {epochs: 3}
    gamma: {low: 0.5, high: 0.85}
    zeta: {low: 0.1, high: 1, log: true}
  selecmix:
    train:
      epochs: 7
      lr: {low: 1e-3, high: 3e-3, log: true}
    temperature: {low: 0.15, high: 0.3, log: true}
    q: {low: 0.7, high: 1}
    pool: auto
  logit_adjust:
    train:
      epochs: 16
      crop: {low: 1, high: 2}
    eta: {low: 1, high: 1.3}
    hard_share: {low: 0.1, high: 0.3, log: true}
matrix:
  data.bias_ratio: [0.95, 0.98, 0.99, 0.995]
search:
  trials: 4
  final_seeds: 2
  grace: 1  # Only the last epoch has the averaged weights.

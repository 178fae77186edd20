# Wrong labels in training and validation. Unscreened, they flood the images that the blind objective favours.
data:
  source: colored-mnist
  bias_ratio: 0.99
  seed: 1  # The ranges were set on seed 0.
proxy:
  screen_labels: true
  scored_on: one_fold
  cv_folds: 4
train:
  epochs: 5
  crop: 2
  schedule: constant
  average: 0.5
  lr: {low: 1.5e-3, high: 4e-3, log: true}
  weight_decay: {low: 0.1, high: 0.5, log: true}
methods:
  erm:
    train:
      epochs: 15
      crop: {low: 0, high: 1}
      schedule: cosine
      average: 0
      lr: {low: 2e-3, high: 6e-3, log: true}
      weight_decay: {low: 5e-3, high: 0.1, log: true}
  meta_mixup:
    train: {epochs: 2}
    gamma: {low: 0.5, high: 0.85}
    zeta: {low: 0.1, high: 1, log: true}
  selecmix: &selecmix
    q: {low: 0.6, high: 1}
    pool: auto
  lff:
    gce_q: {low: 0.5, high: 0.9}
  lff_selecmix:
    <<: *selecmix
    train: {epochs: 3}
  logit_adjust:
    train: {epochs: 8}
    eta: {low: 1, high: 1.3}
    hard_share: {low: 0.05, high: 0.2, log: true}
matrix:
  data.label_noise: [0.02, 0.05]
search:
  trials: 3
  final_seeds: 2
  grace: 1  # Only the last epoch has the averaged weights.

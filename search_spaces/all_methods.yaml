# Every method on Colored MNIST at an equal number of trials. Each has the schedule's length that suits it.
data:
  source: colored-mnist
  bias_ratio: 0.99
  seed: 1  # The ranges were set on seed 0.
proxy:
  scored_on: one_fold
  cv_folds: 4
train:
  lr: {low: 5e-4, high: 8e-3, log: true}
  weight_decay: {low: 1e-2, high: 1, log: true}
methods:
  erm:
    train: &long
      epochs: 15
      lr: {low: 1e-3, high: 2e-2, log: true}
      weight_decay: {low: 3e-3, high: 1, log: true}
  meta_mixup:
    train: {weight_decay: {low: 0.3, high: 3, log: true}}
    gamma: {low: 0.6, high: 0.95}
    zeta: {low: 0.03, high: 3, log: true}
  selecmix:
    train:
      epochs: 6
      schedule: constant
      average: 0.5
      lr: {low: 7e-4, high: 1.5e-3, log: true}
      weight_decay: {low: 0.05, high: 0.3, log: true}
    q: {low: 0.7, high: 1}
    pool: auto
  logit_adjust:
    eta: {low: 0.8, high: 1.5}
  lff:
    gce_q: {low: 0.4, high: 1}
  lff_selecmix:
    temperature: {low: 0.05, high: 1, log: true}
    q: {low: 0, high: 1}
    pool: auto
    mixed_weight: {low: 0.02, high: 0.5, log: true}
  mixup:
    alpha: {low: 0.05, high: 2, log: true}
  jtt:
    upweight: {low: 20, high: 1000, log: true}
  group_dro:
    step_size: {low: 1e-3, high: 0.1, log: true}
  dfa:
    bias_weight: {low: 1, high: 20, log: true}
    swap_weight: {low: 0.1, high: 3, log: true}
  cvar_dro:
    alpha: {low: 0.02, high: 0.5, log: true}
  end:
    alpha: {low: 1e-3, high: 1, log: true}
    beta: {low: 0.03, high: 5, log: true}
  repair:
    steps: {low: 40, high: 120}
  rebias:
    train: *long
    weight: {low: 0.3, high: 30, log: true}
    sigma: {low: 0.1, high: 0.6, log: true}
  hex:
    ridge: {low: 10, high: 1e5, log: true}
search:
  trials: 6
  final_seeds: 2

# Every method on Colored MNIST at an equal number of trials. Each has the schedule's length that suits it.
data:
  source: colored-mnist
  bias_ratio: 0.99
train:
  lr: {low: 5e-4, high: 8e-3, log: true}
  weight_decay: {low: 1e-2, high: 1, log: true}
methods:
  erm:
    train:
      epochs: 15
      lr: {low: 1e-3, high: 2e-2, log: true}
      weight_decay: {low: 3e-3, high: 1, log: true}
  meta_mixup:
    train: {weight_decay: {low: 0.3, high: 3, log: true}}
    gamma: {low: 0.6, high: 0.95}
    zeta: {low: 0.03, high: 3, log: true}
  selecmix: &selecmix
    temperature: {low: 0.05, high: 1, log: true}
    q: {low: 0, high: 1}
    pool: {low: 256, high: 1536, log: true}
  logit_adjust:
    eta: {low: 0.8, high: 1.5}
  lff:
    gce_q: {low: 0.4, high: 1}
  lff_selecmix:
    <<: *selecmix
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
    train: {epochs: 6}
    weight: {low: 1, high: 100, log: true}
    sigma: {low: 0.1, high: 0.6, log: true}
  hex:
    ridge: {low: 10, high: 1e5, log: true}
search:
  trials: 8

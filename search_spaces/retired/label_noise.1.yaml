# Wrong labels in training and validation. Unscreened, they flood the images that the blind objective favours.
data:
  source: colored-mnist
  bias_ratio: 0.99
proxy:
  screen_labels: true
train:
  epochs: 6
  crop: {low: 1, high: 2}
  lr: {low: 1e-3, high: 6e-3, log: true}
  weight_decay: {low: 0.05, high: 1, log: true}
methods:
  erm:
    train:
      epochs: 15
      crop: {low: 0, high: 1}
      weight_decay: {low: 3e-3, high: 0.3, log: true}
  meta_mixup:
    train: {epochs: 2}
    gamma: {low: 0.5, high: 0.95}
    zeta: {low: 0.1, high: 3, log: true}
  selecmix: &selecmix
    q: {low: 0, high: 1}
    pool: auto
  lff:
    gce_q: {low: 0.4, high: 1}
  lff_selecmix: *selecmix
  logit_adjust:
    eta: {low: 0.9, high: 1.3}
    hard_share: {low: 0.04, high: 0.2, log: true}
matrix:
  data.label_noise: [0.005, 0.01, 0.02, 0.05]
search:
  trials: 6
  grace: 1  # An early score on a few dozen hard images says too little to stop a trial.

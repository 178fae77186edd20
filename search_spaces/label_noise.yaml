# Wrong labels in training and validation. They flood the images that the blind objective favours.
data:
  source: colored-mnist
  bias_ratio: 0.99
train:
  lr: {low: 5e-4, high: 8e-3, log: true}
methods:
  erm:
    train: {weight_decay: {low: 1e-2, high: 1, log: true}}
  meta_mixup:
    gamma: {low: 0.5, high: 0.95}
    zeta: {low: 0.03, high: 10, log: true}
  selecmix: &selecmix
    q: {low: 0, high: 1}
    pool: {low: 128, high: 2048, log: true}
  lff:
    gce_q: {low: 0.4, high: 1}
  lff_selecmix: *selecmix
matrix:
  data.label_noise: [0.005, 0.01, 0.02, 0.05]
search:
  trials: 8

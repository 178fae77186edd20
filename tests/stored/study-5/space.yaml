data: {source: images, resize: crop}
model: {head_width: 4}
proxy: {epochs: 1, scored_on: one_fold, cv_folds: 2}
train: {epochs: 2, min_steps: 2, average: 1, optimizer: sgd, precision: fp32, lr: {low: 1e-4, high: 1e-2, log: true}}
search: {trials: 1, final_seeds: 1}
methods:
  erm: {train: {optimizer: sgd}}
  meta_mixup:
    zeta: {low: 0.1, high: 10}

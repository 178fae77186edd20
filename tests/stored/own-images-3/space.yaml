data: {source: images/labels.csv, corrections: corrections.csv, image_size: 8}
model: {head_width: 4}
proxy: {epochs: 1}
train: {epochs: 2, optimizer: sgd, precision: fp32, lr: {low: 1e-4, high: 1e-2, log: true}}
search: {trials: 1, final_seeds: 1, objective: auto}
methods:
  erm:
  logit_adjust:

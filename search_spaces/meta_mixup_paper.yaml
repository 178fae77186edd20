# The meta-learning paper's Colored MNIST table, by its own protocol: nothing is tuned, shifted or averaged.
# It gives no length of training and no shape for Beta. These are the benchmark's 100 epochs, and Beta(1, 1).
data:
  source: colored-mnist
proxy:
  scored_on: val
train:
  epochs: 100
  lr: 1e-3
  weight_decay: 0
  schedule: constant
methods:
  erm: {}
  zeta_0: &paper {method: meta_mixup, split: accuracy, gamma: 0.85, zeta: 0}
  zeta_10: {<<: *paper, zeta: 10, mixing: beta, mixed_loss_reaches: head}
matrix:
  data.bias_ratio: [0.95, 0.98, 0.99, 0.995]
search:
  final_seeds: 2

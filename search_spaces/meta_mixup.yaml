# Meta-learning with mixup against a tuned ERM, at three strengths of the shortcut.
# The ranges were set on data.seed 1. For real MNIST, add: --data colored-mnist
data:
  source: colored-digits
methods:
  erm:
    train:
      epochs: 10
      lr: {low: 8e-3, high: 2e-2, log: true}
      weight_decay: {low: 1e-2, high: 0.1, log: true}
  meta_mixup:
    train:
      epochs: 3
      schedule: constant
      average: 0.5
      lr: {low: 3e-3, high: 6e-3, log: true}
      weight_decay: {low: 0.15, high: 0.6, log: true}
    gamma: {low: 0.5, high: 0.8}
    zeta: {low: 0.1, high: 1, log: true}
    mixing:
      choices:
        - {kind: uniform, upper: {low: 0.3, high: 1.0}}
        - {kind: beta, alpha: {low: 0.2, high: 4, log: true}, beta: {low: 0.2, high: 4, log: true}}
    pairs:
      choices:
        - {kind: random}
        - {kind: contradicting, temperature: {low: 0.05, high: 1, log: true}, q: {low: 0, high: 1}}
matrix:
  data.bias_ratio: [0.95, 0.98, 0.99]
search:
  trials: 12
  final_seeds: 3
  grace: 1  # Only the last epoch has the averaged weights.

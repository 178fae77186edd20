# SelecMix against a tuned ERM, at three strengths of the shortcut.
# For real MNIST, add: --data colored-mnist
data:
  source: colored-digits
methods:
  erm:
    train:
      epochs: 10
      lr: {low: 3e-4, high: 2e-2, log: true}
      weight_decay: {low: 1e-3, high: 1, log: true}
  selecmix:
    train:
      epochs: 8
      lr: {low: 1e-3, high: 8e-3, log: true}
      weight_decay: {low: 1e-2, high: 1, log: true}
    temperature: {low: 0.05, high: 1, log: true}
    q: {low: 0, high: 1}
    mixing:
      choices:
        - {kind: uniform, upper: {low: 0.2, high: 0.8}}
        - {kind: beta, alpha: {low: 0.3, high: 2, log: true}, beta: {low: 1, high: 6, log: true}}
matrix:
  data.bias_ratio: [0.95, 0.98, 0.99]
search:
  trials: 12
  final_seeds: 3

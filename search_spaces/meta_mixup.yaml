# How to set meta-learning with mixup, at three strengths of the shortcut.
# For real MNIST, add: --data colored-mnist
data:
  source: colored-digits
proxy:
  scored_on: quick  # One fold at most, where the validation split has too few conflicts.
train:
  # Wider rates would drown the other parameters' effects. If a rate's curve peaks at one end, move the range.
  lr: {low: 3e-3, high: 3e-2, log: true}
  weight_decay: {low: 3e-3, high: 0.3, log: true}
methods:
  erm:  # Plain training. Shifts and averaging hold it back.
    train: {epochs: 10, lr: {low: 4e-3, high: 3e-2, log: true}}  # Its default rate is too low to start from.
  reweighting: &reweighting  # The images that contradict the shortcut are weighted up, and nothing is mixed.
    method: meta_mixup
    train: {epochs: 2, schedule: constant, average: 0.5, crop: auto}
    gamma: {low: 0.5, high: 0.99}
    zeta: 0
  meta_mixup: &meta_mixup  # With the meta step, on the paper's random pairs.
    <<: *reweighting
    zeta: {low: 0.1, high: 10, log: true}
    mixing: {kind: beta, alpha: {low: 0.2, high: 5, log: true}, beta: {low: 0.2, high: 5, log: true}}
  meta_selecmix:  # The same on SelecMix's pairs.
    <<: *meta_mixup
    pairs: {kind: contradicting, temperature: {low: 0.02, high: 2, log: true}, q: {low: 0, high: 1}}
matrix:
  data.bias_ratio: [0.95, 0.98, 0.99]
search:
  trials: 16
  sampler: local  # Each trial changes three parameters of the first, which gives sharper curves.
  final_seeds: 3

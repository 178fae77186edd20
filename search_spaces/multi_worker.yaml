# Ray Train spreads each trial over two workers: two GPUs where there are any, and two cores otherwise.
# This MLP is too small to gain from that. For a model that does:
#   raydebias tune --space corrupted_cifar10 --set resources.workers=4
data:
  source: colored-digits
methods:
  erm:
    train:
      epochs: 6
      lr: {low: 3e-4, high: 2e-2, log: true}
  selecmix:
    train: {epochs: 6}
    temperature: {low: 0.05, high: 1, log: true}
    q: {low: 0, high: 1}
search:
  trials: 6
  final_seeds: 2
resources:
  workers: 2

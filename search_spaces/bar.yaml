# Biased Action Recognition on a frozen ResNet-18, sized for a CPU. Put the data in <data.root>/bar.
data:
  source: bar
  split_rule: stratified
model:
  backbone: resnet18.a1_in1k
  pretrained: true
  frozen: true
proxy:
  kind: gce
train:
  batch_size: 128
  min_steps: 50
  epochs: 8
  lr: {low: 2e-4, high: 1e-2, log: true}
  weight_decay: {low: 1e-2, high: 10, log: true}
methods:
  erm:
  meta_mixup:
    gamma: {low: 0.05, high: 0.9}
    zeta: {low: 0.1, high: 10, log: true}
  selecmix:
    temperature: {low: 0.05, high: 1, log: true}
    q: {low: 0, high: 1}
    pool: {low: 32, high: 1024, log: true}
  logit_adjust:
    eta: {low: 0.1, high: 1.5}
search:
  trials: 16

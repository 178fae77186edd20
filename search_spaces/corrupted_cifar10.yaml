# Corrupted CIFAR-10 with a ResNet-18 from scratch, sized for GPUs.
# For the meta-learning paper's setting: --set 'model={backbone: resnet18.a1_in1k, pretrained: true}'
data:
  source: corrupted-cifar10
  corruptions: 1
model:
  backbone: resnet18
proxy:
  kind: gce  # Also with pretrained weights.
  epochs: 8
  guard: false  # The shortcut is there by construction.
train:
  epochs: 40
  flip: true
  crop: 4
  lr: {low: 2e-4, high: 5e-3, log: true}
  weight_decay: {low: 1e-2, high: 1, log: true}
methods:
  erm:
  meta_mixup:
    train: {epochs: 15}
    gamma: {low: 0.6, high: 0.95}
    zeta: {low: 0.1, high: 10, log: true}
    mixed_loss_reaches: {choices: [backbone, head]}
  selecmix: &selecmix
    temperature: {low: 0.05, high: 1, log: true}
    q: {low: 0, high: 1}
    pool: {low: 256, high: 2048, log: true}
    auxiliary: {kind: first, epochs: 5}
  lff_selecmix: *selecmix
  logit_adjust:
    eta: {low: 0.5, high: 1.6}
matrix:
  data.bias_ratio: [0.95, 0.98, 0.99, 0.995]

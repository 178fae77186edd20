# Waterbirds with a pretrained ResNet-50, sized for GPUs. Put the data in <data.root>/waterbirds.
# On a CPU: --set model.frozen=true --set train.flip=false --set train.lr=1e-3 --set proxy.lr=1e-3
# Its papers select with the validation set's bias labels: --set search.objective=worst_group
data:
  source: waterbirds
  image_size: 224
  resize: crop  # As in its papers.
model:
  backbone: resnet50.a1_in1k
  pretrained: true
proxy:
  kind: gce  # Also on frozen features, so that training leaves the validation split alone, as in the papers.
  epochs: 1
  lr: 1e-4
  guard: false  # The shortcut is there by construction.
train:
  epochs: 10
  batch_size: 64
  flip: true
  lr: {low: 1e-5, high: 1e-3, log: true}
  weight_decay: {low: 1e-2, high: 3, log: true}
methods:
  erm:
  meta_mixup:
    gamma: {low: 0.5, high: 0.95}
    zeta: {low: 0.1, high: 10, log: true}
    mixed_loss_reaches: {choices: [backbone, head]}
  logit_adjust:
    eta: {low: 0.5, high: 2}
  group_dro:
    step_size: {low: 1e-3, high: 0.1, log: true}

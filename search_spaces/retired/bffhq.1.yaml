# BFFHQ with a ResNet-18 from scratch, sized for GPUs. Put the data in <data.root>/bffhq.
data:
  source: bffhq
  image_size: 224
model:
  backbone: resnet18
proxy:
  epochs: 6
  guard: false  # The shortcut is there by construction.
train:
  epochs: 30
  batch_size: 64
  flip: true
  crop: 4
  lr: {low: 3e-5, high: 1e-3, log: true}
methods:
  erm:
  selecmix: &selecmix
    temperature: {low: 0.05, high: 1, log: true}
    q: {low: 0, high: 1}
    pool: {low: 128, high: 1024, log: true}
    auxiliary: {kind: first, epochs: 3}
  lff_selecmix: *selecmix
  logit_adjust:
    eta: {low: 0.5, high: 1.6}

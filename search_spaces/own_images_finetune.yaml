# Fine-tunes a pretrained network on your own images, best on a GPU: raydebias tune --space own_images_finetune --data PATH
# Each run starts from a head on frozen features. Where a mirror image or a crop keeps its label, add
# --set train.flip=true --set train.resized_crop=0.5
data:
  source:  # From --data.
  max_image_size: 168
model:
  backbone: vit_small_patch14_reg4_dinov2.lvd142m
  pretrained: true
  input_size: 168
proxy:
  scored_on: one_fold
  cv_folds: 3
train:
  epochs: 3
  batch_size: 32
  warmup: 0.1
  clip: 1
  decay_norms: false
  weight_decay: 0.05
  head_start: best
  trained_blocks: {choices: [2, 4]}
  lr: 1e-4
  backbone_lr_scale: {low: 0.03, high: 0.5, log: true}
methods:
  erm:
    train: {head_start: plain}
  logit_adjust:
    eta: {low: 0.8, high: 1.6}
  meta_mixup:
    train: {epochs: 1}  # Each of its steps takes three batches.
    gamma: {low: 0.4, high: 0.9}
    zeta: {low: 0.1, high: 3, log: true}
search:
  trials: 4
  final_seeds: 2
  objective: auto

# Your own images: raydebias tune --space own_images --data PATH
# Nothing is flipped or cropped, since that can change a label.
data:
  source:  # From --data.
  max_image_size: 168
model:
  backbone: auto  # A frozen DINOv2-S, or an MLP for images under 32 pixels wide.
  pretrained: auto  # These two keep any timm backbone that you name pretrained and frozen.
  frozen: auto
  ignore: auto  # The surroundings, where a plain model leans on them and the classes do not need them.
train:
  epochs: 3
  batch_size: 128
  min_steps: 20  # Small data still gets enough steps.
  lr: {low: 1e-3, high: 1.5e-2, log: true}
  weight_decay: {low: 1e-2, high: 10, log: true}
methods:
  erm:
  heads:  # Left out where the backbone is not frozen.
  logit_adjust:
    eta: {low: 0.5, high: 1.5}
  meta_mixup:
    train: {min_steps: 12}  # Each of its steps takes three batches.
    gamma: {low: 0.6, high: 0.95}
    zeta: {low: 0.1, high: 3, log: true}
    mixing: {kind: uniform, upper: {low: 0.2, high: 1}}
  selecmix:
    auxiliary: proxy
    pool: {low: 32, high: 256, log: true}
    negatives: {low: 0, high: 0.7}
search:
  trials: 8
  objective: auto  # group_mean where you marked bias values or filled a column in part, and else blind.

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
  names: auto  # Start from what the classes' names say of the images, where they say anything.
  head_width: auto  # Linear on a frozen backbone.
train:
  epochs: 3
  batch_size: 128
  min_steps: 40  # Small data still gets enough steps.
  lr: {low: 1e-4, high: 0.1, log: true}
  weight_decay: {low: 1e-2, high: 10, log: true}
methods:
  erm:
    train:
      lr: {low: 1e-3, high: 0.1, log: true}  # A head that has hardly trained can win on a few conflicts by luck.
  heads:  # Left out where the backbone is not frozen.
  logit_adjust:
    train: {probe: {choices: [1, 2, 3, 4, 5, 6]}}
    eta: {low: 0.25, high: 3, log: true}
  meta_mixup:
    train:
      schedule: constant
      average: 0.7
      min_steps: 20  # Each of its steps takes three batches.
      probe: {choices: [1, 2, 3, 4, 5, 6]}
    gamma: {low: 0.5, high: 0.99}
    zeta: {choices: [0, {low: 0.1, high: 10, log: true}]}
    mixing: {kind: uniform, upper: {low: 0.1, high: 1}}
  selecmix:
    train: {schedule: constant, average: 0.7, probe: {choices: [1, 2, 3, 4, 5, 6]}}
    auxiliary: proxy
    pool: {low: 16, high: 1024, log: true}
    negatives: {low: 0, high: 1}
    mixing: {kind: uniform, upper: {low: 0.1, high: 1}}
search:
  trials: 48
  give_up: true
  erm_alone: true  # Where no shortcut shows, no other method could be recommended.
  objective: auto  # group_mean where you marked bias values or filled a column in part, and else blind.

# Both papers' methods on PACS, as each class is tied more and more closely to one of its four styles.
# Put its art_painting, cartoon, photo and sketch folders in <data.root>/pacs.
data:
  source: pacs
  max_image_size: 168
  val_share: 0.1
  test_share: 0.25
model:
  backbone: auto
  pretrained: auto
  frozen: auto
train:
  epochs: 3
  batch_size: 128
  min_steps: 20
  lr: {low: 1e-3, high: 1.5e-2, log: true}
  weight_decay: {low: 1e-2, high: 10, log: true}
methods:
  erm:
  heads:
  meta_mixup:
    gamma: {low: 0.6, high: 0.95}
    zeta: {low: 0.1, high: 3, log: true}
    mixing:
      choices:
        - {kind: uniform, upper: {low: 0.2, high: 1}}
        - {kind: beta, alpha: {low: 0.3, high: 2}, beta: {low: 1, high: 4}}
  selecmix:
    temperature: {low: 0.05, high: 1, log: true}  # These two steer the papers' own auxiliary model, `first`.
    q: {low: 0, high: 1}
    auxiliary: {choices: [proxy, first]}
    pool: {low: 32, high: 512, log: true}
    negatives: {low: 0, high: 0.7}
matrix:
  data.planted_ratio: [0.9, 0.95, 0.98]
search:
  trials: 12

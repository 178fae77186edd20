# The plain supervised contrastive loss (SC) against GSC, and each kind of pair alone.
# The auxiliary model trains jointly, so TensorBoard has the paper's four similarity curves for every epoch.
data:
  source: colored-mnist
train:
  lr: {low: 5e-4, high: 8e-3, log: true}
methods:
  erm:
  gsc: &gsc
    method: selecmix
    auxiliary: joint
  sc: {<<: *gsc, q: 0}
  positives_only: {<<: *gsc, negatives: 0}
  negatives_only: {<<: *gsc, negatives: 1}
  bias_labels: {method: selecmix, auxiliary: bias_labels}
matrix:
  data.bias_ratio: [0.95, 0.99]
search:
  trials: 4

# The SelecMix paper's Colored MNIST table, with its authors' settings: nothing is tuned, shifted or averaged.
# The auxiliary ResNet-18 needs a GPU. On CPUs, add: --set methods.selecmix.auxiliary.backbone=mlp
data:
  source: colored-mnist
proxy:
  scored_on: val
train:
  epochs: 100
  lr: 5e-3
  weight_decay: 0
  schedule: constant
methods:
  erm: {}
  selecmix:
    temperature: 0.2
    q: 0.7
    pool: 1024
    auxiliary: {kind: joint, backbone: resnet18, lr: 0.01}
matrix:
  data.bias_ratio: [0.95, 0.98, 0.99, 0.995]
search:
  final_seeds: 2

data: {source: images/labels.csv}
model: {backbone: resnet18.a1_in1k, pretrained: true, frozen: true, head_width: 2}
proxy: {cv_folds: 2}
train: {epochs: 2, min_steps: 2, precision: fp32}
methods: {erm: {}, heads: {}, logit_adjust: {}}
search: {trials: 1, final_seeds: 2, concurrency: 1}

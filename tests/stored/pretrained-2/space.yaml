data: {source: images}
model: {backbone: resnet18.a1_in1k, pretrained: true, head_width: 4}
proxy: {epochs: 1}
train: {epochs: 1, batch_size: 4}
methods: {erm: }
search: {final_seeds: 1}

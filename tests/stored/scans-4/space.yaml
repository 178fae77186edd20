data: {source: images}
model: {head_width: 4}
proxy: {epochs: 1, scored_on: val}
train: {epochs: 2, min_steps: 2, precision: fp32, lr: {low: 1e-3, high: 1e-2, log: true}}
search: {trials: 1, final_seeds: 0}
methods: {erm: {}}

data: {source: images/labels.csv, image_size: 42, target_images: target.csv, corrections: corrections.csv}
model: {backbone: auto, input_size: 84, ignore: surroundings, head_width: 0}
proxy: {cv_folds: 2}
train: {epochs: 2, min_steps: 2, precision: fp32, lr: {low: 1e-3, high: 1e-2}}
methods: {erm: {}}
search: {trials: 1, final_seeds: 1, concurrency: 1}

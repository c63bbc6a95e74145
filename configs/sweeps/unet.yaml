# The U-Net: learning rate, neighbouring slices, patch size, sampling and augmentation.
config: unet
metric: dice
parameters:
  model.tuning.learning_rate: {distribution: log_uniform_values, min: 3.0e-4, max: 6.0e-3}
  model.network.neighbours: {values: [0, 1, 2]}
  model.tuning.patch: {values: [0.5, 0.75, 1.0]}
  model.tuning.lesion_share: {min: 0.4, max: 0.9}
  model.tuning.augmentation: {min: 0.5, max: 3.5}

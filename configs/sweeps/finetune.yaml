# Fine-tuning: learning rate, weight decay, batch size, smoothing and augmentation.
config: finetune
parameters:
  model.tuning.learning_rate: {distribution: log_uniform_values, min: 5.0e-5, max: 3.0e-3}
  model.tuning.weight_decay: {distribution: log_uniform_values, min: 1.0e-3, max: 0.3}
  model.tuning.batch_size: {values: [16, 32, 64]}
  model.tuning.label_smoothing: {min: 0.0, max: 0.2}
  model.tuning.augmentation: {min: 0.0, max: 2.5}

# The finetune sweep for `wandb agent`. Set SLICEWISE_SOURCE to the scans where the agent runs.
name: finetune
project: slicewise
program: slicewise
method: bayes
metric: {name: validation/balanced_accuracy, goal: maximize}
command:
  - ${env}
  - ${program}
  - fit
  - --config=finetune
  - --config=wandb
  - --data.source=${envvar:SLICEWISE_SOURCE}
  - --data.val_fraction=0.2
  - ${args}
parameters:
  model.tuning.learning_rate: {distribution: log_uniform_values, min: 5.0e-5, max: 3.0e-3}
  model.tuning.weight_decay: {distribution: log_uniform_values, min: 1.0e-3, max: 0.3}
  model.tuning.batch_size: {values: [16, 32, 64]}
  model.tuning.label_smoothing: {min: 0.0, max: 0.2}
  model.tuning.augmentation: {min: 0.0, max: 2.5}

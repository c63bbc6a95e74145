# The unet sweep for `wandb agent`. Set SLICEWISE_SOURCE to the scans where the agent runs.
name: unet
project: slicewise
program: slicewise
method: bayes
metric: {name: validation/dice, goal: maximize}
command:
  - ${env}
  - ${program}
  - fit
  - --config=unet
  - --config=wandb
  - --data.source=${envvar:SLICEWISE_SOURCE}
  - --data.val_fraction=0.2
  - ${args}
parameters:
  model.tuning.learning_rate: {distribution: log_uniform_values, min: 3.0e-4, max: 6.0e-3}
  model.network.neighbours: {values: [0, 1, 2]}
  model.tuning.patch: {values: [0.5, 0.75, 1.0]}
  model.tuning.lesion_share: {min: 0.4, max: 0.9}
  model.tuning.augmentation: {min: 0.5, max: 3.5}

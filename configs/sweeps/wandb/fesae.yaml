# The fesae sweep for `wandb agent`. Set SLICEWISE_SOURCE to the scans where the agent runs.
name: fesae
project: slicewise
program: slicewise
method: bayes
metric: {name: validation/balanced_accuracy, goal: maximize}
command:
  - ${env}
  - ${program}
  - fit
  - --config=fesae
  - --config=wandb
  - --data.source=${envvar:SLICEWISE_SOURCE}
  - --data.val_fraction=0.2
  - ${args}
parameters:
  model.pretrain_epochs.0: {values: [300, 400, 500, 600, 700, 800]}
  model.pretrain_epochs.1: {values: [250, 300, 350, 400, 450, 500]}
  model.pretrain_epochs.2: {values: [50, 100, 150, 200, 250, 300]}
  model.alpha: {values: [dynamic, 0.2, 0.4, 0.6, 0.8, 1.0]}
  model.penalties.sparsity: {distribution: log_uniform_values, min: 0.1, max: 10.0}
  model.penalties.proportion: {distribution: log_uniform_values, min: 0.02, max: 0.3}

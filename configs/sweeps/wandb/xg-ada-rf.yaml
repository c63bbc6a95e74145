# The xg-ada-rf sweep for `wandb agent`. Set SLICEWISE_SOURCE to the scans where the agent runs.
name: xg-ada-rf
project: slicewise
program: slicewise
method: bayes
metric: {name: validation/balanced_accuracy, goal: maximize}
command:
  - ${env}
  - ${program}
  - fit
  - --config=xg-ada-rf
  - --config=wandb
  - --data.source=${envvar:SLICEWISE_SOURCE}
  - --data.val_fraction=0.2
  - ${args}
parameters:
  model.steps.WeightedVote.members.xgboost.n_estimators: {values: [100, 200, 400]}
  model.steps.WeightedVote.members.xgboost.max_depth: {min: 2, max: 8}
  model.steps.WeightedVote.members.xgboost.learning_rate:
    {distribution: log_uniform_values, min: 0.03, max: 0.3}
  model.steps.WeightedVote.members.adaboost.n_estimators: {values: [30, 60, 120]}
  model.steps.WeightedVote.members.adaboost.estimator.max_depth: {min: 1, max: 5}
  model.steps.WeightedVote.members.forest.n_estimators: {values: [100, 200, 400]}
  model.steps.WeightedVote.members.forest.min_samples_leaf: {min: 1, max: 8}

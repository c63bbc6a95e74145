# The tree ensemble: each member's size, depth and learning rate.
config: xg-ada-rf
parameters:
  model.steps.WeightedVote.members.xgboost.n_estimators: {values: [100, 200, 400]}
  model.steps.WeightedVote.members.xgboost.max_depth: {min: 2, max: 8}
  model.steps.WeightedVote.members.xgboost.learning_rate:
    {distribution: log_uniform_values, min: 0.03, max: 0.3}
  model.steps.WeightedVote.members.adaboost.n_estimators: {values: [30, 60, 120]}
  model.steps.WeightedVote.members.adaboost.estimator.max_depth: {min: 1, max: 5}
  model.steps.WeightedVote.members.forest.n_estimators: {values: [100, 200, 400]}
  model.steps.WeightedVote.members.forest.min_samples_leaf: {min: 1, max: 8}

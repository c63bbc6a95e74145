# FESAE: the paper's epoch grid, the share of winners α, and sparsity.
config: fesae
parameters:
  model.pretrain_epochs.0: {values: [300, 400, 500, 600, 700, 800]}
  model.pretrain_epochs.1: {values: [250, 300, 350, 400, 450, 500]}
  model.pretrain_epochs.2: {values: [50, 100, 150, 200, 250, 300]}
  model.alpha: {values: [dynamic, 0.2, 0.4, 0.6, 0.8, 1.0]}
  model.penalties.sparsity: {distribution: log_uniform_values, min: 0.1, max: 10.0}
  model.penalties.proportion: {distribution: log_uniform_values, min: 0.02, max: 0.3}

# Log to Weights & Biases: settings, curves and scores, but no scans or file names.
wandb:
  enabled: true

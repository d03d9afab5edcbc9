# Curves, settings and pictures on Weights & Biases. Needs the wandb extra.
wandb:
  _target_: trainers.monitor.wandb.WeightsAndBiases
  entity: null
  project: null

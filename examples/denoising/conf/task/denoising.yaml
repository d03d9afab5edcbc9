# @package _global_
# Takes the noise out of waves. In the project's folder: launcher --config-dir conf task=denoising
defaults:
  - /optimizer: adamw
  - _self_

task:
  _target_: denoising.Denoising
dataset:
  _target_: denoising.Waves
  size: 4096
  length: 64
  noise: 0.5
model:
  _target_: torch.nn.Sequential
  _args_:
    - {_target_: torch.nn.Linear, in_features: "${dataset.length}", out_features: 128}
    - {_target_: torch.nn.GELU}
    - {_target_: torch.nn.Linear, in_features: 128, out_features: "${dataset.length}"}
optimizer:
  lr: 5.0e-3
trainer:
  duration: 5epochs

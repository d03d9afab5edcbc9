# @package _global_
# Speech recognition with CTC, scored by word and character error rates.
defaults:
  - /dataset: synthetic_speech
  - /model: quartznet
  - /optimizer: novograd
  - _self_

task:
  _target_: trainers.domains.speech.task.Speech

trainer:
  batch_size: 16
optimizer:
  lr: 0.05
  betas: [0.8, 0.25]

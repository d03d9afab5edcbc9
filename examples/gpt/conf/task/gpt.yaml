# @package _global_
# Learns to continue a text. In the project's folder: launcher -cd conf task=gpt dataset.path=FILE
defaults:
  - /optimizer: muon
  - _self_

task:
  _target_: gpt.NextCharacter
dataset:
  _target_: gpt.Characters
  path: ???
  context: 64
model:
  _target_: gpt.GPT
  context: ${dataset.context}
  width: 96
  depth: 2
  heads: 4
optimizer:
  lr: 5.0e-3
callbacks:
  sample:
    _target_: gpt.WriteSample
    prompt: "The "
    length: 200
trainer:
  duration: 2e6tokens
  batch_size: 32
  ema: 0.98
  clip_norm: 1.0

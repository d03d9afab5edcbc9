# @package _global_
defaults:
  - /dataset: line
  - /model: linear
  - /optimizer: sgd
  - _self_

task:
  _target_: mine.Regression
trainer:
  batch_size: 8
  duration: 40steps
  device: cpu

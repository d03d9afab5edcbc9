# @package _global_
# Suggests a session's next item. In the project's folder: launcher --config-dir conf task=recommender
defaults:
  - /optimizer: adamw
  - /head: partial_fc
  - /loss: cosface
  - _self_

task:
  _target_: recommender.NextItem
dataset:
  _target_: recommender.Sessions
  size: 20000
  items: 10000
model:
  _target_: recommender.Reader
  items: ${dataset.items}
  width: 64
optimizer:
  lr: 0.01
head:
  sample_rate: 0.05
  logq: true
  dtype: int8
  rule: sgd
  momentum: 0.0
  weight_decay: 5.0e-4
  lr_scale: 100.0
loss:
  scale: 16
  margin: 0.0
trainer:
  duration: 2epochs
  batch_size: 64

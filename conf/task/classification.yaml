# @package _global_
# One label per image, scored by top-1 and top-5 accuracy.
defaults:
  - /dataset: glyphs
  - /model: convnet
  - /optimizer: adamw
  - _self_

task:
  _target_: trainers.domains.images.classification.Classification
  label_smoothing: 0.1

# @package _global_
# Embeddings for faces and other identities, scored by verifying pairs of unseen ones.
defaults:
  - /dataset: glyphs
  - /model: convnet
  - /optimizer: sgd
  - /head: partial_fc
  - /loss: arcface
  - _self_

task:
  _target_: trainers.domains.recognition.task.Recognition

eval:
  targets: []
  images: null
  flip: null
  gallery: null
  gallery_threshold: null

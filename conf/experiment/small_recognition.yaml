# @package _global_
# Recognition from a few hundred or thousand images, with a pretrained model. Give dataset.path.
defaults:
  - override /task: recognition
  - override /dataset: image_folder
  - override /model: timm
  - override /optimizer: adamw
  - override /loss: cosface
  - _self_

name: small_recognition
trainer:
  duration: 15epochs
  batch_size: 32
  # Only the embedding layer is trained. So few identities would spoil the pretrained features.
  freeze: [backbone]
dataset:
  image_size: 96
model:
  name: resnet18.a1_in1k
  stage: 2  # later ones know ImageNet's classes, and tell less about individuals
  embedding_size: 256
optimizer:
  lr: 1.0e-3
head:
  sample_rate: 1.0
loss:
  scale: 16
  margin: 0.3

# @package _global_
# Fine-tune a pretrained timm model on a folder of images. Give dataset.path.
defaults:
  - override /task: classification
  - override /dataset: image_folder
  - override /model: timm
  - _self_

name: finetune
trainer:
  duration: 10epochs
  batch_size: 32
dataset:
  image_size: 224
  center_crop: 0.875
  augment:
    flip: true
    crop: 0.5
    brightness: 0.2
model:
  # This adds a batch norm. Without one, weak features make the new classifier slow to learn.
  embedding_size: 512
optimizer:
  lr: 2.0e-3  # for a ResNet. For a ViT, take 5e-5.

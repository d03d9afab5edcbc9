# @package _global_
# A label or a number for a text, or for a pair of texts.
defaults:
  - /model: transformer
  - /optimizer: adamw
  - _self_
  - /dataset: synthetic_text  # last, since it brings a rate of its own

task:
  _target_: trainers.domains.text.classification.TextClassification
  max_tokens: 128
  group_by_length: false
  label_smoothing: 0.0

# The usual settings for fine-tuning a pretrained encoder.
trainer:
  duration: 3epochs
  batch_size: 32
  clip_norm: 1.0
optimizer:
  lr: 3.0e-5
  no_decay: ["*bias"]

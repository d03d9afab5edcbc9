# @package _global_
# Fill in hidden tokens, as in BERT's pretraining.
defaults:
  - /model: transformer
  - /optimizer: adamw
  - _self_
  - /dataset: synthetic_text  # last, since it brings a rate of its own

task:
  _target_: trainers.domains.text.masked_lm.MaskedLM
  max_tokens: 128
  mask_rate: 0.15

# The usual settings for fine-tuning a pretrained encoder.
trainer:
  duration: 3epochs
  batch_size: 32
  clip_norm: 1.0
optimizer:
  lr: 5.0e-5
  no_decay: ["*bias"]

# @package _global_
# The span of a passage that answers a question, scored by exact match and F1.
defaults:
  - /model: transformer
  - /optimizer: adamw
  - _self_
  - /dataset: synthetic_text  # last, since it brings a rate of its own

task:
  _target_: trainers.domains.text.question_answering.QuestionAnswering
  max_tokens: 384
  stride: 128
  max_answer_tokens: 30
  no_answer_threshold: null

# The usual settings for fine-tuning a pretrained encoder.
trainer:
  duration: 2epochs
  batch_size: 16
  clip_norm: 1.0
optimizer:
  lr: 3.0e-5
  no_decay: ["*bias"]

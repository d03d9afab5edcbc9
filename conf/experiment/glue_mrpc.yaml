# @package _global_
# Fine-tune MiniLM to tell paraphrases. Give GLUE's MRPC folder as dataset.path.
defaults:
  - override /task: text_classification
  - override /dataset: glue
  - override /scheduler: linear
  - _self_

name: glue_mrpc
trainer:
  duration: 3epochs
  batch_size: 16
  accumulate: 2
task:
  label_smoothing: 0.2
dataset:
  name: mrpc
model:
  name: sentence-transformers/all-MiniLM-L6-v2
  dropout: 0.0
optimizer:
  lr: 6.0e-5
  no_decay: ["*bias", "*[Nn]orm*"]
scheduler:
  warmup: 10%
eval:
  every: 1epochs

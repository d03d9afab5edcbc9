# @package _global_
# Generated passages with labels and questions, for all the text tasks. Needs no files.
dataset:
  _target_: trainers.domains.text.data.SyntheticText
  num_samples: 1000

# For the untrained model that it is meant for.
optimizer:
  lr: 3.0e-3

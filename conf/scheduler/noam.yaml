# The Transformer's schedule: a linear rise, then the inverse square root.
_target_: trainers.optim.schedules.Noam
warmup: 5%
d_model: null
min_lr: 0.0
start_step: 0
reference_batch: null

# Falls with the inverse square root of the step.
_target_: trainers.optim.schedules.InverseSqrt
warmup: 5%
hold: 0
min_lr: 0.0
start_step: 0
reference_batch: null

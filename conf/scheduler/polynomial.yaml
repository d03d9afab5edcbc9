# The share of the run that is left, raised to a power.
_target_: trainers.optim.schedules.Polynomial
warmup: 5%
hold: 0
power: 2.0
min_lr: 0.0
start_step: 0
reference_batch: null

# Multiplies the rate by gamma at a fixed interval.
_target_: trainers.optim.schedules.Exponential
warmup: 5%
hold: 0
gamma: 0.9
every: 1epochs
min_lr: 0.0
start_step: 0
reference_batch: null

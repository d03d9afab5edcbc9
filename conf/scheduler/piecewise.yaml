# Multiplies the rate by gamma at each boundary.
_target_: trainers.optim.schedules.Piecewise
warmup: 5%
boundaries: [60%, 85%]
gamma: 0.1
min_lr: 0.0
start_step: 0
reference_batch: null

# A straight line from the peak down to min_lr.
_target_: trainers.optim.schedules.Linear
warmup: 5%
hold: 0
min_lr: 0.0
start_step: 0
reference_batch: null

# The peak rate throughout, after warm-up.
_target_: trainers.optim.schedules.Constant
warmup: 5%
min_lr: 0.0
start_step: 0
reference_batch: null

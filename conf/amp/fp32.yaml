# Full precision.
_target_: trainers.optim.precision.fp32

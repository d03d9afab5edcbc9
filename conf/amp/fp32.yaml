# Full precision.
_target_: trainers.precision.modes.fp32

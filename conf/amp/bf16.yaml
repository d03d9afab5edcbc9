# bfloat16, which has fp32's range and needs no loss scaling.
_target_: trainers.optim.precision.bf16
level: O1
force_half: []
force_fp32: []

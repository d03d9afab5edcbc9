# float16 with loss scaling, on a GPU or a CPU.
_target_: trainers.optim.precision.fp16
level: O1
force_half: []
force_fp32: []
init_scale: 1024.0
max_scale: 16777216.0
dynamic: true
growth_interval: 2000
growth_factor: 2.0
backoff_interval: 1
backoff_factor: 0.5

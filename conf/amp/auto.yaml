# bf16 on a GPU that has it, fp16 on another GPU, fp32 on a CPU.
defaults:
  - fp16
  - _self_

_target_: trainers.optim.precision.auto

# Every center on every device, in plain autograd.
_target_: trainers.heads.dense.DenseHead
lr_scale: 1.0

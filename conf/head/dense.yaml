# Every center on every device, in plain autograd.
_target_: trainers.partial_fc.dense.DenseHead
lr_scale: 1.0

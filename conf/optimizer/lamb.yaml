# LAMB: Adam with a trust ratio per matrix, for large batches.
_target_: trainers.optim.lamb.Lamb
lr: 0.01
betas: [0.9, 0.999]
eps: 1.0e-6
weight_decay: 0.01
no_decay: ["*bias"]

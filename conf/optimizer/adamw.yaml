# Adam with decoupled weight decay.
_target_: torch.optim.AdamW
lr: 1.0e-3
betas: [0.9, 0.999]
eps: 1.0e-8
amsgrad: false
weight_decay: 0.01
no_decay: []

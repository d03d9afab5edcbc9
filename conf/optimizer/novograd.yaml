# NovoGrad: gradients normalised per tensor, with half of Adam's state.
_target_: trainers.optim.novograd.NovoGrad
lr: 0.01
betas: [0.95, 0.98]
eps: 1.0e-8
grad_averaging: false
amsgrad: false
weight_decay: 1.0e-3
no_decay: []

# SGD with momentum: the usual choice for convolutional networks.
_target_: torch.optim.SGD
lr: 0.01
momentum: 0.9
dampening: 0.0
nesterov: false
weight_decay: 5.0e-4
no_decay: []

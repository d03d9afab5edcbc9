# Any optimizer: set optimizer._target_, and add its arguments with +.
_target_: torch.optim.RMSprop
lr: 1.0e-3
no_decay: []

# RMSprop, from a folder of my own.
_target_: torch.optim.RMSprop
_partial_: true
lr: 0.01
alpha: 0.9

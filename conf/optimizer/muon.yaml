# Muon for the matrices of hidden layers, and AdamW for all other parameters.
_target_: torch.optim.Muon
lr: 1.0e-3
momentum: 0.95
nesterov: true
ns_steps: 5
adjust_lr_fn: match_rms_adamw
weight_decay: 0.01
no_decay: []
adamw:
  lr: null
  betas: [0.9, 0.95]
  eps: 1.0e-8

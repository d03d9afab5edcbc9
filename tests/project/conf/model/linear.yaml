_target_: torch.nn.Linear
in_features: 1
out_features: 1

# Class centers sharded over devices. Each step scores and updates only a sample of them.
_target_: trainers.partial_fc.head.PartialFC
sample_rate: 0.1
sub_centers: 1
filter_threshold: null
logq: false
rule: null
momentum: null
weight_decay: null
dtype: fp32
backend: auto
workspace_mb: auto
lr_scale: 1.0

name: run
seed: 0
output_dir: null
fork_from: null
weights: null
weights_skip: []
code: null
expect: []
trainer:
  duration: 6steps
  stop_after: null
  patience: null
  batch_size: 4
  accumulate: 1
  devices: 1
  nodes: 1
  rendezvous: null
  timeout: 30min
  device: cpu
  workers: auto
  clip_norm: null
  ema: null
  overfit: false
  freeze: []
  tf32: null
  compile: false
  channels_last: true
  deterministic: false
  memory_fraction: null
  detect_anomaly: false
  pdb: false
objective:
  name: null
  mode: null
eval:
  every: 3
  max_samples: null
checkpoint:
  every: 10min
  keep: 1
log:
  every: 1
  level: info
  memory: false
  ranks:
  - 0
sweep:
  parallel: null
  trials: null
  paired: []
scheduler:
  _target_: trainers.optim.schedules.Cosine
  warmup: 5%
  hold: 0
  min_lr: 0.0
  start_step: 0
  reference_batch: null
amp:
  _target_: trainers.precision.modes.auto
  level: O1
  force_half: []
  force_fp32: []
  init_scale: 1024.0
  max_scale: 16777216.0
  dynamic: true
  growth_interval: 2000
  growth_factor: 2.0
  backoff_interval: 1
  backoff_factor: 0.5
tracker: {}
optimizer:
  _target_: torch.optim.AdamW
  lr: 0.0593932
  betas:
  - 0.9
  - 0.999
  eps: 1.0e-08
  amsgrad: false
  weight_decay: 0.01
  no_decay: []
task:
  _target_: own.Fit
model:
  _target_: own.net
dataset:
  _target_: own.Rows
  path: data/rows.npy
_meta_:
  options:
    task: own
    optimizer: adamw
    tracker: none
    amp: auto
    scheduler: cosine
  built_in:
    optimizer: adamw
    scheduler: cosine
    amp: auto
  hydra:
    job:
      num: 0

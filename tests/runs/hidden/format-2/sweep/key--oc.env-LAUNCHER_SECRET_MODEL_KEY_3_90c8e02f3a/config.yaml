name: run
seed: 0
output_dir: null
fork_from: null
weights: null
weights_skip: []
code: null
expect: []
trainer:
  duration: 2steps
  stop_after: 1
  patience: null
  batch_size: 8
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
  every: 25%
  max_samples: null
checkpoint:
  every: 10min
  keep: 2
log:
  every: 50steps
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
dataset:
  _target_: mine.Line
model:
  _target_: private.net
  hook: https://hooks.example.org/old
  label: ${oc.env:LABEL_KEY}
  header: Bearer ${.label}
  source: ${oc.env:SOURCE}
  key: ${oc.env:LAUNCHER_SECRET_MODEL_KEY_3}
optimizer:
  _target_: torch.optim.SGD
  lr: 0.01
  momentum: 0.9
  dampening: 0.0
  nesterov: false
  weight_decay: 0.0005
  no_decay: []
task:
  _target_: mine.Regression
_meta_:
  options:
    task: regression
    optimizer: sgd
    model: private
    dataset: line
    tracker: none
    amp: auto
    scheduler: cosine
  built_in:
    optimizer: sgd
    scheduler: cosine
    amp: auto
  hydra:
    job:
      num: 1
  masked:
    model.header: Bearer ***
    model.source: https://***@example.org/one

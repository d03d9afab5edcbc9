name: run
seed: 0
output_dir: null
fork_from: null
weights: null
trainer:
  duration: 4steps
  stop_after: null
  patience: null
  batch_size: 4
  accumulate: 1
  devices: 1
  nodes: 1
  rendezvous: null
  device: cpu
  workers: auto
  clip_norm: null
  compile: false
  channels_last: true
  deterministic: false
  memory_fraction: null
objective:
  name: null
  mode: null
eval:
  every: 4
checkpoint:
  every: 10min
  keep: 2
log:
  every: 50steps
  level: error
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
  _target_: trainers.precision.modes.fp32
tracker: {}
dataset:
  _target_: trainers.data.series.synthetic.SyntheticSeries
  num_samples: 40
  lookback: 96
  horizon: 24
  stride: 1
  date_format: null
  decimal: null
model:
  _target_: trainers.models.linear_forecast.DLinear
  moving_average: 25
optimizer:
  _target_: torch.optim.Adam
  lr: 0.005
  betas:
  - 0.9
  - 0.999
  eps: 1.0e-08
  amsgrad: false
  weight_decay: 0.0
  no_decay: []
task:
  _target_: trainers.tasks.forecasting.Forecasting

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
  stop_after: 3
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
  _target_: trainers.precision.modes.fp32
tracker: {}
dataset:
  _target_: trainers.data.series.timeseries.TimeSeries
  path: /tmp/project/data/load.csv
  val_path: null
  test_path: null
  splits:
  - 0.7
  - 0.1
  - 0.2
  time_column: null
  columns: []
  lookback: 8
  horizon: 2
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
_meta_:
  options:
    task: forecasting
    optimizer: adam
    model: dlinear
    dataset: timeseries
    tracker: none
    amp: fp32
    scheduler: cosine
  built_in:
    task: forecasting
    dataset: timeseries
    model: dlinear
    optimizer: adam
    scheduler: cosine
    amp: fp32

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
  _target_: trainers.data.speech.manifest.Manifest
  path: /tmp/project/data/clips.json
  val_path: null
  test_path: null
  sample_hz: 8000
  holdout: 0.3
  max_damaged: 0
  augment:
    freq_masks: 2
    freq_width: 0.2
    time_masks: 2
    time_width: 0.05
model:
  _target_: trainers.models.quartznet.QuartzNet
  widths:
  - 8
  - 8
  kernels:
  - 3
  - 3
  blocks: 1
  repeats: 2
  dropout: 0.0
  tokenizer: null
  lower_case: null
optimizer:
  _target_: trainers.optim.novograd.NovoGrad
  lr: 0.05
  betas:
  - 0.8
  - 0.25
  eps: 1.0e-08
  grad_averaging: false
  amsgrad: false
  weight_decay: 0.001
  no_decay: []
task:
  _target_: trainers.tasks.speech.Speech
_meta_:
  options:
    task: speech
    optimizer: novograd
    model: quartznet
    dataset: manifest
    tracker: none
    amp: auto
    scheduler: cosine
  built_in:
    task: speech
    dataset: manifest
    model: quartznet
    optimizer: novograd
    scheduler: cosine
    amp: auto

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
  targets: []
  images: null
  flip: null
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
  _target_: trainers.data.images.glyphs.Glyphs
  num_classes: 41
  samples_per_class: 4
  image_size: 8
  holdout: 0.1
  transform: null
  augment:
    flip: false
    rotate: 0.0
    shift: 0.0
    zoom: 0.0
    shear: 0.0
    brightness: 0.0
model:
  _target_: trainers.models.convnet.ConvNet
  widths:
  - 4
  embedding_size: 8
  dropout: 0.0
optimizer:
  _target_: torch.optim.SGD
  lr: 0.01
  momentum: 0.9
  dampening: 0.0
  nesterov: false
  weight_decay: 0.0005
  no_decay: []
head:
  _target_: trainers.heads.partial_fc.PartialFC
  sample_rate: 0.1
  sub_centers: 1
  filter_threshold: null
  dtype: fp32
  backend: c
  workspace_mb: auto
  lr_scale: 1.0
loss:
  _target_: trainers.heads.margin.arcface
  scale: 64.0
  margin: 0.5
task:
  _target_: trainers.tasks.recognition.Recognition
_meta_:
  options:
    task: recognition
    loss: arcface
    head: partial_fc
    optimizer: sgd
    model: convnet
    dataset: glyphs
    tracker: none
    amp: auto
    scheduler: cosine
  built_in:
    task: recognition
    dataset: glyphs
    model: convnet
    head: partial_fc
    loss: arcface
    optimizer: sgd
    scheduler: cosine
    amp: auto

name: run
seed: 0
output_dir: null
fork_from: null
weights: null
trainer:
  duration: 60steps
  stop_after: null
  patience: null
  batch_size: 8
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
  every: 25%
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
  _target_: trainers.data.images.folder.ImageFolder
  path: /data/train
  val_path: null
  test_path: null
  num_classes: null
  image_size: 8
  channels: 3
  center_crop: null
  holdout: 0.1
  max_damaged: 0
  augment:
    flip: true
    crop: 1.0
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
  _target_: torch.optim.AdamW
  lr: 0.005
  betas:
  - 0.9
  - 0.999
  eps: 1.0e-08
  amsgrad: false
  weight_decay: 0.01
  no_decay: []
task:
  _target_: trainers.tasks.classification.Classification
  label_smoothing: 0.1

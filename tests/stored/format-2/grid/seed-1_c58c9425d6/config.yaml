name: run
seed: 1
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
  _target_: trainers.data.images.folder.ImageFolder
  path: /tmp/project/data/people
  val_path: null
  test_path: null
  extensions: null
  exact_labels: false
  num_classes: null
  image_size: 8
  channels: 1
  center_crop: null
  pixel_range: null
  holdout: auto
  max_damaged: 0
  transform: null
  augment:
    flip: false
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
_meta_:
  options:
    task: classification
    optimizer: adamw
    model: convnet
    dataset: image_folder
    tracker: none
    amp: auto
    scheduler: cosine
  built_in:
    task: classification
    dataset: image_folder
    model: convnet
    optimizer: adamw
    scheduler: cosine
    amp: auto
  hydra:
    job:
      num: 1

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
  clip_norm: 1.0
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
model:
  _target_: trainers.models.transformer.transformer
  name: null
  config: /tmp/project/data/bert
  tokenizer: /tmp/project/data/bert
  lower_case: null
  dropout: null
  checkpointing: false
optimizer:
  _target_: torch.optim.AdamW
  lr: 3.0e-05
  betas:
  - 0.9
  - 0.999
  eps: 1.0e-08
  amsgrad: false
  weight_decay: 0.01
  no_decay:
  - '*bias'
task:
  _target_: trainers.tasks.text_classification.TextClassification
  max_tokens: 128
  group_by_length: false
  label_smoothing: 0.0
dataset:
  _target_: trainers.data.text.text_files.TextFiles
  path: /tmp/project/data/texts.csv
  val_path: null
  test_path: null
  columns:
  - text
  label_column: label
  exact_labels: false
  regression: false
  holdout: auto
  max_damaged: 0
_meta_:
  options:
    task: text_classification
    dataset: text
    optimizer: adamw
    model: transformer
    tracker: none
    amp: auto
    scheduler: cosine
  built_in:
    task: text_classification
    dataset: text
    model: transformer
    optimizer: adamw
    scheduler: cosine
    amp: auto

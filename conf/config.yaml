# The root config. `launcher --help` explains every group and key.
defaults:
  - _self_
  - scheduler: cosine
  - amp: auto
  - tracker: tensorboard
  - cluster: null
  - task: recognition
  - experiment: null

name: run
seed: 0
output_dir: null
remote_dir: null
fork_from: null
weights: null
weights_skip: []
code: null
expect: []

trainer:
  duration: auto
  stop_after: null
  patience: null
  batch_size: 64
  accumulate: 1
  devices: 1
  nodes: 1
  strategy: ddp
  shard: null
  activation_checkpointing: []
  rendezvous: null
  timeout: 30min
  restarts: 0
  device: auto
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
  images: local
  level: info
  memory: false
  ranks: [0]

sweep:
  parallel: null
  trials: null
  halving: null
  paired: []

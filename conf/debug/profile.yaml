# @package _global_
# Trace a few steps with torch.profiler, and list the costliest operations.
name: debug
expect: []
trainer:
  duration: 10steps
  stop_after: null
  patience: null
eval:
  every: 100%
callbacks:
  profile:
    _target_: trainers.callbacks.Profile
    warmup: 5
    steps: 5
    rows: 20

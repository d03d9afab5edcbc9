# Curves, settings and pictures in the run's tensorboard/ folder.
tensorboard:
  _target_: trainers.monitor.tensorboard.TensorBoard

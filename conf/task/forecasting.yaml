# @package _global_
# The next rows of a time series, scored by MSE and MAE beside repeating the last value.
defaults:
  - /dataset: synthetic_series
  - /model: dlinear
  - /optimizer: adam
  - _self_
  - override /amp: fp32  # forecasts need more digits than half precision has

task:
  _target_: trainers.domains.series.task.Forecasting

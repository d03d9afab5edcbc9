# A generated hourly series with daily and weekly cycles. Needs no files.
_target_: trainers.domains.series.data.SyntheticSeries
num_samples: 2048
lookback: 96
horizon: 24
stride: 1
# For the files that predict reads.
date_format: null
decimal: null

# A table with a time column and columns of numbers.
_target_: trainers.domains.series.data.TimeSeries
path: ???
val_path: null
test_path: null
splits: [0.7, 0.1, 0.2]
time_column: null
columns: []
lookback: 96
horizon: 24
stride: 1
date_format: null
decimal: null

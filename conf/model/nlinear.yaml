# NLinear: one linear layer on a series' differences from its last value.
_target_: trainers.domains.series.linear_forecast.NLinear

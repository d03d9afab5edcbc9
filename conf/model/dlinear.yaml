# DLinear: forecasts a series' trend and its remainder with a linear layer each.
_target_: trainers.domains.series.model.DLinear
moving_average: 25

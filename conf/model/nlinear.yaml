# NLinear: one linear layer on a series' differences from its last value.
_target_: trainers.domains.series.model.NLinear

# CosFace: subtracts the margin from the cosine.
_target_: trainers.partial_fc.margin.cosface
scale: 64.0
margin: 0.4

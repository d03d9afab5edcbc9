# All three margins: the true class gets scale * (cos(m1 * angle + m2) - m3).
_target_: trainers.partial_fc.margin.Margin
scale: 64.0
m1: 1.0
m2: 0.3
m3: 0.2

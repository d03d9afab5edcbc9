# SphereFace: multiplies the angle by the margin.
_target_: trainers.partial_fc.margin.sphereface
scale: 64.0
margin: 1.35

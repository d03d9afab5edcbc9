# ArcFace: adds the margin, in radians, to the angle.
_target_: trainers.partial_fc.margin.arcface
scale: 64.0
margin: 0.5

# ArcFace: adds the margin, in radians, to the angle.
_target_: trainers.heads.margin.arcface
scale: 64.0
margin: 0.5

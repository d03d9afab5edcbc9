# AdaFace: a margin that follows the embedding's norm, a proxy for image quality.
_target_: trainers.partial_fc.margin.AdaFace
scale: 64.0
margin: 0.4
h: 0.333
momentum: 0.99

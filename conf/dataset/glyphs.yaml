# Generated pen-stroke identities. Needs no files.
_target_: trainers.domains.images.generated.Glyphs
num_classes: 1200
samples_per_class: 16
image_size: 16
holdout: 0.1
folds: null
fold: 0
transform: null
augment:
  flip: false
  rotate: 0.0
  shift: 0.0
  zoom: 0.0
  shear: 0.0
  brightness: 0.0

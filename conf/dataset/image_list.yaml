# A list of image paths and labels, as PLSC and PaddleClas read.
_target_: trainers.domains.images.image_list.ImageList
path: ???
label_file: null
packed: false
val_path: null
test_path: null
exact_labels: false
num_classes: null
image_size: 112
channels: 3
center_crop: null
pixel_range: null
align: null
holdout: auto
folds: null
fold: 0
balance: 0.0
max_damaged: 0
transform: null
augment:
  flip: false
  crop: 1.0
  rotate: 0.0
  shift: 0.0
  zoom: 0.0
  shear: 0.0
  brightness: 0.0

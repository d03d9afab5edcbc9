# A folder with one subfolder of images per class.
_target_: trainers.domains.images.folder.ImageFolder
path: ???
val_path: null
test_path: null
extensions: null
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

# Random images and labels for any number of classes, to test speed and memory.
_target_: trainers.domains.images.generated.Synthetic
num_classes: 10000
num_samples: 100000
image_size: 16
channels: 3
transform: null

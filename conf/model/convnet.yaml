# A small convolutional network. Each width is a stage that halves the image.
_target_: trainers.domains.images.models.ConvNet
widths: [8, 16]
embedding_size: 64
dropout: 0.0

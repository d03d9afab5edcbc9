# A multi-layer perceptron, with no batch statistics.
_target_: trainers.domains.images.models.MLP
widths: [256]
embedding_size: 64
dropout: 0.0

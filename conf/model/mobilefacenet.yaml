# A face network of one million parameters, for phones.
_target_: trainers.domains.recognition.models.MobileFaceNet
embedding_size: 128
dropout: 0.0
checkpointing: false

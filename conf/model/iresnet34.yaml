# ArcFace's ResNet-34 for 112×112 faces. weights= takes arcface_torch's model.pt.
_target_: trainers.domains.recognition.models.IResNet34
embedding_size: 512
dropout: 0.0
checkpointing: false

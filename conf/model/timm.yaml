# Any image model of timm, ViTs included. Needs the timm extra.
_target_: trainers.domains.images.timm_model.timm_model
name: resnet18.a1_in1k
pretrained: true
stage: null
embedding_size: null
dropout: null
checkpointing: false

# The learning rates of the model options that start from pretrained weights, for each optimizer.
# They apply unless you, a task or a recipe set optimizer.lr.
timm:
  adam: 1.0e-4
  adamw: 1.0e-4
  muon: 1.0e-4
  lamb: 1.0e-3
  novograd: 1.0e-3
  sgd: 0.01
transformer:
  adam: 5.0e-5
  adamw: 5.0e-5
  muon: 5.0e-5
  lamb: 1.0e-3
  novograd: 1.0e-3
  sgd: 1.0e-3

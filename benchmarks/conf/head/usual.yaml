# The usual Partial FC: a dense parameter, indexed in autograd and stepped by torch.optim.
_target_: benchmarks.usual_head.UsualHead
sample_rate: 0.1

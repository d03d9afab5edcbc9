# A small QuartzNet for speech, 2x2. Each width but the last is a stage of blocks.
_target_: trainers.domains.speech.model.QuartzNet
widths: [48, 48, 48]
kernels: [9, 9, 5]
blocks: 1
repeats: 2
dropout: 0.0
tokenizer: null
lower_case: null

# QuartzNet at its published size: 15 blocks of 5 convolutions, 18.9M parameters.
_target_: trainers.domains.speech.model.QuartzNet15x5
widths: [256, 256, 512, 512, 512, 512]
kernels: [33, 39, 51, 63, 75, 87]
blocks: 3
repeats: 5
dropout: 0.0
tokenizer: null
lower_case: null

width: 1
lr: 0.1

width: 9
lr: 0.1

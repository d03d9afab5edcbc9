# @package _global_
defaults: [{/optimizer: adamw}, _self_]
task: {_target_: own.Fit}
model: {_target_: own.net}
dataset: {_target_: own.Rows, path: data/rows.npy}

# Its keys have the names of ours, and other meanings.
defaults:
  - schema
  - model: small
  - _self_

seed: fixed
trainer: {batch_size: many}
sweep: 1
output_dir: ${hydra:runtime.output_dir}/results
name: run-${now:%H%M%S%f}
doubled: ${double:${x}}
never_read: ${oc.env:NOT_SET}

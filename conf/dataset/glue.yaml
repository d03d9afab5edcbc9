# One of the nine GLUE tasks, from the folder of its TSV files.
_target_: trainers.domains.text.data.Glue
name: mrpc
path: ???
val_path: null
test_path: null
max_damaged: 0

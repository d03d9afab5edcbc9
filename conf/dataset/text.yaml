# Your own table with named columns; for masked_lm, also plain text.
_target_: trainers.domains.text.data.TextFiles
path: ???
val_path: null
test_path: null
columns: [text]
label_column: label
exact_labels: false
regression: false
holdout: auto
folds: null
fold: 0
balance: 0.0
max_damaged: 0

# SQuAD 1.1 or 2.0, as its own JSON files or as the datasets library saves it.
_target_: trainers.domains.text.squad.Squad
path: ???
val_path: null
test_path: null
holdout: auto
folds: null
fold: 0
max_damaged: 0

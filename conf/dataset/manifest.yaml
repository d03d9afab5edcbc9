# A NeMo manifest: JSON lines with audio_filepath, duration, text and optionally offset.
_target_: trainers.domains.speech.data.Manifest
path: ???
val_path: null
test_path: null
sample_hz: 16000
holdout: auto
folds: null
fold: 0
max_damaged: 0
augment:
  freq_masks: 2
  freq_width: 0.2
  time_masks: 2
  time_width: 0.05

# Generated two-word clips, in which each letter is a chord. Needs no files.
_target_: trainers.domains.speech.data.SyntheticSpeech
num_samples: 640
sample_hz: 8000
holdout: 0.1
folds: null
fold: 0
augment:
  freq_masks: 0
  freq_width: 0.2
  time_masks: 0
  time_width: 0.05

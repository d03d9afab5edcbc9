# A Hugging Face model by name or from a configuration file; with neither, a tiny untrained BERT.
_target_: trainers.domains.text.model.transformer
name: null
config: null
tokenizer: null
lower_case: null
dropout: null
checkpointing: false

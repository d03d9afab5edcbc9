"""Uses a trained model, for `eval`, `predict`, `export`, `audit` and `launcher.load_model`.

The command's process checks the overrides (`request`) and composes a config (`config`), without
torch. The job's process then builds the task and does the work (`commands`).
"""

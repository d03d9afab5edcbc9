"""What the trainer needs from the operating system: files, memory, processes and GPUs."""

"""Time and memory of the Partial FC head. Run `python -m benchmarks.head --help`."""

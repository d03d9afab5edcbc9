"""The command line, config checks, run folders and job processes. Nothing here is public yet."""

__all__: list[str] = []

"""`python -m launcher` and the `launcher` script."""

import io
import os
import sys


def main() -> None:
    # The working folder goes last on the import path, however we were started. A `_target_`
    # there can then be imported, and a `trainers/` there doesn't hide ours.
    here = os.getcwd()
    if sys.path and os.path.abspath(sys.path[0]) == here:
        del sys.path[0]
    sys.path.append(here)

    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # as stderr does, in an ASCII locale

    from launcher.cli import run_command

    sys.exit(run_command(sys.argv[1:]))


if __name__ == "__main__":
    main()

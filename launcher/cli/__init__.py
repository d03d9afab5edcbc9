"""The command line. `parser.py` lists the commands, and the module that has each."""

import os
import signal
import sys
from collections.abc import Sequence

from launcher.cli.parser import parse
from launcher.secrets import hide_in_argv, redact
from trainers.errors import InputError


def run_command(arguments: Sequence[str]) -> int:
    """Run the command that the arguments name, and return its exit code."""
    hide_in_argv()  # this comes first, since an error may repeat an argument
    try:
        args = parse(arguments)
        code = args.handler(args)
        sys.stdout.flush()  # so that a closed pipe is noticed here
        return code
    except InputError as error:
        if os.environ.get("LOCAL_RANK", "0") == "0":
            for problem in error.args:
                print(redact(f"error: {problem}"), file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:  # as in `launcher --help | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE

"""Failures whose message says everything, and which are shown without a traceback."""


class InputError(ValueError):
    """A setting or a file is wrong. The message names it, and the fix."""


class TrainingError(RuntimeError):
    """The run can't go on, for a reason that the message explains."""

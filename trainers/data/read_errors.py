"""Names the sample behind an error, and brings a loader worker's error home in a few lines."""

import traceback
from contextlib import suppress
from pathlib import Path

from torch.utils.data import get_worker_info

from trainers.data.protocols import names_samples
from trainers.errors import InputError, TrainingError

_NOTE = "This happened while reading "
_OUR_FOLDER = Path(__file__).parents[1]
_SHOWN_FRAMES = 4


def note_sample(error: Exception, sample: str) -> None:
    """Add what was being read to an error, unless code further in has named it already."""
    if not _sample_of(error):
        error.add_note(f"{_NOTE}{sample}.")


def sample_name(data: object, index: int) -> str:
    """Return a sample's index, with the data set's own name for it if it can give one."""
    with suppress(Exception):  # naming may fail for the same reason as reading
        if names_samples(data):
            return f"{index} ({data.name(index)})"
    return str(index)


def from_worker(error: Exception) -> InputError | TrainingError:
    """Return the error for a reader to yield, or raise it if this is no loader worker.

    An exception that a worker raises would come back buried in two tracebacks.
    """
    if isinstance(error, InputError):
        return error
    if not (worker := get_worker_info()):
        raise error
    frames = traceback.extract_tb(error.__traceback__)
    theirs = [frame for frame in frames if not Path(frame.filename).is_relative_to(_OUR_FOLDER)]
    if len(theirs) > _SHOWN_FRAMES:  # the first is the data set's own line
        theirs = [theirs[0], *theirs[1 - _SHOWN_FRAMES :]]
    return TrainingError(
        f"Loader worker {worker.id} could not read {_sample_of(error) or 'a batch'}: "
        f"{type(error).__name__}: {error}\n{''.join(traceback.format_list(theirs or frames[-1:]))}"
        "For the whole traceback, or a debugger, set trainer.workers=0."
    )


def _sample_of(error: Exception) -> str | None:
    notes = (note for note in getattr(error, "__notes__", ()) if note.startswith(_NOTE))
    return next((note.removeprefix(_NOTE).removesuffix(".") for note in notes), None)

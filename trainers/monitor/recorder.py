"""Writes a run's events to `metrics.jsonl` and `plots.json`, and sends them to its trackers."""

import json
import logging
import math
import os
import time
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from trainers.errors import InputError, TrainingError
from trainers.monitor.console import FILE_ONLY
from trainers.monitor.delivery import Delivery, RemoteDelivery
from trainers.monitor.plots import Plot
from trainers.monitor.tracker import RunInfo, Tracker
from trainers.monitor.values import Histogram, Values, convert, is_image, numbers_in
from trainers.system.atomic_write import replace_file

if TYPE_CHECKING:
    from PIL.Image import Image

log = logging.getLogger(__name__)

_SECONDS_BETWEEN_PLOTS = 60


class Recorder:
    """Records what a run logs. It writes nothing until it is started, which only rank 0 does.

    Args:
        trackers: The trackers, by their names in the config.
        images: Where pictures of the user's data go. That is every picture but a plot of scores.
    """

    def __init__(
        self, trackers: Mapping[str, Tracker], images: Literal["local", "all", "none"] = "local"
    ) -> None:
        for tracker in trackers.values():
            if not isinstance(tracker, Tracker):
                raise InputError(
                    f"tracker: {type(tracker).__name__} must be a subclass of trainers.Tracker."
                )
        self._trackers, self._images = trackers, images
        self._deliveries: list[Delivery] = []
        self._events: EventLog | None = None
        self._plotted_at = time.monotonic()

    def start(self, run: RunInfo, keep_events: int, redact: Callable[[str], str] = str) -> None:
        """Open the run's files and trackers. `redact` takes the secrets out of logged text."""
        self._events = EventLog(run.directory / "metrics.jsonl", keep_events)
        self._directory, self._redact = run.directory, redact
        # Remote trackers come first, so that they are forked before a local one starts threads.
        for name, tracker in sorted(self._trackers.items(), key=lambda item: item[1].is_local):
            delivery = (Delivery if tracker.is_local else RemoteDelivery)(name, tracker, run)
            self._deliveries.append(delivery)
            sent_earlier = delivery.start(self._events.count)
            for step, numbers in self._events.read(sent_earlier):
                delivery.log("log_metrics", step, numbers)

    def record(self, step: int, values: Values, final: bool = False) -> dict[str, float]:
        """Log the values, and return the numbers among them, which make one event.

        Our own plots are drawn if they are `final`, and otherwise at most once a minute.
        """
        converted = convert(values)  # on every rank, so that all refuse the same values
        numbers = numbers_in(converted)
        if not self._events:
            return numbers
        if numbers:
            self._events.append(step, numbers)
            for delivery in self._deliveries:
                delivery.log("log_metrics", step, dict(numbers))
        plots_due = final or time.monotonic() - self._plotted_at >= _SECONDS_BETWEEN_PLOTS
        if plots_due and _save_plots(self._directory, converted, self._images != "none"):
            self._plotted_at = time.monotonic()
        for name, value in converted.items():
            if isinstance(value, str):
                log.info("step %d  %s: %s", step, name, value, extra=FILE_ONLY)
                for delivery in self._deliveries:
                    delivery.log("log_text", step, name, self._redact(value))
            elif isinstance(value, Histogram):
                for delivery in self._deliveries:
                    delivery.log("log_histogram", step, name, value.counts, value.edges)
            elif is_image(value) or (isinstance(value, Plot) and plots_due):
                self._log_picture(step, name, value)
        return numbers

    def sync(self) -> None:
        """Put the events on disk, and flush the trackers. A checkpoint must come after this."""
        if self._events:
            self._events.sync()
            for delivery in self._deliveries:
                delivery.flush(self._events.count)

    def close(self, status: str = "finished") -> None:
        """Close the trackers, all at once, and wait a bounded time for the remote ones."""
        deliveries, self._deliveries = self._deliveries, []
        for delivery in deliveries:
            delivery.close(status)
        for delivery in deliveries:
            delivery.wait()

    def _log_picture(self, step: int, name: str, picture: "Image | Plot") -> None:
        receivers = [delivery for delivery in self._deliveries if delivery.implements("log_image")]
        shows_data = not isinstance(picture, Plot) or picture.shows_data
        if shows_data and self._images == "none":
            return
        if shows_data and self._images == "local":
            receivers = [delivery for delivery in receivers if delivery.tracker.is_local]
        if not receivers:
            return
        try:
            image = picture.render() if isinstance(picture, Plot) else picture
            for delivery in receivers:
                delivery.log("log_image", step, name, image.convert("RGB"))
        except Exception as error:  # a failing picture must not end the run
            log.warning("Could not draw %s: %r", name, error)
        if isinstance(picture, Plot):
            self._plotted_at = time.monotonic()


def finite_or_none(values: Mapping[str, float]) -> dict[str, float | None]:
    """Return the values with None in place of NaN and the infinities, which JSON lacks."""
    return {name: value if math.isfinite(value) else None for name, value in values.items()}


class EventLog:
    """A run's `metrics.jsonl`, with one line of strict JSON for each event."""

    def __init__(self, path: Path, keep: int) -> None:
        """Open the file, and drop all but the first `keep` events, which the checkpoint covers."""
        path.touch()
        with path.open("r+b") as file:
            lengths = [len(line) for line in islice(file, keep) if line.endswith(b"\n")]
            file.truncate(sum(lengths))
        self._path = path
        # Held open, so that no event goes to another run that has taken the folder's place.
        self._file = path.open("ab", buffering=0)
        weakref.finalize(self, self._file.close)
        self.count = len(lengths)

    def read(self, first: int) -> Iterator[tuple[int, dict[str, float]]]:
        """Yield each event's step and values, from this event on. A null becomes NaN."""
        with self._path.open("rb") as file:
            for line in islice(file, first, None):
                event = json.loads(line)
                step = event.pop("step")
                yield step, {name: math.nan if x is None else x for name, x in event.items()}

    def append(self, step: int, values: Mapping[str, float]) -> None:
        line = (json.dumps({"step": step, **finite_or_none(values)}) + "\n").encode()
        while line:  # a disk that fills up takes only a part, and raises at the next attempt
            line = line[self._file.write(line) :]
        self.check_is_in_place()
        self.count += 1

    def sync(self) -> None:
        os.fsync(self._file.fileno())
        self.check_is_in_place()

    def check_is_in_place(self) -> None:
        """Stop the run before it writes anything else to a folder that is no longer its own."""
        with suppress(FileNotFoundError):
            if os.path.samestat(os.fstat(self._file.fileno()), self._path.stat()):
                return
        raise TrainingError(f"{self._path} was deleted or moved while its job was running.")


def _save_plots(run: Path, values: Mapping[str, object], with_samples: bool) -> bool:
    """Update `plots.json` with the plots that the report draws, and return whether there are any.

    Without `with_samples`, a plot that shows the user's data is left out, and its older version is
    removed.
    """
    plots = {name: x for name, x in values.items() if isinstance(x, Plot) and x.data}
    if not plots:
        return False
    file, saved = run / "plots.json", dict[str, Any]()
    with suppress(OSError, ValueError, TypeError):
        saved |= json.loads(file.read_bytes())
    try:
        for name, plot in plots.items():
            if plot.data and (with_samples or not plot.shows_data):
                saved[name] = plot.data()
            else:
                saved.pop(name, None)
        replace_file(file, json.dumps(saved, separators=(",", ":")).encode())
    except Exception as error:  # a failing picture must not end the run
        log.warning("Could not write %s: %r", file, error)
    return True

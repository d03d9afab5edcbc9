"""Sends a run's events to `metrics.jsonl` and to its trackers."""

import logging
import time
from collections.abc import Callable, Mapping
from typing import Literal

from PIL.Image import Image

from trainers.errors import InputError
from trainers.monitor.console import FILE_ONLY
from trainers.monitor.delivery import Delivery, RemoteDelivery
from trainers.monitor.events import EventLog
from trainers.monitor.plot_file import save_plots
from trainers.monitor.plots import Plot
from trainers.monitor.tracker import RunInfo, Tracker
from trainers.monitor.values import Histogram, Values, convert, numbers_in

log = logging.getLogger(__name__)

_SECONDS_BETWEEN_PLOTS = 60


class Recorder:
    """Writes nothing until it is started, which happens on rank 0 only.

    Args:
        trackers: The trackers, by their names in the config.
        images: Where pictures of the user's data go. Any picture but a plot of scores is one.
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
        self._plotted = time.monotonic()

    def start(self, run: RunInfo, keep_events: int, redact: Callable[[str], str] = str) -> None:
        """`redact` takes the secrets out of logged text."""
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
        """Returns the numbers among the values. If there are any, they make one event.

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
        plots_due = final or time.monotonic() - self._plotted >= _SECONDS_BETWEEN_PLOTS
        if plots_due and save_plots(self._directory, converted, self._images != "none"):
            self._plotted = time.monotonic()
        for name, value in converted.items():
            if isinstance(value, str):
                log.info("step %d  %s: %s", step, name, value, extra=FILE_ONLY)
                for delivery in self._deliveries:
                    delivery.log("log_text", step, name, self._redact(value))
            elif isinstance(value, Histogram):
                for delivery in self._deliveries:
                    delivery.log("log_histogram", step, name, value.counts, value.edges)
            elif isinstance(value, Image) or (isinstance(value, Plot) and plots_due):
                self._log_picture(step, name, value)
        return numbers

    def sync(self) -> None:
        """Call before a checkpoint, which promises that its events are on disk."""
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

    def _log_picture(self, step: int, name: str, picture: Image | Plot) -> None:
        receivers = [delivery for delivery in self._deliveries if delivery.takes("log_image")]
        shows_data = isinstance(picture, Image) or picture.shows_data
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
        except Exception as error:  # a picture is not worth a run
            log.warning("Could not draw %s: %r", name, error)
        if isinstance(picture, Plot):
            self._plotted = time.monotonic()

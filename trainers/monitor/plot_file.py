"""A run's `plots.json`: the newest data of each plot that `launcher report` can draw."""

import json
import logging
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from trainers.atomic_write import replace_file
from trainers.monitor.plots import Plot

log = logging.getLogger(__name__)


def save_plots(run: Path, values: Mapping[str, object], with_samples: bool) -> bool:
    """Add to what the file holds, and return whether any of the values belongs there.

    Without `with_samples`, a plot that shows the user's data is left out, and its older version
    is removed.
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
    except Exception as error:  # a picture is not worth a run
        log.warning("Could not write %s: %r", file, error)
    return True

"""Replaces hidden values in text, and in a stream of text that arrives in pieces.

Run as a script, this is the process that filters a job's output. It then starts without
site-packages, so it imports only the standard library.
"""

import codecs
import json
import os
import re
import select
import socket
import termios
from collections.abc import Mapping
from contextlib import suppress

#: How long a terminal waits for the rest of what may be a hidden value, as at a prompt.
_SECONDS_TO_HOLD = 0.3
_REFERENCE = r"\$\{oc\.env:\w+"


def is_number(text: str) -> bool:
    try:
        float(text)
    except ValueError:
        return False
    return True


def is_common(text: str) -> bool:
    """Return whether the text may turn up by chance, inside a number, a name or a path."""
    is_word = text.isalpha() and text.islower() and len(text) < 12
    return len(text) < 6 or is_word or is_number(text)


class Masks:
    """Values to hide, each with the text that is shown in its place."""

    def __init__(self, replacements: Mapping[str, str]) -> None:
        self.replacements = replacements
        patterns = [_pattern(value) for value in sorted(replacements, key=len, reverse=True)]
        # A reference matches as itself, so that masking twice changes nothing.
        self.pattern = re.compile("|".join([_REFERENCE, *patterns]))

    def replacement(self, match: re.Match[str]) -> str:
        return self.replacements.get(match[0], match[0])

    def apply(self, text: str) -> str:
        return self.pattern.sub(self.replacement, text)


def _pattern(value: str) -> str:
    """Return a regex for a value. A common one must stand alone, unlike in 0.123456 or val/loss."""
    if is_common(value):
        return rf"(?<!\w)(?<!\w[./])(?<!\x1b\[){re.escape(value)}(?![./]?\w)"
    return re.escape(value)


class StreamMask:
    """Masks a stream. Text that may be the start of a value is held back until more arrives."""

    def __init__(self, masks: Masks) -> None:
        self._masks = masks
        self._decoder = codecs.getincrementaldecoder("utf-8")("surrogateescape")
        self._passed = ""  # the last characters, which tell whether a value stands alone
        self.held = ""

    def feed(self, data: bytes, flush: bool = False) -> bytes:
        """Return what can be written now. With `flush`, that is everything."""
        text = self._passed + self.held + self._decoder.decode(data, flush)
        position, pieces = len(self._passed), []
        end = len(text) if flush else self._start_of_open_value(text, position)
        for match in self._masks.pattern.finditer(text, position):
            if match.start() >= end:
                break
            pieces += [text[position : match.start()], self._masks.replacement(match)]
            position = match.end()
        end = max(end, position)
        pieces.append(text[position:end])
        self._passed, self.held = text[:end][-2:], text[end:]
        return "".join(pieces).encode("utf-8", "surrogateescape")

    def _start_of_open_value(self, text: str, first: int) -> int:
        """Return where an unfinished value may begin in the text's last line, or else its end."""
        values = self._masks.replacements
        # After a common value, a dot or a slash leaves open whether it stands alone.
        endings = [value + mark for value in values for mark in "./"]
        first = max(first, text.rfind("\n") + 1, len(text) - max(map(len, endings), default=0))
        for start in range(first, len(text)):
            if any(ending.startswith(text[start:]) for ending in endings):
                return start
        return len(text)


class _Channel:
    """Copies from a pipe or a pseudo-terminal to a descriptor, through a mask."""

    def __init__(self, source: int, target: int, masks: Masks) -> None:
        self._source, self._target, self._mask = source, target, StreamMask(masks)
        self._is_terminal = os.isatty(target)
        self.is_open = True

    def fileno(self) -> int:
        return self._source

    @property
    def keeps_terminal_waiting(self) -> bool:
        return self._is_terminal and bool(self._mask.held)

    def copy(self) -> None:
        try:
            data = os.read(self._source, 1 << 16)
        except OSError:  # this is how a pseudo-terminal ends
            data = b""
        self.is_open = bool(data)
        self._write(self._mask.feed(data, flush=not data))
        if self._is_terminal:
            with suppress(termios.error):  # the window may have been resized, or closed
                termios.tcsetwinsize(self._source, termios.tcgetwinsize(self._target))

    def drain(self) -> None:
        """Copy what has been written so far, also if a stray process goes on writing."""
        for _ in range(64):
            if self.is_open and select.select([self], [], [], 0)[0]:
                self.copy()
        self.flush()

    def flush(self) -> None:
        self._write(self._mask.feed(b"", flush=True))

    def _write(self, data: bytes) -> None:
        with suppress(OSError):  # a closed terminal or a full disk must not block the job
            while data:
                data = data[os.write(self._target, data) :]


def _filter_output(control: socket.socket) -> None:
    """Copy until every writer has gone. The launcher closes `control` once the job has ended."""
    request = json.loads(control.makefile("rb").readline())
    masks = Masks(request["masks"])
    channels = [_Channel(source, target, masks) for source, target in request["channels"]]
    watched: list[socket.socket | _Channel] = [control, *channels]
    while any(channel.is_open for channel in channels):
        waiting = [channel for channel in channels if channel.keeps_terminal_waiting]
        ready = select.select(watched, [], [], _SECONDS_TO_HOLD if waiting else None)[0]
        for channel in channels:
            if control in ready:
                channel.drain()
            elif channel in ready:
                channel.copy()
            elif channel in waiting and not ready:
                channel.flush()
        if control in ready:
            watched.remove(control)
            control.close()
        watched = [each for each in watched if isinstance(each, socket.socket) or each.is_open]


if __name__ == "__main__":
    _filter_output(socket.socket(fileno=0))

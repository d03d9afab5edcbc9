"""Makes a large process cheaper to fork, which the tests do thousands of times."""

import ctypes
from pathlib import Path

_MADV_COLLAPSE = 25


def move_to_huge_pages():
    """Ask Linux to hold this process's heap in huge pages. Before 6.1, it declines."""
    libc = ctypes.CDLL(None)
    for line in Path("/proc/self/maps").read_text().splitlines():
        addresses, access, _, _, _, *name = line.split()
        if access == "rw-p" and name in ([], ["[heap]"]):
            start, end = (int(address, 16) for address in addresses.split("-"))
            libc.madvise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), _MADV_COLLAPSE)

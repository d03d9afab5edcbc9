"""Makes the C library hand the memory of a freed tensor back to the system."""

import ctypes
import platform

_M_MMAP_THRESHOLD = -3  # from glibc's malloc.h


def return_freed_tensors() -> None:
    """Give each block of a mebibyte or more its own mapping, which ends when the block is freed.

    Left alone, glibc comes to keep blocks of up to 32 MiB for itself. FSDP frees and gathers
    weights all the time, and the gaps between them grow as large as the whole model.
    """
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 2**20)

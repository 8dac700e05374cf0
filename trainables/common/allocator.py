"""Memory management settings of a process: glibc's allocator and the garbage collector."""

import ctypes
import gc
import platform
from collections.abc import Iterator
from contextlib import contextmanager

# For child processes. Huge pages can only be requested through the environment.
ALLOCATOR_ENVIRONMENT = {
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": str(2**33),
    "MALLOC_ARENA_MAX": "1",  # other threads' arenas ignore the trim threshold
    "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1",
}

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


def configure_allocator() -> None:
    """Make glibc retain freed memory, which avoids page faults for each large tensor."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)


@contextmanager
def disable_gc() -> Iterator[None]:
    """Disable the cyclic garbage collector, in all threads, within the block."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()

"""Settings of the whole process, which our own programs make and the library never does."""

import ctypes
import os
import platform


def tune_process() -> None:
    """Before torch is imported."""
    # Idle threads soon sleep. Left to spin, they slow a pass severalfold on a machine that is busy.
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", "2000")
    # glibc hands each large tensor back to the kernel, and the next pays in page faults.
    if platform.libc_ver()[0] == "glibc":
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # torch then asks for huge pages
        trim_threshold, mmap_max = -1, -4
        libc = ctypes.CDLL(None)
        libc.mallopt(trim_threshold, 1 << 30)
        libc.mallopt(mmap_max, 0)

"""What tests need from the operating system, and marks for those that it cannot serve."""

import ctypes
import mmap
import os
import sys
import tempfile
from contextlib import suppress

import numpy as np
import pytest


def _can_link():
    """Windows grants it only to some users, and Wine pretends to."""
    with tempfile.TemporaryDirectory() as folder, suppress(OSError):
        os.symlink("target", os.path.join(folder, "link"))
        return os.path.islink(os.path.join(folder, "link"))
    return False


POSIX, SYMLINKS = os.name == "posix", _can_link()
posix_only = pytest.mark.skipif(not POSIX, reason="needs fork, /dev/fd, file modes or resource limits")
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
needs_symlinks = pytest.mark.skipif(not SYMLINKS, reason="this system makes no symbolic links")


def slashed(text):
    """With paths spelled as on POSIX."""
    return text.replace(os.sep, "/")


def _forbid(address, size):
    if sys.platform == "win32":
        no_access, previous = 1, ctypes.c_ulong()
        assert ctypes.windll.kernel32.VirtualProtect(address, size, no_access, ctypes.byref(previous))
    else:
        assert ctypes.CDLL(None).mprotect(address, size, 0) == 0


def fenced(array, at_end):
    """A copy beside an unreadable page, which catches overruns without a sanitizer."""
    page = mmap.PAGESIZE
    size = -(-array.nbytes // page) * page
    memory = np.frombuffer(mmap.mmap(-1, size + 2 * page), np.uint8)
    for start in (0, page + size):
        _forbid(ctypes.c_void_p(memory.ctypes.data + start), ctypes.c_size_t(page))
    copy = np.ndarray(array.shape, array.dtype, memory, page + (size - array.nbytes) * at_end)
    copy[...] = array
    return copy

"""All that differs between operating systems. No other module tells them apart."""

from __future__ import annotations

import ctypes
import errno
import glob
import math
import mmap
import os
import re
import signal
import stat
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import IO

import threadpoolctl

WINDOWS = sys.platform == "win32"
STDOUT = "/dev/stdout"  # also where there is no such file
_MAX_LINKS = 40  # as many as Linux follows
# What network shares, FAT and mounted buckets answer to the calls that they lack.
_UNSUPPORTED = {errno.EINVAL, errno.ENOLCK, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP}

if sys.platform == "win32":
    import msvcrt
    from ctypes import wintypes

    _kernel32 = ctypes.WinDLL("kernel32", use_last_error=True)
    _kernel32.CreateFileW.restype = wintypes.HANDLE
    ARM = "ARM64" in sys.version  # of this Python, which the processor may be emulating
    STOP_SIGNAL = signal.SIGBREAK
else:
    import fcntl

    ARM = os.uname().machine in ("aarch64", "arm64")
    STOP_SIGNAL = signal.SIGTERM  # how a scheduler asks a program to end


def _read_words(path: str) -> list[str]:
    try:
        with open(path) as file:
            return file.read().split()
    except OSError:
        return []


# The processor


def data_caches() -> Iterator[tuple[int, int]]:
    """The level and the bytes of each data cache that the system lists."""
    if sys.platform == "win32":
        records, length = (wintypes.DWORD * 8 * 1024)(), wintypes.DWORD(32 * 1024)
        if _kernel32.GetLogicalProcessorInformation(records, ctypes.byref(length)):
            for cores, _, relation, _, level, size, kind, _ in records[: length.value // 32]:
                if cores & 1 and relation == 2 and kind in (0, 2):  # the first core's unified and data caches
                    yield level & 0xFF, size
    else:
        yield from listed_caches("/sys/devices/system/cpu/cpu0/cache")


def listed_caches(folder: str) -> Iterator[tuple[int, int]]:
    for cache in glob.glob(f"{glob.escape(folder)}/index*"):
        with suppress(ValueError):
            [kind], [level], [size] = (_read_words(f"{cache}/{name}") for name in ("type", "level", "size"))
            if kind != "Instruction":
                yield int(level), int(size.removesuffix("K")) << 10


def quota_cores(root: str = "/sys/fs/cgroup", membership: str = "/proc/self/cgroup") -> float:
    """The tightest CPU quota on this process's control group and those above it, in either version."""
    groups = {"": "", "cpu": ""}  # by controller; version 2 names none
    for line in _read_words(membership):
        with suppress(ValueError):
            _, controllers, group = line.split(":", 2)
            groups.update(dict.fromkeys(controllers.split(","), group))

    def lineage(mount: str, group: str) -> list[str]:
        folders = group.rstrip("/").split("/")
        return [mount + "/".join(folders[: depth + 1]) for depth in range(len(folders))]

    limits = [_read_words(f"{folder}/cpu.max") for folder in lineage(root, groups[""])]
    for mount in ("cpu", "cpu,cpuacct", "cpuacct,cpu"):
        for folder in lineage(f"{root}/{mount}", groups["cpu"]):
            limits.append(
                _read_words(f"{folder}/cpu.cfs_quota_us") + _read_words(f"{folder}/cpu.cfs_period_us")
            )
    quotas = (int(words[0]) / int(words[1]) for words in limits if len(words) == 2 and words[0].isdigit())
    return min(quotas, default=math.inf)


def cores_before_openmp() -> set[int]:
    """The process's cores, if OpenMP is set to pin the thread that loads it to one of them; else none.

    Threads that are started afterwards would inherit that one core.
    """
    bind = os.environ.get("OMP_PROC_BIND", "").strip().lower()
    binds = bind != "false" if bind else any(map(os.environ.get, ("OMP_PLACES", "GOMP_CPU_AFFINITY")))
    if sys.platform != "linux" or not binds:
        return set()
    cores = os.sched_getaffinity(0)
    for loaded in threadpoolctl.ThreadpoolController().select(user_api="openmp").lib_controllers:
        with suppress(AttributeError):  # before OpenMP 4.5
            for place in range(loaded.dynlib.omp_get_num_places()):
                numbers = (ctypes.c_int * loaded.dynlib.omp_get_place_num_procs(place))()
                loaded.dynlib.omp_get_place_proc_ids(place, numbers)
                cores.update(numbers)
    return cores


def allowed_cores() -> int:
    """How many cores the calling thread may run on."""
    if sys.platform == "linux":
        return len(os.sched_getaffinity(0))
    if sys.platform == "win32":
        own, every, process = ctypes.c_size_t(), ctypes.c_size_t(), wintypes.HANDLE(-1)
        # The masks show only one group of 64 cores, so they count only where they say something.
        known = _kernel32.GetProcessAffinityMask(process, ctypes.byref(own), ctypes.byref(every))
        if known and own.value not in (0, every.value):
            return own.value.bit_count()
    return os.cpu_count() or 1


# Memory


def mapping_lines() -> list[str]:
    """What Linux lists about the process's memory, a line for each mapping. Elsewhere, nothing."""
    if sys.platform == "linux":
        with suppress(OSError), open("/proc/self/maps", errors="surrogateescape") as lines:
            return list(lines)
    return []


def release_mapped(mapping: mmap.mmap, address: int, start: int, length: int) -> None:
    """Stop counting part of the shared mapping at `address` against this process. Its data stay."""
    if sys.platform == "win32":  # unlocking pages that are not locked takes them out of the working set
        _kernel32.VirtualUnlock(ctypes.c_void_p(address + start), ctypes.c_size_t(length))
    else:
        with suppress(OSError):  # locked pages stay
            mapping.madvise(mmap.MADV_DONTNEED, start, length)


# Files


def file_key(file: str | os.PathLike[str] | int) -> tuple[int, int | str] | None:
    """What every path, link and descriptor of one file has in common. None if nothing is there."""
    file = 1 if file == STDOUT else file
    try:
        status = os.stat(file)
    except (OSError, ValueError):
        return None
    if not status.st_ino and not isinstance(file, int) and stat.S_ISREG(status.st_mode):
        # Of a file that is in use, Windows may have given only what its folder lists.
        with suppress(OSError), open(file, "rb") as opened:
            status = os.fstat(opened.fileno())
    # Windows numbers neither pipes and devices nor the files on some shares.
    return status.st_dev, status.st_ino or (str(file) if isinstance(file, int) else os.path.realpath(file))


def descriptor_behind(path: str | os.PathLike[str]) -> int | str | None:
    """The open file that `path` stands for: our own descriptor, or the link to another process's."""
    name = os.fspath(path)
    if name == STDOUT:
        return 1
    for _ in range(_MAX_LINKS):  # one at a time, as realpath would go on to the file behind the descriptor
        folder, leaf = os.path.realpath(os.path.dirname(name)), os.path.basename(name)
        if leaf.isdecimal() and (table := re.fullmatch(r"/dev/fd|/proc/(\d+)(/task/\d+)?/fd", folder)):
            return int(leaf) if table[1] in (None, str(os.getpid())) else name
        if not os.path.islink(name):
            break
        name = os.path.join(folder, os.readlink(name))
    key = file_key(path)  # as in `-o all.csv >> all.csv`
    return next((descriptor for descriptor in (1, 2) if key and key == file_key(descriptor)), None)


def permissions_to_keep(path: os.PathLike[str]) -> int | None:
    """The mode that a file's replacement should have. On Windows the folder decides who may read it."""
    return None if WINDOWS or not os.path.exists(path) else stat.S_IMODE(os.stat(path).st_mode)


def flush_to_disk(stream: IO[bytes]) -> None:
    stream.flush()
    try:
        os.fsync(stream.fileno())
    except OSError as error:
        if error.errno not in _UNSUPPORTED:
            raise


def replace(source: str | os.PathLike[str], target: str | os.PathLike[str]) -> None:
    """os.replace. Windows refuses while either file is open, as a new one briefly is in a virus scanner."""
    if not WINDOWS:
        return os.replace(source, target)
    for pause in (0.01, 0.03, 0.1, 0.3, 0.6, 0):
        with suppress(PermissionError):
            return os.replace(source, target)
        time.sleep(pause)
    raise PermissionError(errno.EACCES, "it is open in a program, or read-only", os.fspath(target))


def open_locked(path: str | os.PathLike[str]) -> IO[bytes]:
    """Open or create a file, unbuffered, that can be renamed or deleted while it is open.

    Raises BlockingIOError if it is open in this way already. A file system without locks cannot tell.
    """
    if sys.platform == "win32":
        read_and_write, others_read_and_delete, open_always, sharing_violation = 0xC0000000, 5, 4, 32
        access = wintypes.DWORD(read_and_write)
        handle = _kernel32.CreateFileW(
            os.fspath(path), access, others_read_and_delete, None, open_always, 0, None
        )
        if handle != wintypes.HANDLE(-1).value:
            return open(msvcrt.open_osfhandle(handle, os.O_NOINHERIT), "r+b", buffering=0)
        if (code := ctypes.get_last_error()) == sharing_violation:
            raise BlockingIOError(errno.EAGAIN, ctypes.FormatError(code), os.fspath(path))
        raise OSError(None, ctypes.FormatError(code), os.fspath(path), code)
    else:
        stream = open(os.open(path, os.O_RDWR | os.O_CREAT, 0o666), "r+b", buffering=0)  # noqa: SIM115
        try:
            fcntl.flock(stream, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            stream.close()
            raise
        except OSError:
            pass
        return stream


def expand_wildcards(path: str) -> list[str]:
    """The paths that a shell would have given in place of this argument, where shells leave that undone."""
    unexpanded = WINDOWS and re.search(r"[*?]", path) and not os.path.exists(path)
    return (unexpanded and sorted(glob.glob(path.replace("[", "[[]")))) or [path]

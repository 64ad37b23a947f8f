"""Peak memory, with each contender in a process that has run nothing else.

Starting Python and importing the peers takes seconds, so a server does that once and never computes. It
forks a child to build each trial, and that child forks again for each contender. All of them are held to one
thread, because thread pools do not survive a fork.
"""

import ctypes
import multiprocessing
import os
import signal
import sys
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from importlib import import_module
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from benchmarks.case import Setup, Trial
from benchmarks.result import Result
from benchmarks.timing import held_to

TIME_LIMIT = 120  # seconds, for one fork


def resident_megabytes() -> dict[str, float]:
    lines = (line.split() for line in Path("/proc/self/status").read_text().splitlines())
    return {words[0].rstrip(":"): int(words[1]) * 1024 / 1e6 for words in lines if words[-1:] == ["kB"]}


def can_measure() -> bool:
    """On Linux with glibc."""
    linux = os.name == "posix" and os.access("/proc/self/clear_refs", os.W_OK)
    return linux and hasattr(ctypes.CDLL(None), "malloc_trim")


def _in_a_fork(function: Callable[[], Any]) -> Any:
    """The function's result, or None if the child failed."""
    near, far = multiprocessing.Pipe(duplex=False)
    if not (child := os.fork()):
        try:
            signal.alarm(TIME_LIMIT)
            far.send(function())
        except Exception:
            sys.excepthook(*sys.exc_info())
        finally:
            os._exit(0)
    far.close()
    try:
        return near.recv()
    except EOFError:
        return None
    finally:
        os.waitpid(child, 0)


def _peak(setup: Setup) -> float:
    """How far resident memory rises over the set-up and one call, code and mapped files aside."""
    ctypes.CDLL(None).malloc_trim(0)  # memory that was freed, and is used again, must count
    Path("/proc/self/clear_refs").write_text("5")
    start = resident_megabytes()["RssAnon"]
    result = setup()()
    end = resident_megabytes()
    del result
    return max(0.0, end["VmHWM"] - end["RssFile"] - start)


def _peaks(build: Callable[[int], Trial], contenders: Sequence[str | int]) -> list[float | None]:
    trial = build(1).with_peers_listed()
    setups = [trial.ways[one].setup if isinstance(one, str) else trial.peers[one][1] for one in contenders]
    return [_in_a_fork(partial(_peak, setup)) for setup in setups]


def _serve(pipe: Connection) -> None:
    warnings.simplefilter("ignore")  # the timed run has shown them
    multiprocessing.set_start_method("fork", force=True)  # or a fork's locks are reported as leaks
    with suppress(EOFError, KeyboardInterrupt):
        while True:
            modules, build, contenders = pipe.recv()
            for name in modules:  # so that no import counts as a contender's memory
                with suppress(Exception):
                    import_module(name)
            with held_to(1):
                pipe.send(_in_a_fork(partial(_peaks, build, contenders)))


class MemoryGauge:
    def __init__(self) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipe, far = context.Pipe()
        self._server = context.Process(target=_serve, args=(far,), daemon=True)
        self._imported: set[str] = set()

    def fill_in(self, results: Sequence[Result], build: Callable[[int], Trial]) -> None:
        """Add the peaks to one case's results on one thread. `build` must be picklable."""
        if self._server.pid is None:
            self._server.start()
        figures = {result.way: result.ours for result in results}
        figures |= {peer.setup: peer for one in results if not one.reused for peer in one.peers.values()}
        modules = [name for name in sys.modules if name not in self._imported and "__main__" not in name]
        self._imported.update(modules)
        self._pipe.send((modules, build, list(figures)))
        while not self._pipe.poll(1):
            if not self._server.is_alive():
                raise RuntimeError("the process that measures memory has ended")
        for figure, peak in zip(figures.values(), self._pipe.recv() or (), strict=False):
            figure.megabytes = peak

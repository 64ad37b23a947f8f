"""Runs a case: checks each contender's result, then takes its best time and peak memory."""

import ctypes
import gc
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from threadpoolctl import threadpool_limits

from benchmarks.case import Call, Case, Setup, Suite, Trial, Way

SLOW_CALL = 0.5  # seconds; warming up changes little in a call this long, so it runs once
CONTENDING = 1.3  # a set-up this much slower than the leader is not timed further


@dataclass(frozen=True)
class Figure:
    seconds: float
    error: float | None
    megabytes: float | None


@dataclass(frozen=True)
class Result:
    suite: str
    case: str
    shape: str
    way: str
    threads: int
    ours: Figure
    peers: dict[str, Figure]
    reused: bool  # the peers' figures come from an earlier run
    floor: float | None
    flops: float | None
    goal: str
    met: bool | None

    @property
    def fastest_peer(self) -> str | None:
        return min(self.peers, key=lambda name: self.peers[name].seconds, default=None)

    @property
    def ratio(self) -> float | None:
        return self.peers[self.fastest_peer].seconds / self.ours.seconds if self.fastest_peer else None


@contextmanager
def held_to(threads: int) -> Iterator[None]:
    """Give every loaded library, fastconv included, the same number of threads."""
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(threads)
    if cv2 := sys.modules.get("cv2"):
        cv2.setNumThreads(threads)
    with threadpool_limits(threads):
        yield


def wait_until_idle() -> None:
    """Let the last library's workers stop spinning, or they steal a core from the next."""
    for _ in range(100):
        before = time.process_time()
        time.sleep(0.005)
        if time.process_time() - before < 0.001:
            return


def best_time(call: Call, budget: float, least: int = 3) -> float:
    best, repeats, rounds, deadline = float("inf"), 1, 0, time.perf_counter() + budget
    while rounds < least or time.perf_counter() < deadline:
        start = time.perf_counter()
        for _ in range(repeats):
            call()
        best = min(best, (time.perf_counter() - start) / repeats)
        repeats, rounds = max(1, int(1e-4 / best)), rounds + 1  # a tiny call is timed in batches
    return best


def resident_megabytes() -> dict[str, float]:
    lines = (line.split() for line in Path("/proc/self/status").read_text().splitlines())
    return {words[0].rstrip(":"): int(words[1]) * 1024 / 1e6 for words in lines if words[-1:] == ["kB"]}


def watch_memory() -> Callable[[], float | None]:
    """Return a reader of how far resident memory has risen at its peak, code and mapped files aside."""
    with suppress(OSError, AttributeError):  # Linux with glibc only
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")
        start = resident_megabytes()["RssAnon"]

        def peak() -> float:
            now = resident_megabytes()
            return max(0.0, now["VmHWM"] - now["RssFile"] - start)

        return peak
    return lambda: None


def contend(name: str, setup: Setup, trial: Trial, budget: float, leader: float = float("inf")) -> Figure:
    wait_until_idle()
    peak = watch_memory()
    call = setup()
    start = time.perf_counter()
    result = call()
    seconds = time.perf_counter() - start
    megabytes = peak()
    error = trial.error(result) if trial.error else None
    if error is not None and not error <= trial.tolerance:
        raise AssertionError(f"{name} is wrong: its error is {error:.1e}, over {trial.tolerance:.0e}")
    del result
    if seconds < SLOW_CALL or seconds < leader * CONTENDING:
        seconds = min(seconds, best_time(call, budget / 20, least=1))
    if seconds < min(SLOW_CALL, leader * 2):
        seconds = min(seconds, best_time(call, 0, least=1))
    if seconds < min(SLOW_CALL, leader * CONTENDING):
        seconds = min(seconds, best_time(call, budget))
    return Figure(seconds, error, megabytes)


def measure_way(name: str, way: Way, trial: Trial, budget: float, threads: int) -> Figure:
    def run() -> Figure:
        with held_to(threads):  # OpenMP's limit belongs to the thread that sets it
            return contend(name, way.setup, trial, budget)

    # A thread keeps its scratch between calls, so only a new thread shows it in the peak.
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(run).result()


def measure_peers(trial: Trial, budget: float) -> dict[str, Figure]:
    best: dict[str, Figure] = {}
    for name, setup in trial.peers:
        leader = min((figure.seconds for figure in best.values()), default=float("inf"))
        figure = contend(name, setup, trial, budget, leader)
        if name not in best or figure.seconds < best[name].seconds:
            best[name] = figure
    return best


def judge(
    suite: Suite, case: Case, seconds: float, peers: dict[str, Figure], floor: float | None
) -> tuple[str, bool | None]:
    """The case's goal in words, and whether it is met."""
    goals, checks = [], []
    if case.target and peers:
        goals.append(f"{case.target:.3g}x")
        checks.append(min(figure.seconds for figure in peers.values()) >= case.target * seconds)
        if suite.floor_target and floor:
            checks[0] |= seconds <= suite.floor_target * floor
    if case.time_limit:
        goals.append(f"{case.time_limit * 1e6:g} us")
        checks.append(seconds <= case.time_limit)
    return ", ".join(goals), all(checks) if checks else None


def measure(
    suite: Suite, case: Case, threads: int, budget: float, saved: dict[str, Figure] | None = None
) -> list[Result]:
    """One result for each way in. `saved` stands in for the peers."""
    gc.collect()
    with held_to(threads):
        trial = case.build(threads)
    ours = {name: measure_way(name, way, trial, 2 * budget, threads) for name, way in trial.ways.items()}
    with held_to(threads):  # again, for the libraries that building the trial loaded
        peers = measure_peers(trial, budget) if saved is None else saved
        floor = best_time(trial.floor, budget / 2) if trial.floor else None
    results = []
    for name, way in trial.ways.items():
        rivals = {peer: figure for peer, figure in peers.items() if peer in (way.rivals or peers)}
        verdict = judge(suite, case, ours[name].seconds, rivals, floor)
        where = (suite.name, case.name, case.shape, name, threads)
        results.append(Result(*where, ours[name], rivals, bool(saved), floor, case.flops, *verdict))
    return results

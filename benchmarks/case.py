"""What a suite declares: cases, and the trial that each one builds."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from importlib.util import find_spec
from typing import Any

import numpy as np

Call = Callable[[], Any]
# Does what an expert would do once, such as packing filters, and returns the call to time.
Setup = Callable[[], Call]


@dataclass(frozen=True)
class Way:
    """One way into fastconv. `rivals` limits the peers that it is compared with."""

    setup: Setup
    rivals: tuple[str, ...] | None = None


@dataclass(frozen=True)
class Trial:
    ways: Mapping[str, Way]
    # A peer may appear once for each of its set-ups; its figure is the best.
    peers: Iterable[tuple[str, Setup]] = ()
    # The error of a result, from `error_against`. Every contender must stay under the tolerance.
    error: Callable[[Any], float] | None = None
    tolerance: float = 1e-4
    # What no implementation can beat on as many threads, such as one read of the input.
    floor: Call | None = None

    def with_peers_listed(self) -> "Trial":
        """Listing them loads their libraries."""
        return replace(self, peers=list(self.peers))


@dataclass(frozen=True)
class Case:
    name: str
    build: Callable[[int], Trial]  # takes the thread count, which every library is already held to
    shape: str = ""
    target: float | None = None  # the least ratio of the fastest peer's time to fastconv's
    time_limit: float | None = None  # seconds
    flops: float | None = None  # of a direct sum, with a float64 operation counted as two
    kinds: tuple[str, ...] = ()  # its suite's ratios are also summed up for each of these


@dataclass(frozen=True)
class Suite:
    name: str
    title: str
    cases: Callable[[int], Iterable[Case]]  # takes the seed
    threads: tuple[int, ...] = (1, 2)
    mean_target: float | None = None  # for the geometric mean of the ratios
    losing_target: float | None = None  # the largest share of ratios under 1
    floor_target: float | None = (
        None  # a time within this factor of the floor meets the target, unless it loses
    )
    has_peers: bool = True  # False where fastconv is compared with itself, so that no time is reused
    effort: float = 1  # the share of the usual budget, for a suite of many short cases
    shows_memory: bool = True
    environment: Mapping[str, str] = field(default_factory=dict)  # if any, it runs in its own process


def ready(function: Callable[..., Any], *args: Any, **options: Any) -> Setup:
    """The set-up of a call that needs none."""
    return lambda: lambda: function(*args, **options)


def installed(*modules: str) -> bool:
    return all(find_spec(module) for module in modules)


def error_against(truth: Any, part: Any = ...) -> Callable[[Any], float]:
    """The largest error in `result[part]`, as a share of the largest true value. NaNs must match."""
    if isinstance(truth, tuple):
        errors = [error_against(array, part) for array in truth]
        return lambda results: max(error(result) for error, result in zip(errors, results, strict=True))
    truth = np.asarray(truth)
    known = np.isfinite(truth)
    scale = np.abs(truth).max(where=known, initial=0) or 1

    def error(result: Any) -> float:
        values = np.asarray(result)[part]
        if values.shape != truth.shape or not np.array_equal(np.isfinite(values), known):
            return np.inf
        with np.errstate(invalid="ignore"):
            return float(
                np.abs(np.subtract(values, truth, dtype=np.result_type(truth, float))).max(
                    where=known, initial=0
                )
                / scale
            )

    return error

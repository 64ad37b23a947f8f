"""signal's FIR filters and resamplers beside the same SciPy call."""

from collections.abc import Iterator
from functools import partial
from importlib import import_module
from typing import Any

import numpy as np

from benchmarks.case import Case, Suite, Trial, Way, error_against, ready

SOUND, EEG, SHORT = (441_000, 2), (32, 30_000), (1500,)

# The function, the signal's shape and type, the number of taps if it takes any, and its other arguments.
CALLS: list[tuple[str, tuple[int, ...], str, int, dict[str, Any]]] = [
    ("lfilter", SOUND, "float64", 255, {"axis": 0}),
    ("lfilter", (1_000_000,), "float64", 31, {}),
    ("lfilter", EEG, "float64", 825, {}),
    ("lfilter", (3000, 300), "float32", 15, {"axis": 0}),
    ("lfilter", SHORT, "float64", 31, {}),
    ("filtfilt", (1_000_000,), "float64", 101, {}),
    ("filtfilt", EEG, "float64", 413, {}),
    ("filtfilt", SHORT, "float64", 31, {}),
    ("decimate", (1_000_000,), "float64", 0, {"q": 4, "ftype": "fir"}),
    ("decimate", EEG, "float32", 0, {"q": 10, "ftype": "fir"}),
    ("decimate", SHORT, "float64", 0, {"q": 3, "ftype": "fir"}),
    ("resample_poly", SOUND, "float32", 0, {"up": 1, "down": 3}),
    ("resample_poly", SOUND, "float32", 0, {"up": 160, "down": 147}),
    ("resample_poly", (300_000,), "float64", 0, {"up": 3, "down": 2}),
    ("resample_poly", SHORT, "float64", 0, {"up": 2, "down": 1}),
    ("savgol_filter", (1_000_000,), "float64", 0, {"window_length": 51, "polyorder": 3}),
    ("savgol_filter", (3000, 300), "float32", 0, {"window_length": 11, "polyorder": 2, "deriv": 1}),
    ("savgol_filter", SHORT, "float64", 0, {"window_length": 21, "polyorder": 3}),
    ("upfirdn", (300_000,), "float64", 61, {"up": 4}),
    ("upfirdn", SHORT, "float64", 31, {"down": 2}),
]


def trial(name: str, shape: tuple[int, ...], dtype: str, taps: int, options: dict, threads: int) -> Trial:
    ours, theirs = (import_module(f"{library}.signal") for library in ("fastconv", "scipy"))
    x = np.random.default_rng(0).standard_normal(shape, dtype)
    leading = [theirs.firwin(taps, 0.2)] + [1.0] * (name != "upfirdn") if taps else []
    mine, peer = (partial(getattr(module, name), *leading, **options) for module in (ours, theirs))
    return Trial(
        {name: Way(ready(mine, x))}, [("SciPy", ready(peer, x))], error_against(peer(x.astype(float)))
    )


def cases(seed: int) -> Iterator[Case]:
    for name, shape, dtype, taps, options in CALLS:
        details = [f"{taps} taps"] * bool(taps) + [f"{key}={value}" for key, value in options.items()]
        title = ", ".join([name, f"{'x'.join(map(str, shape))} {dtype}", *details])
        yield Case(title, partial(trial, name, shape, dtype, taps, options), target=1)


SUITES = [Suite("fir", "FIR filters and resamplers against the same SciPy call", cases, mean_target=6)]

"""Counts which calls ran where, and their time."""

from __future__ import annotations

import threading
import time
from collections import Counter, defaultdict
from typing import Any

from fastconv._dropin.originals import this_thread
from fastconv._patch.redirect import Target

_OURS = "fastconv"
_OWNERS = {"scipy": "SciPy", "skimage": "scikit-image"}


class _Nested(threading.local):
    seconds = 0.0  # of the recorded calls within the present one


class Profile:
    """A call's time leaves out the recorded calls within it, so the times add up."""

    def __init__(self) -> None:
        self.calls: Counter[tuple[str, str]] = Counter()
        self.seconds: defaultdict[tuple[str, str], float] = defaultdict(float)
        self._nested, self._start = _Nested(), time.perf_counter()

    def recording(self, name: str, target: Target, is_ours: bool) -> Target:
        """Without `is_ours`, or if it hands the call back, the target's work counts as the original's."""
        owner, nested = _OWNERS[name.partition(".")[0]], self._nested

        def record(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            if this_thread.in_original:
                return target(args, kwargs)
            hand_backs, earlier, nested.seconds = this_thread.hand_backs, nested.seconds, 0.0
            start = time.perf_counter()
            try:
                return target(args, kwargs)
            finally:
                seconds = time.perf_counter() - start
                key = name, _OURS if is_ours and hand_backs == this_thread.hand_backs else owner
                self.calls[key] += 1
                self.seconds[key] += seconds - nested.seconds
                nested.seconds = earlier + seconds

        return record

    def report(self) -> str:
        keys = sorted(self.calls, key=self.seconds.__getitem__, reverse=True)
        rows = [(*key, self.calls[key], self.seconds[key]) for key in keys]
        for place in dict.fromkeys([_OURS, "SciPy", *(place for _, place in keys)]):
            own = [key for key in keys if key[1] == place]
            rows.append(("Total", place, sum(self.calls[k] for k in own), sum(self.seconds[k] for k in own)))
        width = max(len("Function"), *(len(row[0]) for row in rows))
        lines = [f"{'Function':{width}}  {'Ran on':12} {'Calls':>9} {'Seconds':>9}"]
        lines += [f"{name:{width}}  {place:12} {calls:9,} {took:9.3f}" for name, place, calls, took in rows]
        return "\n".join([*lines, f"The program took {time.perf_counter() - self._start:.3f} s."])

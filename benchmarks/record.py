"""A run's results and the machine that they came from, as lines of JSON.

A line is added for each case as it ends, so a run can be stopped and resumed, and files can be joined. A
later line for a case replaces an earlier one.
"""

import json
import platform
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.result import Figure, Result
from benchmarks.timing import best_time, held_to
from fastconv import runtime
from fastconv._core import machine

LIBRARIES = "numpy scipy torch onnxruntime openvino ncnn opencv-python-headless scikit-image tinybrain"
Key = tuple[str, str, int]  # suite, case, threads


def describe_machine() -> str:
    processor, versions = platform.processor() or platform.machine(), []
    with suppress(OSError, IndexError):
        processor = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[0]
    for name in LIBRARIES.split():
        with suppress(metadata.PackageNotFoundError):
            versions.append(f"{name} {metadata.version(name)}")
    cores, isa = runtime.usable_cores(), machine.active.isa.name
    return f"{cores} cores of {processor} ({isa}); {', '.join(versions)}"


def peak_flops() -> float:
    """What one core reaches in a large float32 matrix product: the ceiling of any direct sum."""
    matrix = np.ones((1536, 1536), np.float32)
    out = np.empty_like(matrix)
    with held_to(1):
        return 2 * len(matrix) ** 3 / best_time(lambda: np.matmul(matrix, matrix, out=out), 0.1)


def _append(path: Path, line: Any) -> None:
    with path.open("a") as file:
        file.write(json.dumps(line) + "\n")


def save_machine(path: Path) -> None:
    _append(path, {"machine": describe_machine(), "peak": peak_flops()})


def save_case(path: Path, results: Sequence[Result]) -> None:
    _append(path, {"results": [asdict(result) for result in results]})


def _result(row: dict[str, Any]) -> Result:
    peers = {name: Figure(**figure) for name, figure in row["peers"].items()}
    return Result(**row | {"ours": Figure(**row["ours"]), "peers": peers})


@dataclass
class Record:
    machines: list[str] = field(default_factory=list)
    peak: float = 0
    cases: dict[Key, list[Result]] = field(default_factory=dict)

    @property
    def results(self) -> list[Result]:
        return [result for case in self.cases.values() for result in case]

    def peers(self, key: Key) -> dict[str, Figure] | None:
        return {name: figure for old in self.cases.get(key, ()) for name, figure in old.peers.items()} or None

    @classmethod
    def load(cls, paths: Iterable[Path]) -> "Record":
        """Of a suite that was run with several seeds, only the last seed's cases count."""
        record, seeds = cls(), {}
        for line in (json.loads(text) for path in paths for text in path.read_text().splitlines()):
            if "machine" in line:
                record.machines += [line["machine"]] * (line["machine"] not in record.machines)
                record.peak = max(record.peak, line["peak"])
            else:
                first, *_ = results = [_result(row) for row in line["results"]]
                record.cases[first.suite, first.case, first.threads] = results
                seeds[first.suite] = first.seed
        record.cases = {key: case for key, case in record.cases.items() if case[0].seed == seeds[key[0]]}
        return record

"""A run's results and the machine that they came from, as JSON."""

import json
import platform
import re
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from importlib import metadata
from pathlib import Path

import numpy as np

from benchmarks.measure import Figure, Result, best_time, held_to
from fastconv import runtime
from fastconv._core import machine

LIBRARIES = "numpy scipy torch onnxruntime openvino opencv-python-headless scikit-image tinybrain"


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


@dataclass
class Record:
    machine: str = field(default_factory=describe_machine)
    peak: float = field(default_factory=peak_flops)
    results: list[Result] = field(default_factory=list)

    def add(self, results: list[Result]) -> None:
        """Add results, in place of earlier ones for the same cases."""
        new = {(result.suite, result.case, result.threads) for result in results}
        self.results = [old for old in self.results if (old.suite, old.case, old.threads) not in new]
        self.results += results

    def peers(self, suite: str, case: str, threads: int) -> dict[str, Figure] | None:
        same = [old for old in self.results if (old.suite, old.case, old.threads) == (suite, case, threads)]
        return {name: figure for old in same for name, figure in old.peers.items()} or None

    def save(self, path: Path) -> None:
        partial = path.with_name(path.name + ".partial")
        partial.write_text(json.dumps(asdict(self)))
        partial.replace(path)

    @classmethod
    def load(cls, path: Path) -> "Record":
        saved = json.loads(path.read_text())
        for row in saved["results"]:
            row["ours"] = Figure(**row["ours"])
            row["peers"] = {name: Figure(**figure) for name, figure in row["peers"].items()}
        return cls(saved["machine"], saved["peak"], [Result(**row) for row in saved["results"]])

"""The processor as the planners see it. They are handed a Machine, and ask the system nothing."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from operator import mul

from fastconv._core import system
from fastconv._core.extension import kernels
from fastconv._core.prices import PRICES

LINE_BYTES = 64
MAX_THREADS = 256  # the size of the pool's tables


@dataclass(frozen=True, eq=False)  # by identity, which is quick to hash
class Machine:
    isa: kernels.Isa
    vector_bytes: int
    registers: int
    l1_bytes: int = 48 << 10
    l2_bytes: int = 1 << 20
    l3_bytes: int = 32 << 20
    prices: Mapping[str, float] = field(default_factory=lambda: PRICES, repr=False)
    cycles_worth_a_thread: int = 80_000  # less does not repay handing it over
    longest_task_cycles: int = 100_000_000  # Ctrl-C is noticed between tasks

    @property
    def tile_columns(self) -> int:
        """The most vectors across a register tile."""
        return self.registers // 8

    def price(self, counts: Mapping[str, float]) -> float:
        return sum(map(mul, map(self.prices.__getitem__, counts), counts.values()))

    def threads_worth(self, cycles: float) -> int:
        return min(MAX_THREADS, 1 + int(cycles / self.cycles_worth_a_thread))

    def inputs_per_thread(self, inputs: int, cycles: float) -> float:
        """The same as a rate, for a plan that serves inputs of many sizes."""
        return max(inputs, 1) * self.cycles_worth_a_thread / max(cycles, 1)


# Virtual machines report caches of any size, and past these the block sizes have never been tried.
_CACHE_RANGES = {1: (16 << 10, 128 << 10), 2: (128 << 10, 2 << 20), 3: (4 << 20, 32 << 20)}


def cache_sizes(caches: Iterable[tuple[int, int]]) -> dict[str, int]:
    """Levels and their bytes, as arguments for Machine."""
    known = ((level, size, *_CACHE_RANGES[level]) for level, size in caches if level in _CACHE_RANGES)
    return {f"l{level}_bytes": min(max(size, least), most) for level, size, least, most in known}


def _detect() -> dict[str, Machine]:
    vectors = {"baseline": (16, 32 if system.ARM else 16), "avx2": (32, 16), "avx512": (64, 32)}
    caches = cache_sizes(system.data_caches())
    return {isa.name: Machine(isa, *vectors[isa.name], **caches) for isa in kernels.Isa}  # type: ignore[arg-type]


MACHINES = _detect()  # this processor under each instruction set, from the narrowest
SUPPORTED = [machine for machine in MACHINES.values() if machine.isa <= kernels.supported_isa()]
active = SUPPORTED[-1]


def cap_instruction_set(name: str) -> None:
    global active
    if name not in MACHINES:
        raise ValueError(f"FASTCONV_ISA must be one of {', '.join(MACHINES)}, not {name!r}")
    active = SUPPORTED[min(MACHINES[name].isa, len(SUPPORTED) - 1)]

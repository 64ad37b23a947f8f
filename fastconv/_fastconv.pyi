SOURCE_CHECKSUM: int

def touch_huge_pages(array: object, threads: int) -> None: ...
def supported_isa() -> int: ...
def get_isa() -> int: ...
def set_isa(isa: int) -> None: ...
def get_num_threads() -> int: ...
def set_num_threads(threads: int) -> None: ...
def filter_gradient(
    x: object, dy: object, sums: object, plan: object, first_slice: int, threads: int
) -> None: ...
def input_gradient(
    dy: object, weight: object, dx: object, axes: object, groups: int, by_rows: bool, size: int, threads: int
) -> None: ...
def activation_gradient(
    gradient: object, y: object, activation: int, gain: float, slope: float, threads: int
) -> None: ...
def descend(value: object, gradient: object, mean: object, square: object, *rule: float) -> None: ...

class RowKernel:
    cycles: float
    scratch_bytes: int
    def __call__(
        self, x: object, weight: object, bias: object, out: object, threads: int, fill: object = None
    ) -> bool: ...
    def without_bias(self, x: object, weight: object, out: object, threads: int, fill: object) -> bool: ...

class SpectralRowKernel(RowKernel):
    radices: tuple[tuple[int, ...], ...]
    def __init__(
        self,
        problem: object,
        cycles: float,
        scratch_bytes: int,
        most_threads: int,
        radices: list[tuple[int, ...]],
        steps: list[int],
        folded: bool,
        keep_spectra: bool,
        share_tiles: bool,
    ) -> None: ...

class DirectRowKernel(RowKernel):
    def __init__(
        self,
        problem: object,
        cycles: float,
        scratch_bytes: int,
        most_threads: int,
        summation: int,
        block: list[int],
        runs: list[int],
        tile_rows: int,
    ) -> None: ...

class Layer:
    def __init__(self, plan: dict[str, object], isa: int, spatial: int, channels_last: bool) -> None: ...
    def sizes(self) -> tuple[int, int]: ...
    def run(
        self,
        x: object,
        out: object,
        weight: object,
        bias: object,
        prepared: object,
        scale: object,
        threads: int,
    ) -> None: ...

def reduce_windows(plan: object, x: object, out: object, threads: int) -> None: ...
def select_in_windows(
    plan: object, x: object, given: object, out: object, indices: object, threads: int
) -> None: ...

class Chain:
    def __init__(
        self, links: list[dict[str, object]], origin: int, plane: int, pitch: int, buffer_size: int, isa: int
    ) -> None: ...
    def run(self, x: object, scores: object) -> bool: ...

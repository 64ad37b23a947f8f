"""Runs filters that are chains of passes along single axes, on the separable kernel."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from fastconv._core import machine
from fastconv._core.checks import are_plain
from fastconv._core.dtypes import FLOAT32, FLOAT64, kernel_type
from fastconv._core.extension import kernels
from fastconv._core.machine import Machine
from fastconv._core.window import BOUNDARIES
from fastconv._dropin.correlation import operand
from fastconv.ndimage._arguments import boundary_name, check_type, fits_single, make_output, safe_target
from fastconv.runtime import thread_count

Form, Merge = kernels.LineForm, kernels.Merge

_MOST_EQUAL_TERMS = 160  # a float32 sum of more would drift
_LONGEST_WEIGHTED_MEAN = 32  # past this, shared partial sums in float64 are quicker
_LONGEST_AXIS_IN_PLACE = 2**14  # a block that overwrites its input holds whole axes
_LARGEST_SINGLE = float(np.finfo(np.float32).max)
_SCALARS = frozenset([type(None), str, int, float, np.int32, np.int64, np.float32, np.float64])
_by_key: dict[tuple[Any, ...], Separable] = {}


class Taps(NamedTuple):
    """The weights of a pass, or None for a mean, and the order in which SciPy adds their terms."""

    weights: np.ndarray | None
    form: kernels.LineForm
    size: int


class Pass(NamedTuple):
    axis: int
    weights: np.ndarray | None
    form: kernels.LineForm
    size: int
    before: int
    boundary_code: int


Chain = tuple[Pass, ...]
_Kernels = tuple[kernels.SeparableKernel | None, list[kernels.SeparableKernel]]


def weighted(values: ArrayLike) -> Taps:
    """For an odd number of weights. They count as mirrored if only their own rounding says otherwise."""
    weights = np.ascontiguousarray(values, FLOAT64)
    mirror, form = weights[::-1], Form.symmetric
    if weights.tobytes() != mirror.tobytes():
        slack = 2.0**-52 * min(1.0, 1024 * np.abs(weights).max())
        half = len(weights) // 2
        if np.abs(weights - mirror).max() > slack:
            form = Form.antisymmetric if np.abs(weights + mirror)[:half].max() <= slack else Form.in_order
    return Taps(weights, form, len(weights))


def along(axis: int, taps: Taps, mode: Any, before: int | None = None) -> Pass:
    return Pass(axis, *taps, taps.size // 2 if before is None else before, BOUNDARIES[boundary_name(mode)])


def _gain(step: Pass) -> float:
    """The most that a pass multiplies integers by, or infinity if it leaves fractions before its end."""
    if step.weights is None:
        return step.size
    whole = step.size == 3 and all([weight.is_integer() for weight in step.weights.tolist()])
    return sum(map(abs, step.weights.tolist())) if whole else np.inf


def _with_weights(step: Pass) -> Pass:
    """Only weighted sums are mended when they overflow float32."""
    if step.weights is not None or step.size > _LONGEST_WEIGHTED_MEAN:
        return step
    form = Form.symmetric if step.size % 2 else Form.in_order
    return step._replace(weights=np.full(step.size, 1 / step.size), form=form)


def _in_single(chain: Chain, x: np.dtype, out: np.dtype, exact: bool) -> Chain | None:
    """The passes for float32 arithmetic, if that is allowed or loses nothing."""
    if x.kind != "f" and out.kind != "f":
        return chain if max(map(_gain, chain)) * 256 ** max(x.itemsize, out.itemsize) <= 2**24 else None
    if exact or out != FLOAT32 or not fits_single(x):
        return None
    passes = tuple(map(_with_weights, chain))
    for step in passes:
        if step.weights is None:
            return None
        sizes = np.abs(step.weights)
        if not 1e-30 < sizes.max() < 1e30 or sizes.sum() > _MOST_EQUAL_TERMS * sizes.max():
            return None
    return passes


class Separable(dict[Any, Any]):
    """A filter: one chain, or the sum or Euclidean `norm` of several. It keeps its kernels, by types.

    A mean, or a filter of _differences.py, `fuses`: where the arrays allow, all its passes run in one loop.
    """

    def __init__(self, *chains: Chain, norm: bool = False, fuses: bool = False) -> None:
        self.fuses = fuses and 2 <= sum(map(len, chains)) <= 3
        self.chains, self.merges = chains, [Merge.store] + [Merge.add] * (len(chains) - 1)
        if norm:
            self.merges = [Merge.square, *[Merge.add_square] * (len(chains) - 2), Merge.add_square_and_root]
        self.norm = norm
        self.is_compiled = all(chains) and len(chains) > norm

    def __missing__(self, key: tuple[np.dtype, np.dtype, bool, bool, Machine]) -> _Kernels:
        x, out, exact, narrows, on = key
        check_type(x, "input")
        built = []
        for chain, merge in zip(self.chains, self.merges, strict=True):
            single = _in_single(chain, x, out, exact) if narrows else None
            arithmetic = kernel_type(FLOAT32 if single else FLOAT64)
            built.append(kernels.SeparableKernel(on, single or chain, arithmetic=arithmetic, merge=merge))
        fused = None
        if self.fuses:
            passes = sum(self.chains, ())
            fused = kernels.SeparableKernel(on, passes, arithmetic=kernel_type(FLOAT64), merge=Merge.store)
        self[key] = fused, built
        return fused, built

    def run(self, x: np.ndarray, out: np.ndarray, fill: Any, threads: int, exact: bool) -> None:
        """`out` is in native order, and is `x` itself or apart from it."""
        is_complex = "c" in (x.dtype.kind, out.dtype.kind)
        if out.dtype.kind == "b" and len(self.chains) == 1 and not self.norm:
            counts = out.view(np.uint8)  # as in SciPy: between passes, -1 and 1 must still cancel
            self.run(counts if x is out else x, counts, fill, threads, exact)
            np.minimum(counts, 1, out=counts)
        elif self.is_compiled and not is_complex and x.ndim <= kernels.VIEW_RANK:
            narrows = not fill or (
                abs(fill) <= _LARGEST_SINGLE
                if out.dtype.kind == "f"
                else abs(fill) < 256 and fill.is_integer()
            )
            fused, in_turn = self[x.dtype, out.dtype, exact, narrows, machine.active]
            if x.size and not (fused and fused.run(x, out, fill, threads, True)):
                for kernel in in_turn:
                    kernel.run(x, out, fill, threads)
        elif is_complex and self.is_compiled and not self.norm:
            self._run_parts(x, out, fill, threads, exact)
        elif len(self.chains) > 1 or (self.chains and self.norm):
            self._run_apart(x, out, fill, threads, exact)
        elif self.is_compiled:
            self._run_lines(x, out, fill, threads, exact)
        else:
            out[...] = x

    def _run_parts(self, x: np.ndarray, out: np.ndarray, fill: Any, threads: int, exact: bool) -> None:
        if out.dtype.kind != "c":
            raise RuntimeError(f"output must have complex dtype, not {out.dtype}")
        if x.dtype.kind != "c":
            raise RuntimeError(f"data type not supported: a real input cannot fill an output of {out.dtype}")
        self.run(x.real, out.real, fill.real, threads, exact)
        self.run(x.imag, out.imag, fill.imag, threads, exact)

    def _run_apart(self, x: np.ndarray, out: np.ndarray, fill: Any, threads: int, exact: bool) -> None:
        """Merge the chains in NumPy."""
        term, spare = out, np.empty_like(out)
        for chain in self.chains:
            Separable(chain).run(x, term, fill, threads, exact)
            if self.norm:
                np.multiply(term, term, out=term)
            if term is spare:
                out += term
            term = spare
        if self.norm:
            np.sqrt(out, out=out, casting="unsafe")

    def _run_lines(self, x: np.ndarray, out: np.ndarray, fill: Any, threads: int, exact: bool) -> None:
        """One pass at a time, for more axes than the kernels' views hold."""
        lines = np.empty(out.shape, out.dtype)
        for step in self.chains[0] if x.size else ():
            shape = (int(np.prod(x.shape[: step.axis])), x.shape[step.axis], -1)
            Separable((step._replace(axis=1),)).run(
                x.reshape(shape), lines.reshape(shape), fill, threads, exact
            )
            x = lines
        out[...] = lines


def _described(describe: Any, rank: int, arguments: tuple[Any, ...]) -> Any:
    """For arguments that are not plain. Types stay in the key: a float32 sigma gives its own weights."""
    key = [describe, rank]
    for value in arguments:
        if (kind := type(value)) in _SCALARS:
            key += value, kind
        elif kind in (list, tuple) and _SCALARS.issuperset(kinds := tuple(map(type, value))):
            key += tuple(value), kinds
        elif kind is np.ndarray and value.dtype.kind in "iuf":
            key += value.tobytes(), (value.dtype, value.shape)
        else:
            return describe.__wrapped__(rank, *arguments)
    if (found := _by_key.get(frozen := tuple(key))) is None:
        if len(_by_key) >= 128:
            _by_key.clear()
        found = _by_key[frozen] = describe.__wrapped__(rank, *arguments)
    return found


def apply(
    describe: Any,
    arguments: tuple[Any, ...],
    input: ArrayLike,
    output: Any,
    cval: Any,
    workers: int | None,
    exact: bool,
    promotes: bool = False,
) -> np.ndarray:
    """Run the filter `describe(rank, *arguments)`, a function with a typed `lru_cache`.

    If it `promotes`, a complex input makes an `output` type complex.
    """
    x = operand(input)
    is_complex = x.dtype.kind == "c"
    own = describe(x.ndim, *arguments) if are_plain(arguments) else _described(describe, x.ndim, arguments)
    if type(cval) is not float:
        if isinstance(cval, str) or (not is_complex and type(cval) is not int and np.iscomplexobj(cval)):
            raise TypeError(f"cval must be a number, and a real one for a real input, not {cval!r}")
        cval = complex(cval) if is_complex else float(cval)
    target = out = make_output(output, x, is_complex and promotes)
    if output is not None and not (isinstance(output, (type, np.dtype)) and out.dtype.isnative):
        in_place = out is x and len(own.chains) == 1 and max(x.shape, default=0) <= _LONGEST_AXIS_IN_PLACE
        target = safe_target(out) if in_place else safe_target(out, x)
    own.run(x, target, cval, thread_count(workers), bool(exact))
    if target is not out:
        out[...] = target
    return out

"""Arrays of every type and memory layout, for comparing the drop-ins with SciPy."""

import numpy as np
from hypothesis import strategies as st

NUMBER_TYPES = "bBhHiIlLfdFD"
LAYOUTS = {
    "plain": lambda a: a,
    "fortran": np.asfortranarray,
    "reversed": lambda a: np.flip(np.flip(a).copy()),
    "stepped": lambda a: np.repeat(a, 2, axis=-1)[..., ::2],
    "broadcast": lambda a: np.broadcast_to(a[:1], a.shape),
    "big-endian": lambda a: a.astype(a.dtype.newbyteorder(">")),
    "unaligned": lambda a: np.frombuffer(b"." + a.tobytes(), a.dtype, offset=1).reshape(a.shape),
}


@st.composite
def arrays(draw, shape, types=NUMBER_TYPES):
    dtype = np.dtype(draw(st.sampled_from(types)))
    rng = np.random.default_rng(draw(st.integers(0, 99)))
    if dtype.kind in "iu":
        limits, wide = np.iinfo(dtype), draw(st.booleans())
        low, high = (limits.min, limits.max) if wide else (max(limits.min, -9), 9)
        array = rng.integers(low, high, shape, dtype, endpoint=True)
    elif dtype.kind == "b":
        array = rng.random(shape) < 0.1
    else:
        array = rng.standard_normal(shape) + (1j * rng.standard_normal(shape) if dtype.kind == "c" else 0)
    return LAYOUTS[draw(st.sampled_from(list(LAYOUTS)))](array.astype(dtype))


def shapes(rank, longest):
    lengths = st.one_of(st.integers(1, min(longest, 4)), st.integers(max(1, longest // 3), longest))
    return st.tuples(*[lengths] * rank)

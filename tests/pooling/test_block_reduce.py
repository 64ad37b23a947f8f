"""block_reduce against scikit-image and plain NumPy."""

import warnings

import numpy as np
import pooling_reference as ref
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import fastconv as fc

SUMS = [np.sum, np.mean, np.nansum, np.nanmean]
EXTREMES = [np.max, np.min, np.nanmax, np.nanmin]
types, views, seeds = st.sampled_from(ref.TYPES), st.sampled_from(ref.VIEWS), st.integers(0, 99)
functions = st.sampled_from(SUMS + EXTREMES)

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, on blocks of NaN


@pytest.fixture(scope="module")
def theirs():
    return pytest.importorskip("skimage.measure").block_reduce


@st.composite
def shapes_and_blocks(draw, most=30_000):
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    rank = rng.integers(1, 6)
    shape = np.maximum(rng.uniform(0.3, 1, rank) * most ** rng.dirichlet(np.full(rank, 3)), 1).astype(int)
    choices = [np.ones(rank), np.full(rank, 2), rng.integers(1, 6, rank), rng.integers(1, shape + 2), shape]
    block = np.choose(rng.choice(5, rank, p=[0.25, 0.25, 0.25, 0.15, 0.1]), choices).astype(int)
    if rng.random() < 0.4:
        shape = np.maximum(shape // block, 1) * block
    return tuple(map(int, shape)), tuple(map(int, block))


def one_block_at_a_time(image, block, func, edge):
    counts = [n // b if edge == "drop" else -(-n // b) for n, b in zip(image.shape, block, strict=True)]
    corners = (np.multiply(index, block) for index in np.ndindex(*counts))
    values = [func(image[tuple(map(slice, corner, corner + block))]) for corner in corners]
    return np.reshape(values, counts)


def widened(image, func):
    """So that the reference's own sums do not drift."""
    return (
        image.astype(np.longdouble)
        if func in SUMS and (image.dtype.kind == "f" or "mean" in func.__name__)
        else image
    )


def assert_agrees(actual, expected, image, func, block, cval=0):
    if func in SUMS and actual.dtype.kind == "f":
        scale = max(ref.largest(image), np.nan_to_num(cval)) * (
            np.prod(block) if "sum" in func.__name__ else 1
        )
        ref.assert_close(actual, expected, scale)
    else:
        np.testing.assert_array_equal(actual, expected)


@settings(max_examples=200)
@given(
    shapes_and_blocks(),
    types,
    views,
    functions,
    st.sampled_from([0, 0, 1, 7.5, np.nan]),
    st.booleans(),
    seeds,
)
def test_agrees_with_scikit_image(isa, theirs, sizes, dtype, view, func, cval, special, seed):
    shape, block = sizes
    image = ref.random_array(seed, shape, dtype, special)
    if image.dtype.kind != "f":
        cval = image.dtype.type(np.nan_to_num(cval, nan=100))
    actual = fc.block_reduce(ref.stored_as(image, view), block, func, cval)
    assert actual.dtype == func(image[..., :1], axis=0, keepdims=True).dtype
    assert_agrees(actual, theirs(widened(image, func), block, func, cval), image, func, block, cval)


@settings(max_examples=60)
@given(
    shapes_and_blocks(600),
    types,
    views,
    functions | st.just(np.median),
    st.sampled_from(["drop", "partial"]),
    seeds,
)
def test_edges(isa, sizes, dtype, view, func, edge, seed):
    shape, block = sizes
    image = ref.random_array(seed, shape, dtype, special=True)
    actual = fc.block_reduce(ref.stored_as(image, view), block, func, edge=edge)
    assert_agrees(actual, one_block_at_a_time(widened(image, func), block, func, edge), image, func, block)


@settings(max_examples=60)
@given(
    shapes_and_blocks(),
    st.sampled_from(["u1", "i1", "u2", "i2", "i4"]),
    views,
    st.sampled_from(["pad", "partial"]),
    seeds,
)
def test_keep_dtype_rounds_means_to_the_nearest(isa, sizes, dtype, view, edge, seed):
    shape, block = sizes
    image = ref.stored_as(ref.random_array(seed, shape, dtype), view)
    exact = fc.block_reduce(image, block, np.mean, 3, edge=edge)
    actual = fc.block_reduce(image, block, np.mean, 3, edge=edge, keep_dtype=True)
    np.testing.assert_array_equal(actual, np.rint(exact).astype(dtype), strict=True)


def test_keep_dtype_never_wraps():
    image = np.array([100, 100, 200, 200], np.uint8)
    np.testing.assert_array_equal(
        fc.block_reduce(image[:2], 2, keep_dtype=True), np.uint8([200]), strict=True
    )
    with pytest.raises(ValueError, match="200 to 400 in uint8"):
        fc.block_reduce(image, 2, keep_dtype=True)


@pytest.mark.parametrize(
    ("dtype", "func", "func_kwargs"),
    [
        ("u1", np.mean, {"dtype": np.float32}),
        ("u1", np.mean, {"dtype": np.float16}),
        ("u1", np.sum, {"dtype": np.uint8}),
        ("u1", np.sum, {"dtype": "f8"}),
        ("i4", np.sum, {"dtype": "f8"}),
        ("i8", np.sum, {"dtype": "f8"}),
        ("f4", np.nanmean, {"dtype": float}),
        ("f4", np.sum, {"dtype": None}),
        ("f4", np.max, {"initial": 200}),
        ("f4", np.percentile, {"q": [10, 90]}),
        ("f4", np.std, None),
        ("f2", np.mean, None),
        ("c8", np.sum, None),
        ("g", np.max, None),
        ("O", np.sum, None),
        ("?", np.any, None),
    ],
)
def test_other_functions_and_types(theirs, dtype, func, func_kwargs):
    image = ref.random_array(0, (7, 37), "u1").astype(dtype)
    expected = theirs(image, (2, 3), func, 1, func_kwargs)
    np.testing.assert_array_equal(fc.block_reduce(image, (2, 3), func, 1, func_kwargs), expected, strict=True)


@pytest.mark.parametrize("shape", [(), (0,), (0, 5), (4, 0), (2,) * 9, (3,) * 9, (2,) * 12, (1,) * 15 + (5,)])
@pytest.mark.parametrize("func", [np.sum, np.max])
def test_unusual_shapes(theirs, shape, func):
    image = np.asarray(ref.random_array(0, shape, "i2"))
    np.testing.assert_array_equal(fc.block_reduce(image, 2, func), theirs(image, 2, func), strict=True)


@pytest.mark.parametrize("cval", [1.7, -1, 300, True, np.nan, np.inf])
def test_cval_is_cast_as_scikit_image_casts_it(theirs, cval):
    def outcome(function, size):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            try:
                return function(np.ones(size, np.uint8), 2, np.sum, cval).tolist()
            except (ValueError, OverflowError) as error:
                return type(error)

    assert outcome(fc.block_reduce, 3) == outcome(theirs, 3)
    assert outcome(fc.block_reduce, 4) == [2, 2]


def test_ragged_blocks():
    assert fc.block_reduce(np.ones(3), 2, np.mean).tolist() == [1, 0.5]
    assert fc.block_reduce(np.ones(3), 2, np.mean, edge="partial").tolist() == [1, 1]
    assert fc.block_reduce(np.ones(3), 2, np.mean, edge="drop").tolist() == [1]


def test_blocks_far_larger_than_the_image_take_no_memory(isa):
    image = np.full((3, 5), 2, np.uint8)
    assert fc.block_reduce(image, 2**23, np.sum, 1).tolist() == [[2**46 + 15]]
    assert fc.block_reduce(image[0], 2**40, np.max, 9).tolist() == [9]
    assert fc.block_reduce(image, 2**70, np.mean, edge="partial").tolist() == [[2]]


def test_blocks_of_nothing_but_nan_or_infinity(isa):
    image = np.array([np.nan, np.nan, -np.inf, np.nan, np.nan, np.inf, np.nan, 3])
    for func in (np.nanmax, np.nanmin, np.nanmean):
        np.testing.assert_array_equal(fc.block_reduce(image, 2, func), [np.nan, -np.inf, np.inf, 3])
    np.testing.assert_array_equal(fc.block_reduce(image, 2, np.nansum), [0, -np.inf, np.inf, 3])


@pytest.mark.parametrize("dtype", ["u1", "i1", "u2", "i2", "u4", "i4"])
@pytest.mark.parametrize("count", [2**15, 2**15 + 1, 2**16 + 1, 2**23, 2**24 + 300_000])
def test_integer_sums_are_exact(dtype, count):
    for value in {np.iinfo(dtype).min, np.iinfo(dtype).max} - {0}:
        image = (
            np.broadcast_to(np.full(2**10, value, dtype), (count // 2**10 + 1, 2**10))
            if count > 2**17
            else np.full(count, value, dtype)
        )
        assert fc.block_reduce(image, image.shape).item() == value * image.size
        assert fc.block_reduce(image, image.shape, np.mean).item() == value


def test_the_result_keeps_the_memory_order():
    volume = np.asfortranarray(ref.random_array(0, (8, 6, 4), "u1"))
    assert fc.block_reduce(volume, (2, 2, 1), np.mean).flags.f_contiguous


@pytest.mark.parametrize("func", [np.mean, np.median])
def test_out(func):
    image = ref.random_array(0, (9, 40), "u1")
    out = np.empty((20, 5)).T
    assert fc.block_reduce(image, 2, func, out=out) is out
    np.testing.assert_array_equal(out, fc.block_reduce(image, 2, func))
    with pytest.raises(TypeError, match="float64"):
        fc.block_reduce(image, 2, func, out=out.astype("f4"))


def test_a_function_cannot_change_the_image():
    def spoil(blocks, axis):
        blocks[...] = 0
        return blocks.sum(axis)

    image = np.ones((4, 5))
    for block, edge in [((2, 5), "pad"), (2, "pad"), (2, "drop"), (2, "partial")]:
        fc.block_reduce(image, block, spoil, edge=edge)
    assert image.all()


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"block_size": (2, 2, 2)}, ValueError, r"\(4, 5\)"),
        ({"block_size": 0}, ValueError, ">= 1"),
        ({"block_size": (2, -1)}, ValueError, ">= 1"),
        ({"block_size": 0.5}, ValueError, ">= 1"),
        ({"block_size": 2.0}, TypeError, "integers"),
        ({"block_size": "2"}, TypeError, "integers"),
        ({"block_size": 2**40}, ValueError, "too large"),
        ({"block_size": 2**40, "func": np.median}, ValueError, "too large"),
        ({"func": "mean"}, TypeError, "func"),
        ({"edge": "wrap"}, ValueError, "edge"),
        ({"cval": [1, 2]}, ValueError, "cval"),
        ({"cval": "zero"}, ValueError, "cval"),
        ({"workers": 0}, ValueError, "workers"),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        fc.block_reduce(np.ones((4, 5)), **arguments)


def test_a_mask_is_not_ignored():
    with pytest.raises(ValueError, match="mask"):
        fc.block_reduce(np.ma.array([1, 9], mask=[False, True]), 2, np.mean)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("width", [64, 65, 95, 130, 40_001])
@pytest.mark.parametrize("block", [(1, 1, 2), (1, 2, 2), (2, 2, 2), (1, 3, 2)])
def test_means_of_bytes_in_pairs_are_exact(isa, block, width, dtype):
    image = np.random.default_rng(0).integers(0, 256, (3, 7, width), np.uint8)
    sums, counts = (fc.block_reduce(array.astype("i8"), block, np.sum) for array in (image, image >= 0))
    for edge, divisors in ("pad", np.prod(block)), ("partial", counts):
        means = fc.block_reduce(image, block, np.mean, func_kwargs={"dtype": dtype}, edge=edge)
        np.testing.assert_array_equal(means, sums.astype(dtype) / np.asarray(divisors, dtype), strict=True)
    for padding in 1, (1, 0), ((0, 0), (0, 1)):
        expected = fc.avg_pool2d(image.astype("f8"), 2, padding=padding, count_include_pad=False)
        np.testing.assert_array_equal(
            fc.avg_pool2d(image, 2, padding=padding, count_include_pad=False), expected
        )

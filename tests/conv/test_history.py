"""A result depends on the call alone, never on the calls before it."""

import hashlib
import inspect
import json

import numpy as np
import pytest
from processes import run_python
from systems import posix_only

import fastconv as fc


def calls(seed):
    """Calls that share banks, shapes and options in many ways, so that a cache's key must tell them apart."""
    rng = np.random.default_rng(seed)

    def pick(*choices):
        return choices[rng.integers(len(choices))]

    def array(shape, dtype):
        return (rng.random(shape) * 9).astype(dtype)

    channels, side = pick(3, 16), pick(3, 5)
    weight, bias = rng.standard_normal((32, channels, side, side), "f"), array(32, "f")
    last, step = pick(False, True), pick(1, 2, 2)
    common = {"dilation": step, "padding": step * (side // 2), "layout": "NHWC" if last else "NCHW"}
    common |= pick({}, {}, {"pool": "mean", "pool_grid": 2}, {"normalize": 0.1})
    bank = fc.FilterBank(weight, bias, **common)
    for _ in range(12):
        size, dtype = (pick(9, 12, 13, 30, 32, 47), pick(12, 16, 31, 32, 70)), pick("f", "f", "d", "u1")
        x = array((pick(1, 4), *size, channels) if last else (pick(1, 4), channels, *size), dtype)
        image, taps = array(size, dtype), array((pick(3, 9), pick(2, 9)), pick("f", "d"))
        own, mode = common | pick({}, {"stride": 2}, {"activation": "abs"}), pick("same", "full", "valid")
        window, edge = pick(2, 3), pick("wrap", "mirror")
        yield lambda x=x: bank(x)
        yield lambda x=x, own=own: fc.conv2d(x, weight, bias, **own)
        yield lambda x=x, n=window: fc.avg_pool2d(x, n, layout=common["layout"])
        yield lambda a=image, b=taps, mode=mode: fc.signal.fftconvolve(a, b, mode)
        yield lambda a=image, b=taps, mode=edge: fc.ndimage.convolve(a, b, mode=mode)


def digest(result):
    return hashlib.sha256(f"{result.dtype}{result.shape}".encode() + result.tobytes()).hexdigest()


FRESH = """
import os

for seed in SEEDS:
    for call in calls(seed):
        if child := os.fork():  # the parent runs no call, so each child starts with nothing cached
            os.waitpid(child, 0)
        else:
            print(json.dumps(digest(call())), flush=True)
            os._exit(0)
"""


@posix_only
def test_each_result_has_the_bits_of_a_fresh_process():
    seeds = range(6)
    source = f"import hashlib, json\nSEEDS = {seeds}\n{inspect.getsource(calls)}{inspect.getsource(digest)}"
    fresh = list(map(json.loads, run_python(source + FRESH).split()))
    every_call = [call for seed in seeds for call in calls(seed)]
    assert [digest(call()) for call in every_call] == fresh
    assert [digest(call()) for call in reversed(every_call)] == fresh[::-1]


@pytest.mark.parametrize("order", [1, -1])
def test_a_dilated_bank_does_not_mix_up_its_prepared_filters(isa, order):
    rng = np.random.default_rng(0)
    weight, options = (
        rng.standard_normal((32, 16, 5, 5), "f"),
        {"dilation": 2, "padding": 4, "layout": "NHWC"},
    )
    bank = fc.FilterBank(weight, **options)
    for images, side in [(1, 12), (4, 32), (1, 20), (2, 64), (1, 8), (8, 16)][::order]:
        x = rng.standard_normal((images, side, side, 16), "f")
        np.testing.assert_array_equal(bank(x), fc.FilterBank(weight, **options)(x))


class Counter:
    """Like a tensor: an integer that hashes by identity, and can change."""

    def __init__(self, value):
        self.value = value

    def __index__(self):
        return self.value


X, WEIGHT = np.ones((1, 1, 9, 9)), np.ones((1, 1, 3, 3))
STRIDED = [
    lambda stride, side: fc.conv2d(X, WEIGHT, stride=stride),
    lambda stride, side: fc.conv2d(X, WEIGHT, pool="max", pool_size=1, pool_stride=stride),
    lambda stride, side: fc.max_pool2d(X, 3, stride),
    lambda stride, side: fc.avg_pool2d(X, 3, stride),
    lambda stride, side: fc.conv2d_backward(np.ones((1, 1, side, side)), X, WEIGHT, stride)[2].repeat(side),
]


@pytest.mark.parametrize("call", STRIDED)
@pytest.mark.parametrize("wrap", [lambda n: n, lambda n: (n, n)])
def test_an_argument_is_read_anew_on_each_call(call, wrap):
    stride = Counter(1)
    assert call(wrap(stride), 7).shape[-1] == 7
    stride.value = 2
    assert call(wrap(stride), 4).shape[-1] == 4


@pytest.mark.parametrize("call", STRIDED)
@pytest.mark.parametrize(("good", "bad"), [(2, 2.0), ((2, 2), (2.0, 2.0)), ((2, 2), (2, np.float32(2)))])
def test_a_float_is_refused_after_the_integer_that_it_equals(call, good, bad):
    call(good, 4)
    with pytest.raises(TypeError, match="integer"):
        call(bad, 4)


@pytest.mark.parametrize("filters", [1, 2, 3])
@pytest.mark.parametrize("kernel", [(3, 1), (2, 1), (1, 3), (7, 1)])
@pytest.mark.parametrize("channels", [256, 2000])
def test_a_long_sum_of_narrow_kernels(isa, channels, kernel, filters):
    result = fc.conv2d(np.ones((1, channels, 32, 32), "f"), np.ones((filters, channels, *kernel), "f"))
    np.testing.assert_allclose(result, channels * np.prod(kernel), rtol=4e-6)

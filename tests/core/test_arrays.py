"""What every operation makes of its arrays."""

import numpy as np
import pytest

import fastconv as fc
from fastconv import learn, nn
from fastconv._core.arrays import lasting_bytes

IMAGE = np.ones((1, 1, 4, 4))
CALLS = [
    lambda x: fc.conv2d(x, np.ones((1, 1, 2, 2))),
    lambda x: fc.FilterBank(np.ones((1, 1, 2, 2)))(x),
    lambda x: fc.conv2d_backward(IMAGE, x, np.ones((1, 1, 1, 1))),
    lambda x: fc.max_pool2d(x, 2),
    lambda x: fc.block_reduce(x),
]
DROP_INS = [lambda x: fc.signal.fftconvolve(x, IMAGE), lambda x: fc.ndimage.convolve(x, IMAGE)]


class OnAGpu:
    shape, dtype = IMAGE.shape, IMAGE.dtype

    def __dlpack__(self, **options):
        raise BufferError

    def __dlpack_device__(self):
        return 2, 0


OTHERS = [
    lambda x: fc.conv2d(IMAGE, np.ones((1, 1, 1, 1)), out=x),
    lambda x: fc.signal.choose_conv_method(x, IMAGE),
    lambda x: fc.signal.lfilter([1, 1], [1, 0.5], x),
    lambda x: fc.signal.filtfilt([1, 1], [1, 0.5], x),
    lambda x: fc.signal.decimate(x, 2),
    lambda x: learn.ZCA().fit(x),
    lambda x: learn.SoftmaxClassifier().fit(x, [0]),
    lambda x: learn.RidgeRegressor().fit(x, [0]),
    lambda x: learn.ConvFeatures().fit(x),
    lambda x: nn.lenet5().predict(x),
    nn.softmax,
]


@pytest.mark.parametrize("call", CALLS + DROP_INS + OTHERS)
def test_an_array_on_a_gpu_is_to_be_moved(call):
    with pytest.raises(TypeError, match="runs on the CPU: move it"):
        call(OnAGpu())


class ReadsAsMasked:
    def __array__(self, dtype=None, copy=None):
        return np.ma.masked_equal(IMAGE, 1)


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize(
    "x", [ReadsAsMasked(), list(np.ma.masked_equal(IMAGE, 1)), [[np.ma.masked_equal(IMAGE[0, 0], 1)]]]
)
def test_a_mask_is_never_dropped_in_silence(call, x):
    with pytest.raises(ValueError, match="has a mask"):
        call(x)


@pytest.mark.parametrize("order", "<>")
def test_every_half_precision_value_is_read_exactly(isa, order):
    values = np.arange(2**16, dtype=np.uint16).view(np.float16)
    result = fc.conv1d(values.astype(f"{order}f2")[None], np.ones((1, 1, 1), "f"))
    np.testing.assert_array_equal(result[0], values.astype("f"))


@pytest.mark.parametrize("size", [0, 100, 2 << 20, (5 << 20) + 3])
def test_lasting_memory_is_aligned_and_writable(size):
    memory = lasting_bytes(size)
    memory[:] = 7
    assert memory.shape == (size,) and memory.sum() == 7 * size
    assert size == 0 or memory.ctypes.data % 64 == 0

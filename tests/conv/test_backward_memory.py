"""The copies that gradients and transposed convolutions make do not grow with the batch."""

import tracemalloc

import numpy as np
import pytest
import reference
from test_backward import assert_close, backward, problem, route  # noqa: F401

import fastconv as fc
from fastconv._core import arrays as core_arrays


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(core_arrays, "CHUNK_BYTES", 100_000)


def peak_bytes(call):
    call()  # plans are made once
    tracemalloc.start()
    try:
        call()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.usefixtures("route")
@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
@pytest.mark.parametrize(("groups", "stride"), [(8, 1), (1, 2), (16, 2)])
def test_gradients_copy_no_whole_batch(layout, groups, stride):
    x, weight = np.ones((400, 16, 16, 16), "f"), np.ones((16, 16 // groups, 3, 3), "f")
    dy = fc.conv2d(x, weight, None, stride, 1, groups=groups, layout=layout)
    peak = peak_bytes(lambda: fc.conv2d_backward(dy, x, weight, stride, 1, groups=groups, layout=layout))
    assert peak - x.nbytes < x.nbytes / 8


@pytest.mark.usefixtures("route")
@pytest.mark.parametrize("groups", [1, 16])
def test_the_transpose_converts_no_whole_batch(groups):
    x, weight = np.ones((400, 16, 8, 8), np.uint8), np.ones((16, 16 // groups, 4, 4), "f")
    out = np.empty((400, 16, 16, 32), "f")[..., ::2]
    assert peak_bytes(lambda: fc.conv_transpose2d(x, weight, None, 2, 1, 0, groups, out=out)) < out.nbytes / 8
    np.testing.assert_array_equal(out[..., 1:-1, 1:-1], 4 * 16 // groups)


@pytest.mark.usefixtures("route")
@pytest.mark.parametrize("last", [False, True])
def test_chunks_give_the_gradients_on_any_threads(isa, last):
    options = {"stride": (2, 2), "padding": ((1, 1),) * 2, "groups": 4}
    arrays = problem((37, 8, 12, 40), (8, 2, 3, 3), np.float32, **options)
    results = backward(*arrays, last, **options, workers=1)
    assert_close(results, reference.backward(*arrays, **options))
    assert all(map(np.array_equal, results, backward(*arrays, last, **options, workers=3)))


@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
@pytest.mark.parametrize(
    ("gradient", "kernel", "dilation"),
    [(fc.max_pool2d_backward, 9, 1), (fc.avg_pool2d_backward, 5, 1), (fc.avg_pool2d_backward, 3, 2)],
)
def test_pooling_gradients_copy_no_whole_batch(layout, gradient, kernel, dilation):
    dy, x = np.random.default_rng(0).standard_normal((2, 401, 16, 16, 16), "f")
    options = {"kernel_size": kernel, "stride": 1, "padding": "same", "dilation": dilation, "layout": layout}
    assert peak_bytes(lambda: gradient(dy, x, **options)) - x.nbytes < x.nbytes / 8
    singly = [gradient(*image, **options) for image in zip(dy, x, strict=True)]
    assert_close([gradient(dy, x, **options)], [np.array(singly)])

import numpy as np
import pytest
import reference
from hypothesis import given, settings
from hypothesis import strategies as st

import fastconv as fc
from fastconv._conv.backward import scatter
from fastconv._conv.backward.scatter_costs import Method, Scatter


def problem(x_shape, weight_shape, dtype=np.float64, **options):
    rng = np.random.default_rng(0)
    x, weight = (rng.standard_normal(shape).astype(dtype) for shape in (x_shape, weight_shape))
    shape = (len(x), *fc.conv2d(x[:0], weight, **options).shape[1:])
    return rng.standard_normal(shape).astype(dtype), x, weight


def assert_close(results, expected):
    for result, truth in zip(results, expected, strict=True):
        scale = np.abs(truth).max(where=np.isfinite(truth), initial=1e-30)
        assert result.shape == truth.shape
        np.testing.assert_allclose(result, truth, 0, scale * (2e-5 if result.itemsize == 4 else 1e-13))


def backward(dy, x, weight, last, **options):
    """Takes and gives channels first, whichever way the call has them."""
    if not last:
        return fc.conv2d_backward(dy, x, weight, **options)
    dy, x = (np.moveaxis(array, 1, 3).copy() for array in (dy, x))
    dx, *others = fc.conv2d_backward(dy, x, weight, layout="NHWC", **options)
    return None if dx is None else np.moveaxis(dx, 3, 1), *others


@pytest.fixture(params=[None, *Method], ids=lambda method: getattr(method, "name", "forward"))
def route(request, monkeypatch):
    """Each way to the input gradient, whatever it costs. Tasks are small, so that there are several."""
    plan = None if request.param is None else Scatter(0, request.param, 3, 2, 2)
    monkeypatch.setattr(scatter, "plan_scatter", lambda *problem: plan)


@st.composite
def cases(draw):
    def pair(least, most):
        return draw(st.tuples(st.integers(least, most), st.integers(least, most)))

    kernel, groups = pair(1, 5), draw(st.sampled_from([1, 1, 2, 3]))
    options = {"stride": pair(1, 5), "dilation": pair(1, 4), "padding": (pair(0, 5), pair(0, 5))}
    if draw(st.booleans()):
        options["padding"] = ((0, 0), (0, 0))
    axes = zip(kernel, options["dilation"], options["padding"], pair(0, 36), strict=True)
    size = [max(1, (k - 1) * d + 1 - sum(p) + extra) for k, d, p, extra in axes]
    channels, filters = draw(st.sampled_from([1, 2, 5, 13])), draw(st.sampled_from([1, 2, 3, 7, 16, 37, 70]))
    images = draw(st.sampled_from([1, 3, 15, 33]))
    return (
        (images, channels * groups, *size),
        (filters * groups, channels, *kernel),
        options | {"groups": groups},
    )


@settings(max_examples=40)
@given(cases(), st.sampled_from([np.float32, np.float64]), st.booleans())
def test_any_geometry_matches_the_definition(isa, route, case, dtype, last):
    x_shape, weight_shape, options = case
    arrays = problem(x_shape, weight_shape, dtype, **options)
    results = backward(*arrays, last, **options)
    assert {result.dtype for result in results} == {np.dtype(dtype)}
    assert_close(results, reference.backward(*arrays, **options))


@pytest.mark.parametrize(
    ("x_shape", "weight_shape"),
    [
        ((2, 90, 9, 9), (70, 90, 3, 3)),  # several ranges of taps
        ((2, 1, 3, 4500), (2, 1, 2, 3)),  # rows longer than a panel, in either lane direction
        ((2, 2, 3, 300), (20, 2, 2, 3)),
        ((1, 1, 80, 90), (1, 1, 60, 60)),  # one filter cut into ranges
        ((40, 3, 6, 6), (300, 3, 3, 3)),  # more filters than one sum in registers
        ((300, 50, 1, 1), (30, 50, 1, 1)),  # a dense layer
        ((5, 6, 5, 5), (30, 6, 5, 5)),  # filters as large as the image
        ((1, 3, 70, 75), (150, 3, 4, 4)),  # few channels, in bands
        ((600, 1, 18, 18), (16, 1, 2, 2)),  # several waves
    ],
)
def test_every_way_of_cutting_the_work(isa, x_shape, weight_shape):
    arrays = problem(x_shape, weight_shape, np.float32)
    results = fc.conv2d_backward(*arrays, workers=1)
    assert_close(results, reference.backward(*arrays))
    for workers in (2, 5):
        for result, other in zip(results, fc.conv2d_backward(*arrays, workers=workers), strict=True):
            np.testing.assert_array_equal(result, other)


@pytest.mark.parametrize("last", [False, True])
@pytest.mark.parametrize(("kernel", "padding"), [(1, 0), (1, 1), (2, 0), (3, 0), (3, 1), (4, 1)])
def test_stride_two_over_many_channels(isa, route, kernel, padding, last):
    options = {"stride": (2, 2), "padding": ((padding, padding),) * 2}
    for width in 37, 38:
        arrays = problem((2, 21, 8, width), (140, 21, kernel, kernel), np.float32, **options)
        assert_close(backward(*arrays, last, **options), reference.backward(*arrays, **options))


@pytest.mark.parametrize("last", [False, True])
@pytest.mark.parametrize("rows", [1, 4, 11, 25])  # in a task: part of an image, one, and two
@pytest.mark.parametrize(("width", "kernel", "stride"), [(9, 1, 2), (8, 4, 2), (7, 2, 3), (1, 5, 2)])
def test_weights_read_as_they_lie_take_a_bias_and_an_activation(
    isa, monkeypatch, width, kernel, stride, rows, last
):
    plan = Scatter(0, Method.by_channels, rows, 2, 2)
    monkeypatch.setattr(scatter, "plan_scatter", lambda *problem: plan)
    options, bias = {"stride": (stride, stride), "groups": 2}, np.linspace(-9, 9, 74, dtype="f")
    dy, x, weight = problem((3, 74, 11, width), (280, 37, kernel, min(kernel, width)), "f", **options)
    sums = reference.backward(dy, x, weight, **options)[0] + bias[:, None, None]
    extra = tuple((size - taps) % stride for size, taps in zip(x.shape[2:], weight.shape[2:], strict=True))
    transpose = fc.conv_transpose2d
    if width == 1:
        dy, weight, sums, extra, transpose = (
            dy[..., 0],
            weight[..., 0],
            sums[..., 0],
            extra[0],
            fc.conv_transpose1d,
        )
    result = transpose(
        np.moveaxis(dy, 1, -1) if last else dy, weight, bias, stride, 0, extra, 2,
        activation="leaky_relu", negative_slope=0.25, layout="NHWC" if last else "NCHW",
    )  # fmt: skip
    assert_close([np.moveaxis(result, -1, 1) if last else result], [np.maximum(sums, sums / 4)])


OPTIONS = [
    {},
    {"stride": 2, "padding": 1},
    {"dilation": (2, 1), "padding": "same"},
    {"groups": 2, "stride": (1, 3)},
]


@pytest.mark.parametrize("options", [*OPTIONS, {"connections": np.tri(6, 4, dtype=bool)}])
def test_numerical_gradient(options):
    dy, x, weight = problem((2, 4, 6, 7), (6, 4 // options.get("groups", 1), 3, 2), **options)
    arrays = x, weight, np.zeros(6)
    for array, gradient in zip(arrays, fc.conv2d_backward(dy, x, weight, **options), strict=True):
        for index in np.ndindex(array.shape):
            before = np.vdot(fc.conv2d(*arrays, **options), dy)
            array[index] += 1  # the output is linear in each array, so the step may be large
            assert np.vdot(fc.conv2d(*arrays, **options), dy) - before == pytest.approx(
                gradient[index], abs=1e-9
            )
            array[index] -= 1


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("options", OPTIONS)
def test_agrees_with_torch(options, dtype):
    torch = pytest.importorskip("torch")
    dy, x, weight = problem((17, 4, 13, 20), (18, 4 // options.get("groups", 1), 3, 4), dtype, **options)
    tensors = [
        torch.tensor(array, dtype=torch.float64, requires_grad=True) for array in (x, weight, np.zeros(18))
    ]
    torch.nn.functional.conv2d(*tensors, **options).backward(torch.tensor(dy, dtype=torch.float64))
    assert_close(fc.conv2d_backward(dy, x, weight, **options), [tensor.grad.numpy() for tensor in tensors])


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 4e-6), (np.float64, 1e-14)])
@pytest.mark.parametrize("filters", [1, 16])
def test_long_sums_do_not_drift(isa, dtype, tolerance, filters):
    x = np.broadcast_to(dtype(0.1), (4, 1, 500, 500))
    dy = np.full((4, filters, 500, 500), 0.7, dtype)
    _, dweight, dbias = fc.conv2d_backward(dy, x, np.ones((filters, 1, 1, 1), dtype), need_dx=False)
    np.testing.assert_allclose(dweight, 1e6 * float(dtype(0.1)) * float(dtype(0.7)), tolerance)
    np.testing.assert_allclose(dbias, 1e6 * float(dtype(0.7)), tolerance)


@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize("where", ["x", "dy"])
@pytest.mark.parametrize("filters", [2, 16])
def test_a_nan_reaches_only_the_gradients_that_read_it(isa, route, where, value, filters):
    dy, x, weight = problem((16, 2, 9, 15), (filters, 2, 3, 3), np.float32)
    {"x": x, "dy": dy}[where][3, 1, 0, -1] = value
    results = fc.conv2d_backward(dy, x, weight)
    assert sum(np.count_nonzero(~np.isfinite(result)) for result in results) == (
        filters if where == "x" else 37
    )
    assert_close(results, reference.backward(dy, x, weight))


def test_unconnected_maps_exchange_nothing(route):
    table = np.array([[1, 0, 0], [0, 1, 0], [1, 1, 0]], bool)
    dy, x, weight = problem((16, 3, 6, 6), (3, 3, 3, 3))
    dx, dweight, _ = reference.backward(dy, x, weight * table[..., None, None])
    dy[:, 0], x[:, 2], weight[~table] = np.nan, np.nan, np.nan
    results = fc.conv2d_backward(dy, x, weight, connections=table)
    assert_close([results[0][:, 1:], results[1][1:, :2][table[1:, :2]]], [dx[:, 1:], dweight[1:][table[1:]]])
    assert not results[1][~table].any()


def misaligned(array):
    copy = np.empty(array.nbytes + 1, np.uint8)[1:].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


@pytest.mark.parametrize("filters", [2, 20])
@pytest.mark.parametrize(
    "view",
    [
        np.asfortranarray,
        misaligned,
        lambda a: a.astype(a.dtype.newbyteorder()),
        lambda a: a[::-1, ::-1, ::-1, ::-1].copy()[::-1, ::-1, ::-1, ::-1],
        lambda a: a.repeat(2, axis=3)[..., ::2],
        lambda a: a.transpose(0, 2, 3, 1).copy().transpose(0, 3, 1, 2),
    ],
)
def test_views_give_the_result_of_their_copies(view, filters):
    arrays = problem((16, 3, 7, 18), (filters, 3, 2, 3))
    assert_close(fc.conv2d_backward(*map(view, arrays)), reference.backward(*arrays))


@pytest.mark.parametrize("images", [2, 32])
def test_channels_last_and_single_images(images):
    dy, x, weight = problem((images, 3, 9, 8), (5, 3, 3, 3), stride=2)
    dx, *rest = fc.conv2d_backward(
        np.moveaxis(dy, 1, 3).copy(), np.moveaxis(x, 1, 3), weight, 2, layout="NHWC"
    )
    assert dx.flags.c_contiguous
    assert_close([np.moveaxis(dx, 3, 1), *rest], reference.backward(dy, x, weight, (2, 2)))
    dx, *rest = fc.conv2d_backward(dy[0], x[0], weight, 2)
    assert_close([dx[None], *rest], reference.backward(dy[:1], x[:1], weight, (2, 2)))


@pytest.mark.parametrize(
    ("types", "result"),
    [("f4 u1 f4", "f4"), ("f4 f8 f4", "f8"), ("f8 f4 f4", "f8"), ("i8 i2 i1", "f8"), ("f2 f2 f2", "f4")],
)
def test_types(types, result):
    arrays = [
        np.abs(10 * a).astype(t)
        for a, t in zip(problem((2, 2, 5, 5), (3, 2, 2, 2)), types.split(), strict=True)
    ]
    results = fc.conv2d_backward(*arrays)
    assert {array.dtype for array in results} == {np.dtype(result)}
    assert_close(results, reference.backward(*arrays))


def test_an_empty_batch_has_zero_gradients():
    dx, dweight, dbias = fc.conv2d_backward(*problem((0, 2, 5, 5), (3, 2, 2, 2)))
    assert (dx.shape, dweight.shape, dbias.shape) == ((0, 2, 5, 5), (3, 2, 2, 2), (3,))
    assert not dweight.any() and not dbias.any()


def test_huge_steps_need_no_memory():
    step, x = 2**30, np.full((16, 1, 1, 1), 2.0)
    dy = np.arange(4.0).reshape(1, 1, 2, 2).repeat(16, axis=0)
    dx, dweight, _ = fc.conv2d_backward(dy, x, np.arange(4.0).reshape(1, 1, 2, 2), step, step, step)
    assert dweight.ravel().tolist() == [96, 64, 32, 0]
    assert dx.ravel().tolist() == [4] * 16


def test_errors_name_the_cause():
    dy, x, weight = problem((2, 2, 5, 5), (3, 2, 2, 2))
    with pytest.raises(ValueError, match=r"dy has shape \(2, 3, 4, 3\).*\(2, 3, 4, 4\)"):
        fc.conv2d_backward(dy[..., :3], x, weight)
    with pytest.raises(ValueError, match="channel"):
        fc.conv2d_backward(dy, x[:, :1], weight)
    with pytest.raises(ValueError, match="filter 1"):
        fc.conv2d_backward(dy, x, weight, connections=[[True, True], [False, False], [True, False]])
    with pytest.raises(TypeError, match="dy"):
        fc.conv2d_backward(dy * 1j, x, weight)

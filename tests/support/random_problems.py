"""Small problems for every public kernel, each with a check of its result."""

import functools
import importlib
import math
import platform
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pooling_reference as pools
import reference

import fastconv as fc

EDGES = (1, 1, 2, 3, 4, 5, 7, 8, 9, 15, 16, 17, 31, 32, 33)  # around the vector lengths


@dataclass
class Problem:
    function: Callable
    arguments: dict
    check: Callable
    refusals: tuple = (ValueError, TypeError)


class Draw:
    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def between(self, least, most):
        return int(self.rng.integers(least, most + 1))

    def length(self, axes):
        """Along one of this many axes: mostly short, sometimes several vectors or tiles long."""
        return self.between(1, self.pick(*[(9, 70, 900), (5, 20, 70), (3, 6, 18)][min(axes, 3) - 1]))

    def array(self, shape, *dtypes, special=False):
        return pools.random_array(self.rng, shape, self.pick(*dtypes), special and self.rng.random() < 0.15)


def close_to(expected, tolerance):
    def check(result):
        assert result.shape == expected.shape, f"{result.shape} should be {expected.shape}"
        if not np.allclose(result, expected, 0, tolerance, equal_nan=True):
            np.testing.assert_allclose(result, expected, 0, tolerance)

    return check


def all_of(*checks):
    return lambda results: [check(result) for check, result in zip(checks, results, strict=True)]


def _layer_shapes(draw, spatial, most_taps, plain=False):
    """An input shape, a weight shape, their geometry and the output's sizes, of little work in all."""
    while True:
        groups = draw.pick(1, 1, 1, 2, 17)
        channels, filters = (draw.pick(*EDGES[: 15 if groups == 1 else 4]) for _ in range(2))
        kernel = [draw.between(1, most_taps) for _ in range(spatial)]
        if draw.rng.random() < 0.25:  # long sums of short runs of taps
            groups, channels, filters = 1, draw.between(100, 700), draw.pick(1, 2)
            kernel[draw.between(0, spatial - 1)] = 1
        stride, dilation = ([1 if plain else draw.pick(1, 1, 1, 2, 3) for _ in kernel] for _ in range(2))
        padding = [draw.pick((0, 0), (draw.between(0, k + 1), draw.between(0, k + 1))) for k in kernel]
        spans = [(k - 1) * d + 1 - sum(p) for k, d, p in zip(kernel, dilation, padding, strict=True)]
        sizes = [max(span, 1) + draw.length(spatial) - 1 for span in spans]
        outputs = [(size - span) // step + 1 for size, span, step in zip(sizes, spans, stride, strict=True)]
        images = draw.pick(1, 1, 2, 3, 17)
        if images * groups * filters * math.prod(outputs) * (channels * math.prod(kernel) + 20) < 1e6:
            geometry = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
            return (
                (images, channels * groups, *sizes),
                (filters * groups, channels, *kernel),
                geometry,
                outputs,
            )


def layer(draw):
    spatial, algorithm = draw.pick(1, 2, 2, 2, 3), draw.pick("auto", "auto", "direct", "fft", "winograd")
    most_taps = 5 if algorithm == "winograd" else (40, 12, 4)[spatial - 1]
    x_shape, weight_shape, options, outputs = _layer_shapes(
        draw, spatial, most_taps, algorithm in ("fft", "winograd")
    )
    weight = draw.array(weight_shape, "f4", "f4", "f8")
    x = draw.array(x_shape, weight.dtype, weight.dtype, weight.dtype, "u1", "i2", "?", special=True)
    options |= {"bias": draw.pick(None, draw.array(weight_shape[:1], weight.dtype)), "threshold": 0.25}
    options |= {
        "activation": draw.pick(*reference.ACTIVATIONS, "split_relu"),
        "layout": draw.pick("NCHW", "NHWC"),
    }
    options["padding_mode"] = draw.pick("zeros", *reference.PADDINGS)
    terms, largest = 1, pools.largest(x)
    if pool := draw.pick(None, None, "mean", "max", "sum"):
        sides, steps = [draw.between(1, min(n, 20)) for n in outputs], draw.pick(None, draw.between(2, 4))
        options |= {"pool": pool} | draw.pick(
            {"pool_grid": sides}, {"pool_size": sides, "pool_stride": steps}
        )
        terms = math.prod(outputs if "pool_grid" in options else sides) if pool == "sum" else 1
    if draw.rng.random() < 0.1:
        options["connections"] = (draw.rng.random(weight_shape[:2]) < 0.6) | (np.arange(weight_shape[1]) == 0)
    elif draw.rng.random() < 0.1 and np.isfinite(x).all():
        options["normalize"], largest = 0.1, 2 * math.sqrt(weight[0].size)
    x = np.moveaxis(x, 1, -1) if options["layout"] == "NHWC" else x
    expected = reference.layer(x, weight, **options).astype(float)
    allowed = reference.contract(weight.dtype, np.array(largest), weight, options["bias"])
    check = close_to(expected, terms * (allowed + 4 * np.finfo(weight.dtype).eps))

    def filter_bank(x, workers, **options):
        return fc.FilterBank(**options)(x, workers=workers)

    function = draw.pick(filter_bank, getattr(fc, f"conv{spatial}d"))
    return Problem(function, {"x": x, "weight": weight, "algorithm": algorithm} | options, check)


def transposed_layer(draw):
    spatial = draw.pick(1, 2, 2, 3)
    out_shape, weight_shape, geometry, sizes = _layer_shapes(draw, spatial, 4)
    dtype, axes = (
        draw.pick("f4", "f8"),
        zip(
            out_shape[2:],
            sizes,
            weight_shape[2:],
            *map(geometry.get, ("stride", "dilation", "padding")),
            strict=True,
        ),
    )
    extra = [n + sum(pads) - (m - 1) * s - (k - 1) * d - 1 for n, m, k, s, d, pads in axes]
    x, weight = (
        draw.array((out_shape[0], weight_shape[0], *sizes), dtype, "u1"),
        draw.array(weight_shape, dtype),
    )
    bias, activation = (
        draw.pick(None, draw.array(out_shape[1:2], dtype)),
        draw.pick(None, None, *reference.ACTIVATIONS),
    )
    z = reference.backward(x, np.zeros(out_shape), weight, **geometry)[0]
    expected = reference.ACTIVATIONS[activation](
        z + (0 if bias is None else bias.reshape(-1, *[1] * spatial))
    )
    allowed = reference.contract(weight.dtype, x, weight.reshape(1, -1)) * 1.2 + 8 * np.finfo(dtype).eps
    layout = draw.pick("NCHW", "NHWC")
    x, expected = (np.moveaxis(array, 1, -1) if layout == "NHWC" else array for array in (x, expected))

    def transposed_bank(x, workers, **options):
        return fc.TransposedBank(**options)(x, workers=workers)

    options = {"bias": bias, "output_padding": extra, "activation": activation, "layout": layout}
    function = draw.pick(transposed_bank, getattr(fc, f"conv_transpose{spatial}d"))
    # These two are never spoilt: a huge one asks for a result of many gigabytes, which is no mistake.
    steps = {name: geometry.pop(name) for name in ("stride", "dilation")}
    function = functools.wraps(function)(functools.partial(function, **steps))
    return Problem(function, {"x": x, "weight": weight} | geometry | options, close_to(expected, allowed))


def layer_gradient(draw):
    x_shape, weight_shape, geometry, outputs = _layer_shapes(draw, 2, 5)
    dtype = draw.pick("f4", "f8")
    shapes = {"dy": (x_shape[0], weight_shape[0], *outputs), "x": x_shape, "weight": weight_shape}
    arrays = {name: draw.array(shape, dtype) for name, shape in shapes.items()}
    unit = 2e-5 if dtype == "f4" else 1e-13
    scale = unit * math.sqrt(max(array.size for array in arrays.values()))
    checks = [close_to(truth, scale) for truth in reference.backward(**arrays, **geometry)]
    return Problem(fc.conv2d_backward, arrays | geometry, all_of(*checks))


def _windows(draw, axes, dilated):
    while True:
        kernel = tuple(draw.between(1, draw.pick(3, (40, 9, 4)[axes - 1])) for _ in range(axes))
        stride = draw.pick(kernel, tuple(draw.between(1, k + 2) for k in kernel))
        padding = tuple(draw.pick(0, draw.between(0, k // 2)) for k in kernel)
        dilation = tuple(draw.pick(1, 1, 2, 3) if dilated else 1 for _ in kernel)
        shape = (draw.between(1, 3), draw.pick(*EDGES[:12]), *(draw.length(axes) + k - 1 for k in kernel))
        case = pools.Case(shape, kernel, stride, padding, dilation, draw.pick(False, False, True))
        if case.is_valid() and math.prod(shape) < 20_000:
            options = {
                "kernel_size": kernel,
                "stride": stride,
                "padding": padding,
                "ceil_mode": case.ceil_mode,
            }
            return case, options | ({"dilation": dilation} if dilated else {})


def pooling(draw):
    axes, kind = draw.pick(1, 2, 2, 3), draw.pick("max", "avg")
    case, options = _windows(draw, axes, kind == "max")
    x = draw.array(case.shape, *pools.TYPES, special=True)
    if kind == "max":
        values, indices = pools.max_pool(x, case)
        options["return_indices"] = draw.pick(False, True)
        check = (
            all_of(close_to(values, 0), close_to(indices, 0))
            if options["return_indices"]
            else close_to(values, 0)
        )
    else:
        options["count_include_pad"] = draw.pick(False, True)
        expected = pools.avg_pool(x, case, options["count_include_pad"]).astype(float)
        check = close_to(expected, (4e-6 if x.dtype == "f4" else 1e-14) * pools.largest(x))
    return Problem(getattr(fc, f"{kind}_pool{axes}d"), {"x": x} | options, check)


def pooling_gradient(draw):
    kind = draw.pick("max", "avg")
    case, options = _windows(draw, 2, kind == "max")
    x = draw.array(case.shape, "f4", "f8")
    values, indices = pools.max_pool(x, case)
    dy = draw.array(values.shape, x.dtype)
    if kind == "max":
        expected = pools.scatter(dy, indices, x.shape)
    else:
        shares = dy / pools.divisors(case)
        expected = sum(pools.scatter(shares * inside, index, x.shape) for index, inside, _ in case.taps())
    check = close_to(
        expected, (4e-6 if x.dtype == "f4" else 1e-14) * pools.largest(dy) * math.prod(case.kernel)
    )
    return Problem(getattr(fc, f"{kind}_pool2d_backward"), {"dy": dy, "x": x} | options, check)


def stochastic_pooling(draw):
    case, _ = _windows(draw, 2, False)
    case = pools.Case(case.shape, case.kernel, case.stride, (0, 0), (1, 1))
    x = np.abs(draw.array(case.shape, "f4", "f8"))
    expected = (pools.avg_pool(x.astype(float) ** 2, case) / pools.avg_pool(x, case)).astype(float)
    check = close_to(expected, (4e-6 if x.dtype == "f4" else 1e-14) * pools.largest(x))
    return Problem(fc.stochastic_pool2d, {"x": x, "kernel_size": case.kernel, "stride": case.stride}, check)


def blocks(draw):
    axes = draw.between(1, 4)
    image = draw.array([draw.length(axes) for _ in range(axes)], *pools.TYPES, special=True)
    block = tuple(draw.pick(1, 2, 2, 3, 4, draw.length(axes)) for _ in range(axes))
    func = draw.pick(np.sum, np.mean, np.max, np.min, np.nansum, np.nanmean, np.nanmax, np.nanmin)
    padded = np.pad(image, [(0, -n % size) for n, size in zip(image.shape, block, strict=True)])
    cells = padded.reshape(
        [n for length, size in zip(padded.shape, block, strict=True) for n in (length // size, size)]
    )
    expected = func(
        cells.astype(np.longdouble) if image.dtype.kind == "f" else cells, tuple(range(1, 2 * axes, 2))
    )
    terms = math.prod(block) if "sum" in func.__name__ else 1
    inexact = image.dtype.kind == "f" or "mean" in func.__name__
    check = close_to(
        expected, inexact * (4e-6 if image.dtype == "f4" else 1e-14) * pools.largest(image) * terms
    )
    arguments = {"image": image, "block_size": block, "func": func, "cval": 0}
    return Problem(fc.block_reduce, arguments, check, (ValueError, TypeError, OverflowError))  # as np.pad


def _operands(draw, axes, *dtypes):
    while True:
        shape, kernel = ([draw.length(axes) for _ in range(axes)] for _ in range(2))
        if math.prod(n + k for n, k in zip(shape, kernel, strict=True)) * math.prod(kernel) < 1e6:
            dtype = draw.pick(*dtypes)
            if dtype[0] == "c":
                part = f"f{int(dtype[1:]) // 2}"
                return [draw.array((*size, 2), part).view(dtype)[..., 0] for size in (shape, kernel)]
            # SciPy takes the smaller operand for the kernel, and a NaN in a kernel spreads over the padding.
            special = math.prod(shape) >= math.prod(kernel)
            return draw.array(shape, dtype, special=special), draw.array(kernel, dtype)


def _against_scipy(module, name, arguments, oracle, refusals, **oracle_options):
    (first, x), (second, kernel), *_ = arguments.items()
    tolerance = 0
    if x.dtype.kind in "fc":
        wide = np.promote_types(x.dtype, float)
        oracle_options |= {first: x.astype(wide), second: kernel.astype(wide)}
        largest = max(pools.largest(np.abs(x)), 2)  # borders are filled with up to 2
        tolerance = (4e-6 if x.real.dtype == "f4" else 1e-14) * np.abs(kernel).sum() * largest
    expected = getattr(importlib.import_module(f"scipy.{module}"), oracle)(**arguments | oracle_options)
    function = getattr(importlib.import_module(f"fastconv.{module}"), name)
    return Problem(function, arguments, close_to(expected, tolerance), refusals)


def signal(draw):
    name = draw.pick("convolve2d", "correlate2d", "convolve", "correlate", "fftconvolve", "oaconvolve")
    integers = () if name in ("fftconvolve", "oaconvolve") else ("u1", "i2", "i4", "i8")
    x, kernel = _operands(
        draw, 2 if "2d" in name else draw.between(1, 3), "f4", "f4", "f8", "f8", "c8", "c16", *integers
    )
    fits = all(n >= k for n, k in zip(x.shape, kernel.shape, strict=True))
    arguments = {"in1": x, "in2": kernel, "mode": draw.pick("full", "same", *["valid"] * fits)}
    if "2d" in name:
        arguments |= {"boundary": draw.pick("fill", "wrap", "symm"), "fillvalue": draw.pick(0, 2)}
        return _against_scipy("signal", name, arguments, name, (ValueError, TypeError))
    if integers:
        arguments["method"] = draw.pick("auto", "direct", *["fft"] * bool(np.isfinite(x).all()))
    oracle = "correlate" if name == "correlate" else "convolve"
    return _against_scipy("signal", name, arguments, oracle, (ValueError, TypeError), method="direct")


def ndimage(draw):
    name = draw.pick("convolve", "correlate", "convolve1d", "correlate1d")
    x, kernel = _operands(draw, draw.between(1, 3), "f4", "f8", "f8", "c16")
    # SciPy reflects wrongly once a kernel is several times longer than its input.
    kernel = kernel[tuple(slice(2 * n) for n in x.shape)]
    options = {
        "mode": draw.pick("reflect", "mirror", "nearest", "wrap", "constant"),
        "cval": draw.pick(0.0, 2.0),
    }
    if "1d" in name:
        kernel, options["axis"] = kernel.ravel()[: draw.between(1, 40)], draw.between(-x.ndim, x.ndim - 1)
    origin = [draw.between(-(k // 2), (k - 1) // 2) for k in kernel.shape]
    arguments = {"input": x, "weights": kernel, "origin": origin[0] if "1d" in name else origin} | options
    return _against_scipy("ndimage", name, arguments, name, (ValueError, TypeError, RuntimeError))


def fir_filter(draw):
    name, axes = draw.pick("upfirdn", "upfirdn", "lfilter", "resample_poly"), draw.between(1, 3)
    x = draw.array([draw.length(axes) + 1 for _ in range(axes)], "f4", "f8")
    taps, options = draw.array([draw.length(2)], x.dtype), {"axis": draw.between(-axes, axes - 1)}
    if name == "lfilter":
        options |= {"b": taps, "a": x.dtype.type(1)}
    else:
        mode = draw.pick("constant", "wrap", "edge", "symmetric", "reflect")
        options |= {"up": draw.pick(1, 2, 3, 17), "down": draw.pick(1, 2, 5, 16)}
        options |= {"h": taps, "mode": mode} if name == "upfirdn" else {"window": taps, "padtype": mode}
    expected = getattr(importlib.import_module("scipy.signal"), name)(x=x.astype(float), **options)
    gain = np.abs(taps).sum() * (options["up"] if name == "resample_poly" else 1)
    check = close_to(expected, (4e-6 if x.dtype == "f4" else 1e-14) * gain * pools.largest(x))
    # SciPy refuses what is wrong, in these ways too. It also tries whatever a huge factor asks for.
    refusals = ValueError, TypeError, IndexError, NotImplementedError, AttributeError, OverflowError
    factors = {key: options.pop(key) for key in ("up", "down") if key in options}

    def filtered(**arguments):
        return getattr(fc.signal, name)(**arguments, **factors)

    return Problem(filtered, {"x": x} | options, check, refusals)


def order_filter(draw):
    axes = draw.between(1, 4)
    x = draw.array(
        [draw.length(axes) for _ in range(axes)], "?", "u1", "i2", "u4", "i8", "f4", "f8", special=True
    )
    sizes = [draw.between(1, (40, 9, 4, 3)[axes - 1]) for _ in x.shape]
    if draw.pick(False, True):
        sizes = [draw.pick(3, 5) if axes < 3 else 3] * axes
    footprint = draw.rng.random(sizes) < draw.pick(0.6, 1, 1)
    footprint.flat[0] = True
    rank = draw.pick(0, -1, int(footprint.sum()) // 2, draw.between(0, footprint.sum() - 1))
    if draw.between(0, 7) == 0:  # a 3x3 median reads long rows of integers where they lie
        x = draw.array([draw.between(8, 20), draw.between(150, 700)], "u1", "u2", "i4")
        sizes, footprint, rank = [3, 3], np.ones((3, 3), bool), 4
    options = {
        "mode": draw.pick(*reference.PAD_MODES),
        "cval": draw.pick(0, 1),
        "origin": [draw.between(-(k // 2), (k - 1) // 2) for k in sizes],
    }
    expected = reference.by_sorting(x, rank, footprint, **options)
    arguments = {"input": x, "rank": rank, "footprint": footprint} | options
    function = importlib.import_module("fastconv.ndimage").rank_filter
    refusals = ValueError, TypeError, RuntimeError, OverflowError
    return Problem(
        function, arguments, lambda result: np.testing.assert_array_equal(result, expected), refusals
    )


def separable_filter(draw):
    name = draw.pick(
        "gaussian_filter", "gaussian_laplace", "gaussian_gradient_magnitude", "sobel", "uniform_filter"
    )
    axes = draw.between(1, 4)
    shape, types = [draw.length(axes) for _ in range(axes)], ("i2", "i4", "f4", "f4", "f8")
    if fused := draw.pick(False, False, True):  # these have loops of their own, for long rows
        name, axes = draw.pick("uniform_filter", "uniform_filter", "laplace", "sobel"), draw.between(2, 3)
        shape = [*(draw.between(1, 18) for _ in range(axes - 1)), draw.between(33, 70)]
        types = ("f4", "u1", "u2") if name == "uniform_filter" else ("f4", "f8")
    x = draw.array(shape, *types)
    options = {"mode": [draw.pick(*reference.PAD_MODES) for _ in x.shape], "cval": draw.pick(0, 2.0)}
    gain = 1
    if name == "sobel":
        options["axis"], gain = draw.between(0, axes - 1), 4**axes
    elif name == "laplace":
        gain = 4 * axes
    elif name == "uniform_filter":
        sizes = range(3, 34, 2) if fused else (1, 2, 3, 7, 8, 15, 37)
        options["size"] = [draw.pick(*sizes) for _ in x.shape]
        options["origin"] = [draw.between(-(k // 2), (k - 1) // 2) for k in options["size"]]
    else:
        options["sigma"] = [draw.pick(0, 0.6, 1, 1.7, 4) for _ in x.shape]
        gain = 1 if name == "gaussian_filter" else 5 * axes
    if x.dtype.kind == "i" and name == "gaussian_gradient_magnitude":
        options["output"] = float  # squares that wrap have no root
    if x.dtype == "i4" and gain > 1 and platform.machine() not in ("x86_64", "AMD64"):
        options["output"] = float  # there SciPy's overflows sometimes wrap, and sometimes saturate
    expected = getattr(importlib.import_module("scipy.ndimage"), name)(x, **options)
    # Elsewhere than on x86-64, SciPy fuses its products, and an integer may truncate the other way.
    tolerance = gain * (max(pools.largest(x), 2) * 4e-6 if expected.dtype.kind == "f" else axes)
    options["exact"] = draw.pick(False, True)
    sigma = {"sigma": options.pop("sigma")} if "sigma" in options else {}  # a huge one asks for huge weights

    def filtered(**arguments):
        return getattr(fc.ndimage, name)(**arguments, **sigma)

    refusals = ValueError, TypeError, RuntimeError, OverflowError
    return Problem(filtered, {"input": x} | options, close_to(expected, tolerance), refusals)


def tiny_filter(draw):
    """One size and one mode, as the kernel for tiny arrays needs."""
    name = draw.pick("uniform", "maximum", "minimum") + draw.pick("_filter", "_filter1d")
    axes, size = draw.between(1, 3), draw.pick(2, 3, 8, 37, 512)
    x = draw.array([draw.between(1, (512, 14, 6)[axes - 1]) for _ in range(axes)], "u1", "i2", "f4", "f8")
    options = {"size": size, "mode": draw.pick(*reference.PAD_MODES)}
    options["origin"] = draw.between(-(size // 2), (size - 1) // 2)
    if name.endswith("1d"):
        options["axis"] = draw.between(-axes, axes - 1)
    expected = getattr(importlib.import_module("scipy.ndimage"), name)(x, **options)
    tolerance = 4e-6 * pools.largest(x) * (x.dtype.kind == "f" and "uniform" in name)
    function = getattr(importlib.import_module("fastconv.ndimage"), name)
    refusals = ValueError, TypeError, RuntimeError, OverflowError
    del options["size"]  # a huge one asks for a huge margin

    def filtered(**arguments):
        return function(**arguments, size=size)

    return Problem(filtered, {"input": x} | options, close_to(expected, tolerance), refusals)


FAMILIES = [layer, layer, layer, layer_gradient, pooling, pooling_gradient, stochastic_pooling, blocks]
FAMILIES += [transposed_layer, signal, signal, ndimage, fir_filter, order_filter, separable_filter]
FAMILIES += [tiny_filter]

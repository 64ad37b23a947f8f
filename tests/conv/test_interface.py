"""What conv2d and FilterBank accept, return and refuse."""

import pickle
import tracemalloc

import numpy as np
import pytest
import reference

import fastconv as fc

rng = np.random.default_rng(0)
X = rng.standard_normal((3, 3, 20, 22)).astype(np.float32)
W = rng.standard_normal((18, 3, 5, 4)).astype(np.float32)
B = rng.standard_normal(18).astype(np.float32)
ALGORITHMS = pytest.mark.parametrize("algorithm", ["auto", "direct", "fft", "winograd"])


def by_function(x, weight, bias=None, **options):
    return fc.conv2d(x, weight, bias, **options)


def by_bank(x, weight, bias=None, out=None, workers=None, residual=None, **options):
    bank = fc.FilterBank(weight, bias, **options)
    bank(x, out, workers, residual=residual)
    return bank(x, out, workers, residual=residual)  # a repeated call takes a shorter path


BOTH_WAYS = pytest.mark.parametrize("conv", [by_function, by_bank])


@BOTH_WAYS
@pytest.mark.parametrize(
    ("x_type", "weight_type", "expected"),
    [
        *[("f4", "f4", "f4"), ("f4", "f8", "f8"), ("f8", "f4", "f8"), ("f2", "f2", "f4"), ("f4", "i8", "f8")],
        *[("u1", "f4", "f4"), ("i8", "f4", "f4"), ("?", "f4", "f4"), (">i2", "f8", "f8"), ("u1", "u1", "f8")],
    ],
)
def test_result_types_and_no_wrapping(conv, x_type, weight_type, expected):
    x, weight = np.full((3, 9, 9), 200).astype(x_type), np.full((2, 3, 3, 3), 100).astype(weight_type)
    result = conv(x, weight)
    assert result.dtype == expected
    np.testing.assert_allclose(result, np.full((2, 7, 7), 2700 * float(x.flat[0])), rtol=1e-6)


def misaligned(array):
    copy = np.zeros(array.nbytes + 1, np.uint8)[1:].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


VIEWS = {
    "reversed": lambda a: np.flip(np.flip(a).copy()),
    "strided": lambda a: np.repeat(a, 2, axis=-1)[..., ::2],
    "fortran": np.asfortranarray,
    "big-endian": lambda a: a.astype(a.dtype.newbyteorder()),
    "misaligned": misaligned,
    "read-only": lambda a: np.broadcast_to(a, a.shape),
}


@BOTH_WAYS
@ALGORITHMS
@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_views_give_what_their_copies_give(conv, algorithm, view):
    arrays = [view(a) for a in (X, W, B)]
    expected = conv(X, W, B, padding=1, algorithm=algorithm)
    np.testing.assert_array_equal(conv(*arrays, padding=1, algorithm=algorithm), expected)
    for given, original in zip(arrays, (X, W, B), strict=True):
        np.testing.assert_array_equal(given, original)


@ALGORITHMS
def test_broadcast_input(algorithm):
    x = np.broadcast_to(X[:1, :1, :, :1], X.shape)
    np.testing.assert_array_equal(
        fc.conv2d(x, W, algorithm=algorithm), fc.conv2d(x.copy(), W, algorithm=algorithm)
    )


@BOTH_WAYS
@ALGORITHMS
@pytest.mark.parametrize("view", ["reversed", "strided", "fortran", "misaligned"])
def test_out_may_have_any_strides(conv, algorithm, view):
    expected = conv(X, W, algorithm=algorithm)
    out = VIEWS[view](np.zeros_like(expected))
    assert conv(X, W, algorithm=algorithm, out=out) is out
    np.testing.assert_array_equal(out, expected)


@BOTH_WAYS
def test_memmaps_in_and_out(conv, tmp_path):
    np.save(tmp_path / "x.npy", X)
    out = np.lib.format.open_memmap(tmp_path / "y.npy", "w+", np.float32, (3, 18, 16, 19))
    conv(np.load(tmp_path / "x.npy", mmap_mode="r"), W, out=out).flush()
    np.testing.assert_array_equal(np.load(tmp_path / "y.npy"), conv(X, W))


@BOTH_WAYS
def test_tensors_and_lists(conv):
    class Capsule:
        def __dlpack__(self, **options):
            return X.__dlpack__(**options)

        def __dlpack_device__(self):
            return X.__dlpack_device__()

    np.testing.assert_array_equal(conv(Capsule(), W), conv(X, W))
    assert conv([[[1, 2, 3, 4]]], [[[[1, 10]]]], padding="same").tolist() == [[[21, 32, 43, 4]]]


def test_agrees_with_torch():
    torch = pytest.importorskip("torch")
    layer = torch.nn.Conv2d(4, 6, (3, 4), stride=(2, 1), padding=(5, 1), dilation=(1, 2), groups=2)
    x = torch.randn(2, 4, 11, 13, generator=torch.Generator().manual_seed(0))
    result = fc.conv2d(x, layer.weight, layer.bias, layer.stride, layer.padding, layer.dilation, layer.groups)
    np.testing.assert_allclose(result, layer(x).detach(), atol=1e-5)


@BOTH_WAYS
@ALGORITHMS
@pytest.mark.parametrize("options", [{}, {"normalize": 1.0}, {"connections": np.ones((18, 3), bool)}])
def test_an_empty_batch_and_a_single_image(conv, algorithm, options):
    assert conv(X[:0], W, algorithm=algorithm, **options).shape == (0, 18, 16, 19)
    assert conv(X[:0], W, algorithm=algorithm, pool="max", pool_grid=2, **options).shape == (0, 18, 2, 2)
    single = conv(X[1].transpose(1, 2, 0), W, layout="NHWC", algorithm=algorithm, **options)
    np.testing.assert_allclose(
        single.transpose(2, 0, 1),
        reference.layer(X, W, **options)[1],
        atol=reference.contract(np.float32, X, W),
    )


def test_sparse_geometry_needs_no_padded_copy():
    far = 2**30
    result = fc.conv2d(X, W[..., :3, :3], B, padding=far, dilation=far)
    np.testing.assert_allclose(result, reference.layer(X, W[..., 1:2, 1:2], B), atol=1e-5)
    result = fc.conv2d(X, W, B, padding=far, stride=far)
    reference.assert_local(result[..., 1:2, 1:2], X[..., : W.shape[2], : W.shape[3]], W, B)


BAD = [
    (ValueError, r"\(N, C, H, W\).*\(20, 22\)", {"x": X[0, 0]}),
    (ValueError, r"\(3, 2, 20, 22\).*\(18, 3, 5, 4\).*2 channels", {"x": X[:, :2]}),
    (ValueError, 'layout="NHWC"', {"x": X.transpose(0, 2, 3, 1)}),
    (ValueError, 'layout="NCHW"', {"layout": "NHWC"}),
    (ValueError, r"\(3, 3, 4, 22\).*kernel spans 5", {"x": X[:, :, :4]}),
    (ValueError, "empty", {"x": X[:, :, :0], "padding": 9}),
    (ValueError, "empty axis", {"weight": W[:0]}),
    (ValueError, r"weight must have shape.*\(5, 4\)", {"weight": W[0, 0]}),
    (ValueError, r"bias must have shape \(18,\)", {"bias": B[:5]}),
    (ValueError, "4 groups", {"groups": 4}),
    (ValueError, "stride", {"stride": 0}),
    (ValueError, "stride", {"stride": [1, 1, 1]}),
    (TypeError, "stride", {"stride": 1.5}),
    (ValueError, "dilation", {"dilation": 2**40}),
    (ValueError, "padding", {"padding": -1}),
    (ValueError, "padding", {"padding": "full"}),
    (ValueError, "too large", {"padding": 2**30}),
    (ValueError, "too large", {"padding": 2**30, "pool": "max", "pool_grid": 1}),
    (ValueError, "padding_mode", {"padding_mode": "mirror"}),
    (ValueError, "residual must have the shape", {"residual": X}),
    (ValueError, "activation", {"activation": "softplus"}),
    (ValueError, "pool_size or pool_grid", {"pool": "max"}),
    (ValueError, "need pool=", {"pool_size": 2}),
    (ValueError, r"pool_size=\(17, 17\).*\(16, 19\)", {"pool": "max", "pool_size": 17}),
    (ValueError, "pool_grid", {"pool": "max", "pool_grid": 17}),
    (ValueError, "negative", {"normalize": -1.0}),
    (ValueError, r"connections must have shape \(18, 3\)", {"connections": np.ones((3, 18), bool)}),
    (ValueError, "filter 3 has no connection", {"connections": np.eye(18, 3, dtype=bool)}),
    (ValueError, "winograd", {"algorithm": "winograd", "dilation": 2}),
    (ValueError, "layout", {"layout": "CHW"}),
    (ValueError, "workers", {"workers": 0}),
    (ValueError, "mask", {"x": np.ma.masked_less(X, 0)}),
    (TypeError, "complex64", {"x": X.astype(np.complex64)}),
    (TypeError, "weight must hold", {"weight": W.astype(object)}),
    (TypeError, "unexpected keyword", {"pooling": "max"}),
    (ValueError, r"\(3, 18, 16, 18\).*\(3, 18, 16, 19\)", {"out": np.empty((3, 18, 16, 18), np.float32)}),
    (TypeError, "float64", {"out": np.empty((3, 18, 16, 19))}),
    (TypeError, "list", {"out": []}),
    (ValueError, "read-only", {"out": np.broadcast_to(np.float32(0), (3, 18, 16, 19))}),
    (ValueError, "overlaps an input", {"weight": W[:3, :, :1, :1], "out": X[::-1]}),
]


@BOTH_WAYS
@pytest.mark.parametrize(("kind", "message", "arguments"), BAD, ids=[case[1] for case in BAD])
def test_bad_input_names_its_cause(conv, kind, message, arguments):
    with pytest.raises(kind, match=message):
        conv(**{"x": X, "weight": W} | arguments)


def test_a_result_that_does_not_fit_is_a_memory_error():
    with pytest.raises(MemoryError):
        fc.conv2d(X, W, padding=500_000)


def test_a_bank_owns_its_filters_and_pickles():
    weight, table = W.copy(), np.eye(18, 3, dtype=bool) | [True, False, False]
    options = {
        "padding": [1, (0, 2)],
        "activation": "tanh",
        "pool": "max",
        "pool_size": 2,
        "connections": table,
    }
    bank = fc.FilterBank(weight, B, **options)
    weight[...] = 0
    np.testing.assert_allclose(bank(X), reference.layer(X, W, B, **options), atol=1e-5)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(bank))(X), bank(X))


def test_a_bank_takes_many_sizes_in_bounded_memory():
    bank = fc.FilterBank(W, B)
    for size in range(5, 90):
        x = np.resize(X, (1, 3, size, 9))
        reference.assert_local(bank(x), x, W, B)
    assert len(bank._bank.ready) <= 64


def test_progress_counts_every_image_and_changes_no_bit():
    x = rng.random((700, 3, 64, 64), np.float32)
    bank = fc.FilterBank(np.resize(W, (400, 3, 8, 8)), pool="mean", pool_size=19)
    counts = []
    np.testing.assert_array_equal(bank(x, workers=1, progress=counts.append), bank(x, workers=2))
    assert sum(counts) == 700 and len(counts) > 1


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_the_headline_layer_needs_little_memory_for_any_batch(dtype):
    bank = fc.FilterBank(np.ones((400, 3, 8, 8), dtype), activation="sigmoid", pool="mean", pool_size=19)
    plan = bank.explain((100_000, 3, 64, 64))
    assert plan.algorithm == "fft" and plan.filter_bytes + 2 * plan.scratch_bytes < 64e6
    x = np.zeros((200, 3, 64, 64), np.uint8)
    tracemalloc.start()
    result = bank(x)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak - result.nbytes < bank.explain(x.shape).filter_bytes + 1e6


@pytest.mark.parametrize(
    ("x_shape", "weight_shape", "options"),
    [
        ((1, 1, 64, 64), (1, 1, 63, 63), {"padding": 62}),
        ((16, 400, 57, 57), (3, 400, 8, 8), {"padding": 7, "algorithm": "direct"}),
        ((1, 3, 9000, 9000), (64, 3, 7, 7), {}),
    ],
)
def test_scratch_does_not_dwarf_the_data(x_shape, weight_shape, options):
    assert fc.FilterBank(np.ones(weight_shape, np.float32), **options).explain(x_shape).scratch_bytes < 8e6


def test_folded_whitening_equals_whitening_each_patch():
    whitening, mean = rng.standard_normal((60, 60)), rng.standard_normal(60)
    weight, bias = fc.fold_whitening(W.astype(float), B, whitening, mean)
    expected = W.reshape(18, 60) @ whitening @ (X[1, :, 2:7, 3:7].ravel() - mean) + B
    np.testing.assert_allclose(fc.conv2d(X, weight, bias)[1, :, 2, 3], expected, atol=1e-10)
    with pytest.raises(ValueError, match=r"\(60, 60\).*\(59, 60\)"):
        fc.fold_whitening(W, B, whitening[1:], mean)


@BOTH_WAYS
@pytest.mark.parametrize("name", ["normalize", "threshold"])
def test_numbers_may_be_arrays_as_an_npz_file_gives_them(conv, name):
    x, weight = np.arange(81.0).reshape(1, 9, 9) % 7, np.eye(3)[None, None]
    given, plain = (conv(x, weight, activation="split_relu", **{name: n}) for n in (np.array(0.1), 0.1))
    np.testing.assert_array_equal(given, plain)

"""FilterBank on arrays that are not in memory."""

import sys

import numpy as np
import pytest
from processes import run_python

import fastconv as fc
from fastconv._stream import blocks

rng = np.random.default_rng(0)
IMAGES = rng.integers(0, 256, (53, 3, 20, 23), np.uint8)
WEIGHT = (rng.standard_normal((10, 3, 5, 4)) / 900).astype(np.float32)
BANK = fc.FilterBank(
    WEIGHT, np.linspace(-1, 1, 10, dtype=np.float32), activation="tanh", pool="mean", pool_size=2
)


class Sliceable:
    """The least that a store offers. It records the size of each read."""

    def __init__(self, array, chunks=None):
        self.array, self.shape, self.dtype, self.chunks = array, array.shape, array.dtype, chunks
        self.reads, self.writes = [], []

    def __getitem__(self, index):
        self.reads.append(self.array[index].shape)
        return self.array[index].copy()

    def __setitem__(self, index, values):
        self.writes.append(values.shape)
        self.array[index] = values


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(blocks, "BLOCK_BYTES", 20_000)


@pytest.fixture(params=["memmap", "zarr", "hdf5"])
def store(request, tmp_path):
    """Yields a function that saves an array, and one that opens it again."""
    if request.param == "memmap":
        yield (
            lambda name, a: np.save(tmp_path / name, a),
            lambda name: np.load(tmp_path / f"{name}.npy", "r+"),
        )
    elif request.param == "zarr":
        zarr = pytest.importorskip("zarr")
        yield (
            lambda name, a: zarr.create_array(tmp_path / name, data=a, chunks=(6, *a.shape[1:])),
            lambda name: zarr.open_array(tmp_path / name),
        )
    else:
        with pytest.importorskip("h5py").File(tmp_path / "arrays.h5", "w") as file:
            yield lambda name, a: file.create_dataset(name, data=a, chunks=True), file.__getitem__


@pytest.mark.usefixtures("small_blocks")
def test_a_store_streams_into_a_store_with_the_same_bits(store):
    save, load = store
    expected, done = BANK(IMAGES), []
    save("x", IMAGES)
    save("out", np.zeros_like(expected))
    out = load("out")
    assert BANK(load("x"), out=out, progress=done.append) is out
    np.testing.assert_array_equal(load("out")[:], expected)
    assert sum(done) == len(IMAGES)
    np.testing.assert_array_equal(BANK(load("x")), expected)


def test_another_handle_on_the_input_is_refused_as_out(store):
    save, load = store
    x = IMAGES.astype(np.float32)
    save("x", x)
    with pytest.raises(ValueError, match="overlaps"):
        fc.FilterBank(np.ones((3, 3, 3, 3), np.float32), padding=1)(load("x"), out=load("x"))
    np.testing.assert_array_equal(load("x")[:], x)


def test_separate_parts_of_one_file_do_not_overlap(tmp_path):
    np.save(tmp_path / "x.npy", np.ones((4, 1, 3, 3)))
    x, out = np.load(tmp_path / "x.npy", "r")[:2], np.load(tmp_path / "x.npy", "r+")[2:]
    fc.FilterBank(np.full((1, 1, 1, 1), 2.0))(x, out=out)
    assert np.load(tmp_path / "x.npy")[:, 0, 0, 0].tolist() == [1, 1, 2, 2]


@pytest.mark.usefixtures("small_blocks")
def test_a_copy_on_write_memmap_keeps_its_changes(tmp_path):
    np.save(tmp_path / "x.npy", np.zeros_like(IMAGES))
    x = np.load(tmp_path / "x.npy", "c")
    x[:] = IMAGES
    np.testing.assert_array_equal(BANK(x), BANK(IMAGES))
    np.testing.assert_array_equal(x, IMAGES)


@pytest.mark.usefixtures("small_blocks")
def test_each_chunk_is_read_once_and_written_once():
    expected = BANK(IMAGES)
    x, out = Sliceable(IMAGES, (11, 3, 20, 23)), Sliceable(np.zeros_like(expected), (8, 1, 1, 1))
    BANK(x, out=out)
    assert [shape[0] for shape in x.reads] == [11, 11, 11, 11, 9]
    assert [shape[0] for shape in out.writes] == [8] * 6 + [5]
    np.testing.assert_array_equal(out.array, expected)


def test_a_store_that_shrinks_is_an_error():
    x = Sliceable(IMAGES)
    x.array = IMAGES[:20]
    with pytest.raises(ValueError, match="changed its length"):
        BANK(x)


def test_one_image_and_no_image():
    np.testing.assert_array_equal(BANK(Sliceable(IMAGES[0])), BANK(IMAGES[0]))
    assert BANK(Sliceable(IMAGES[:0])).shape == (0, 10, 8, 10)


@pytest.mark.parametrize(
    ("out", "error", "words"),
    [
        (Sliceable(np.zeros((53, 10, 8, 9), np.float32)), ValueError, r"\(53, 10, 8, 9\)"),
        (Sliceable(np.zeros((53, 10, 8, 10), np.int32)), TypeError, "int32"),
        ([], TypeError, "list"),
    ],
)
def test_a_wrong_out_is_refused_before_anything_is_read(out, error, words):
    x = Sliceable(IMAGES)
    with pytest.raises(error, match=words):
        BANK(x, out=out)
    assert not x.reads


def test_a_store_that_masks_its_missing_values_is_refused():
    with pytest.raises(ValueError, match="mask"):
        BANK(Sliceable(np.ma.masked_equal(IMAGES, 0)))


TILED_OPTIONS = [
    {},
    {"padding": "same", "activation": "relu"},
    {"padding": ((30, 2), (0, 41)), "stride": (2, 3), "activation": "split_relu"},
    {"dilation": 2, "padding": 3, "pool": "max", "pool_size": 3, "pool_stride": 2},
    {"pool": "mean", "pool_size": 2, "pool_stride": 5, "normalize": 0.1, "padding": 1},
    {"pool": "mean", "pool_grid": (1, 2), "activation": "sigmoid"},
    {"pool": "sum", "pool_grid": 3, "layout": "NHWC", "padding": 2},
    {"pool": "max", "pool_grid": 1, "connections": np.eye(4, 2, dtype=bool) | np.eye(4, 2, -2, dtype=bool)},
]


@pytest.mark.parametrize("options", TILED_OPTIONS)
@pytest.mark.parametrize("source", ["store", "dask"])
@pytest.mark.parametrize("batched", [True, False])
def test_a_huge_image_is_cut_into_tiles(monkeypatch, options, source, batched):
    rng = np.random.default_rng(1)
    x = rng.standard_normal((2, 2, 47, 52))
    x[1, 0, 20, 20] = np.nan
    x = np.moveaxis(x, 1, -1) if "layout" in options else x
    x = x if batched else x[0]
    bank = fc.FilterBank(rng.standard_normal((4, 2, 3, 4)), rng.standard_normal(4), **options)
    monkeypatch.setattr(blocks, "LARGEST_BYTES", 30_000)
    if source == "dask":
        lazy = bank(pytest.importorskip("dask.array").from_array(x, chunks=25))
        result = lazy.compute(scheduler="synchronous")
        assert lazy.shape == result.shape
    else:
        stored = Sliceable(x)
        result = bank(stored)
        assert max(map(np.prod, stored.reads)) < 2 * 47 * 52 / 2
    expected = bank(x)
    assert (result.shape, result.dtype) == (expected.shape, expected.dtype)
    np.testing.assert_allclose(result, expected, rtol=1e-12, atol=1e-12)


@pytest.mark.parametrize("shape", [(2, 5000), (2, 14, 15, 16)])
def test_huge_signals_and_volumes_are_cut_too(monkeypatch, shape):
    rng = np.random.default_rng(2)
    x, bank = (
        rng.standard_normal(shape),
        fc.FilterBank(rng.random((3, 2, 3, 3, 3)[: len(shape) + 1]), padding=1),
    )
    monkeypatch.setattr(blocks, "LARGEST_BYTES", 30_000)
    np.testing.assert_allclose(bank(Sliceable(x)), bank(x), atol=1e-13)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_memory_stays_flat_from_memmap_to_memmap(tmp_path):
    grown = run_python(
        """
        def megabytes(field):
            return next(int(line.split()[1]) for line in open("/proc/self/status") if field in line) / 1024

        x = np.memmap("x", np.float32, "w+", offset=5000, shape=(12_000, 1, 64, 64))
        out = np.memmap("out", np.float32, "w+", shape=x.shape)
        bank = fc.FilterBank(np.ones((1, 1, 3, 3), np.float32), np.ones(1, np.float32), padding=1)
        before = megabytes("VmRSS")
        bank(x, out=out)
        print(megabytes("VmHWM") - before)
        assert np.memmap("out", np.float32, "r").min() == 1
        """,
        cwd=tmp_path,
    )
    assert float(grown) < 64  # the two files hold 375 MiB

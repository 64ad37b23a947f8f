"""No `out` is written over anything that the call reads, and an `out` that lies beside the input works."""

import functools
import mmap
import os
from multiprocessing import shared_memory

import numpy as np
import pytest
from systems import SYMLINKS, linux_only

import fastconv as fc
from fastconv._core import places
from fastconv._core.overlap import overlaps

X = np.random.default_rng(0).random((6, 2, 8, 8), np.float32)
LINK = "link.zarr" if SYMLINKS else "STORE.zarr"  # another name, which on Windows differs only in case
BANK = fc.FilterBank(np.ones((2, 2, 3, 3), np.float32), padding=1)


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def assert_refused(x, out):
    before = np.array(out[:])
    with pytest.raises(ValueError, match="overlaps"):
        BANK(x, out=out)
    np.testing.assert_array_equal(out[:], before)


def assert_works(x, out):
    expected = BANK(np.array(x[:]))
    BANK(x, out=out)
    np.testing.assert_array_equal(out[:], expected)


class Wrapper:
    __slots__ = ("dtype", "held", "shape", "table")
    ndim = 4

    def __init__(self, array, table=None):
        self.held, self.shape, self.dtype, self.table = {"array": array}, array.shape, array.dtype, table

    def __getitem__(self, index):
        return self.held["array"][index]

    def __setitem__(self, index, values):
        self.held["array"][index] = values


@pytest.fixture
def zarr():
    zarr = pytest.importorskip("zarr")
    group = zarr.open_group("store.zarr")
    for name in "x", "x2":
        group.create_array(f"inner/{name}", data=X)
    if SYMLINKS:
        os.symlink("store.zarr", LINK)
    return zarr


def through_fsspec(url):
    def opener(zarr):
        pytest.importorskip("fsspec")
        return zarr.open_array(url.format(os.getcwd()), mode="r")

    return opener


def through_obstore(zarr):
    store = pytest.importorskip("obstore.store").LocalStore(LINK)
    return zarr.open_array(zarr.storage.ObjectStore(store), path="inner/x")


ZARR_HANDLES = {
    "relative": lambda zarr: zarr.open_array("store.zarr/inner/x"),
    "dots": lambda zarr: zarr.open_array("./store.zarr/inner/../inner/x/"),
    "link": lambda zarr: zarr.open_array(f"{LINK}/inner/x"),
    "member": lambda zarr: zarr.open_group("store.zarr", mode="r")["inner"]["x"],
    "wrapped store": lambda zarr: zarr.open_array(
        zarr.storage.WrapperStore(zarr.storage.LocalStore(LINK)), path="inner/x"
    ),
    "file URL": through_fsspec("file://{}/store.zarr/inner/x"),
    "local URL": through_fsspec("local://{}/" + LINK + "/inner/x"),
    "cached URL": through_fsspec("simplecache::file://{}/store.zarr/inner/x"),
    "obstore": through_obstore,
}


@pytest.mark.parametrize("handle", ZARR_HANDLES)
def test_one_zarr_array_by_any_route(zarr, tmp_path, handle):
    x = ZARR_HANDLES[handle](zarr)
    assert_refused(x, zarr.open_array(tmp_path / "store.zarr/inner/x"))
    assert_works(x, zarr.open_array(tmp_path / "store.zarr/inner/x2"))


def test_zarr_stores_in_memory(zarr):
    store = zarr.storage.MemoryStore()
    out, beside = (zarr.create_array(store, name=name, data=X) for name in ("x", "y"))
    assert_refused(zarr.open_array(store, path="x", mode="r"), out)
    assert_works(out, beside)
    assert_works(out, zarr.create_array(zarr.storage.MemoryStore(), name="x", data=X))


def test_zarr_stores_behind_a_url(zarr, tmp_path):
    pytest.importorskip("fsspec")
    root = f"memory://{tmp_path.name}"
    out, beside = (zarr.create_array(root, name=name, data=X) for name in ("x", "y"))
    assert_refused(zarr.open_array(f"{root}/x/"), out)
    assert_works(out, beside)


@pytest.fixture
def hdf5():
    with pytest.importorskip("h5py").File("data.h5", "w") as file:
        file.create_dataset("x", data=X)
        file.create_dataset("y", data=X)
        file.create_dataset("chunked", data=X, chunks=True)
        file.flush()
        yield file


def virtual(file, name, source_file, source_name):
    import h5py

    layout = h5py.VirtualLayout(X.shape, X.dtype)
    layout[:] = h5py.VirtualSource(source_file, source_name, X.shape)
    return file.create_virtual_dataset(name, layout)


def test_one_hdf5_dataset_by_any_route(hdf5, tmp_path):
    import h5py

    os.link("data.h5", "alias.h5")
    hdf5["hard"], hdf5["soft"] = hdf5["x"], h5py.SoftLink("/x")
    os.mkdir("far")
    with (
        h5py.File(tmp_path / "alias.h5", "r+") as again,
        h5py.File("far/other.h5", "w") as other,
        open("data.h5", "rb") as stream,
        h5py.File(stream) as from_stream,
    ):
        other["external"] = h5py.ExternalLink("../data.h5", "x")
        handles = [again["x"], hdf5["hard"], hdf5["soft"], other["external"], from_stream["x"]]
        handles += [virtual(hdf5, "near", ".", "soft")]
        if hasattr(converted := hdf5["x"].astype("f4"), "shape"):  # an older h5py's is read whole, and safely
            handles += [converted]
        handles += [virtual(other, "far", "../data.h5", "hard"), virtual(other, "nested", ".", "far")]
        handles += [np.memmap("data.h5", "f4", "r", hdf5["x"].id.get_offset(), X.shape)]
        for x in handles:
            assert_refused(x, hdf5["x"])
            assert_works(x, hdf5["y"])
        assert_refused(hdf5["x"], hdf5["near"])
        assert_refused(again["chunked"], hdf5["chunked"])
        assert_works(hdf5["x"], hdf5["chunked"])


def test_hdf5_datasets_kept_in_a_raw_file(hdf5, tmp_path):
    np.concatenate([X, X]).tofile("raw")
    x = hdf5.create_dataset("raw", X.shape, X.dtype, external=[(str(tmp_path / "raw"), 0, X.nbytes)])
    both = np.memmap("raw", X.dtype, "r+", shape=(2, *X.shape))
    assert_refused(x, both[0])
    assert_works(x, both[1])


@pytest.mark.parametrize("listed", [True, False])
def test_two_mappings_of_one_file(monkeypatch, listed):
    if not listed:
        monkeypatch.setattr(places, "file_mappings", list)
    np.save("x.npy", np.stack([X, X], axis=-1))
    os.link("x.npy", "alias.npy")
    out = np.load("alias.npy", "r+")
    for mode in "r", "c":
        x = np.load("x.npy", mode)[..., 0]
        assert_refused(x, out[..., 0])
        assert_refused(np.asarray(x)[::-1], out[..., 0])
        assert overlaps(np.asarray(out[..., 0]), np.asarray(x))
        assert_works(x, out[..., 1])
        assert_works(x, np.load("x.npy", "c")[..., 0])


@linux_only
def test_mappings_that_know_no_file_name():
    X.tofile("x")
    out = np.memmap("x", X.dtype, "r+", shape=X.shape)
    os.rename("x", "moved")
    with open("moved", "rb") as file:
        assert_refused(
            np.ndarray(X.shape, X.dtype, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)), out
        )
    first = shared_memory.SharedMemory(create=True, size=64)
    second = shared_memory.SharedMemory(first.name)
    first.unlink()
    a, b = (np.frombuffer(block.buf, np.uint8) for block in (first, second))
    assert overlaps(a[:33], b[32:]) and not overlaps(a[:32], b[32:])
    del a, b


def test_wrappers_on_either_side():
    x, table = X.copy(), np.arange(8)
    assert_refused(Wrapper(x), x)
    assert_refused(x, Wrapper(Wrapper(x)))
    assert_refused(Wrapper(x[::-1]), Wrapper(x))
    assert_works(Wrapper(x, table), Wrapper(X.copy(), table))


def test_xarray_in_memory():
    xarray = pytest.importorskip("xarray")
    x = xarray.DataArray(X.copy(), dims=list("ncyx"), coords={"height": (("y", "x"), np.ones((8, 8)))})
    assert_refused(x, x.values)
    assert_refused(x.values, x)
    assert_refused(x[::-1], x)
    assert_works(x, x.copy(deep=False, data=X.copy()))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("chunks", [None, {}])
@pytest.mark.parametrize("engine", ["zarr", "netcdf4", "h5netcdf"])
def test_xarray_over_a_file(engine, chunks):
    xarray = pytest.importorskip("xarray")
    library = pytest.importorskip({"netcdf4": "netCDF4"}.get(engine, engine))
    if chunks is not None:
        pytest.importorskip("dask")
    data = xarray.Dataset({name: (list("ncij"), X) for name in "xy"})
    if engine == "zarr":
        data.to_zarr("data")
        target = library.open_group("data")
    else:
        data.to_netcdf("data", engine=engine)
        target = (library.Dataset if engine == "netcdf4" else library.File)("data", "r+")
    with xarray.open_dataset("data", engine=engine, chunks=chunks, cache=False) as opened:
        assert_refused(opened["x"], target["x"])
        assert_works(opened["x"], target["y"])


def test_a_dask_graph_over_a_store(zarr, hdf5):
    da = pytest.importorskip("dask.array")
    group = zarr.open_group(f"{LINK}/inner")
    for x, out, beside in [
        (da.from_zarr("store.zarr", "inner/x"), group["x"], group["x2"]),
        (da.from_zarr(group["x"], inline_array=True), group["x"], group["x2"]),
        (da.from_array(hdf5["x"], chunks=3), hdf5["x"], hdf5["y"]),
        (da.from_array(Wrapper(hdf5["x"]), chunks=3, name=False), hdf5["x"], hdf5["y"]),
    ]:
        for graph in x, BANK(x[::-1] + 1).rechunk(4):
            assert_refused(graph, out)
            assert_works(graph, beside)


@pytest.mark.parametrize("mapped", [True, False])
def test_a_dask_graph_over_an_array_never_gives_a_wrong_result(mapped):
    """Some versions of Dask copy the array, and then nothing overlaps."""
    da = pytest.importorskip("dask.array")
    np.save("x.npy", X)
    out = np.load("x.npy", "r+" if mapped else None)
    x = da.from_array(out, chunks=(1, -1, -1, -1))[::-1]
    if overlaps(out, x):
        assert_refused(x, out)
    else:
        assert_works(x, out)
        np.testing.assert_array_equal(x, X[::-1])


def read_member(path, name):
    import h5py

    with h5py.File(path, "r") as file:
        return file[name][:]


def test_a_dask_graph_of_functions(hdf5, tmp_path):
    dask = pytest.importorskip("dask")
    da = pytest.importorskip("dask.array")
    for name in "x.npy", "y.npy":
        np.save(name, X)
    out, beside, source = np.load("x.npy", "r+"), np.load("y.npy", "r+"), np.load("x.npy", "r")
    for task in (
        dask.delayed(np.load)(tmp_path / "x.npy"),
        dask.delayed(lambda: source[:])(),
        dask.delayed(functools.partial(np.array, source))(),
        dask.delayed(source.__getitem__)(...),
    ):
        assert_refused(da.from_delayed(task, X.shape, X.dtype), out)
        assert_works(da.from_delayed(task, X.shape, X.dtype), beside)
    x = da.from_delayed(dask.delayed(read_member)("data.h5", "/x"), X.shape, X.dtype)
    assert_refused(x, hdf5["x"])
    assert_works(x, hdf5["y"])


@pytest.mark.parametrize(
    "call",
    [
        lambda x, out: fc.conv2d(x, np.ones((1, 1, 3, 3), "f"), padding=1, out=out),
        lambda x, out: fc.max_pool2d(x, 3, 1, 1, out=out),
        lambda x, out: fc.block_reduce(x, 1, out=out),
    ],
)
def test_a_plain_function_refuses_a_second_mapping_of_its_input(tmp_path, call):
    np.save(tmp_path / "x.npy", np.ones((1, 1, 9, 9), "f"))
    with pytest.raises(ValueError, match="overlaps an input"):
        call(np.load(tmp_path / "x.npy", "r"), np.load(tmp_path / "x.npy", "r+"))

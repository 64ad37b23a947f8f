import contextlib
import functools
import gzip
import hashlib
import http.server
import io
import os
import tarfile
import threading
from importlib.resources import files

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from pictures import idx_bytes, stripes, write_folder
from PIL import Image
from scipy.io import savemat
from systems import SYMLINKS

from fastconv import datasets
from fastconv._io.pixels import to_unit_floats
from fastconv.datasets import FileFormatError, fetch

IMAGES, NAMES = stripes(6, (10, 14, 3))
GREY, NUMBERS = IMAGES[..., 0], np.arange(6) % 2


def assert_holds(data, images, labels):
    assert_array_equal(np.asarray(data.images), images.reshape(*images.shape[:3], -1))
    assert_array_equal(data.labels, labels)


def test_class_folders_among_clutter(tmp_path):
    paths = write_folder(tmp_path, IMAGES, NAMES)
    paths[0].rename(paths[0].with_suffix(".PNG"))
    (tmp_path / "across/nested").mkdir()
    paths[4].rename(tmp_path / "across/nested/004.png")
    for clutter in ("down/._001.png", "down/Thumbs.db", "notes.txt", ".cache/a.png", "__MACOSX/down/b.png"):
        (tmp_path / clutter).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / clutter).write_text("not an image")
    (tmp_path / "empty").mkdir()
    if SYMLINKS:
        (tmp_path / "down/loop").symlink_to(tmp_path)
    Image.fromarray(IMAGES[0]).save(tmp_path / "cover.png")
    order = [0, 2, 4, 1, 3, 5]
    assert_holds(datasets.load(tmp_path, "train"), IMAGES[order], NAMES[order])
    assert datasets.load(tmp_path).names()[2:4] == ["across/nested/004.png", "cover.png"]


def test_train_and_test_folders_but_not_a_class_called_train(tmp_path):
    write_folder(tmp_path / "split/train", IMAGES[:2], NAMES[:2])
    write_folder(tmp_path / "split/Val", IMAGES[2:4], NAMES[2:4])
    assert_holds(datasets.load(tmp_path / "split", "test"), IMAGES[2:4], NAMES[2:4])
    write_folder(tmp_path / "vehicles", IMAGES[:2], ["bus", "train"])
    assert_holds(datasets.load(tmp_path / "vehicles", "train"), IMAGES[:2], ["bus", "train"])


@pytest.mark.parametrize(
    ("name", "image"),
    [
        ("grey.png", Image.fromarray(GREY[0])),
        ("rgba.png", Image.fromarray(GREY[0]).convert("RGBA")),
        ("alpha.png", Image.fromarray(GREY[0]).convert("LA")),
        ("palette.gif", Image.fromarray(255 - GREY[0]).point(lambda v: 255 - v).convert("P")),
        ("cmyk.tif", Image.fromarray(GREY[0]).convert("CMYK")),
        ("deep.png", Image.fromarray(GREY[0] * np.uint16(257))),
        ("deep.pgm", Image.fromarray(GREY[0] * np.uint16(257))),
        ("big-endian.tif", Image.fromarray((GREY[0] * np.uint16(257)).astype(">u2"))),
        ("float.tif", Image.fromarray(GREY[0] / np.float32(255))),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@pytest.mark.parametrize("shape", [(10, 14, 1), (10, 14, 3), (7, 7, 3)])
def test_every_way_of_saving_a_picture_reads_the_same(tmp_path, name, image, shape):
    image.save(tmp_path / name)
    Image.fromarray(GREY[0]).convert("RGB").save(tmp_path / "z.bmp")
    saved, clean = to_unit_floats(np.asarray(datasets.load(tmp_path).resized(shape).images))
    assert_allclose(saved, clean, atol=1e-7 if shape[0] == 10 else 1.5 / 255)


@pytest.mark.parametrize("suffix", ["png", "tif", "webp", "jpg"])
def test_exif_rotation(tmp_path, suffix):
    exif, path = Image.Exif(), tmp_path / f"turned.{suffix}"
    exif[0x0112] = 6
    options = {"lossless": True, "quality": 100, "subsampling": 0}
    Image.fromarray(np.rot90(IMAGES[0])).save(path, exif=exif, **options if suffix != "tif" else {})
    assert_allclose(np.asarray(datasets.load(path).images, int), IMAGES[:1], atol=4 * (suffix == "jpg"))


def test_transparency_is_white_whatever_it_hides(tmp_path):
    Image.fromarray(np.dstack([IMAGES[0], 0 * GREY[0]])).save(tmp_path / "clear.png")
    assert (datasets.read_image(tmp_path / "clear.png") == 255).all()


def test_mixed_sizes_take_the_median_and_photos_shrink(tmp_path):
    for index, size in enumerate([(30, 20), (40, 24), (900, 700)]):
        Image.new("L", size, 77).save(tmp_path / f"{index}.jpg")
    assert_array_equal(np.asarray(datasets.load(tmp_path).images), np.full((3, 24, 40, 1), 77))
    assert datasets.load(tmp_path / "2.jpg").image_shape == (85, 109, 1)


def test_npy_is_mapped_and_finds_its_labels(tmp_path):
    np.save(tmp_path / "X_train.npy", IMAGES.transpose(0, 3, 1, 2))
    np.save(tmp_path / "y_train.npy", NUMBERS)
    data = datasets.load(tmp_path, "train", layout="NCHW")
    assert isinstance(data.images, np.memmap)
    assert_holds(data, IMAGES, NUMBERS)
    assert_holds(data.select([1]), IMAGES[1::2], [1, 1, 1])
    with pytest.raises(FileFormatError, match="channels-first"):
        datasets.load(tmp_path / "X_train.npy")


@pytest.mark.parametrize(
    "keys", [("images", "labels"), ("X", "y"), ("arr_0", "arr_1"), ("x_train", "y_train")]
)
def test_npz(tmp_path, keys):
    np.savez_compressed(tmp_path / "a.npz", **dict(zip(keys, (GREY, NUMBERS[:, None]), strict=True)))
    assert_holds(datasets.load(tmp_path / "a.npz", "train"), GREY, NUMBERS)


def test_npz_shards_with_class_names(tmp_path):
    for index in range(6):
        np.savez(tmp_path / f"train_{index + 7}.npz", images=IMAGES[[index]], labels=NUMBERS[[index]])
    (tmp_path / "class_names.txt").write_bytes(b"\xef\xbb\xbfacross\r\ndown\r\n\r\n")
    data = datasets.load(tmp_path, "train")
    assert_holds(data, IMAGES, NAMES)
    assert len(data.select(["down"])) == len(data.select([0])) == 3
    with pytest.raises(FileFormatError, match="no class 'up'; it has across, down"):
        data.select(["up"])


def test_the_exercises_mat_files(tmp_path):
    for split, rows in (("train", slice(4)), ("test", slice(4, 6))):
        variables = {
            f"{split}Images": IMAGES[rows].transpose(1, 2, 3, 0) / 255,
            f"{split}Labels": NUMBERS[rows, None] + 1.0,
            f"num{split.title()}Images": 4,
        }
        savemat(tmp_path / f"stl{split.title()}Subset.mat", variables)
    assert_holds(datasets.load(tmp_path, "train"), IMAGES[:4] / 255, NUMBERS[:4] + 1)
    assert_holds(datasets.load(tmp_path / "stlTrainSubset.mat", "test"), IMAGES[4:] / 255, NUMBERS[4:] + 1)


def test_official_stl10_files_match_the_resized_copy(data_dir):
    official = datasets.load(data_dir / "stl10-official-sample", "test").resized((64, 64, 3))
    resized = datasets.load(data_dir / "stl10-64/test_0.npz").subset(slice(40))
    assert_holds(official, resized.images, resized.labels)


def test_the_bundled_sample():
    train, test = datasets.load_sample(), datasets.load_sample("test")
    assert (train.images.shape, test.images.shape) == ((3000, 28, 28, 1), (1000, 28, 28, 1))
    assert set(np.unique(train.labels, return_counts=True)[1]) == {300}
    folder = files("fastconv.datasets") / "sample"
    assert len((folder / "fashion-mnist.npz").read_bytes()) < 2_000_000
    assert "Zalando" in (folder / "LICENSE").read_text()


@contextlib.contextmanager
def serving(folder):
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=folder)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/"
        finally:
            server.shutdown()


@pytest.fixture
def site(tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    (tmp_path / "site").mkdir()
    with serving(tmp_path / "site") as url:
        yield tmp_path / "site", url


def checksums(folder):
    return {path.name: "md5:" + hashlib.md5(path.read_bytes()).hexdigest() for path in folder.iterdir()}


def test_fetch_mnist_checks_and_caches(tmp_path, site, monkeypatch):
    folder, url = site
    for name in fetch.MNIST_CHECKSUMS:
        rows = slice(4) if name.startswith("train") else slice(4, 6)
        (folder / name).write_bytes(gzip.compress(idx_bytes((GREY if "images" in name else NUMBERS)[rows])))
    with pytest.raises(ValueError, match="MD5 hash of downloaded file"):
        datasets.fetch_mnist(cache=tmp_path, url=url)
    assert not os.listdir(tmp_path / "mnist")
    monkeypatch.setattr(fetch, "MNIST_CHECKSUMS", checksums(folder))
    assert_holds(datasets.fetch_mnist(cache=tmp_path, url=url), GREY[:4], NUMBERS[:4])
    assert_holds(datasets.fetch_mnist("test", tmp_path, url + "gone/"), GREY[4:], NUMBERS[4:])


def test_fetch_stl10_unpacks_and_maps(tmp_path, site, monkeypatch):
    folder, url = site
    images, labels = stripes(2, (96, 96, 3))
    content = {"class_names.txt": b"across\ndown\n", "train_y.bin": b"\1\2", "test_y.bin": b"\1\2"}
    stored = b"".join(plane.tobytes("F") for image in images for plane in image.transpose(2, 0, 1))
    content |= {f"{split}_X.bin": stored for split in ("train", "test", "unlabeled")}
    with tarfile.open(folder / "stl10_binary.tar.gz", "w:gz") as archive:
        for name, data in content.items():
            member = tarfile.TarInfo(f"stl10_binary/{name}")
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    monkeypatch.setattr(fetch, "STL10_CHECKSUMS", checksums(folder))
    assert_holds(datasets.fetch_stl10(cache=tmp_path, url=url), images, labels)
    unlabeled = datasets.fetch_stl10("unlabeled", tmp_path, url + "gone/")
    assert isinstance(unlabeled.images, np.memmap)
    assert_holds(unlabeled, images, None)

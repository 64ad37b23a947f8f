"""Public data sets: two downloads, and the sample that comes with the package."""

import os
import shutil
import tarfile
from importlib.resources import as_file, files
from pathlib import Path, PurePosixPath

import numpy as np

from fastconv._io.extras import needs_extra
from fastconv._io.files import StrPath, atomic_write
from fastconv._io.progress import on_terminal
from fastconv.datasets.arrays import from_arrays
from fastconv.datasets.dataset import Dataset
from fastconv.datasets.formats import read_npz
from fastconv.datasets.sources import load

MNIST_URL = "https://ossci-datasets.s3.amazonaws.com/mnist/"
MNIST_CHECKSUMS = {
    "train-images-idx3-ubyte.gz": "md5:f68b3c2dcbeaaa9fbdd348bbdeb94873",
    "train-labels-idx1-ubyte.gz": "md5:d53e105ee54ea40749a09fcbcd1e9432",
    "t10k-images-idx3-ubyte.gz": "md5:9fb629c4189551a2d022fa330f9573f3",
    "t10k-labels-idx1-ubyte.gz": "md5:ec29112dd5afa0611ce80d1b7f02629c",
}
STL10_URL = "https://cs.stanford.edu/~acoates/stl10/"
STL10_CHECKSUMS = {"stl10_binary.tar.gz": "md5:91f7769df0f17e558f3565bffb0c7dfb"}
_STL10_FILES = (
    "class_names.txt",
    "train_X.bin",
    "train_y.bin",
    "test_X.bin",
    "test_y.bin",
    "unlabeled_X.bin",
)


def fetch_mnist(split: str = "train", cache: StrPath | None = None, url: str = MNIST_URL) -> Dataset:
    """MNIST (LeCun, Cortes and Burges; 12 MB), downloaded once from `url` into `cache`/mnist."""
    _check_split(split, ("train", "test"))
    folder = _cache_folder(cache) / "mnist"
    _download(url, MNIST_CHECKSUMS, folder)
    return load(folder, split)


def fetch_stl10(split: str = "train", cache: StrPath | None = None, url: str = STL10_URL) -> Dataset:
    """STL-10 (Coates, Lee and Ng; 2.6 GB), downloaded once from `url` into `cache`/stl10."""
    _check_split(split, ("train", "test", "unlabeled"))
    folder = _cache_folder(cache) / "stl10"
    if not all((folder / name).exists() for name in _STL10_FILES):
        (archive,) = _download(url, STL10_CHECKSUMS, folder)
        _unpack(archive, folder)
        archive.unlink()
    return load(folder, split)


def load_sample(split: str = "train") -> Dataset:
    """The bundled part of Fashion-MNIST (Zalando, MIT licence): 3,000 "train" and 1,000 "test" images."""
    _check_split(split, ("train", "test"))
    with as_file(files(__package__) / "sample" / "fashion-mnist.npz") as path:
        images, labels, names = read_npz(path, [f"{split}_images", f"{split}_labels", "class_names"])
    return from_arrays("fashion-mnist", images, labels.astype(np.int64), names.tolist())


def _check_split(split: str, splits: tuple[str, ...]) -> None:
    if split not in splits:
        raise ValueError(f"split must be one of {', '.join(splits)}, got {split!r}")


def _cache_folder(cache: StrPath | None) -> Path:
    with needs_extra("learn", "Downloading data"):
        import pooch
    return Path(cache or os.environ.get("FASTCONV_CACHE") or pooch.os_cache("fastconv")).expanduser()


def _download(url: str, checksums: dict[str, str], folder: Path) -> list[Path]:
    import pooch

    base = url.rstrip("/")
    return [
        Path(pooch.retrieve(f"{base}/{name}", checksum, name, folder, progressbar=on_terminal()))
        for name, checksum in checksums.items()
    ]


def _unpack(archive: Path, folder: Path) -> None:
    """Unlike pooch's Untar, leave each file whole or absent, so that an interrupted run can be finished."""
    with tarfile.open(archive, "r|gz") as members:
        for member in members:
            name = PurePosixPath(member.name).name
            if name in _STL10_FILES and (content := members.extractfile(member)):
                with atomic_write(folder / name) as stream:
                    shutil.copyfileobj(content, stream)

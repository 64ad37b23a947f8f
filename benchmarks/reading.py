"""Reading folders of image files, beside the plain Pillow or tifffile loop on equal threads.

    python -m benchmarks.reading formats DATA    # JPEG, PNG and TIFF, on one thread and on two
    python -m benchmarks.reading scaling DATA    # 10,000 files against 100,000

DATA is anything that fastconv.datasets.load reads, and its images fill the files. Each time covers listing
the folder, decoding from the page cache, and resizing where the files are larger than the training size.
"""

import argparse
import os
import shutil
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import tifffile
from PIL import Image

import fastconv as fc
from fastconv import datasets

PHOTO, SHRUNK = (500, 375), (111, 83)
BICUBIC = Image.Resampling.BICUBIC
Read = Callable[[Path], np.ndarray]


def write_small(path: Path, image: np.ndarray) -> None:
    Image.fromarray(image).save(path, quality=90)


def write_photo(path: Path, image: np.ndarray) -> None:
    Image.fromarray(image).resize(PHOTO, BICUBIC).save(path, quality=90, compress_level=1)


def write_bands(path: Path, image: np.ndarray) -> None:
    bands = np.tile(image, 5)[..., :13] * np.uint16(39)
    tifffile.imwrite(path, bands, photometric="minisblack", planarconfig="contig", compression="zlib")


def by_pillow(path: Path, size: tuple[int, int] | None = None, draft: bool = False) -> np.ndarray:
    with Image.open(path) as image:
        if draft:
            image.draft(None, size)
        return np.asarray(image.resize(size, BICUBIC) if size else image)


# The files' description, suffix, number and writer, and the peer.
FORMATS = (
    ("JPEG, 64x64", "jpg", 3000, write_small, by_pillow),
    ("JPEG, 500x375", "jpg", 300, write_photo, partial(by_pillow, size=SHRUNK)),
    (
        "JPEG, 500x375; Pillow in draft mode",
        "jpg",
        1000,
        write_photo,
        partial(by_pillow, size=SHRUNK, draft=True),
    ),
    ("PNG, 64x64", "png", 3000, write_small, by_pillow),
    ("PNG, 500x375", "png", 150, write_photo, partial(by_pillow, size=SHRUNK)),
    ("TIFF, 64x64", "tif", 2000, tifffile.imwrite, tifffile.imread),
    ("TIFF, 64x64, 13 bands, deflated", "tif", 1000, write_bands, tifffile.imread),
)


def fill(folder: Path, suffix: str, count: int, write: Callable, images: np.ndarray) -> None:
    """`count` files in ten class folders. Past the number of images, they are copies."""
    paths = [folder / str(index % 10) / f"{index:06}.{suffix}" for index in range(count)]
    for index, path in enumerate(paths):
        path.parent.mkdir(parents=True, exist_ok=True)
        if index < len(images):
            write(path, images[index])
        else:
            shutil.copyfile(paths[index % len(images)], path)


def plain_loop(folder: Path, read: Read, threads: int) -> np.ndarray:
    paths = sorted(folder.glob("*/*"), key=os.fspath)
    if threads == 1:
        return np.stack([read(path) for path in paths])
    with ThreadPoolExecutor(threads) as pool:
        return np.stack(list(pool.map(read, paths)))


def by_fastconv(folder: Path) -> np.ndarray:
    return np.asarray(datasets.load(folder).images)


def as_train_does(folder: Path) -> datasets.Dataset:
    return datasets.load(folder, "train").decoded({})


def best_times(calls: list[Callable[[], object]], rounds: int) -> np.ndarray:
    """Interleaved, so that a busy spell of the machine falls on all of them."""
    times = np.empty((rounds, len(calls)))
    for index in np.ndindex(times.shape):
        started = time.perf_counter()
        calls[index[1]]()
        times[index] = time.perf_counter() - started
    return times.min(axis=0)


def compare_formats(images: np.ndarray, rounds: int) -> None:
    print("| Files | Threads | fastconv, ms a file | Plain loop | Ratio |\n|---|---|---|---|---|")
    for name, suffix, count, write, read in FORMATS:
        with tempfile.TemporaryDirectory() as temporary:
            fill(folder := Path(temporary), suffix, count, write, images)
            difference = np.abs(by_fastconv(folder).astype(np.int32) - plain_loop(folder, read, 1)).mean()
            assert difference < (3 if write is write_photo and suffix == "jpg" else 1e-9), (name, difference)
            for threads in (1, 2):
                fc.set_num_threads(threads)
                calls = [partial(by_fastconv, folder), partial(plain_loop, folder, read, threads)]
                ours, theirs = 1e3 * best_times(calls, rounds) / count
                print(f"| {name} | {threads} | {ours:.3f} | {theirs:.3f} | {theirs / ours:.2f} |", flush=True)


def compare_sizes(images: np.ndarray, rounds: int) -> None:
    with tempfile.TemporaryDirectory() as temporary:
        folders = {count: Path(temporary, str(count)) for count in (10_000, 100_000)}
        for count, folder in folders.items():
            fill(folder, "jpg", count, write_small, images)
        few, many = best_times([partial(as_train_does, folder) for folder in folders.values()], rounds)
    print(f"10,000 JPEGs: {few:.2f} s; 100,000: {many:.2f} s, which is {many / few:.1f} times as long")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("what", choices=("formats", "scaling"))
    parser.add_argument("data", metavar="DATA")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    source = datasets.load(args.data).subset(slice(200)).resized((64, 64, 3))
    (compare_formats if args.what == "formats" else compare_sizes)(np.asarray(source.images), args.rounds)

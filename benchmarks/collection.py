"""A collection larger than memory, from file to file: python -m benchmarks.collection 10000 100000"""

import argparse
import multiprocessing
import os
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

import fastconv as fc
from benchmarks.case import error_against
from benchmarks.layer import Layer
from benchmarks.memory import resident_megabytes
from benchmarks.report import digits, markdown

LAYER = Layer((250, 3, 96, 96), 400, 8, "sigmoid", "mean", pool_grid=2)  # its batch is a chunk of the store


def open_store(path: Path, shape: tuple[int, ...] | None = None, dtype: Any = None) -> Any:
    """Read an array, or with a shape create one, in the format that the path's suffix names."""
    mode, new = ("w", {"shape": shape, "dtype": dtype}) if shape else ("r", {})
    if path.suffix == ".npy":
        return np.lib.format.open_memmap(path, "w+" if shape else "r", **new)
    if shape:
        new["chunks"] = (min(LAYER.batch[0], shape[0]), *shape[1:])
    if path.suffix == ".zarr":
        import zarr

        return zarr.open_array(path, mode=mode, **new)
    import h5py

    file = h5py.File(path, mode)
    return file.create_dataset("array", **new) if shape else file["array"]


def write_out(folder: Path) -> None:
    """Put a folder's files on the disk, and drop them from the system's cache."""
    for path in filter(Path.is_file, folder.rglob("*")):
        with open(path, "rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def make_images(path: Path, count: int) -> None:
    pixels = np.rint(LAYER.data()[0] * 255).astype(np.uint8)
    images = open_store(path, (count, *pixels.shape[1:]), np.uint8)
    for start in range(0, count, len(pixels)):
        images[start : start + len(pixels)] = (pixels + np.uint8(start % 251))[: count - start]


def extract(path: Path) -> tuple[float, float]:
    """The seconds from opening the images to having the features on disk, and this process's peak memory."""
    rng = np.random.default_rng(0)
    weight = rng.standard_normal((LAYER.filters, 3, LAYER.kernel, LAYER.kernel), np.float32) / 2000
    bias, start = np.zeros(LAYER.filters, np.float32), time.perf_counter()
    images, bank = open_store(path), fc.FilterBank(weight, bias, **LAYER.options)
    out = open_store(path.with_stem("features"), bank.explain(images.shape).out_shape, np.float32)
    bank(images, out=out)
    if path.suffix == ".hdf5":
        out.flush()
    write_out(path.parent)
    seconds, peak = time.perf_counter() - start, resident_megabytes()["VmHWM"]
    truth = LAYER.reference(images[-1], weight, bias, np.arange(LAYER.filters))
    assert error_against(truth)(out[-1]) < 1e-5
    return seconds, peak


def apart(function: Any, *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.collection", description=__doc__)
    parser.add_argument("counts", nargs="+", type=int, metavar="IMAGES", help="each takes 34 kB of disk")
    parser.add_argument("--stores", nargs="+", choices=["npy", "zarr", "hdf5"], default=["npy"])
    options, rows = parser.parse_args(), []
    for store in options.stores:
        for count in options.counts:
            with tempfile.TemporaryDirectory() as folder:
                path = Path(folder, f"images.{store}")
                apart(make_images, path, count)
                write_out(path.parent)
                seconds, peak = apart(extract, path)
            figures = {
                "Images": count,
                "Seconds": seconds,
                "Images a second": count / seconds,
                "Peak MB": peak,
            }
            rows.append({"Store": store} | {name: digits(value) for name, value in figures.items()})
    print(markdown(rows))


if __name__ == "__main__":
    main()

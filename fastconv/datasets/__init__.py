"""Readers for images as users have them, and public data sets.

sources.py   recognises a path and offers its splits: folders.py for image files, formats.py and arrays.py
             for .npy, .npz, .mat, IDX and STL-10 files
dataset.py   `Dataset`, which they all return; lazy.py reads its files on demand, or once into a store
images.py    decodes one image file (TIFF in tiff.py), and pixels.py brings it to the wanted shape and type
labels.py    joins a CSV (table.py) to the images by their names (names.py)
fetch.py     downloads and the bundled sample
"""

from fastconv._io.extras import needs_extra
from fastconv._io.files import FileFormatError

with needs_extra("learn", "fastconv.datasets"):
    from fastconv.datasets.dataset import Dataset
    from fastconv.datasets.fetch import fetch_mnist, fetch_stl10, load_sample
    from fastconv.datasets.formats import read_idx, read_stl10
    from fastconv.datasets.images import read_image
    from fastconv.datasets.sources import find_splits, load

__all__ = [
    "Dataset",
    "FileFormatError",
    "fetch_mnist",
    "fetch_stl10",
    "find_splits",
    "load",
    "load_sample",
    "read_idx",
    "read_image",
    "read_stl10",
]

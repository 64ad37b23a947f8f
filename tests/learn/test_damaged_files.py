"""Damaged files must load, or fail with a FileFormatError that names them.

FASTCONV_FUZZ_ROUNDS sets how many mutations of each format are tried.
"""

import gzip
import io
import os
import zipfile

import imagecodecs
import numpy as np
import pytest
import tifffile
from pictures import idx_bytes, stripes
from PIL import Image
from scipy.io import savemat

from fastconv import datasets, learn
from fastconv.datasets import FileFormatError

IMAGES, LABELS = stripes(2, (6, 6, 3))
ROUNDS = int(os.environ.get("FASTCONV_FUZZ_ROUNDS", 120))


def written(write, *args, **options):
    stream = io.BytesIO()
    write(stream, *args, **options)
    return stream.getvalue()


FILES = {
    "a.npy": written(np.save, IMAGES),
    "a.npz": written(np.savez, images=IMAGES, labels=LABELS),
    "compressed.npz": written(np.savez_compressed, images=IMAGES, labels=LABELS),
    "a-idx3-ubyte": idx_bytes(IMAGES[..., 0]),
    "a-idx3-ubyte.gz": gzip.compress(idx_bytes(IMAGES[..., 0]), mtime=0),
    "a_X.bin": bytes(3 * 96 * 96),
    "a.png": written(Image.fromarray(IMAGES[0]).save, "PNG"),
    "a.jpg": written(Image.fromarray(IMAGES[0]).save, "JPEG"),
    "a.tif": written(tifffile.imwrite, IMAGES[0].astype(np.uint16) * 16, compression="zlib"),
    "deep.png": imagecodecs.png_encode(IMAGES[0].astype(np.uint16) * 16),
    "a.jp2": imagecodecs.jpeg2k_encode(IMAGES[0].astype(np.uint16) * 16),
}


def read_everything(path):
    return [batch for _, batch in datasets.load(path).resized((6, 6, 3)).batches()]


def mutations(content):
    rng = np.random.default_rng(0)
    for _ in range(ROUNDS):
        damaged = bytearray(content)
        for _ in range(rng.integers(1, 4)):
            at = rng.integers(len(damaged) + 1)
            noise = [rng.bytes(1), b"\xff\xff\xff\x7f", b"\0\0\0\0", b"9", b"-"][rng.integers(5)]
            damaged[at : at + (len(noise) if rng.random() < 0.8 else rng.integers(9))] = noise
        yield bytes(damaged)


def count_refusals(path, contents, read):
    refused = 0
    for content in contents:
        path.write_bytes(content)
        try:
            read(path)
        except FileFormatError as error:
            assert path.name in str(error)
            refused += 1
    return refused


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", FILES)
def test_mutated_data(tmp_path, name):
    assert count_refusals(tmp_path / name, [FILES[name]], read_everything) == 0
    assert count_refusals(tmp_path / name, mutations(FILES[name]), read_everything) > 0


@pytest.mark.parametrize("name", FILES)
def test_truncated_data(tmp_path, name):
    cuts = [FILES[name][:length] for length in np.linspace(0, len(FILES[name]) - 30, 12, dtype=int)]
    assert count_refusals(tmp_path / name, cuts, read_everything) == len(cuts)


@pytest.mark.filterwarnings("ignore")
def test_a_mutated_model_is_refused_or_unchanged(tmp_path):
    path, X = tmp_path / "model.npz", np.eye(3)
    model = learn.SoftmaxClassifier(max_iter=3).fit(X, [0, 1, 2])
    learn.save(model, path)

    def read(path):
        np.testing.assert_array_equal(learn.load(path).predict_proba(X), model.predict_proba(X))

    assert count_refusals(path, mutations(path.read_bytes()), read) > ROUNDS / 2


def test_damaged_matlab_files(tmp_path):
    content = written(savemat, {"trainImages": IMAGES.transpose(1, 2, 3, 0)})
    data_type = content.index(b"trainImages") + 16
    crashes_scipy = content[:data_type] + b"\0" + content[data_type + 1 :]
    assert count_refusals(tmp_path / "a.mat", [content], read_everything) == 0
    assert count_refusals(tmp_path / "a.mat", [content[:-30], crashes_scipy], read_everything) == 2


def test_a_short_labels_file_is_named(tmp_path):
    (tmp_path / "train_X.bin").write_bytes(FILES["a_X.bin"] * 2)
    (tmp_path / "train_y.bin").write_bytes(b"\1")
    with pytest.raises(FileFormatError, match=r"train_X.bin: holds 2 images, but train_y.bin holds 1"):
        datasets.load(tmp_path)


def test_headers_that_claim_terabytes(tmp_path):
    header = {"descr": "|u1", "fortran_order": False, "shape": (10**9, 96, 96, 3)}
    (tmp_path / "a.npy").write_bytes(written(np.lib.format.write_array_header_1_0, header) + bytes(10))
    with zipfile.ZipFile(tmp_path / "a.npz", "w") as archive:
        archive.write(tmp_path / "a.npy", "images.npy")
    (tmp_path / "a-idx3-ubyte.gz").write_bytes(gzip.compress(b"\0\0\x08\x03" + b"\x7f\xff\xff\xff" * 3))
    for path in tmp_path.iterdir():
        with pytest.raises(FileFormatError, match=f"{path.name}: truncated: the header claims"):
            datasets.load(path)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"images": IMAGES, "labels": [1, 2, 3]}, r"labels of shape \(3,\) for 2 images"),
        ({"images": IMAGES, "labels": [1, np.nan]}, "NaN"),
        ({"images": IMAGES, "labels": np.array([1, None])}, "pickled"),
        ({"images": IMAGES, "labels": [0, 2], "class_names": ["a", "b"]}, "outside its 2 class names"),
        ({"images": IMAGES * [[[[1]]], [[[np.inf]]]]}, "image 1 holds NaN or infinite"),
        ({"images": IMAGES.reshape(2, -1)}, "not images"),
        ({"images": IMAGES[0]}, "looks like one image"),
        ({"images": IMAGES[:0]}, "no images"),
        ({"a": IMAGES, "b": IMAGES}, "no array named images"),
    ],
)
def test_unusable_arrays(tmp_path, arrays, message):
    np.savez(tmp_path / "a.npz", **arrays)
    with pytest.raises(FileFormatError, match=f"a.npz: .*{message}"):
        read_everything(tmp_path / "a.npz")

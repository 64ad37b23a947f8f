"""A small model file cannot ask for much memory or time."""

import io
import json
import time
import tracemalloc
import zipfile
from pathlib import Path

import numpy as np
import pytest

import fastconv as fc
from fastconv import learn, nn
from fastconv.datasets import FileFormatError

BIG = 1_000_000_000


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.npz"


def write(path, text, version=2, method=zipfile.ZIP_DEFLATED, **arrays):
    text = text if isinstance(text, str) else json.dumps(text)
    arrays |= {"format_version": np.array(version), "model": np.frombuffer(text.encode(), np.uint8)}
    with zipfile.ZipFile(path, "w", method) as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w") as member:
                np.lib.format.write_array(member, array)


def assert_refused_quickly(path, message):
    tracemalloc.start()
    started = time.process_time()
    try:
        with pytest.raises(FileFormatError, match=message):
            learn.load(path)
        assert tracemalloc.get_traced_memory()[1] < 20 << 20
        assert time.process_time() - started < 2
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("kind", ["array", "scalar"])
def test_one_array_named_many_times(path, version, kind):
    write(path, [{"array": "a"}] + [{"tuple": [{kind: "a"}]}] * 200, version, a=np.zeros(30 << 20, np.uint8))
    assert_refused_quickly(path, "more than once")


def test_many_deflated_arrays(path):
    zeros = np.zeros(1 << 20, np.uint8)
    write(path, [{"array": f"a{i}"} for i in range(260)], **{f"a{i}": zeros for i in range(260)})
    assert_refused_quickly(path, "would expand to 27.,")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[" + "[]," * 3_000_000 + "0]", "would expand"),
        ("[" * 200 + "]" * 200, "nested deeper"),
        ("[" * 100_000 + "]" * 100_000, "recursion|nested deeper"),
        ([{"object": ["fastconv.nn.Flatten", {"dict": []}]}] * 10_001, "limit of 10,000"),
        ({"tuple": {"array": "bytes"}}, "followed by a ndarray"),
        ({"objects": [{"array": "bytes"}]}, "holds a ndarray"),
        ({"array": "empty"}, "empty array declares"),
        ({"dtype": "(100000000,)f8"}, "no plain type"),
    ],
    ids=range(8),
)
def test_descriptions_that_expand(path, text, message):
    write(path, text, bytes=np.zeros(3 << 20, np.uint8), empty=np.zeros((BIG, 0)))
    assert_refused_quickly(path, message)


def test_other_compression_and_false_headers(path):
    write(path, [], method=zipfile.ZIP_BZIP2)
    assert_refused_quickly(path, "another method")
    write(path, {"array": "a"})
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, {"descr": "<f8", "fortran_order": False, "shape": (BIG,)})
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("a.npy", header.getvalue())
    assert_refused_quickly(path, "truncated")


def edited(source, path, old, new):
    with np.load(source) as file:
        arrays = dict(file)
    text, version = arrays.pop("model").tobytes().decode(), int(arrays.pop("format_version"))
    assert old in text
    write(path, text.replace(old, new), version, **arrays)
    return path


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ('"units", 6', f'"units", {BIG}'),
        ('filters", 3', f'filters", {BIG}'),
        ('"kernel_size", {"tuple": [5, 5]}', '"kernel_size", {"tuple": [15000, 15000]}'),
        ('"padding", "valid"', '"padding", 100000'),
        ('"size", {"tuple": [2, 2]}', '"size", {"tuple": [100000, 100000]}'),
        ("[1, 28, 28]", "[1, 100000, 100000]"),
        ("[1, 28, 28]", "[1, 16000, 16000]"),
        ("[28, 28, 1]", "[100000, 100000, 1]"),
    ],
)
@pytest.mark.parametrize("version", [1, 2])
def test_a_network_that_declares_huge_layers(path, version, old, new):
    source = Path(__file__).parents[1] / "nn" / "models" / "every_layer_v1.npz"
    if version == 2:
        learn.save(learn.load(source), source := path)
    assert_refused_quickly(edited(source, path, old, new), "limit|already has")


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("[9, 9, 1]", "[100000, 100000, 1]"),
        ('"n_features_out_", 36', '"n_features_out_", 200000000'),
        ('"padding", 0', '"padding", 100000'),
    ],
)
def test_features_that_declare_huge_sizes(path, old, new):
    learn.save(learn.ConvFeatures(2, 3, "gaussian").fit(np.ones((2, 9, 9))), path)
    assert_refused_quickly(edited(path, path, old, new), "limit|features")


def test_what_would_not_load_is_not_saved(path):
    with pytest.raises(ValueError, match=r"would not load.*limit"):
        learn.save(fc.FilterBank(np.ones((1, 1, 1, 1)), padding=100_000), path)
    assert not path.exists()


def test_a_model_that_was_compressed_afterwards_loads(path):
    network = nn.Sequential([nn.Dense(4000)], (1000,))
    network[0].weight = np.ones((4000, 1000))
    learn.save(network, path)
    assert learn.load(edited(path, path, "", ""))[0].weight.all()
    assert path.stat().st_size < 100_000

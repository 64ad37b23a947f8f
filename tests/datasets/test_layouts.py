"""Which folders are splits, which are classes, and what is passed over."""

import os
import unicodedata

import numpy as np
import pytest
from systems import slashed

from fastconv import datasets
from fastconv.datasets import FileFormatError


def touch(root, names):
    for name in names.split():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()


def found(root, split):
    data = datasets.load(root, split)
    return slashed(os.path.relpath(data.root, root)), None if data.labels is None else data.classes.tolist()


@pytest.mark.parametrize(
    ("train", "test"),
    [
        ("train", "dev"),
        ("Train", "Eval"),
        ("seg_train", "seg_test"),
        ("seg_train/seg_train", "seg_test/seg_test"),
        ("training_set", "test_set"),
        ("trainset", "testset"),
        ("TrainImages", "ValImages"),
        ("train2017", "val2017"),
        ("Training Data", "Validation Data"),
        ("archive/images/train", "archive/images/holdout"),
    ],
)
def test_names_of_splits(tmp_path, train, test):
    touch(tmp_path, "x/cat/1.png x/dog/2.png y/cat/3.png y/dog/4.png")
    os.renames(tmp_path / "x", tmp_path / train)
    os.renames(tmp_path / "y", tmp_path / test)
    assert found(tmp_path, "train") == (train, ["cat", "dog"])
    assert found(tmp_path, "test") == (test, ["cat", "dog"])
    assert datasets.load(tmp_path).labels is None


@pytest.mark.parametrize(
    "classes", ["bus train", "bullet_train test_tube", "cat freight_train test_tube", "prediction truth"]
)
def test_classes_that_sound_like_splits(tmp_path, classes):
    touch(tmp_path, " ".join(f"{name}/1.png" for name in classes.split()))
    assert found(tmp_path, "train") == (".", classes.split())


def test_splits_within_the_classes(tmp_path):
    touch(tmp_path, "cat/train/1.png cat/val/2.png dog/train/3.png dog/val/4.png")
    for split, names in (
        ("train", ["cat/train/1.png", "dog/train/3.png"]),
        ("test", ["cat/val/2.png", "dog/val/4.png"]),
    ):
        data = datasets.load(tmp_path, split)
        assert (data.names(), data.labels.tolist()) == (names, ["cat", "dog"])


def test_flat_splits_have_no_labels(tmp_path):
    touch(tmp_path, "train/1.png test/2.png train.csv")
    assert (found(tmp_path, "train"), found(tmp_path, "test")) == (("train", None), ("test", None))


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ("train/a/1.png train/b/1.png rest/a/1.png rest/b/1.png", "train/ and rest/ .* look like splits"),
        ("train1/a/1.png train2/a/1.png test/a/1.png", "several training folders"),
        ("val/a/1.png test/a/1.png", "has no train split"),
    ],
)
def test_ambiguous_layouts_are_refused_for_training_only(tmp_path, names, message):
    touch(tmp_path, names)
    with pytest.raises(FileFormatError, match=message):
        datasets.load(tmp_path, "train")
    assert len(datasets.load(tmp_path)) == len(names.split())


def test_every_file_is_used_or_accounted_for(tmp_path):
    touch(tmp_path, "train/a/1.png train/b/1.png train/c/1 train/2.png test/a/1.raw test/a/2.png x/3.png")
    touch(tmp_path, "train/a/.DS_Store train/a/Thumbs.db")
    left = datasets.load(tmp_path, "train").passed_over + datasets.load(tmp_path, "test").passed_over
    assert {slashed(os.path.relpath(path, tmp_path)): reason for path, reason in left} == {
        "train/c/1": "not named as an image",
        "test/a/1.raw": "not named as an image",
        "train/2.png": "in no class folder",
        "x/3.png": "in no split",
    }


def test_class_names_match_in_any_unicode_form(tmp_path):
    touch(tmp_path, f"train/café/1.png train/thé/1.png test/{unicodedata.normalize('NFD', 'café')}/1.png")
    assert found(tmp_path, "test")[1] == ["café"]
    assert len(datasets.load(tmp_path, "train").select([unicodedata.normalize("NFD", "thé")])) == 1


@pytest.mark.parametrize("shape", [(13, 32, 32), (13, 32, 48), (200, 9, 9), (3, 32, 32)])
def test_arrays_that_look_channels_first(tmp_path, shape):
    np.save(tmp_path / "a.npy", np.zeros((2, *shape), np.uint8))
    with pytest.raises(FileFormatError, match="NCHW"):
        datasets.load(tmp_path / "a.npy")
    assert datasets.load(tmp_path / "a.npy", layout="NHWC").image_shape == shape
    np.save(tmp_path / "a.npy", np.zeros((2, *shape[1:], shape[0]), np.uint8))
    assert datasets.load(tmp_path / "a.npy").image_shape == (*shape[1:], shape[0])

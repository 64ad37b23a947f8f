import errno
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from pictures import stripes
from sklearn.base import clone
from sklearn.decomposition import PCA
from sklearn.linear_model import LogisticRegression, RidgeClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, StandardScaler
from sklearn.svm import LinearSVC
from systems import posix_only

from fastconv import learn, modelfile
from fastconv.datasets import FileFormatError

IMAGES, LABELS = stripes(12)
KEPT = Path(__file__).parent / "models"


@pytest.mark.parametrize(
    "head",
    [
        [learn.CalibratedRidgeClassifier()],
        [learn.ZCA(), learn.SparseAutoencoder(4, max_iter=3), learn.SoftmaxClassifier()],
        [learn.StackedAutoencoderClassifier((3, 3), max_iter=3, random_state=np.random.RandomState(0))],
        [StandardScaler(), PCA(3), LogisticRegression()],
        [RidgeClassifier()],
        [LinearSVC()],
    ],
    ids=lambda steps: type(steps[-1]).__name__,
)
def test_pipelines_come_back_exactly(tmp_path, head):
    model = make_pipeline(learn.ConvFeatures(4, 5, "kmeans", mirror=True), *head)
    learn.save(model.fit(IMAGES, LABELS.astype(object)), tmp_path / "model")
    loaded = learn.load(tmp_path / "model")
    assert_array_equal(loaded.decision_function(IMAGES), model.decision_function(IMAGES))
    assert_array_equal(loaded.predict(IMAGES), model.predict(IMAGES))
    assert clone(loaded).fit(IMAGES, LABELS).predict(IMAGES).shape == (12,)
    with np.load(tmp_path / "model", allow_pickle=False) as arrays:
        assert dict(arrays)["format_version"] == modelfile.FORMAT_VERSION


@pytest.mark.parametrize("version", range(1, modelfile.FORMAT_VERSION + 1))
def test_files_of_every_format_version_still_predict_the_same(version):
    """Each file holds models, an input and what they gave for it at the time. Never regenerate one."""
    kept = learn.load(KEPT / f"version-{version}.npz")
    assert len(kept["models"]) >= 3
    for model, probabilities in zip(kept["models"], kept["probabilities"], strict=True):
        assert_allclose(model.predict_proba(kept["images"]), probabilities, atol=1e-3)


def rewrite(path, **changes):
    with np.load(path) as arrays:
        content = dict(arrays) | changes
    np.savez(path, **content)


def test_other_files_are_refused_by_name(tmp_path):
    path = tmp_path / "model.npz"
    learn.save(learn.ZCA(), path)
    unlisted = json.dumps({"object": ["pathlib.Path", {"dict": []}]}).encode()
    rewrite(path, model=np.frombuffer(unlisted, np.uint8))
    with pytest.raises(FileFormatError, match=r"model\.npz: .*pathlib\.Path"):
        learn.load(path)
    rewrite(path, format_version=modelfile.FORMAT_VERSION + 1)
    with pytest.raises(FileFormatError, match=r"model\.npz: .*newer fastconv"):
        learn.load(path)
    np.savez(path, images=IMAGES)
    with pytest.raises(FileFormatError, match="not a fastconv model"):
        learn.load(path)


@pytest.fixture
def earlier(tmp_path):
    """A file that the test must leave whole and alone in its folder."""
    path = tmp_path / "model.npz"
    path.write_bytes(b"earlier")
    yield path
    assert (os.listdir(tmp_path), path.read_bytes()) == (["model.npz"], b"earlier")


def test_what_needs_pickle_is_not_saved(earlier):
    with pytest.raises(TypeError, match="FunctionTransformer"):
        learn.save(make_pipeline(FunctionTransformer(np.sqrt)), earlier)


@pytest.mark.parametrize("failure", [OSError(errno.ENOSPC, "No space left on device"), KeyboardInterrupt()])
def test_a_failure_at_the_last_moment(earlier, monkeypatch, failure):
    def fail(descriptor):
        raise failure

    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(type(failure)):
        learn.save(learn.ZCA(), earlier)


@posix_only
def test_running_out_of_room_midway(earlier):
    script = (
        "import resource, sys, numpy; from fastconv.modelfile import save;"
        "resource.setrlimit(resource.RLIMIT_FSIZE, (5000, 5000)); save(numpy.zeros(9000), sys.argv[1])"
    )
    result = subprocess.run([sys.executable, "-Bc", script, earlier], capture_output=True, text=True)
    assert result.stderr.endswith(f"File too large: '{earlier}'\n")


@posix_only
def test_saving_keeps_links_and_permissions(tmp_path):
    (tmp_path / "real").touch(0o600)
    (tmp_path / "link").symlink_to("real")
    learn.save(learn.ZCA(0.5), tmp_path / "link")
    assert learn.load(tmp_path / "real").epsilon == 0.5
    assert (tmp_path / "real").stat().st_mode & 0o777 == 0o600

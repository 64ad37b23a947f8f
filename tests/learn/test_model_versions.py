"""Model files outlast the releases of fastconv and of scikit-learn that wrote them."""

import json
import pickle
import re
from pathlib import Path

import numpy as np
import pytest
import sklearn
from numpy.testing import assert_allclose, assert_array_equal
from saved_models import answers, cases
from sklearn.base import clone
from sklearn.linear_model import LogisticRegression, RidgeClassifier
from sklearn.preprocessing import StandardScaler

from fastconv import learn, nn

KEPT = sorted((Path(__file__).parent / "models").glob("version-*-scikit-learn-*.npz"))


def assert_same_answers(saved, tolerance):
    assert len(saved) > 30
    for model, given, expected in saved:
        found = answers(model, given)
        assert found.keys() == expected.keys()
        for method, values in expected.items():
            if values.dtype.kind == "f":
                assert_allclose(found[method], values, tolerance, tolerance, err_msg=f"{model}.{method}")
            else:
                assert_array_equal(found[method], values, strict=True)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("path", KEPT, ids=lambda path: path.stem)
def test_kept_files_give_the_answers_that_they_gave(path, tmp_path):
    saved = learn.load(path)["cases"]
    assert_same_answers(saved, 1e-4)  # instruction sets round differently
    learn.save(saved, tmp_path / "again.npz")
    assert_same_answers(pickle.loads(pickle.dumps(learn.load(tmp_path / "again.npz"))), 1e-4)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.filterwarnings("error::FutureWarning")
@pytest.mark.parametrize("path", KEPT, ids=lambda path: path.stem)
def test_a_logistic_model_keeps_its_penalty_for_another_fit(path):
    rng, y = np.random.default_rng(0), np.arange(30) % 3
    X = rng.normal(size=(30, 4)) + y[:, None]
    models = [model for model, _, _ in learn.load(path)["cases"] if type(model) is LogisticRegression]
    assert len(models) == 5
    for model in models:
        assert_allclose(
            clone(model).fit(X, y if len(model.classes_) > 2 else y == 1).coef_, model.coef_, atol=0.02
        )


def test_a_new_file_answers_alike_and_holds_nothing_private(tmp_path):
    learn.save(cases(), tmp_path / "model.npz")
    assert_same_answers(learn.load(tmp_path / "model.npz"), 1e-14)
    with np.load(tmp_path / "model.npz") as arrays:
        text = arrays["model"].tobytes().decode()
    assert json.dumps(["scikit-learn", sklearn.__version__]) in text
    assert not re.findall(r'"_\w+"|deprecated', text)


def test_untrained_models_notes_and_output_settings_are_kept(tmp_path):
    scaler, network = StandardScaler().set_output(transform="pandas"), nn.Sequential([nn.Dense(2)])
    scaler.note = network.note = ["mine"]
    learn.save([scaler, network, RidgeClassifier(3), learn.make_classifier("ufldl", 1)], tmp_path / "model")
    scaler, network, ridge, preset = learn.load(tmp_path / "model")
    assert scaler.note == network.note == ["mine"] and ridge.alpha == 3
    assert repr(preset) == repr(learn.make_classifier("ufldl", 1))
    assert network.fit(np.eye(2), [0, 1], epochs=1).input_shape == (2,)
    pandas = pytest.importorskip("pandas")
    assert isinstance(scaler.fit_transform(np.eye(2)), pandas.DataFrame)

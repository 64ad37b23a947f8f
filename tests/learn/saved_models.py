"""Writes the files in models/: every savable class, with an input and what each gave for it.

    python tests/learn/saved_models.py FILE

Run it with the releases of fastconv and scikit-learn that the file is to stand for. Never regenerate one.
"""

import sys
import warnings

import numpy as np
import sklearn
from sklearn.decomposition import PCA
from sklearn.linear_model import LogisticRegression, Ridge, RidgeClassifier, RidgeCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import LinearSVC

import fastconv as fc
from fastconv import learn, modelfile, nn

METHODS = ("predict", "predict_proba", "decision_function", "transform")


def answers(model, X):
    if isinstance(model, fc.FilterBank):
        return {"call": model(X)}
    return {method: getattr(model, method)(X) for method in METHODS if hasattr(model, method)}


def row_models(X, y):
    names, several = np.array(["a", "b", "c"], object)[y], np.c_[y == 0, y != 1, X[:, 0] > 0].astype(int)
    yield from (RidgeClassifier(0.5).fit(X, labels) for labels in (y, names, y == 1, several))
    yield from (LinearSVC(C=0.3).fit(X, labels) for labels in (names, y == 1))
    yield from (LogisticRegression().fit(X, labels) for labels in (names, y == 1))
    yield LogisticRegression(penalty=None).fit(X, y)
    yield LogisticRegression(penalty="l1", solver="liblinear", random_state=0).fit(X, y == 1)
    yield LogisticRegression(penalty="elasticnet", l1_ratio=0.4, solver="saga", random_state=0).fit(X, y)
    if "multi_class" in LogisticRegression().get_params():
        yield LogisticRegression(solver="liblinear", random_state=0).fit(X, y)
        yield LogisticRegression(multi_class="ovr").fit(X, y)
        yield LogisticRegression(multi_class="multinomial").fit(X, y == 1)
    yield from (PCA(2).fit(X), PCA(2, whiten=True, svd_solver="arpack", random_state=0).fit(X))
    yield from (StandardScaler().fit(X), StandardScaler(with_mean=False).fit(X))
    yield make_pipeline(StandardScaler(), "passthrough", make_pipeline(PCA(3), RidgeClassifier())).fit(X, y)
    yield make_pipeline(learn.ZCA(), learn.SparseAutoencoder(3, max_iter=3, random_state=0)).fit(X)
    yield from (learn.SoftmaxClassifier().fit(X, names), learn.CalibratedRidgeClassifier().fit(X, y))
    yield learn.StackedAutoencoderClassifier((3,), max_iter=3, random_state=0).fit(X, y)
    if modelfile.FORMAT_VERSION > 1:
        yield from (Ridge(2.0).fit(X, X[:, :2] ** 2), RidgeCV().fit(X, y), learn.RidgeRegressor().fit(X, y))


def image_cases(rng, y):
    images = rng.integers(0, 256, (len(y), 8, 8), np.uint8)
    forms = [
        images,
        images.astype(np.uint16) * 16,
        images / 255,
        images * 40.0,
        images.astype(int),
        (images > 99) * 1,
    ]
    for number, given in enumerate(forms):
        features = learn.ConvFeatures(2, 3, "kmeans", pool_grid=2, n_patches=200, random_state=0)
        features.set_params(normalize=None if number % 2 else "auto")
        yield make_pipeline(features, RidgeClassifier()).fit(given, y), given[:3]
        layers = [nn.Conv2d(2, 3, padding=1, activation="relu"), nn.MaxPool2d(), nn.Dense(3)]
        yield nn.Sequential(layers, random_state=0).fit(given, y, epochs=1), given[:3]
    yield (
        fc.FilterBank(rng.random((2, 1, 3, 3)), padding=((1, 2), (0, 1)), pool="max", pool_size=2),
        images[:1],
    )
    if modelfile.FORMAT_VERSION > 1:
        bands = rng.random((len(y), 8, 8, 2)) * [1, 3000] + [0, 500]
        bands[1, 2, 3], bands[2, :2] = -9999, np.nan
        model = learn.make_regressor(random_state=0)
        model.set_params(features__n_filters=2, features__n_patches=200, features__no_data="fill")
        yield model.fit(bands, np.c_[y, -y]), bands[:3]


def cases():
    rng = np.random.default_rng(0)
    y = np.arange(30) % 3
    X = rng.normal(size=(30, 4)) + y[:, None]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        found = [(model, X[:6]) for model in row_models(X, y)] + list(image_cases(rng, y))
    return [(model, given, answers(model, given)) for model, given in found]


if __name__ == "__main__":
    learn.save({"scikit-learn": sklearn.__version__, "cases": cases()}, sys.argv[1])

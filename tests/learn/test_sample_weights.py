"""Class and sample weights."""

import numpy as np
import pytest
import sklearn
from numpy.testing import assert_allclose, assert_array_equal
from pictures import stripes
from sklearn.base import clone
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import balanced_accuracy_score, recall_score

from fastconv import datasets, learn, nn
from fastconv.learn import _least_squares


def small(preset="fast", **options):
    model = learn.make_classifier(preset, 0, **options)
    return model.set_params(features__n_filters=24, features__n_patches=2000, features__max_iter=30)


def uneven(rng, counts, features):
    labels = np.repeat(np.arange(len(counts)), counts)
    X = rng.normal(size=(len(labels), features))
    X[np.arange(len(labels)), labels] += 3
    return X, labels


@pytest.mark.parametrize("features", [30, 900], ids=["tall", "wide"])
def test_balancing_finds_the_rare_classes(features):
    rng = np.random.default_rng(0)
    train, (X, y) = uneven(rng, [500, 50, 50, 25], features), uneven(rng, [200] * 4, features)
    plain, balanced = (
        recall_score(y, learn.CalibratedRidgeClassifier(None, weight).fit(*train).predict(X), average=None)
        for weight in (None, "balanced")
    )
    assert balanced.mean() > plain.mean() + 0.05
    assert np.ptp(balanced) < np.ptp(plain) / 2


def test_uneven_classes_of_photographs(data_dir):
    train, test = (datasets.load(data_dir / "stl10-64", split) for split in ("train", "test"))
    counts = {"cat": 500, "dog": 50, "deer": 50, "horse": 25}
    rows = np.concatenate([np.flatnonzero(train.labels == name)[:count] for name, count in counts.items()])
    train, test = train.subset(np.sort(rows)), test.select(list(counts)).subset(slice(600))
    model = learn.make_classifier("fast", 0, "balanced").fit(np.asarray(train.images), train.labels)
    assert balanced_accuracy_score(test.labels, model.predict(np.asarray(test.images))) > 0.5


def test_weighted_softmax_is_weighted_logistic_regression():
    rng = np.random.default_rng(0)
    (X, y), weights = uneven(rng, [60, 30, 10], 5), rng.exponential(size=100)
    ours = learn.SoftmaxClassifier(0.1, class_weight={2: 4}).fit(X, y, weights)
    weights[y == 2] *= 4
    theirs = LogisticRegression(C=10 / weights.sum(), tol=1e-10).fit(X, y, weights)
    assert_allclose(ours.predict_proba(X), theirs.predict_proba(X), atol=1e-4)


@pytest.mark.parametrize("preset", ["fast", "ufldl"])
def test_a_pipeline_ignores_images_of_no_weight(preset):
    images, labels = stripes(40)
    wrong, weights = np.where(np.arange(40) < 24, np.roll(labels, 1), labels), np.arange(40) >= 24
    model = small(preset).fit(images, wrong, sample_weight=weights)
    assert model.score(images, labels) == 1
    by_step = clone(model).fit(images, wrong, classifier__sample_weight=weights)
    assert_array_equal(by_step.predict_proba(images), model.predict_proba(images))
    with sklearn.config_context(enable_metadata_routing=True):
        by_step[-1].set_fit_request(sample_weight=True)
        assert by_step.fit(images, wrong, sample_weight=weights).score(images, labels) == 1


def test_a_network_follows_its_weights():
    images, labels = np.ones((200, 4)), np.arange(200) % 10 == 0

    def rare_probability(**weights):
        net = nn.Sequential([nn.Dense(2)], random_state=0)
        net.fit(
            images, labels, 60, 200, optimizer=nn.Adam(0.05, weight_decay=0), label_smoothing=0, **weights
        )
        return net.predict_proba(images[:1])[0, 1]

    assert rare_probability() == pytest.approx(0.1, abs=0.03)
    assert rare_probability(class_weight="balanced") == pytest.approx(0.5, abs=0.03)
    assert rare_probability(class_weight={True: 9}, sample_weight=1 + 2 * labels) == pytest.approx(
        0.75, abs=0.03
    )


def test_a_sample_of_rows_keeps_a_rare_heavy_class():
    weights = np.where(np.arange(20_000) % 2000 == 0, 2000.0, 1.0)
    rows, drawn = _least_squares._spread(weights, 500)
    assert np.count_nonzero(rows % 2000 == 0) == 10
    assert drawn[rows % 2000 == 0].sum() / drawn.sum() == pytest.approx(0.5, abs=0.05)


def test_repeated_samples_do_not_flatter_the_leave_one_out_score():
    rng = np.random.default_rng(0)
    X, y = np.tile(rng.normal(size=(100, 300)), (2, 1)), np.tile(rng.integers(2, size=100), 2)
    assert learn.CalibratedRidgeClassifier().fit(X, y).loo_accuracy_ < 0.7


@pytest.mark.parametrize(
    ("class_weight", "sample_weight", "message"),
    [
        ("even", None, "balanced"),
        ({"Cat": 2}, None, "'Cat', which is none of the classes"),
        ({"cat": -1}, None, "class_weight must be finite"),
        (None, [1, 2], r"shape \(4,\)"),
        (None, [1, 1, np.nan, 1], "finite"),
        ("balanced", [0, 0, 0, 0], "zero"),
        (None, [1, 0, 1, 0], "only one class"),
    ],
)
def test_bad_weights_are_named(class_weight, sample_weight, message):
    with pytest.raises(ValueError, match=message):
        learn.CalibratedRidgeClassifier(None, class_weight).fit(np.eye(4), ["cat", "dog"] * 2, sample_weight)

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import expit, log_softmax
from sklearn.datasets import load_digits
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.utils.estimator_checks import check_estimator
from threadpoolctl import threadpool_info, threadpool_limits

from fastconv import learn
from fastconv.learn import _blocks, _least_squares, ridge
from fastconv.learn._layers import CrossEntropyCost
from fastconv.learn.autoencoder import AutoencoderCost


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(_blocks, "BLOCK_ROWS", 7)


@pytest.fixture(scope="module")
def digits():
    X, y = load_digits(return_X_y=True)
    return X[:600] / 16, y[:600], X[600:900] / 16, y[600:900]


def assert_gradients_match_differences(cost, parameters):
    gradients = cost(parameters)[1]
    for array, gradient in zip(parameters, gradients, strict=True):
        numerical = np.empty_like(array)
        for index, value in np.ndenumerate(array.copy()):
            array[index] = value + 1e-5
            above = cost(parameters)[0]
            array[index] = value - 1e-5
            numerical[index] = (above - cost(parameters)[0]) / 2e-5
            array[index] = value
        assert_allclose(gradient, numerical, rtol=1e-6, atol=1e-9)


@pytest.mark.parametrize(
    "estimator",
    [
        learn.ZCA(),
        learn.SparseAutoencoder(3, max_iter=5),
        learn.SoftmaxClassifier(max_iter=20),
        learn.StackedAutoencoderClassifier((4,), max_iter=20),
        learn.CalibratedRidgeClassifier(),
        learn.RidgeRegressor(),
    ],
    ids=lambda estimator: type(estimator).__name__,
)
def test_scikit_learn_checks(estimator):
    check_estimator(estimator, on_skip=None)


@pytest.mark.parametrize("decoder", ["linear", "sigmoid"])
def test_autoencoder_cost_and_gradients(decoder, small_blocks):
    rng = np.random.default_rng(0)
    X = rng.random((20, 5))
    w1, b1, w2, b2 = parameters = [rng.normal(size=shape) for shape in [(5, 3), 3, (3, 5), 5]]
    hidden = expit(X @ w1 + b1)
    output = hidden @ w2 + b2 if decoder == "linear" else expit(hidden @ w2 + b2)
    mean = hidden.mean(axis=0)
    expected = (
        ((output - X) ** 2).sum() / 40
        + 0.02 / 2 * ((w1**2).sum() + (w2**2).sum())
        + 3 * (0.1 * np.log(0.1 / mean) + 0.9 * np.log(0.9 / (1 - mean))).sum()
    )
    with _blocks.block_sums(len(X)) as total:
        cost = AutoencoderCost(X, total, 3, 0.1, 3, 0.02, decoder)
        assert cost(parameters)[0] == pytest.approx(expected, rel=1e-12)
        assert_gradients_match_differences(cost, parameters)
        single = AutoencoderCost(X.astype(np.float32), total, 3, 0.1, 3, 0.02, decoder)(parameters)
        assert single[0] == pytest.approx(expected, rel=1e-5)
        for rough, exact in zip(single[1], cost(parameters)[1], strict=True):
            assert_allclose(rough, exact, atol=1e-4)


@pytest.mark.parametrize("decoder", ["linear", "sigmoid"])
@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 2e-5), (np.float64, 1e-12)])
@pytest.mark.parametrize(
    ("rows", "visible", "units"), [(1, 1, 1), (1100, 37, 101), (130, 530, 16), (7, 48, 515)]
)
def test_autoencoder_gradients_of_any_size(isa, decoder, dtype, tolerance, rows, visible, units):
    rng = np.random.default_rng(0)
    X = rng.random((rows, visible)).astype(dtype)
    shapes = [(visible, units), units, (units, visible), visible]
    w1, b1, w2, b2 = parameters = [rng.normal(0, 0.1, shape) for shape in shapes]
    hidden = expit(X @ w1 + b1)
    output, mean = hidden @ w2 + b2, hidden.mean(axis=0)
    error = output - X if decoder == "linear" else (expit(output) - X) * expit(output) * expit(-output)
    delta = (error @ w2.T + 3 * (0.9 / (1 - mean) - 0.1 / mean)) * hidden * (1 - hidden)
    with _blocks.block_sums(rows) as total:
        _, gradients = AutoencoderCost(X, total, units, 0.1, 3, 0, decoder)(parameters)
    for gradient, sums in zip(
        gradients, [X.T @ delta, delta.sum(0), hidden.T @ error, error.sum(0)], strict=True
    ):
        assert_allclose(gradient, sums / rows, rtol=0, atol=tolerance * abs(sums / rows).max())


@pytest.mark.parametrize(
    "shapes", [[(5, 3), 3], [(5, 4), 4, (4, 6), 6, (6, 3), 3]], ids=["softmax", "stacked"]
)
def test_cross_entropy_and_gradients(shapes, small_blocks):
    rng = np.random.default_rng(1)
    X, y = rng.normal(size=(20, 5)), rng.integers(3, size=20)
    parameters = [rng.normal(size=shape) for shape in shapes]
    x = X
    for weight, bias in zip(parameters[:-2:2], parameters[1:-2:2], strict=True):
        x = expit(x @ weight + bias)
    log_p = log_softmax(x @ parameters[-2] + parameters[-1], axis=1)
    with _blocks.block_sums(len(X)) as total:
        cost = CrossEntropyCost(X, y, total, 0.1, fit_intercept=True)
        expected = -log_p[range(20), y].mean() + 0.05 * (parameters[-2] ** 2).sum()
        assert cost(parameters)[0] == pytest.approx(expected, rel=1e-12)
        assert_gradients_match_differences(cost, parameters)


@pytest.mark.parametrize("fit_intercept", [True, False])
def test_softmax_finds_the_optimum_of_logistic_regression(digits, fit_intercept):
    X, y, unseen, _ = digits
    ours = learn.SoftmaxClassifier(1e-2, 500, fit_intercept).fit(X, y)
    theirs = LogisticRegression(C=1 / (1e-2 * len(X)), fit_intercept=fit_intercept, tol=1e-9, max_iter=1000)
    assert_allclose(ours.predict_proba(unseen), theirs.fit(X, y).predict_proba(unseen), atol=2e-3)


def test_autoencoder_becomes_sparse_and_reconstructs(digits):
    X = digits[0].astype(np.float32)
    network = learn.SparseAutoencoder(40, 0.1, 3, 1e-4, "sigmoid", 100, random_state=0).fit(X)
    hidden = network.transform(X)
    assert_allclose(hidden.mean(axis=0), 0.1, atol=0.02)
    assert np.mean((network.inverse_transform(hidden) - X) ** 2) < X.var(axis=0).mean() / 3
    assert network.n_iter_ == len(network.loss_curve_) == 100
    assert network.loss_ == min(network.loss_curve_)


def test_a_narrow_stack_learns_and_fine_tuning_improves_it(digits):
    X, y, *unseen = digits
    stack = learn.StackedAutoencoderClassifier((30, 20), max_iter=60, random_state=0)
    before = stack.set_params(fine_tune=False).fit(X, y).score(*unseen)
    assert stack.set_params(fine_tune=True).fit(X, y).score(*unseen) > before > 0.7


def test_threads_change_nothing_and_blas_gets_its_threads_back(digits, small_blocks):
    before, weights = threadpool_info(), []
    for threads in (1, 3):
        with threadpool_limits(threads, "fastconv"):
            weights.append(learn.SparseAutoencoder(5, max_iter=3, random_state=0).fit(digits[0]).components_)
    assert_array_equal(*weights)
    assert threadpool_info() == before


def test_overlapping_fits_give_blas_its_threads_back():
    before, first, second = threadpool_info(), _blocks.block_sums(1), _blocks.block_sums(1)
    with ThreadPoolExecutor(1) as other:
        first.__enter__()
        other.submit(second.__enter__).result()
        first.__exit__(None, None, None)
        other.submit(second.__exit__, None, None, None).result()
    assert threadpool_info() == before


def test_zca_follows_its_formula_and_inverts():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(300, 6)) @ rng.normal(size=(6, 6)) + 1e4
    u, s, _ = np.linalg.svd(np.cov(X.T, bias=True))
    zca = learn.ZCA(0.1).fit(X)
    assert_allclose(zca.transform(X), (X - X.mean(axis=0)) @ u / np.sqrt(s + 0.1) @ u.T, atol=1e-9)
    assert_allclose(zca.inverse_transform(zca.transform(X)), X)


def test_zca_without_epsilon_drops_directions_that_never_vary():
    X = np.random.default_rng(0).normal(size=(200, 4))
    white = learn.ZCA(0).fit_transform(X - X.mean(axis=1, keepdims=True))
    assert_allclose(np.linalg.eigvalsh(np.cov(white.T, bias=True)), [0, 1, 1, 1], atol=1e-9)


@pytest.mark.parametrize("n", [40, 100], ids=["wide", "tall"])
def test_ridge_matches_refitting_without_each_sample(digits, n, monkeypatch):
    monkeypatch.setattr(_least_squares, "_BLOCK_VALUES", 1000)
    X, y = digits[0][:n], digits[1][:n]
    model = learn.CalibratedRidgeClassifier(alpha=20.0).fit(X, y)
    Z, onehot = _least_squares.Standardised(X, np.arange(n), np.ones(n)).block(), np.eye(10)[y]
    left_out = [
        Ridge(20.0).fit(np.delete(Z, i, 0), np.delete(onehot, i, 0)).predict(Z[[i]])[0] for i in range(n)
    ]
    loss, accuracy, sharpness, _ = ridge._calibrate(np.array(left_out), onehot, np.ones(n), np.zeros(10))
    assert (model.loo_loss_, model.loo_accuracy_) == pytest.approx((loss, accuracy))
    assert_allclose(model.decision_function(X), sharpness * Ridge(20.0).fit(Z, onehot).predict(Z), atol=1e-6)


def test_ridge_too_large_to_factor_still_fits_every_sample(digits, monkeypatch):
    X, y, unseen, _ = digits
    exact = learn.CalibratedRidgeClassifier(alpha=30.0).fit(X, y).decision_function(unseen)
    monkeypatch.setattr(_least_squares, "_MAX_ORDER", 50)
    monkeypatch.setattr(_least_squares, "_SKETCH_RANK", 20)
    iterated = learn.CalibratedRidgeClassifier(alpha=30.0).fit(X, y).decision_function(unseen)
    assert_allclose(iterated / iterated.std(), exact / exact.std(), atol=5e-3)


def test_ridge_probabilities_are_calibrated_and_the_penalty_follows_the_noise():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(3000, 100))
    clean, noisy = X[:, :5].argmax(axis=1), (X[:, :5] + 2 * rng.gumbel(size=(3000, 5))).argmax(axis=1)
    model = learn.CalibratedRidgeClassifier().fit(X[:1000], noisy[:1000])
    confidence = model.predict_proba(X[1000:]).max(axis=1).mean()
    assert confidence == pytest.approx(model.score(X[1000:], noisy[1000:]), abs=0.04)
    assert model.alpha_ > learn.CalibratedRidgeClassifier().fit(X[:1000], clean[:1000]).alpha_


@pytest.mark.parametrize(
    ("estimator", "message"),
    [
        (learn.SparseAutoencoder(0), "n_hidden"),
        (learn.SparseAutoencoder(2, sparsity=1.0), "sparsity"),
        (learn.SparseAutoencoder(2, decoder="relu"), "decoder"),
        (learn.SoftmaxClassifier(weight_decay=-1), "weight_decay"),
        (learn.StackedAutoencoderClassifier(200), "hidden"),
        (learn.CalibratedRidgeClassifier(0), "alpha"),
        (learn.ZCA(np.nan), "epsilon"),
        (learn.SoftmaxClassifier(), "only one class"),
    ],
)
def test_bad_settings_are_named(estimator, message):
    with pytest.raises(ValueError, match=message):
        estimator.fit(np.eye(4), [1, 1, 1, 1])

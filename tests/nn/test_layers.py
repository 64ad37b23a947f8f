import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fastconv import nn

CHAINS = {
    "convolution": lambda: [
        nn.Conv2d(4, 3, padding="same", activation="tanh"),
        nn.Conv2d(6, (2, 3), stride=2, padding=((1, 0), (2, 1)), groups=2, activation="sigmoid"),
        nn.Conv2d(3, 2, dilation=2, connections=np.tri(3, 6, 2, dtype=bool), activation="scaled_tanh"),
    ],
    "subsampling": lambda: [nn.Subsample(activation="scaled_tanh"), nn.Subsample((3, 1)), nn.Tanh()],
    "even subsampling": lambda: [nn.Conv2d(3, (2, 3)), nn.ScaledTanh(), nn.Subsample(activation="sigmoid")],
    "max pooling": lambda: [nn.Conv2d(3, 2), nn.MaxPool2d(3, 2), nn.ReLU(), nn.MaxPool2d(2, 1, 1)],
    "mean pooling": lambda: [nn.Conv2d(3, 2), nn.AvgPool2d(2), nn.ScaledTanh(), nn.AvgPool2d(3, 2, 1)],
    "stochastic pooling": lambda: [nn.Conv2d(3, 2, activation="sigmoid"), nn.StochasticPool2d(3, 2)],
    "dense": lambda: [
        nn.Flatten(),
        nn.Dense(7, activation="relu"),
        nn.Dropout(0.3),
        nn.Dense(5),
        nn.Sigmoid(),
    ],
    "whole-image filters": lambda: [
        nn.Conv2d(3, 3),
        nn.Conv2d(5, (7, 8), activation="scaled_tanh"),
        nn.Tanh(),
    ],
}


def network(chain, dtype=np.float64):
    layers = [nn.Conv2d(2, 1, activation="scaled_tanh"), *CHAINS[chain](), nn.Dense(4)]
    net = nn.Sequential(layers, (2, 9, 10), random_state=1, dtype=dtype)
    rng = np.random.default_rng(2)
    for layer in layers:
        if layer.parameters():
            layer.bias = rng.normal(0, 0.3, layer.bias.shape)
            layer.weight = layer.weight * rng.uniform(0.5, 1.5, layer.weight.shape)
    return net


@pytest.mark.parametrize("chain", CHAINS)
def test_numerical_gradient(isa, chain):
    net, rng = network(chain), np.random.default_rng(0)
    batch = rng.standard_normal((17, 2, 9, 10)), rng.integers(0, 4, 17)
    parameters = [array for layer in net.layers for array in layer.parameters()]
    for array, gradient in zip(parameters, net.loss_and_gradients(*batch)[1], strict=True):
        for index in rng.permutation(array.size)[:8]:
            losses = []
            for step in (1e-6, -2e-6, 1e-6):
                array.flat[index] += step
                losses.append(net.loss_and_gradients(*batch)[0])
            assert (losses[0] - losses[1]) / 2e-6 == pytest.approx(gradient.flat[index], abs=1e-8)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("chain", CHAINS)
def test_fused_prediction_equals_the_layers_one_by_one(isa, chain, dtype):
    net, images = network(chain, dtype), np.random.default_rng(0).integers(0, 256, (37, 2, 9, 10), np.uint8)
    *_, expected = net.activations(images).values()
    assert all(len(y) == 0 for y in net.activations(images[:0]).values())
    for batch in (images, images / 255, images.astype(int), images[:1], images[:5] / 255, images[:0]):
        scores = net.decision_function(batch)
        assert scores.dtype == dtype
        np.testing.assert_allclose(scores, expected[: len(batch)], 0, 100 * np.finfo(dtype).eps)


@st.composite
def stages(draw):
    def pair(least, most):
        return draw(st.tuples(st.integers(least, most), st.integers(least, most)))

    groups = draw(st.sampled_from([1, 1, 2]))
    options = {"stride": pair(1, 2), "dilation": pair(1, 2), "padding": (pair(0, 2), pair(0, 2))}
    activation = draw(st.sampled_from([None, "relu", "sigmoid", "scaled_tanh"]))
    filters = draw(st.sampled_from([2, 4, 6, 18, 34]))
    pools = [[], [nn.MaxPool2d(pair(1, 2), pair(1, 2))], [nn.AvgPool2d(pair(1, 2))]]
    convolution = nn.Conv2d(filters, pair(1, 3), groups=groups, activation=activation, **options)
    return [convolution, *pools[draw(st.integers(0, 2))]]


@settings(max_examples=40)
@given(stages(), stages(), st.integers(24, 27), st.sampled_from([np.float32, np.float64]))
def test_a_few_images_through_any_geometry(isa, first, second, width, dtype):
    net = nn.Sequential(first + second, (2, 26, width), margin=1, random_state=0, dtype=dtype)
    rng = np.random.default_rng(0)
    for layer in first[0], second[0]:
        layer.bias = rng.standard_normal(layer.bias.shape)
    images = rng.random((2, 2, 24, width - 2))
    *_, expected = net.activations(images).values()
    np.testing.assert_allclose(
        net.decision_function(images), expected.reshape(2, -1), 0, 100 * np.finfo(dtype).eps
    )


@pytest.mark.parametrize("variant", ["1998", "modern"])
def test_lenet_agrees_with_torch(variant):
    torch = pytest.importorskip("torch")
    functional = torch.nn.functional
    net, rng = nn.lenet5(variant, dtype=np.float64), np.random.default_rng(0)
    images, labels = rng.random((20, 28, 28)), rng.integers(0, 10, 20)
    y, tensors = functional.pad(torch.tensor(images[:, None]), [2] * 4), []
    for layer in net.layers:
        if isinstance(layer, nn.AvgPool2d):
            y = functional.avg_pool2d(y, 2)
            continue
        weight, bias = (torch.tensor(array, requires_grad=True) for array in layer.parameters())
        tensors += weight, bias
        if isinstance(layer, nn.Subsample):
            y = 4 * functional.avg_pool2d(y, 2) * weight[:, None, None] + bias[:, None, None]
        elif isinstance(layer, nn.Dense):
            y = functional.linear(y.flatten(1), weight, bias)
        else:
            mask = 1 if layer.connections is None else torch.tensor(layer.connections[..., None, None])
            y = functional.conv2d(y, weight * mask, bias)
        if layer.name != "output":
            y = 1.7159 * torch.tanh(2 * y / 3) if variant == "1998" else torch.tanh(y)
    expected = functional.cross_entropy(y, torch.tensor(labels))
    expected.backward()
    loss, gradients = net.loss_and_gradients(images, labels)
    assert loss == pytest.approx(expected.item(), abs=1e-12)
    np.testing.assert_allclose(net.predict_proba(images), y.softmax(1).detach(), 0, 1e-12)
    for gradient, tensor in zip(gradients, tensors, strict=True):
        np.testing.assert_allclose(gradient, tensor.grad, 0, 1e-12)


def test_softmax_loss_with_smoothing_and_large_scores():
    loss, gradient = nn.softmax_loss(np.array([[1000.0, 1000 + np.log(3)]]), np.array([1]), smoothing=0.2)
    assert loss == pytest.approx(-0.1 * np.log(0.25) - 0.9 * np.log(0.75))
    np.testing.assert_allclose(gradient, [[0.15, -0.15]])


def test_subsampling_repeats_the_edge_of_an_odd_map():
    net = nn.Sequential([nn.Subsample(name="S")], (3, 3))
    net["S"].weight, net["S"].bias = [2], [1]
    assert net.activations(np.arange(9.0).reshape(1, 3, 3))["S"].tolist() == [[[[17, 29], [53, 65]]]]


def test_stochastic_pooling_draws_in_proportion_and_routes_the_gradient():
    layer, x = nn.StochasticPool2d(2), np.tile([[1.0, 2], [0, 5]], (8000, 1, 1, 1))
    y, saved = layer.forward(x, np.random.default_rng(0))
    dx, _ = layer.backward(np.ones_like(y), saved)
    np.testing.assert_array_equal((dx * x).sum(axis=(2, 3), keepdims=True), y)
    np.testing.assert_allclose(dx.mean(axis=0), x[0] / 8, rtol=0.1)
    assert layer.forward(x[:1])[0].item() == pytest.approx(30 / 8)


def test_dropout_keeps_the_mean():
    y, _ = nn.Dropout(0.2).forward(np.ones((100, 100)), np.random.default_rng(0))
    assert set(y.flat) == {0, 1.25} and y.mean() == pytest.approx(1, abs=0.02)


def test_summary_of_lenet():
    summary = nn.lenet5("1998").summary()
    assert list(summary) == [
        ("C1", (6, 28, 28), 156, 4704, 122304),
        ("S2", (6, 14, 14), 12, 1176, 5880),
        ("C3", (16, 10, 10), 1516, 1600, 151600),
        ("S4", (16, 5, 5), 32, 400, 2000),
        ("C5", (120, 1, 1), 48120, 120, 48120),
        ("F6", (84,), 10164, 84, 10164),
        ("output", (10,), 850, 10, 850),
    ]
    assert str(summary).splitlines()[1].split() == ["C1", "6x28x28", "156", "4,704", "122,304"]
    assert nn.lenet5("modern").summary().parameters == 61706


def test_summary_of_other_networks():
    layers = [
        nn.Conv2d(20, 5),
        nn.ReLU(),
        nn.MaxPool2d(4),
        nn.Subsample(),
        nn.Conv2d(10, 2, stride=2, groups=5),
    ]
    assert list(nn.Sequential(layers, (3, 32, 32)).summary()) == [
        ("conv2d_1", (20, 28, 28), 1520, 15680, 1520 * 784),
        ("relu_1", (20, 28, 28), 0, 0, 0),
        ("maxpool2d_1", (20, 7, 7), 0, 980, 15680),
        ("subsample_1", (20, 4, 4), 40, 320, 1600),
        ("conv2d_2", (10, 2, 2), 170, 40, 680),
    ]


def test_c3_table():
    reads = ["".join(map(str, np.flatnonzero(row))) for row in nn.c3_connections()]
    assert " ".join(reads) == "012 123 234 345 045 015 0123 1234 2345 0345 0145 0125 0134 1245 0235 012345"


@pytest.mark.parametrize(
    ("layers", "message"),
    [
        (lambda: [nn.Conv2d(4, 5), nn.Conv2d(4, 5)], "layer conv2d_2: "),
        (lambda: [nn.Dense(4), nn.Conv2d(4, 1, name="C")], r"layer C: .*shape \(4,\)"),
        (lambda: [nn.Flatten(), nn.Subsample(name="S")], "layer S: "),
        (lambda: [nn.MaxPool2d(9, name="P")], "layer P: "),
        (lambda: [nn.Conv2d(3, 1, groups=3, name="C")], "layer C: .*3 groups"),
        (lambda: [nn.Conv2d(2, 1, connections=[[1, 1], [0, 0]], name="C3")], "layer C3: .*filter 1"),
        (lambda: [nn.Conv2d(2, 1, connections=np.ones((2, 3), bool), name="C3")], "layer C3: .*connections"),
        (lambda: [nn.Tanh()] * 2, "layer tanh_1 appears 2 times"),
        (lambda: [nn.lenet5()["F6"]], "layer F6: it already has"),
    ],
)
def test_layers_that_do_not_fit_are_named(layers, message):
    with pytest.raises(ValueError, match=message):
        nn.Sequential(layers(), (2, 8, 8))


def test_negative_input_to_stochastic_pooling_names_the_layer():
    net = nn.Sequential([nn.Tanh(), nn.StochasticPool2d(name="draw"), nn.Dense(2)], (4, 4))
    images = -np.ones((2, 4, 4))
    for call in (lambda: net.fit(images, [0, 1]), lambda: net.predict(images)):
        with pytest.raises(ValueError, match=r"layer draw: .*negative"):
            call()

import copy
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from threadpoolctl import threadpool_limits

from fastconv import modelfile, nn
from fastconv.nn._images import framed


def weights(net):
    return np.concatenate([array.ravel() for layer in net.layers for array in layer.parameters()])


@pytest.mark.parametrize("optimizer", ["adam", "sgd"])
@pytest.mark.parametrize("variant", ["1998", "modern"])
def test_lenet_learns(bars, variant, optimizer):
    images, labels = bars
    net, seen, held_out = nn.lenet5(variant), [], (images[300:], labels[300:])
    net.fit(
        images[:300], labels[:300], 10, 32, optimizer=optimizer, validation=held_out, progress=seen.append
    )
    assert net.validation_scores_[-1] == net.score(*held_out) > 0.95
    assert len(net.loss_curve_) == 10 and net.loss_curve_[-1] < net.loss_curve_[0]
    assert sum(seen) == 3000
    assert variant == "modern" or not net["C3"].weight[~nn.c3_connections()].any()


def test_two_epochs_of_mnist(data_dir):
    datasets = pytest.importorskip("fastconv.datasets")
    train, test = (
        [
            datasets.read_idx(data_dir / "mnist" / f"{split}-{kind}-ubyte.gz")
            for kind in ("images-idx3", "labels-idx1")
        ]
        for split in ("train", "t10k")
    )
    assert nn.lenet5("1998").fit(*train, epochs=2).score(*test) > 0.98


def test_the_seed_alone_decides_the_network(bars):
    def train(seed, threads):
        layers = [nn.Conv2d(8, 5, activation="relu"), nn.StochasticPool2d(3, 2), nn.Dropout(), nn.Dense(3)]
        with threadpool_limits(threads):
            return weights(nn.Sequential(layers, random_state=seed).fit(*bars, epochs=1, shift=2))

    np.testing.assert_array_equal(train(5, 1), train(5, 3))
    assert not np.allclose(train(5, 1), train(6, 1))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("kind", ["SGD", "Adam"])
def test_optimizers_agree_with_torch(isa, kind, dtype):
    torch = pytest.importorskip("torch")
    start, *gradients = np.random.default_rng(0).standard_normal((9, 5, 7)).astype(dtype)
    value, tensor = start.copy(), torch.tensor(start)
    if kind == "SGD":
        update, peer = nn.SGD(0.1, 0.8).start([value]), torch.optim.SGD([tensor], 0.1, 0.8)
    else:
        update, peer = (
            nn.Adam(0.1, 0.9, 0.3).start([value]),
            torch.optim.AdamW([tensor], 0.1, weight_decay=0.3),
        )
    for gradient in gradients:
        tensor.grad = torch.tensor(gradient)
        peer.step()
        update([gradient], 1.0)
    np.testing.assert_allclose(value, tensor, 0, 100 * np.finfo(dtype).eps)


def test_the_schedule_scales_each_step(bars):
    net, asked = nn.lenet5(), []
    before = weights(net)
    net.fit(*bars, epochs=2, batch_size=200, schedule=lambda done: asked.append(done) or 0.0)
    assert asked == [0.125, 0.375, 0.625, 0.875]
    np.testing.assert_array_equal(weights(net), before)


def test_shifts_move_whole_images_over_black():
    moved = framed(np.arange(1, 9).reshape(2, 1, 2, 2), (1, 4, 4), np.array([[-1, 1], [2, 0]]))
    assert moved[0, 0].tolist() == [[0, 0, 1, 2], [0, 0, 3, 4], [0] * 4, [0] * 4]
    assert moved[1, 0].tolist() == [[0] * 4, [0] * 4, [0] * 4, [0, 5, 6, 0]]


def test_every_form_of_the_same_images_gives_the_same_answer(bars):
    net, images = nn.lenet5().fit(*bars, epochs=1), bars[0][:40]
    expected = nn.softmax(net.activations(images)["output"])
    padded = np.pad(images, ((0, 0), (2, 2), (2, 2)))
    forms = [images, padded, padded / 255, images[:, None], images[..., None], images.tolist()]
    forms += [np.asfortranarray(images), images.astype(">u2") * 257, (images / 255).astype(">f4")]
    for form in forms:
        np.testing.assert_allclose(net.predict_proba(form), expected, atol=1e-5)
        np.testing.assert_allclose(net.predict_proba(form[:1]), expected[:1], atol=1e-5)


def test_threads_can_share_a_network(bars):
    net, images = nn.lenet5(), bars[0]
    with ThreadPoolExecutor(4) as pool:
        scores = np.concatenate(list(pool.map(net.decision_function, images[:, None])))
    np.testing.assert_allclose(scores, net.decision_function(images), atol=1e-5)


def test_string_labels_and_further_training(bars):
    images, labels = bars[0], np.array(["row", "column", "cross"])[bars[1]]
    net = nn.lenet5("modern").fit(images, labels, epochs=4)
    assert net.classes_.tolist() == ["column", "cross", "row"]
    np.testing.assert_allclose(net.predict_proba(images).sum(axis=1), 1, 1e-5)
    net.fit(images[labels == "row"], labels[labels == "row"], epochs=1, optimizer=nn.Adam(1e-5))
    assert net.score(images, labels) > 0.9 and len(net.loss_curve_) == 5
    with pytest.raises(ValueError, match="other classes than 'dot'"):
        net.fit(images[:1], ["dot"])
    with pytest.raises(ValueError, match="cannot match"):
        net.score(*bars)


def test_boolean_labels_and_a_shape_taken_from_the_data(bars):
    net = nn.Sequential([nn.Dense(2)])
    with pytest.raises(ValueError, match="no weights yet"):
        net.predict(bars[0])
    assert net.fit(bars[0], bars[1] == 0, epochs=1).predict(bars[0]).dtype == bool
    assert (net.input_shape, net.image_shape_) == ((1, 28, 28), (28, 28, 1))


def test_predictions_follow_changes_to_the_weights(bars):
    net, images = nn.lenet5(), bars[0][:5]
    before = net.decision_function(images)
    net["output"].bias = np.arange(10)
    np.testing.assert_allclose(net.decision_function(images), before + np.arange(10), atol=1e-5)
    with pytest.raises(ValueError, match="read-only"):
        net["output"].bias[0] = 1
    with pytest.raises(ValueError, match=r"layer F6: its weight has shape \(84, 120\)"):
        net["F6"].weight = np.zeros(120)
    net.fit(*bars, epochs=1)
    np.testing.assert_allclose(net.decision_function(images), net.activations(images)["output"], atol=1e-5)


def test_divergence_names_the_layer_and_undoes_the_epoch(bars):
    net = nn.Sequential([nn.Dense(8, name="hidden"), nn.Dense(3, name="last")], (28, 28), random_state=0)
    before = weights(net)
    with pytest.raises(FloatingPointError, match=r"epoch 1.*layer (hidden|last)"):
        net.fit(*bars, optimizer=nn.SGD(1e12))
    np.testing.assert_array_equal(weights(net), before)
    net["last"].bias = [0, np.nan, 0]
    with pytest.raises(FloatingPointError, match="layer last"):
        net.fit(*bars)


def test_an_image_with_a_nan_is_named(bars):
    images = bars[0] / 255
    images[300, 9, 9] = np.nan
    for call in (lambda: nn.lenet5().fit(images, bars[1]), lambda: nn.lenet5().predict(images)):
        with pytest.raises(ValueError, match=r"image 300 holds a NaN.*layer C1"):
            call()
    with pytest.raises(ValueError, match="image 0 holds a NaN"):
        nn.lenet5().predict(images[300:301])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"images": np.zeros((400, 30, 30))}, r"layer C1 takes .*\(N, 32, 32\) or \(N, 28, 28\)"),
        ({"validation": (np.full((9, 28, 28), 300.0), [0] * 9)}, "divide by 255"),
        ({"images": np.zeros((0, 28, 28)), "labels": []}, "no images"),
        ({"labels": np.zeros(399)}, r"labels must have shape \(400,\)"),
        ({"labels": np.full(400, np.nan)}, "label 0 is NaN"),
        ({"labels": np.arange(400) % 11}, "layer output has 10 outputs, too few for 11"),
        ({"epochs": 0}, "epochs"),
        ({"shift": 32}, "shifted by 32"),
        ({"optimizer": "lbfgs"}, "optimizer"),
        ({"schedule": "fast"}, "schedule"),
        ({"label_smoothing": 1}, "label_smoothing"),
        ({"validation": (np.zeros((3, 28, 28)), [0])}, "labels must have shape"),
    ],
)
def test_bad_arguments_are_refused_before_training(bars, change, message):
    net = nn.lenet5()
    with pytest.raises(ValueError, match=message):
        net.fit(**{"images": bars[0], "labels": bars[1]} | change)
    np.testing.assert_array_equal(weights(net), weights(nn.lenet5()))


def every_layer():
    layers = [
        nn.Conv2d(3, 5, stride=2, padding="valid", connections=[[True]] * 3),
        nn.ScaledTanh(),
        nn.Subsample(),
    ]
    layers += [
        nn.Sigmoid(),
        nn.StochasticPool2d(2, 1),
        nn.MaxPool2d(2, 1),
        nn.AvgPool2d(),
        nn.Tanh(),
        nn.Flatten(),
    ]
    layers += [nn.Dropout(0.1), nn.Dense(6), nn.ReLU(), nn.Dense(3), nn.Activation("scaled_tanh")]
    return nn.Sequential(layers, (28, 28), random_state=0)


@pytest.mark.parametrize("make", [nn.lenet5, every_layer])
def test_copies_predict_and_go_on_training_alike(bars, tmp_path, make):
    images, labels = bars[0], bars[1].astype(str)
    net = make().fit(images, labels, epochs=1)
    expected = net.predict_proba(images)
    modelfile.save(net, tmp_path / "net.npz")
    copies = modelfile.load(tmp_path / "net.npz"), pickle.loads(pickle.dumps(net)), copy.deepcopy(net)
    net.fit(images, labels, epochs=1)
    for other in copies:
        np.testing.assert_array_equal(other.predict_proba(images), expected)
        np.testing.assert_array_equal(weights(other.fit(images, labels, epochs=1)), weights(net))


def test_a_network_saved_in_format_1_opens():
    folder = Path(__file__).parent / "models"
    with np.load(folder / "every_layer_v1_answers.npz") as answers:
        found = modelfile.load(folder / "every_layer_v1.npz").predict_proba(answers["images"])
        np.testing.assert_allclose(found, answers["probabilities"], atol=1e-5)


def test_it_needs_only_numpy():
    code = """
import sys, numpy
from fastconv import nn
nn.lenet5().fit(numpy.zeros((2, 28, 28)), [0, 1], epochs=1).predict(numpy.zeros((2, 28, 28)))
assert not {"scipy", "sklearn", "tqdm", "PIL", "matplotlib"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", code], check=True)

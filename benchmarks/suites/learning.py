"""The two costs of the learning pipeline: a step of the autoencoder, and extracting Coates-Ng features."""

from collections.abc import Iterator
from functools import partial
from typing import Any
from unittest import mock

import numpy as np

from benchmarks.case import Call, Case, Suite, Trial, Way, error_against, installed, ready

PATCHES, VISIBLE, HIDDEN = 100_000, 192, 400
SPARSITY, BETA, DECAY = 0.035, 5.0, 3e-3
STEPS = 3
IMAGES, FILTERS, KERNEL = 32, 1600, 6


def autoencoder_problem() -> tuple[np.ndarray, list[np.ndarray]]:
    rng = np.random.default_rng(0)
    shapes = [(VISIBLE, HIDDEN), HIDDEN, (HIDDEN, VISIBLE), VISIBLE]
    patches = 0.2 * rng.standard_normal((PATCHES, VISIBLE), np.float32)
    return patches, [rng.uniform(-0.1, 0.1, shape) for shape in shapes]


def torch_cost_and_gradient(patches: np.ndarray, parameters: list[np.ndarray]) -> tuple[np.ndarray, ...]:
    import torch

    x = torch.from_numpy(patches)
    w1, b1, w2, b2 = leaves = [torch.tensor(array, dtype=x.dtype, requires_grad=True) for array in parameters]
    hidden = torch.addmm(b1, x, w1).sigmoid_()
    mean = hidden.mean(0)
    divergence = SPARSITY * (SPARSITY / mean).log() + (1 - SPARSITY) * ((1 - SPARSITY) / (1 - mean)).log()
    error = torch.nn.functional.mse_loss(torch.addmm(b2, hidden, w2), x, reduction="sum") / (2 * len(x))
    cost = error + DECAY / 2 * (w1.square().sum() + w2.square().sum()) + BETA * divergence.sum()
    return (cost.detach().numpy(), *(gradient.numpy() for gradient in torch.autograd.grad(cost, leaves)))


def cost_trial(threads: int) -> Trial:
    from fastconv.learn.autoencoder import AutoencoderCost, row_blocks

    patches, parameters = autoencoder_problem()

    def setup() -> Call:
        with row_blocks(PATCHES) as total:  # as in a fit, every step reuses the buffer of activations
            objective = AutoencoderCost(patches, total, HIDDEN, SPARSITY, BETA, DECAY, "linear")

        def cost_and_gradient() -> tuple[Any, ...]:
            with row_blocks(PATCHES) as objective.total:
                cost, gradients = objective(parameters)
            return (cost, *gradients)

        return cost_and_gradient

    ways = {"cost": Way(setup)}
    if not installed("torch"):
        return Trial(ways)
    truth = torch_cost_and_gradient(patches.astype(np.float64), parameters)
    return Trial(
        ways, [("torch", ready(torch_cost_and_gradient, patches, parameters))], error_against(truth), 1e-3
    )


def steps_trial(threads: int) -> Trial:
    """Ours is a whole fit, with input checks and SciPy's updates. torch only evaluates the cost, as often.

    The first line searches take several evaluations each; later steps take one.
    """
    from fastconv.learn import SparseAutoencoder
    from fastconv.learn.autoencoder import AutoencoderCost

    patches, parameters = autoencoder_problem()
    network = SparseAutoencoder(HIDDEN, SPARSITY, BETA, DECAY, max_iter=STEPS, random_state=0)
    with mock.patch.object(
        AutoencoderCost, "__call__", autospec=True, side_effect=AutoencoderCost.__call__
    ) as spy:
        network.fit(patches)
    count = spy.call_count
    spy.reset_mock()  # it holds the activations
    evaluations = ready(lambda: [torch_cost_and_gradient(patches, parameters) for _ in range(count)])
    return Trial({"fit": Way(ready(network.fit, patches))}, [("torch", evaluations)] * installed("torch"))


def torch_features(bank: Any, images: np.ndarray, chunk: int, dtype: str = "float32") -> Call:
    """Patches are normalised once an image; filters go in cache-sized chunks, and pooling is a product."""
    import torch

    weight = np.vstack([bank.weight.reshape(FILTERS, -1).T, bank.bias]).astype(dtype)
    chunks = [part.contiguous() for part in torch.from_numpy(weight).split(chunk, dim=1)]
    side = np.arange(images.shape[1] - KERNEL + 1)
    halves = np.array([np.isin(side, half) / len(half) for half in np.array_split(side, 2)], dtype)
    quadrants, threshold = torch.from_numpy(np.kron(halves, halves)), bank.options["threshold"]

    def features(image: torch.Tensor) -> torch.Tensor:
        patches = (
            (image.to(quadrants.dtype) / 255)
            .unfold(0, KERNEL, 1)
            .unfold(1, KERNEL, 1)
            .flatten(2)
            .flatten(0, 1)
        )
        patches = torch.nn.functional.layer_norm(patches, patches.shape[1:], eps=bank.options["normalize"])
        patches = torch.nn.functional.pad(patches, (0, 1), value=1)
        positive, negative = [], []
        for part in chunks:
            z = patches @ part
            positive.append(quadrants @ z.clamp_min(threshold) - threshold)
            negative.append(-threshold - quadrants @ z.clamp_max_(-threshold))
        return torch.cat(positive + negative, dim=1).flatten()

    return lambda: torch.stack([features(image) for image in torch.from_numpy(images)]).numpy()


def features_trial(threads: int) -> Trial:
    from fastconv.learn import ConvFeatures

    images = np.random.default_rng(0).integers(256, size=(IMAGES, 64, 64, 3), dtype=np.uint8)
    model = ConvFeatures(FILTERS, KERNEL, "patches", pool_grid=2, n_patches=10_000, random_state=0).fit(
        images
    )
    ways = {"ConvFeatures": Way(ready(model.transform, images))}
    if not installed("torch"):
        return Trial(ways)
    peers = [("torch", partial(torch_features, model.bank_, images, chunk)) for chunk in (64, 160, 400)]
    truth = torch_features(model.bank_, images[:2], 400, "float64")()
    return Trial(ways, peers, error_against(truth, slice(2)))


def cases(seed: int) -> Iterator[Case]:
    if installed("sklearn"):
        shape = f"{PATCHES:,} patches, {VISIBLE}-{HIDDEN}-{VISIBLE}"
        yield Case("Autoencoder cost and gradient", cost_trial, shape, target=2.5)
        yield Case(
            f"Autoencoder, {STEPS} L-BFGS steps with their line searches", steps_trial, shape, target=2
        )
        shape = f"{IMAGES}x64x64x3 uint8, {FILTERS} {KERNEL}x{KERNEL}, normalised, split ReLU, quadrants"
        yield Case("Coates-Ng features", features_trial, shape, target=5)


SUITES = [Suite("learning", "The learning pipeline", cases)]

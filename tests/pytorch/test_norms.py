"""The compiled instance and group norm, against torch's in float64."""

import copy

import numpy as np
import pytest

torch = pytest.importorskip("torch")

from torch import nn
from torch_models import one_thread, ready, torch_calls  # noqa: F401

import fastconv as fc
from fastconv.torch import accelerate

ACTIVATIONS = (
    nn.Identity(),
    nn.ReLU(),
    nn.LeakyReLU(-0.3),
    nn.ReLU6(),
    nn.SiLU(),
    nn.GELU(),
    nn.Sigmoid(),
    nn.Tanh(),
)


def channels_last(array, dtype=torch.float32):
    return torch.from_numpy(array).to(dtype).movedim(-1, 1)


def exactly(model, x):
    return copy.deepcopy(model).double()(x.double().contiguous())


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 2e-6), (torch.float64, 1e-10)])
def test_random_norms(isa, dtype, tolerance):
    rng = np.random.default_rng(0)
    for case in range(24):
        groups, members = int(rng.integers(2, 20)), int(rng.integers(1, 5))
        norm = nn.GroupNorm(groups, groups * members, eps=1e-3, affine=case % 3 > 0)
        model = ready(nn.Sequential(norm, ACTIVATIONS[case % len(ACTIVATIONS)])).to(dtype)
        shape = (rng.integers(1, 4), *rng.integers(2, 60, 2), groups * members)
        x = channels_last(rng.normal(rng.choice([0, 1000]), rng.choice([0.1, 30]), shape), dtype)
        fast, before = accelerate(model), x.clone()
        torch.testing.assert_close(fast(x).double(), exactly(model, x), rtol=tolerance, atol=tolerance)
        assert torch.equal(x, before) and "group_norm" not in torch_calls(fast, x)


@pytest.mark.parametrize("value", [1e30, -3e38, np.inf, np.nan])
@pytest.mark.parametrize("place", [0, 20])
def test_an_extreme_value_changes_only_its_group(value, place):
    x = channels_last(np.random.default_rng(0).normal(size=(2, 40, 41, 6)))
    x[1, 2, place, place] = value
    model = nn.GroupNorm(3, 6).eval().requires_grad_(False)
    torch.testing.assert_close(accelerate(model)(x), exactly(model, x).float(), equal_nan=True)


def test_threads_do_not_change_the_result():
    fast = accelerate(ready(nn.GroupNorm(4, 20)))
    x = channels_last(np.random.default_rng(0).normal(size=(2, 70, 71, 20)))
    alone, before = fast(x), fc.get_num_threads()
    torch.set_num_threads(3), fc.set_num_threads(3)
    try:
        assert torch.equal(fast(x), alone)
    finally:
        fc.set_num_threads(before)

"""Infinities, NaNs and no-data values go where exact arithmetic puts them."""

import copy
import math

import pytest

torch = pytest.importorskip("torch")

from torch import nn
from torch.nn import functional
from torch_models import one_thread, ready  # noqa: F401

from fastconv.torch import accelerate

LAYERS = {
    "direct": lambda: nn.Conv2d(1, 6, 3, padding=1),
    "winograd": lambda: nn.Conv2d(32, 32, 3, padding=1),
    "fft": lambda: nn.Conv2d(3, 32, 9, padding=4),
    "transposed": lambda: nn.ConvTranspose2d(8, 8, 3, padding=1),
}


@pytest.mark.parametrize("activation", [nn.SiLU(), nn.GELU()], ids=repr)
def test_smooth_rectifiers_take_their_limits(activation):
    model = nn.Sequential(nn.Conv1d(1, 1, 1, bias=False), activation).eval()
    nn.init.ones_(model[0].weight)
    y = accelerate(model)(torch.tensor([[[-math.inf, -3e38, 3e38, math.inf, math.nan]]]))
    torch.testing.assert_close(y, torch.tensor([[[0, 0, 3e38, math.inf, math.nan]]]), equal_nan=True)


@pytest.mark.parametrize("value", [math.inf, -math.inf, math.nan, -3e38])
@pytest.mark.parametrize("activation", [nn.ReLU(), nn.SiLU(), nn.GELU()], ids=repr)
@pytest.mark.parametrize("kind", LAYERS)
def test_under_max_pooling(kind, activation, value):
    layer = ready(LAYERS[kind]())
    layer.weight /= 4 * layer.weight[0].numel()  # so that no sum overflows, in any order
    model = ready(
        nn.Sequential(nn.Identity(), nn.BatchNorm2d(layer.out_channels), activation, nn.MaxPool2d(2))
    )
    model[0] = layer
    x = torch.randn(1, layer.in_channels, 40, 40, generator=torch.Generator().manual_seed(0))
    x[..., 5:22, 9:30] = x[0, 0, 33, 4] = value
    sums = copy.deepcopy(model[:2]).double()(x.double())
    expected = model[3](activation(sums.clamp(min=-1000)).where(sums < 1000, sums))
    peaks = functional.max_pool2d(x.abs().nan_to_num(0, 0).amax(1, True), layer.kernel_size, 1, layer.padding)
    actual, finite = accelerate(model)(x).double(), expected.isfinite()
    torch.testing.assert_close(actual[~finite], expected[~finite], equal_nan=True)
    assert ((actual - expected).abs() <= 1e-4 * (1 + model[3](peaks)))[finite].all()

"""Small models, and comparisons of accelerated ones with their originals."""

import pytest
import torch
from torch import nn

from fastconv.torch import accelerate


@pytest.fixture(autouse=True)
def one_thread():
    """On a busy machine, torch's threads wait for each other far longer than these small layers take."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


def Net(forward, **attributes):
    model = type("Net", (nn.Module,), {"forward": forward})()
    for name, value in attributes.items():
        setattr(model, name, value)
    return model


def conv():
    return nn.Conv2d(4, 4, 3, padding=1)


def ready(model):
    """In evaluation mode, with seeded weights, and norms that do something."""
    generator = torch.Generator().manual_seed(0)
    for name, tensor in model.requires_grad_(False).state_dict().items():
        if tensor.is_floating_point():
            tensor.uniform_(0.5 if name.endswith("var") else -1, 1, generator=generator)
    return model.eval()


def assert_same(actual, expected):
    if isinstance(expected, torch.Tensor) and expected.numel() and expected.is_floating_point():
        torch.testing.assert_close(actual, expected, rtol=0, atol=1e-4 * float(expected.detach().abs().max()))
    elif isinstance(expected, (list, tuple, dict)):
        assert type(actual) is type(expected) and len(actual) == len(expected)
        for key in expected if isinstance(expected, dict) else range(len(expected)):
            assert_same(actual[key], expected[key])
    else:
        torch.testing.assert_close(actual, expected)


def torch_calls(model, x):
    """The names of the torch functions that a call uses."""
    names = set()

    class Watch(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            names.add(function.__name__)
            return function(*args, **kwargs or {})

    with Watch():
        model(x)
    return names


def check(model, x):
    """Accelerate a model, which must then agree with the original and leave torch no convolution."""
    fast = accelerate(ready(model))
    assert_same(fast(x), model(x))
    assert not [name for name in torch_calls(fast, x) if name.startswith("conv")]
    return fast

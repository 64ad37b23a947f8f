"""Steps write the parts of a `cat` straight into its result, where nothing can tell."""

import pytest

torch = pytest.importorskip("torch")

from torch import nn
from torch.nn import functional
from torch_models import Net, assert_same, check, conv, one_thread, ready, torch_calls  # noqa: F401

from fastconv.torch import accelerate


def net(forward):
    layers = {"a": conv(), "b": conv(), "norm": nn.GroupNorm(2, 4), "up": nn.ConvTranspose2d(4, 4, 2, 2)}
    return Net(forward, last=nn.Conv2d(8, 3, 1), **layers)


def u_net(self, x):
    skip = self.norm(self.a(x)).relu()
    return self.last(torch.cat([self.up(self.b(functional.max_pool2d(skip, 2))), skip], 1))


def resized(self, x):
    skip = self.a(x)
    low = self.b(functional.avg_pool2d(skip, 2))
    return self.last(torch.cat([skip, functional.interpolate(low, scale_factor=2)], dim=1))


@pytest.mark.parametrize(("forward", "copies"), [(u_net, False), (resized, True)])
def test_parts_are_written_in_place(forward, copies):
    fast = check(model := net(forward), x := torch.randn(2, 4, 10, 12))
    assert {"cat", "copy_"} & torch_calls(fast, x) == ({"copy_"} if copies else set())
    first = fast(x)
    assert_same([fast(-x[:1, :, 2:]), first], [model(-x[:1, :, 2:]), model(x)])
    with pytest.raises(RuntimeError, match="Sizes of tensors must match"):
        fast(x[..., 1:])


def changes_the_whole(self, x):
    y = self.a(x)
    return self.last(torch.cat([y, self.b(x)], 1).relu_()) + y[:, :3]


def changes_a_part_through_a_view(self, x):
    y = self.a(x)
    rows = y[:, :, 1:]
    joined = torch.cat([y, self.b(x)], 1)
    rows.mul_(2)
    return self.last(joined)


def joins_twice(self, x):
    y, z = self.a(x), self.b(x)
    return self.last(torch.cat([y, z], 1).neg_()) * self.last(torch.cat([z, y], 1))


@pytest.mark.parametrize(
    "forward",
    [
        changes_the_whole,
        changes_a_part_through_a_view,
        joins_twice,
        lambda self, x: self.last(torch.cat([y := self.a(x), y], 1)),
        lambda self, x: self.last(torch.cat([self.a(x) + x.mean((2, 3), keepdim=True), self.b(x)], 1)),
        lambda self, x: torch.cat([self.a(x), self.b(x)], 1).view(2, -1),
    ],
)
def test_parts_that_must_stay_apart(forward):
    check(net(forward), torch.randn(2, 4, 6, 7))


def test_a_part_with_other_channels_than_expected():
    def forward(self, x):
        return self.last(torch.cat([self.narrow(x), functional.pad(self.a(x), (0, 0, 0, 0, 1, 1))], 1))

    model = ready(Net(forward, a=conv(), narrow=nn.Conv2d(4, 2, 1), last=nn.Conv2d(8, 3, 1)))
    assert_same(accelerate(model)(x := torch.randn(2, 4, 6, 7)), model(x))

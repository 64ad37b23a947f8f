"""What fastconv.torch fuses, and that the results are torch's."""

import copy
import re

import pytest

torch = pytest.importorskip("torch")

from torch import nn
from torch.nn import functional
from torch_models import Net, assert_same, check, conv, one_thread, ready, torch_calls  # noqa: F401

from fastconv.torch import accelerate

ACTIVATIONS = {
    "relu": nn.ReLU(inplace=True),
    "leaky_relu": nn.LeakyReLU(0.2),
    "relu6": nn.ReLU6(),
    "silu": nn.SiLU(),
    "gelu": nn.GELU(),
    "sigmoid": nn.Sigmoid(),
    "tanh": nn.Tanh(),
}


def layer(kind, axes):
    return getattr(nn, f"{kind}{axes}d")


@pytest.mark.parametrize("axes", [1, 2, 3])
@pytest.mark.parametrize(
    ("activation", "pool"), list(zip(ACTIVATIONS, ["Max", "Avg", "Max"] * 2 + ["Max"], strict=True))
)
def test_a_layer_becomes_one_step(axes, activation, pool):
    parts = layer("BatchNorm", axes)(6), nn.Dropout(), ACTIVATIONS[activation], layer(f"{pool}Pool", axes)(2)
    fast = check(
        nn.Sequential(layer("Conv", axes)(4, 6, 3, padding=1), *parts), 9 * torch.randn(2, 4, *[9] * axes)
    )
    assert f"0: fastconv conv{axes}d + batch_norm + {activation} + {pool.lower()}_pool{axes}d\n" in repr(fast)


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.Conv2d(4, 6, (2, 3), (2, 1), (0, 2), (1, 2), groups=2, bias=False),
        lambda: nn.Conv2d(4, 6, 3, padding="same", dilation=2),
        lambda: nn.Conv2d(4, 6, 3, 2, (1, 2), padding_mode="reflect"),
        lambda: nn.Conv2d(4, 6, 4, padding="same", padding_mode="circular"),
        lambda: nn.Conv2d(4, 6, 3, padding=1, padding_mode="replicate"),
        lambda: nn.Sequential(nn.ZeroPad2d((0, 1, 2, 3)), nn.Conv2d(4, 6, 3, 2)),
        lambda: nn.Sequential(nn.ConstantPad2d(1, 5.0), nn.Conv2d(4, 6, 3)),
        lambda: nn.ConvTranspose2d(4, 6, 2, 2),
        lambda: nn.ConvTranspose2d(4, 6, (3, 4), (2, 3), 1, (1, 2), groups=2, dilation=(2, 1)),
        lambda: nn.utils.parametrizations.weight_norm(nn.Conv2d(4, 6, 3)),
    ],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_options_of_convolutions(make, dtype):
    model = nn.Sequential(make(), nn.BatchNorm2d(6), nn.LeakyReLU()).to(dtype)
    assert " + batch_norm + leaky_relu" in repr(check(model, torch.randn(2, 4, 11, 13, dtype=dtype)))


@pytest.mark.parametrize(
    "last",
    [
        nn.GELU("tanh"),
        nn.Hardtanh(),
        nn.BatchNorm2d(4, track_running_stats=False),
        nn.BatchNorm2d(4, affine=False),
        nn.InstanceNorm2d(4, track_running_stats=True),
        nn.MaxPool2d(3, 2, 1),
        nn.MaxPool2d(2, ceil_mode=True),
        nn.MaxPool2d(2, dilation=2),
        nn.MaxPool2d(2, return_indices=True),
        nn.MaxPool3d(2),
        nn.AvgPool2d(2, divisor_override=3),
        nn.AvgPool2d(3, 2, 1, count_include_pad=False),
    ],
    ids=repr,
)
def test_near_misses_keep_their_options(last):
    check(nn.Sequential(conv(), last), 9 * torch.randn(2, 4, 9, 11))


@pytest.mark.parametrize("padding_mode", ["zeros", "reflect"])
def test_many_channels_under_a_stride(padding_mode):
    model = nn.Conv2d(128, 32, 3, 2, 1, padding_mode=padding_mode)
    check(model, torch.randn(2, 128, 9, 11).to(memory_format=torch.channels_last))


def residual_block(self, x):
    y = self.norm(self.b(self.a(x).relu()))
    y += self.c(x) if self.projects else x
    return functional.relu(y)


@pytest.mark.parametrize("projects", [False, True])
def test_residuals_are_fused_at_any_size(projects):
    model = Net(residual_block, a=conv(), b=conv(), c=conv(), norm=nn.BatchNorm2d(4), projects=projects)
    fast = check(model, torch.randn(2, 4, 9, 11))
    assert ("c: fastconv conv2d + add + relu" if projects else "batch_norm + add + relu") in repr(fast)
    for shape in (1, 4, 30, 5), (3, 4, 1, 1), (0, 4, 5, 5):
        assert_same(fast(x := torch.randn(shape)), model(x))


@pytest.mark.parametrize(
    "forward",
    [
        lambda self, x: (self.a(x) + x.mean((2, 3), keepdim=True)).relu(),
        lambda self, x: (x.size(1) + self.a(x)).relu(),
        lambda self, x: torch.add(self.a(x), x, alpha=2),
        lambda self, x: x.double() + self.a(x),
        lambda self, x: x.repeat(2, 1, 1, 1) + self.a(x),
    ],
)
def test_sums_that_are_not_residuals(forward):
    check(Net(forward, a=conv()), torch.randn(1, 4, 6, 7))


@pytest.mark.parametrize("shape", [(2, 4, 33, 37, 41), (70, 4, 5, 6, 7)])
@pytest.mark.parametrize(("activation", "offset"), [("leaky_relu", 50), ("gelu", 0)])
@pytest.mark.parametrize(
    "norm", [nn.InstanceNorm3d(6, affine=True), nn.InstanceNorm3d(6), nn.GroupNorm(2, 6)], ids=repr
)
def test_norms_are_accurate_far_from_zero(norm, activation, offset, shape):
    model = ready(nn.Sequential(nn.Conv3d(4, 6, 2), norm, ACTIVATIONS[activation], nn.Conv3d(6, 2, 1)))
    model[0].bias += offset
    fast, x = accelerate(model), torch.randn(shape)
    assert not {"instance_norm", "group_norm"} & torch_calls(fast, x)
    assert_same(fast(x), copy.deepcopy(model).double()(x.double()).float())


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("axes", [1, 2])
@pytest.mark.parametrize("returned", [False, True])
def test_norms_in_either_layout(activation, axes, returned):
    Conv = layer("Conv", axes)
    parts = Conv(4, 6, 3), layer("InstanceNorm", axes)(6, affine=True), ACTIVATIONS[activation]
    model, x = nn.Sequential(*parts, *[Conv(6, 2, 3)] * (not returned)), torch.randn(2, 4, *[19] * axes)
    assert "instance_norm" not in torch_calls(check(model, x), x)


@pytest.mark.parametrize(
    "forward",
    [
        lambda self, x: self.a(functional.pad(x, (3, 0, 0, 0), "reflect")),
        lambda self, x: self.a(functional.pad(x, (0, 0, 0, 5), "circular")),
        lambda self, x: functional.conv2d(x, self.a.weight, stride=2, padding="same"),
        lambda self, x: functional.max_pool2d(self.a(x), 3, 1, 2),
        lambda self, x: functional.avg_pool2d(self.a(x), 3, 1, (0, 2)),
    ],
)
def test_padding_that_torch_refuses_is_refused(forward):
    model, x = ready(Net(forward, a=nn.Conv2d(4, 4, 1))), torch.randn(2, 4, 4, 3)
    with pytest.raises(RuntimeError) as torchs:
        model(x)
    with pytest.raises(RuntimeError, match=re.escape(str(torchs.value))):
        accelerate(model)(x)


@pytest.mark.parametrize(("mode", "padding"), [("reflect", 2), ("circular", 3), ("replicate", 7)])
def test_the_widest_padding_that_torch_takes(mode, padding):
    check(nn.Conv2d(4, 4, 3, padding=padding, padding_mode=mode), torch.randn(2, 4, 4, 3))


@pytest.mark.parametrize("axes", [1, 2, 3])
def test_the_mean_of_whole_maps(axes):
    model = nn.Sequential(layer("Conv", axes)(4, 6, 2), layer("AdaptiveAvgPool", axes)(1))
    fast = check(model, x := torch.randn(2, 4, *[5] * axes))
    assert f"adaptive_avg_pool{axes}d" not in torch_calls(fast, x) and fast(x).is_contiguous()


@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_large_classifier_for_a_few_images(bias, dtype):
    model = nn.Sequential(conv(), nn.Flatten(), nn.Linear(4 * 11 * 13, 501, bias)).to(dtype)
    fast = check(model, torch.randn(1, 4, 11, 13, dtype=dtype))
    assert "2: fastconv linear" in repr(fast)
    for images in 0, 3, 17:
        assert_same(y := fast(x := torch.randn(images, 4, 11, 13, dtype=dtype)), model(x))
        assert y.is_contiguous() and ("linear" in torch_calls(fast, x)) == (images != 3)


@pytest.mark.parametrize("spoiled", [None, "weight", "input"])
def test_a_huge_classifier_skips_zeros_unless_they_meet_an_infinity(spoiled):
    model = nn.Sequential(conv(), nn.ReLU(), nn.Flatten(), nn.Linear(4 * 40 * 41, 330)).eval()
    model[0].bias.data.zero_()
    x = torch.randn(1, 4, 40, 41)
    if spoiled == "weight":
        model[3].weight.data[-1, int(model[:3](x).argmin())] = torch.inf
    elif spoiled:
        x[0, 0, 5, 5] = torch.nan
    fast = accelerate(model)
    torch.testing.assert_close(fast(x), model(x), equal_nan=True)
    assert ("embedding_bag" in torch_calls(fast, x)) == (spoiled != "weight")
    torch.testing.assert_close(fast(0 * x), model(0 * x), equal_nan=True)


def test_deep_filters_are_not_kept_in_their_largest_form():
    model, x = nn.Sequential(nn.Conv2d(256, 256, 3, padding=1)).eval(), torch.randn(1, 256, 14, 14)
    (bank,) = check(model, x)._model.forward.program.steps[0]._layers.values()
    plan, _ = bank.plan(tuple(x.shape), x.numpy().dtype)
    assert plan.method.algorithm == "winograd" and plan.method.filter_bytes < 3 * model[0].weight.nbytes


def test_a_norm_leaves_an_input_that_is_read_again():
    def forward(self, x):
        y = self.a(x)
        return self.b(torch.cat([self.norm(y), y], dim=1))

    check(Net(forward, a=conv(), norm=nn.GroupNorm(2, 4), b=nn.Conv2d(8, 4, 2)), torch.randn(1, 4, 130, 131))


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
def test_results_have_the_layout_that_torch_gives(memory_format):
    model, x = nn.Sequential(conv(), nn.Hardswish(), conv(), nn.ELU()), torch.randn(2, 4, 6, 7)
    x = x.to(memory_format=memory_format)
    assert check(model, x)(x).stride() == model(x).stride()


@pytest.mark.parametrize(
    "forward",
    [
        lambda self, x: self.a(x.contiguous()),
        lambda self, x: self.a(self.a(x.transpose(1, 3).contiguous().transpose(1, 3).mT).relu()),
        lambda self, x: self.a(self.a(x.movedim(1, -1).contiguous().permute(0, 3, 1, 2)).relu()),
        lambda self, x: self.dilated(self.a(x)),
        lambda self, x: self.a(x) + self.a(x.mean((2, 3), keepdim=True)),
        lambda self, x: self.a(self.a(x).softmax(1)),
        lambda self, x: x.contiguous() + self.a(x),
        lambda self, x: self.norm(self.a(x)),
        lambda self, x: self.line(x.flatten(2)),
        lambda self, x: functional.avg_pool2d(x.mT, 3, 1),
    ],
)
def test_layouts_that_change_on_the_way(forward):
    layers = {"dilated": nn.Conv2d(4, 4, 3, padding=4, dilation=4), "line": nn.Conv1d(4, 4, 2)}
    fast = accelerate(model := ready(Net(forward, a=conv(), norm=nn.InstanceNorm2d(4), **layers)))
    for x in torch.randn(2, 4, 6, 7), torch.randn(2, 6, 7, 4).permute(0, 3, 1, 2):
        assert_same(fast(x), model(x))
        assert fast(x).stride() == model(x).stride()


def test_views_work():
    def forward(self, x):
        y = self.a(self.a(x)) * 2
        images, channels, _, _ = y.shape
        y.view(images, channels, -1)[:, 0] = 0
        return {"flat": y.view(y.size(0), -1), "rest": [y, None]}

    fast = check(Net(forward, a=conv()), torch.randn(2, 4, 6, 7))
    assert repr(fast).count("fastconv conv2d") == 2


def test_a_norm_that_divides_by_zero_is_not_folded():
    model = ready(nn.Sequential(conv(), nn.BatchNorm2d(4)))
    model[1].running_var[0] = -model[1].eps
    assert "batch_norm" not in repr(accelerate(model))


def test_an_image_without_a_batch():
    model = ready(
        nn.Sequential(nn.Conv1d(4, 6, 1), nn.BatchNorm1d(6))
    )  # the norm takes the length for channels
    assert_same(accelerate(model)(x := torch.randn(4, 6)), model(x))

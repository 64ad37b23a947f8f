"""Well-known networks in plain PyTorch. The ResNets name their weights as timm and torchvision do."""

from itertools import pairwise

import torch
from torch import nn


def unit(
    inputs: int, outputs: int, kernel: int, stride: int = 1, groups: int = 1, *after: nn.Module
) -> nn.Module:
    convolution = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, groups=groups, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), *after)


class Residual(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int, bottleneck: bool) -> None:
        super().__init__()
        self.outputs = 4 * width if bottleneck else width
        basic = [(inputs, width, 3, stride), (width, width, 3)]
        layers = (
            [(inputs, width, 1), (width, width, 3, stride), (width, 4 * width, 1)] if bottleneck else basic
        )
        self.depth = len(layers)
        for number, layer in enumerate(layers, 1):
            for name, module in zip(("conv", "bn"), unit(*layer), strict=True):
                self.add_module(f"{name}{number}", module)
        self.downsample = nn.Identity() if inputs == self.outputs else unit(inputs, self.outputs, 1, stride)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        y = self.bn2(self.conv2(self.bn1(self.conv1(x)).relu_()))
        if self.depth == 3:
            y = self.bn3(self.conv3(y.relu_()))
        y += self.downsample(x)
        return y.relu_()


class ResNet(nn.Module):
    def __init__(self, depths: tuple[int, ...] = (2, 2, 2, 2), bottleneck: bool = False) -> None:
        super().__init__()
        self.conv1, self.bn1 = unit(3, channels := 64, 7, 2)
        self.maxpool, self.avgpool = nn.MaxPool2d(3, 2, 1), nn.AdaptiveAvgPool2d(1)
        for stage, depth in enumerate(depths):
            self.add_module(f"layer{stage + 1}", layer := nn.Sequential())
            for index in range(depth):
                layer.append(Residual(channels, 64 << stage, 2 if stage and not index else 1, bottleneck))
                channels = layer[-1].outputs
        self.fc = nn.Linear(channels, 1000)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = self.maxpool(self.bn1(self.conv1(x)).relu_())
        return self.fc(self.avgpool(self.layer4(self.layer3(self.layer2(self.layer1(x))))).flatten(1))


def vgg11() -> nn.Module:
    layers: list[nn.Module] = []
    for number, channels in enumerate(pairwise((3, 64, 128, 256, 256, 512, 512, 512, 512))):
        layers += [nn.Conv2d(*channels, 3, padding=1), nn.ReLU(inplace=True)]
        layers += [nn.MaxPool2d(2)] * (number in (0, 1, 3, 5, 7))
    head = nn.Linear(512 * 49, 4096), nn.ReLU(), nn.Linear(4096, 4096), nn.ReLU(), nn.Linear(4096, 1000)
    return nn.Sequential(*layers, nn.Flatten(), *head)


class InvertedResidual(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int, growth: int) -> None:
        super().__init__()
        wide, self.adds = inputs * growth, stride == 1 and inputs == outputs
        widen = [unit(inputs, wide, 1, 1, 1, nn.ReLU6(inplace=True))] * (growth > 1)
        self.body = nn.Sequential(
            *widen, unit(wide, wide, 3, stride, wide, nn.ReLU6(inplace=True)), unit(wide, outputs, 1)
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + self.body(x) if self.adds else self.body(x)


def mobilenet_v2() -> nn.Module:
    layers, channels = [unit(3, 32, 3, 2, 1, nn.ReLU6(inplace=True)), InvertedResidual(32, 16, 1, 1)], 16
    for outputs, repeats, stride in (24, 2, 2), (32, 3, 2), (64, 4, 2), (96, 3, 1), (160, 3, 2), (320, 1, 1):
        for index in range(repeats):
            layers.append(InvertedResidual(channels, outputs, 1 if index else stride, 6))
            channels = outputs
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(1280, 1000)
    return nn.Sequential(*layers, unit(320, 1280, 1, 1, 1, nn.ReLU6(inplace=True)), *head)


class UNet(nn.Module):
    """In 2-D, with batch norm and max pooling. In 3-D, with instance norm, leaky ReLU and strides."""

    def __init__(self, axes: int, widths: tuple[int, ...]) -> None:
        super().__init__()
        conv, up = (nn.Conv2d, nn.ConvTranspose2d) if axes == 2 else (nn.Conv3d, nn.ConvTranspose3d)

        def layer(inputs: int, outputs: int, stride: int = 1) -> list[nn.Module]:
            if axes == 2:
                return [nn.MaxPool2d(2)] * (stride - 1) + [
                    unit(inputs, outputs, 3, 1, 1, nn.ReLU(inplace=True))
                ]
            return [
                conv(inputs, outputs, 3, stride, 1),
                nn.InstanceNorm3d(outputs, affine=True),
                nn.LeakyReLU(inplace=True),
            ]

        def block(inputs: int, outputs: int, stride: int = 1) -> nn.Module:
            return nn.Sequential(*layer(inputs, outputs, stride), *layer(outputs, outputs))

        self.down = nn.ModuleList([block(1, widths[0])] + [block(*pair, 2) for pair in pairwise(widths)])
        self.up = nn.ModuleList(up(*pair, 2, 2) for pair in pairwise(widths[::-1]))
        self.merge = nn.ModuleList(block(2 * width, width) for width in widths[-2::-1])
        self.head = conv(widths[0], 3, 1)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        skips = []
        for block in self.down:
            skips.append(x := block(x))
        skips.pop()
        for up, merge in zip(self.up, self.merge, strict=True):
            x = merge(torch.cat([up(x), skips.pop()], 1))
        return self.head(x)


def initialised(model: nn.Module) -> nn.Module:
    """With weights that keep the signal's size from layer to layer, as trained ones do."""
    for module in model.modules():
        if isinstance(module, (nn.Conv2d, nn.Conv3d)):
            nn.init.kaiming_normal_(module.weight)
    return model.eval()


MODELS = {
    "ResNet-18": ResNet,
    "VGG-11": vgg11,
    "ResNet-50": lambda: ResNet((3, 4, 6, 3), bottleneck=True),
    "MobileNetV2": mobilenet_v2,
    "2-D U-Net": lambda: UNet(2, (32, 64, 128, 256, 512)),
    "3-D U-Net": lambda: UNet(3, (32, 64, 128, 256)),
}

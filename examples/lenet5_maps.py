"""Trains LeNet-5 on MNIST for a moment, then draws what each layer makes of one digit."""

import argparse

import numpy as np
from matplotlib.figure import Figure

from fastconv import datasets, nn


def draw(net: nn.Sequential, image: np.ndarray) -> Figure:
    """One row for each layer: its maps side by side, or a strip of its neurons."""
    outputs = {name: y[0] for name, y in net.activations(image[None]).items()}
    rows = {"input": image.reshape(1, *image.shape[:2]), **dict(list(outputs.items())[:-1])}
    figure = Figure(figsize=(12, 9), layout="constrained")
    heights = [max(2, y[0].size ** 0.25) for y in rows.values()]
    *panels, answer = figure.subfigures(len(rows) + 1, height_ratios=[*heights, 4])
    for panel, (name, y) in zip(panels, rows.items(), strict=True):
        panel.suptitle(f"{name}: {' x '.join(map(str, y.shape))}", x=0.005, ha="left")
        maps, limit = y if y[0].size > 1 else y.reshape(1, 1, -1), float(np.abs(y).max())
        colours = {"cmap": "gray"} if name == "input" else {"cmap": "RdBu_r", "vmin": -limit, "vmax": limit}
        for axes, values in zip(panel.subplots(1, len(maps), squeeze=False)[0], maps, strict=True):
            axes.imshow(values, aspect="equal" if y[0].size > 1 else "auto", **colours)
            axes.set(xticks=[], yticks=[])
    answer.suptitle("probability of each class", x=0.005, ha="left")
    answer.subplots().bar(net.classes_.astype(str), net.predict_proba(image[None])[0])
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="?", help="a folder with MNIST's four files; downloaded by default")
    parser.add_argument("--digit", type=int, default=0, help="which test image to draw")
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("-o", "--output", default="lenet5_maps.png")
    options = parser.parse_args()

    train, test = (
        datasets.load(options.data, split) if options.data else datasets.fetch_mnist(split)
        for split in ("train", "test")
    )
    net = nn.lenet5("1998").fit(train.images, train.labels, options.epochs, progress=True)
    print(net.summary())
    print(f"test accuracy: {net.score(test.images, test.labels):.2%}")
    draw(net, test.images[options.digit]).savefig(options.output)
    print(f"wrote {options.output}")


if __name__ == "__main__":
    main()

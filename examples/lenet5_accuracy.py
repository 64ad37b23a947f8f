"""Trains LeNet-5 on MNIST from several seeds, and prints each one's error.

With --validate it trains on 50,000 of the training images and scores the other 10,000, which is how to
compare settings without looking at the test set.
"""

import argparse
import time

import numpy as np

from fastconv import datasets, nn


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="?", help="a folder with MNIST's four files; downloaded by default")
    parser.add_argument("--variant", default="1998", choices=["1998", "modern"])
    parser.add_argument("--epochs", type=int, default=20)
    parser.add_argument("--shift", type=int, default=0, help="the largest random shift, in pixels")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--validate", action="store_true")
    options = parser.parse_args()

    def read(split: str) -> tuple[np.ndarray, np.ndarray]:
        data = datasets.load(options.data, split) if options.data else datasets.fetch_mnist(split)
        return np.asarray(data.images), data.labels

    images, labels = read("train")
    if options.validate:
        train, held_out = (images[:-10_000], labels[:-10_000]), (images[-10_000:], labels[-10_000:])
    else:
        train, held_out = (images, labels), read("test")

    errors = []
    for seed in options.seeds:
        start = time.perf_counter()
        net = nn.lenet5(options.variant, seed).fit(*train, options.epochs, shift=options.shift, progress=True)
        errors.append(100 * (1 - net.score(*held_out)))
        print(f"seed {seed}: {errors[-1]:.2f} % in {time.perf_counter() - start:.0f} s", flush=True)
    print(f"mean {'validation' if options.validate else 'test'} error: {np.mean(errors):.2f} %")


if __name__ == "__main__":
    main()

"""The UFLDL convolution and pooling exercise: four STL-10 classes, trained filters and a softmax.

    python examples/stl10.py DATA STL10Features.mat

DATA is a folder with the exercise's stlTrainSubset.mat and stlTestSubset.mat, the official STL-10 binaries,
or train_*.npz and test_*.npz with class_names.txt. The published accuracy is 80.4 %.
"""

import argparse
import time

import numpy as np

from fastconv import FilterBank, datasets, ufldl
from fastconv.learn import SoftmaxClassifier

CLASSES = ("airplane", "car", "cat", "dog")
PATCH_DIM, POOL_DIM, IMAGE_SHAPE = 8, 19, (64, 64, 3)


def read(folder: str, split: str) -> datasets.Dataset:
    data = datasets.load(folder, split)
    if data.class_names:  # the exercise's own files hold only these four, numbered
        data = data.select(CLASSES)
    return data.resized(IMAGE_SHAPE)


def extract(bank: FilterBank, data: datasets.Dataset) -> np.ndarray:
    features = []
    for _, batch in data.batches():
        pixels = batch / np.float32(255) if batch.dtype == np.uint8 else batch.astype(np.float32)
        features.append(bank(pixels.transpose(0, 3, 1, 2)).reshape(len(batch), -1))
    return np.concatenate(features)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("data", metavar="DATA")
    parser.add_argument("features", metavar="FEATURES")
    args = parser.parse_args()

    train, test = read(args.data, "train"), read(args.data, "test")
    bank = ufldl.filter_bank(PATCH_DIM, *ufldl.load_features(args.features), pool_dim=POOL_DIM)
    plan = bank.explain((len(train), 3, 64, 64))
    print(f"Algorithm: {plan.algorithm} ({plan.isa})")

    started = time.perf_counter()
    train_features, test_features = extract(bank, train), extract(bank, test)
    print(f"Convolved and pooled {len(train) + len(test):,} images in {time.perf_counter() - started:.1f} s")

    started = time.perf_counter()
    softmax = SoftmaxClassifier(weight_decay=1e-4, max_iter=200, fit_intercept=False)
    softmax.fit(train_features, train.labels)
    print(f"Trained the softmax to a cost of {softmax.loss_:.5f} in {time.perf_counter() - started:.1f} s")
    print(f"Accuracy: {100 * softmax.score(test_features, test.labels):.2f} %")


if __name__ == "__main__":
    main()

"""Small synthetic image sets that a working pipeline classifies almost perfectly."""

import numpy as np
from PIL import Image

DIRECTIONS = {"across": (1, 0), "down": (0, 1), "rising": (1, 1), "falling": (1, -1)}


def stripes(count, shape=(20, 20, 3), classes=("across", "down"), seed=0):
    """Noisy uint8 stripes of random phase, labelled by their direction."""
    rng = np.random.default_rng(seed)
    labels = np.resize(classes, count)
    rows, columns = np.indices(shape[:2])
    waves = [
        np.sin(DIRECTIONS[label][0] * rows + DIRECTIONS[label][1] * columns + rng.uniform(0, 7))
        for label in labels
    ]
    images = 128 + 70 * np.reshape(waves, (count, *shape[:2], *[1] * (len(shape) - 2)))
    return (images + rng.normal(0, 15, (count, *shape))).clip(0, 255).astype(np.uint8), labels


def write_folder(folder, images, labels):
    paths = [folder / label / f"{index:03}.png" for index, label in enumerate(labels)]
    for path, image in zip(paths, images, strict=True):
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(path)
    return paths


def idx_bytes(array):
    return (
        bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes() + array.astype("u1").tobytes()
    )

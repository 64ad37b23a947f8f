"""Small synthetic image sets that a working pipeline classifies almost perfectly."""

import numpy as np
import tifffile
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


def write_geotiff(path, pixels, no_data=None, **options):
    """An (H, W, bands) tile with a map's tags, its bands in planes of their own unless `options` differ."""
    tags = [(33550, "d", 3, (10.0, 10.0, 0.0)), (34735, "H", 4, (1, 1, 0, 0))]
    tags += [] if no_data is None else [(42113, "s", 0, str(no_data))]
    options = {"photometric": "minisblack", "planarconfig": "separate", "metadata": None} | options
    if pixels.shape[2] == 1:
        pixels, options["planarconfig"] = pixels[..., 0], None
    elif options["planarconfig"] == "separate":
        pixels = np.moveaxis(pixels, 2, 0)
    tifffile.imwrite(path, pixels, software="", extratags=tags + options.pop("extratags", []), **options)

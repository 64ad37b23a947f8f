import numpy as np
import pytest


@pytest.fixture(scope="session")
def bars():
    """Noisy 28x28 uint8 images of a bar: across (0), down (1), or both (2)."""
    rng = np.random.default_rng(0)
    labels = rng.integers(0, 3, 400)
    images = rng.integers(0, 60, (400, 28, 28), np.uint8)
    for image, label, (row, column) in zip(images, labels, rng.integers(8, 18, (400, 2)), strict=True):
        if label != 1:
            image[row : row + 2, 4:24] = 255
        if label != 0:
            image[4:24, column : column + 2] = 255
    return images, labels

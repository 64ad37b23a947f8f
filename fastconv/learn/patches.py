"""Random patches of images."""

from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from sklearn.utils import check_random_state

from fastconv._io.pixel_scale import PixelScale
from fastconv.learn._base import Seed, check_count
from fastconv.learn._blocks import slices
from fastconv.learn._images import ScaledImages, as_images, batch_size, layout_advice


def kernel_shape(kernel_size: int | tuple[int, int], X: Any, layout: str) -> tuple[int, int]:
    """`kernel_size` as a pair, checked against the images."""
    sides = np.ravel(np.array(kernel_size, dtype=object))
    if len(sides) not in (1, 2):
        raise ValueError(f"kernel_size must be an integer or a pair, got {kernel_size!r}")
    for side in sides:
        check_count(kernel_size=side)
    height, width, channels = as_images(X, layout)[1]
    if sides[0] > height or sides[-1] > width:
        hint = f"; {layout_advice(layout)}" if channels > min(height, width) else ""
        raise ValueError(
            f"a {sides[0]}x{sides[-1]} kernel does not fit {height}x{width} images "
            f"(shape {tuple(X.shape)}, read as {layout}){hint}"
        )
    return int(sides[0]), int(sides[-1])


def sample_patches(
    images: Any,
    kernel_size: int | tuple[int, int],
    n_patches: int,
    *,
    layout: str = "NHWC",
    random_state: Seed = None,
) -> np.ndarray:
    """Draw patches uniformly, with replacement, reading only the images that they fall in.

    Returns float32 (n_patches, channels * height * width) in random order, each row ordered like a flattened
    filter: channel, row, column. uint8 and uint16 images are scaled to [0, 1].
    """
    check_count(n_patches=n_patches)
    X, (height, width, channels) = as_images(images, layout)
    if X.shape[0] == 0 or channels == 0:
        raise ValueError(f"there are no images to sample: the shape is {tuple(X.shape)}")
    kernel = kernel_shape(kernel_size, X, layout)
    rng = check_random_state(random_state)
    image = rng.randint(X.shape[0], size=n_patches)
    top = rng.randint(height - kernel[0] + 1, size=n_patches)
    left = rng.randint(width - kernel[1] + 1, size=n_patches)

    scaled = X if isinstance(X, ScaledImages) else ScaledImages(X, layout, PixelScale.by_type(), check=False)
    used, position = np.unique(image, return_inverse=True)
    patches = np.empty((n_patches, channels, *kernel), np.float32)
    for part in slices(len(used), batch_size(X)):
        batch = scaled[used[part]]
        windows = sliding_window_view(np.moveaxis(batch, layout.index("C"), 1), kernel, axis=(2, 3))
        mine = np.flatnonzero((position >= part.start) & (position < part.stop))
        patches[mine] = windows[position[mine] - part.start, :, top[mine], left[mine]]
    return patches.reshape(n_patches, -1)


def normalize_patches(patches: np.ndarray, eps: float) -> None:
    """In place, what the kernels' `normalize=eps` does to each patch."""
    patches -= patches.mean(axis=1, keepdims=True)
    variance = np.einsum("ij,ij->i", patches, patches) / patches.shape[1] + eps
    patches /= np.sqrt(np.where(variance > 0, variance, 1))[:, None]

"""Data that is not evenly scaled, in any shape. The last `spatial` axes are the picture."""

import numpy as np


def _distances(rng, shape, spatial):
    grid = np.indices(shape[-spatial:], float)
    return np.sqrt(
        sum((axis - rng.uniform(0, n)) ** 2 for axis, n in zip(grid, shape[-spatial:], strict=True))
    )


def _region(rng, shape, spatial):
    return np.broadcast_to(
        _distances(rng, shape, spatial) < rng.uniform(0.2, 0.6) * max(shape[-spatial:]), shape
    )


def stars(rng, shape, spatial):
    sky = 1 + 0.1 * rng.random(shape)
    for _ in range(3):
        r = _distances(rng, shape, spatial) / rng.uniform(0.7, 3)
        sky += 10 ** rng.uniform(3, 12) * (np.exp(-(r**2) / 2) + 1e-3 * (1 + r**2) ** -3)
    return sky


def decay(rng, shape, spatial):
    reach = _distances(rng, shape, spatial)
    return rng.standard_normal(shape) * np.exp(-reach / (reach.max() + 1) * rng.uniform(10, 60))


def tails(rng, shape, spatial):
    reach = _distances(rng, shape, spatial)
    return np.broadcast_to(np.exp(-((reach / (reach.max() + 1)) ** 2) * 60), shape)


def mask(rng, shape, spatial):
    return (rng.random(shape) < 0.003) + 1.0 * _region(rng, shape, spatial)


def silence(rng, shape, spatial):
    return rng.standard_normal(shape) * np.where(_region(rng, shape, spatial), 1, 1e-9)


def no_data(rng, shape, spatial):
    return np.where(
        _region(rng, shape, spatial), rng.choice([-9999, -999999, -1e9, -1e30]), rng.random(shape)
    )


def black_border(rng, shape, spatial):
    return rng.integers(0, 256, shape) / 255 * _region(rng, shape, spatial)


def steps(rng, shape, spatial):
    """Full amplitude, at which a transform errs most, just above every size of step that it might bear."""
    return rng.choice([-1, 1], shape) * np.where(_region(rng, shape, spatial), 2.0 ** -rng.integers(3, 18), 1)


def offset(rng, shape, spatial):
    return (6.371e6 + 0.1 * rng.standard_normal(shape)) * (rng.random(shape) > 0.01)


def extreme(rng, shape, spatial):
    return rng.standard_normal(shape) * np.where(
        _region(rng, shape, spatial), 1e33, rng.choice([1e-30, 1e31])
    )


def not_finite(rng, shape, spatial):
    x = np.where(
        _region(rng, shape, spatial), rng.choice([np.nan, np.inf, -np.inf]), stars(rng, shape, spatial)
    )
    x.flat[rng.integers(x.size, size=3)] = np.nan, np.inf, -np.inf
    return x


KINDS = [stars, decay, tails, mask, silence, no_data, black_border, steps, offset, extreme, not_finite]

"""Ways to turn whitened patches into filters without labels. Each filter is a row of unit length."""

import numpy as np
from scipy.sparse import csr_array

from fastconv._io.progress import progress_bar
from fastconv.learn._blocks import block_sums


def _unit_rows(rows: np.ndarray) -> np.ndarray:
    lengths = np.linalg.norm(rows, axis=1, keepdims=True)
    return rows / np.where(lengths > 0, lengths, 1)


def gaussian_filters(patches: np.ndarray, n_filters: int, rng: np.random.RandomState) -> np.ndarray:
    return _unit_rows(rng.standard_normal((n_filters, patches.shape[1])))


def patch_filters(patches: np.ndarray, n_filters: int, rng: np.random.RandomState) -> np.ndarray:
    # Blank background would otherwise give many copies of one filter.
    candidates = np.unique(patches[: 20 * n_filters], axis=0)
    return _unit_rows(candidates[rng.choice(len(candidates), n_filters, replace=len(candidates) < n_filters)])


def spherical_kmeans(
    patches: np.ndarray, n_filters: int, rng: np.random.RandomState, rounds: int
) -> tuple[np.ndarray, list[float]]:
    """Coates and Ng's k-means: a patch is a multiple, of either sign, of one filter.

    Also returns the mean squared residual going into each round.
    """
    filters = gaussian_filters(patches, n_filters, rng).astype(patches.dtype)
    energy, curve = np.einsum("ij,ij->", patches, patches, dtype=np.float64), []

    def terms(rows: slice) -> list[np.ndarray]:
        block = patches[rows]
        responses, columns = block @ filters.T, np.arange(len(block))
        nearest = np.abs(responses).argmax(axis=1)
        code = responses[columns, nearest]
        return [code @ code, csr_array((code, (nearest, columns)), (n_filters, len(block))) @ block]

    with block_sums(len(patches)) as total, progress_bar("k-means", rounds, "round") as advance:
        for _ in range(rounds):
            explained, pull = total(terms)
            curve.append(float(energy - explained) / len(patches))
            # Adding the old filter damps the step, and keeps a filter that won no patch.
            filters = _unit_rows(filters + pull).astype(patches.dtype)
            advance(1)
    return filters, curve

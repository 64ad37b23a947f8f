"""Instance and group norm, which keep their input's layout."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from fastconv._core import machine

_WIDENING = 32  # pixels that are treated as one row, since torch's loops are slow over short rows

# With channels last, torch's group norm adds up raw squares one by one. Beyond these limits it would drift.
_MOST_PIXELS, _MOST_DEVIATIONS = 4096, 2


class Norm(NamedTuple):
    groups: int | None  # None is one for each channel
    weight: torch.Tensor | None
    bias: torch.Tensor | None
    eps: float


def _widened(piece: torch.Tensor) -> torch.Tensor:
    images, pixels, _ = piece.shape
    return piece if pixels % _WIDENING else piece.view(images, pixels // _WIDENING, -1)


def _sums(x: torch.Tensor) -> torch.Tensor:
    """Over the pixels, as (images, 1, channels) in float64."""
    whole = x.shape[1] // _WIDENING * _WIDENING
    columns = [_widened(x[:, :whole]).sum(1).view(len(x), _WIDENING, -1)] if whole else []
    return torch.cat([*columns, x[:, whole:]], 1).sum(1, keepdim=True, dtype=torch.float64)


def _group_means(sums: torch.Tensor, pixels: int, groups: int | None) -> torch.Tensor:
    grouped = sums.view(len(sums), groups or sums.shape[2], -1)
    return (grouped.mean(2, keepdim=True) / pixels).expand_as(grouped).reshape(sums.shape)


def _repeated(values: torch.Tensor, like: torch.Tensor) -> dict[int, torch.Tensor]:
    """One value a channel, for rows of either width."""
    values = values.to(like.dtype)
    return {row.shape[2]: row for row in (values, values.repeat(1, 1, _WIDENING))}


def as_group_norm(x: torch.Tensor, norm: Norm) -> torch.Tensor | None:
    """By torch's kernel, which is several times quicker than its instance norm. None if it would drift."""
    images, channels, pixels = len(x), x.shape[1], math.prod(x.shape[2:])
    groups = norm.groups or channels
    if x.is_contiguous():
        return torch.group_norm(x, groups, norm.weight, norm.bias, norm.eps)
    if pixels > _MOST_PIXELS:
        return None
    maps = x.movedim(1, -1).view(images, pixels, 1, channels).movedim(-1, 1)
    out, mean, scale = torch.native_group_norm(
        maps, norm.weight, norm.bias, images, channels, pixels, groups, norm.eps
    )
    if not (mean * scale).abs().max() <= _MOST_DEVIATIONS:
        return None
    return out.movedim(1, -1).view(images, *x.shape[2:], channels).movedim(-1, 1)


def normalize(x: torch.Tensor, out: torch.Tensor, norm: Norm, activation: Callable[[Any], Any]) -> None:
    """In pieces that stay in the cache. `activation` works in place.

    `x` and `out` are dense (images, pixels, channels), and may be one tensor.
    """
    _, pixels, channels = x.shape
    room = torch.get_num_threads() * machine.active.l2_bytes // (3 * x.element_size() * channels)
    rows = max(room // _WIDENING, 1) * _WIDENING
    together = max(rows // pixels, 1)
    for source, target in zip(x.split(together), out.split(together), strict=True):
        pieces = [_widened(piece) for piece in source.split(rows, 1)]
        mean = _group_means(_sums(source), pixels, norm.groups)

        # Squares are taken about the mean, so that a large offset costs no accuracy.
        centre, squares = _repeated(mean, x), torch.zeros_like(source[:, :rows])
        full = _widened(squares)
        for piece in pieces:
            total = full if piece.shape == full.shape else _widened(squares[:, : pixels % rows])
            centred = piece - centre[piece.shape[2]]
            total.addcmul_(centred, centred)

        scale = (_group_means(_sums(squares), pixels, norm.groups) + norm.eps).rsqrt()
        scale = scale if norm.weight is None else scale * norm.weight
        scales, shifts = (
            _repeated(scale, x),
            _repeated((0 if norm.bias is None else norm.bias) - mean * scale, x),
        )
        for piece, result in zip(pieces, target.split(rows, 1), strict=True):
            width = piece.shape[2]
            activation(torch.addcmul(shifts[width], piece, scales[width], out=_widened(result)))

"""Instance and group norm with channels last, in pieces that stay in the cache."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from fastconv._core import machine

_WIDENING = 32  # pixels that are treated as one row, since torch's loops are slow over short rows


class Norm(NamedTuple):
    groups: int | None  # None is one for each channel
    weight: torch.Tensor | None
    bias: torch.Tensor | None
    eps: float


def _widened(piece: torch.Tensor) -> torch.Tensor:
    images, pixels, _ = piece.shape
    return piece if pixels % _WIDENING else piece.view(images, pixels // _WIDENING, -1)


def _across(values: torch.Tensor, piece: torch.Tensor) -> torch.Tensor:
    """(images, 1, channels) values, repeated for the width of a widened piece."""
    return values[..., : piece.shape[2]]


def normalize(x: torch.Tensor, out: torch.Tensor, norm: Norm, activation: Callable[[Any], Any]) -> None:
    """Both are dense (images, pixels, channels), and may be one tensor. `activation` works in place."""
    _, pixels, channels = x.shape
    room = torch.get_num_threads() * machine.active.l2_bytes // (3 * x.element_size() * channels)
    rows = max(room // _WIDENING, 1) * _WIDENING
    together = max(rows // pixels, 1)
    for source, target in zip(x.split(together), out.split(together), strict=True):
        pieces = list(map(_widened, source.split(rows, 1)))
        scale, shift = _affine(pieces, channels, norm)
        for piece, result in zip(pieces, map(_widened, target.split(rows, 1)), strict=True):
            activation(torch.addcmul(_across(shift, piece), piece, _across(scale, piece), out=result))


def _affine(pieces: list[torch.Tensor], channels: int, norm: Norm) -> tuple[torch.Tensor, ...]:
    """Each column of each piece is centred on its own mean, so a large offset costs no accuracy."""
    images, groups = len(pieces[0]), norm.groups or channels
    means, squares, counts = [], [], []
    for piece in pieces:
        means.append(piece.mean(1, keepdim=True))
        centred = piece - means[-1]
        squares.append(centred.mul_(centred).sum(1, keepdim=True))
        counts += [piece.shape[1]] * (piece.shape[2] // channels)
    by_group = images, -1, groups, channels // groups
    mean, square = (torch.cat(parts, 2).double().view(by_group) for parts in (means, squares))
    count = torch.tensor(counts, dtype=torch.float64).view(-1, 1, 1)
    total = sum(counts) * (channels // groups)
    centre = (mean * count).sum((1, 3), keepdim=True) / total
    variance = (square + count * (mean - centre).square()).sum((1, 3), keepdim=True) / total
    scale = (variance + norm.eps).rsqrt().expand(images, 1, groups, channels // groups)
    scale = scale if norm.weight is None else scale * norm.weight.view(groups, -1)
    shift = -centre * scale if norm.bias is None else norm.bias.view(groups, -1) - centre * scale
    both = torch.stack([scale, shift]).to(pieces[0].dtype).view(2, images, 1, channels)
    return both.repeat(1, 1, 1, _WIDENING).unbind()

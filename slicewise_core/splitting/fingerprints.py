"""Thumbnails of slices, and the measures by which two of them are compared."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from slicewise_core.data.loading import pixels_key
from slicewise_core.data.options import STANDARD_SIZE
from slicewise_core.data.slices import SliceSet
from slicewise_core.ops.head import head_mask

SIDE = 32
_ROWS_PER_BLOCK = 256
_NEARLY_WHITE = 235
_FEWEST_CELLS = 16
_FLIPS = ((), (1,), (2,), (1, 2))


def fingerprints(slices: SliceSet, device: torch.device) -> np.ndarray:
    """Return each slice's 32 × 32 thumbnail, as (N, 1024) uint8."""
    prints = np.empty((len(slices), SIDE * SIDE), dtype=np.uint8)
    first, cache = slices.channel(), slices.cache
    keys = [pixels_key(key, SIDE, "fingerprint") for key in first.table["key"]]
    known = cache.get_many(keys) if cache else {}
    is_known = np.array([key in known for key in keys], bool)
    for row in np.flatnonzero(is_known):
        prints[row] = np.frombuffer(known[keys[row]], np.uint8)
    new = np.flatnonzero(~is_known)
    # This is the size that models read, so nothing is decoded just for this.
    for batch in first.subset(new).batches():
        pixels = torch.tensor(batch.pixels, device=device).float()
        small = functional.avg_pool2d(pixels, STANDARD_SIZE // SIDE)
        prints[new[batch.rows]] = small.round().flatten(1).to(torch.uint8).cpu().numpy()
    if cache:
        cache.put_many({keys[row]: prints[row].tobytes() for row in new})
    return prints


def foreground(prints: np.ndarray) -> np.ndarray:
    """Mark the cells that are clearly brighter than their thumbnail's darkest."""
    low, high = prints.min(axis=1, keepdims=True), prints.max(axis=1, keepdims=True)
    return prints - low > np.maximum((high - low) // 8, 4)


def is_blank(prints: np.ndarray) -> np.ndarray:
    """Tell which slices show too little for a likeness to say anything about the patient."""
    blocks = np.array_split(prints, len(prints) // _ROWS_PER_BLOCK + 1)
    return np.concatenate([_is_blank(block) for block in blocks])


def _is_blank(prints: np.ndarray) -> np.ndarray:
    images = prints.reshape(-1, SIDE, SIDE).astype(np.int16)
    edges = sum((np.abs(np.diff(images, 2, axis)) > 2).mean(axis=(1, 2)) for axis in (1, 2))
    return (foreground(prints).mean(axis=1) < 0.08) | (edges < 0.05)


def unit_length(images: Tensor, eps: float = 1e-12) -> Tensor:
    """Scale each of (N, H, W) images to a norm of 1."""
    return images / torch.linalg.vector_norm(images, dim=(1, 2), keepdim=True).clamp(min=eps)


def textures(prints: Tensor) -> Tensor:
    """Turn (N, 1024) fingerprints into (N, 32, 32) unit vectors of their fine detail.

    Dividing by the local contrast discounts brightness, and the scalp, which all heads share.
    """
    result = prints.new_empty(len(prints), SIDE, SIDE, dtype=torch.float32)
    for block, out in zip(
        prints.split(_ROWS_PER_BLOCK), result.split(_ROWS_PER_BLOCK), strict=True
    ):
        detail = _detail(_standardise(block))
        evened = detail / (_blur(detail.square(), 2).sqrt() + 0.1)
        out.copy_(unit_length(evened))
    return result


def silhouettes(prints: np.ndarray, device: torch.device) -> Tensor:
    """Return (N, 32, 32) masks of the foreground and of all that it encloses."""
    bright = torch.tensor(foreground(prints), device=device).view(-1, 1, SIDE, SIDE)
    return head_mask(bright, threshold=0)[:, 0]


def interior(heads: Tensor) -> Tensor:
    """Turn silhouettes into weights that are 1 deep inside and fade to 0 at the outline."""
    framed = functional.pad(heads[:, 1:-1, 1:-1].float(), (1, 1, 1, 1))
    return _blur(framed, 2).mul_(2).sub_(1).clamp_(min=0).square_()


def agree(first: Tensor, second: Tensor, levels: Sequence[float]) -> Tensor:
    """Tell whether (N, 1024) pairs correlate above each level in most places; (levels, N).

    Flips and brightness are set aside. Editing an image changes few places, or all of them very
    little; moving to the next slice changes most of them.
    """
    detail_a, detail_b = _detail(_standardise(first)), _detail(_standardise(second))
    fits = [(detail_a * detail_b.flip(axes)).sum(dim=(1, 2)) for axes in _FLIPS]
    best = torch.stack(fits).argmax(dim=0)[:, None, None]
    a, b = first.view(-1, SIDE, SIDE), second.view(-1, SIDE, SIDE)
    b = torch.where(best % 2 == 1, b.flip(1), b)
    b = torch.where(best >= 2, b.flip(2), b)

    unclipped = (torch.maximum(a, b) < _NEARLY_WHITE).float()
    a, b = _standardise(a.flatten(1)), _standardise(b.flatten(1))
    is_clear = _blur(unclipped, 1) > 0.95
    one_way, other_way = (
        _correlate_locally(_match_brightness(source, target, unclipped), target, is_clear, levels)
        for source, target in ((a, b), (b, a))
    )
    return one_way | other_way


def _correlate_locally(a: Tensor, b: Tensor, where: Tensor, levels: Sequence[float]) -> Tensor:
    a, b = _detail(a), _detail(b)
    energy_a, energy_b = _blur(a * a, 1), _blur(b * b, 1)
    textured = where & (torch.minimum(energy_a, energy_b) > 0.04**2)
    correlation = torch.where(textured, _blur(a * b, 1) * (energy_a * energy_b).rsqrt(), 0)
    majority = (textured.sum(dim=(1, 2)) / 2).clamp(min=_FEWEST_CELLS)
    return torch.stack([(correlation > level).sum(dim=(1, 2)) > majority for level in levels])


def _match_brightness(source: Tensor, target: Tensor, mask: Tensor) -> Tensor:
    """Within `mask`, apply the cubic tone curve that brings `source` closest to `target`."""
    # Orthogonal polynomials, since raw powers are ill-conditioned in float32.
    basis = [unit_length(mask)]
    for _ in range(3):
        term = basis[-1] * source
        for earlier in basis[-2:]:
            term = term - _project(term, earlier)
        basis.append(unit_length(term, eps=1e-3))
    return sum((_project(target, term) for term in basis), start=(1 - mask) * target)


def _project(images: Tensor, unit: Tensor) -> Tensor:
    return unit * (images * unit).sum(dim=(1, 2), keepdim=True)


def _standardise(prints: Tensor) -> Tensor:
    centred = prints.float() - prints.float().mean(dim=1, keepdim=True)
    return (SIDE * functional.normalize(centred, dim=1)).view(-1, SIDE, SIDE)


def _detail(images: Tensor) -> Tensor:
    return images - _blur(images, 1)


def _blur(images: Tensor, sigma: float) -> Tensor:
    position = torch.arange(SIDE, device=images.device, dtype=images.dtype)
    exponent = -0.5 * ((position[:, None] - position) / sigma).square()
    # Far weights are cut to zero because subnormal numbers are very slow on a CPU.
    kernel = exponent.masked_fill(exponent < -8, -torch.inf).softmax(dim=1)
    return kernel @ images @ kernel.T

"""Vectors in which slices of one patient lie close, learned from the set itself without labels."""

from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from slicewise_core.ops.head import crop_to_box, head_box
from slicewise_core.ops.moments import histogram
from slicewise_core.ops.per_device import in_pieces
from slicewise_core.ops.pooling import grid_means
from slicewise_core.ops.wavelet import dwt2
from slicewise_core.splitting.matching.nearest import nearest_outside
from slicewise_core.splitting.matching.volumes import edge_directions

_PIECE = 2**19  # Pixels that a CPU thread takes at once.
_HEAD_SIDE = 64
_TONE_STEP = 48
_MOST_DIMENSIONS = 256
_VIEW_DIMENSIONS, _MOST_PEERS = 8, 40
_SHRINKAGE = 0.2


def describe(blocks: Iterable[np.ndarray], device: torch.device) -> Tensor:
    """Return standardised (N, D) measurements of blocks of (B, 1, 224, 224) uint8 slices."""
    with torch.autocast(device.type, enabled=False):
        batches = (torch.tensor(block, device=device) for block in blocks)
        measured = [in_pieces(_measure, batch, _PIECE) for batch in batches]
    kinds = []
    for parts in zip(*measured, strict=True):
        kind = torch.cat(parts).flatten(1)
        scaled = ((kind - kind.mean(dim=0)) / (kind.std(dim=0) + 1e-4)).clamp_(-6, 6)
        kinds.append(scaled / kind.shape[1] ** 0.35)  # so that the widest kind does not decide
    return torch.cat(kinds, dim=1)


def embed(measurements: Tensor, groups: Tensor) -> Tensor:
    """Return unit vectors that keep what is particular to a head.

    Args:
        measurements: (N, D), from `describe`.
        groups: (N,) numbers from 0, equal for slices that are known to be one patient's.
    """
    with torch.autocast(measurements.device.type, enabled=False):
        particular = measurements - _typical_of_view(measurements, groups)
        components, variances = _principal_components(particular, _dimensions(groups))
        vectors = functional.normalize(components / (variances + 1e-6).sqrt(), dim=1)

        # Whatever changes from slice to slice within a group says little about the patient.
        sums = torch.zeros_like(vectors).index_add_(0, groups, vectors)
        change = vectors - sums[groups] / groups.bincount()[groups, None]
        spread, axes = torch.linalg.eigh(change.T @ change)
        weights = (spread / (spread.mean() + 1e-6) + _SHRINKAGE).rsqrt()
        return functional.normalize(vectors @ axes * weights, dim=1)


def _dimensions(groups: Tensor) -> int:
    """Choose how many components to whiten: the more, the fewer slices seem alike.

    A small set in which hardly a slice has a neighbour is likely to hold one slice per patient,
    so it gets more.
    """
    accompanied = float((groups.bincount()[groups] > 1).float().mean())
    rows_per_dimension = min(max(8 * accompanied, 1.5), 4)
    return min(_MOST_DIMENSIONS, int(len(groups) / rows_per_dimension))


def _measure(slices: Tensor) -> list[Tensor]:
    """Edges in the frame and in the head's box, tones by place and overall, grain, and the box."""
    box = head_box(slices)
    cropped = crop_to_box(slices, box, 2 * _HEAD_SIDE)
    head, frame = grid_means(cropped.float(), _HEAD_SIDE), grid_means(slices.float(), 56)
    tones = torch.arange(0, 5 * _TONE_STEP, _TONE_STEP, device=slices.device).view(-1, 1, 1)
    bands = [band for level in dwt2(slices, levels=3)[1] for band in level]
    edges = box[:, 0].float()
    return [
        grid_means(edge_directions(frame.sqrt(), 0.05), 14),
        grid_means(edge_directions(head.sqrt(), 0.05), 8),
        grid_means((1 - (head - tones).abs() / _TONE_STEP).clamp(min=0), 8).sqrt(),
        histogram(cropped >> 2, 64).float().sqrt(),
        torch.cat([grid_means(band.abs().mul_(2).add_(1).log_(), 4) for band in bands], dim=1),
        torch.cat([edges, edges[:, 1::2] - edges[:, ::2]], dim=1),
    ]


def _typical_of_view(measurements: Tensor, groups: Tensor) -> Tensor:
    """Average each slice's peers: other groups' slices of about the same plane and level.

    With that taken away, look-alikes no longer follow the view, nor the class that goes with it.
    """
    view = _principal_components(measurements, _VIEW_DIMENSIONS)[0]
    # On a large sphere, the nearest by dot product are the nearest by distance.
    radius = 4 * view.norm(dim=1).max() + 1e-6
    lifted = functional.normalize(functional.pad(view / radius, (0, 1), value=1), dim=1)
    likeness, peers = nearest_outside(lifted, groups, min(_MOST_PEERS, len(view) // 10 + 1))
    weights = functional.normalize(likeness.isfinite().float(), p=1, dim=1)
    return functional.embedding_bag(peers, measurements, per_sample_weights=weights, mode="sum")


def _principal_components(rows: Tensor, count: int) -> tuple[Tensor, Tensor]:
    centred = rows - rows.mean(dim=0)
    variances, axes = torch.linalg.eigh(centred.T @ centred / len(rows))
    return centred @ axes[:, -count:], variances[-count:].clamp(min=0)

"""Cutting training patches, on the batch's device."""

import torch
from torch import Tensor

_NEAR_LESION = 0.8


def random_patches(images: Tensor, masks: Tensor, side: int) -> tuple[Tensor, Tensor]:
    """Cut the same square from each image and its mask: as a rule, one that has the lesion in it.

    Args:
        images: (B, C, H, W).
        masks: (B, K, H, W), which are 0 outside the lesion.
        side: The square's side, at most H and W.
    """
    count, _, height, width = images.shape
    if (side, side) == (height, width):
        return images, masks
    device, marked = images.device, masks.amax(1) > 0
    is_aimed = marked.any(2).any(1) & (torch.rand(count, device=device) < _NEAR_LESION)
    lines = []
    for profile, length in ((marked.sum(2), height), (marked.sum(1), width)):
        point, shift = torch.rand(2, count, device=device)
        mass = profile.cumsum(1)
        on_lesion = (mass <= (point * mass[:, -1])[:, None]).sum(1) + (shift - 0.5) * side * 2 / 3
        centre = on_lesion.where(is_aimed, (0.25 + point / 2) * length)
        start = (centre - side / 2).round().clamp(0, length - side).long()
        lines.append(start[:, None] + torch.arange(side, device=device))
    pixels = (lines[0][:, :, None] * width + lines[1][:, None]).view(count, 1, -1)

    def cut(planes: Tensor) -> Tensor:
        return (
            planes.flatten(2)
            .gather(2, pixels.expand(-1, planes.shape[1], -1))
            .unflatten(2, (side, side))
        )

    return cut(images), cut(masks)

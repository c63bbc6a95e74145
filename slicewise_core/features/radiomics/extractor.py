"""The radiomics extractors, for slices and for volumes."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise

import pandas as pd
import torch
from torch import Tensor

from slicewise_core.data.options import View
from slicewise_core.data.slices import SliceSet
from slicewise_core.errors import SlicewiseError
from slicewise_core.features.base import Extractor
from slicewise_core.features.radiomics import names
from slicewise_core.features.radiomics import position as placing
from slicewise_core.features.radiomics.bins import check_bins
from slicewise_core.features.radiomics.images import Filter
from slicewise_core.features.radiomics.measurement import Measurement
from slicewise_core.features.radiomics.resampling import resample_region
from slicewise_core.ops.checks import check_batch
from slicewise_core.ops.components import label_components
from slicewise_core.ops.denoise import DENOISERS, DenoiserName
from slicewise_core.ops.morphology import dilate
from slicewise_core.segmentation.saved import SavedSegmenter
from slicewise_core.segmentation.solidity import SoliditySegmenter

MAX_RING = 64


class _RegionExtractor(Extractor):
    """Measures what a trained U-Net finds; else the user's mask; else what a threshold finds."""

    bytes_per_pixel = 48  # Buckets have a fixed size; this is for the denoiser and the segmenter.

    def __init__(
        self, measure: Measurement, segmenter: SoliditySegmenter | None, unet: str | None
    ) -> None:
        super().__init__()
        if segmenter and unet:
            raise SlicewiseError("Give segmenter or unet, not both: the U-Net finds every region.")
        self.measure, self.segmenter = measure, segmenter or SoliditySegmenter()
        self.unet = SavedSegmenter(unet) if unet else None
        self.feature_names = list(measure.names)

    def load_initial_weights(self) -> None:
        if self.unet:
            self.unet.opened()

    def with_masks(self, slices: SliceSet, device: torch.device) -> SliceSet:
        return self.unet.with_masks(slices, device) if self.unet else slices

    def check_features(self, features: Tensor, table: pd.DataFrame) -> None:
        if self.view.raw:
            ends = (f"original_firstorder_{end}" for end in ("Minimum", "Maximum"))
            low, high = (features[:, self.feature_names.index(name)].numpy() for name in ends)
            check_bins(table.assign(low=low, high=high), self.measure.bin_width)


class Radiomics(_RegionExtractor):
    """Shape, first-order and texture features of a slice's region, as PyRadiomics defines them.

    Slices keep their own size. The defaults give 474 features.

    Args:
        raw: Use the file's own values, as PyRadiomics does, and not the common 0–255 scale.
        bin_width: The width of a grey level. A region may span at most 1,024 levels.
        wavelet: The wavelet of the stationary transform.
        levels: Wavelet levels. The first adds 372 features, and each further one 279.
        filters: Further images to measure. Each adds 93 features.
        denoiser: A filter for the slices, applied before they are segmented and measured.
        denoiser_setting: The median's size (3), the cut-off of `ideal` and `butterworth` as a
            share of the Nyquist frequency (0.5), or the levels of `wavelet` (3).
        segmenter: Finds the region in slices that come with no mask.
        millimetres: Measure by the file's spacing, as PyRadiomics does, and not in pixels.
        rings: The outer radii, in pixels, of rings around the region. Each adds 93 features.
        position: Add five features of the region's place in the head.
        unet: The checkpoint of a `unet`, whose outlines are then measured in place of any masks.
    """

    def __init__(
        self,
        raw: bool = False,
        bin_width: float = 25.0,
        wavelet: str = "coif1",
        levels: int = 1,
        filters: Sequence[Filter] = (),
        denoiser: DenoiserName | None = None,
        denoiser_setting: float | None = None,
        segmenter: SoliditySegmenter | None = None,
        millimetres: bool = False,  # Configs and checkpoints of 0.1.0 lack it, and mean pixels.
        rings: Sequence[int] = (),
        position: bool = False,
        unet: str | None = None,
    ) -> None:
        super().__init__(Measurement(2, bin_width, wavelet, levels, filters), segmenter, unet)
        if not all(isinstance(radius, int) and 0 < radius <= MAX_RING for radius in rings):
            raise SlicewiseError(f"rings must be whole numbers from 1 to {MAX_RING}, not {rings}.")
        self.denoise = _checked_denoiser(denoiser, denoiser_setting)
        self.rings, self.position = sorted(set(rings)), position
        self.measure_ring = Measurement(2, bin_width, wavelet, levels=0, filters=())
        self.view = View(size=None, raw=raw, masks=True, spacing=millimetres)
        self.feature_names += [f"ring{r}_{name}" for r in self.rings for name in names.PER_IMAGE]
        self.feature_names += placing.NAMES if position else []

    @torch.no_grad()
    def forward(
        self, slices: Tensor, masks: Tensor | None = None, spacing: Tensor | None = None
    ) -> Tensor:
        check_batch(slices)
        if masks is None and self.unet:
            masks = self.unet(slices)
        if self.denoise is not None:
            slices = self.denoise(slices)
        if masks is None:
            masks = self.segmenter(slices)
        slices, masks, spacing = _one_channel(slices, masks, spacing)
        blocks = [self.measure(slices, masks, spacing)]
        if self.rings:
            blocks += self._ring_features(slices, masks, spacing)
        if self.position:
            blocks.append(placing.position_features(slices, masks))
        return torch.cat(blocks, 1)

    def _ring_features(self, slices: Tensor, masks: Tensor, spacing: Tensor) -> list[Tensor]:
        """All rings go in one batch, since each measurement waits for the device."""
        discs, count = [masks, *(dilate(masks, radius) for radius in self.rings)], len(self.rings)
        rings = torch.cat([outer & ~inner for inner, outer in pairwise(discs)])
        features = self.measure_ring(slices.repeat(count, 1, 1), rings, spacing.repeat(count, 1))
        return list(features[:, len(names.SHAPE[2]) :].tensor_split(count))


class Radiomics3D(_RegionExtractor):
    """PyRadiomics' features of a volume's region, in millimetres. The defaults give 851.

    Args:
        raw: Use the file's own values and order of axes, as PyRadiomics does. Otherwise volumes
            are on the common 0–255 scale, and all turned the same way.
        bin_width: The width of a grey level. A region may span at most 1,024 levels.
        wavelet: The wavelet of the stationary transform.
        levels: Wavelet levels. The first adds 744 features, and each further one 651.
        filters: Further images to measure. Each adds 93 features.
        resample_mm: First resample to cubic voxels with this side.
        segmenter: Outlines each slice of a volume that has no mask. The largest piece is measured.
        unet: The checkpoint of a `unet`, whose outlines are then measured in place of any masks.
    """

    def __init__(
        self,
        raw: bool = False,
        bin_width: float = 25.0,
        wavelet: str = "coif1",
        levels: int = 1,
        filters: Sequence[Filter] = (),
        resample_mm: float | None = None,
        segmenter: SoliditySegmenter | None = None,
        unet: str | None = None,
    ) -> None:
        super().__init__(Measurement(3, bin_width, wavelet, levels, filters), segmenter, unet)
        if resample_mm is not None and not 0 < resample_mm < math.inf:
            raise SlicewiseError(f"resample_mm must be a positive number, not {resample_mm}.")
        self.resample_mm = resample_mm
        self.view = View(None, raw, masks=True, spacing=True, volumes=True, stored_axes=raw)

    @torch.no_grad()
    def forward(
        self, slices: Tensor, masks: Tensor | None = None, spacing: Tensor | None = None
    ) -> Tensor:
        if slices.ndim != 5:
            raise SlicewiseError(f"Volumes must be (B, 1, D, H, W), not {tuple(slices.shape)}.")
        if masks is None and self.unet:
            raise SlicewiseError("A U-Net outlines volumes as they are read from their files.")
        if masks is None:
            masks = torch.stack([self._segment(volume[0]) for volume in slices])
        batch = _one_channel(slices, masks, spacing)
        if self.resample_mm is None:
            return self.measure(*batch)
        resampled = (resample_region(*one, self.resample_mm) for one in zip(*batch, strict=True))
        return torch.cat([self.measure(*(part[None] for part in one)) for one in resampled])

    def _segment(self, volume: Tensor) -> Tensor:
        outlined = self.segmenter(volume[:, None]).transpose(0, 1)
        labels, pieces = label_components(outlined)
        return labels == pieces.area.argmax() if len(pieces.area) else outlined


def _one_channel(
    values: Tensor, masks: Tensor, spacing: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    """The arguments of a `Measurement`. Where the spacing is unknown, it is 1."""
    if masks.shape != values.shape:
        raise SlicewiseError(
            f"The masks are shaped {tuple(masks.shape)} and the scans "
            f"{tuple(values.shape)}. Give each scan a mask of its own size."
        )
    if spacing is None:
        spacing = torch.ones(len(values), values.ndim - 2, device=values.device)
    return values[:, 0], masks[:, 0].bool(), spacing.double().nan_to_num(1)


def _checked_denoiser(name: str | None, value: float | None) -> Callable[[Tensor], Tensor] | None:
    if name is None:
        if value is not None:
            raise SlicewiseError("denoiser_setting has no effect unless you also set denoiser.")
        return None
    if name not in DENOISERS:
        raise SlicewiseError(f"Unknown denoiser {name!r}. Choose from {', '.join(DENOISERS)}.")
    denoiser = DENOISERS[name]
    value = denoiser.default if value is None else value
    if not denoiser.accepts(value):
        raise SlicewiseError(f"The {name} denoiser takes {denoiser.rule}, not {value:g}.")
    return partial(denoiser.apply, **{denoiser.setting: type(denoiser.default)(value)})

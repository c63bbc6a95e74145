"""Heat maps drawn over slices, and the page that shows them."""

import io
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib import colormaps
from PIL import Image, ImageOps

from slicewise_core.explain.importance import CORRELATED
from slicewise_core.report.page import data_uri, render

MOST_PICTURES = 240

_COLOURS = colormaps["autumn"](range(256), bytes=True)[:, :3]
_OPACITY = 0.6
_PICTURE_SIDE = 256
_GROUPS_SHOWN = 15
_NAMES_SHOWN = 3


def overlay(pixels: np.ndarray, heat: np.ndarray) -> Image.Image:
    """An (H, W) uint8 slice under a map of values from 0 to 1, which is stretched to cover it."""
    stretched = Image.fromarray(heat).resize(pixels.shape[::-1], Image.Resampling.BICUBIC)
    level = (np.asarray(stretched).clip(0, 1) * 255).astype(np.uint8)
    opacity = Image.fromarray((level * np.float32(_OPACITY)).astype(np.uint8))
    grey = Image.fromarray(pixels).convert("RGB")
    return Image.composite(Image.fromarray(_COLOURS[level]), grey, opacity)


def picture_pair(pixels: np.ndarray, drawn: Image.Image) -> str:
    """The slice beside its overlay, as a data URI."""
    pair = Image.new("RGB", (2 * _PICTURE_SIDE, _PICTURE_SIDE))
    for place, image in enumerate((Image.fromarray(pixels), drawn)):
        pair.paste(ImageOps.pad(image, (_PICTURE_SIDE,) * 2), (place * _PICTURE_SIDE, 0))
    content = io.BytesIO()
    pair.save(content, format="JPEG", quality=85)
    return data_uri("image/jpeg", content)


def explanation_page(
    *,
    title: str,
    method: str,
    pooling: str,
    maps: pd.DataFrame,
    pictures: Sequence[str],
    ranking: pd.DataFrame,
    notes: Sequence[str],
) -> str:
    """`pictures` belong to the first rows of `maps`, and `ranking` is from `rank_features`."""
    shown = maps.head(len(pictures)).assign(picture=list(pictures))
    deciding, others = shown[shown["deciding"] > 0], shown[shown["deciding"] == 0]
    return render(
        "explanation.html",
        title=title,
        notes=notes,
        method=method,
        n_maps=len(maps),
        n_features=len(ranking),
        n_shown=len(shown),
        pooling=pooling,
        patients=[
            rows.sort_values("deciding").to_dict("records")
            for _, rows in deciding.groupby(["verdict", "subject"])
        ],
        galleries={name: rows.to_dict("records") for name, rows in others.groupby("prediction")},
        groups=_leading_groups(ranking),
        correlated=CORRELATED,
        has_embeddings=ranking["feature"].str.contains(r"(?:^|\.)embedding_\d+$").any(),
    )


def _leading_groups(ranking: pd.DataFrame) -> list[dict[str, Any]]:
    leading = ranking[(ranking["group"] <= _GROUPS_SHOWN) & (ranking["importance"] > 0)]
    return [
        {
            **rows.iloc[0].to_dict(),
            "others": rows["feature"].iloc[1:_NAMES_SHOWN].tolist(),
            "more": max(len(rows) - _NAMES_SHOWN, 0),
        }
        for _, rows in leading.groupby("group")
    ]

"""What every HTML page shares: templates that escape text, number formats and inline images.

A page extends `base.html`, takes `title` and optionally `notes`, and fills the blocks `kind`,
`summary` and `content`. Its filters are `percent`, `decimal` and `thousands`.
"""

import base64
import io
import math
from functools import cache
from typing import TYPE_CHECKING, Any

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined
from PIL import Image

if TYPE_CHECKING:
    from matplotlib.figure import Figure

UNDEFINED = "–"


def percent(value: float | None) -> str:
    """Format a fraction, never rounding one that has mistakes up to 100%."""
    if value is None or math.isnan(value):
        return UNDEFINED
    return f"{min(value, 0.999) if value < 1 - 1e-6 else value:.1%}"


def decimal(value: float | None, digits: int = 3) -> str:
    return UNDEFINED if value is None or math.isnan(value) else f"{value:,.{digits}f}"


def thousands(value: float | None) -> str:
    return decimal(value, digits=0)


@cache
def _environment() -> Environment:
    environment = Environment(
        loader=PackageLoader("slicewise_core.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(percent=percent, decimal=decimal, thousands=thousands)
    return environment


def render(template: str, **context: Any) -> str:
    return _environment().get_template(template).render(context)


def data_uri(media_type: str, content: io.BytesIO) -> str:
    return f"data:{media_type};base64,{base64.b64encode(content.getvalue()).decode()}"


def figure_svg(figure: "Figure") -> str:
    """A figure as an `<svg>` element. Its text stays text, drawn in the viewer's fonts."""
    import matplotlib

    content = io.StringIO()
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "slicewise"}):
        figure.savefig(content, format="svg", metadata={"Date": None}, transparent=True)
    document = content.getvalue()
    return document[document.index("<svg") :]


def thumbnail_uri(pixels: np.ndarray) -> str:
    """A (1, H, W) or (H, W) uint8 slice as a JPEG data URI."""
    content = io.BytesIO()
    Image.fromarray(pixels.reshape(pixels.shape[-2:])).save(content, format="JPEG", quality=85)
    return data_uri("image/jpeg", content)

"""Settings that say how a source is listed and how its pixels are read."""

from dataclasses import dataclass
from typing import Literal

Plane = Literal["axial", "coronal", "sagittal"]
Channel = Literal["luma", "red", "green", "blue"]

STANDARD_SIZE = 224
# As the only name in `sequences`, it makes every scan a sample of one channel.
ANY_SEQUENCE = "any"


@dataclass(frozen=True)
class Columns:
    """A manifest's own names for its columns. `None` looks for the usual name."""

    path: str | None = None
    label: str | None = None
    subject: str | None = None
    mask: str | None = None
    split: str | None = None
    fold: str | None = None


@dataclass(frozen=True)
class ReadOptions:
    """How files become grey slices. A checkpoint keeps these for prediction.

    Attributes:
        plane: The plane in which volumes are cut.
        slices: Which slices of a volume to take: `all`, an index, `40:80:2` or `25%:75%`.
        channel: What a true-colour image is reduced to.
        channels: The sequence in each channel of a 4D file or a colour image, in the file's order.
    """

    plane: Plane = "axial"
    slices: str = "all"
    channel: Channel = "luma"
    channels: list[str] | None = None


@dataclass(frozen=True)
class View:
    """The form in which an extractor wants its slices.

    Attributes:
        size: The side of the square that slices are resized to; `None` keeps their own size.
        raw: Give the file's own values as float32, not the intensity rule's uint8.
        masks: Also give the user's masks.
    """

    size: int | None = STANDARD_SIZE
    raw: bool = False
    masks: bool = False

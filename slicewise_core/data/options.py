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
    """A table's own names for its columns. `None` looks for the usual name.

    Attributes:
        path: The file or folder of a scan.
        label: The class. Also one-hot columns, as `a,b,c`; or, to take the classes from the
            folders, `folder` or `subfolder`.
        subject: The patient's ID.
        mask: The mask's file. For a folder with no manifest, a part of the masks' names.
        split: `train`, `val` or `test`.
        fold: The fold for cross-validation.
        sequence: The kind of scan, such as `t1` or `flair`.
        study: The visit.
    """

    path: str | None = None
    label: str | None = None
    subject: str | None = None
    mask: str | None = None
    split: str | None = None
    fold: str | None = None
    sequence: str | None = None
    study: str | None = None


@dataclass(frozen=True)
class ReadOptions:
    """How files become grey slices. A checkpoint keeps these for prediction.

    Attributes:
        plane: The plane in which volumes are cut.
        slices: Which slices of a volume to take: `all`, an index, `40:80:2` or `25%:75%`.
        channel: What a true-colour image is reduced to.
        channels: The sequence in each channel of a 4D file or a colour image, in the file's order.
        volumes: Make each volume one row, and not a row per slice. A recipe sets it as its
            extractor needs.
    """

    plane: Plane = "axial"
    slices: str = "all"
    channel: Channel = "luma"
    channels: list[str] | None = None
    volumes: bool = False


@dataclass(frozen=True)
class View:
    """The form in which an extractor wants its slices.

    Attributes:
        size: The side of the square that slices are resized to; `None` keeps their own size.
        raw: Give the file's own values as float32, not the intensity rule's uint8.
        masks: Also give the user's masks.
        spacing: Also give the (B, 2 or 3) millimetres along each axis; NaN where they are unknown.
        volumes: Give whole (B, C, D, H, W) volumes at their own size, with D towards the top of
            the head, H towards its front and W towards its right.
        stored_axes: Give volumes with the axes that SimpleITK reads from their files instead.
    """

    size: int | None = STANDARD_SIZE
    raw: bool = False
    masks: bool = False
    spacing: bool = False
    volumes: bool = False
    stored_axes: bool = False

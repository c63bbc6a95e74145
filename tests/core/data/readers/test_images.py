import struct
import zlib

import cv2
import numpy as np
import pytest
import tifffile
from PIL import Image

from slicewise_core.data.options import ReadOptions, View
from slicewise_core.data.slices import SliceSet
from slicewise_core.errors import SlicewiseError

# It spans 0 to 255 with room to spare, so the intensity rule leaves it as it is.
SLICE = np.random.default_rng(0).integers(-40, 300, (20, 28)).clip(0, 255).astype(np.uint8)


def read(file, raw=False, **options):
    slices = SliceSet.open(file, labelled=False, options=ReadOptions(**options))
    return next(slices.batches(View(None, raw))).pixels.squeeze()


def png(width, height, depth, colour_type, rows):
    def chunk(content):
        return (
            struct.pack(">I", len(content) - 4) + content + struct.pack(">I", zlib.crc32(content))
        )

    header = struct.pack(">IIBBBBB", width, height, depth, colour_type, 0, 0, 0)
    parts = (b"IHDR" + header, b"IDAT" + zlib.compress(rows), b"IEND")
    return b"\x89PNG\r\n\x1a\n" + b"".join(map(chunk, parts))


@pytest.mark.parametrize(
    "case",
    [
        *(f"PNG {mode}" for mode in ("L", "LA", "RGB", "RGBA", "P")),
        *(f"TIFF {mode}" for mode in ("L", "RGB", "CMYK", "P", "I", "F")),
        *("BMP L", "BMP RGB", "GIF L", "WEBP RGB", "PPM L", "JPEG2000 L"),
    ],
)
def test_every_container_and_mode_gives_the_same_pixels_whatever_its_name(tmp_path, case):
    kind, mode = case.split()
    Image.fromarray(SLICE).convert(mode).save(tmp_path / "scan.JPG", kind, lossless=True)
    np.testing.assert_array_equal(read(tmp_path), SLICE)


def test_a_shuffled_palette_is_looked_up(tmp_path):
    palette = np.random.default_rng(0).permutation(256).astype(np.uint8)
    image = Image.fromarray(np.argsort(palette).astype(np.uint8)[SLICE])
    image.putpalette(palette.repeat(3).tobytes())
    image.save(tmp_path / "a.png")
    np.testing.assert_array_equal(read(tmp_path), SLICE)


@pytest.mark.parametrize("suffix", ["png", "tif"])
@pytest.mark.parametrize("channels", [1, 3, 4])
def test_twelve_bits_keep_their_range_in_grey_and_in_colour(tmp_path, suffix, channels):
    deep = SLICE.astype(np.uint16) * 15 + 3
    cv2.imwrite(str(tmp_path / f"a.{suffix}"), np.dstack([deep] * channels))
    np.testing.assert_array_equal(read(tmp_path, raw=True), deep)
    np.testing.assert_array_equal(read(tmp_path), SLICE)


def test_sixteen_bit_grey_with_alpha(tmp_path):
    deep = np.dstack([SLICE.astype(int) * 3, np.full(SLICE.shape, 65535)]).astype(">u2")
    rows = b"".join(b"\0" + row.tobytes() for row in deep)
    (tmp_path / "a.png").write_bytes(png(28, 20, 16, 4, rows))
    np.testing.assert_array_equal(read(tmp_path), SLICE)


@pytest.mark.parametrize("order", "<>")
@pytest.mark.parametrize(
    ("dtype", "scale", "shift"),
    [
        *(("i1", 1, -128), ("u2", 257, 0), ("i2", 9, -999), ("u4", 2**24, 0), ("i4", 99, -999)),
        *(("f2", 1, -5), ("f4", 0.01, -1), ("f8", 1e-7, 3)),
    ],
)
def test_tiff_of_any_number_type(tmp_path, order, dtype, scale, shift):
    values = (SLICE.astype(np.int64) * scale + shift).astype(dtype)
    for compression in (None, "zlib"):
        tifffile.imwrite(tmp_path / "a.tif", values, byteorder=order, compression=compression)
        np.testing.assert_array_equal(read(tmp_path), SLICE)


@pytest.mark.parametrize("dtype", ["u1", "u2", "f4"])
@pytest.mark.parametrize("planar", [False, True])
def test_a_channel_can_be_picked(tmp_path, dtype, planar):
    planes = [SLICE, SLICE[::-1], SLICE[:, ::-1]]
    colours = np.stack(planes, 0 if planar else -1).astype(dtype)
    layout = "separate" if planar else "contig"
    tifffile.imwrite(tmp_path / "a.tif", colours, photometric="rgb", planarconfig=layout)
    for channel, plane in zip(("red", "green", "blue"), planes, strict=True):
        np.testing.assert_array_equal(read(tmp_path, channel=channel), plane)
    luma = np.dstack(planes) @ [0.299, 0.587, 0.114]
    np.testing.assert_allclose(read(tmp_path, raw=True), luma, atol=0.51)


def test_tiff_pages_are_one_volume(tmp_path):
    stack = np.stack([SLICE, SLICE // 2])
    tifffile.imwrite(tmp_path / "a.tif", stack)
    np.testing.assert_array_equal(read(tmp_path), stack)


@pytest.mark.parametrize("suffix", ["jpeg", "png", "tif"])
@pytest.mark.parametrize("mode", ["L", "RGB"])
@pytest.mark.parametrize(("orientation", "turns"), [(3, 2), (6, 1), (8, -1)])
def test_exif_rotation_is_undone(tmp_path, suffix, mode, orientation, turns):
    exif = Image.Exif()
    exif[0x0112] = orientation
    image = Image.fromarray(np.rot90(SLICE, turns)).convert(mode)
    quality = {"quality": 100} if suffix == "jpeg" else {}
    image.save(tmp_path / f"a.{suffix}", exif=exif, **quality)
    np.testing.assert_allclose(read(tmp_path, raw=True), SLICE, atol=2)


def test_cmyk_jpeg_is_not_inverted(tmp_path):
    Image.fromarray(SLICE).convert("CMYK").save(tmp_path / "a.jpg", quality=100)
    np.testing.assert_allclose(read(tmp_path, raw=True), SLICE, atol=3)


@pytest.mark.parametrize("side", [6001, 10_000, 60_000])
def test_a_huge_image_is_refused_by_its_header(tmp_path, side):
    (tmp_path / "a.png").write_bytes(png(side, side, 8, 0, b""))
    with pytest.raises(SlicewiseError, match=r"a\.png.*limit of 36,000,000 pixels"):
        read(tmp_path)

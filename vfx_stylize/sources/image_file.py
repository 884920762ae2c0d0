"""Decoding image files to sRGB with alpha, or to linear radiance."""

import io
import math
import os
import re
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import OpenImageIO as oiio
from numpy.typing import NDArray
from PIL import Image

from vfx_stylize.errors import StyleError

MAX_PIXELS = 16384 * 16384
MAX_DECODED_PIXELS = 2048 * 2048
"""A larger image is shrunk by a whole factor while it is decoded."""
STRIP_HEIGHT = 32
MAX_VALUE = 1e9
"""Replaces infinity, so that sums and colour matrices stay finite."""
COLOUR_CONFIG = "ocio://default"
"""OpenColorIO's built-in configuration, so that $OCIO cannot make a farm's machines differ."""
SRGB, LINEAR = "srgb_rec709_scene", "lin_rec709_scene"
LINEAR_SPACES = (LINEAR, "lin_ap0_scene", "lin_ap1_scene", "lin_p3d65_scene", "lin_rec2020_scene", "lin_adobergb_scene")
STRAIGHT_ALPHA_FORMATS = ("bmp", "dds", "jpeg2000")
"""OpenImageIO does not report that their colour is not premultiplied."""
BEAUTY_RED_PATTERN = re.compile(r"((?:.+\.)?(?:combined|beauty|rgba|c)\.)R", re.IGNORECASE)

type Pixels = NDArray[np.float32]


@dataclass(frozen=True, eq=False)
class RgbaImage:
    """An image with its EXIF orientation applied and its top row first."""

    rgb: NDArray[np.float32]
    """(H, W, 3) display-referred sRGB in 0..1, not premultiplied."""
    alpha: NDArray[np.float32]
    """(H, W) in 0..1; all ones if the file has no alpha channel."""


def read_image(path: str | os.PathLike[str], *, apply_profile: bool = True) -> RgbaImage:
    """Read an image as a colour-managed viewer shows it, shrunk to at most `MAX_DECODED_PIXELS`."""
    rgb, alpha = _read_rgba(Path(path), SRGB, MAX_DECODED_PIXELS, apply_profile)
    if not alpha.any():
        raise StyleError(path, "is fully transparent", "Remove its alpha channel, or make the region to use opaque")
    return RgbaImage(rgb.clip(0, 1, out=rgb), alpha)


def read_radiance(path: Path, max_pixels: int) -> NDArray[np.float32]:
    """Return (H, W, 3) linear Rec.709 values with no upper bound, shrunk to at most `max_pixels`."""
    rgb, alpha = _read_rgba(path, LINEAR, max_pixels)
    return rgb.clip(0) * alpha[..., None]


def _read_rgba(path: Path, colour_space: str, max_pixels: int, apply_profile: bool = True) -> tuple[Pixels, Pixels]:
    """Return upright RGB in `colour_space`, not premultiplied, and alpha."""
    with _open_image(path) as file:
        spec, format_name = file.spec(), file.format_name()
        # An EXR's data window may be a crop of the image, or extend beyond it.
        window = spec.roi_full if format_name == "openexr" else spec.roi
        if spec.deep or spec.depth > 1:
            raise StyleError(path, "is a deep or 3D image", "Flatten it")
        for region in (spec.roi, window):
            if region.npixels > MAX_PIXELS:
                cause = f"is {region.width} by {region.height}, which is more than {MAX_PIXELS:,} pixels"
                raise StyleError(path, cause, "Scale it down; about 1000 pixels across is enough")
        factor = math.ceil(math.sqrt(max(spec.roi.npixels, window.npixels) / max_pixels))
        factor = min(factor, window.width, window.height)
        colour, alpha = _read_shrunk_pixels(path, file, window, factor)
    profile = bytes(spec.getattribute("ICCProfile").data) if spec.extra_attribs.contains("ICCProfile") else b""
    # OpenImageIO has already converted Lab to sRGB.
    if not (profile and apply_profile) or profile[16:20] == b"Lab ":
        source_space = _get_colour_space(path, spec, format_name)
    else:
        colour, source_space = _apply_icc_profile(path, colour, profile, factor), SRGB
    rgb = np.ascontiguousarray(np.broadcast_to(colour, (*alpha.shape, 3)))
    orientation = spec.get_int_attribute("Orientation", 1)
    rgb = _convert_colour_space(path, rgb, source_space, colour_space)
    return _apply_orientation(rgb, orientation), _apply_orientation(alpha, orientation)


def _open_image(path: Path) -> closing[oiio.ImageInput]:
    config = oiio.ImageSpec()
    config.attribute("oiio:UnassociatedAlpha", 1)
    file = oiio.ImageInput.open(os.fspath(path), config) if path.is_file() else None
    if file is None:
        oiio.geterror()  # An error left unread is printed when Python exits.
        cause = "is not a readable image" if path.exists() else "does not exist"
        raise StyleError(path, cause, "Use a JPEG, PNG, TIFF, EXR, HDR, WebP or PSD file")
    return closing(file)


def _read_shrunk_pixels(path: Path, file: oiio.ImageInput, window: oiio.ROI, factor: int) -> tuple[Pixels, Pixels]:
    """Return the (H, W, 1 or 3) colour, not premultiplied, and alpha of `window`, averaged over `factor` squares.

    The file is decoded in strips, so memory does not grow with its height.
    """
    spec = file.spec()
    first_channel, channel_count, alpha_channel = _select_channels(spec)
    channels = range(first_channel, max(first_channel + channel_count, (alpha_channel or 0) + 1))
    is_straight = spec.get_int_attribute("oiio:UnassociatedAlpha") or file.format_name() in STRAIGHT_ALPHA_FORMATS
    image = np.zeros((window.height // factor, window.width // factor, channel_count + 1), np.float32)
    image[..., -1] = alpha_channel is None
    strip_height = math.lcm(factor, spec.tile_height or STRIP_HEIGHT)
    for first_row in range(spec.y, spec.y + spec.height, strip_height):
        rows = range(first_row, min(first_row + strip_height, spec.y + spec.height))
        strip = _read_strip(path, file, rows, channels)
        if alpha_channel is not None:
            colour, alpha = strip[..., :channel_count], strip[..., alpha_channel - first_channel, None].clip(0, 1)
            if not is_straight:
                # Renderers store fire and glows as colour with little or no alpha.
                alpha = np.maximum(alpha, colour.max(axis=2, keepdims=True).clip(0, 1))
            strip = np.dstack([colour * alpha if is_straight else colour, alpha])
        top, left = (first_row - window.ybegin) // factor, (spec.x - window.xbegin) // factor
        strip = _average_blocks(strip, factor)[max(-top, 0) :, max(-left, 0) :]
        target = image[max(top, 0) :, max(left, 0) :][: strip.shape[0], : strip.shape[1], : strip.shape[2]]
        target[...] = strip[: target.shape[0], : target.shape[1]]
    colour, alpha = image[..., :-1], image[..., -1:]
    return np.divide(colour, alpha, out=np.zeros_like(colour), where=alpha > 0), alpha[..., 0]


def _select_channels(spec: oiio.ImageSpec) -> tuple[int, int, int | None]:
    """Return the first colour channel, the colour channel count, and the alpha channel. Of layers, take the beauty."""
    names = list(spec.channelnames)
    for index, name in enumerate(names if "R" not in names else []):
        if (match := BEAUTY_RED_PATTERN.fullmatch(name)) and names[index + 2 : index + 3] == [f"{match[1]}B"]:
            return index, 3, index + 3 if names[index + 3 : index + 4] == [f"{match[1]}A"] else None
    has_alpha = spec.alpha_channel > 0
    return 0, 3 if spec.nchannels - has_alpha >= 3 else 1, spec.alpha_channel if has_alpha else None


def _read_strip(path: Path, file: oiio.ImageInput, rows: range, channels: range) -> Pixels:
    """Return finite (rows, W, channels) values, with integer formats scaled to 0..1."""
    spec = file.spec()
    # OpenImageIO's conversion of uint8 differs from division by 255 in the last bit.
    is_uint8 = spec.format == oiio.UINT8
    value_type = oiio.UINT8 if is_uint8 else oiio.FLOAT
    if spec.tile_width:
        bounds = spec.x, spec.x + spec.width, rows.start, rows.stop, spec.z, spec.z + 1
        pixels = file.read_tiles(0, 0, *bounds, channels.start, channels.stop, value_type)
    else:
        pixels = file.read_scanlines(0, 0, rows.start, rows.stop, spec.z, channels.start, channels.stop, value_type)
    if pixels is None or file.has_error:
        file.geterror()
        raise StyleError(path, "is corrupt or truncated", "Copy it again, or export it again")
    values = np.asarray(pixels).reshape(len(rows), spec.width, len(channels))
    return values / np.float32(255) if is_uint8 else np.nan_to_num(values.clip(-MAX_VALUE, MAX_VALUE), copy=False)


def _average_blocks(pixels: Pixels, factor: int) -> Pixels:
    """Shrink (H, W, C) `pixels` by `factor`, dropping the rows and columns that fill no block."""
    rows, columns, channel_count = pixels.shape[0] // factor, pixels.shape[1] // factor, pixels.shape[2]
    sums = pixels[: rows * factor, : columns * factor].reshape(rows, factor, columns, factor, channel_count).sum(axis=1)
    return np.asarray(sum(sums[:, :, column] for column in range(factor)) / np.float32(factor**2))


def _apply_icc_profile(path: Path, colour: Pixels, profile_bytes: bytes, factor: int) -> Pixels:
    """Convert (H, W, 1 or 3) `colour` to sRGB. `factor` is how much it was shrunk."""
    from PIL import ImageCms

    try:
        profile = ImageCms.ImageCmsProfile(io.BytesIO(profile_bytes))
        mode = {"GRAY": "L", "CMYK": "CMYK"}.get(profile.profile.xcolor_space.strip(), "RGB")
        if mode == "CMYK":
            # OpenImageIO has converted the inks to RGB with no profile.
            with Image.open(path) as file:
                image = file.reduce(factor).crop((0, 0, colour.shape[1], colour.shape[0]))
        else:
            codes = np.round(colour.clip(0, 1) * 255).astype(np.uint8)
            image = Image.fromarray(codes if codes.shape[2] == 3 else codes[..., 0]).convert(mode)
        converted = ImageCms.profileToProfile(image, profile, ImageCms.createProfile("sRGB"), outputMode="RGB")
    except (OSError, ImageCms.PyCMSError, Image.DecompressionBombError) as error:
        raise StyleError(path, f"its ICC profile cannot be applied ({error})", "Export it as sRGB") from error
    return np.asarray(np.asarray(converted) / np.float32(255))


def _get_colour_space(path: Path, spec: oiio.ImageSpec, format_name: str) -> str:
    """Return the OpenColorIO name of the colour space of an image with no ICC profile."""
    name = spec.get_string_attribute("oiio:ColorSpace")
    if format_name == "png" and name.startswith("g22_rec709"):
        return SRGB  # Encoders write this gamma to approximate sRGB.
    if format_name == "pnm":
        return LINEAR if spec.format == oiio.FLOAT else SRGB  # OpenImageIO reports "Rec709" for all of them.
    if name.lower() not in ("", "data", "raw", "unknown"):
        return name
    if format_name != "openexr":
        return SRGB
    if chromaticities := spec.getattribute("chromaticities"):
        config = oiio.ColorConfig(COLOUR_CONFIG)
        primaries = np.array([config.get_chromaticities(space) for space in LINEAR_SPACES])
        return LINEAR_SPACES[np.abs(primaries - chromaticities).sum(axis=1).argmin()]
    match = re.search(r"acescg|aces2065-1", path.name.lower())
    return match[0] if match else LINEAR


def _convert_colour_space(path: Path, rgb: Pixels, source: str, target: str) -> Pixels:
    if match := re.fullmatch(r"g(\d\d)_rec709_scene", source):
        # A PNG may have any gamma, and OpenColorIO knows only the common ones.
        rgb, source = rgb.clip(0) ** np.float32(int(match[1]) / 10), LINEAR
    if source == target:
        return rgb
    converted = oiio.ImageBufAlgo.colorconvert(oiio.ImageBuf(rgb), source, target, colorconfig=COLOUR_CONFIG)
    if converted.has_error:
        converted.geterror()
        remedy = "Export it as sRGB, linear Rec.709, ACEScg or ACES2065-1"
        raise StyleError(path, f"has the colour space {source!r}, which is not known", remedy)
    return np.asarray(converted.get_pixels(oiio.FLOAT))


def _apply_orientation(pixels: NDArray[np.float32], orientation: int) -> NDArray[np.float32]:
    """Undo one of EXIF's eight orientations."""
    if orientation in (5, 6, 7, 8):
        pixels = pixels.swapaxes(0, 1)
    row_step, column_step = (-1 if orientation in flipped else 1 for flipped in ((3, 4, 7, 8), (2, 3, 6, 7)))
    return pixels[::row_step, ::column_step].copy()

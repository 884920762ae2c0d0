"""Decoding of image files."""

import struct
import subprocess
import sys

import numpy as np
import OpenImageIO as oiio
import pytest
from PIL import Image, ImageOps

from vfx_stylize.errors import StyleError
from vfx_stylize.sources.image_file import read_image

ROWS, COLUMNS = np.mgrid[:24, :40]
BYTES = np.stack([ROWS * 10, COLUMNS * 6, 250 - ROWS * 4 - COLUMNS * 3], axis=-1).astype(np.uint8)
RGB = BYTES / np.float32(255)
ALPHA_BYTES = (60 + COLUMNS * 5).astype(np.uint8)
ALPHA = ALPHA_BYTES / np.float32(255)
LINEAR = np.where(RGB <= 0.04045, RGB / 12.92, ((RGB + 0.055) / 1.055) ** 2.4)


def write_image(path, pixels, depth):
    buffer = oiio.ImageBuf(np.ascontiguousarray(pixels, np.float32))
    assert buffer.write(str(path), depth)
    return path


def test_uint8_values_are_divided_by_255(tmp_path):
    for name in ("a.png", "a.jpg", "a.tif", "ü 煙 [1].png"):
        Image.fromarray(BYTES).save(tmp_path / name)
        decoded = read_image(tmp_path / name)
        assert decoded.rgb.dtype == decoded.alpha.dtype == np.float32
        np.testing.assert_array_equal(decoded.rgb, np.asarray(Image.open(tmp_path / name)) / np.float32(255))
        np.testing.assert_array_equal(decoded.alpha, np.ones((24, 40)))


@pytest.mark.parametrize(
    ("name", "depth"),
    [
        ("a.png", "uint16"),
        ("a.tif", "uint16"),
        ("a.tif", "uint32"),
        ("a.tif", "float"),
        ("a.exr", "half"),
        ("a.exr", "float"),
    ],
)
def test_all_bit_depths_decode_to_the_same_values(tmp_path, name, depth):
    decoded = read_image(write_image(tmp_path / name, LINEAR if name == "a.exr" else RGB, depth))
    assert decoded.rgb.dtype == np.float32
    np.testing.assert_allclose(decoded.rgb, RGB, atol=1e-3)


@pytest.mark.parametrize(
    ("name", "mode"),
    [
        *(("a.png", mode) for mode in ("1", "L", "LA", "P", "RGBA")),
        *(("a.tif", mode) for mode in ("1", "L", "LA", "P", "RGBA", "CMYK")),
        *(("a.jpg", mode) for mode in ("L", "CMYK")),
    ],
)
def test_colour_modes_match_pillow(tmp_path, name, mode):
    image = Image.fromarray(np.dstack([BYTES, ALPHA_BYTES]) if mode in ("LA", "RGBA") else BYTES)
    image.convert(mode).save(tmp_path / name)
    decoded = read_image(tmp_path / name)
    expected = np.asarray(Image.open(tmp_path / name).convert("RGBA")) / 255
    np.testing.assert_allclose(np.dstack([decoded.rgb, decoded.alpha]), expected, atol=1.01 / 255)


def test_transparent_palette_entry_becomes_alpha(tmp_path):
    image = Image.fromarray(BYTES).quantize(8)
    image.save(tmp_path / "a.png", transparency=2)
    np.testing.assert_array_equal(read_image(tmp_path / "a.png").alpha, np.asarray(image) != 2)


@pytest.mark.parametrize(("name", "colour"), [("a.exr", LINEAR), ("a.tif", RGB)])
def test_premultiplied_colour_is_unpremultiplied(tmp_path, name, colour):
    decoded = read_image(write_image(tmp_path / name, np.dstack([colour * ALPHA[..., None], ALPHA]), "float"))
    np.testing.assert_allclose(np.dstack([decoded.rgb, decoded.alpha]), np.dstack([RGB, ALPHA]), atol=1e-5)


@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.tif"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation_is_applied(tmp_path, name, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.fromarray(BYTES).save(tmp_path / name, exif=exif)
    expected = np.asarray(ImageOps.exif_transpose(Image.open(tmp_path / name)))
    np.testing.assert_array_equal(read_image(tmp_path / name).rgb, expected / np.float32(255))


def test_non_finite_and_out_of_range_exr_values_are_clamped(tmp_path):
    decoded = read_image(write_image(tmp_path / "a.exr", np.array([[[np.nan], [np.inf], [-1], [50]]]), "float"))
    np.testing.assert_allclose(decoded.rgb[0].T, [[0, 1, 0, 1]] * 3, atol=1e-6)


def test_format_is_detected_from_content(tmp_path):
    Image.fromarray(BYTES).save(tmp_path / "a.jpg", "PNG")
    np.testing.assert_array_equal(read_image(tmp_path / "a.jpg").rgb, RGB)


@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.tif", "a.exr"])
@pytest.mark.parametrize("kept_fraction", [0, 0.01, 0.6])
def test_truncated_file_is_refused(tmp_path, name, kept_fraction):
    path = write_image(tmp_path / name, np.random.default_rng(0).random((64, 64, 3)), "uint8")
    path.write_bytes(path.read_bytes()[: int(kept_fraction * path.stat().st_size)])
    with pytest.raises(StyleError, match=name):
        read_image(path)


def test_missing_transparent_and_oversized_images_are_refused(tmp_path):
    Image.new("RGBA", (8, 8)).save(tmp_path / "clear.png")
    Image.new("L", (8, 8)).save(tmp_path / "huge.jpg")
    small_jpeg = (tmp_path / "huge.jpg").read_bytes()
    (tmp_path / "huge.jpg").write_bytes(
        small_jpeg.replace(struct.pack(">B2H", 8, 8, 8), struct.pack(">B2H", 8, 30000, 30000))
    )
    for name, message in [
        ("no.png", "not exist"),
        ("", "not a readable image"),
        ("clear.png", "transparent"),
        ("huge.jpg", "30000 by"),
    ]:
        with pytest.raises(StyleError, match=message):
            read_image(tmp_path / name)


def test_importing_the_reader_does_not_import_torch():
    code = "import sys, vfx_stylize.sources.style_image; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0

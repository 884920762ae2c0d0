"""Pictures as their authors see them: colour spaces, ICC profiles, line art, and large or cropped images."""

import itertools
import struct
import tracemalloc

import numpy as np
import OpenImageIO as oiio
import pytest
from numpy.testing import assert_allclose
from PIL import Image, ImageCms, ImageDraw

from vfx_stylize.errors import StyleError
from vfx_stylize.sources import image_file
from vfx_stylize.sources.image_file import read_image
from vfx_stylize.sources.style_image import Style

ORANGE = np.array([0.90, 0.35, 0.10])
LINEAR = ((ORANGE + 0.055) / 1.055) ** 2.4
ACESCG = np.array([[0.6131, 0.3395, 0.0474], [0.0702, 0.9164, 0.0135], [0.0206, 0.1096, 0.8698]]) @ LINEAR
ACES = np.array([[0.4396, 0.3830, 0.1774], [0.0898, 0.8134, 0.0968], [0.0175, 0.1115, 0.8709]]) @ LINEAR
P3 = (
    1.055 * (np.array([[0.8225, 0.1775, 0], [0.0332, 0.9668, 0], [0.0171, 0.0724, 0.9105]]) @ LINEAR) ** (1 / 2.4)
    - 0.055
)
AP0_CHROMATICITIES = (0.7347, 0.2653, 0.0, 1.0, 0.0001, -0.077, 0.32168, 0.33767)
AP1_CHROMATICITIES = (0.713, 0.293, 0.165, 0.83, 0.128, 0.044, 0.32168, 0.33767)


def write_image(path, pixels, attributes=None, tile_size=0):
    buffer = oiio.ImageBuf(np.ascontiguousarray(pixels, np.float32))
    for name, value in (attributes or {}).items():
        buffer.specmod().attribute(name, *(["float[8]"] if name == "chromaticities" else []), value)
    buffer.set_write_tiles(tile_size, tile_size)
    assert buffer.write(str(path), "uint16" if path.suffix == ".png" else "float")
    return path


def build_profile(device_class, colour_space, connection_space, tags):
    """Return a version 2 ICC profile."""
    offset, table, data = 132 + 12 * len(tags), b"", b""
    for name, content in tags.items():
        table += struct.pack(">4sII", name, offset + len(data), len(content))
        data += content + bytes(-len(content) % 4)
    fields = offset + len(data), 0x02100000, device_class, colour_space, connection_space, b"acsp"
    return struct.pack(">I4xI4s4s4s12x4s88xI", *fields, len(tags)) + table + data


def format_xyz(*values):
    return struct.pack(">4s4x3i", b"XYZ ", *(round(value * 65536) for value in values))


def format_gamma(gamma):
    return struct.pack(">4s4xIH", b"curv", 1, round(gamma * 256))


@pytest.mark.parametrize(
    ("name", "colour", "attributes"),
    [
        ("a.exr", ACESCG, {"oiio:ColorSpace": "ACEScg"}),
        ("a.exr", ACES, {"oiio:ColorSpace": "ACES2065-1"}),
        ("a.exr", ACESCG, {"chromaticities": AP1_CHROMATICITIES}),
        ("a.exr", ACES, {"chromaticities": AP0_CHROMATICITIES}),
        ("a_ACEScg.exr", ACESCG, {}),
        ("a_ACES2065-1.exr", ACES, {}),
        ("a.exr", ORANGE, {"oiio:ColorSpace": "srgb_rec709_scene"}),
        ("a.exr", P3, {"oiio:ColorSpace": "srgb_p3d65_display"}),
        ("a.hdr", LINEAR, {}),
        ("a.pfm", LINEAR, {}),
        ("a.png", LINEAR**0.5, {"oiio:ColorSpace": "g20_rec709_scene"}),
        ("a.png", LINEAR, {"oiio:ColorSpace": "lin_rec709_scene"}),
        ("a.png", P3, {"oiio:ColorSpace": "srgb_p3d65_display"}),
    ],
)
def test_colour_space_is_converted_to_srgb(tmp_path, monkeypatch, name, colour, attributes):
    path = write_image(tmp_path / name, np.tile(colour, (8, 8, 1)), attributes)
    monkeypatch.setenv("OCIO", str(tmp_path / "studio.ocio"))
    assert_allclose(read_image(path).rgb[4, 4], ORANGE, atol=0.025 if name == "a.hdr" else 0.002)


def test_unknown_colour_space_is_named(tmp_path):
    path = write_image(tmp_path / "a.exr", np.ones((8, 8, 3)), {"colorInteropID": "studio:film_log"})
    with pytest.raises(StyleError, match="studio:film_log"):
        read_image(path)


@pytest.mark.parametrize("name", ["a.png", "a.jpg", "a.tif", "a.webp"])
def test_rgb_profile_is_applied(tmp_path, name):
    primaries = {b"rXYZ": (0.60974, 0.31111, 0.01947), b"gXYZ": (0.20528, 0.62567, 0.06087)}
    primaries[b"bXYZ"] = (0.14919, 0.06322, 0.74457)
    tags = {tag: format_xyz(*values) for tag, values in primaries.items()}
    adobe_rgb = build_profile(
        b"mntr", b"RGB ", b"XYZ ", tags | dict.fromkeys([b"rTRC", b"gTRC", b"bTRC"], format_gamma(2.2))
    )
    colour = (np.array([[0.7151, 0.2849, 0], [0, 1, 0], [0, 0.0412, 0.9588]]) @ LINEAR) ** (1 / 2.2)
    image = Image.new("RGB", (8, 8), tuple(round(255 * value) for value in colour))
    image.save(tmp_path / name, icc_profile=adobe_rgb, quality=100 if name != "a.tif" else None, lossless=True)
    assert_allclose(read_image(tmp_path / name).rgb[4, 4], ORANGE, atol=0.015)


def test_grey_profile_is_applied_and_keeps_alpha(tmp_path):
    profile = build_profile(
        b"mntr", b"GRAY", b"XYZ ", {b"kTRC": format_gamma(1), b"wtpt": format_xyz(0.9642, 1, 0.8249)}
    )
    Image.new("LA", (8, 8), (55, 128)).save(tmp_path / "a.png", icc_profile=profile)
    image = read_image(tmp_path / "a.png")
    assert_allclose([*image.rgb[4, 4], image.alpha[4, 4]], 128 / 255, atol=0.005)
    assert_allclose(read_image(tmp_path / "a.png", apply_profile=False).rgb, 55 / 255, atol=1e-6)


@pytest.mark.parametrize("name", ["a.jpg", "a.tif"])
def test_cmyk_profile_is_applied(tmp_path, name):
    # Cyan prints as a grey of L* 50, which is 119 in sRGB, black as black, and the other inks as nothing.
    table = b"".join(
        bytes([0 if inks[3] else 128 if inks[0] else 255, 128, 128]) for inks in itertools.product((0, 1), repeat=4)
    )
    header = struct.pack(">4s4x3Bx9i", b"mft1", 4, 3, 2, *(65536 * np.eye(3, dtype=int)).flat)
    lookup = header + bytes(range(256)) * 4 + table + bytes(range(256)) * 3
    profile = build_profile(b"scnr", b"CMYK", b"Lab ", {b"A2B0": lookup})
    Image.new("CMYK", (8, 8), (255, 0, 0, 0)).save(tmp_path / name, icc_profile=profile)
    assert_allclose(read_image(tmp_path / name).rgb[4, 4], 119 / 255, atol=0.01)


def test_srgb_profile_changes_nothing(tmp_path):
    pixels = np.random.default_rng(0).integers(0, 256, (32, 32, 3), np.uint8)
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    Image.fromarray(pixels).save(tmp_path / "a.png", icc_profile=profile)
    assert_allclose(read_image(tmp_path / "a.png").rgb, pixels / 255, atol=1e-6)


@pytest.mark.parametrize(
    ("inks", "width", "background"),
    [
        (["black"], 3, "white"),
        (["white"], 3, "black"),
        (["red", "navy", "green"], 3, "white"),
        (["black"], 20, "white"),
    ],
)
def test_line_art_on_transparency_equals_it_on_a_background(tmp_path, inks, width, background):
    for name, fill in (("clear.png", (9, 99, 9, 0)), ("flat.png", background)):
        image = Image.new("RGBA", (128, 128), fill)
        for (x, y), ink in zip(itertools.product(range(0, 128, 43), repeat=2), itertools.cycle(inks)):
            ImageDraw.Draw(image).ellipse((x + 4, y + 4, x + 38, y + 38), outline=ink, width=width)
        image.save(tmp_path / name)
    clear, flat = (Style.from_path_or_name(str(tmp_path / name)) for name in ("clear.png", "flat.png"))
    assert clear.digest == flat.digest
    assert read_image(tmp_path / "clear.png").alpha.min() == 0, "a painting's stroke layer stays transparent"


@pytest.mark.parametrize("name", ["a.bmp", "a.dds", "a.jp2", "a.tga", "a.webp"])
def test_straight_alpha_is_not_divided_out(tmp_path, name):
    Image.new("RGBA", (8, 8), (230, 90, 25, 128)).save(tmp_path / name, lossless=True)
    image = read_image(tmp_path / name)
    assert_allclose([*image.rgb[4, 4], image.alpha[4, 4]], np.array([230, 90, 25, 128]) / 255, atol=1e-6)


def test_beauty_layer_of_a_multilayer_exr_is_read(tmp_path):
    buffer = oiio.ImageBuf(np.tile(np.float32([1, 1, 1, 0.2, *LINEAR, 1]), (8, 8, 1)))
    buffer.specmod().channelnames = [f"ViewLayer.{layer}.{part}" for layer in ("AO", "Combined") for part in "RGBA"]
    assert buffer.write(str(tmp_path / "a.exr"))
    image = read_image(tmp_path / "a.exr")
    assert_allclose([*image.rgb[4, 4], image.alpha[4, 4]], [*ORANGE, 1], atol=1e-3)


def test_emission_with_no_alpha_is_visible(tmp_path):
    image = read_image(write_image(tmp_path / "fire.exr", np.tile([1, *LINEAR[1:], 0], (8, 8, 1))))
    assert_allclose([*image.rgb[4, 4], image.alpha[4, 4]], [1, *ORANGE[1:], 1], atol=1e-3)


@pytest.mark.parametrize(("name", "tile_size"), [("a.exr", 0), ("a.exr", 16), ("a.tif", 16), ("a.tif", 0)])
def test_shrinking_averages_blocks_weighted_by_alpha(tmp_path, monkeypatch, name, tile_size):
    monkeypatch.setattr(image_file, "MAX_DECODED_PIXELS", 200 * 50 // 8)
    pixels = np.random.default_rng(0).uniform(0.1, 1, (200, 50, 4))
    pixels[..., :3] *= pixels[..., 3:]
    image = read_image(write_image(tmp_path / name, pixels, {"oiio:ColorSpace": "srgb_rec709_scene"}, tile_size))
    expected = pixels[:198, :48].reshape(66, 3, 16, 3, 4).mean(axis=(1, 3))
    assert_allclose(np.dstack([image.rgb * image.alpha[..., None], image.alpha]), expected, atol=1e-5)


def test_large_image_is_never_held_whole(tmp_path, monkeypatch):
    monkeypatch.setattr(image_file, "MAX_DECODED_PIXELS", 250_000)
    Image.new("RGB", (1000, 4000), "red").save(tmp_path / "a.jpg")
    tracemalloc.start()
    image = read_image(tmp_path / "a.jpg")
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert image.alpha.shape == (1000, 250)
    assert peak_bytes < 1000 * 4000 * 12 / 3


@pytest.mark.parametrize(("x", "y"), [(3, 2), (-3, -2), (14, 9)])
def test_exr_data_window_is_placed_in_its_display_window(tmp_path, x, y):
    buffer = oiio.ImageBuf(np.ones((4, 6, 4), np.float32))
    buffer.set_origin(x, y)
    buffer.set_full(0, 16, 0, 12, 0, 1)
    assert buffer.write(str(tmp_path / "a.exr"))
    expected = np.zeros((12, 16))
    expected[max(y, 0) : y + 4, max(x, 0) : x + 6] = 1
    assert_allclose(read_image(tmp_path / "a.exr").alpha, expected)

"""Unusual image files give the picture that they hold, or say what they are."""

import io
import struct
import sys
import zipfile
from pathlib import Path

import cv2
import numpy as np
import pytest
from helpers import noise, python
from PIL import Image, ImageCms, ImageOps

from dermadapt import InputError
from dermadapt.data.pixels import Pixels
from dermadapt.reading import colours

COLOUR = (200, 100, 50)
PICTURE = np.asarray(noise(0, (16, 16)))
SRGB = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()


def shown(path, side=16):
    return Pixels(side)[Pixels(side).scan("test", [str(path)]).key[0]].astype(int)


@pytest.mark.parametrize("suffix", [".jfif", ".gif", ".avif", ".ppm", ".jp2", ".tga", ".pcx"])
def test_less_usual_formats(suffix):
    Image.new("RGB", (30, 20), COLOUR).save(f"a{suffix}")
    assert np.abs(shown(f"a{suffix}") - COLOUR).max() <= 3


def test_heic_reads_under_any_name_and_without_its_extra_names_it(empty_cache, monkeypatch):
    heif = pytest.importorskip("pillow_heif")
    heif.from_pillow(Image.new("RGB", (64, 48), COLOUR)).save("a.jpg")
    with monkeypatch.context() as patch, pytest.raises(InputError, match=r"a\.jpg.*\[heic\]"):
        patch.setitem(sys.modules, "pillow_heif", None)
        shown("a.jpg")
    assert np.abs(shown("a.jpg") - COLOUR).max() <= 3
    assert "HEIF" not in Image.OPEN


@pytest.mark.parametrize("channels", [0, slice(None)], ids=["grey", "colour"])
@pytest.mark.parametrize(
    ("suffix", "dtype", "factor"),
    [
        *((".tif", "f4", factor) for factor in (1 / 255, 1, 257)),
        (".tif", "f8", 1 / 255),
        *((".tif", "i4", factor) for factor in (1, 257, 2**23)),
        (".tif", "u4", 2**24),
        *((suffix, "u2", factor) for suffix in (".tif", ".png") for factor in (1, 4, 16, 64, 257)),
    ],
)
def test_deep_samples_give_the_same_picture(suffix, dtype, factor, channels):
    samples = (PICTURE[..., ::-1][..., channels] * float(factor)).astype(dtype)
    assert cv2.imwrite(f"a{suffix}", samples, [cv2.IMWRITE_TIFF_COMPRESSION, 1])
    expected = np.atleast_3d(PICTURE[..., ::-1][..., channels])[..., ::-1]
    assert np.abs(shown(f"a{suffix}") - expected).max() <= 1


def test_floats_on_no_usual_scale_are_stretched():
    samples = np.linspace(-2, 2, 256, dtype="f4").reshape(16, 16)
    samples[0, 1] = np.nan
    Image.fromarray(samples).save("a.tif")
    assert np.abs(shown("a.tif")[..., 0].ravel() - np.arange(256)).max() <= 1


@pytest.mark.parametrize("mode", ["RGB", "RGBA", "P"])
def test_a_wide_gamut_is_converted_though_its_name_says_srgb(mode):
    profile = bytearray(SRGB)
    display_p3 = {
        b"rXYZ": (0.5151, 0.2412, -0.0011),
        b"gXYZ": (0.2920, 0.6922, 0.0419),
        b"bXYZ": (0.1571, 0.0666, 0.7841),
    }
    for tag, primary in display_p3.items():
        (start,) = struct.unpack_from(">I", profile, profile.index(tag) + 4)
        struct.pack_into(">3i", profile, start + 8, *(round(x * 65536) for x in primary))
    image = Image.new("RGB", (9, 9), COLOUR).quantize().convert(mode)
    image.save("a.png", icc_profile=bytes(profile))
    assert np.abs(shown("a.png") - (215, 93, 31)).max() <= 2


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".webp"])
def test_odd_exif_data_is_read_as_far_as_it_goes(suffix):
    turn = struct.pack("<HHII", 0x0112, 3, 1, 6)
    text_for_a_number = struct.pack("<HHI4s", 0x0128, 2, 4, b"two\0")
    odd = b"Exif\0\0II*\0\x08\0\0\0\2\0" + turn + text_for_a_number + bytes(4)
    for name, exif in {"plain": b"", "odd": odd, "junk": b"Exif\0\0junk and more"}.items():
        Image.fromarray(PICTURE).save(f"{name}{suffix}", exif=exif)
    assert np.array_equal(shown(f"odd{suffix}"), np.rot90(shown(f"plain{suffix}"), -1))
    assert np.array_equal(shown(f"junk{suffix}"), shown(f"plain{suffix}"))


def test_another_kind_of_file_under_an_image_name_is_named():
    Path("a.jpg").write_bytes(bytes(128) + b"DICM" + bytes(200))
    with zipfile.ZipFile("b.jpg", "w") as archive:
        archive.writestr("a.txt", "a")
    Path("c.jpg").write_text("\n<!DOCTYPE html><p>Not found")
    noise(0).save("d.jpg", "EPS")
    with pytest.raises(InputError, match=r"DICOM.*zip.*web page.*PostScript"):
        Pixels(16).scan("test", ["a.jpg", "b.jpg", "c.jpg", "d.jpg"])


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "TIFF", "GIF", "WEBP", "BMP"])
def test_a_damaged_file_never_gives_a_traceback(kind):
    rng, whole, causes = np.random.default_rng(0), io.BytesIO(), []
    noise(0).save(whole, kind)
    for _ in range(25):
        data = np.frombuffer(whole.getvalue(), np.uint8).copy()
        data[rng.integers(120, size=2)] = rng.integers(4, size=2)
        Path("a.png").write_bytes(data[: rng.choice([len(data), 150])].tobytes())
        try:
            assert shown("a.png").shape == (16, 16, 3)
        except InputError as error:
            causes.append(str(error))
    assert causes and all("a.png (" in cause for cause in causes)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_working_in_strips_changes_no_pixel(orientation, monkeypatch):
    monkeypatch.setattr(colours, "_STRIP_PIXELS", 500)
    exif = Image.Exif()
    exif[0x0112] = orientation
    size = np.random.default_rng(orientation).integers(30, 120, 2)
    noise(orientation, size).save("a.png", icc_profile=SRGB, exif=exif)
    whole = ImageOps.exif_transpose(Image.open("a.png"))
    assert np.array_equal(shown("a.png", 32), whole.resize((32, 32), Image.Resampling.BILINEAR))


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak memory from /proc")
def test_memory_holds_one_large_picture_at_a_time():
    for number in range(2):
        Image.new("RGB", (6000, 5000), (number, 0, 0)).save(f"{number}.png", compress_level=1)
    script = """
from pathlib import Path
from dermadapt.data.pixels import Pixels
def peak(): return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024
before = peak()
Pixels(16).scan("test", ["0.png", "1.png"])
print(peak() - before)
"""
    assert int(python("-c", script).split()[-1]) < 1.9 * (6000 * 5000 * 4)


@pytest.mark.parametrize("suffix", [".jp2", ".ppm"])
@pytest.mark.parametrize("bits", [12, 16])
def test_deep_colour_in_rare_formats_keeps_its_colours(suffix, bits):
    import cv2

    colour = np.array([200, 120, 255])
    samples = np.full((64, 64, 3), colour[::-1] * (2**bits - 1) // 255, np.uint16)
    cv2.imwrite(name := f"deep{suffix}", samples)
    pixels = Pixels(8)
    found = pixels[pixels.scan("test", [name]).key[0]].astype(int)
    assert np.abs(found - colour).max() <= 2

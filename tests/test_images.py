"""Folders and image files as people bring them, and the cache that holds them."""

import os
import stat
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
from helpers import noise, write_images
from PIL import Image, ImageCms

from dermadapt import InputError, cache
from dermadapt.data import pixels
from dermadapt.data.pixels import Pixels, scan_domain
from dermadapt.reading.domain import read_domain


def shown(path, side=16):
    return Pixels(side)[scan_domain(read_domain(path), side).key[0]]


@pytest.mark.parametrize(
    ("name", "image", "colour"),
    [
        *(
            (f"a{suffix}", Image.new("RGB", (30, 20), (200, 100, 50)), (200, 100, 50))
            for suffix in (".JPG", ".jpeg", ".png", ".tif", ".bmp", ".webp")
        ),
        ("grey.png", Image.new("L", (9, 9), 70), (70, 70, 70)),
        ("palette.png", Image.new("RGB", (9, 9), (200, 100, 50)).quantize(), (200, 100, 50)),
        ("opaque.png", Image.new("RGBA", (9, 9), (200, 100, 50, 255)), (200, 100, 50)),
        ("clear.png", Image.new("RGBA", (9, 9), (0, 0, 0, 0)), (255, 255, 255)),
        ("cmyk.jpg", Image.new("CMYK", (9, 9), (0, 255, 255, 0)), (255, 0, 0)),
        ("deep.png", Image.fromarray(np.full((9, 9), 100 * 257, np.uint16)), (100, 100, 100)),
        ("deep.tif", Image.fromarray(np.full((9, 9), 100 * 257, np.uint16)), (100, 100, 100)),
    ],
)
def test_each_kind_of_file_gives_the_picture_a_viewer_shows(name, image, colour):
    image.save(name)
    assert np.abs(shown(name).astype(int) - colour).max() <= 3


def test_exif_rotation_and_colour_profiles():
    (upright := noise(0)).save("upright.png")
    exif = Image.Exif()
    exif[0x0112] = 6
    upright.transpose(Image.Transpose.ROTATE_90).save("turned.png", exif=exif)
    upright.save(
        "srgb.png", icc_profile=ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    )
    upright.save("broken.png", icc_profile=b"not a profile")
    for name in ("turned.png", "srgb.png", "broken.png"):
        assert np.array_equal(shown(name), shown("upright.png"))


def test_clutter_is_ignored_and_folders_name_classes():
    write_images(
        "f", ["MEL/a.jpg", "Naevus/deep/b.jpg", "MEL/a_superpixels.png", "MEL/a_Segmentation.png"]
    )
    for clutter in (".DS_Store", "MEL/._a.jpg", "Thumbs.db", "LICENSE.txt", "MEL/c.dcm"):
        Path("f", clutter).write_text("x")
    domain = read_domain("f")
    assert dict(zip(domain.rows.image, domain.rows.label, strict=True)) == {
        "MEL/a.jpg": "melanoma",
        "Naevus/deep/b.jpg": "nevus",
    }
    assert "c.dcm" in domain.notes[0]


def test_bad_files_are_counted_and_named_in_one_error():
    write_images(".", ["good.jpg", "cut.jpg"])
    Path("cut.jpg").write_bytes(Path("cut.jpg").read_bytes()[:-200])
    Path("empty.jpg").touch()
    Path("t.csv").write_text("image\ngood.jpg\ncut.jpg\nempty.jpg\ngone.jpg\n")
    with pytest.raises(InputError, match=r"3 images.*gone.*missing.*cut.*truncated.*empty"):
        read_domain("t.csv")
    with pytest.raises(InputError, match="2 images"):
        scan_domain(read_domain("."), 16)


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [10_001, 60_000])
def test_an_oversized_image_is_refused_from_its_header(side):
    noise(0).save("huge.png")
    data = bytearray(Path("huge.png").read_bytes())
    data[16:24] = struct.pack(">II", side, side)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    Path("huge.png").write_bytes(data)
    with pytest.raises(InputError, match="100 megapixels"):
        shown("huge.png")


def test_an_image_is_decoded_once_until_it_is_replaced(empty_cache, monkeypatch):
    decoded, decode = [], pixels.decode_square
    monkeypatch.setattr(pixels, "decode_square", lambda *a: decoded.append(a) or decode(*a))
    noise(0).save("a.bmp")
    first, times = shown("a.bmp"), os.stat("a.bmp")
    assert np.array_equal(first, shown("a.bmp")) and len(decoded) == 1
    noise(1).save("a.bmp")
    os.utime("a.bmp", ns=(times.st_atime_ns, times.st_mtime_ns))
    assert not np.array_equal(first, shown("a.bmp"))


@pytest.mark.parametrize(
    "damage", [lambda b: b[:100], lambda b: b"", lambda b: bytes(len(b)), lambda b: bytes(4)]
)
def test_a_damaged_entry_is_made_again(damage, empty_cache):
    noise(0).save("a.png")
    expected = shown("a.png")
    (entry,) = Pixels(16).store.folder.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert np.array_equal(shown("a.png"), expected)


def test_the_cache_is_private_and_clears_only_its_own(empty_cache, command):
    noise(0).save("a.png")
    shown("a.png")
    for path in [cache.location(), *cache.location().rglob("*")]:
        assert os.name != "posix" or not stat.S_IMODE(path.stat().st_mode) & 0o077
    (empty_cache / "mine.txt").touch()
    assert str(cache.location()) in command("cache")[1] and cache.size() > 0
    command("cache", "--clear")
    assert [path.name for path in empty_cache.iterdir()] == ["mine.txt"]


def test_a_cache_that_cannot_be_written_gives_the_remedy(empty_cache):
    empty_cache.write_text("a file where the folder should be")
    noise(0).save("a.png")
    with pytest.raises(InputError, match="DERMADAPT_CACHE"):
        shown("a.png")

"""Near copies are recognised by their content, and distinct lesions are not."""

import numpy as np
import pandas as pd
import pytest
from helpers import SHARED, needs_shared, noise, tiny_data
from PIL import Image, ImageEnhance

from dermadapt.data import copies
from dermadapt.data.synthetic import write_clinics
from dermadapt.reading.perceptual_hash import perceptual_hash

CHANGES = {
    "recompressed": lambda image: image,
    "resized": lambda image: image.resize((image.width // 2, image.height // 3)),
    "flipped": lambda image: image.transpose(Image.Transpose.FLIP_TOP_BOTTOM),
    "turned": lambda image: image.transpose(Image.Transpose.ROTATE_270),
    "darkened": lambda image: ImageEnhance.Brightness(image).enhance(0.75),
    "augmented": lambda image: image.resize((320, 320)).rotate(13).convert("L"),
}


def check_copies_are_found(originals, change):
    names = [f"copy{number}.jpg" for number in range(len(originals))]
    for original, name in zip(originals, names, strict=True):
        CHANGES[change](Image.open(original)).save(name, quality=60)
    table = pd.DataFrame({"image": originals, "label": np.resize(["mel", "nv"], len(names))})
    copied, half = table.assign(image=names), len(names) // 2

    splits = tiny_data(pd.concat([table, copied])).splits
    assert splits.summary[0]["lesions"] == len(names)
    assert set(splits.train.index % len(names)).isdisjoint(splits.validation.index % len(names))
    scored = tiny_data(table[:half], copied).splits.test.labels >= 0
    assert list(scored) == [False] * half + [True] * half


@pytest.mark.parametrize("change", CHANGES)
def test_copies_stay_on_one_side_and_are_not_scored(change):
    originals = [f"{number}.png" for number in range(8)]
    for number, name in enumerate(originals):
        noise(number, (18, 24)).resize((200, 150)).save(name)
    check_copies_are_found(originals, change)


@needs_shared
@pytest.mark.parametrize("change", CHANGES)
def test_copies_of_real_photographs(change):
    check_copies_are_found(sorted(map(str, (SHARED / "data/fullsize").iterdir()))[:12], change)


def test_generated_lesions_and_blank_pictures_are_all_distinct(tmp_path):
    splits = tiny_data(*write_clinics(tmp_path, count=150, side=48)).splits
    assert [domain["lesions"] for domain in splits.summary] == [150, 150]
    assert (splits.test.labels >= 0).all()
    names = [f"blank{number}.png" for number in range(6)]
    for number, name in enumerate(names):
        Image.new("RGB", (40, 40), (40 * number, 90, 90)).save(name)
    blank = pd.DataFrame({"image": names, "label": ["mel", "nv"] * 3})
    assert tiny_data(blank).splits.summary[0]["lesions"] == 6


@pytest.mark.parametrize(("detail", "size"), [((4, 4), 4), ((4, 4), 96), ((8, 8), 8), ((1, 2), 64)])
def test_pictures_with_little_detail_do_not_match_by_chance(detail, size):
    names = [f"{number}.bmp" for number in range(100)]
    for number, name in enumerate(names):
        noise(number, detail).resize((size, size)).save(name)
    table = pd.DataFrame({"image": names, "label": ["mel", "nv"] * 50})
    assert tiny_data(table).splits.summary[0]["lesions"] == 100


def test_the_search_finds_copies_among_many_and_is_made_once(monkeypatch):
    rng = np.random.default_rng(0)
    originals = rng.normal(128, 20, (500, 64, 64)).astype(np.float32)
    changed = np.rot90(originals, axes=(1, 2)) + rng.normal(0, 4, originals.shape)
    first, second = ([perceptual_hash(x) for x in each] for each in (originals, changed))
    for numbers in (copies.find_copies(first + second), copies.find_copies(first, among=second)):
        assert [numbers[text] for text in first] == [numbers[text] for text in second]
        assert len(set(numbers.values())) == 500
    monkeypatch.delattr(copies, "_search")
    assert copies.find_copies(first[::-1], among=second) == numbers

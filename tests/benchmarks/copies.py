"""Measures the search for near copies, for `docs/images.md`.

python tests/benchmarks/copies.py merges ../shared/data/domains/HAM.csv --sheet pairs.png
python tests/benchmarks/copies.py recall ../shared/data/domains/HAM.csv
python tests/benchmarks/copies.py scale 100000
"""

import argparse
import os
import resource
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image, ImageEnhance, ImageFilter, ImageOps

from dermadapt.data.copies import find_copies
from dermadapt.data.leaks import number_pictures
from dermadapt.data.pixels import Pixels, scan_domain
from dermadapt.reading.domain import read_domain
from dermadapt.reading.perceptual_hash import HASH_LENGTH, PREFIX

SIDE = 32
rng = np.random.default_rng(0)


def cropped(image, share, offset):
    """Cut `share` off the width and the height, and `offset` of that from the top and left."""
    cut = np.array(image.size) * share
    return image.crop((*(cut * offset), *(image.size - cut * (1 - offset))))


def noisy(image):
    pixels = np.array(image)
    pixels[rng.random(pixels.shape[:2]) < 0.01] = 255
    return Image.fromarray(pixels)


def recoloured(image):
    gains = rng.uniform(0.8, 1.2, 3)
    return Image.fromarray((np.asarray(image) * gains).clip(0, 255).astype(np.uint8))


# Each copy is then saved as a JPEG of this quality.
CHANGES = {
    "JPEG at quality 75": (lambda image: image, 75),
    "JPEG at quality 30": (lambda image: image, 30),
    "half the size": (lambda image: image.reduce(2), 75),
    "64 pixels a side": (lambda image: image.resize((64, 64)), 75),
    "stretched": (lambda image: image.resize((640, 360)), 75),
    "flipped": (ImageOps.mirror, 75),
    "turned by 90°": (lambda image: image.transpose(Image.Transpose.ROTATE_90), 75),
    "square, turned by any angle": (
        lambda image: image.resize((320, 320)).rotate(rng.uniform(0, 360)),
        75,
    ),
    "4:3, turned by up to 15°": (
        lambda image: image.resize((400, 300)).rotate(rng.uniform(-15, 15)),
        75,
    ),
    "25% brighter": (lambda image: ImageEnhance.Brightness(image).enhance(1.25), 75),
    "recoloured": (recoloured, 75),
    "grey": (ImageOps.grayscale, 75),
    "blurred": (lambda image: image.filter(ImageFilter.GaussianBlur(image.width / 150)), 75),
    "1% white specks": (noisy, 75),
    "5% cropped, evenly": (lambda image: cropped(image, 0.05, 0.5), 75),
    "5% cropped, from two sides": (lambda image: cropped(image, 0.05, 0), 75),
    "10% cropped, evenly": (lambda image: cropped(image, 0.1, 0.5), 75),
}


def merges(arguments):
    """List the pictures that the search joins although their lesion ids differ."""
    rows = pd.concat([scan_domain(read_domain(table), SIDE) for table in arguments.given])
    rows = rows.drop_duplicates("path").reset_index(drop=True)
    lesions = rows["lesion"].where(rows["lesion"] != "", rows["path"])
    pictures = number_pictures(rows)
    joined = rows[lesions.groupby(pictures).transform("nunique") > 1]
    sets = [each for _, each in joined.groupby(pictures[joined.index])]
    print(f"{len(rows):,} images, {len(set(pictures)):,} pictures, {len(sets)} under several ids")
    sheet = Image.new("RGB", (3 * 160 * 4, 160 * (1 + len(sets) // 4)), "white")
    for number, each in enumerate(sets):
        print(*(f"{Path(row.path).stem} ({row.label})" for row in each.itertuples()))
        for place, path in enumerate(each["path"][:3]):
            corner = (160 * (3 * (number % 4) + place), 160 * (number // 4))
            sheet.paste(Image.open(path).resize((156, 156)), corner)
    if arguments.sheet:
        sheet.save(arguments.sheet)


def recall(arguments):
    """The share of altered copies that are traced to their own original among all the images."""
    rows = pd.concat([scan_domain(read_domain(table), SIDE) for table in arguments.given])
    chosen = rows.sample(min(200, len(rows)), random_state=0)
    hashes = {}
    with tempfile.TemporaryDirectory() as folder:
        paths = [f"{folder}/{number}.jpg" for number in range(len(chosen))]
        for name, (change, quality) in CHANGES.items():
            for original, path in zip(chosen["path"], paths, strict=True):
                change(Image.open(original).convert("RGB")).save(path, quality=quality)
            hashes[name] = list(Pixels(SIDE).scan(name, paths)["perceptual_hash"])
    for name, altered in hashes.items():
        numbers = find_copies(altered, among=rows["perceptual_hash"])
        pairs = zip(altered, chosen["perceptual_hash"], strict=True)
        print(f"| {name} | {np.mean([numbers.get(a, -1) == numbers[b] for a, b in pairs]):.1%} |")


def scale(arguments):
    """Time the search on random hashes, of which 1,000 have a copy with 15% of its digits new."""
    digits = rng.integers(16, size=(int(arguments.given[0]), HASH_LENGTH - len(PREFIX)), dtype="u1")
    digits[:, -2:] = 8  # the rank of an ordinary photograph
    kept = rng.random(digits[:1000].shape) > 0.15
    digits[-1000:][kept] = digits[:1000][kept]
    hashes = [PREFIX + row.tobytes().hex()[1::2] for row in digits]
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    with tempfile.TemporaryDirectory() as os.environ["DERMADAPT_CACHE"]:
        for run in ("first", "again"):
            start = time.process_time()
            found = len(hashes) - len(set(find_copies(hashes).values()))
            print(f"{run}: {time.process_time() - start:.2f} s, {found:,} copies")
    print(f"{(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1024:.0f} MB more")


if __name__ == "__main__":
    jobs = {job.__name__: job for job in (merges, recall, scale)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=jobs)
    parser.add_argument("given", nargs="+", help="tables, or for `scale` a number of images")
    parser.add_argument("--sheet", help="where `merges` draws the pictures that it joins")
    arguments = parser.parse_args()
    jobs[arguments.job](arguments)

"""Measures what docs/results.md shows: python tests/benchmarks/adapt_scores.py [SECTION...]

Each section writes its rows to docs/results/. With no section, prints the page's tables from those
files. Measuring needs ../shared and the pretrained weights.
"""

import logging
import sys
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
from PIL import Image, ImageDraw, ImageEnhance, ImageFilter

import dermadapt
from dermadapt.reading.domain import read_domain
from dermadapt.workflows.recipe import Recipe

ROOT = Path(__file__).resolve().parents[2]
DATA, RESULTS = ROOT.parent / "shared/data", ROOT / "docs/results"
CLINICS = {
    "HAM10000": ["HA", "HLH", "HLP"],
    "BCN20000": ["BLP"],
    "MSK": ["M", "MA", "MLH", "MU"],
    "MILK10k": ["MILK", "MILKC"],
}
TARGETS = [name for names in CLINICS.values() for name in names]
STUDY = TARGETS[:7]
# HAM contains the other HAM10000 domains.
TARGETS_OF = {"H": TARGETS, "HAM": TARGETS[3:]}
CANCERS = ["melanoma", "bcc", "akiec"]
SCRATCH = TemporaryDirectory()
OUT = Path(SCRATCH.name)


@cache
def domain(name):
    return read_domain(DATA / f"domains/{name}.csv")


def run(source, target, seed=0, **changes):
    """One call of `adapt`, as a row. Its model stays in OUT until the next call."""
    settings = {"seed": seed, "recipe": Recipe(**changes), "overwrite": True}
    metrics = dermadapt.adapt(domain(source), domain(target), OUT, **settings).metrics
    scores, unadapted, read = (
        metrics["target"],
        metrics["candidates"]["not adapted"],
        metrics["domains"][-1],
    )
    row = {
        "source": source,
        "target": target,
        "seed": seed,
        "melanomas": read["classes"]["melanoma"],
        **{
            name: scores[name]
            for name in ("images", "auroc", "auprc", "sensitivity", "specificity")
        },
        **{f"flagged_{name}": scores.get(f"sensitivity_{name}") for name in CANCERS[1:]},
        "auroc_not_adapted": unadapted["auroc"],
        "auprc_not_adapted": unadapted["auprc"],
        "warned": sum(metrics["warnings"].values()) / read["images"],
        **{
            name: metrics[name]
            for name in ("threshold_basis", "camera_overlap", "neighbour_weight")
        },
        "expected_change": metrics["expected_change"],
        "brier": scores["brier"],
        **{f"prevalence_{name}": metrics["prevalence"][name] for name in ("true", "used")},
    }
    print(*(f"{v:.3f}" if isinstance(v, float) else v for v in row.values()), flush=True)
    return row


def scores():
    for seed in range(3):
        for source, targets in TARGETS_OF.items():
            yield from (run(source, target, seed) for target in targets)


def other_source():
    """A source from another clinic, whose pictures are soft."""
    for target in ["HLH", "BLP", "MILK", "MILKC"]:
        yield run("M", target)


def zoomed_out(image):
    skin = np.median(np.asarray(image).reshape(-1, 3), 0).astype(int)
    canvas = Image.new("RGB", image.size, tuple(skin))
    canvas.paste(image.reduce(2), (image.width // 4, image.height // 4))
    return canvas


DAMAGE = {
    "blurred by 2 pixels": lambda image: image.filter(ImageFilter.GaussianBlur(2)),
    "blurred by 5 pixels": lambda image: image.filter(ImageFilter.GaussianBlur(5)),
    "shrunk to 56 pixels": lambda image: image.resize((56, 56), Image.Resampling.BILINEAR),
    "half the size in the frame": zoomed_out,
    "half as bright": lambda image: ImageEnhance.Brightness(image).enhance(0.5),
    "half the contrast": lambda image: ImageEnhance.Contrast(image).enhance(0.5),
}


def document(rng):
    page = Image.new("RGB", (600, 800), tuple(rng.integers(205, 256, 3)))
    for line in range(rng.integers(5, 30)):
        text = f"Consent form, field {line}: ________ {rng.integers(10**9)}"
        ImageDraw.Draw(page).text((40, 30 + 25 * line), text, "black", font_size=20)
    return page


def classified(images):
    with TemporaryDirectory() as folder:
        for number, image in enumerate(images):
            image.save(f"{folder}/{number}.png", compress_level=1)
        return dermadapt.classify(OUT / "model.ckpt", folder).predictions


def robustness():
    rng = np.random.default_rng(1)
    office = sorted((DATA / "office31").glob("*/*/*.jpg"))
    not_skin = {
        "office photographs": [Image.open(path) for path in rng.choice(office, 100, replace=False)],
        "documents": [document(rng) for _ in range(20)],
    }
    for source, target in [("H", "M"), ("H", "BLP"), ("H", "MILK"), ("HAM", "MILK")]:
        run(source, target)
        rows, flagged = domain(target).rows, pd.read_csv(OUT / "predictions.csv").flagged
        paths = rows.path[(rows.label == "melanoma") & flagged].sample(30, random_state=0)
        pair = {"source": source, "target": target}
        for name, damage in DAMAGE.items():
            found = classified(damage(Image.open(path)) for path in paths)
            yield {**pair, "pictures": name, **counts(found)}
        for name, images in not_skin.items():
            yield {**pair, "pictures": name, **counts(classified(images))}


def counts(found):
    warned = (found.warning != "").sum()
    return {"images": len(found), "flagged": found.flagged.sum(), "warned": warned}


def print_table(table):
    table = table.reset_index()
    for row in [table.columns, ["---"] * table.shape[1], *table.itertuples(index=False)]:
        print("|", " | ".join(f"{x:.3f}" if isinstance(x, float) else str(x) for x in row), "|")
    print()


def print_tables():
    runs = pd.read_csv(RESULTS / "scores.csv").assign(
        change=lambda rows: rows.auroc - rows.auroc_not_adapted
    )
    for source, rows in runs.groupby("source"):
        means = rows.groupby("target", sort=False).mean(numeric_only=True).drop(columns="seed")
        groups = {"the study's": means.index.intersection(STUDY), "all": means.index}
        totals = {name: means.loc[targets].mean() for name, targets in groups.items()}
        clinics = [means.reindex(names).mean() for names in CLINICS.values()]
        totals["clinics alike"] = pd.DataFrame(clinics).mean()
        print(f"From {source}. Worst change of a run: {rows.change.min():+.4f}.")
        print_table(pd.concat([means, pd.DataFrame(totals).T]))
        print_table(rows.groupby("target", sort=False).sensitivity.agg(["min", "max"]))
    print_table(pd.read_csv(RESULTS / "other_source.csv").set_index("source"))
    pictures = pd.read_csv(RESULTS / "robustness.csv").groupby("pictures", sort=False)
    print_table(pictures.sum(numeric_only=True))


if __name__ == "__main__":
    logging.disable(logging.INFO)
    RESULTS.mkdir(exist_ok=True)
    for section in sys.argv[1:]:
        measure = {f.__name__: f for f in (scores, other_source, robustness)}[section]
        pd.DataFrame(measure()).round(4).to_csv(RESULTS / f"{section}.csv", index=False)
    if len(sys.argv) == 1:
        print_tables()

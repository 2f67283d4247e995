"""Times every interface, and prints ratios and peak memory: python tests/benchmarks/speed.py

Needs ../shared, pretrained weights, Linux and idle cores. Name sections to run only those.
"""

import json
import os
import shutil
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import cycle
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
import yaml
from PIL import Image

HERE = Path(__file__).resolve().parent
SHARED = HERE.parents[2] / "shared"
DOMAINS = SHARED / "data/domains"
PAIR = [DOMAINS / "HLH.csv", DOMAINS / "BLP.csv"]
DATA = ["--data.source", PAIR[0], "--data.target", PAIR[1]]
STEPS = 40 if shutil.which("nvidia-smi") else 4


def run(*arguments, cache="cache"):
    """Run Python afresh. Gives its seconds, its peak memory in GB, and its output."""
    environment = {**os.environ, "DERMADAPT_CACHE": cache, "PYTHONPATH": str(HERE)}
    started = time.perf_counter()
    with open("output.txt", "w+") as output:
        command = [sys.executable, *map(str, arguments)]
        process = subprocess.Popen(command, env=environment, stdout=output, stderr=output)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - started
        output.seek(0)
        text = output.read()
    if status and "fti" not in arguments:
        raise RuntimeError(text)
    return seconds, usage.ru_maxrss / 2**20, text


def command(*arguments, **options):
    return run("-m", "dermadapt", *arguments, **options)


def measured(text):
    return json.loads(text[text.rindex('{"images_per_second') :].splitlines()[0])


def row(work, result, memory=None):
    print(f"| {work} | {result} | {'' if memory is None else f'{memory:.1f} GB'} |", flush=True)


def timed(work, *arguments, **options):
    seconds, memory, _ = command(*arguments, **options)
    row(work, f"{seconds:.2f} s", memory)


def repeated(originals, folder, count):
    """Copies that each end in other bytes, after the picture, and so are each decoded again."""
    files = sorted(originals.iterdir())
    folder.mkdir(exist_ok=True)
    for number, file in zip(range(count), cycle(files)):
        (folder / f"{number}.jpg").write_bytes(file.read_bytes() + str(number).encode())
    return folder


def photographs(count):
    """JPEGs of 12 megapixels, from real pictures with a sensor's noise added."""
    if not Path("enlarged").exists():
        # In another process, since a command's peak memory starts from this one's.
        with ProcessPoolExecutor(1) as pool:
            pool.submit(enlarge, Path("enlarged")).result()
    return repeated(Path("enlarged"), Path(f"photographs-{count}"), count)


def enlarge(folder):
    folder.mkdir()
    noise = np.random.default_rng(0).integers(8, size=(3000, 4000, 3), dtype=np.uint8)
    for file in (SHARED / "data/fullsize").iterdir():
        pixels = np.minimum(Image.open(file).resize((4000, 3000)), 247) + noise
        Image.fromarray(pixels).save(folder / file.name, quality=92)


def model(backbone="resnet50.tv_in1k"):
    if not Path(backbone).exists():
        brief = ["--trainer.max_steps=1", "--trainer.limit_val_batches=0", "--data.batch_size=2"]
        command(
            "fit",
            *DATA,
            f"--model.backbone={backbone}",
            *brief,
            f"--trainer.default_root_dir={backbone}",
        )
    return next(Path(backbone).rglob("*.ckpt"))


def contenders(backbone, *, pretrained):
    fit = ["-m", "dermadapt", "fit", *DATA, "--model.strategy=DANN"]
    fit += [f"--model.backbone={backbone}", f"--model.pretrained={str(pretrained).lower()}"]
    fit += [f"--trainer.max_steps={STEPS + 3}", "--trainer.limit_val_batches=0"]
    fit += ["--trainer.callbacks=probes.Throughput"]
    plain = [SHARED / "baseline/plain_loop.py", *PAIR, f"--steps={STEPS}", f"--backbone={backbone}"]
    plain += [] if pretrained else ["--random-weights"]
    found = {
        "the plain loop": plain,
        "`fit`": fit,
        "`fit` in float32": [*fit, "--trainer.precision=32-true"],
    }
    if shutil.which("nvidia-smi"):
        found["`fit` in bf16-mixed"] = [*fit, "--trainer.precision=bf16-mixed"]
        found["the plain loop, all workers"] = [*plain, f"--workers={os.cpu_count() // 2}"]
    return found


def race(work, commands, rounds):
    runs = [{name: run(*arguments) for name, arguments in commands.items()} for _ in range(rounds)]
    speed = {n: np.mean([measured(r[n][2])["images_per_second"] for r in runs]) for n in commands}
    for name, rate in speed.items():
        ratio = rate / speed["the plain loop"]
        row(f"{work}: {name}", f"{rate:.1f} images/s, {ratio:.2f}×", runs[0][name][1])


def training():
    from_python = {"a stock `Trainer`": [HERE / "probes.py", "fit", *PAIR, STEPS]}
    race("DANN, ResNet-50", contenders("resnet50.tv_in1k", pretrained=True) | from_python, 2)


def transformer():
    race("DANN, ViT-S/16", contenders("vit_small_patch16_224", pretrained=False), 1)


def strategies():
    speed = measured(run(HERE / "probes.py", "strategies", *PAIR)[2])["images_per_second"]
    for name, rate in speed.items():
        row(f"{name} against DANN, for each image", f"{rate / speed['DANN']:.2f}×")


def classifying():
    originals = SHARED / "data/fullsize"
    folders = {
        "32 JPEGs of 0.3 to 1 megapixel": originals,
        "160 JPEGs of 0.3 to 1 megapixel": repeated(originals, Path("originals"), 160),
        "64 JPEGs of 12 megapixels": photographs(64),
    }
    for name, folder in folders.items():
        runs = [run(HERE / "probes.py", "classify", model(), folder, w) for w in ("plain", "ours")]
        plain, ours = (measured(text)["images_per_second"] for _, _, text in runs)
        work = f"`classify` against a plain loop, {name}"
        row(work, f"{ours:.1f} images/s, {ours / plain:.2f}×", runs[1][1])


def starting():
    for arguments in (["--help"], ["fti"], ["domains", "--help"]):
        row(f"`dermadapt {' '.join(arguments)}`", f"{command(*arguments)[0]:.2f} s")


def loading():
    rate = measured(run(HERE / "probes.py", "load", *PAIR)[2])["images_per_second"]
    row("augmented batches from the cache, on one core", f"{rate:,.0f} images/s")


def scaling():
    table = pd.read_csv(DOMAINS / "H.csv")
    table["image"] = [str(DOMAINS / name) for name in table.image]
    for count in (460, 4600):
        table[:count].to_csv("some.csv", index=False)
        probe = partial(run, HERE / "probes.py", cache=f"cache-{count}")
        _, memory, text = probe("prepare", "some.csv")
        seconds = count / measured(text)["images_per_second"]
        row(f"preparing {count:,} images", f"{seconds:.2f} s", memory)
        for workers, ranks in [(0, 1), (2, 1), (0, 2)]:
            found = measured(probe("feed", "some.csv", workers, ranks)[2])
            row(
                f"feeding {count:,} images, with workers: {workers}, ranks: {ranks}",
                f"{found['images_per_second']:,.0f} images/s a rank, {found['private']} MB private",
            )


def interfaces():
    vit, small = "vit_small_patch14_dinov2.lvd142m", SHARED / "data/fullsize"
    resnet = ["--ckpt_path", model()]
    timed("`predict`, ResNet-50, 32 images", "predict", *resnet, "--data.target", small)
    large = ["--data.target", photographs(64), "--overwrite"]
    timed("`predict`, ResNet-50, 64 of 12 megapixels", "predict", *resnet, *large, cache="other")
    timed("`test`, ResNet-50, 297 images", "test", *resnet, "--data.target", PAIR[1])
    timed(
        "`classify`, ViT-S, 64 of 12 megapixels",
        "classify",
        model(vit),
        photographs(64),
        "--out=c.csv",
    )
    timed("`export`, ResNet-50", "export", model(), "--out=resnet.onnx")
    timed("`adapt`, 220 images to 32", "adapt", PAIR[0], small, "--out=small")
    timed("`adapt`, then to 64 of 12 megapixels", "adapt", PAIR[0], photographs(64), "--out=large")
    timed("`export`, `adapt`'s model", "export", "small/model.ckpt", "--out=adapt.onnx")
    timed("`shift`, 220 images to 297", "shift", *PAIR, "--out=shift")
    timed("`shift`, then to 64 of 12 megapixels", "shift", PAIR[0], photographs(64), "--out=far")
    metadata = SHARED / "data/metadata"
    timed(
        "`domains`, 100 rows", "domains", metadata / "isic_export_2024.csv", "--clinic=M", "--out=m"
    )
    published = [metadata / "HAM10000_metadata.csv", *metadata.glob("ISIC_2019*")]
    timed("`domains`, 60,677 rows", "domains", *published, "--out=published")
    grid = yaml.safe_load((HERE.parents[1] / "configs/laptop.yaml").read_text())
    grid |= {"source": str(PAIR[0]), "targets": [str(PAIR[1])], "seeds": [0], "folds": 2}
    Path("grid.yaml").write_text(yaml.safe_dump(grid))
    timed(
        "`benchmark`, 24 runs, features included", "benchmark", "--config=grid.yaml", "--out=grid"
    )


if __name__ == "__main__":
    sections = [
        training,
        transformer,
        strategies,
        classifying,
        starting,
        loading,
        scaling,
        interfaces,
    ]
    print("| work | result | peak memory |\n|---|---|---|")
    with TemporaryDirectory() as scratch:
        os.chdir(scratch)
        for section in sections:
            if section.__name__ in sys.argv or len(sys.argv) == 1:
                section()

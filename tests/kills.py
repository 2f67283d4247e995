"""Kills a command at random moments until it finishes: kills.py SEED ARGUMENT...

It first runs unbroken in `unbroken/`, and then in `killed/`. Each try is a fork, to spare the
imports. `fit` resumes from its newest checkpoint, and every checkpoint left behind must load.
"""

import multiprocessing
import os
import random
import sys
import time
from importlib import import_module
from pathlib import Path

from dermadapt.cli.main import main
from dermadapt.model.checkpoint import read_checkpoint


def attempt(folder, arguments):
    os.chdir(folder)
    os.environ["DERMADAPT_CACHE"] = "cache"
    saved = sorted(Path().rglob("*.ckpt"), key=os.path.getmtime)
    for checkpoint in saved:
        read_checkpoint(checkpoint)
    resume = [f"--ckpt_path={saved[-1]}"] if saved and arguments[0] == "fit" else []
    sys.exit(main([*arguments, *resume]))


def finishes(folder, arguments, seconds=None):
    Path(folder).mkdir(exist_ok=True)
    process = multiprocessing.get_context("fork").Process(target=attempt, args=(folder, arguments))
    process.start()
    process.join(seconds)
    process.kill()
    process.join()
    assert process.exitcode <= 0, f"a try in {folder} failed"
    return process.exitcode == 0


if __name__ == "__main__":
    for module in ("dermadapt.cli.training", "dermadapt.workflows.adapt"):
        import_module(module)
    rng, command, started = random.Random(sys.argv[1]), sys.argv[2:], time.monotonic()
    assert finishes("unbroken", command)
    whole, kills = time.monotonic() - started, 0
    while not finishes("killed", command, whole * rng.uniform(0.1, 0.4) * (1 + kills / 3)):
        kills += 1
    print(f"kills: {kills}")

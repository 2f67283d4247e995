"""What speed.py times from inside a process. Each probe prints one line of JSON."""

import json
import os
import re
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import timm
import torch
from lightning import Callback, Trainer
from PIL import Image
from torchvision import transforms

import dermadapt
from dermadapt import DomainAdapter, DomainDataModule
from dermadapt.strategies.combination import built_in


def report(value, **more):
    print("\n" + json.dumps({"images_per_second": value, **more}), file=sys.__stdout__, flush=True)


class Throughput(Callback):
    """Images through the backbone each second, after some steps of warming up."""

    def __init__(self, warm_up: int = 3):
        self.warm_up, self.times = warm_up, []

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        if trainer.global_step in (self.warm_up, trainer.max_steps):
            outputs["loss"].item()
        self.times.append(time.perf_counter())
        self.images = len(batch.source.images) * (1 if batch.target is None else 2)

    def on_train_end(self, trainer, module):
        self.steps = np.diff(self.times[self.warm_up - 1 :])
        report(self.images / self.steps.mean())


def fit(source, target, steps, strategy="DANN", warm_up=3):
    clock = Throughput(warm_up)
    trainer = Trainer(max_steps=int(steps) + warm_up, callbacks=[clock], limit_val_batches=0)
    data = DomainDataModule(source, target, max_target=32)
    trainer.fit(DomainAdapter(strategy), data)
    return clock.images / clock.steps.min()


def strategies(source, target):
    rounds = [{n: fit(source, target, 3, n, warm_up=2) for n in built_in()} for _ in range(2)]
    report({name: max(rates[name] for rates in rounds) for name in built_in()})


def private_megabytes(process):
    """The anonymous memory of a process and its descendants, with shared pages counted once."""
    own = re.search(r"Pss_Anon: +(\d+)", Path(f"/proc/{process}/smaps_rollup").read_text())
    children = " ".join(f.read_text() for f in Path(f"/proc/{process}/task").glob("*/children"))
    return int(own[1]) // 1024 + sum(map(private_megabytes, children.split()))


class Feeding(Throughput):
    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        if batch_idx == trainer.max_steps - 1:
            self.private = private_megabytes(os.getpid())

    def on_train_end(self, trainer, module):
        if trainer.is_global_zero:
            seconds = np.diff(self.times[self.warm_up :]).mean()
            report(self.images / seconds, private=self.private)


def feed(table, workers, ranks):
    """Train a network that costs next to nothing, so that what is left is the data's share."""
    data = DomainDataModule(table, table, num_workers=int(workers))
    model = DomainAdapter("BatchNormOnly", torch.nn.Conv2d(3, 8, 1, stride=32))
    settings = {"limit_val_batches": 0, "enable_progress_bar": False, "accelerator": "cpu"}
    Trainer(max_steps=300, devices=int(ranks), callbacks=[Feeding()], **settings).fit(model, data)


def classify(checkpoint, folder, whose):
    files = sorted(Path(folder).iterdir())

    def plain():
        stored = torch.load(checkpoint)["state_dict"]
        prefix = "predictor.network.encoder.backbone."
        network = timm.create_model("resnet50", num_classes=0).eval()
        network.load_state_dict(
            {k.removeprefix(prefix): v for k, v in stored.items() if prefix in k}
        )
        steps = [transforms.Resize((256, 256)), transforms.CenterCrop(224), transforms.ToTensor()]
        prepare = transforms.Compose([*steps, transforms.Normalize(0.45, 0.225)])
        with torch.inference_mode():
            for start in range(0, len(files), 16):
                chunk = files[start : start + 16]
                network(torch.stack([prepare(Image.open(file).convert("RGB")) for file in chunk]))

    def ours():
        with TemporaryDirectory() as os.environ["DERMADAPT_CACHE"]:
            dermadapt.classify(checkpoint, folder)

    def rate(work):
        started = time.perf_counter()
        work()
        return len(files) / (time.perf_counter() - started)

    report(max(rate(plain if whose == "plain" else ours) for _ in range(2)))


def load(source, target):
    loader = DomainDataModule(source, target, steps_per_epoch=200).train_dataloader()
    started = time.perf_counter()
    images = sum(len(batch.source.images) + len(batch.target.images) for batch in loader)
    report(images / (time.perf_counter() - started))


def prepare(table):
    started = time.perf_counter()
    splits = DomainDataModule(table).splits
    report((len(splits.train) + len(splits.validation)) / (time.perf_counter() - started))


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])

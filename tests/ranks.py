"""Run by test_strategies.py: fits every strategy on two processes and saves what each rank has."""

import copy
import os
import sys
import time
from pathlib import Path

import torch
from helpers import STRATEGIES, quiet_trainer, tiny_data, tiny_model
from lightning import Callback
from lightning.pytorch.callbacks import ModelCheckpoint

from dermadapt import InputError
from dermadapt.cache import CacheFolder


def note_cache_writes():
    """List this rank's new entries. Each kind waits until both ranks are at work on it."""
    write = CacheFolder.__setitem__

    def noted(folder, key, entry):
        kind = folder.folder.name.partition("-")[0]
        with open(f"{kind}-{os.environ.get('LOCAL_RANK', 0)}.txt", "a") as notes:
            print(key, file=notes)
        while kind != "copies" and len(list(Path().glob(f"{kind}-*.txt"))) < 2:
            assert time.monotonic() < deadline, f"one rank alone makes the {kind}"
            time.sleep(0.01)
        write(folder, key, entry)

    deadline, CacheFolder.__setitem__ = time.monotonic() + 120, noted
    return write


class Idle(Callback):
    """Notes whether ADDA's discriminator moved in the first step, which does not use it."""

    def on_train_batch_start(self, trainer, module, *_):
        self.before = [p.clone() for p in module.strategies.parameters()]

    def on_train_batch_end(self, trainer, module, *_):
        if trainer.global_step == 1:
            self.moved = not all(map(torch.equal, self.before, module.strategies.parameters()))


if __name__ == "__main__":
    two = {"devices": 2, "strategy": "ddp", "max_epochs": 2}
    plain_write = note_cache_writes()
    frozen = tiny_model(STRATEGIES["ADDA"](hidden=8), trainable_blocks=1)
    quiet_trainer(**two, callbacks=[idle := Idle()]).fit(frozen, tiny_data(*sys.argv[1:]))
    CacheFolder.__setitem__ = plain_write
    assert not idle.moved
    try:
        quiet_trainer(**two, sync_batchnorm=True).fit(frozen, tiny_data(*sys.argv[1:]))
    except InputError as error:
        Path("refusal.txt").write_text(str(error))
    assert torch.nn.SyncBatchNorm not in map(type, frozen.modules())

    for name, kind in STRATEGIES.items():
        saving = ModelCheckpoint(name, "{step}", every_n_train_steps=3, save_top_k=-1)
        trainer = quiet_trainer(**two, enable_checkpointing=True, callbacks=[saving])
        model, data = tiny_model(kind()), tiny_data(*sys.argv[1:])
        trainer.fit(model, data)
        state = copy.deepcopy(model.state_dict())
        scores = trainer.test(model, data, verbose=False)[0]
        trainer.predict(model, data)
        found = {"state": state, "scores": scores, "images": list(model.predictions.image)}
        if name == "ADDA":
            resumed = tiny_model(kind())
            quiet_trainer(**two).fit(resumed, data, ckpt_path=f"{name}/step=3.ckpt")
            found["resumed"] = resumed.state_dict()
        torch.save(found, f"{name}-{trainer.global_rank}.pt")

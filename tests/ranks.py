"""Run by test_strategies.py: fits every strategy on two processes and saves what each rank has."""

import sys

import torch
from helpers import STRATEGIES, quiet_trainer, tiny_data, tiny_model
from lightning.pytorch.callbacks import ModelCheckpoint

if __name__ == "__main__":
    two = {"devices": 2, "strategy": "ddp", "max_epochs": 2}
    for name, kind in STRATEGIES.items():
        saving = ModelCheckpoint(name, "{step}", every_n_train_steps=3, save_top_k=-1)
        trainer = quiet_trainer(**two, enable_checkpointing=True, callbacks=[saving])
        model, data = tiny_model(kind()), tiny_data(*sys.argv[1:])
        trainer.fit(model, data)
        state = {key: tensor.clone() for key, tensor in model.state_dict().items()}
        scores = trainer.test(model, data, verbose=False)[0]
        trainer.predict(model, data)
        found = {"state": state, "scores": scores, "images": list(model.predictions.image)}
        if name == "ADDA":
            resumed = tiny_model(kind())
            quiet_trainer(**two).fit(resumed, data, ckpt_path=f"{name}/step=3.ckpt")
            found["resumed"] = resumed.state_dict()
        torch.save(found, f"{name}-{trainer.global_rank}.pt")

"""Adapt a small network between two generated clinics: python examples/quickstart.py"""

from pathlib import Path
from tempfile import TemporaryDirectory

from lightning import Trainer

from dermadapt import DomainAdapter, DomainDataModule
from dermadapt.data.synthetic import write_clinics
from dermadapt.strategies import DANN

if __name__ == "__main__":
    with TemporaryDirectory() as folder:
        # With real images, name your own tables or folders, and keep the model's defaults.
        source, target = write_clinics(Path(folder))
        data = DomainDataModule(source, target, image_size=32, steps_per_epoch=100)
        model = DomainAdapter(DANN(hidden=128), backbone="test_resnet", pretrained=False)

        trainer = Trainer(max_epochs=2, default_root_dir=folder)
        trainer.fit(model, data)
        trainer.test(model, data)

        trainer.save_checkpoint(f"{folder}/model.ckpt")
        loaded = DomainAdapter.load_from_checkpoint(f"{folder}/model.ckpt")
        trainer.predict(loaded, DomainDataModule(target=f"{folder}/target"))
        print(loaded.predictions.head())

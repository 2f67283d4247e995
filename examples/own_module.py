"""A strategy inside your own LightningModule: python examples/own_module.py"""

from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from lightning import LightningModule, Trainer, seed_everything
from torch import Tensor, nn
from torch.nn import functional as F

from dermadapt import Context, DomainDataModule, Outputs
from dermadapt.data.batches import Batch, LabelledSamples
from dermadapt.data.synthetic import write_clinics
from dermadapt.strategies import DANN


class MyModule(LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.encoder = nn.Sequential(
            nn.Conv2d(3, 32, 5, stride=2),
            nn.ReLU(),
            nn.Conv2d(32, 32, 3, stride=2),
            nn.ReLU(),
            nn.AdaptiveAvgPool2d(1),
            nn.Flatten(),
        )
        self.head = nn.Linear(32, 2)
        self.strategy = DANN(hidden=64)
        self.strategy.setup(Context(feature_width=32, num_classes=2))

    def forward(self, images: Tensor) -> Outputs:
        features = self.encoder(images / 255 - 0.5)
        return Outputs(features, self.head(features))

    def training_step(self, batch: Batch) -> Tensor:
        source, target = self(batch.source.images), self(batch.target.images)
        self.strategy.progress = self.global_step / self.trainer.max_steps
        loss = F.cross_entropy(source.logits, batch.source.labels) + self.strategy(source, target)
        self.log("loss", loss, prog_bar=True)
        return loss

    def test_step(self, batch: LabelledSamples) -> None:
        is_right = self(batch.images).logits.argmax(1) == batch.labels
        self.log("accuracy", is_right.float().mean(), batch_size=len(is_right))

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), lr=3e-3)


if __name__ == "__main__":
    seed_everything(0)
    with TemporaryDirectory() as folder:
        data = DomainDataModule(*write_clinics(Path(folder), count=200), image_size=32)
        trainer = Trainer(max_steps=300, default_root_dir=folder)
        trainer.fit(model := MyModule(), data)
        (scores,) = trainer.test(model, data, verbose=False)
        print(f"Accuracy on the target: {scores['accuracy']:.2f}")

"""The project that `launcher init` writes, as a Lightning program.

It does what our job does. It validates before the first step and four times after it, and tests at
the end. It logs the loss, the gradient's norm and the rate every 50 steps, to a file and to
TensorBoard. It saves a checkpoint whenever the score improves. Lightning's progress bar and summary
are off, and AdamW is fused as ours is.
"""

import math
from importlib import import_module

import hydra
import lightning
import torch
from hydra.core.hydra_config import HydraConfig
from lightning.pytorch.callbacks import LearningRateMonitor, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from lightning.pytorch.utilities.types import OptimizerLRScheduler
from omegaconf import DictConfig
from torch.utils.data import DataLoader

Batch = tuple[torch.Tensor, torch.Tensor]


class Classify(lightning.LightningModule):
    def __init__(self, lr: float, steps: int) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.lr, self.steps = lr, steps
        self.model = import_module("spirals").network(width=64, num_classes=3)

    def training_step(self, batch: Batch) -> torch.Tensor:
        points, labels = batch
        loss = torch.nn.functional.cross_entropy(self.model(points), labels)
        self.log("train/loss", loss)
        return loss

    def on_before_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        gradients = [each.grad for each in self.parameters() if each.grad is not None]
        self.log("train/grad_norm", torch.nn.utils.get_total_norm(gradients, foreach=True))

    def validation_step(self, batch: Batch) -> None:
        self.log("val/accuracy", self._accuracy(batch))

    def test_step(self, batch: Batch) -> None:
        self.log("test/accuracy", self._accuracy(batch))

    def configure_optimizers(self) -> OptimizerLRScheduler:
        optimizer = torch.optim.AdamW(self.parameters(), self.lr, fused=True)
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, self._warmup_and_cosine)
        return {
            "optimizer": optimizer,
            "lr_scheduler": {"scheduler": scheduler, "interval": "step"},
        }

    def _accuracy(self, batch: Batch) -> torch.Tensor:
        points, labels = batch
        return (self.model(points).argmax(dim=1) == labels).float().mean()

    def _warmup_and_cosine(self, step: int) -> float:
        warmup = self.steps // 20
        if step < warmup:
            return (step + 1) / (warmup + 1)
        return (1 + math.cos(math.pi * (step - warmup) / (self.steps - warmup))) / 2


@hydra.main(version_base="1.3")
def main(config: DictConfig) -> None:
    lightning.seed_everything(config.seed, verbose=False)
    folder, spirals = HydraConfig.get().runtime.output_dir, import_module("spirals").Spirals
    train = DataLoader(spirals(2048, 3, 0.2), batch_size=64, shuffle=True, drop_last=True)
    val, test = (DataLoader(spirals(512, 3, 0.2, seed), batch_size=64) for seed in (1, 2))
    trainer = lightning.Trainer(
        accelerator="cpu",
        max_steps=config.steps,
        val_check_interval=config.steps // 4,
        check_val_every_n_epoch=None,
        num_sanity_val_steps=-1,
        log_every_n_steps=50,
        logger=[CSVLogger(folder), TensorBoardLogger(folder)],
        callbacks=[
            ModelCheckpoint(folder, monitor="val/accuracy", mode="max"),
            LearningRateMonitor("step"),
        ],
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    module = Classify(config.lr, config.steps)
    trainer.fit(module, train, val)
    trainer.test(module, test, verbose=False)


if __name__ == "__main__":
    main()

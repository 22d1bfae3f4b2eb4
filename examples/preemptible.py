"""A job that can be stopped at any moment. Start it again with the same command, and it ends with the same weights.

torchrun --nproc-per-node 2 examples/preemptible.py runs/digits
sbatch examples/preemptible.sbatch
"""

import argparse
import hashlib
import os
from pathlib import Path

import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, Subset

import lightning as L
from lightning.pytorch.callbacks import InvalidBatchRecorder, ModelCheckpoint, OnExceptionCheckpoint
from lightning.pytorch.utilities import InvalidLossPolicy
from lightning.pytorch.utilities.exceptions import SIGTERMException
from lightning.pytorch.utilities.types import OptimizerLRScheduler


class Digits(Dataset):
    """Simulates a dataset of files, of which a few are unreadable and a few contain NaN."""

    def __init__(self) -> None:
        images, labels = load_digits(return_X_y=True)
        self.images = torch.tensor(images / 16, dtype=torch.float32)
        self.labels = torch.tensor(labels)
        self.images[100::400, 0] = torch.nan

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        if index % 500 == 42:
            raise OSError(f"image {index} is truncated")
        return self.images[index], self.labels[index]


class Model(L.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.net = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Dropout(0.2), nn.Linear(128, 10))

    def training_step(self, batch: list[Tensor]) -> Tensor:
        return nn.functional.cross_entropy(self.net(batch[0]), batch[1])

    def validation_step(self, batch: list[Tensor]) -> None:
        self.log("accuracy", (self.net(batch[0]).argmax(1) == batch[1]).float().mean(), sync_dist=True)

    def on_train_start(self) -> None:
        print(f"Process {os.getpid()} trains from step {self.global_step}.", flush=True)

    def configure_optimizers(self) -> OptimizerLRScheduler:
        optimizer = torch.optim.AdamW(self.parameters())
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, int(self.trainer.estimated_stepping_batches))
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}


class OnSigtermCheckpoint(OnExceptionCheckpoint):
    """A save after a crash comes in mid-batch, so the last periodic checkpoint is the one that resumes exactly."""

    def on_exception(self, trainer: L.Trainer, pl_module: L.LightningModule, exception: BaseException) -> None:
        if isinstance(exception, SIGTERMException):
            super().on_exception(trainer, pl_module, exception)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path, help="for the checkpoints; all nodes must see it")
    parser.add_argument("--epochs", type=int, default=20)
    parser.add_argument("--accelerator", default="auto")
    args = parser.parse_args()

    L.seed_everything(0, verbose=False)
    digits = Digits()
    workers: dict = {"num_workers": 1, "persistent_workers": True}
    train = DataLoader(Subset(digits, range(1400)), 16, shuffle=True, **workers)
    validation = DataLoader(Subset(digits, range(1400, len(digits))), 32, **workers)

    devices = int(os.environ.get("LOCAL_WORLD_SIZE") or os.environ.get("SLURM_NTASKS_PER_NODE") or 1)
    trainer = L.Trainer(
        accelerator=args.accelerator,
        strategy="ddp",
        devices=devices,
        num_nodes=int(os.environ.get("WORLD_SIZE") or os.environ.get("SLURM_NTASKS") or 1) // devices,
        max_epochs=args.epochs,
        accumulate_grad_batches=3,
        invalid_loss_strategy=InvalidLossPolicy("never_skip", bad_samples="drop"),
        callbacks=[
            ModelCheckpoint(args.directory, every_n_train_steps=10, save_last=True, enable_version_counter=False),
            OnSigtermCheckpoint(args.directory),
            InvalidBatchRecorder(args.directory / "lost"),
        ],
        logger=False,
        enable_progress_bar=False,
    )
    trainer.fit(model := Model(), train, validation, ckpt_path="last")

    weights = nn.utils.parameters_to_vector(model.parameters()).detach().cpu().numpy()
    stats = trainer.invalid_loss_stats
    trainer.print(
        f"Done after {trainer.global_step} steps, {stats.invalid_batches} invalid batches and {stats.dropped_samples}"
        f" dropped samples. The weights' SHA-256 is {hashlib.sha256(weights.tobytes()).hexdigest()[:16]}."
    )


if __name__ == "__main__":
    main()

"""Trains a small CNN on scikit-learn's digits with two CPU ranks, through five kinds of bad data and a divergence.

Under "off", which is upstream's behaviour, each kind gets a run of its own. With the policy and
`DivergenceRollback`, one run meets them all.
"""

import contextlib
import gzip
import io
import logging
import re
import tempfile
import time
import warnings
from collections.abc import Collection
from datetime import timedelta
from pathlib import Path

import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.multiprocessing import ProcessExitedException, ProcessRaisedException
from torch.utils.data import DataLoader, Dataset

import lightning as L
from lightning.pytorch.callbacks import DivergenceRollback, EarlyStopping
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.utilities import InvalidLossPolicy

POLICY = InvalidLossPolicy(
    "never_skip", catch=(OSError,), uneven_inputs="pad", evaluation=True, spike_sigma=6, max_invalid_fraction=0.2
)
FAULTS = ("NaN", "unreadable file", "spike", "uneven shards", "bad validation batch", "divergence")
EPOCHS = 6
TIMEOUT = timedelta(seconds=10)  # ends a run whose ranks wait for each other


class Shard(Dataset):
    """A directory with one file for each batch."""

    def __init__(self, directory: Path) -> None:
        self.files = sorted(directory.iterdir())

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: int) -> list[Tensor]:
        return torch.load(io.BytesIO(gzip.decompress(self.files[index].read_bytes())), weights_only=True)


class DigitClassifier(L.LightningModule):
    """An ordinary module, with no code for invalid batches."""

    def __init__(self, data_directory: Path) -> None:
        super().__init__()
        self.data = data_directory
        self.net = nn.Sequential(
            nn.Conv2d(1, 16, 3, padding=1),
            nn.ReLU(),
            nn.Conv2d(16, 32, 3, stride=2, padding=1),
            nn.ReLU(),
            nn.Flatten(),
            nn.Linear(32 * 4 * 4, 10),
        )

    def training_step(self, batch: list[Tensor], batch_idx: int) -> Tensor:
        images, labels = batch
        return nn.functional.cross_entropy(self.net(images), labels)

    def validation_step(self, batch: list[Tensor], batch_idx: int) -> None:
        images, labels = batch
        self.log("val_loss", nn.functional.cross_entropy(self.net(images), labels), sync_dist=True)

    def on_train_epoch_end(self) -> None:
        self.log("epochs", self.current_epoch + 1.0)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=0.05, momentum=0.9)

    def train_dataloader(self) -> DataLoader:
        return DataLoader(Shard(self.data / f"train-{self.global_rank}"), batch_size=None)

    def val_dataloader(self) -> DataLoader:
        return DataLoader(Shard(self.data / f"val-{self.global_rank}"), batch_size=None)


class LearningRateSpike(L.Callback):
    """Causes a divergence: five optimizer steps of the fourth epoch use 1,000 times the learning rate."""

    def on_train_batch_start(self, trainer: L.Trainer, module: L.LightningModule, batch: object, index: int) -> None:
        if trainer.current_epoch == 3 and index in (10, 15):
            trainer.optimizers[0].param_groups[0]["lr"] *= 1000 if index == 10 else 1 / 1000


def write_shards(data_directory: Path, images: Tensor, labels: Tensor, faults: Collection[str]) -> None:
    batches = list(zip(images.clone().split(16), labels.split(16)))
    split_index = 46 if "uneven shards" in faults else 40
    shards = {
        "train-0": batches[:split_index],
        "train-1": batches[split_index:80],
        "val-0": batches[80:84],
        "val-1": batches[84:],
    }
    if "NaN" in faults:
        shards["train-1"][5][0][0, 0, 4, 4] = torch.nan  # one pixel is enough
    if "spike" in faults:
        shards["train-0"][30][0].uniform_(0, 65535)  # raw sensor noise, where the other pixels lie between 0 and 1
    if "bad validation batch" in faults:
        shards["val-1"][2][0][0, 0, 4, 4] = torch.nan
    for name, shard in shards.items():
        (data_directory / name).mkdir()
        for index, batch in enumerate(shard):
            torch.save([part.clone() for part in batch], content := io.BytesIO())
            (data_directory / name / f"{index:02}.gz").write_bytes(gzip.compress(content.getvalue()))
    if "unreadable file" in faults:
        (data_directory / "train-0" / "12.gz").write_bytes(b"<html>503 Service Unavailable</html>")


def train_and_report(
    images: Tensor, labels: Tensor, faults: Collection[str], setting: InvalidLossPolicy | str
) -> L.Trainer:
    """Trains with `faults` under `setting`, prints a row of the result table, and returns the trainer."""
    name = "clean" if not faults else "all six" if len(faults) > 1 else next(iter(faults))
    print(f"{name:<22}{'policy' if setting is POLICY else setting:<9}", end="", flush=True)
    callbacks: list[L.Callback] = [EarlyStopping("val_loss", patience=EPOCHS)]
    if "divergence" in faults:
        callbacks.append(LearningRateSpike())
    if setting is POLICY:
        callbacks.append(DivergenceRollback(every_n_steps=20))
    torch.manual_seed(0)
    trainer = L.Trainer(
        invalid_loss_strategy=setting,  # with the callback, all that a program needs
        accelerator="cpu",
        devices=2,
        strategy=DDPStrategy(start_method="fork", timeout=TIMEOUT),
        use_distributed_sampler=False,
        max_epochs=EPOCHS,
        callbacks=callbacks,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    test_start = 88 * 16
    with tempfile.TemporaryDirectory() as directory:
        write_shards(Path(directory), images[:test_start], labels[:test_start], faults)
        model = DigitClassifier(Path(directory))
        start = time.monotonic()
        try:
            with contextlib.redirect_stderr(io.StringIO()):  # where ranks that crash leave long tracebacks
                trainer.fit(model)
        except (ProcessRaisedException, ProcessExitedException) as error:
            message = re.sub(r"\[.*?\] ", "", str(error).strip().splitlines()[-1])  # without gloo's source line
            message = re.split(r" [(\[]", message)[0]
            print(f"crashed after {time.monotonic() - start:.0f} s: {message}")
            return trainer
    accuracy = (model.net(images[test_start:]).argmax(1) == labels[test_start:]).float().mean()
    print(f"{accuracy:.1%} accuracy after {trainer.callback_metrics['epochs']:.0f} of {EPOCHS} epochs")
    return trainer


def main() -> None:
    logging.disable(logging.ERROR)
    warnings.filterwarnings("ignore")  # the table says what the warnings would
    torch.set_num_threads(1)

    digits = load_digits()
    order = torch.randperm(len(digits.target), generator=torch.Generator().manual_seed(0))
    images = torch.tensor(digits.images / 16, dtype=torch.float32).unsqueeze(1)[order]
    labels = torch.tensor(digits.target)[order]

    print(f"{'data':<22}{'setting':<9}result")
    for faults in [(), *((fault,) for fault in FAULTS), FAULTS]:
        train_and_report(images, labels, faults, "off")
    stats = train_and_report(images, labels, FAULTS, POLICY).invalid_loss_stats
    reasons = ", ".join(f"{reason}: {count}" for reason, count in stats.by_reason.items())
    print(f"\nThe policy left out {stats.invalid_batches} training batches ({reasons})", end=" ")
    print(f"and {stats.invalid_evaluation_batches} validation batches.")
    print(f"Skipped optimizer steps: {stats.skipped_updates}. Rollbacks: {stats.rollbacks}.")


if __name__ == "__main__":
    main()

"""A Fabric loop with accumulation and clipping that trains through NaN, missing batches and spikes.

python examples/fabric_loop.py --devices 2
"""

import argparse
from collections.abc import Iterable

import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset, default_collate

import lightning as L
from lightning.fabric.utilities import InvalidLossPolicy

EPOCHS = 6
ACCUMULATION = 2


def collate(samples: list[tuple[Tensor, Tensor]]) -> list[Tensor] | None:
    """Simulates an unreliable pipeline: about one batch in seven is corrupt or `None`."""
    (images, labels) = default_collate(samples)
    random_value = torch.rand(())
    if random_value < 0.05:
        return None
    if random_value < 0.10:
        images[0, 0] = torch.nan
    elif random_value < 0.15:
        images.uniform_(0, 65535)
    return [images, labels]


def train(fabric: L.Fabric) -> None:
    digits = load_digits()
    images = torch.tensor(digits.data / 16, dtype=torch.float32)
    labels = torch.tensor(digits.target)
    samples = TensorDataset(images[:1408], labels[:1408])
    loader: Iterable = fabric.setup_dataloaders(DataLoader(samples, batch_size=16, shuffle=True, collate_fn=collate))

    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))
    model, optimizer = fabric.setup(model, torch.optim.AdamW(model.parameters(), lr=0.01))
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, gamma=0.99)
    torch.manual_seed(fabric.global_rank)

    for epoch in range(EPOCHS):
        for index, batch in enumerate(loader, start=1):
            is_accumulating = index % ACCUMULATION != 0
            with fabric.no_backward_sync(model, enabled=is_accumulating):
                if batch is None:
                    fabric.backward(None)  # every rank makes the call, with or without a loss
                else:
                    loss = nn.functional.cross_entropy(model(batch[0]), batch[1])
                    fabric.backward(loss / ACCUMULATION)
            if is_accumulating:
                continue
            fabric.clip_gradients(model, optimizer, max_norm=1.0)
            optimizer.step()  # applies the mean over the valid batches of all ranks, or skips
            optimizer.zero_grad()
            if not optimizer.step_was_skipped:
                scheduler.step()

        with torch.no_grad():
            accuracy = (model(fabric.to_device(images[1408:])).argmax(1).cpu() == labels[1408:]).float().mean()
        stats = fabric.invalid_loss_stats
        fabric.print(f"epoch {epoch}: {accuracy:.1%}, left out {dict(stats.by_reason)}, {stats.skipped_updates} skips")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--accelerator", default="cpu")
    parser.add_argument("--devices", type=int, default=1)
    policy = InvalidLossPolicy("never_skip", spike_sigma=6)
    L.Fabric(**vars(parser.parse_args()), invalid_loss_strategy=policy).launch(train)

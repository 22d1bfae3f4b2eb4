"""Times saving and resuming a checkpoint through the `Trainer`, against upstream and plain `torch.save`."""

import os
import random
import statistics
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import lightning.pytorch as fork
from benchmarks.common import Hardware, import_upstream, print_table

ROUND_COUNT = 7
LAYER_WIDTH = 2048  # 16 MiB per layer
LAYER_COUNTS = {"16 MiB": 1, "1 GiB": 64}


def _create_module(package: Any, net: nn.Sequential) -> Any:
    class Module(package.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.net = net

        def training_step(self, batch: Tensor) -> Tensor:
            return self.net[0](batch).sum()

        def configure_optimizers(self) -> Any:
            return torch.optim.SGD(self.parameters(), lr=1e-6)

    return Module()


def _time_lightning(hardware: Hardware, package: Any, net: nn.Sequential, path: Path) -> tuple[float, float]:
    """Returns the seconds for `save_checkpoint`, and those from the call of a resumed `fit` to its first batch."""
    dataset: Any = torch.ones(1, LAYER_WIDTH)
    batches = torch.utils.data.DataLoader(dataset)
    trainer = hardware.create_trainer(package)
    trainer.fit(_create_module(package, net), batches)
    save_start = time.perf_counter()
    trainer.save_checkpoint(path)
    save_seconds = time.perf_counter() - save_start

    batch_starts = []
    callback = package.callbacks.LambdaCallback(
        on_train_batch_start=lambda *_: batch_starts.append(time.perf_counter())
    )
    trainer = hardware.create_trainer(package, max_epochs=2, callbacks=callback)
    resume_start = time.perf_counter()
    trainer.fit(_create_module(package, net), batches, ckpt_path=path)
    return save_seconds, batch_starts[0] - resume_start


def _time_plain_torch(net: nn.Sequential, path: Path) -> tuple[float, float]:
    """Returns the seconds for `torch.save`, and those for `torch.load` with `load_state_dict`."""
    save_start = time.perf_counter()
    torch.save(net.state_dict(), path)
    resume_start = time.perf_counter()
    net.load_state_dict(torch.load(path))
    return resume_start - save_start, time.perf_counter() - resume_start


def _measure_rows(hardware: Hardware, size: str) -> list[list[str]]:
    net = nn.Sequential(*(nn.Linear(LAYER_WIDTH, LAYER_WIDTH) for _ in range(LAYER_COUNTS[size])))
    arms = {
        "upstream": partial(_time_lightning, hardware, import_upstream(), net),
        "plain PyTorch": partial(_time_plain_torch, net),
        "default": partial(_time_lightning, hardware, fork, net),
    }
    seconds: dict[str, list[tuple[float, float]]] = {name: [] for name in arms}
    order = random.Random(0)
    for _ in range(ROUND_COUNT):
        for name in order.sample(list(arms), len(arms)):
            with tempfile.TemporaryDirectory() as directory:
                seconds[name].append(arms[name](Path(directory) / "model.ckpt"))
            os.sync()  # otherwise the next arm would flush this one's dirty pages
    medians = {name: [statistics.median(column) for column in zip(*rounds)] for name, rounds in seconds.items()}
    return [
        [
            size,
            name,
            *(
                f"{median_seconds:.2f} s ({median_seconds / base:.2f})"
                for median_seconds, base in zip(medians[name], medians["upstream"])
            ),
        ]
        for name in arms
    ]


def time_checkpoints(hardware: Hardware) -> None:
    """Prints the median times on one device, each with its ratio to upstream's."""
    machine = hardware.with_parallelism("none")
    rows = [row for size in LAYER_COUNTS for row in machine.run(partial(_measure_rows, machine, size))]
    print_table("checkpoints on a local disk", ["weights", "arm", "save", "resume"], rows)

"""Trains real tasks on corrupt but finite batches, which no NaN check detects."""

import math
import random
from collections import deque
from typing import Any

import torch

import lightning.pytorch as fork
from benchmarks.common import Hardware, import_upstream
from benchmarks.tasks import Task
from lightning.pytorch.utilities import InvalidLossPolicy

ARMS = ("no guard", "clipping", "rolling mean", "spike_sigma")
SIGMAS = 6
COLUMNS = {"garbage left out": "garbage", "clean left out": "clean", "steps that lost a clean batch": "steps"}


class RollingMean:
    """Detects spikes from the mean and standard deviation of the last 128 values, spikes included."""

    def __init__(self, warmup_batches: int) -> None:
        self.values: deque[float] = deque(maxlen=128)
        self.warmup_batches = warmup_batches

    def is_spike(self, value: float) -> bool:
        threshold = math.inf
        if len(self.values) >= self.warmup_batches:
            recent = torch.tensor(self.values, dtype=torch.float64)
            threshold = (recent.mean() + SIGMAS * recent.std()).item()
        self.values.append(value)
        return value > threshold


def train(task: Task, arm: str, rate: float, seed: int) -> dict[str, float]:
    """Trains on this rank, and returns the quality and the counts on rank 0.

    All arms but "spike_sigma" run on upstream, and "clean" is "no guard" without faults.

    """
    package = fork if arm == "spike_sigma" else import_upstream()
    positions = [(rank, index) for rank in range(task.ranks) for index in range(task.batches)]
    corrupt_positions = {
        (r, i)
        for r, i in positions
        if i >= task.warmup_batches and random.Random(f"fault {seed} {r} {i}").random() < rate
    }
    dropped: set[tuple[int, int]] = set()
    losses: list[float] = []
    loss_detector, norm_detector = (RollingMean(task.warmup_batches // task.accumulate) for _ in range(2))

    def get_batch(rank: int, index: int) -> Any:
        return task.create_batch(random.Random(f"data {seed} {rank} {index}"), (rank, index) in corrupt_positions)

    def drop_window(last_index: int) -> None:
        dropped.update((rank, last_index - offset) for rank in range(task.ranks) for offset in range(task.accumulate))

    class Module(package.LightningModule):  # type: ignore[name-defined]
        def __init__(self) -> None:
            super().__init__()
            self.net, self.optimizer = task.build()

        def train_dataloader(self) -> Any:
            return (get_batch(self.global_rank, index) for index in range(task.batches))

        def configure_optimizers(self) -> Any:
            return self.optimizer

        def training_step(self, batch: Any, batch_idx: int) -> Any:
            loss, _ = task.compute_loss(self.net, batch)
            losses.append(loss.item())
            return loss

        def on_before_optimizer_step(self, optimizer: Any) -> None:
            if arm != "rolling mean":
                return
            loss = self.trainer.strategy.reduce(torch.tensor(losses[-task.accumulate :]).mean()).item()
            norm = torch.stack([p.grad.norm() for p in self.parameters() if p.grad is not None]).norm().item()
            if loss_detector.is_spike(loss) | norm_detector.is_spike(norm):
                optimizer.zero_grad()  # the optimizer skips parameters without a gradient
                drop_window(len(losses) - 1)

        def on_invalid_loss(self, batch: Any, batch_idx: int, event: Any) -> None:
            dropped.update((rank, batch_idx) for rank in event.reasons)
            if event.gradient_spike or event.nonfinite_gradient:
                drop_window(batch_idx)

    options: dict[str, Any] = {"accumulate_grad_batches": task.accumulate, "limit_train_batches": task.batches}
    if arm == "clipping":
        options["gradient_clip_val"] = 1.0
    elif arm == "spike_sigma":
        options["invalid_loss_strategy"] = InvalidLossPolicy("never_skip", spike_sigma=SIGMAS)
    torch.manual_seed(seed)
    module = Module()
    Hardware(ranks=task.ranks, parallelism="ddp" if task.ranks > 1 else "none").create_trainer(package, **options).fit(
        module
    )
    if module.global_rank != 0:
        return {}
    with torch.no_grad():
        quality = task.evaluate(module.net.eval())
    return {
        "quality": quality,
        "garbage": len(corrupt_positions),
        "garbage left out": len(corrupt_positions & dropped),
        "clean": len(positions) - len(corrupt_positions),
        "clean left out": len(dropped - corrupt_positions),
        "steps": task.batches // task.accumulate,
        "steps that lost a clean batch": len({index // task.accumulate for _, index in dropped - corrupt_positions}),
    }


def get_cases(task: Task) -> list[tuple[str, float]]:
    """Returns the pairs of arm and fault rate. At rate 0, each batch that `spike_sigma` drops is a false positive."""
    return [("spike_sigma", 0), *((arm, rate) for rate in task.rates for arm in ARMS)]


def summarize_runs(runs: list[dict[str, Any]]) -> list[str]:
    return [
        f"{sum(run[count_key] for run in runs)} of {sum(run[total_key] for run in runs)}"
        for count_key, total_key in COLUMNS.items()
    ]

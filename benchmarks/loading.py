"""Times clean data loading: an epoch with and without `bad_samples`, and the cost per sample of monitoring reads."""

import argparse
import random
import statistics
import time
from collections import deque
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

from benchmarks.common import print_table
from lightning.fabric import Fabric
from lightning.fabric.invalid_loss.dataset_proxies import _MapDatasetProxy
from lightning.fabric.invalid_loss.worker_monitor import _SharedIndices
from lightning.fabric.utilities import InvalidLossPolicy

BATCHES = 100
MONITORED_BATCH_SIZE = 32


def _measure_epoch_seconds(loader: DataLoader) -> float:
    clock = time.perf_counter if loader.num_workers else time.thread_time  # which other processes do not disturb
    start = clock()
    for _ in loader:
        pass
    return clock() - start


def _compare_epochs(batch_size: int, workers: int, move_to_device: bool, rounds: int) -> list[str]:
    dataset = TensorDataset(torch.randn(BATCHES * batch_size, 8), torch.arange(BATCHES * batch_size))
    loaders: dict[Any, Any] = {}
    for mode in (None, "replace"):
        fabric = Fabric(accelerator="cpu", invalid_loss_strategy=InvalidLossPolicy("never_skip", bad_samples=mode))
        loader = DataLoader(dataset, batch_size, shuffle=True, num_workers=workers, persistent_workers=workers > 0)
        loaders[mode] = fabric.setup_dataloaders(loader, move_to_device=move_to_device)
        _measure_epoch_seconds(loaders[mode])  # starts the workers
    order = random.Random(0)
    times = [
        {mode: _measure_epoch_seconds(loaders[mode]) for mode in order.sample(list(loaders), 2)} for _ in range(rounds)
    ]
    low, median, high = statistics.quantiles(seconds["replace"] / seconds[None] for seconds in times)
    plain = statistics.median(seconds[None] for seconds in times) / BATCHES
    return [f"{plain * 1e6:.0f}", f"{median:.3f} ({low:.2f} to {high:.2f})"]


class _ExpensiveDataset:
    """Takes about as long per sample as decoding a small image."""

    def __init__(self) -> None:
        self._pixels = torch.rand(3, 64, 64)

    def __len__(self) -> int:
        return MONITORED_BATCH_SIZE

    def __getitem__(self, index: int) -> torch.Tensor:
        return self._pixels.flatten().sort().values[:8]


class _MonitoringBenchmark(IterableDataset):
    """Yields one table row for `dataset`. It runs in a worker, because only a worker shares its indices."""

    def __init__(self, name: str, dataset: Any, batch_count: int, rounds: int) -> None:
        self._name = name
        self._dataset = dataset
        self._batch_count = batch_count
        self._rounds = rounds

    def _create_proxy(self, read_timeout: float | None, shares_indices: bool) -> _MapDatasetProxy:
        policy = InvalidLossPolicy(bad_samples="replace", read_timeout=read_timeout)
        shared_indices = _SharedIndices(1) if shares_indices else None
        return _MapDatasetProxy(
            DataLoader(self._dataset, MONITORED_BATCH_SIZE), policy, deque(maxlen=1), shared_indices
        )

    def _measure_microseconds(self, proxy: _MapDatasetProxy) -> float:
        """Returns the CPU time per sample, including its share of the work per batch."""
        indices = list(range(MONITORED_BATCH_SIZE))
        start = time.thread_time()
        for _ in range(self._batch_count):
            proxy.__getitems__(indices)
        return (time.thread_time() - start) * 1e6 / (self._batch_count * MONITORED_BATCH_SIZE)

    def __iter__(self) -> Iterator[list[str]]:
        baseline = self._create_proxy(None, False)
        monitored = [self._create_proxy(None, True), self._create_proxy(60, False), self._create_proxy(60, True)]
        proxies = [baseline, *monitored]
        generator = random.Random(0)
        times = [
            {proxy: self._measure_microseconds(proxy) for proxy in generator.sample(proxies, len(proxies))}
            for _ in range(self._rounds)
        ]
        row = [self._name, f"{statistics.median(round_times[baseline] for round_times in times):.1f}"]
        for proxy in monitored:
            low, median, high = statistics.quantiles(
                round_times[proxy] - round_times[baseline] for round_times in times
            )
            row.append(f"{median:+.2f} ({low:+.2f} to {high:+.2f})")
        yield row


def _print_monitoring_costs(rounds: int) -> None:
    cheap_dataset = TensorDataset(torch.randn(MONITORED_BATCH_SIZE, 8), torch.arange(MONITORED_BATCH_SIZE))
    rows: list[list[str]] = []
    for name, dataset, batch_count in (("cheap", cheap_dataset, 50), ("expensive", _ExpensiveDataset(), 1)):
        rows += DataLoader(_MonitoringBenchmark(name, dataset, batch_count, rounds), batch_size=None, num_workers=1)
    header = ["sample", "unmonitored", "shared indices", "read_timeout", "both"]
    print_table(f"µs per sample: median difference and quartiles over {rounds} rounds", header, rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=100)
    rounds = parser.parse_args().rounds
    torch.set_num_threads(1)
    rows = [
        [
            str(size),
            str(workers),
            *_compare_epochs(size, workers, True, rounds),
            *_compare_epochs(size, workers, False, rounds),
        ]
        for size, workers in ((8, 0), (32, 0), (128, 0), (32, 2))
    ]
    header = ["batch size", "workers", "µs per batch", "with bad_samples", "µs without moving", "with bad_samples"]
    print_table(f"a clean epoch: median ratio and quartiles over {rounds} rounds", header, rows)
    _print_monitoring_costs(rounds)


if __name__ == "__main__":
    main()

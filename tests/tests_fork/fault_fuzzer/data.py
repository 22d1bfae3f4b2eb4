"""Numbered samples, and the loaders that serve them with a scenario's faults."""

import math

import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset

from tests_fork.fault_fuzzer.scenario import VALIDATION_BATCHES

SAMPLE_COUNT = 128
_SAMPLES_PER_RANK = 40
_MAX_BATCH_SIZE = 5
_INPUTS = torch.randn(SAMPLE_COUNT, 3, generator=torch.Generator().manual_seed(0), dtype=torch.float64)


def get_clean_batch(rank, index):
    """Returns the sample IDs and the inputs of batch `index` on `rank`. Batches differ in size."""
    first = rank * _SAMPLES_PER_RANK + index * _MAX_BATCH_SIZE
    rows = 3 + (rank + 2 * index) % 3
    return torch.arange(first, first + rows), _INPUTS[first : first + rows].clone()


class _Batches(Dataset):
    def __init__(self, rank, length, faults):
        self.rank = rank
        self.length = length
        self.faults = faults

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        fault = self.faults.get((self.rank, index))
        (sample_ids, inputs) = get_clean_batch(self.rank, index)
        if fault == "unreadable":
            raise OSError(f"batch {index} is unreadable")
        if fault in ("nan_input", "raises_on_nan"):
            inputs[1, 0] = math.nan
        return None if fault == "none_batch" else (sample_ids, inputs)


class _Samples(Dataset):
    """Serves the batches one sample at a time."""

    def __init__(self, batches, scenario):
        self.samples = []
        self.indices_by_batch = []
        self.read_count = 0
        rank, first, count = scenario.outage or (None, 0, 0)
        self.failing_reads = range(first, first + count) if rank == batches.rank else ()
        for index in range(len(batches)):
            samples = list(zip(*batches[index]))
            if (batches.rank, index) in scenario.short_batches:
                # a replacement comes from the same batch, so with one readable sample the reference knows which it is
                samples = [*(samples[:-1] if scenario.policy["bad_samples"] == "drop" else samples[1:2]), None]
            self.indices_by_batch.append([len(self.samples) + row for row in range(len(samples))])
            self.samples += samples

    def __len__(self):
        return len(self.samples)

    def __getitem__(self, index):
        self.read_count += 1
        if self.read_count in self.failing_reads:
            raise OSError("the storage is unavailable")
        if self.samples[index] is None:
            raise ValueError(f"sample {index} is corrupt")
        return self.samples[index]


class _Iterator(IterableDataset):
    """An iterator that continues after an exception."""

    def __init__(self, batches):
        self.batches = batches

    def __iter__(self):
        return map(self.batches.__getitem__, range(len(self.batches)))


class _Generator(_Iterator):
    """A generator, which an exception terminates."""

    def __iter__(self):
        for index in range(len(self.batches)):
            yield self.batches[index]


class _SizedGenerator(_Generator):
    def __len__(self):
        return len(self.batches)


_STREAMS = {"iterator": _Iterator, "generator": _Generator, "sized_generator": _SizedGenerator}


def create_training_loader(scenario, rank):
    worker_options = (
        {"num_workers": scenario.worker_count, "multiprocessing_context": scenario.start_method}
        if scenario.worker_count
        else {}
    )
    batches = _Batches(rank, scenario.lengths[rank], scenario.faults)
    if scenario.loader == "samples":
        samples = _Samples(batches, scenario)
        return DataLoader(samples, batch_sampler=samples.indices_by_batch, **worker_options)
    dataset = batches if scenario.loader == "map" else _STREAMS[scenario.loader](batches)
    return DataLoader(dataset, batch_size=None, **worker_options)


def create_validation_loader(scenario, rank):
    return DataLoader(_Batches(rank, VALIDATION_BATCHES, scenario.validation_faults), batch_size=None)

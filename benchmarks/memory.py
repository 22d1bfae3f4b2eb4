"""The peak memory against upstream's, and the memory over a long run with faults."""

import resource
import statistics
from functools import partial
from pathlib import Path
from typing import Any

import torch

from benchmarks.common import Hardware, print_table, set_malloc_options
from benchmarks.models import build_mlp
from benchmarks.workloads import ARMS, Arm, Workload, fit_workload


def _measure_peak_memory(hardware: Hardware, workload: Workload, arm: Arm) -> float:
    """Returns the peak memory of a short run, in MiB."""
    # Otherwise the heap keeps freed tensors, and equal runs differ by 2%.
    set_malloc_options(mmap_threshold=2**16)
    fit_workload(hardware, workload, arm, limit_train_batches=4)
    if hardware.device == "cuda":
        return torch.cuda.max_memory_allocated() / 2**20
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**10


def compare_peak_memory(hardware: Hardware, workloads: dict[str, Workload], arms: dict[str, Arm]) -> None:
    compared = ("default", "never_skip, weights", "every option", "invalid, skipped", "invalid, reweighted")
    names = ["upstream", *(name for name in compared if name in arms)]
    rows = []
    for title, workload in workloads.items():
        machine = hardware.with_parallelism(workload.parallelism)
        peaks: dict[str, list[float]] = {name: [] for name in names}
        for name in names * 3:
            peaks[name].append(machine.run(partial(_measure_peak_memory, machine, workload, ARMS[name])))
        upstream_peak, *fork_peaks = map(statistics.median, peaks.values())
        rows.append([title, f"{upstream_peak:.0f}", *(f"{peak / upstream_peak:.3f}" for peak in fork_peaks)])
    print_table("peak memory of rank 0: median of 3 processes", ["model", "upstream MiB", *names[1:]], rows)


def run_soak_test(hardware: Hardware, batches: int = 100_000) -> None:
    arm = Arm(True, "never_skip", weighted=True, fault_every=7)

    def job() -> list[list[str]]:
        rows = []

        def record_memory(trainer: Any, module: Any, outputs: Any, batch: Any, index: int) -> None:
            if index + 1 in (batches // 100, batches // 10, batches // 2, batches):
                resident = int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()
                used = torch.cuda.memory_allocated() if hardware.device == "cuda" else resident
                rows.append([f"{index + 1}", f"{trainer.invalid_loss_stats.invalid_batches}", f"{used / 2**20:.1f}"])

        callback = arm.package.callbacks.LambdaCallback(on_train_batch_end=record_memory)
        workload = Workload(partial(build_mlp, 1, 8), rounds=0, batches_per_time_slice=0, synced_values=1)
        fit_workload(hardware, workload, arm, limit_train_batches=batches, callbacks=callback)
        return rows

    print_table("memory of rank 0 in a long run", ["batches", "invalid", "MiB"], hardware.run(job))

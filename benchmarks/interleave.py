"""Times several `fit` calls in short, interleaved time slices, so that machine noise affects them equally.

Each `fit` runs in a thread, and only one thread runs at a time. All of them share the memory of the weights and the
optimizer state, so memory placement favours none. Each has its own modules, parameters and optimizer around that
memory, so none runs the hooks of another. FSDP2 allocates separate shards for each.
"""

import os
import random
import threading
import time
import traceback
from collections import defaultdict
from collections.abc import Callable, Iterable
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.distributed_c10d import _world

from benchmarks.common import Hardware, set_malloc_options
from benchmarks.workloads import Arm, Workload, create_module, run_plain_loop, train_with_fabric
from tests_fabric.helpers.sync_counter import SyncCounter


@dataclass
class Measurement:
    seconds: list[float]  # per batch, in each round
    collectives: float
    host_reads: float
    invalid_fraction: float = 0.0  # of the timed batches, so that a false skip is not mistaken for speed


class _PausedFit:
    def __init__(
        self,
        hardware: Hardware,
        arm: Arm,
        workload: Workload,
        net: nn.Module,
        batch: Tensor,
        create_optimizer: Callable,
    ) -> None:
        self._resumed = threading.Semaphore(0)
        self._paused = threading.Semaphore(0)
        self._hardware = hardware
        self._net = net
        self._remaining_batches = 0
        self._start = 0.0
        self._seconds = 0.0
        self._runner: Any = None
        fit: Callable[[], None]
        if arm.is_plain_torch:
            fit = partial(run_plain_loop, arm, workload, net, batch, create_optimizer, self._on_batch_start)
        elif arm.is_fabric:
            self._runner = hardware.create_fabric(arm.package, precision=workload.precision, **arm.options)
            fit = partial(train_with_fabric, self._runner, workload, net, batch, create_optimizer, self._on_batch_start)
        else:
            hooks = dict.fromkeys(("on_train_batch_start", "on_validation_batch_start"), self._on_batch_start)
            callbacks = [arm.package.callbacks.LambdaCallback(**hooks)]
            if arm.create_callback is not None:
                callbacks.append(arm.create_callback())
            options = {"callbacks": callbacks, "accumulate_grad_batches": workload.accumulate, **arm.options}
            self._runner = hardware.create_trainer(arm.package, precision=workload.precision, **options)
            entry_point = self._runner.validate if arm.loop == "validation" else self._runner.fit
            fit = partial(entry_point, create_module(arm, workload, net, batch, create_optimizer))
        threading.Thread(target=self._run, args=(fit,), daemon=True).start()
        self._paused.acquire()

    @staticmethod
    def _run(fit: Callable[[], None]) -> None:
        torch.set_num_threads(1)  # the math libraries keep this setting per thread
        try:
            fit()
        except BaseException:
            traceback.print_exc()
            os._exit(1)

    @property
    def incident_count(self) -> int:
        stats = getattr(self._runner, "invalid_loss_stats", None)
        return 0 if stats is None else max(stats.invalid_batches, stats.skipped_updates)

    def _on_batch_start(self, *_: Any) -> None:
        if not self._remaining_batches:
            self._hardware.synchronize()
            self._seconds = time.perf_counter() - self._start
            self._net.zero_grad()  # otherwise every paused arm would hold a set of gradients
            self._paused.release()
            self._resumed.acquire()
            self._start = time.perf_counter()
        self._remaining_batches -= 1

    def run_time_slice(self, batches: int) -> float:
        """Runs whole iterations of the loop, from one `on_train_batch_start` to another. Returns seconds per batch."""
        if torch.distributed.is_initialized():
            torch.distributed.barrier()
        self._remaining_batches = batches
        self._resumed.release()
        self._paused.acquire()
        return self._seconds / batches


def _count_collectives() -> int:
    """Returns the sum of the process groups' sequence numbers, which include DDP's collectives from C++."""
    return sum(group._get_sequence_number_for_group() for group in _world.pg_map)


def _copy_with_shared_weights(net: nn.Module) -> nn.Module:
    return deepcopy(net, {id(old): nn.Parameter(old.data, old.requires_grad) for old in net.parameters()})


def measure_arms(hardware: Hardware, workload: Workload, arms: dict[str, Arm]) -> dict[str, Measurement]:
    """Returns a `Measurement` for each of `arms`. Must be called on every rank."""
    # With a heap per thread that returns memory to the system, page faults make equal arms differ by up to 10%.
    set_malloc_options(trim_threshold=2**31 - 1, mmap_max=0, arena_max=1)
    torch.manual_seed(0)
    net, batch = workload.build()
    # moving the batch in every step would make the host wait, and so hide the guard's own wait
    net = net.to(hardware.get_local_device())
    batch = batch.to(hardware.get_local_device())
    states: dict[int, dict] = defaultdict(dict)

    def create_optimizer(parameters: Iterable[nn.Parameter]) -> Any:
        parameters = list(parameters)
        optimizer = workload.optimizer(parameters)
        if workload.parallelism != "fsdp2":
            optimizer.state.update({parameter: states[index] for index, parameter in enumerate(parameters)})
        return optimizer

    batches = workload.batches_per_time_slice
    fits = {}
    results = {}
    for name, arm in arms.items():
        fit = _PausedFit(hardware, arm, workload, _copy_with_shared_weights(net), batch, create_optimizer)
        fits[name] = fit
        fit.run_time_slice(3 * workload.accumulate)  # DDP rebuilds its buckets, and logged names are introduced
        # A time slice starts with a barrier.
        initial_collective_count = _count_collectives() + torch.distributed.is_initialized()
        with SyncCounter() as costs:
            fit.run_time_slice(batches)
        results[name] = Measurement(
            [], (_count_collectives() - initial_collective_count) / batches, costs.host_reads / batches
        )
    incidents = {name: fit.incident_count for name, fit in fits.items()}
    rng = random.Random(0)
    for _ in range(workload.rounds):
        for name in rng.sample(list(fits), len(fits)):
            results[name].seconds.append(fits[name].run_time_slice(batches))
    for name, fit in fits.items():
        results[name].invalid_fraction = (fit.incident_count - incidents[name]) / (workload.rounds * batches)
    return results

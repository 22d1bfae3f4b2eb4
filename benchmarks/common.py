"""Runs upstream and the fork in one process, on forked ranks."""

import ctypes
import functools
import importlib
import logging
import os
import platform
import sys
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch

import lightning.pytorch as fork
from benchmarks import ROOT
from tests_pytorch.helpers.ranks import QUIET_OPTIONS, RankError, collect_rank_results
from tools.common import write_tree
from tools.upstream import load_pinned_wheel

Parallelism = Literal["none", "ddp", "fsdp2"]


@functools.cache
def import_upstream() -> Any:
    """Imports the pinned, unpatched release as `pytorch_lightning`, which does not collide with the fork."""
    wheel = load_pinned_wheel(ROOT, "pytorch-lightning")
    directory = ROOT / "build" / "upstream" / wheel.version
    write_tree(wheel.files, directory)
    sys.path.insert(0, str(directory))
    package = importlib.import_module("pytorch_lightning")
    assert package.__version__ == wheel.version != fork.__version__
    return package


def import_upstream_fabric() -> Any:
    version = import_upstream().__version__  # the same wheel holds both packages
    package = importlib.import_module("lightning_fabric")
    assert package.__version__ == version
    return package


@dataclass(frozen=True)
class Hardware:
    device: str = "cpu"
    ranks: int = 2
    backend: str = "gloo"
    parallelism: Parallelism = "ddp"

    def create_trainer(self, package: Any, **options: Any) -> Any:
        options = {**QUIET_OPTIONS, "use_distributed_sampler": False, "max_epochs": 1, **options}
        return package.Trainer(**self._get_device_options(package), **options)

    def create_fabric(self, package: Any, **options: Any) -> Any:
        return package.Fabric(**self._get_device_options(package), **options)

    def _get_device_options(self, package: Any) -> dict[str, Any]:
        gpu_count = torch.cuda.device_count() if self.device == "cuda" else 0
        devices = [torch.device(f"cuda:{rank % gpu_count}" if gpu_count else "cpu") for rank in range(self.ranks)]
        strategy: Any = "auto"
        if self.parallelism == "ddp":
            strategy = package.strategies.DDPStrategy(parallel_devices=devices, process_group_backend=self.backend)
        elif self.parallelism == "fsdp2":
            strategy = package.strategies.ModelParallelStrategy(self.ranks, 1, process_group_backend=self.backend)
        return {"accelerator": self.device, "devices": min(gpu_count, self.ranks) or self.ranks, "strategy": strategy}

    def with_parallelism(self, parallelism: Parallelism) -> "Hardware":
        return replace(self, parallelism=parallelism, ranks=1 if parallelism == "none" else self.ranks)

    def get_local_device(self) -> torch.device:
        """Returns the device of the calling rank."""
        if self.device == "cuda":
            return torch.device("cuda", int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
        return torch.device("cpu")

    def synchronize(self) -> None:
        if self.device == "cuda":
            torch.cuda.synchronize()

    def run(self, job: Callable[[], Any]) -> Any:
        """Runs `job` on all ranks, and returns the result of rank 0."""
        import_upstream()
        logging.disable(logging.WARNING)
        warnings.simplefilter("ignore")
        results = collect_rank_results(self.ranks, job, timeout_seconds=7200)
        if failures := [result.trace or result.name for result in results if isinstance(result, RankError)]:
            raise SystemExit("\n".join(failures))
        return results[0]


def set_malloc_options(**options: int) -> None:
    """Sets `mallopt` parameters. Does nothing unless the C library is glibc."""
    parameter_ids = {"trim_threshold": -1, "mmap_threshold": -3, "mmap_max": -4, "arena_max": -8}
    if platform.libc_ver()[0] == "glibc":
        for name, value in options.items():
            ctypes.CDLL(None).mallopt(parameter_ids[name], value)


def print_table(title: str, header: list[str], rows: list[list[str]]) -> None:
    print(f"\n{title}\n")
    for row in (header, ["---"] * len(header), *rows):
        print(f"| {' | '.join(row)} |", flush=True)

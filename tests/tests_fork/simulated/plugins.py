"""Lets Lightning's own strategies run on the simulated device, as `accelerator="sim"`."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist

from lightning.pytorch.accelerators import Accelerator, AcceleratorRegistry
from tests_fork.simulated.device import DEVICE, NAME, register_device
from tests_fork.simulated.process_group import BACKEND, StrictProcessGroup


class SimulatedAccelerator(Accelerator):
    """Each rank has a separate device, whose index is 0."""

    def setup_device(self, device: torch.device) -> None:
        pass

    def teardown(self) -> None:
        pass

    @staticmethod
    def name() -> str:
        return NAME

    @staticmethod
    def is_available() -> bool:
        return True

    @staticmethod
    def auto_device_count() -> int:
        return 8

    @staticmethod
    def parse_devices(devices: int) -> int:
        return devices

    @staticmethod
    def get_parallel_devices(devices: int) -> list[torch.device]:
        return [torch.device(DEVICE)] * devices


@contextmanager
def _on_stream(stream: torch.Stream) -> Iterator[None]:
    torch.accelerator.synchronize()
    with stream:
        yield
    torch.accelerator.synchronize()


def install_device(float64: bool = True, streams: bool = True) -> None:
    """Permanently registers the device, its process group and its accelerator in this process."""
    register_device(float64, streams)
    # From 2.16 on, torch attaches its flight recorder to a new group, which fails for one that is written in Python.
    os.environ["TORCH_FR_BUFFER_SIZE"] = "0"
    dist.Backend.register_backend(BACKEND, StrictProcessGroup, devices=[NAME])
    dist.Backend.default_device_backend_map[NAME] = BACKEND
    AcceleratorRegistry.register(NAME, SimulatedAccelerator)
    # `DDPStrategy` builds DDP on a side stream, and asks CUDA for it whatever the device is. Gradients are
    # accumulated on that stream from then on.
    torch.cuda.Stream = lambda: torch.sim.Stream(DEVICE)
    torch.cuda.stream = _on_stream

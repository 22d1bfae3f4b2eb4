"""A simulated accelerator: a second torch device, and a process group that enforces NCCL's rules.

Like a GPU, it rejects operations that mix its tensors with the CPU's. It also logs each host synchronization, and each
unordered access of two streams to the same memory. It has no CUDA kernels, sparse tensors, autocast or FSDP.

A device stays registered until its process ends, so call `install_device` only in a forked rank.
"""

from tests_fork.simulated.device import DEVICE, NAME, DeviceUnavailableError, build_library, device_log
from tests_fork.simulated.plugins import install_device

__all__ = ["DEVICE", "NAME", "DeviceUnavailableError", "build_library", "install_device", "device_log"]

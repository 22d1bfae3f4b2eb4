"""Compiles `device.cpp`, registers it with torch, and logs the events that it reports."""

import ctypes
import functools
import hashlib
import os
import shutil
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType

import torch
from filelock import FileLock

NAME = "sim"
DEVICE = f"{NAME}:0"
_SOURCE = Path(__file__).with_suffix(".cpp")
_CACHE_DIRECTORY = Path(__file__).parents[3] / "build" / "simulated"
_MIN_TORCH_VERSION = "2.9"


class DeviceUnavailableError(Exception):
    """The device cannot be built on this machine."""


@dataclass
class DeviceLog:
    """Each entry names the operation, and the line of Python that started it."""

    host_syncs: list[str] = field(default_factory=list)
    races: list[str] = field(default_factory=list)


device_log = DeviceLog()


@functools.cache
def build_library() -> Path:
    """Returns the path of the compiled library, which is cached per version of the source and of torch."""
    if sys.platform != "linux" or not shutil.which("g++"):
        raise DeviceUnavailableError("the simulated device needs Linux and g++")
    if torch.__version__ < _MIN_TORCH_VERSION:
        raise DeviceUnavailableError(f"the simulated device needs torch {_MIN_TORCH_VERSION} or newer")
    library = _CACHE_DIRECTORY / f"{torch.__version__}-{hashlib.sha256(_SOURCE.read_bytes()).hexdigest()[:16]}.so"
    _CACHE_DIRECTORY.mkdir(parents=True, exist_ok=True)
    with FileLock(_CACHE_DIRECTORY / "lock"):
        if not library.exists():
            torch_directory = Path(torch.__file__).parent
            temporary_path = library.with_suffix(".part")
            options = [
                "-std=c++20",
                "-shared",
                "-fPIC",
                f"-D_GLIBCXX_USE_CXX11_ABI={torch.compiled_with_cxx11_abi():d}",
            ]
            paths = [f"-I{torch_directory / 'include'}", f"-L{torch_directory / 'lib'}", "-lc10", "-ltorch_cpu"]
            subprocess.run(["g++", *options, _SOURCE, *paths, "-o", temporary_path], check=True)
            os.replace(temporary_path, library)
    return library


@ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_char_p)
def _record_event(kind: bytes, detail: bytes) -> None:
    caller = sys._getframe().f_back
    location = f" at {caller.f_code.co_filename}:{caller.f_lineno}" if caller else ""
    (device_log.host_syncs if kind == b"wait" else device_log.races).append(detail.decode() + location)


def _create_device_module(streams: bool) -> ModuleType:
    """Returns `torch.sim`, the counterpart of `torch.cuda`."""
    module = ModuleType(f"torch.{NAME}")
    module.is_available = lambda: True
    module.is_initialized = lambda: True
    module._is_in_bad_fork = lambda: False
    module.device_count = lambda: 1
    module.current_device = lambda: 0
    module.set_device = lambda _: None
    module.manual_seed_all = lambda _: None
    # Random kernels draw from the CPU's generator.
    module.get_rng_state = lambda device=None: torch.get_rng_state()
    module.set_rng_state = lambda state, device=None: torch.set_rng_state(state)
    module.get_amp_supported_dtype = lambda: [torch.float16, torch.bfloat16]
    module.device = lambda device: torch.accelerator.device_index(0)
    module.Stream = torch.Stream if streams else torch.accelerator.current_stream
    module.Event = torch.Event
    module.stream = lambda stream: stream
    module.current_stream = torch.accelerator.current_stream
    module.synchronize = torch.accelerator.synchronize
    return module


def register_device(float64: bool, streams: bool) -> None:
    """Adds the device to this process.

    Without `float64`, it rejects such tensors, as MPS does. Without `streams`, it has only its default stream.

    """
    ctypes.CDLL(build_library()).install(_record_event, float64, streams)
    torch.utils.rename_privateuse1_backend(NAME)
    torch._register_device_module(NAME, _create_device_module(streams))
    # Autograd starts its device threads only once, which may have been before the fork.
    torch.autograd.set_multithreading_enabled(False)

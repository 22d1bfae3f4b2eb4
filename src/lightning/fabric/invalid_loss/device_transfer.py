# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
#
# Unless required by applicable law or agreed to in writing, software
# distributed under the License is distributed on an "AS IS" BASIS,
# WITHOUT WARRANTIES OR CONDITIONS OF ANY KIND, either express or implied.
# See the License for the specific language governing permissions and
# limitations under the License.
"""Transfers a few numbers between host and device without synchronizing the host with the device."""

from collections.abc import Callable, Sequence
from functools import cache
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from lightning.fabric.utilities.apply_func import _BLOCKING_DEVICE_TYPES

_Number = float | Tensor
"""A Python number, or a one-element tensor whose value the host could read only by synchronizing."""


@cache
def _get_widest_float_dtype(device: torch.device) -> torch.dtype:
    """Returns float64 if ``device`` supports it, and float32 otherwise."""
    try:
        torch.empty(1, dtype=torch.float64, device=device)
    except (TypeError, RuntimeError):
        return torch.float32
    return torch.float64


def _move_to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Returns ``tensor`` on ``device``. The caller may use the result and free ``tensor`` at once.

    The copy blocks only for two targets: the CPU, whose operations do not queue behind a copy, and MPS, which reads the
    source later without keeping it alive.

    """
    if tensor.device == device:
        return tensor
    return tensor.to(device, non_blocking=device.type not in _BLOCKING_DEVICE_TYPES)


def _stack_on_device(numbers: Sequence[_Number], device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """Returns ``numbers`` as a 1-D tensor on ``device``. ``dtype`` defaults to the device's widest float type."""
    python_numbers = [number for number in numbers if not isinstance(number, Tensor)]
    tensor = torch.tensor(python_numbers, dtype=dtype or _get_widest_float_dtype(device), device="cpu")
    if device.type != "cpu":
        tensor = _move_to_device(tensor, device)
    if len(python_numbers) == len(numbers):
        return tensor
    segments = []
    offset = 0
    for is_tensor, group in groupby(numbers, key=torch.is_tensor):
        group_numbers: list[Any] = list(group)
        if is_tensor:
            segments.append(torch.stack([_move_to_device(number, device) for number in group_numbers]))
        else:
            segments.append(tensor[offset : offset + len(group_numbers)])
            offset += len(group_numbers)
    return torch.cat(segments).to(tensor.dtype)


@cache
def _get_event_factory(device: torch.device) -> Callable[[], Any] | None:
    """Returns a function that creates an event for ``device``, or ``None`` if its backend has no events."""
    try:
        event = torch.Event(device)
        event.record(torch.accelerator.current_stream(device))
        event.synchronize()
    except (TypeError, ValueError, RuntimeError):
        return None
    return lambda: torch.Event(device)


def _start_host_read(tensor: Tensor) -> Callable[[], Any]:
    """Starts an asynchronous copy of ``tensor`` to the host.

    Returns:
        A function that returns the values as ``tolist`` does. On a device with events, it waits for the copy only, and
        not for work that was queued after it.

    """
    if tensor.is_cpu:
        values = tensor.tolist()
        return lambda: values
    if tensor.device.type in _BLOCKING_DEVICE_TYPES or (create_event := _get_event_factory(tensor.device)) is None:
        return tensor.clone().tolist
    host_copy = tensor.to("cpu", non_blocking=True)
    event = create_event()
    event.record(torch.accelerator.current_stream(tensor.device))

    def read_values() -> Any:
        event.synchronize()
        return host_copy.tolist()

    return read_values


@cache
def _get_side_stream(device: torch.device) -> Any | None:
    """Returns a second stream on ``device``, or ``None`` if the device cannot create one that waits for another."""
    if device.type == "cpu" or _get_event_factory(device) is None:
        return None
    try:
        stream = torch.Stream(device)
        stream.wait_stream(torch.accelerator.current_stream(device))
    except RuntimeError:
        return None
    return stream


def _start_collective_read(wait: Callable[[], Any], tensor: Tensor) -> Callable[[], Any]:
    """Prepares a host read of the result of a collective that has just been started.

    Args:
        wait: Waits for the collective. It can block its stream until all ranks have joined, so it runs on a side
            stream if the device has one.
        tensor: The output of the collective.

    Returns:
        A function that waits for the collective and returns the values of ``tensor`` as ``tolist`` does.

    """
    side_stream = _get_side_stream(tensor.device)
    if side_stream is not None:
        side_stream.wait_stream(torch.accelerator.current_stream(tensor.device))

    def read_values() -> Any:
        if side_stream is None:
            wait()
            return tensor.tolist()
        current_stream = torch.accelerator.current_stream(tensor.device)
        torch.accelerator.set_stream(side_stream)
        try:
            wait()
            return _start_host_read(tensor)()
        finally:
            torch.accelerator.set_stream(current_stream)

    return read_values

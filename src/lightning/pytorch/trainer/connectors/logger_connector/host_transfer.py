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
"""Moves logged scalars between the host and an accelerator without draining the accelerator's queue.

``Tensor.item`` waits for all queued work, including backward and the optimizer step. A copy that starts when the value
is logged is complete much earlier, and reading it waits only for its event.

"""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from lightning.fabric.invalid_loss.device_transfer import _start_host_read
from lightning.fabric.utilities.apply_func import convert_tensors_to_scalars


class _AsyncScalarCopy:
    """A non-blocking copy of a one-element tensor to the host.

    Attributes:
        source: The tensor on the accelerator.
        read: Waits for the copy, and returns what ``source.item()`` would have returned when the copy started.

    """

    def __init__(self, source: Tensor) -> None:
        self.source = source
        self.read = _start_host_read(source.detach().reshape(()))
        self._version = _get_inplace_version(source)

    def is_current_for(self, tensor: Any) -> bool:
        """Returns whether this is a copy of ``tensor``, and ``tensor`` has not been modified in place since."""
        return tensor is self.source and _get_inplace_version(tensor) == self._version

    def __reduce__(self) -> tuple:
        value = self.read()
        return type(value), (value,)  # An event cannot be pickled.


def _create_scalar(number: Any, device: torch.device, dtype: torch.dtype) -> Tensor:
    """Returns the same as ``torch.tensor(number, device=device, dtype=dtype)``, without its blocking copy."""
    # `torch.full` would raise for a number that `dtype` rounds to infinity.
    host_scalar = torch.tensor(number, device="cpu", dtype=dtype)
    return host_scalar if device.type == "cpu" else torch.empty((), device=device, dtype=dtype).fill_(host_scalar)


def _prefetch_step_value(metric: Any, is_logging_step: bool) -> None:
    """Starts copying the step value of a ``_ResultMetric`` to the host, if the host is going to read it.

    Args:
        metric: The metric whose step value has just been set.
        is_logging_step: Whether the loggers receive the values of this step.

    """
    meta = metric.meta
    if meta.on_step and (meta.prog_bar or meta.filter_infinite or (meta.logger and is_logging_step)):
        _start_host_copy(metric)


def _get_progress_bar_value(metric: Any, value: Tensor, on_step: bool) -> Any:
    """Returns ``value`` as a number, or as a :class:`_AsyncScalarCopy` if it is a step value on an accelerator."""
    host_copy = _start_host_copy(metric) if on_step else None
    return host_copy or convert_tensors_to_scalars(value)


def _wait_for_host_copies(values: dict[str, Any]) -> None:
    """Replaces each :class:`_AsyncScalarCopy` in ``values`` by its number."""
    for name, value in values.items():
        if isinstance(value, _AsyncScalarCopy):
            values[name] = value.read()


def _use_prefetched_values(values: Mapping[str, Any], results: Mapping[str, Any] | None) -> dict[str, Any]:
    """Returns ``values`` with a number in place of each tensor that a metric of ``results`` has prefetched."""
    host_copies = filter(None, map(_get_host_copy, results.values() if results else ()))
    # `values` holds detached aliases of the metrics' tensors, so they are matched by address.
    copies_by_address = {host_copy.source.data_ptr(): host_copy for host_copy in host_copies}
    converted = dict(values)
    for name, value in values.items():
        if copies_by_address and _is_scalar_on_accelerator(value) and value.data_ptr() in copies_by_address:
            converted[name] = copies_by_address[value.data_ptr()].read()
    return converted


def _accept_finite_step_values(metrics: Iterable[Any]) -> None:
    """Exempts the prefetched step values that are finite from the blocking check of ``filter_infinite``."""
    for metric in metrics:
        if metric.needs_filtering and (host_copy := _get_host_copy(metric)) is not None:
            metric.needs_filtering = not math.isfinite(host_copy.read())


def _start_host_copy(metric: Any) -> _AsyncScalarCopy | None:
    """Returns the copy of the metric's step value, or ``None`` if that is no scalar on an accelerator."""
    if not _is_scalar_on_accelerator(metric._forward_cache):
        return None
    metric.host_copy = _get_host_copy(metric) or _AsyncScalarCopy(metric._forward_cache)
    return metric.host_copy


def _get_host_copy(metric: Any) -> _AsyncScalarCopy | None:
    """Returns the copy of the metric's current step value, if one has started."""
    host_copy = getattr(metric, "host_copy", None)
    is_current = isinstance(host_copy, _AsyncScalarCopy) and host_copy.is_current_for(metric._forward_cache)
    return host_copy if is_current else None


def _is_scalar_on_accelerator(value: Any) -> bool:
    return type(value) is Tensor and not value.is_cpu and value.numel() == 1


def _get_inplace_version(tensor: Tensor) -> int | None:
    """Returns the counter of in-place modifications, which a tensor from inference mode lacks."""
    return None if tensor.is_inference() else tensor._version

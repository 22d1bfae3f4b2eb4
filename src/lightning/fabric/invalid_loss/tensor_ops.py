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
"""Norms, scaling and finiteness checks for lists of dense, sparse or sharded tensors.

No operation copies more than one large tensor at a time.

"""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from enum import IntEnum
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from lightning.fabric.invalid_loss.device_transfer import _move_to_device

# Up to this many elements, the call overhead of an operation exceeds the cost of its arithmetic.
_MAX_FLATTENED_NUMEL = 4096


def _get_optimizer_parameters(optimizer: Any) -> list[Tensor]:
    """Returns the tensors in all parameter groups of ``optimizer``."""
    groups = getattr(optimizer, "param_groups", ())
    return [parameter for group in groups for parameter in group.get("params", ()) if isinstance(parameter, Tensor)]


def _get_local_tensor(tensor: Tensor) -> Tensor:
    """Returns this rank's shard of a ``DTensor``, and any other tensor unchanged."""
    return tensor.to_local() if type(tensor) is not Tensor and hasattr(tensor, "to_local") else tensor


def _get_dense_values(tensor: Tensor) -> Tensor:
    """Returns this rank's values of ``tensor`` as a strided tensor that shares their memory."""
    if tensor.layout is torch.strided:
        return _get_local_tensor(tensor)
    return tensor._values() if tensor.is_sparse else tensor.values()


def _is_expanded(tensor: Tensor) -> bool:
    """Returns whether several elements of a dense tensor share their memory, as after ``expand``."""
    strides = tensor.stride()
    return 0 in strides and any(stride == 0 and size > 1 for stride, size in zip(strides, tensor.shape))


def _get_stored_values(tensor: Tensor) -> Tensor:
    """Returns the dense values that this rank holds, with each expanded dimension reduced to size 1."""
    values = _get_dense_values(tensor.detach())
    if not _is_expanded(values):
        return values
    return values[tuple(slice(1) if stride == 0 else slice(None) for stride in values.stride())]


def _get_real_values(tensor: Tensor) -> Tensor:
    """Returns the stored values in a real dtype that supports arithmetic."""
    values = _get_stored_values(tensor)
    if values.is_complex():
        return values.abs()
    return values if _has_arithmetic(values) else values.float()


def _get_gradients(parameters: Iterable[Tensor]) -> list[Tensor]:
    """Returns the dense local values of the gradients of ``parameters``. A shared gradient appears once."""
    gradients = {id(grad): grad for parameter in parameters if (grad := parameter.grad) is not None}
    # The inline test saves two calls for each plain gradient.
    return [
        grad if type(grad) is Tensor and grad.layout is torch.strided else _get_dense_values(grad)
        for grad in gradients.values()
    ]


def _has_arithmetic(tensor: Tensor) -> bool:
    """Returns false for one-byte dtypes such as float8, which is a storage format with few operators."""
    return tensor.element_size() > 1


def _has_floating_values(tensor: Tensor) -> bool:
    """Returns whether ``tensor`` is materialized and has a dtype that can represent NaN or infinity."""
    return not is_lazy(tensor) and not tensor.is_meta and (tensor.is_floating_point() or tensor.is_complex())


def _group_by_device_and_dtype(tensors: Sequence[Tensor]) -> Iterable[list[Tensor]]:
    """Returns one list for each ``foreach`` call. It omits empty tensors, which some of those calls mishandle."""
    if len(set(map(attrgetter("device", "dtype"), tensors))) == 1 and all(map(Tensor.numel, tensors)):
        return [list(tensors)]
    groups = defaultdict(list)
    for tensor in tensors:
        if tensor.numel():
            groups[tensor.device, tensor.dtype].append(tensor)
    return groups.values()


def _compute_squared_norm(tensors: Sequence[Tensor], device: torch.device) -> Tensor:
    """Returns the sum of the squares of all elements, on ``device`` and in at least float32.

    If the sum is finite, every element is.

    """
    with torch.no_grad():
        squared_norms = [
            _move_to_device(_compute_group_squared_norm(group), device) for group in _group_by_device_and_dtype(tensors)
        ]
    if not squared_norms:
        return torch.zeros((), device=device)
    return sum(squared_norms[1:], squared_norms[0])


def _compute_group_squared_norm(group: list[Tensor]) -> Tensor:
    """Returns the sum of the squares of all elements in ``group``, whose tensors share a device and a dtype."""
    first = group[0]
    if first.is_cpu and first.dtype in (torch.float32, torch.float64):
        # On the CPU, a dot product is as fast as a sum, and `norm` is slower.
        if max(map(Tensor.numel, group)) <= _MAX_FLATTENED_NUMEL:
            flattened = torch._utils._flatten_dense_tensors(group)
            return flattened.dot(flattened)
        vectors = [tensor.view(-1) if tensor.is_contiguous() else tensor.norm().view(1) for tensor in group]
        return torch.stack(list(map(torch.dot, vectors, vectors))).sum()
    if first.element_size() >= 4 and first.dtype is not torch.complex32:
        norms = torch._foreach_norm(group)
    elif first.element_size() == 2:
        norms = torch._foreach_norm(group, 2, torch.float32)
    else:
        wide_dtype = torch.complex64 if first.is_complex() else torch.float32
        norms = tuple(tensor.to(wide_dtype).norm() for tensor in group)
    stacked_norms = torch.stack(norms)
    return stacked_norms.dot(stacked_norms)


def _square_norm(norm: Tensor) -> Tensor:
    """Returns the square of the one-element tensor ``norm``, as a local scalar in at least float32."""
    norm = _get_local_tensor(norm).detach().reshape(())
    if norm.element_size() < 4:
        norm = norm.float()
    return norm.square()


def _scale_tensors(tensors: Sequence[Tensor], factor: float) -> None:
    """Multiplies ``tensors`` by ``factor`` in place."""
    with torch.no_grad():
        for group in _group_by_device_and_dtype(tensors):
            if _has_arithmetic(group[0]):
                torch._foreach_mul_(group, factor)
            else:
                for tensor in group:
                    tensor.copy_(tensor.float() * factor)


@torch.no_grad()
def _zero_tensors(tensors: Sequence[Tensor]) -> None:
    """Fills ``tensors`` with zeros."""
    for tensor in tensors:
        tensor.zero_()


class _NonFiniteKind(IntEnum):
    """The most severe non-finite value in a tensor.

    The order detects NaN in a tensor that has held infinity from the start, as an observer's minimum does.

    """

    NONE = 0
    MINUS_INFINITY = 1
    """Masks and running maxima hold this intentionally."""
    INFINITY = 2
    NAN = 3


@torch.no_grad()
def _find_nonfinite_tensors(tensors: dict[str, Tensor]) -> dict[str, _NonFiniteKind]:
    """Returns the kind of each non-finite tensor, by name. If all are finite, this takes one host read."""
    tensors = {name: tensor for name, tensor in tensors.items() if _has_floating_values(tensor)}
    with suppress(NotImplementedError, RuntimeError, TypeError):
        values = [_get_stored_values(tensor) for tensor in tensors.values()]
        if not values or _compute_squared_norm(values, values[0].device).isfinite():
            return {}
    return {name: kind for name, tensor in tensors.items() if (kind := _get_nonfinite_kind(tensor))}


def _get_nonfinite_kind(tensor: Tensor) -> _NonFiniteKind:
    """Returns the kind of ``tensor``. A tensor subclass that does not support reductions counts as finite."""
    with suppress(NotImplementedError, RuntimeError, TypeError):
        values = _get_real_values(tensor)
        if not values.isfinite().all():
            maximum = float(values.max())
            if math.isnan(maximum):
                return _NonFiniteKind.NAN
            return _NonFiniteKind.INFINITY if maximum == math.inf else _NonFiniteKind.MINUS_INFINITY
    return _NonFiniteKind.NONE

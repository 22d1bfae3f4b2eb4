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
"""Copies tensors to host memory and back, by themselves or nested in lists and dictionaries."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor


def _flatten_subclass(tensor: Any) -> tuple[dict[str, Any], Any]:
    """Returns the inner tensors by name and the metadata of a wrapper subclass, such as ``DTensor``.

    A plain ``tensor`` has neither.

    """
    if not hasattr(tensor, "__tensor_flatten__"):
        return {}, None
    names, metadata = tensor.__tensor_flatten__()
    return {name: getattr(tensor, name) for name in names}, metadata


def _iterate_plain_tensors(value: Any) -> Iterator[Tensor]:
    """Yields the detached plain tensors in ``value``, from inside lists, dictionaries and wrapper subclasses."""
    if isinstance(value, Tensor):
        inner_tensors, _ = _flatten_subclass(value)
        if inner_tensors:
            yield from _iterate_plain_tensors(inner_tensors)
        else:
            yield value.detach()
    elif isinstance(value, (Mapping, list, tuple)):
        items = value.values() if isinstance(value, Mapping) else value
        for item in items:
            yield from _iterate_plain_tensors(item)


def _overwrite_tensor(target: Tensor, source: Tensor) -> None:
    """Copies ``source`` into ``target``, which may be an expanded tensor or an inference tensor."""
    strides = target.stride() if target.layout is torch.strided else ()
    for dimension, stride in enumerate(strides):
        if stride == 0 and target.size(dimension) > 1:  # An expanded tensor stores these values once.
            target = target.narrow(dimension, 0, 1)
            source = source.narrow(dimension, 0, 1)
    with torch.inference_mode(target.is_inference()):  # Validation may have created `target`.
        target.copy_(source)


class _HostCopy:
    """A copy of this rank's part of one tensor, in host memory.

    Args:
        tensor: The tensor to copy.
        reusable: A copy that is no longer needed. Its memory is reused if it is compatible with ``tensor``.

    Attributes:
        parts: One copy for each plain tensor in ``tensor``.

    """

    def __init__(self, tensor: Tensor, reusable: Any = None) -> None:
        sources = list(_iterate_plain_tensors(tensor))
        if isinstance(reusable, _HostCopy) and reusable.is_compatible_with(tensor):
            self.parts: list[Tensor] = [part.copy_(source) for part, source in zip(reusable.parts, sources)]
        else:
            with torch.inference_mode(False):
                self.parts = [source.to("cpu", copy=True) for source in sources]
        self._tensor_factory = _create_tensor_factory(tensor)

    def is_compatible_with(self, tensor: Any) -> bool:
        """Returns whether ``tensor`` is a tensor with the shapes, dtypes and layouts of this copy."""
        if not isinstance(tensor, Tensor):
            return False
        return _get_tensor_specs(_iterate_plain_tensors(tensor)) == _get_tensor_specs(self.parts)

    def write_to(self, tensor: Tensor) -> None:
        """Overwrites the compatible ``tensor`` in place."""
        for target, part in zip(_iterate_plain_tensors(tensor), self.parts):
            _overwrite_tensor(target, part)

    def create_tensor(self) -> Tensor:
        """Returns a new tensor with the copied values, and with the class and device of the original."""
        return self._tensor_factory(iter(self.parts))


def _get_tensor_specs(tensors: Iterable[Tensor]) -> list[tuple]:
    return [(tensor.shape, tensor.dtype, tensor.layout) for tensor in tensors]


def _create_tensor_factory(tensor: Any) -> Callable[[Iterator[Tensor]], Any]:
    """Returns a function that rebuilds ``tensor`` from copies of its plain parts, and holds no reference to it."""
    if not isinstance(tensor, Tensor):
        return lambda _: tensor
    inner_tensors, metadata = _flatten_subclass(tensor)
    if not inner_tensors:
        device = tensor.device
        return lambda parts: next(parts).to(device, copy=True)

    factories = {name: _create_tensor_factory(inner_tensor) for name, inner_tensor in inner_tensors.items()}
    unflatten = getattr(type(tensor), "__tensor_unflatten__")
    shape = tensor.shape
    stride = tensor.stride()

    def create_subclass(parts: Iterator[Tensor]) -> Any:
        return unflatten({name: factory(parts) for name, factory in factories.items()}, metadata, shape, stride)

    return create_subclass


def _save_to_host(value: Any, reusable: Any = None) -> Any:
    """Returns a deep copy of ``value`` with a ``_HostCopy`` for each tensor. Reuses the memory of ``reusable``."""
    if isinstance(value, Tensor):
        return _HostCopy(value, reusable)
    if isinstance(value, dict):
        return {key: _save_to_host(item, _get_item_or_none(reusable, key)) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_save_to_host(item, _get_item_or_none(reusable, index)) for index, item in enumerate(value))
    return deepcopy(value)


def _restore_from_host(saved: Any, target: Any) -> Any:
    """Returns the value from which :func:`_save_to_host` made ``saved``.

    Compatible tensors and dictionaries of ``target`` are overwritten in place, because other objects may refer to them.

    """
    if isinstance(saved, _HostCopy):
        if not saved.is_compatible_with(target):
            return saved.create_tensor()
        saved.write_to(target)
        return target
    if isinstance(saved, dict):
        restored = {key: _restore_from_host(item, _get_item_or_none(target, key)) for key, item in saved.items()}
        if not isinstance(target, dict):
            return restored
        target.clear()
        target.update(restored)
        return target
    if type(saved) in (list, tuple):
        items = (_restore_from_host(item, _get_item_or_none(target, index)) for index, item in enumerate(saved))
        return type(saved)(items)
    return deepcopy(saved)


def _get_item_or_none(container: Any, key: Any) -> Any:
    """Returns ``container[key]`` if ``container`` is a dictionary, list or tuple that has it."""
    if isinstance(container, dict):
        return container.get(key)
    if type(container) in (list, tuple) and type(key) is int and key < len(container):
        return container[key]
    return None

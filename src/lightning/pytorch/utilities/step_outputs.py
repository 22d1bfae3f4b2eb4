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
"""Copies the outputs of ``training_step``, so that hooks can keep them."""

import builtins
import sys
from collections import OrderedDict, UserDict, UserList, defaultdict, deque
from collections.abc import Callable
from contextlib import suppress
from copy import deepcopy
from enum import Enum
from types import MappingProxyType, MemberDescriptorType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

_ATOMIC_TYPES = frozenset((type(None), bool, int, float, str))
_FROZEN_MAPPINGS: tuple[type, ...] = (MappingProxyType,)
if hasattr(builtins, "frozendict"):  # New in Python 3.15.
    _FROZEN_MAPPINGS += (builtins.frozendict,)
_IMMUTABLE_CONTAINERS = (tuple, frozenset, *_FROZEN_MAPPINGS)
_MUTABLE_CONTAINERS = (OrderedDict, dict, list, set, deque, UserDict, UserList)
_BUILTIN_BASES = (OrderedDict, dict, list, set, deque, *_IMMUTABLE_CONTAINERS, object)


def _copy_step_outputs(outputs: Any) -> Any:
    """Returns a deep copy in which tensors are detached, and objects other than plain containers are shared.

    ``deepcopy`` cannot rebuild the containers: it calls their constructors, which fails for a subclass with arguments
    of its own. So each one is created empty, and filled through the methods of its built-in base.

    """
    if type(outputs) is dict and all(type(item) in _ATOMIC_TYPES or key == "loss" for key, item in outputs.items()):
        loss = outputs.get("loss")
        if type(loss) is Tensor and not (loss.ndim or loss.requires_grad or vars(loss)) and loss.grad is None:
            return {**outputs, "loss": _copy_views([loss])[0]}  # The most common outputs need no traversal.
    originals = _find_objects_to_copy(outputs)
    copies = {**_copy_tensors(originals), **_copy_arrays(originals)}  # Keyed by the `id` of the original.
    for value in originals:
        if isinstance(value, _MUTABLE_CONTAINERS) or hasattr(type(value), "__dataclass_fields__"):
            with suppress(TypeError):  # An extension type has state that Python cannot copy.
                copies[id(value)] = _get_builtin_base(value).__new__(type(value))

    def get_copy(value: Any) -> Any:
        if id(value) not in copies and issubclass(type(value), _IMMUTABLE_CONTAINERS) and _should_copy(value):
            copies[id(value)] = _rebuild_immutable(value, get_copy)
        return copies.get(id(value), value)

    for value in reversed(originals):  # Inner containers come first, so that deep nesting needs no recursion.
        if (copy := get_copy(value)) is not value:
            _fill_copy(copy, value, get_copy)
    return get_copy(outputs)


def _should_copy(value: Any) -> bool:
    """Returns whether ``value`` is a tensor, an array or a container that gets a copy."""
    cls = type(value)  # `isinstance` would accept the `__class__` of a proxy or a mock.
    numpy = sys.modules.get("numpy")
    if issubclass(cls, (Module, Enum)) or hasattr(cls, "__del__"):  # A copy's `__del__` would free shared resources.
        return False
    if numpy is not None and issubclass(cls, numpy.ndarray):
        return value is not numpy.ma.masked and (value.flags.writeable or not issubclass(cls, numpy.memmap))
    is_container = issubclass(cls, (_MUTABLE_CONTAINERS, _IMMUTABLE_CONTAINERS))
    return is_container or issubclass(cls, Tensor) or hasattr(cls, "__dataclass_fields__")


def _rebuild_immutable(container: Any, get_copy: Callable[[Any], Any]) -> Any:
    """Returns an immutable container with copies of the items, or ``container`` if its type cannot be created."""
    cls = type(container)
    base = _get_builtin_base(container)
    content: Any = [get_copy(item) for item in _get_items(container)]
    if base in _FROZEN_MAPPINGS:
        content = dict(zip(base.keys(container), content))
    with suppress(TypeError):  # `n_sequence_fields` marks results such as that of `torch.max`
        return cls(content) if hasattr(cls, "n_sequence_fields") else base.__new__(cls, content)
    return container


def _find_objects_to_copy(outputs: Any) -> list[Any]:
    """Returns each object in ``outputs`` that gets a copy, once, and before the objects inside it."""
    found = {}
    pending = [outputs]
    while pending:
        value = pending.pop()
        if type(value) not in _ATOMIC_TYPES and id(value) not in found and _should_copy(value):
            found[id(value)] = value
            pending += [*_get_items(value), *_get_attributes(value).values()]
    return list(found.values())


def _get_builtin_base(value: Any) -> Any:
    """Returns the built-in container type that ``value`` derives from, or ``object``."""
    return next(base for base in _BUILTIN_BASES if isinstance(value, base))


def _get_items(value: Any) -> list[Any]:
    """Returns the items of a container or the values of a mapping, without calling a method of a subclass."""
    base = _get_builtin_base(value)
    if base is object:
        return []
    return list(base.values(value) if issubclass(base, (dict, _FROZEN_MAPPINGS)) else base.__iter__(value))


def _get_namespace(value: Any) -> dict[Any, Any]:
    """Returns the ``__dict__`` of ``value``, or an empty dictionary if it has none."""
    return object.__getattribute__(value, "__dict__") if type(value).__dictoffset__ else {}


def _get_attributes(value: Any) -> dict[Any, Any]:
    """Returns the attributes by name, and the slots and a tensor's ``grad`` by their descriptor."""
    attributes = {} if _get_namespace(value) is value else dict(_get_namespace(value))
    for cls in type(value).__mro__:
        if "__slots__" not in vars(cls) and cls is not defaultdict:
            continue
        for member in vars(cls).values():
            if isinstance(member, MemberDescriptorType) and member.__objclass__ is cls:
                with suppress(AttributeError):
                    attributes[member] = member.__get__(value)
    if isinstance(value, Tensor):
        with suppress(RuntimeError), torch._C.DisableTorchFunctionSubclass():
            if (value.is_leaf or value.retains_grad) and value.grad is not None:
                attributes[Tensor.grad] = value.grad
    return attributes


def _fill_copy(copy: Any, value: Any, get_copy: Callable[[Any], Any]) -> None:
    """Gives ``copy`` the items and attributes of ``value``, each as returned by ``get_copy``."""
    if isinstance(value, list):
        list.extend(copy, map(get_copy, _get_items(value)))
    elif isinstance(value, deque):
        deque.__init__(copy, map(get_copy, _get_items(value)), value.maxlen)
    elif isinstance(value, set):
        set.update(copy, map(get_copy, _get_items(value)))
    elif isinstance(value, dict):
        base = _get_builtin_base(value)
        for key, item in base.items(value):
            base.__setitem__(copy, key, get_copy(item))
        if _get_namespace(value) is value:  # The dictionary is its own `__dict__`.
            object.__setattr__(copy, "__dict__", copy)
    # Keep the attributes that the clone of a wrapper tensor has set itself.
    existing_attributes = _get_attributes(copy) if isinstance(value, Tensor) else {}
    for name, item in _get_attributes(value).items():
        if name in existing_attributes and name is not getattr(type(value), "_local_tensor", None):
            continue
        if isinstance(name, str):
            _get_namespace(copy)[name] = get_copy(item)
        else:  # This fails for a `grad` of another dtype, and for a wrapper whose clone is a plain tensor.
            with suppress(RuntimeError, TypeError), torch._C.DisableTorchFunctionSubclass():
                name.__set__(copy, get_copy(item))


def _copy_tensors(originals: list[Any]) -> dict[int, Any]:
    """Returns copies of the tensors in ``originals``, by their ``id``. A tensor that raises is omitted."""
    copies = {}
    tensors_by_storage = defaultdict(list)
    for tensor in (value for value in originals if isinstance(value, Tensor)):
        with suppress(Exception):
            if type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
                # A wrapper has no data of its own. A `DTensor` gets a copy of its shard later, without communication.
                has_shard = getattr(type(tensor), "_local_tensor", None) in _get_attributes(tensor)
                copies[id(tensor)] = tensor.detach() if has_shard else tensor.detach().clone()
                continue
            with torch._C.DisableTorchFunctionSubclass():
                plain = Tensor.detach(tensor)
            copies[id(tensor)] = plain
            storage_key = plain.untyped_storage()._cdata if _has_storage(plain) else id(tensor)
            tensors_by_storage[storage_key].append((tensor, plain))
    for group in tensors_by_storage.values():
        for (tensor, _), copy in zip(group, _copy_views([plain for _, plain in group])):
            copies[id(tensor)] = copy if type(tensor) is Tensor else Tensor._make_subclass(type(tensor), copy)
    return copies


def _has_storage(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and not tensor.is_nested and tensor.device.type not in ("xla", "lazy")


def _copy_views(views: list[Tensor]) -> list[Tensor]:
    """Returns copies of ``views``, which share one storage. That is copied once if it is smaller than their sum."""
    with suppress(RuntimeError):  # The device is full, or a CUDA graph's replay has overwritten the tensor.
        if _has_storage(views[0]):
            storage_bytes = views[0].untyped_storage().nbytes()
            if sum(view.numel() * view.element_size() for view in views) > storage_bytes:
                if not storage_bytes:  # FSDP frees a storage under its views, and reading one would crash.
                    return views
                copies = deepcopy([_flip_lazy_signs(view, like=view) for view in views])
                return [_flip_lazy_signs(copy, like=view) for copy, view in zip(copies, views)]
        return [view.clone() for view in views]
    return views


def _flip_lazy_signs(tensor: Tensor, like: Tensor) -> Tensor:
    """Returns ``tensor`` with its conjugate and negative bits flipped where ``like`` has them set.

    ``deepcopy`` would allocate separate memory for a view with such a bit. A second call restores the bits.

    """
    tensor = tensor.conj() if like.is_conj() else tensor
    return torch._neg_view(tensor) if like.is_neg() else tensor


def _copy_arrays(originals: list[Any]) -> dict[int, Any]:
    """Returns copies of the NumPy arrays in ``originals``, by their ``id``. Overlapping memory is copied once."""
    if (numpy := sys.modules.get("numpy")) is None:
        return {}
    arrays = {id(value): value for value in originals if isinstance(value, numpy.ndarray)}
    plain = {key: numpy.asarray(array) for key, array in arrays.items()}
    copies = {}
    for keys, start, stop in _group_overlapping_arrays(plain):
        if sum(plain[key].nbytes for key in keys) > stop - start:
            interface = {"version": 3, "data": (start, True), "shape": (stop - start,), "typestr": "|u1"}
            block = numpy.array(SimpleNamespace(__array_interface__=interface))
            for key in keys:
                view = plain[key]
                copies[key] = numpy.ndarray(view.shape, view.dtype, block, view.ctypes.data - start, view.strides)
    for key, array in arrays.items():
        copy = copies.pop(key) if key in copies else plain[key].copy(order="K")
        with suppress(Exception):  # A subclass's `__array_finalize__` may reject a plain array.
            copies[key] = copy if type(array) is numpy.ndarray else copy.view(type=type(array))
    return copies


def _group_overlapping_arrays(arrays: dict[int, Any]) -> list[tuple[list[int], int, int]]:
    """Groups the keys of arrays whose memory overlaps, with the addresses at which each group starts and stops."""
    spans = []
    for key, array in arrays.items():
        if array.nbytes and not array.dtype.hasobject:  # References cannot be copied as bytes.
            offsets = [stride * (size - 1) for size, stride in zip(array.shape, array.strides)]
            start = array.ctypes.data + sum(offset for offset in offsets if offset < 0)
            spans.append((start, start + sum(map(abs, offsets)) + array.itemsize, key))
    groups: list[tuple[list[int], int, int]] = []
    for start, stop, key in sorted(spans):
        if groups and start < groups[-1][2]:
            keys, group_start, group_stop = groups.pop()
            keys.append(key)
            groups.append((keys, group_start, max(stop, group_stop)))
        else:
            groups.append(([key], start, stop))
    return groups

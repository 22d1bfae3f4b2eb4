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
"""Finds, measures and copies the tensors and NumPy arrays in a nested object, such as a batch."""

import dataclasses
from collections import deque
from collections.abc import Iterator, Mapping
from copy import deepcopy
from typing import Any

from lightning_utilities.core.imports import RequirementCache
from torch import Tensor
from torch.nn import Module
from torch.utils.data import Dataset

_ARRAY_TYPES: Any = (Tensor,)
if RequirementCache("numpy"):
    import numpy as np

    _ARRAY_TYPES += (np.ndarray,)


def _get_children(value: Any) -> list[tuple[str, Any]] | None:
    """Returns the items of a container, each with its accessor such as ``[0]`` or ``.name``, or ``None`` for a leaf.

    An instance of a custom class is a container if it is a dataclass, has a ``to`` method or holds an array. Any other
    instance, such as a tokenizer that a batch refers to, is a leaf.

    """
    if isinstance(value, (*_ARRAY_TYPES, str, int, float, type, Module, Dataset)):
        return None
    if isinstance(value, Mapping):
        return [(f"[{key!r}]", item) for key, item in value.items()]
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return [(f".{name}", item) for name, item in zip(value._fields, value)]
    if isinstance(value, (list, tuple, set, frozenset, deque)):
        return [(f"[{index}]", item) for index, item in enumerate(value)]
    attributes = dict(getattr(value, "__dict__", {}))
    if dataclasses.is_dataclass(value):
        attributes.update({field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)})
    elif not hasattr(type(value), "to") and not any(isinstance(item, _ARRAY_TYPES) for item in attributes.values()):
        return None
    return [(f".{name}", item) for name, item in attributes.items()] if attributes else None


def _walk_nested(root: Any) -> Iterator[tuple[str, Any, bool]]:
    """Yields ``(path, value, is_container)`` once for each object in ``root``, depth first.

    Every path starts with ``batch``, as in ``batch['image']``.

    """
    stack = [("batch", root)]
    visited = {}  # holds each object, so that its `id` is not reused
    while stack:
        path, value = stack.pop()
        if id(value) in visited:
            continue
        visited[id(value)] = value
        children = _get_children(value)
        yield path, value, children is not None
        stack += [(path + accessor, child) for accessor, child in reversed(children or ())]


def _find_arrays(root: Any) -> dict[str, Any]:
    """Returns the tensors and NumPy arrays in ``root`` by their paths."""
    return {path: value for path, value, _ in _walk_nested(root) if isinstance(value, _ARRAY_TYPES)}


def _count_array_bytes(root: Any) -> int:
    """Returns the total size of the arrays in ``root``. A view counts only its own elements."""
    return sum(
        array.numel() * array.element_size() if isinstance(array, Tensor) else array.nbytes
        for array in _find_arrays(root).values()
    )


def _clone_as_leaf(tensor: Tensor) -> Tensor:
    """Returns a copy of ``tensor`` without its autograd graph, but with its ``requires_grad``."""
    return tensor.detach().clone().requires_grad_(tensor.requires_grad)


def _copy_nested(root: Any, replacements: dict[int, Any] | None = None) -> Any:
    """Returns a copy of the containers and arrays in ``root``, on their devices. All other objects are shared.

    Args:
        root: The object to copy. Of a view, such as a slice of a whole dataset, only its own elements are copied.
        replacements: Maps the ``id`` of an object in ``root`` to the object that replaces it in the copy.

    """
    memo = dict(replacements or {})
    entries = list(_walk_nested(root))  # holds each object, so that no `id` in `memo` is reused
    for _, value, is_container in entries:
        if is_container or id(value) in memo:
            continue
        if isinstance(value, Tensor):
            memo[id(value)] = _clone_as_leaf(value)
        else:
            memo[id(value)] = value.copy() if isinstance(value, _ARRAY_TYPES) else value
    return deepcopy(root, memo)

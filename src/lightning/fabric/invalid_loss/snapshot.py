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
"""Copies buffers and metric states before each batch, within a memory budget, and restores them."""

import math
import warnings
from bisect import bisect_left
from collections.abc import Collection, Iterable
from itertools import accumulate, chain
from operator import attrgetter, methodcaller
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from lightning.fabric.invalid_loss.tensor_ops import (
    _compute_squared_norm,
    _get_real_values,
    _group_by_device_and_dtype,
    _has_arithmetic,
    _has_floating_values,
    _is_expanded,
)

_BUDGET_BYTES = 64 << 20
# Sets the interval between two host copies of the large tensors, so that their mean cost per batch is constant.
_REFRESH_BYTES_PER_BATCH = 256 << 10
# Limits the temporary memory of an operation on a large tensor.
_CHUNK_ELEMENTS = 1 << 22


def _filter_plain_tensors(values: Iterable[Any]) -> list[Tensor]:
    """Returns the dense tensors among ``values``, without lazy, meta and quantized ones and other subclasses."""
    tensors = [value for value in values if type(value) is Tensor or type(value) is Parameter]
    return [
        tensor
        for tensor in tensors
        if tensor.layout is torch.strided and not (tensor.is_meta or tensor.is_quantized or tensor.is_nested)
    ]


def _list_values(namespaces: list[Any]) -> list[Any]:
    """Returns the values of all ``namespaces`` in one list."""
    return list(chain.from_iterable(map(methodcaller("values"), namespaces)))


def _split_by_budget(tensors: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
    """Returns the smallest tensors that together fit into the budget, and the others.

    An expanded tensor is in neither list: PyTorch refuses to update it in place, so it needs no copy.

    """
    if 0 in chain.from_iterable(map(Tensor.stride, tensors)):
        tensors = [tensor for tensor in tensors if not _is_expanded(tensor)]
    unique_tensors = dict(zip(map(id, tensors), tensors))
    sorted_tensors = sorted(unique_tensors.values(), key=attrgetter("nbytes"))
    cumulative_bytes = list(accumulate(map(attrgetter("nbytes"), sorted_tensors)))
    small_count = bisect_left(cumulative_bytes, _BUDGET_BYTES)
    return sorted_tensors[:small_count], sorted_tensors[small_count:]


def _get_version(tensor: Tensor) -> int:
    """Returns the version counter, or 0 for an inference tensor, which has none."""
    return 0 if tensor.is_inference() else tensor._version


def _is_prefix(prefix: list, items: list) -> bool:
    """Returns whether ``items`` starts with ``prefix``. A metric appends or clears, so the two ends suffice."""
    if len(items) < len(prefix):
        return False
    return not prefix or (items[0] is prefix[0] and items[len(prefix) - 1] is prefix[-1])


def _has_new_nonfinite_value(value: Any, previous: Any) -> bool:
    """Returns whether a tensor or a float holds a non-finite value where ``previous`` did not."""
    if not isinstance(value, Tensor):
        return isinstance(value, float) and not math.isfinite(value) and value != previous
    if not _has_floating_values(value) or value.layout is not torch.strided:
        return False
    values = _get_real_values(value)
    is_new = ~values.isfinite()
    if isinstance(previous, Tensor) and previous.shape == value.shape:
        previous_values = _get_real_values(previous).to(value.device)
        is_new = is_new & (values != previous_values) & ~previous_values.isnan()
    return bool(is_new.any())


def _has_external_storage(tensor: Tensor) -> bool:
    """Returns whether PyTorch does not own the tensor's memory, which may then be a read-only mapping of a file."""
    return tensor.is_cpu and not tensor.untyped_storage().resizable()


def _split_into_chunks(tensor: Tensor) -> tuple[Tensor, ...]:
    """Returns views that cover ``tensor``, and that do not share its version counter."""
    values = torch.atleast_1d(tensor.data)
    longest_dimension = values.shape.index(max(values.shape))
    return values.chunk(values.numel() // _CHUNK_ELEMENTS + 1, longest_dimension)


class _LargeTensor:
    """Tracks a tensor beyond the budget, and keeps a host copy of it once training is found to write it.

    The version counter can neither confirm a write nor rule it out: DDP's broadcast increments it, and ``.data``
    bypasses it. So it only schedules a scan, and the tensor is copied when two scans give different sums.

    Attributes:
        tensor: The tensor as of the latest :meth:`update`.
        has_new_version: Whether its version counter had ever changed by then.
        pending_scans: The number of further calls of :meth:`update` that scan the tensor.

    """

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor
        self.has_new_version = False
        # A scan would load a whole memory-mapped file.
        self.pending_scans = 0 if _has_external_storage(tensor) else 2
        self._version = _get_version(tensor)
        self._sums: Tensor | None = None
        self._host_copy: Tensor | None = None

    def update(self, tensor: Tensor, is_refresh_due: bool) -> None:
        """Tracks ``tensor``, which may have replaced the previous one, and scans and copies it if that is due."""
        if not self.has_new_version and _get_version(self.tensor) != self._version:
            self.has_new_version = True
            self.pending_scans = 2
        self.tensor = tensor
        self._version = _get_version(tensor)
        if self.pending_scans or (is_refresh_due and self._sums is not None):
            self.pending_scans = max(self.pending_scans - 1, 0)
            if _has_floating_values(tensor):
                self._scan()

    def is_written(self) -> bool:
        """Returns whether there is any sign that training writes the tensor in place."""
        return self.has_new_version or self._host_copy is not None or _get_version(self.tensor) != self._version

    def has_new_nonfinite_values(self, value: Tensor) -> bool:
        """Returns whether ``value`` holds a kind of non-finite element that the latest scan did not find."""
        if not _has_floating_values(value) or (self._sums is None and not self.is_written()):
            return False
        return any(self._get_new_nonfinite_mask(chunk).any() for chunk in _split_into_chunks(value))

    def repair(self, name: str) -> None:
        """Replaces new non-finite elements by those of the host copy, or by zeros. The warning cites ``name``."""
        host_copy = self._host_copy
        if host_copy is None or host_copy.shape != self.tensor.shape:
            host_copy = None
        if self.has_new_nonfinite_values(self.tensor):
            source = torch.zeros((), device="cpu").expand(self.tensor.shape) if host_copy is None else host_copy
            with torch.inference_mode(self.tensor.is_inference()):
                for chunk, source_chunk in zip(_split_into_chunks(self.tensor), _split_into_chunks(source)):
                    chunk.copy_(torch.where(self._get_new_nonfinite_mask(chunk), source_chunk.to(chunk), chunk))
        elif not self.is_written():
            return
        replacement = "zeros, because it has no copy yet" if host_copy is None else "their values from an older copy"
        warnings.warn(
            f"`{name}` exceeds the snapshot budget of {_BUDGET_BYTES >> 20} MiB, so it is not rolled back exactly after"
            f" an invalid batch. It keeps the finite values of that batch, and non-finite ones become {replacement}."
            " For an exact rollback, assign a new tensor to it instead of writing in place."
        )

    def _scan(self) -> None:
        """Sums each chunk and its squares, and copies the tensor to the host if the sums have changed."""
        chunk_sums = []
        for chunk in _split_into_chunks(self.tensor):
            values = _get_real_values(chunk)
            chunk_sums.append(
                torch.stack([values.sum(dtype=torch.float32), _compute_squared_norm([values], values.device)])
            )
        sums = torch.stack(chunk_sums).cpu()
        has_changed = self._sums is not None and not torch.equal(sums.nan_to_num(), self._sums.nan_to_num())
        self._sums = sums
        if has_changed or self._host_copy is not None:
            self.pending_scans = 0
            self._host_copy = None  # Free the old copy before allocating the new one.
            self._host_copy = self.tensor.detach().to("cpu", copy=True)

    def _get_new_nonfinite_mask(self, chunk: Tensor) -> Tensor:
        """Returns a mask of NaN and infinity, without the kinds that the tensor held at the latest scan."""
        values = _get_real_values(chunk)
        squared_norm = 0.0 if self._sums is None else float(self._sums[:, 1].sum())
        if math.isnan(squared_norm):
            return torch.zeros_like(values, dtype=torch.bool)
        return values.isnan() if math.isinf(squared_norm) else ~values.isfinite()


class _IncrementalSnapshot:
    """Holds the entries of some namespaces, such as the ``_buffers`` of modules, and the contents of those entries.

    The smallest tensors, up to the budget, are copied before every batch and restored exactly. In a larger one, only
    non-finite elements are repaired. Of a list, only the new items are copied.

    """

    def __init__(self) -> None:
        self._signature: list[Any] = []
        self._entries: dict[int, dict[str, Any]] = {}
        self._tensors: list[Tensor] = []
        self._layout: list[Any] = []
        # These two are keyed by the `id` of the original, which `_entries` keeps alive.
        self._list_copies: dict[int, tuple[list, list]] = {}
        self._tensor_copies: dict[int, tuple[Tensor, Tensor]] = {}
        self._copy_groups: list[tuple[list[Tensor], list[Tensor]]] = []
        # Keyed by the `id` of the namespace and the name, because a step may replace the tensor.
        self._large_tensors: dict[tuple[int, str], _LargeTensor] = {}
        # The large tensors whose version counter has not changed yet, and those counters.
        self._unwritten_tensors: list[Tensor] = []
        self._unwritten_versions: list[int] = []
        self._has_pending_scans = False
        self._refresh_interval = 0
        self._batches_since_refresh = 0

    def take(self, namespaces: list[Any], unmodified_ids: Collection[int] = ()) -> None:
        """Records ``namespaces``, in memory that is reused while they hold the same tensors.

        Args:
            namespaces: Mappings from names to tensors, lists and other objects.
            unmodified_ids: The ``id`` of each tensor that the caller knows to be unchanged since the previous call.

        """
        values = _list_values(namespaces)
        # A lazy buffer keeps its `id` and changes its type when it is materialized.
        signature = [*map(id, namespaces), *map(id, values), *map(type, values)]
        has_new_entries = signature != self._signature
        if has_new_entries:
            self._signature = signature
            self._entries = {id(namespace): dict(namespace.items()) for namespace in namespaces}
            self._tensors = _filter_plain_tensors(values)
            lists = [value for value in values if type(value) is list]
            self._list_copies = {id(items): self._list_copies.get(id(items), (items, [])) for items in lists}
        layout = [*map(id, self._tensors), *map(attrgetter("shape", "dtype"), self._tensors)]
        if layout != self._layout:
            self._layout = layout
            self._allocate_copies(unmodified_ids)
        else:
            self._copy_small_tensors(unmodified_ids)
        if self._large_tensors:
            self._update_large_tensors(has_new_entries)
        for items, copy in self._list_copies.values():
            start = len(copy) if _is_prefix(copy, items) else 0
            copy[start:] = items[start:]

    def get_entries(self, namespace: Any) -> dict[str, Any]:
        """Returns the objects that ``namespace`` held, by name."""
        return self._entries.get(id(namespace), {})

    def get_copy(self, original: Any) -> Any | None:
        """Returns the exact copy of a list or a tensor, or ``None`` if there is none."""
        pair = self._tensor_copies.get(id(original)) or self._list_copies.get(id(original))
        return None if pair is None else pair[1]

    def is_large(self, namespace: Any, name: str) -> bool:
        """Returns whether an entry is beyond the budget."""
        return (id(namespace), name) in self._large_tensors

    def has_new_nonfinite_values(self, namespace: Any, name: str) -> bool:
        """Returns whether an entry has gained a non-finite value since :meth:`take`. This waits for the device."""
        value = namespace[name]
        if isinstance(value, Tensor) and self.is_large(namespace, name):
            return self._large_tensors[id(namespace), name].has_new_nonfinite_values(value)
        original = self.get_entries(namespace).get(name)
        copy = self.get_copy(original)
        return _has_new_nonfinite_value(value, original if copy is None else copy)

    @torch.no_grad()
    def restore(self, namespace: Any, names: Iterable[str]) -> None:
        """Binds each of ``names`` to its recorded object, and restores the contents of that object.

        Call this after backward, which may read the tensors, or write them again under activation checkpointing.

        """
        entries = self.get_entries(namespace)
        for name in names:
            original = entries[name]
            copy = self.get_copy(original)
            if self.is_large(namespace, name):
                self._large_tensors[id(namespace), name].repair(name)
            elif isinstance(copy, list):
                original[:] = copy
            elif copy is not None:
                original = _restore_from_copy(original, copy)
            namespace[name] = original

    def _allocate_copies(self, unmodified_ids: Collection[int]) -> None:
        """Applies the budget to the current tensors, and copies those within it."""
        small_tensors, large_tensors = _split_by_budget(self._tensors)
        # Keep the memory of the tensors that remain, and free the rest before allocating more.
        small_ids = set(map(id, small_tensors))
        self._copy_groups = []
        self._tensor_copies = {
            key: (tensor, copy)
            for key, (tensor, copy) in self._tensor_copies.items()
            if key in small_ids and tensor.shape == copy.shape and tensor.dtype == copy.dtype
        }
        current_ids = self._tensor_copies.keys() & unmodified_ids
        with torch.inference_mode(False):  # An inference tensor could not be written in a later training batch.
            for tensor in small_tensors:
                if id(tensor) not in self._tensor_copies:
                    self._tensor_copies[id(tensor)] = tensor, torch.empty_like(tensor)
        self._copy_groups = self._group_copies(small_tensors)
        self._copy_small_tensors(current_ids)

        large_ids = set(map(id, large_tensors))
        self._large_tensors = {
            (key, name): self._large_tensors.get((key, name)) or _LargeTensor(value)
            for key, entries in (self._entries.items() if large_ids else ())
            for name, value in entries.items()
            if id(value) in large_ids
        }
        large_bytes = sum(tensor.nbytes for tensor in large_tensors)
        self._refresh_interval = max(large_bytes, _BUDGET_BYTES) // _REFRESH_BYTES_PER_BATCH

    def _group_copies(self, tensors: list[Tensor]) -> list[tuple[list[Tensor], list[Tensor]]]:
        """Returns the arguments of one ``_foreach_copy_`` call for each device and dtype."""
        return [
            ([self._tensor_copies[id(tensor)][1] for tensor in group], group)
            for group in _group_by_device_and_dtype(tensors)
        ]

    @torch.no_grad()
    def _copy_small_tensors(self, unmodified_ids: Collection[int]) -> None:
        copy_groups = self._copy_groups
        if unmodified_ids:
            modified = [pair[0] for key, pair in self._tensor_copies.items() if key not in unmodified_ids]
            copy_groups = self._group_copies(modified)
        for copies, originals in copy_groups:
            if _has_arithmetic(originals[0]):
                torch._foreach_copy_(copies, originals)
            else:
                for copy, original in zip(copies, originals):
                    copy.copy_(original)

    def _update_large_tensors(self, has_new_entries: bool) -> None:
        """Updates the large tensors if any of them is due. Otherwise this only compares a list of versions."""
        self._batches_since_refresh += 1
        is_refresh_due = self._batches_since_refresh >= self._refresh_interval
        has_new_versions = list(map(attrgetter("_version"), self._unwritten_tensors)) != self._unwritten_versions
        if not (has_new_entries or is_refresh_due or has_new_versions or self._has_pending_scans):
            return
        if is_refresh_due:
            self._batches_since_refresh = 0
        for (key, name), large_tensor in self._large_tensors.items():
            large_tensor.update(self._entries[key][name], is_refresh_due)
        tracked = self._large_tensors.values()
        self._has_pending_scans = any(large_tensor.pending_scans for large_tensor in tracked)
        self._unwritten_tensors = [
            large_tensor.tensor
            for large_tensor in tracked
            if not (large_tensor.has_new_version or large_tensor.tensor.is_inference())
        ]
        self._unwritten_versions = list(map(_get_version, self._unwritten_tensors))


def _restore_from_copy(tensor: Tensor, copy: Tensor) -> Tensor:
    """Writes ``copy`` into ``tensor``, and returns that. A tensor with a graph is replaced by a new one."""
    if tensor.grad_fn is not None:
        return copy.to(tensor.device, copy=True)
    # Write through `data`, because a graph that is still to run, such as a generator's, may have saved the tensor.
    with torch.inference_mode(tensor.is_inference()):
        if (tensor.shape, tensor.dtype) != (copy.shape, copy.dtype) or _is_expanded(tensor):
            tensor.data = copy.to(tensor.device, copy=True)
        elif not (_has_external_storage(tensor) and _has_equal_bytes(tensor, copy)):
            tensor.data.copy_(copy)
    return tensor


def _has_equal_bytes(first: Tensor, second: Tensor) -> bool:
    """Compares two tensors of one shape and dtype, with NaN equal to itself."""
    return torch.equal(first.flatten().contiguous().view(torch.uint8), second.flatten().contiguous().view(torch.uint8))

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
"""Traces each non-finite tensor element back to the operation that produced it."""

import linecache
import math
import sys
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn import Module
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_unflatten

from lightning.pytorch.utilities import module_isolation
from lightning.pytorch.utilities.nested_arrays import _find_arrays
from lightning.pytorch.utilities.rng_state import _preserve_rng_state

# These two are matched as substrings of an operation's name.
_FILL_OPERATIONS = ("full", "fill", "scalar_tensor", "scatter", "constant_pad")
_SOFTMAX_OPERATIONS = ("softmax", "attention", "logsumexp")
_FINITENESS_CHECK_OPERATIONS = ("isnan", "isinf", "ne", "eq", "local_scalar_dense")
_LIBRARY_MODULE_PREFIXES = ("torch.", __name__.rpartition(".")[0], module_isolation.__name__)
_NO_LABEL = 0
_FINITE_PROBE_VALUE = 0.5
# The autograd node of an in-place operation on a view is created up to this many nodes after that operation.
_MAX_SEQUENCE_NUMBER_OFFSET = 3


@dataclass(frozen=True)
class _CallSite:
    """An operation and its location in the user's code. ``layer`` is ``None`` if no module was running."""

    operation: str
    layer: str | None = None
    file: str | None = None
    line: int = 0

    def __str__(self) -> str:
        if self.file is None:
            return self.operation
        source_line = linecache.getline(self.file, self.line).strip()
        return f"{self.operation} at {self.file}:{self.line}: {source_line}".rstrip(": ")


@dataclass(frozen=True)
class _NonFiniteOrigin:
    """The point at which a set of non-finite elements first appeared.

    Attributes:
        site: The operation that produced them, or that first read them.
        value: ``"NaN"``, ``"inf"`` or ``"-inf"``.
        row_mask: For each entry along the tensor's first dimension, whether it has any of them.
        is_derivative: Whether the derivative of the operation produced them.
        source_name: The field of the batch, the parameter or the buffer that held them before the step, if any.
        is_in_batch: Whether ``source_name`` is a field of the batch.
        is_mask: Whether they are an intentional ``-inf``, as in an attention mask, that is still ``-inf``.
        is_from_mask: Whether the operation turned such a mask into NaN.

    """

    site: _CallSite
    value: str
    row_mask: list[bool]
    is_derivative: bool = False
    source_name: str | None = None
    is_in_batch: bool = False
    is_mask: bool = False
    is_from_mask: bool = False


class _NonFiniteTracer(TorchDispatchMode):
    """Labels every non-finite element with its origin, in the forward and the backward pass.

    A label is a positive integer. Labels are stored per storage, so that views share them. They propagate without a
    rule per operation: a *probe* reruns the operation with only one origin's elements left non-finite, and the outputs
    that are still non-finite get that origin's label.

    """

    def __init__(self, module: Module, device: torch.device) -> None:
        super().__init__()
        self._module = module
        self._device = device
        self._layer_names = {id(layer): name for name, layer in module.named_modules()}
        self._origins: dict[int, _NonFiniteOrigin] = {}
        self._storage_labels: dict[tuple[StorageWeakRef, int], Tensor] = {}
        self._sites_by_sequence_number: dict[int, _CallSite] = {}
        self._batch_arrays: dict[str, Any] = {}
        self._sources_by_address: dict[int | None, tuple[str, Any]] = {}
        self._last_error: tuple[Exception, _CallSite] | None = None
        self._last_checked_tensor: Tensor | None = None

    @contextmanager
    def trace(self, batch: Any) -> Iterator[None]:
        """Traces all operations inside the context. The arrays of ``batch`` can be origins themselves."""
        self._batch_arrays = _find_arrays(batch)
        sources = {**dict(self._module.named_parameters()), **dict(self._module.named_buffers()), **self._batch_arrays}
        self._sources_by_address = {_get_storage_address(array): (name, array) for name, array in sources.items()}
        with self:
            yield

    def find_origin(self, tensors: list[Tensor]) -> _NonFiniteOrigin | None:
        """Returns the earliest origin of the non-finite elements in ``tensors``, or ``None`` if there are none."""
        label_tensors = [self._read_labels(tensor, _CallSite("a constant", "")) for tensor in tensors]
        labels = self._sort_labels(label_tensors)
        return self._origins[labels[0]] if labels else None

    def get_checked_tensors(self) -> list[Tensor]:
        """Returns the last tensor that the step compared, as it does before it returns ``None`` for a NaN loss."""
        return [] if self._last_checked_tensor is None else [self._last_checked_tensor]

    def find_error_site(self, error: Exception) -> _CallSite:
        """Returns the operation that raised ``error``, or else the user's innermost line in its traceback."""
        if self._last_error is not None and self._last_error[0] is error:
            return self._last_error[1]
        return self._locate_call(type(error).__name__, reversed(list(traceback.walk_tb(error.__traceback__))))

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs = kwargs or {}
        name = func.overloadpacket.__name__.strip("_")
        is_constructor = name == "lift_fresh"  # `torch.tensor(...)`
        site, is_derivative = self._get_current_site("tensor" if is_constructor else name)
        computes_values = is_constructor or not (func.is_view or name == "unsafe_view" or "empty" in name)
        inputs, input_spec = tree_flatten((args, kwargs))
        input_labels = [self._read_labels(_unwrap_sparse(value), site) if computes_values else None for value in inputs]
        labels = self._sort_labels(input_labels)

        # The probes precede the real call, which may overwrite its arguments. The probe for `_NO_LABEL` finds new
        # non-finite elements. With one origin, the real call serves as the probe for that origin.
        probed_labels = [_NO_LABEL] if labels else []
        if len(labels) > 1:
            probed_labels += labels
        probes = {label: self._run_probe(func, inputs, input_spec, input_labels, label) for label in probed_labels}
        try:
            result = func(*args, **kwargs)
        except Exception as error:
            self._last_error = (error, site)
            raise

        if name in _FINITENESS_CHECK_OPERATIONS and _is_inspectable(args[0]):
            self._last_checked_tensor = args[0]
        if computes_values:
            default_label = labels[0] if labels else _NO_LABEL
            for index, output in enumerate(_flatten_outputs(result, args)):
                probe_masks = [(label, probe[index]) for label, probe in probes.items() if probe is not None]
                self._label_output(output, probe_masks, default_label, site, is_derivative)
        return result

    def _label_output(
        self,
        output: Any,
        probe_masks: list[tuple[int, Tensor | None]],
        default_label: int,
        site: _CallSite,
        is_derivative: bool,
    ) -> None:
        """Labels each non-finite element of ``output`` by the first probe that has it, or with ``default_label``."""
        unlabeled = _find_nonfinite_elements(output)
        if unlabeled is None:
            return
        output_labels = self._get_label_view(output)
        for label, mask in (*probe_masks, (default_label, unlabeled)):
            if mask is not None and (elements := unlabeled & mask).any():
                output_labels.masked_fill_(
                    elements, self._propagate_label(label, output, elements, site, is_derivative)
                )
                unlabeled ^= elements

    def _propagate_label(
        self, input_label: int, output: Tensor, elements: Tensor, site: _CallSite, is_derivative: bool
    ) -> int:
        """Returns the label for ``elements`` of ``output``, which derive from ``input_label`` or are new."""
        input_origin = self._origins.get(input_label)
        if input_origin is not None and not input_origin.is_mask:
            return input_label
        new_origin = _create_origin(output, elements, site)
        if input_origin is None:
            is_mask = new_origin.value == "-inf" and any(name in site.operation for name in _FILL_OPERATIONS)
            return self._register_origin(replace(new_origin, is_derivative=is_derivative, is_mask=is_mask))
        if new_origin.value == "-inf":
            return input_label
        # A mask turns into NaN in a fully masked softmax row, in `0 * -inf` and in `-inf - -inf`. For the last two, a
        # `-inf` from the batch is more likely bad data than a mask.
        is_softmax = any(name in site.operation for name in _SOFTMAX_OPERATIONS)
        if is_softmax or (site.operation in ("mul", "sub") and not input_origin.is_in_batch):
            return self._register_origin(replace(new_origin, is_derivative=is_derivative, is_from_mask=True))
        return self._register_origin(replace(input_origin, is_mask=False))

    def _register_origin(self, origin: _NonFiniteOrigin) -> int:
        """Returns a new label for ``origin``."""
        label = len(self._origins) + 1
        self._origins[label] = origin
        return label

    def _sort_labels(self, label_tensors: list[Tensor | None]) -> list[int]:
        """Returns the distinct labels in ``label_tensors``, earliest first, with those of masks at the end."""
        histograms = [labels.flatten().bincount() for labels in label_tensors if labels is not None]
        distinct_labels = {label for histogram in histograms for label in histogram.nonzero().flatten().tolist()}
        return sorted(distinct_labels - {_NO_LABEL}, key=lambda label: (self._origins[label].is_mask, label))

    def _get_label_view(self, tensor: Tensor) -> Tensor:
        """Returns a writable view of the labels of ``tensor``, on the CPU. A finite element may have a stale label."""
        storage = tensor.untyped_storage()
        element_count = storage.nbytes() // tensor.element_size()
        key = (StorageWeakRef(storage), tensor.element_size())
        if key not in self._storage_labels or len(self._storage_labels[key]) < element_count:
            self._storage_labels = {
                other_key: labels for other_key, labels in self._storage_labels.items() if not other_key[0].expired()
            }
            self._storage_labels[key] = torch.zeros(element_count, dtype=torch.int32)
        return self._storage_labels[key].as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())

    def _read_labels(self, value: Any, site: _CallSite) -> Tensor | None:
        """Returns the labels of ``value``, with ``_NO_LABEL`` for finite elements, or ``None`` if all are finite.

        Non-finite elements that no traced operation has produced get a new origin at ``site``.

        """
        nonfinite = _find_nonfinite_elements(value)
        if nonfinite is None:
            return None
        labels = self._get_label_view(value) * nonfinite
        unlabeled = nonfinite & (labels == _NO_LABEL)
        if unlabeled.any():
            source_name, source = self._sources_by_address.get(_get_storage_address(value), (None, None))
            origin = _create_origin(value, unlabeled, site)
            is_in_batch = source_name in self._batch_arrays
            if is_in_batch:  # `value` may be any view of the field
                origin = replace(origin, row_mask=_compute_row_mask(~torch.as_tensor(source).isfinite()))
            is_mask = origin.value == "-inf" and not isinstance(source, torch.nn.Parameter)
            origin = replace(origin, source_name=source_name, is_in_batch=is_in_batch, is_mask=is_mask)
            labels[unlabeled] = self._register_origin(origin)
        return labels

    def _run_probe(self, func: Any, inputs: list, input_spec: Any, input_labels: list, kept_label: int) -> list | None:
        """Runs ``func`` on copies of ``inputs`` in which only the elements with ``kept_label`` are left non-finite.

        Returns the non-finite elements of each output, or ``None`` if ``func`` rejects the changed inputs.

        """
        copies = [value.clone() if isinstance(value, Tensor) else value for value in inputs]
        for copy, labels in zip(copies, input_labels):
            if labels is not None:
                has_other_label = (labels != _NO_LABEL) & (labels != kept_label)
                _unwrap_sparse(copy).masked_fill_(has_other_label.to(copy.device), _FINITE_PROBE_VALUE)
        args, kwargs = tree_unflatten(copies, input_spec)
        try:
            with _preserve_rng_state(self._device) if torch.Tag.nondeterministic_seeded in func.tags else nullcontext():
                outputs = _flatten_outputs(func(*args, **kwargs), args)
        except RuntimeError:
            return None
        return [_find_nonfinite_elements(output) for output in outputs]

    def _get_current_site(self, operation: str) -> tuple[_CallSite, bool]:
        """Returns the site of the running operation, and whether it is part of a built-in derivative.

        For a derivative, the site is that of the corresponding forward operation.

        """
        site = self._locate_call(operation, traceback.walk_stack(sys._getframe(1)))
        node = torch._C._current_autograd_node()
        is_derivative = False
        if node is not None and site.layer is None:  # under activation checkpointing, layers run within backward
            forward_site = self._find_forward_site(node)
            is_derivative = site.file is None  # a hook or a custom function has its own source line
            site = forward_site if is_derivative else replace(site, layer=forward_site.layer)
        self._sites_by_sequence_number.setdefault(torch._C._autograd._get_sequence_nr() - 1, site)
        return site, is_derivative

    def _find_forward_site(self, node: Any) -> _CallSite:
        """Returns the site of the operation that created the autograd ``node``, or else only the node's name."""
        for offset in range(_MAX_SEQUENCE_NUMBER_OFFSET + 1):
            if (site := self._sites_by_sequence_number.get(node._sequence_nr() - offset)) is not None:
                return site
        return _CallSite(node.name(), "")

    def _locate_call(self, operation: str, frames: Iterable[tuple[FrameType, int]]) -> _CallSite:
        """Returns the innermost layer and the user's innermost line in ``frames``, which start at the innermost.

        Forward hooks are no alternative, because they miss direct calls of a layer's methods.

        """
        site = _CallSite(operation)
        for frame, line in frames:
            module_name = frame.f_globals.get("__name__", "")
            if module_name in ("torch.autograd", "torch.autograd.graph") or (site.file and site.layer is not None):
                break
            if site.layer is None and id(frame.f_locals.get("self")) in self._layer_names:
                site = replace(site, layer=self._layer_names[id(frame.f_locals["self"])])
            if site.file is None and not module_name.startswith(_LIBRARY_MODULE_PREFIXES):
                site = replace(site, file=frame.f_code.co_filename, line=line)
        return site


def _is_inspectable(value: Any) -> bool:
    """Returns whether ``value`` is a dense floating-point or complex tensor, with more than 8 bits per element."""
    return (
        isinstance(value, Tensor)
        and (value.is_floating_point() or value.is_complex())
        and value.element_size() > 1
        and value.layout == torch.strided
        and not (value.is_nested or value.is_meta)
    )


def _find_nonfinite_elements(value: Any) -> Tensor | None:
    """Returns a mask of the non-finite elements, on the CPU, or ``None`` if ``value`` has none or is no such tensor."""
    if not _is_inspectable(value) or value.sum().isfinite():  # the sum is cheap, and finite only if all elements are
        return None
    elements = (value * 0).isnan()
    return elements.cpu() if elements.any() else None


def _unwrap_sparse(value: Any) -> Any:
    """Returns the stored values of a sparse COO tensor, and any other ``value`` unchanged."""
    return value._values() if isinstance(value, Tensor) and value.is_sparse else value


def _flatten_outputs(result: Any, args: tuple) -> list:
    """Returns the outputs of an operation. One that returns nothing, such as ``_foreach_add_``, writes ``args[0]``."""
    outputs, _ = tree_flatten(args[:1] if result is None else result)
    return [_unwrap_sparse(output) for output in outputs]


def _get_storage_address(array: Any) -> int | None:
    """Returns the address of a tensor's storage or a NumPy array's data, or ``None`` for an untraced tensor."""
    if isinstance(array, Tensor):
        return array.untyped_storage().data_ptr() if _is_inspectable(array) else None
    return array.ctypes.data


def _compute_row_mask(elements: Tensor) -> list[bool]:
    """Returns for each entry along the first dimension of the mask ``elements`` whether it selects any element."""
    return elements.reshape(len(elements), -1).any(1).tolist() if elements.ndim else []


def _create_origin(tensor: Tensor, elements: Tensor, site: _CallSite) -> _NonFiniteOrigin:
    """Returns an origin at ``site`` for the non-finite ``elements`` of ``tensor``."""
    values = tensor.detach().cpu()[elements]
    if values.isnan().any():
        value = "NaN"
    elif (values == -math.inf).all():
        value = "-inf"
    else:
        value = "inf"
    return _NonFiniteOrigin(site, value, _compute_row_mask(elements))

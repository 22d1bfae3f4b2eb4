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
"""Restores the running statistics of an invalid microbatch, and any buffer that a batch has made non-finite."""

import math
import warnings
from collections import Counter
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.nn import Module
from torch.nn.modules.batchnorm import _NormBase
from torch.nn.parameter import is_lazy
from typing_extensions import override

from lightning.fabric.invalid_loss.device_transfer import _start_host_read
from lightning.fabric.invalid_loss.hooks import _GuardContext, _GuardHook
from lightning.fabric.invalid_loss.snapshot import (
    _filter_plain_tensors,
    _get_version,
    _IncrementalSnapshot,
    _list_values,
    _split_by_budget,
)
from lightning.fabric.invalid_loss.status import _BatchResult, _StepOutput
from lightning.fabric.invalid_loss.tensor_ops import (
    _compute_squared_norm,
    _find_nonfinite_tensors,
    _get_nonfinite_kind,
    _has_floating_values,
    _NonFiniteKind,
)

_STATISTIC_NAMES = ("running_mean", "running_var", "num_batches_tracked")
_MAX_CONSECUTIVE_REPAIRS = 3


def _is_norm_statistic(layer: Module, name: str) -> bool:
    """Returns whether the buffer ``name`` is a running statistic of a batch or instance norm layer."""
    return isinstance(layer, _NormBase) and name in _STATISTIC_NAMES


def _get_flags(layer: Module) -> dict[str, bool]:
    """Returns the ``bool`` attributes of ``layer``, in which it may record that it has initialized itself."""
    return {name: value for name, value in vars(layer).items() if type(value) is bool and name != "training"}


class _BufferRollback(_GuardHook):
    """Takes a snapshot of one model's buffers before each batch, and restores them. It makes no collective.

    A rank with an invalid microbatch restores its running statistics. On every rank, a layer in which the batch has
    made a buffer non-finite gets all its buffers restored. In a clean batch, a *probe* sends the squared norm of the
    buffers to the host while backward runs.

    Args:
        context: The guard's context.
        model: The model whose buffers are restored.
        report_failed_initialization: Gets the name of a non-finite buffer that cannot be restored, because its layer
            considers itself initialized.

    """

    def __init__(
        self, context: _GuardContext, model: Module, report_failed_initialization: Callable[[str], None]
    ) -> None:
        super().__init__(context)
        self._model = model
        self._report_failed_initialization = report_failed_initialization
        self._snapshot = _IncrementalSnapshot()
        self._has_snapshot = False
        self._is_snapshot_current = False
        self._has_invalid_batch = False
        self._is_local_loss_valid = True
        self._has_warned = False
        self._read_probe: Callable[[], float] | None = None
        self._consecutive_repairs: Counter[str] = Counter()
        # By label, the kinds of non-finite value that a buffer has held at the start or under a valid loss.
        self._allowed_nonfinite: dict[str, set[_NonFiniteKind]] = {}
        # By the `id` of the layer, from the first snapshot until the first clean batch.
        self._initial_flags: dict[int, dict[str, bool]] = {}
        self._find_layers()

    @override
    def on_before_forward(self) -> None:
        if not self._is_snapshot_current:
            self._is_snapshot_current = True
            self._take_snapshot()

    @override
    def adjust_step_output(self, step_output: _StepOutput) -> _StepOutput:
        self.start_probe()
        return step_output

    def start_probe(self) -> None:
        """Starts the check for non-finite buffers, without waiting for the device."""
        finite_buffers, infinite_buffers = self._get_probed_buffers()
        if finite_buffers or infinite_buffers:
            device = self.context.ranks.device
            squared_norm = _compute_squared_norm(finite_buffers, device)
            if infinite_buffers:  # The clamp turns infinity into 0, and keeps NaN.
                squared_norm = squared_norm + _compute_squared_norm(infinite_buffers, device).clamp(max=0)
            self._read_probe = _start_host_read(squared_norm)

    def get_versions(self) -> list[tuple[int, int]]:
        """Returns a value that changes with most writes to a probed buffer."""
        return [(id(buffer), _get_version(buffer)) for group in self._get_probed_buffers() for buffer in group]

    @override
    def on_batch_result(self, result: _BatchResult) -> None:
        self.restore_buffers(result.reason is None, bool(result.reasons))

    @override
    def on_invalid_closure_rerun(self, result: _BatchResult) -> None:
        self.on_batch_result(result)

    def restore_buffers(self, is_local_loss_valid: bool, has_invalid_loss: bool) -> None:
        """Undoes the latest forward pass in an invalid microbatch's statistics, and in newly non-finite buffers.

        Args:
            is_local_loss_valid: Whether this rank's loss was valid.
            has_invalid_loss: Whether the loss of any rank is known to be invalid.

        """
        read_probe = self._read_probe
        self._read_probe = None
        if not is_local_loss_valid and self._is_snapshot_current:
            self._restore_statistics()
        if has_invalid_loss:
            self._has_invalid_batch = True
            self._is_local_loss_valid = is_local_loss_valid
            self._repair_after_invalid_batch()
            return
        self._initial_flags = {}
        if read_probe is not None and not math.isfinite(read_probe()):
            self._repair_after_valid_batch()
        elif self._consecutive_repairs:
            self._consecutive_repairs.clear()

    @override
    def on_batch_end(self) -> None:
        if self._has_invalid_batch:  # A hook may have written the step's output to a buffer.
            self._has_invalid_batch = False
            self._repair_after_invalid_batch()
        self._is_snapshot_current = False

    @override
    def on_epoch_end(self) -> None:
        self._find_layers()  # Callbacks may add layers between epochs.

    @override
    def teardown(self) -> None:
        if self._is_snapshot_current:  # An exception has interrupted the batch.
            self._restore_statistics(only_nonfinite=True)
            self._is_local_loss_valid = True
            self._repair_after_invalid_batch()
        self._snapshot = _IncrementalSnapshot()
        self._has_snapshot = False
        self._is_snapshot_current = False

    def _find_layers(self) -> None:
        self._layers = list(self._model.named_modules())
        self._namespaces = [layer._buffers for _, layer in self._layers]
        self._probe_signature: list[Any] = []
        self._probe_values: list[Any] = []
        self._probed_buffers: tuple[list[Tensor], list[Tensor]] = ([], [])

    def _take_snapshot(self) -> None:
        if namespaces := list(filter(None, self._namespaces)):
            self._snapshot.take(namespaces)
        if not self._has_snapshot:
            self._has_snapshot = True
            self._initial_flags = {id(layer): _get_flags(layer) for _, layer in self._layers}
            self._allow_nonfinite(self._find_nonfinite_buffers())

    def _get_buffers(self) -> dict[str, tuple[Any, str]]:
        """Returns the layer and the name of each dense buffer, by its *label*, which is its path in the model."""
        dense_ids = set(map(id, _filter_plain_tensors(_list_values(self._namespaces))))
        return {
            f"{prefix}.{name}".lstrip("."): (layer, name)
            for prefix, layer in self._layers
            for name, buffer in layer._buffers.items()
            if id(buffer) in dense_ids
        }

    def _get_probed_buffers(self) -> tuple[list[Tensor], list[Tensor]]:
        """Returns the buffers within the budget that must be finite, and those whose norm may be infinite."""
        if not (namespaces := list(filter(None, self._namespaces))):
            return [], []
        values = _list_values(namespaces)
        signature = [*map(id, values), *map(type, values)]
        if signature != self._probe_signature:
            self._probe_signature = signature
            self._probe_values = values  # Keeps the `id` values in the signature from being reused.
            allowed_by_id = {
                id(layer._buffers[name]): self._allowed_nonfinite.get(label)
                for label, (layer, name) in (self._get_buffers() if self._allowed_nonfinite else {}).items()
            }
            finite_buffers = []
            infinite_buffers = []
            small_buffers, _ = _split_by_budget(_filter_plain_tensors(values))
            for buffer in filter(_has_floating_values, small_buffers):
                if (allowed := allowed_by_id.get(id(buffer))) is None:
                    finite_buffers.append(buffer)
                elif _NonFiniteKind.NAN not in allowed:
                    infinite_buffers.append(buffer)
            self._probed_buffers = finite_buffers, infinite_buffers
        return self._probed_buffers

    def _find_nonfinite_buffers(self) -> dict[str, _NonFiniteKind]:
        """Returns the kind of each non-finite buffer within the budget, by label."""
        return _find_nonfinite_tensors({
            label: layer._buffers[name]
            for label, (layer, name) in self._get_buffers().items()
            if not self._snapshot.is_large(layer._buffers, name)
        })

    def _allow_nonfinite(self, kinds: dict[str, _NonFiniteKind]) -> None:
        for label, kind in kinds.items():
            self._allowed_nonfinite.setdefault(label, set()).add(kind)
            self._probe_signature = []

    def _allow_norm_overflow(self) -> None:
        """Keeps finite values that are too large to square, such as a mask's, from failing the probe in every batch."""
        probed_ids = set(map(id, self._get_probed_buffers()[0]))
        for label, (layer, name) in self._get_buffers().items():
            buffer = layer._buffers[name]
            is_candidate = id(buffer) in probed_ids and not _is_norm_statistic(layer, name)
            if is_candidate and _compute_squared_norm([buffer], buffer.device).isinf():
                self._allow_nonfinite({label: _NonFiniteKind.NONE})

    def _restore_statistics(self, only_nonfinite: bool = False) -> None:
        """Restores every buffer that has the name of a running statistic, which covers custom norm layers too."""
        for _, layer in self._layers:
            entries = self._snapshot.get_entries(layer._buffers)
            names = [name for name in _STATISTIC_NAMES if name in entries and name in layer._buffers]
            buffers = [layer._buffers[name] for name in names]
            written = [buffer for buffer in buffers if buffer is not None and not is_lazy(buffer)]
            if not written or (only_nonfinite and all(buffer.isfinite().all() for buffer in written)):
                continue
            if not any(self._was_lazy(layer, name) for name in names):
                self._snapshot.restore(layer._buffers, names)
            elif isinstance(layer, _NormBase) and _filter_plain_tensors(written):  # A lazy layer's first batch.
                layer.reset_running_stats()

    def _was_lazy(self, layer: Module, name: str) -> bool:
        """Returns whether a buffer existed at the snapshot without values that could be copied."""
        original = self._snapshot.get_entries(layer._buffers).get(name)
        if original is None or self._snapshot.is_large(layer._buffers, name):
            return False
        return original is layer._buffers[name] and self._snapshot.get_copy(original) is None

    def _has_new_nonfinite_values(self, layer: Any, name: str, kind: _NonFiniteKind) -> bool:
        """Returns whether the batch has written non-finite values to a buffer whose most severe one is of ``kind``."""
        if self._was_lazy(layer, name):
            return False
        previous = self._snapshot.get_copy(self._snapshot.get_entries(layer._buffers).get(name))
        if previous is not None and previous.shape == layer._buffers[name].shape:
            return self._snapshot.has_new_nonfinite_values(layer._buffers, name)
        # A new buffer with -inf is a mask that the step has built.
        previous_kind = _NonFiniteKind.NONE if previous is None else _get_nonfinite_kind(previous)
        return kind > max(_NonFiniteKind.MINUS_INFINITY, previous_kind)

    def _repair_after_invalid_batch(self) -> None:
        """Restores the layers with new non-finite values, which a collective can have spread to a valid rank too."""
        if not self._has_snapshot:
            return
        nonfinite = self._find_nonfinite_buffers()
        nonfinite_labels = []
        for label, (layer, name) in self._get_buffers().items():
            if self._snapshot.is_large(layer._buffers, name):
                if self._snapshot.has_new_nonfinite_values(layer._buffers, name):
                    nonfinite_labels.append(label)
            elif (kind := nonfinite.get(label)) is not None:
                is_allowed_infinity = kind is not _NonFiniteKind.NAN and kind in self._allowed_nonfinite.get(label, ())
                if is_allowed_infinity and self._is_local_loss_valid:
                    continue
                if self._has_new_nonfinite_values(layer, name, kind):
                    nonfinite_labels.append(label)
        self._restore_layers(nonfinite_labels)

    def _repair_after_valid_batch(self) -> None:
        """Restores the layers with new NaN, or new infinity in a norm statistic. Other infinity may be intended."""
        buffers = self._get_buffers()
        nonfinite_labels = []
        nonfinite = self._find_nonfinite_buffers() if self._has_snapshot else {}
        for label, kind in nonfinite.items():
            layer, name = buffers[label]
            is_allowed = kind in self._allowed_nonfinite.get(label, ())
            is_repairable = kind is _NonFiniteKind.NAN or _is_norm_statistic(layer, name)
            if is_repairable and not is_allowed and self._has_new_nonfinite_values(layer, name, kind):
                nonfinite_labels.append(label)
        self._restore_layers(nonfinite_labels)

        self._allow_nonfinite(self._find_nonfinite_buffers())
        if not nonfinite_labels:
            self._allow_norm_overflow()
        self._consecutive_repairs = Counter({label: self._consecutive_repairs[label] + 1 for label in nonfinite_labels})
        for label, repair_count in self._consecutive_repairs.items():
            # NaN that recurs, such as a 0/0 among stored results, is intended.
            if repair_count >= _MAX_CONSECUTIVE_REPAIRS and not _is_norm_statistic(*buffers[label]):
                self._allow_nonfinite({label: _NonFiniteKind.NAN})
        if nonfinite_labels and not self._has_warned:
            self._has_warned = True
            warnings.warn(
                f"In {self.context.format_location()}, `{nonfinite_labels[0]}` stopped being finite on rank"
                f" {self.context.ranks.rank}, whose loss was valid. All buffers of its module were restored. Check the"
                " batch for very large values. If that buffer is intended to hold NaN, initialize it with NaN. This"
                " warning appears once."
            )

    def _restore_layers(self, nonfinite_labels: list[str]) -> None:
        """Restores all buffers of each layer that holds one of ``nonfinite_labels``."""
        buffers = self._get_buffers() if nonfinite_labels else {}
        restored_ids = set()
        for label in nonfinite_labels:
            layer = buffers[label][0]
            if id(layer) in self._initial_flags and _get_flags(layer) != self._initial_flags[id(layer)]:
                # With its buffers restored and its flag set, the layer would stay uninitialized without any sign.
                self._report_failed_initialization(label)
            elif id(layer) not in restored_ids:
                restored_ids.add(id(layer))
                entries = self._snapshot.get_entries(layer._buffers)
                # A scripted module's `_buffers` is no `dict`, and cannot gain entries.
                new_names = layer._buffers.keys() - entries.keys() if isinstance(layer._buffers, dict) else ()
                for name in new_names:
                    delattr(layer, name)
                self._snapshot.restore(layer._buffers, entries)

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
"""The sync points at which the ranks compare their positions, and whether a backward call reduces gradients."""

import weakref
import zlib
from collections.abc import Callable, Generator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from enum import IntEnum
from typing import Any, NamedTuple

from typing_extensions import override

from lightning.fabric.invalid_loss.device_transfer import _stack_on_device
from lightning.fabric.invalid_loss.gates import ddp_internals
from lightning.fabric.invalid_loss.gates.base import GradientGate
from lightning.fabric.invalid_loss.gates.ddp import _DDPGate
from lightning.fabric.invalid_loss.rank_group import RankGroup
from lightning.fabric.invalid_loss.status import _BatchResult


class _SyncPointType(IntEnum):
    FORWARD = 0
    """A forward pass is about to broadcast the buffers."""
    BACKWARD = 1
    """A backward call may be about to reduce gradients."""
    STEP = 2
    """An optimizer is about to step."""
    BATCH_END = 3
    """A batch of manual optimization has ended."""
    DATA_ERROR = 4
    """This rank's dataloader cannot continue."""


class _SyncHeader(NamedTuple):
    """What one rank sends at a sync point. Its size is fixed, so ranks at different points still get a result.

    Attributes:
        point_type: The :class:`_SyncPointType`.
        position: A checksum of the rank's position in its program. For a forward pass, the key of the model.
        records_checksum: A checksum of its backward calls since the last sync point, without their weights.
        has_details: Whether any of those calls is invalid, or the rank has messages.
        weight: The sum of their weights.

    """

    point_type: float
    position: float
    records_checksum: float = 0
    has_details: float = 0
    weight: float = 0


def _compute_checksum(value: Any) -> int:
    """Returns a hash of ``repr(value)`` that is the same in every process, and exact in float32."""
    return zlib.crc32(repr(value).encode()) % 2**24


def _exchange_headers(ranks: RankGroup, header: _SyncHeader) -> Callable[[], list[_SyncHeader]]:
    """Sends this rank's ``header`` to all ranks, in one all-reduce.

    Returns:
        The function that returns the header of each rank. Until it is called, the host does not wait for the device.

    """
    size = len(header)
    values = [0.0] * (size * ranks.world_size)
    values[size * ranks.rank : size * (ranks.rank + 1)] = map(float, header)
    tensor = _stack_on_device(values, ranks.device)
    ranks.all_reduce(tensor)()
    return lambda: [_SyncHeader(*row) for row in tensor.view(-1, size).tolist()]


class _GradientSync:
    """Tells whether a backward call reduces a model's gradients, for a strategy that decides so when backward begins.

    Args:
        gate: The model's gate, which this object does not keep alive.
        key: Identifies the model on every rank.

    """

    def __init__(self, gate: GradientGate, key: int) -> None:
        self.gate = weakref.proxy(gate)
        self.key = key

    @property
    def is_broadcast_due(self) -> bool:
        """Whether the next forward pass begins with a broadcast of the buffers."""
        return False

    def set_broadcast_due(self, is_due: bool) -> None:
        """Sets :attr:`is_broadcast_due` to the other ranks' value, on a rank that may have skipped a forward pass."""

    def broadcast_buffers(self) -> None:
        """Makes the broadcast with which a forward pass begins, also on a rank that has skipped that pass."""

    def on_before_forward(self, is_grad_enabled: bool) -> None:
        """Called before each forward pass of the model."""

    def should_reduce(self, has_run_forward: bool) -> bool:
        """Returns whether the coming backward call reduces the gradients.

        Args:
            has_run_forward: Whether this rank is known to have run the same forward pass as the others.

        """
        return self.gate.syncs_backward

    def override_sync(self, enabled: bool) -> AbstractContextManager:
        """Returns a context in which ``gate.syncs_backward`` is ``enabled``, regardless of ``no_backward_sync``."""
        return nullcontext()

    def on_after_backward(self) -> None:
        """Called when a backward call that reduces has returned, before the gate completes the reduction."""

    def on_after_reduction(self, results: list[_BatchResult]) -> None:
        """Called after that reduction, with the ``results`` of the backward calls since the previous sync point."""


class _DDPGradientSync(_GradientSync):
    """Under ``Fabric``, DDP decides in the forward pass whether to reduce, and a rank without a loss may skip it.

    So a rank announces at a sync point the broadcast of the buffers with which its forward pass begins, without waiting
    for the result. A rank that has gone directly to backward receives that header, and joins the broadcast.

    """

    # Whether a forward pass has prepared DDP's reducer for the next backward call.
    _is_reducer_prepared = False

    @property
    @override
    def is_broadcast_due(self) -> bool:
        return ddp_internals._should_broadcast_buffers(self.gate.ddp)

    @override
    def set_broadcast_due(self, is_due: bool) -> None:
        self.gate.ddp.require_forward_param_sync = is_due

    @override
    def broadcast_buffers(self) -> None:
        ddp_internals._broadcast_buffers_early(self.gate.ddp)

    @override
    def on_before_forward(self, is_grad_enabled: bool) -> None:
        if self.is_broadcast_due:
            _exchange_headers(self.gate.ranks, _SyncHeader(_SyncPointType.FORWARD, self.key))
            self.broadcast_buffers()
        self._is_reducer_prepared |= is_grad_enabled and self.gate.syncs_backward

    @override
    def should_reduce(self, has_run_forward: bool) -> bool:
        return self._is_reducer_prepared or (self.gate.syncs_backward and not has_run_forward)

    @override
    def override_sync(self, enabled: bool) -> AbstractContextManager:
        return nullcontext() if self.gate.syncs_backward == enabled else self._toggle_sync(enabled)

    @contextmanager
    def _toggle_sync(self, enabled: bool) -> Generator[None, None, None]:
        ddp = self.gate.ddp
        ddp.require_backward_grad_sync = enabled
        try:
            yield
        finally:
            ddp.require_backward_grad_sync = not enabled

    @override
    def on_after_backward(self) -> None:
        if not self._is_reducer_prepared and not self.gate._is_recording:
            self.gate.gradient_hooks.reached_parameters.clear()  # DDP's reducer has ignored these gradients.

    @override
    def on_after_reduction(self, results: list[_BatchResult]) -> None:
        ddp = self.gate.ddp
        self._is_reducer_prepared = False
        if not ddp_internals._is_reducing(ddp):
            ddp_internals._rebuild_buckets(ddp)  # This is a collective, and a rank may skip the next forward pass.
        # DDP broadcasts the buffers of rank 0, which has had no valid microbatch to update them with.
        if ddp.broadcast_buffers and all(0 in result.reasons for result in results):
            valid_ranks = {
                rank
                for result in results
                for rank in range(result.global_window.microbatch_count)
                if rank not in result.reasons
            }
            if valid_ranks:
                ddp_internals._broadcast_buffers(ddp, min(valid_ranks))


def _create_fabric_gradient_sync(gate: GradientGate, key: int) -> _GradientSync:
    """Returns the :class:`_GradientSync` for a model that ``Fabric`` has set up."""
    return _DDPGradientSync(gate, key) if isinstance(gate, _DDPGate) else _GradientSync(gate, key)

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
"""The base class of the gates for FSDP, FSDP2 and DeepSpeed, and the reduction of a shared microbatch's status."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from typing_extensions import override

from lightning.fabric.invalid_loss.autograd import _ZeroingGradientHooks
from lightning.fabric.invalid_loss.device_transfer import _stack_on_device
from lightning.fabric.invalid_loss.gates.base import GradientGate
from lightning.fabric.invalid_loss.rank_group import RankGroup
from lightning.fabric.invalid_loss.status import _PADDED_REASON, _REASON_DESCRIPTIONS, Slot

# From the lowest priority to the highest. The all-reduce takes the maximum index.
_REASONS_BY_PRIORITY = [
    None,
    _PADDED_REASON,
    *sorted(_REASON_DESCRIPTIONS, key=lambda reason: (reason == "bad_weight", reason)),
]


class _ShardedGate(GradientGate, ABC):
    """The gate of a strategy that shards the gradients, so that every forward and backward pass has collectives.

    A rank with an invalid microbatch runs the whole backward pass, and its gradients are replaced with zeros. They
    cannot be dropped as under DDP, because each rank's reduce-scatter holds only the parameters that got a gradient.

    Args:
        module: The model.
        ranks: The processes that train it.
        missing_attribute: A private attribute that the gate needs and that this version of PyTorch lacks.

    """

    # The strategy uses other process groups, and NCCL allows only one to be active at a time.
    overlaps_vote = False
    votes_on_gradients = True
    _is_sharded = True
    _supports_empty_backward = True

    def __init__(self, module: Module, ranks: RankGroup, missing_attribute: str | None = None) -> None:
        super().__init__(module, ranks)
        self.gradient_hooks = _ZeroingGradientHooks(_create_zero_gradient)
        self._missing_attribute = missing_attribute

    @abstractmethod
    def _get_reduced_leaves(self) -> list[Tensor]:
        """Returns the leaf tensors of the graph whose gradients are averaged over the ranks."""

    @override
    def unsupported(self, policy: Any, optimizers: Sequence[Any]) -> str | None:
        if self._missing_attribute is not None:
            return f"FSDP in PyTorch {torch.__version__}, which has no `{self._missing_attribute}`"
        return super().unsupported(policy, optimizers)

    @override
    def needs_graph(self) -> str | None:
        return "a sharded model (FSDP)" if self.ranks.world_size > 1 else None

    @override
    def _exclude_gradients(self, slot: Slot, parameters: Sequence[Tensor]) -> None:
        super()._exclude_gradients(slot, self._get_reduced_leaves())


def _create_zero_gradient(gradient: Any) -> Tensor:
    """Returns zeros like ``gradient``. For a plain tensor they are expanded, so they need no additional memory."""
    if hasattr(gradient, "to_local"):  # `zeros_like` would change a `Partial` placement to `Replicate`.
        return type(gradient).from_local(
            torch.zeros_like(gradient.to_local()),
            gradient.device_mesh,
            gradient.placements,
            run_check=False,
            shape=gradient.shape,
            stride=gradient.stride(),
        )
    if type(gradient) is Tensor and gradient.layout is torch.strided:
        return gradient.new_zeros(()).expand(gradient.shape)
    return torch.zeros_like(gradient)


def _all_reduce_reason(ranks: RankGroup, local_reason: str | None) -> str | None:
    """Returns the reason of highest priority among the ranks that share a microbatch, as in tensor parallelism.

    Every rank must call this. ``None`` stands for a valid microbatch.

    """
    if ranks.dp_world_size == ranks.world_size:
        return local_reason
    # The tensor-parallel groups are unknown, so all ranks reduce one table with a row for each data-parallel rank.
    values = [0] * (2 * ranks.dp_world_size)
    values[2 * ranks.dp_rank] = _REASONS_BY_PRIORITY.index(local_reason)
    values[2 * ranks.dp_rank + 1] = int(local_reason != _PADDED_REASON)
    table = _stack_on_device(values, ranks.device, torch.float32)
    wait = ranks.all_reduce(table, maximum=True)
    wait()
    priority, has_batch = table.view(-1, 2)[ranks.dp_rank].tolist()
    reason = _REASONS_BY_PRIORITY[int(priority)]
    if reason == _PADDED_REASON and has_batch:
        return "none"  # Another rank of the group has a batch, which is lost and must be counted.
    return reason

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
"""The gates for ``FullyShardedDataParallel``, and for FSDP2 with tensor parallelism."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.nn import Module, Parameter
from typing_extensions import override

from lightning.fabric.invalid_loss.gates import fsdp_internals
from lightning.fabric.invalid_loss.gates.sharded import _all_reduce_reason, _ShardedGate
from lightning.fabric.invalid_loss.rank_group import DistributedRankGroup
from lightning.fabric.invalid_loss.status import Slot, _StepOutput
from lightning.fabric.invalid_loss.tensor_ops import _get_optimizer_parameters

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh


class _FSDPGate(_ShardedGate):
    """The gate for ``FullyShardedDataParallel``.

    A *unit* is one FSDP wrapper. Its flat parameter receives all its gradients, whichever tensors the optimizer holds.

    Args:
        model: The model, wrapped as a whole or in parts.
        device: This rank's device.

    """

    def __init__(self, model: Module, device: torch.device) -> None:
        units = fsdp_internals._get_units(model)
        missing_attribute = fsdp_internals._find_missing_fsdp_attribute(list(units.values()))
        module = units[""].module if "" in units else model
        super().__init__(module, DistributedRankGroup(device), missing_attribute)
        if missing_attribute:
            units = {}
        self._units = {name: unit for name, unit in units.items() if fsdp_internals._has_parameters(unit)}
        self._reduced_ids = {id(parameter) for parameter, _ in self._get_substitutes()}

        # The remaining attributes track the host gradients under `cpu_offload`.
        self._offloaded_units = list(filter(fsdp_internals._is_offloaded, self._units.values()))
        self._skipped_units: set[Module] = set()
        self._versions_before_backward: dict[Module, int] = {}
        # The accumulation window of the last backward pass that has copied a unit's gradient to the host.
        self._last_write_windows: dict[Module, object] = {}
        self._overwritten_units: set[Module] = set()

    @override
    def unsupported(self, policy: Any, optimizers: Sequence[Any]) -> str | None:
        if any(fsdp_internals._get_unit_world_size(unit) != self.ranks.world_size for unit in self._units.values()):
            return "FSDP over a subset of the ranks"
        return super().unsupported(policy, optimizers)

    @property
    @override
    def syncs_backward(self) -> bool:
        return all(map(fsdp_internals._is_unit_sync_enabled, self._units.values()))

    @override
    def start_backward(self, slot: Slot, tensor: Tensor) -> Tensor:
        # A unit that this window does not use would keep the gradient of the skipped step. It is not cleared in
        # `skip_update`, because another optimizer may hold it too.
        while self._skipped_units:
            gradient = fsdp_internals._get_host_gradient(self._skipped_units.pop())
            if gradient is not None:
                gradient.data.zero_()
        self._versions_before_backward = {
            unit: fsdp_internals._get_host_gradient_version(unit) for unit in self._offloaded_units
        }
        return tensor

    @override
    def skip_update(self, optimizer: Any, nonfinite: bool) -> None:
        self._skipped_units.update(self._find_offloaded_units(_get_optimizer_parameters(optimizer)))

    @override
    def _get_parameters(self) -> list[Tensor]:
        sharded_parameters = dict.fromkeys(parameter for parameter, _ in self._get_substitutes())
        return [*sharded_parameters, *self._get_unmanaged_parameters().values()]

    @override
    def _get_substitutes(self) -> list[tuple[Tensor, Tensor]]:
        return [
            (parameter, flat_parameter)
            for unit, flat_parameter in zip(self._units.values(), self._get_reduced_leaves())
            for parameter in fsdp_internals._get_optimized_parameters(unit)
        ]

    @override
    def _get_named_weights(self) -> dict[str, Tensor]:
        weights = self._get_unmanaged_parameters()
        for name, unit in self._units.items():
            weights.update(fsdp_internals._get_named_shards(name, unit))
        return weights

    @override
    def _record_backward(self, window: object, parameters: Sequence[Tensor]) -> None:
        for unit in self._find_offloaded_units(parameters):
            is_written = fsdp_internals._get_host_gradient_version(unit) != self._versions_before_backward.get(unit)
            if is_written and fsdp_internals._is_gradient_overwritten(unit):
                if self._last_write_windows.get(unit) is window:
                    self._overwritten_units.add(unit)
                else:
                    self._overwritten_units.discard(unit)
                self._last_write_windows[unit] = window

    @override
    def _describe_lost_gradients(self, parameters: Sequence[Tensor]) -> str | None:
        if self._overwritten_units.isdisjoint(self._find_offloaded_units(parameters)):
            return None
        return (
            "FSDP's `cpu_offload` keeps only the last of the backward passes that reduce gradients before a step (it"
            " accumulates only under `no_sync`: use `fabric.no_backward_sync`, or let the `Trainer`'s strategy wrap the"
            " whole module in automatic optimization)"
        )

    @override
    def _get_reduced_leaves(self) -> list[Tensor]:
        return list(map(fsdp_internals._get_flat_parameter, self._units.values()))

    def _find_offloaded_units(self, parameters: Sequence[Tensor]) -> list[Module]:
        """Returns the offloaded units that hold any of ``parameters``."""
        if not self._offloaded_units:
            return []
        parameter_ids = set(map(id, parameters))
        return [
            unit
            for unit in self._offloaded_units
            if not parameter_ids.isdisjoint(map(id, fsdp_internals._get_optimized_parameters(unit)))
        ]

    def _get_unmanaged_parameters(self) -> dict[str, Tensor]:
        """Returns the parameters that belong to no unit, by their names before wrapping."""
        # While a unit is unsharded, its modules hold plain tensor views instead of their parameters.
        return {
            fsdp_internals._get_unwrapped_name(name): parameter
            for name, parameter in self.module.named_parameters()
            if isinstance(parameter, Parameter) and not self.reduces(parameter)
        }


class _ModelParallelGate(_ShardedGate):
    """The gate for FSDP2 and tensor parallelism.

    Each rank that FSDP2 averages over has its own microbatch, which it shares with its tensor-parallel group. Those
    ranks are read from the model if possible, because HSDP uses both dimensions of ``mesh`` for data parallelism.

    Args:
        module: The model, after it has been parallelized.
        device: This rank's device.
        mesh: The strategy's device mesh.

    """

    def __init__(self, module: Module, device: torch.device, mesh: "DeviceMesh") -> None:
        self._sharded_modules = fsdp_internals._get_fully_sharded_modules(module)
        missing_attribute = fsdp_internals._find_missing_fsdp2_attribute(self._sharded_modules)
        super().__init__(module, DistributedRankGroup(device), missing_attribute)
        self._groups = [] if missing_attribute else fsdp_internals._get_parameter_groups(self._sharded_modules)
        self._states = [] if missing_attribute else fsdp_internals._get_states(self._sharded_modules)
        self._replicated_parameters = fsdp_internals._get_replicated_parameters(module)
        self._reduced_ids = self._find_reduced_ids()

        mesh_dp_group = mesh["data_parallel"].mesh.tolist()
        dp_group = max(map(fsdp_internals._get_group_ranks, self._groups), key=len, default=mesh_dp_group)
        self.ranks.dp_rank = dp_group.index(self.ranks.rank)
        self.ranks.dp_world_size = len(dp_group)
        self.ranks.is_replica_leader = 0 in dp_group

    @property
    @override
    def syncs_backward(self) -> bool:
        return all(map(fsdp_internals._is_group_sync_enabled, self._groups))

    @override
    def finish_backward(self, slot: Slot) -> None:
        if slot.known_valid is False and (slot.loss is None or not self.needs_graph()):
            # Without a backward pass, a module stays unsharded, and would keep the weights from before the step.
            for module in self._sharded_modules:
                module.reshard()

    @override
    def _get_parameters(self) -> list[Tensor]:
        self._reduced_ids = self._find_reduced_ids()  # Converting or loading the model replaces the shards.
        return list(self._get_named_weights().values())

    @override
    def _get_substitutes(self) -> list[tuple[Tensor, Tensor]]:
        return fsdp_internals._get_unsharded_pairs(self._groups)

    @override
    def _get_named_weights(self) -> dict[str, Tensor]:
        # Between forward and backward, and after evaluation, a module can hold the unsharded parameter.
        shards = {unsharded: shard for shard, unsharded in self._get_substitutes()}
        return {name: shards.get(parameter, parameter) for name, parameter in self.module.named_parameters()}

    @override
    def _discard_gradients(self) -> None:
        for group in self._groups:
            fsdp_internals._discard_unreduced_gradients(group)

    @override
    def _get_unsupported_mode(self) -> str | None:
        if fsdp_internals._has_manual_finalization(self._states):
            return "FSDP2's `set_manual_backward_finalization(True)`"
        return None

    @override
    def _check_loss(self, step_output: _StepOutput, excludes: bool) -> Slot:
        slot = super()._check_loss(step_output, excludes)
        # If one rank of a tensor-parallel group excludes the microbatch, all of them must.
        if excludes and self.ranks.dp_world_size < self.ranks.world_size:
            reason = _all_reduce_reason(self.ranks, slot.verdict.reason)
            if reason is not None and reason != slot.verdict.reason:
                slot._invalidate(reason)
        return slot

    @override
    def _get_reduced_leaves(self) -> list[Tensor]:
        return [unsharded for _, unsharded in self._get_substitutes()] + self._replicated_parameters

    def _find_reduced_ids(self) -> set[int]:
        """Returns the ``id`` of each parameter whose gradient FSDP2 or DDP averages."""
        return set(map(id, [*fsdp_internals._get_sharded_parameters(self._groups), *self._replicated_parameters]))

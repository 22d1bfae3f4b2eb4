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
"""The gates for ``DistributedDataParallel``: the default one, and those for options that change its reduction."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from typing_extensions import override

from lightning.fabric.invalid_loss.autograd import _create_dummy_loss, _get_graph_leaves, _has_reentrant_checkpoint
from lightning.fabric.invalid_loss.exceptions import InvalidLossError
from lightning.fabric.invalid_loss.gates import ddp_internals
from lightning.fabric.invalid_loss.gates.base import GradientGate
from lightning.fabric.invalid_loss.rank_group import DistributedRankGroup
from lightning.fabric.invalid_loss.status import Slot


class _DDPGate(GradientGate):
    """Makes a rank with an invalid microbatch fire DDP's autograd hooks without adding a gradient.

    DDP averages as usual, so its only communication hook stays available to the user, and a clean step is unchanged.

    Args:
        ddp: The wrapped model.
        device: This rank's device.
        hook_state: The state of DDP's communication hook, if DDP does not store it.

    """

    _reduces_in_hooks = True
    _supports_empty_backward = True

    def __init__(self, ddp: DistributedDataParallel, device: torch.device, hook_state: Any = None) -> None:
        super().__init__(ddp.module, DistributedRankGroup(device))
        self.ddp = ddp
        self.hook_state = hook_state
        self._reduced_ids = ddp_internals._get_reduced_parameter_ids(ddp)
        # In backward order, because DDP arranges its buckets by the order in which it first receives the gradients.
        self._parameters: list[Tensor] = list(filter(self.reduces, self.module.parameters()))
        self._parameters.reverse()
        # By `id`, the parameters that have got a gradient under `no_sync` since the last reduction.
        self._used_without_sync: dict[int, Tensor] = {}

    @override
    def unsupported(self, policy: Any, optimizers: Sequence[Any]) -> str | None:
        if any(type(component).__name__.startswith("PostLocalSGD") for component in (*optimizers, self.hook_state)):
            return "post-localSGD"
        if any(getattr(optimizer, "_overlap_with_ddp", False) for optimizer in optimizers):
            return "an optimizer that runs during backward"
        if self.ddp.process_group.size() != self.ranks.world_size:
            return "DDP over a subset of the ranks"
        return ddp_internals._get_unsupported_reduction(self.ddp) or super().unsupported(policy, optimizers)

    @override
    def needs_graph(self) -> str | None:
        has_sync_batch_norm = any(
            isinstance(module, nn.SyncBatchNorm) and module.training for module in self.module.modules()
        )
        return "`SyncBatchNorm`" if has_sync_batch_norm and self.ranks.world_size > 1 else None

    @property
    @override
    def syncs_backward(self) -> bool:
        return self.ddp.require_backward_grad_sync

    @override
    def prepare_forward(self) -> None:
        ddp_internals._rebuild_buckets(self.ddp)
        # The broadcast must precede the snapshot of the buffers, or a rollback would undo it.
        if ddp_internals._should_broadcast_buffers(self.ddp):
            ddp_internals._broadcast_buffers_early(self.ddp)

    @override
    def skip_forward(self, started: bool = False) -> None:
        if not started:
            ddp_internals._begin_forward(self.ddp)
        ddp_internals._end_forward(self.ddp)

    @override
    def start_backward(self, slot: Slot, tensor: Tensor) -> Tensor:
        if self.syncs_backward and (slot.may_fail or not slot.known_valid):
            self.gradient_hooks.record_gradients(self._parameters)
        return tensor

    @override
    def finish_backward(self, slot: Slot) -> None:
        if self.syncs_backward:
            if not slot.is_valid() and not self._has_finished_reduction():
                self._fire_missing_hooks(self._prepare_expected_hook_calls(slot))
            self._used_without_sync.clear()
        elif self.ddp.find_unused_parameters:
            self._used_without_sync.update({
                id(parameter): parameter for parameter in self._parameters if parameter.grad is not None
            })

    @override
    def skip_update(self, optimizer: Any, nonfinite: bool) -> None:
        from torch.distributed.algorithms.ddp_comm_hooks.powerSGD_hook import PowerSGDState

        if not nonfinite:
            return
        for state in (self.hook_state, *ddp_internals._get_comm_hook_states(self.ddp)):
            if isinstance(state, PowerSGDState):  # Its error feedback would propagate NaN to every later step.
                state.error_dict.clear()
                state.p_memory_dict.clear()
                state.q_memory_dict.clear()

    @override
    def release(self) -> None:
        del self.ddp  # Frees its hooks and buckets without waiting for the garbage collector.

    @override
    def _get_unsupported_mode(self) -> str | None:
        # Finalization writes the reduced gradients, so it would overwrite the rescaled ones. It is new in torch 2.16.
        if getattr(self.ddp, "require_manual_backward_finalization", False):
            return "DDP's `require_manual_backward_finalization=True`"
        return None

    @override
    def _exclude_gradients(self, slot: Slot, parameters: Sequence[Tensor]) -> None:
        def should_drop() -> bool:
            if not slot.must_drop():
                return False
            is_first_call = len(self.gradient_hooks.reached_parameters) == 1
            if is_first_call and self.syncs_backward:
                self._allocate_required_gradients()
            return True

        self.gradient_hooks.intercept_gradients(self._parameters, should_drop)

    @override
    def _has_ignored_parameters(self) -> bool:
        return bool(self.ddp.parameters_to_ignore)

    @override
    def _is_reducing(self) -> bool:
        return ddp_internals._is_reducing(self.ddp)

    @override
    def _find_unused_parameters(self) -> list[str] | None:
        if not (self.gradient_hooks.reached_parameters and self._is_reducing()):
            return None
        unused_ids = set(map(id, self._get_trainable_parameters())).difference(self.gradient_hooks.call_counts)
        return [name for name, parameter in self.module.named_parameters() if id(parameter) in unused_ids]

    @override
    def _reset_failed_reduction(self) -> None:
        # DDP finalizes a reduction when backward returns. If backward raised after the last bucket was sent, no hook
        # is left to trigger that.
        if any(self.ranks.all_gather_object(self._is_reducing())) and not ddp_internals._reset_reducer(self.ddp):
            raise InvalidLossError(
                "Backward raised an exception after DDP had sent the last gradient bucket, and DDP's reducer cannot be"
                " reset with `static_graph=True`. Set `static_graph=False`."
            )

    @override
    def _broadcast_buffers(self, source_rank: int) -> None:
        if self.ddp.broadcast_buffers:
            ddp_internals._broadcast_buffers(self.ddp, source_rank)

    def _get_trainable_parameters(self) -> list[Tensor]:
        """Returns the parameters whose gradients DDP waits for, in backward order."""
        return [parameter for parameter in self._parameters if parameter.requires_grad]

    def _count_all_hook_calls(self) -> None:
        """Also counts the calls with an undefined gradient, which fire DDP's hook but ``record_gradients`` misses."""
        if self.gradient_hooks.should_drop is None:
            self.gradient_hooks.intercept_gradients(self._parameters, lambda: False)

    def _has_finished_reduction(self) -> bool:
        """Returns whether the current backward pass has started a reduction and completed it."""
        return bool(self.gradient_hooks.reached_parameters) and not self._is_reducing()

    def _expect_all_gradients(self) -> None:
        """Makes DDP wait for every trainable parameter, so that it marks none as unused."""
        if parameters := self._get_trainable_parameters():
            ddp_internals._expect_gradients_from(self.ddp, _create_dummy_loss(parameters))

    def _expect_all_gradients_in_backward(self, tensor: Tensor) -> Tensor:
        """Returns a copy of ``tensor`` whose backward pass starts with :meth:`_expect_all_gradients`.

        An earlier call would have no effect in manual optimization, which searches for unused parameters just before
        backward.

        """
        tensor = tensor.clone()
        tensor.register_hook(lambda _: self._expect_all_gradients())
        return tensor

    def _prepare_expected_hook_calls(self, slot: Slot) -> Counter[int]:
        """Prepares the reducer if backward has reached no parameter, and returns the hook calls that DDP expects.

        Returns:
            The number of calls in the whole backward pass, by the ``id`` of the parameter.

        """
        expected_ids = set(map(id, self._get_trainable_parameters()))
        if expected_ids.isdisjoint(self.gradient_hooks.call_counts):
            self._expect_all_gradients()
        elif self.ddp.find_unused_parameters and slot.loss is not None:
            # DDP has marked the parameters outside the graph as unused.
            expected_ids.intersection_update(map(id, _get_graph_leaves(slot.loss)))
        return Counter(expected_ids)

    def _fire_missing_hooks(self, expected_calls: Counter[int]) -> None:
        """Runs backward from a dummy loss, with its gradients dropped, until the hooks have had ``expected_calls``."""
        hooks = self.gradient_hooks
        self._count_all_hook_calls()
        previous_should_drop = hooks.should_drop
        hooks.should_drop = lambda: True
        while pending_parameters := self._get_pending_parameters(expected_calls):
            self._allocate_required_gradients()
            _create_dummy_loss(pending_parameters).backward()
        hooks.should_drop = previous_should_drop

    def _get_pending_parameters(self, expected_calls: Counter[int]) -> list[Tensor]:
        """Returns the parameters whose hooks have been called less often than ``expected_calls`` says."""
        missing_calls = expected_calls - self.gradient_hooks.call_counts
        return [parameter for parameter in self._get_trainable_parameters() if missing_calls[id(parameter)]]

    @torch.no_grad()
    def _allocate_required_gradients(self) -> None:
        """Sets ``grad`` to zeros where DDP does not treat ``None`` as zero.

        That is the case for a sparse gradient, and for a parameter that was used since the last reduction.

        """
        for module in self.module.modules():
            if isinstance(module, (nn.Embedding, nn.EmbeddingBag)) and module.sparse:
                weight = module.weight
                if self.reduces(weight) and weight.requires_grad and weight.grad is None:
                    indices = torch.empty(1, 0, dtype=torch.long, device=weight.device)
                    values = weight.new_empty(0, *weight.shape[1:])
                    weight.grad = torch.sparse_coo_tensor(indices, values, weight.shape, check_invariants=False)
        for parameter in self._used_without_sync.values():
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)


class _ReentrantCheckpointGate(_DDPGate):
    """The gate for ``find_unused_parameters=True``, which makes that option work with reentrant checkpoints.

    DDP's search for unused parameters does not enter such a checkpoint. If the graph has one, DDP is made to wait for
    all parameters, and the gate fires the hooks of the unused ones.

    """

    _expects_all_gradients = False

    @override
    def start_backward(self, slot: Slot, tensor: Tensor) -> Tensor:
        self._expects_all_gradients = self.syncs_backward and _has_reentrant_checkpoint(tensor)
        if not self._expects_all_gradients:
            return super().start_backward(slot, tensor)
        self._count_all_hook_calls()
        return self._expect_all_gradients_in_backward(tensor)

    @override
    def finish_backward(self, slot: Slot) -> None:
        if self._expects_all_gradients:
            self._fire_missing_hooks(Counter(map(id, self._get_trainable_parameters())))
            self._used_without_sync.clear()
        else:
            super().finish_backward(slot)


class _StaticGraphGate(_DDPGate):
    """The gate for ``static_graph=True``, with which DDP expects each hook to fire as often as in the first pass.

    Attributes:
        recorded_calls: The number of hook calls in the recorded backward pass, by the ``id`` of the parameter. A rank
            without a graph repeats them.

    """

    recorded_calls: Counter[int] | None = None
    _is_cancelled = False

    def __init__(self, ddp: DistributedDataParallel, device: torch.device, hook_state: Any, strategy: Any) -> None:
        super().__init__(ddp, device, hook_state)
        self._strategy = strategy

    @property
    @override
    def _is_recording(self) -> bool:
        return self.recorded_calls is None and self.syncs_backward

    @override
    def _sync_until_recorded(self) -> None:
        # DDP cannot record a static graph under `no_sync`. Averaging a partial sum early does not change the result.
        if self.recorded_calls is None:
            self.ddp.require_backward_grad_sync = True

    @override
    def prepare_forward(self) -> None:
        self._sync_until_recorded()
        super().prepare_forward()

    @override
    def start_backward(self, slot: Slot, tensor: Tensor) -> Tensor:
        self._is_cancelled = _should_postpone_recording(self, slot)
        if self._is_cancelled:
            return torch.zeros_like(tensor, requires_grad=True)
        if self._is_recording or (self.syncs_backward and (slot.may_fail or not slot.known_valid)):
            self._count_all_hook_calls()
        return super().start_backward(slot, tensor)

    @override
    def _cancels_backward(self) -> bool:
        return self._is_cancelled

    @override
    def finish_backward(self, slot: Slot) -> None:
        if self._is_cancelled:
            return
        if not self._is_recording:
            super().finish_backward(slot)
            return
        if not self.gradient_hooks.reached_parameters:
            self._fire_missing_hooks(self._prepare_expected_hook_calls(slot))
        ddp_internals._flush_first_static_iteration(self.ddp)
        self.recorded_calls = self.gradient_hooks.call_counts
        if hasattr(self._strategy, "_pl_static_graph_delay_done"):
            self._strategy._pl_static_graph_delay_done = True  # Or else manual optimization would reduce a second time.
        self._check_recorded_graph(slot, self.recorded_calls)

    @override
    def _has_finished_reduction(self) -> bool:
        return False  # DDP counts hook calls before it starts to reduce, so `_is_reducing` proves nothing.

    @override
    def _prepare_expected_hook_calls(self, slot: Slot) -> Counter[int]:
        if not self.gradient_hooks.reached_parameters:
            self._expect_all_gradients()
        return self.recorded_calls or Counter(map(id, self._get_trainable_parameters()))

    def _check_recorded_graph(self, slot: Slot, recorded_calls: Counter[int]) -> None:
        """Compares ``recorded_calls`` across the ranks. Every rank must call this.

        Raises:
            InvalidLossError: If a rank has recorded a graph that no rank with a real loss has.

        """
        local_counts = [recorded_calls[id(parameter)] for parameter in self._parameters]
        gathered = self.ranks.all_gather_object((_has_real_loss(slot), local_counts))
        real_counts = [counts for has_real_loss, counts in gathered if has_real_loss]
        for rank, (_, counts) in enumerate(gathered):
            if counts not in real_counts:
                raise InvalidLossError(
                    f"Invalid loss: the first batch was invalid on rank {rank} and did not have the model's full graph"
                    " there, which `static_graph=True` records. Run the model and return a NaN loss, or set"
                    " `static_graph=False`."
                )


class _SkipUnusedGate(_DDPGate):
    """The gate for ``skip_all_reduce_unused_params=True``, with which all ranks must omit the same buckets.

    Attributes:
        used_parameter_ids: The parameters that the recorded backward pass reached. A rank without a graph reduces
            exactly these.

    """

    used_parameter_ids: set[int] | None = None
    _is_cancelled = False

    @property
    @override
    def _is_recording(self) -> bool:
        return self.used_parameter_ids is None and self.syncs_backward

    @override
    def start_backward(self, slot: Slot, tensor: Tensor) -> Tensor:
        self._is_cancelled = _should_postpone_recording(self, slot)
        if self._is_cancelled:
            return torch.zeros_like(tensor, requires_grad=True)
        if self._is_recording:
            self._record_used_parameters(slot)
        if self.syncs_backward and self.used_parameter_ids is not None and slot.known_valid is False:
            tensor = self._expect_all_gradients_in_backward(tensor)
        return super().start_backward(slot, tensor)

    @override
    def finish_backward(self, slot: Slot) -> None:
        if not self._is_cancelled:
            super().finish_backward(slot)

    @override
    def _get_trainable_parameters(self) -> list[Tensor]:
        parameters = super()._get_trainable_parameters()
        if self.used_parameter_ids is None:
            return parameters
        return [parameter for parameter in parameters if id(parameter) in self.used_parameter_ids]

    def _record_used_parameters(self, slot: Slot) -> None:
        """Sets :attr:`used_parameter_ids` from the graph of a rank with a real loss. Every rank must call this."""
        leaf_ids = set()
        if slot.loss is not None and _has_real_loss(slot):
            leaf_ids = set(map(id, _get_graph_leaves(slot.loss)))
        local_indices = [index for index, parameter in enumerate(self._parameters) if id(parameter) in leaf_ids]
        used_indices = max(self.ranks.all_gather_object(local_indices))  # Any other list exceeds an empty one.
        if used_indices:
            self.used_parameter_ids = {id(self._parameters[index]) for index in used_indices}


def _should_postpone_recording(gate: _DDPGate, slot: Slot) -> bool:
    """Returns whether this pass would be recorded although no rank has a real loss. Every rank must call this."""
    return gate._is_recording and not any(gate.ranks.all_gather_object(_has_real_loss(slot)))


def _has_real_loss(slot: Slot) -> bool:
    """Returns whether backward starts from the loss of ``slot``, and not from a zero that replaces it."""
    return slot.is_valid() or slot.runs_as_it_is

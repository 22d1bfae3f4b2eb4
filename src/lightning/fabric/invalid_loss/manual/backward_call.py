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
"""One backward call of the user's, and the state that all backward calls and optimizer steps of a run share."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from torch import Tensor
from torch.nn import Module, Parameter
from typing_extensions import override

from lightning.fabric.invalid_loss.autograd import _get_graph_leaves, _has_path_to_parameter
from lightning.fabric.invalid_loss.backward import _BackwardPass, _ParameterSet
from lightning.fabric.invalid_loss.data_errors import _format_error
from lightning.fabric.invalid_loss.gates.base import GradientGate
from lightning.fabric.invalid_loss.guard import _InvalidLossGuard
from lightning.fabric.invalid_loss.manual.accumulation import _AccumulationGroup, _GroupRegistry, _has_gradients
from lightning.fabric.invalid_loss.manual.backward_log import _BackwardLog, _BackwardRecord, _RankPayload
from lightning.fabric.invalid_loss.manual.reachability import _is_placeholder, _ReachableParameters
from lightning.fabric.invalid_loss.manual.sync import _GradientSync, _SyncPointType
from lightning.fabric.invalid_loss.optimizer_step import _OptimizerStep
from lightning.fabric.invalid_loss.rank_group import RankGroup
from lightning.fabric.invalid_loss.status import Slot, _GradientScales, _LossStatus, _RankStatus, _StepOutput


class _ManualLoopState:
    """What the backward calls and the optimizer steps of a run share.

    Each backward call is a microbatch. An accumulation window is the microbatches that have reached some gradients
    since those were last cleared or used.

    Args:
        guard: The guard of the run.
        get_optimizer_steps: Returns the step of each optimizer.

    Attributes:
        groups: The groups of parameters, which hold the windows.
        log: The backward calls that have not been published yet.
        gradient_syncs: The :class:`_GradientSync` of each model, by its gate.
        has_multiple_models: Whether every backward call needs a sync point, because a rank without a loss cannot tell
            which model the call is for.
        has_toggled_optimizers: Whether a rank's position includes which groups are trainable, as ``toggle_optimizer``
            changes that.
        backward_count: The number of backward calls so far.
        step_count: The number of optimizer steps so far, including skipped ones.

    """

    def __init__(self, guard: _InvalidLossGuard, get_optimizer_steps: Callable[[], Sequence[_OptimizerStep]]) -> None:
        self.guard = guard
        self.groups = _GroupRegistry(guard.get_gates, get_optimizer_steps)
        self.log = _BackwardLog(guard, self.groups, self._broadcast_buffers)
        self.gradient_syncs: WeakKeyDictionary[GradientGate, _GradientSync] = WeakKeyDictionary()
        self.has_multiple_models = False
        self.has_toggled_optimizers = False
        self.backward_count = 0
        self.step_count = 0
        # The factor of the loss in the latest backward call, in addition to its weight.
        self._gradient_scale = 1.0
        # The factor that the gradients were given after the window's latest reduction, if it has had one.
        self._reduced_scale: float | None = None

    def sync_ranks(
        self, point_type: _SyncPointType, status: _RankStatus | None = None, plan: Any = None
    ) -> list[_RankPayload] | None:
        """Calls :meth:`_BackwardLog.sync_ranks`, and resets the reductions that an exception has interrupted."""
        progress = [self.step_count]
        if self.has_toggled_optimizers:
            progress += [group.key for group in self.groups.get_all() if group.is_trainable]
        status = status or _RankStatus(self.guard.ranks.dp_rank)
        payloads = self.log.sync_ranks(point_type, tuple(progress), status, plan)
        if payloads is not None and any(payload.failed_records for payload in payloads):
            for gate in self.guard.get_gates():
                gate._reset_failed_reduction()
        return payloads

    def may_reduce(self) -> bool:
        """Returns whether the coming backward call may reduce gradients on any rank. All ranks get the same result."""
        syncs = list(self.gradient_syncs.values())
        return self.has_multiple_models or not syncs or any(sync.should_reduce(has_run_forward=False) for sync in syncs)

    def select_gradient_scale(self, weight_normalizer: float, should_keep_scale: bool) -> float:
        """Returns the factor of the loss in the coming backward call, in addition to its weight.

        That is ``1 / weight_normalizer``. If the gradients have been reweighted, it is their current factor instead,
        which saves rescaling them, unless that factor is large enough to cause an overflow.

        Args:
            weight_normalizer: The number that loss weights are divided by.
            should_keep_scale: Whether the factor of the previous call must be used again.

        """
        if not should_keep_scale:
            if self._reduced_scale is not None and self._reduced_scale <= 2 / weight_normalizer:
                self._gradient_scale = self._reduced_scale
            else:
                self._gradient_scale = 1 / weight_normalizer
        return self._gradient_scale

    def on_after_reduction(self) -> None:
        """Makes the gradients the weighted mean of the valid microbatches so far, so that the user can clip them."""
        for group in self.groups.get_all():
            if group.key in self.log.last_reached_keys:
                group.is_reduced = True
                self._reduced_scale = group.accumulation.global_window.get_gradient_scale()
            if group.is_reduced:
                group.rescale_to_mean()

    def on_before_zero_grad(self, groups: list[_AccumulationGroup]) -> None:
        """Ends the windows of ``groups``, and discards the unreduced gradients that the strategy keeps for them."""
        for group in groups:
            if group.is_open and (self.log.records or not group.is_reduced):
                for gate in group.parameters.by_gate:
                    gate._discard_gradients()
            group.is_cleared = True
        self._reduced_scale = None

    def on_after_step(self, optimizer_step: _OptimizerStep) -> None:
        """Ends the windows that ``optimizer_step`` has used."""
        step_groups = self.groups.get_for_step(optimizer_step)
        for group in self.groups.get_all():
            # A microbatch in which no rank had a graph was meant for the optimizers that step next, and for no others.
            has_only_ambiguous_calls = group.is_ambiguous and group.accumulation.global_window.microbatch_count > 0
            if group in step_groups or has_only_ambiguous_calls:
                group.is_stepped = True
        self._reduced_scale = None

    def _broadcast_buffers(self, model_key: int) -> None:
        for sync in self.gradient_syncs.values():
            if sync.key == model_key:
                sync.broadcast_buffers()


class _BackwardPlan(NamedTuple):
    """What a rank is about to do in a backward call. Models are identified by the keys of their ``_GradientSync``.

    Attributes:
        is_valid: Whether its loss is valid.
        has_graph: Whether that may reach a known parameter.
        is_microbatch: See :class:`_BackwardCall`.
        reducing_keys: The models whose gradients the call reduces.
        is_synced: See :class:`_BackwardCall`.
        model_keys: All models that exist on the rank.
        broadcast_keys: The models whose next forward pass begins with a broadcast of the buffers.

    """

    is_valid: bool
    has_graph: bool
    is_microbatch: bool
    reducing_keys: list[int]
    is_synced: bool
    model_keys: list[int]
    broadcast_keys: list[int]


class _ManualBackwardPass(_BackwardPass):
    """Excludes an invalid microbatch from the gradients of all models, and only then calls ``get_all_parameters``."""

    def __init__(
        self,
        slot: Slot,
        ranks: RankGroup,
        gates: list[GradientGate],
        groups: list[_AccumulationGroup],
        get_all_parameters: Callable[[], list[Tensor]],
    ) -> None:
        # If nothing is excluded, these show whether the gradient of a non-finite loss is finite.
        parameters = [] if slot.excludes else [parameter for group in groups for parameter in group.parameters.all]
        super().__init__(slot, ranks, gates, _ParameterSet(parameters, []))
        self._get_all_parameters = get_all_parameters

    @override
    def _exclude_gradients(self) -> None:
        self.parameters = _ParameterSet(self._get_all_parameters(), self.gates)
        super()._exclude_gradients()


class _BackwardCall:
    """One call of ``fabric.backward`` or ``manual_backward``. The constructor checks the loss.

    The user decides how many calls there are, so a call that may reduce gradients begins with a sync point. A rank that
    has left out such a call arrives at a different sync point, and all ranks raise where they would otherwise deadlock.
    A call that reduces nothing communicates nothing.

    Args:
        state: The state of the loop.
        loss: The loss, or ``None`` if this rank has none.
        weight: The ``loss_weight``, if there is one.
        model: The model that the user has passed to ``fabric.backward``, if any.
        adjust_step_output: Returns the loss and its weight as they are to be checked.

    Attributes:
        slot: This rank's microbatch.
        is_microbatch: ``False`` if, on every rank, the loss ends in tensors of no model and no optimizer that Lightning
            knows. Such a call runs unchanged. It may be the first stage of gradient caching, or train something else.
        reducing_gates: The gates of the models whose gradients the call reduces.
        is_synced: Whether the gradients that the call reaches need no further reduction afterwards.
        is_counted: Whether the call has had its sync point, so that all ranks know of it.
        payloads: What the ranks have all-gathered at that sync point, if they had to.
        is_cancelled: Whether backward must not run, because DDP would record it as its static graph.
        is_masked: Whether the loss is non-finite although its gradient is finite.
        is_finished: Whether :meth:`finish` has been called.
        has_dispatched_messages: Whether the hooks have received the messages in ``payloads``.

    """

    def __init__(
        self,
        state: _ManualLoopState,
        loss: Tensor | None,
        weight: Any,
        model: Module | None,
        adjust_step_output: Callable[[_StepOutput], _StepOutput],
    ) -> None:
        guard = state.guard
        self.is_counted = False
        self.payloads: list[_RankPayload] | None = None
        self.is_cancelled = False
        self.is_masked = False
        self.is_finished = False
        self.has_dispatched_messages = False
        self._state = state
        self._guard = guard
        self._call_index = state.backward_count
        self._groups = state.groups.get_all()
        self._gates = guard.get_gates()
        self._messages: Mapping[str, Any] = {}
        self._backward_pass: _BackwardPass | None = None
        self._sync_overrides: ExitStack | None = None
        self._error_detail: str | None = None

        # The gradients that a sharded strategy has not reduced yet cannot be rescaled.
        self._should_keep_scale = bool(state.log.records) or any(
            group.is_open and not group.is_reduced and group.accumulation.global_window.valid_count
            for group in self._groups
        )
        self._window_end_checks = {group.key: group.start_backward() for group in self._groups}
        for gate in self._gates:
            gate._sync_until_recorded()  # `no_sync` may have begun after the forward pass.

        self._has_graph = _has_path_to_parameter(loss, self._is_managed)
        self._reachable = _ReachableParameters.from_loss(
            loss if self._has_graph else None, model, self._groups, self._gates
        )
        # The leaves of a loss that reaches no known parameter, but trains something else.
        self._unmanaged_leaves: list[Tensor] = []
        if not self._has_graph and loss is not None and not _is_placeholder(loss):
            self._unmanaged_leaves = _get_graph_leaves(loss)
        if guard.spikes is not None:
            guard.spikes.optimizer_index = state.groups.find_optimizer_index(self._reachable.groups)
        step_output = _StepOutput(loss, has_graph=self._has_graph or bool(self._unmanaged_leaves), weight=weight)
        self.slot = self._check_loss(adjust_step_output(step_output))
        self.is_microbatch = not (self._unmanaged_leaves and self.slot.is_valid())

        # An invalid loss may have been created without the forward pass that the other ranks have run.
        has_run_forward = self._has_graph and self.slot.known_valid is not False
        self.reducing_gates = [
            gate for gate in self._reachable.gates if state.gradient_syncs[gate].should_reduce(has_run_forward)
        ]
        self.is_synced = bool(self.reducing_gates) or not self._reachable.gates

    def start(self, messages: Mapping[str, Any]) -> Tensor | None:
        """Syncs the ranks if the call may reduce gradients, and returns the tensor to call backward on.

        The caller must call :meth:`clean_up` afterwards, even if this raises.

        Args:
            messages: The hooks' messages for the other ranks.

        """
        state = self._state
        guard = self._guard
        is_distributed = guard.ranks.world_size > 1
        self._messages = messages
        if is_distributed and state.may_reduce():
            is_only_call = not state.log.records
            self._sync_ranks()
            if guard.typical_weight is None and is_only_call and self._is_only_call_on_all_ranks():
                _, result = state.log.results[-1]
                guard.update_typical_weight(result.global_window)
        normalizer = guard.get_weight_normalizer(self.slot if self.is_microbatch and not is_distributed else None)
        # The scale must change as it does on the other ranks, where the call may be a microbatch.
        scale = state.select_gradient_scale(normalizer, self._should_keep_scale)
        if not self.is_microbatch:
            return self.slot.loss
        for group in self._groups:
            group.parameters.rescale(group.accumulation, _GradientScales(scale, scale))
        if is_distributed:
            self._sync_overrides = ExitStack()
            for gate in self._gates:
                self._sync_overrides.enter_context(
                    state.gradient_syncs[gate].override_sync(gate in self.reducing_gates)
                )
        accumulating_gates = [
            gate for gate in self._gates if gate not in self.reducing_gates and not gate.syncs_backward
        ]
        self._backward_pass = _ManualBackwardPass(
            self.slot,
            guard.ranks,
            self.reducing_gates + accumulating_gates,
            self._groups,
            partial(_collect_parameters, state.groups, self._unmanaged_leaves),  # A method would create a cycle.
        )
        root = self._backward_pass.start(scale)
        for gate in self.reducing_gates:
            self.is_cancelled |= gate._cancels_backward()
        return root

    def record_exception(self, error: Exception) -> None:
        """Records that backward has raised ``error``. The window is lost, because it may hold a partial gradient."""
        was_valid = self.slot.is_valid()
        self._error_detail = _format_error(error)
        if was_valid:
            self.slot._invalidate("exception")
        if self.is_counted:  # The other ranks learn of it at the next sync point.
            record = self._create_record()
            if not was_valid:  # It has been counted as invalid already.
                record = record._replace(status=_RankStatus(self._guard.ranks.dp_rank))
            self._state.log.failed_records.append(record)

    def finish(self) -> None:
        """Completes the reduction and logs the call, after backward has returned or raised. It runs only once."""
        if self.is_finished:
            return
        self.is_finished = True
        state = self._state
        if self._backward_pass is not None:
            for gate in self.reducing_gates:
                state.gradient_syncs[gate].on_after_backward()
            self._backward_pass.finish()
            self.is_masked = self._has_graph and self._guard.is_masked(self._backward_pass)
            if not self.slot.excludes and not self.slot.is_valid():
                for parameter in _collect_parameters(state.groups, self._unmanaged_leaves):
                    parameter.grad = None
        if self._guard.ranks.world_size == 1:
            self._sync_ranks()
        elif not self.is_counted:
            state.log.records.append(self._create_record())
        if not self.is_microbatch:
            return
        if self.is_counted and self.is_synced:
            state.on_after_reduction()
        for group in self._reachable.groups:
            for gate, parameters in group.parameters.by_gate.items():
                gate._record_backward(group.accumulation, parameters)

    def clean_up(self) -> None:
        """Removes the gradient hooks and restores the models' sync settings, which :meth:`start` has changed."""
        if self._backward_pass is not None:
            self._backward_pass.remove_hooks()
        if self._sync_overrides is not None:
            self._sync_overrides.close()

    def mark_gradients(self) -> None:
        """Marks the gradients, so that the next call can detect whether the user has cleared them."""
        for group in self._groups:
            group.mark_gradients(self.is_microbatch and group in self._reachable.groups, self.is_synced)

    def _is_managed(self, leaf: Tensor) -> bool:
        """Returns whether ``leaf`` belongs to an optimizer or a model that Lightning knows."""
        for group in self._groups:
            if id(leaf) in map(id, group.parameters.all):
                return True
        # A sharded model puts other tensors into the graph than its optimizer holds.
        return isinstance(leaf, Parameter) and any(
            gate._is_sharded or id(leaf) in map(id, gate._get_parameters()) for gate in self._gates
        )

    def _check_loss(self, step_output: _StepOutput) -> Slot:
        """Returns this rank's microbatch.

        Raises:
            InvalidLossError: If the loss has no graph, and a model needs one on every rank.

        """
        guard = self._guard
        if self._gates:
            # The user's code sees the gradients between the calls, so every strategy excludes an invalid microbatch.
            slot = self._gates[0]._check_loss(step_output, True)
        else:
            slot = Slot(_LossStatus(step_output), step_output.loss)
        if not step_output.has_graph or (self._unmanaged_leaves and not slot.is_valid()):
            guard.check_graph_not_needed()
        slot.may_fail = guard.ranks.world_size > 1
        if slot.known_valid is None and not slot.may_fail and not guard.context.is_sharded:
            # If there is no earlier gradient to preserve, the host need not read the status before backward is queued.
            slot.excludes = any(_has_gradients(group.parameters.all) for group in self._groups)
        return slot

    def _sync_ranks(self) -> None:
        """Logs the call and makes its sync point, which a single rank needs only for invalid losses and messages."""
        state = self._state
        ranks = self._guard.ranks
        self.is_counted = True
        record = self._create_record()
        if ranks.world_size == 1 and not self._messages and (record.status is None or record.status.reason is None):
            state.log.add_valid_record(record)
            return
        state.log.records.append(record)
        plan = self._create_plan() if ranks.world_size > 1 else None
        status = _RankStatus(ranks.dp_rank, messages=self._messages)
        self.payloads = state.sync_ranks(_SyncPointType.BACKWARD, status, plan)
        if self.payloads is not None and ranks.world_size > 1:
            self._adopt_common_plan([payload.plan for payload in self.payloads])

    def _is_only_call_on_all_ranks(self) -> bool:
        """Returns whether the call is a microbatch, and no rank has sent any other record to its sync point."""
        return self.is_microbatch and all(len(payload.records) == 1 for payload in self.payloads or ())

    def _create_record(self) -> _BackwardRecord:
        """Returns the call's record for the log. This waits for the forward pass."""
        ended_keys = tuple(key for key, read_has_ended in self._window_end_checks.items() if read_has_ended())
        if not self.is_microbatch:
            return _BackwardRecord(self._call_index, ended_keys)
        guard = self._guard
        loss_status = self.slot.verdict
        reason = loss_status.reason  # This also turns the weight and the loss into Python numbers.
        status = _RankStatus(
            dp_rank=guard.ranks.dp_rank,
            reason=reason,
            weight=float(loss_status.weight),
            loss=float(loss_status.loss),
            detail=self._error_detail,
            has_partial_gradients=bool(self._error_detail),
        )
        if self.is_masked:
            status = guard.add_masked_message(status)
        if reason is not None:
            status = guard.add_input_message(status)
        reached_keys = tuple(group.key for group in self._reachable.groups)
        return _BackwardRecord(
            self._call_index, ended_keys, status, reached_keys, self._reachable.is_ambiguous, loss_status.has_weight
        )

    def _create_plan(self) -> _BackwardPlan:
        gradient_syncs = self._state.gradient_syncs
        syncs = [gradient_syncs[gate] for gate in self._gates]
        return _BackwardPlan(
            is_valid=self.slot.is_valid(),
            has_graph=self._has_graph,
            is_microbatch=self.is_microbatch,
            reducing_keys=[gradient_syncs[gate].key for gate in self.reducing_gates],
            is_synced=self.is_synced,
            model_keys=[sync.key for sync in syncs],
            broadcast_keys=[sync.key for sync in syncs if sync.is_broadcast_due],
        )

    def _adopt_common_plan(self, plans: list[_BackwardPlan]) -> None:
        """Makes a rank with an invalid microbatch reduce the same models as the valid ranks.

        Raises:
            InvalidLossError: On every rank, if some valid ranks are about to reduce gradients and others are not.

        """
        gradient_syncs = self._state.gradient_syncs
        if not any(plan.is_microbatch for plan in plans):
            return
        if not self.is_microbatch:
            self._guard.check_graph_not_needed()
            self.is_microbatch = True
            self.slot._invalidate("disconnected")
        valid_ranks = [rank for rank, plan in enumerate(plans) if plan.is_valid and plan.has_graph]
        reducing_ranks = [rank for rank in valid_ranks if plans[rank].reducing_keys]
        if reducing_ranks and reducing_ranks != valid_ranks:
            raise self._guard.report_error(
                f"rank {reducing_ranks[0]} left out a backward call under `no_backward_sync`, and is about to reduce"
                " gradients while other ranks are not. With several models, every rank must make the same calls: use"
                " `fabric.backward(None)` where a rank has no loss."
            )
        common_plan = max(plans, key=lambda plan: (plan.is_valid, plan.has_graph))
        gates_by_key = {gradient_syncs[gate].key: gate for gate in self._gates}
        # A model that the program no longer references may have been freed on some ranks already.
        self.reducing_gates = [
            gates_by_key[key] for key in common_plan.reducing_keys if all(key in plan.model_keys for plan in plans)
        ]
        self.is_synced = common_plan.is_synced
        for key, gate in gates_by_key.items():
            is_broadcast_due = key in common_plan.broadcast_keys
            if gradient_syncs[gate].is_broadcast_due != is_broadcast_due:
                gradient_syncs[gate].set_broadcast_due(is_broadcast_due)


def _collect_parameters(groups: _GroupRegistry, unmanaged_leaves: list[Tensor]) -> list[Tensor]:
    """Returns all tensors whose gradients an invalid microbatch must leave unchanged."""
    return [*groups.get_all_parameters(), *unmanaged_leaves]

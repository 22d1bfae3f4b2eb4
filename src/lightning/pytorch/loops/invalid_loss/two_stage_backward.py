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
"""Supports a backward pass whose second stage runs in a user's hook, as in gradient caching."""

from collections.abc import Callable
from contextlib import ExitStack

from lightning.fabric.invalid_loss.autograd import _filter_trainable, _get_grad_accumulators, _GradientHooks
from lightning.fabric.invalid_loss.backward import _BackwardPass, _ParameterSet
from lightning.fabric.invalid_loss.gates.base import GradientGate
from lightning.fabric.invalid_loss.hooks import _GuardContext
from lightning.fabric.invalid_loss.status import (
    Slot,
    _BatchResult,
    _GradientScales,
    _LossStatus,
    _StatusReduction,
    _StepOutput,
)

# The kinds of loss that the ranks all-gather.
_INVALID_LOSS = 0
_ORDINARY_LOSS = 1
_DETACHED_LOSS = 2


class _TwoStageBackward:
    """Tracks a *detached* loss, whose graph reaches no parameter, so that only arriving gradients show if it is valid.

    If all valid ranks have such a loss, they wait for the second stage. If only some have, the others are reducing
    already, so a loss that has produced no gradient by the end of backward is ``"disconnected"``.

    Attributes:
        is_detached: Whether this rank's loss is detached, until its status is final.
        has_seen_graph: Whether this rank has ever had an ordinary loss.
        has_seen_gradients: Whether any rank has ever had a valid ordinary loss.
        has_hooks: Whether :meth:`remove_hooks` has autograd hooks to remove.

    """

    def __init__(self, context: _GuardContext) -> None:
        self.is_detached = False
        self.has_seen_graph = False
        self.has_seen_gradients = context.is_sharded  # A sharded model is never checked for arriving gradients.
        self.has_hooks = False
        self._context = context
        self._gradient_hooks = _GradientHooks()
        self._rescaling_hooks = ExitStack()
        # Whether the first stage reaches unreduced parameters, whose gradients say nothing about the second.
        self._reaches_unreduced = False
        # The numbers of ranks with a valid loss of each kind. The first is -1 while this rank does not know it.
        self._ordinary_count = 0
        self._detached_count = 0

    def adjust_output_without_graph(
        self, step_output: _StepOutput, gate: GradientGate, overrides_backward: bool, check_skip: Callable[[], None]
    ) -> _StepOutput:
        """Returns ``step_output`` with ``has_graph`` set if a second stage may still produce its gradients.

        Args:
            step_output: An output whose loss reaches no reduced parameter.
            gate: The model's gate.
            overrides_backward: Whether the user's code runs backward, so that the loss need not require a gradient.
            check_skip: Called if the loss is invalid, so that this rank is going to run no second stage.

        """
        loss = step_output.loss
        if loss is None or step_output.reason is not None or not (loss.requires_grad or overrides_backward):
            return step_output
        if not self._context.strict and (overrides_backward or gate._get_engine() is not None):
            return step_output._replace(has_graph=True)  # Such a program may work without the guard.
        if self._context.is_sharded:  # No gradient arrives at the shards, so the earlier batches have to decide.
            return step_output._replace(has_graph=not self.has_seen_graph)
        self._reaches_unreduced = step_output.has_graph
        step_output = step_output._replace(has_graph=True)
        self.is_detached = _LossStatus(step_output).resolve()
        self._ordinary_count = -1
        self._detached_count = 0
        if not self.is_detached:
            check_skip()
        return step_output

    def register_gradient_hooks(self, backward: _BackwardPass) -> None:
        """Starts to record whether a gradient arrives at any parameter."""
        self.has_hooks = True
        parameters = backward.parameters
        self._gradient_hooks.intercept_gradients(
            parameters.reduced if self._reaches_unreduced else parameters.all, lambda: False
        )
        if backward.slot.loss is not None and not backward.slot.loss.requires_grad:
            backward.slot.loss.requires_grad_()

    def count_loss_kinds(self, slot: Slot, reduction: _StatusReduction | None) -> None:
        """Counts the ordinary and the detached losses. Without a pending ``reduction``, every rank must call this."""
        ranks = self._context.ranks
        if reduction is not None:
            if self.is_detached:
                totals = reduction.wait()
                self._ordinary_count = int(totals.valid)
                self._detached_count = int(totals.undecided)
        elif self.is_detached if ranks.world_size == 1 else not self.has_seen_gradients:
            valid_kind = _DETACHED_LOSS if self.is_detached else _ORDINARY_LOSS
            kinds = ranks.all_gather_object(valid_kind if slot.is_valid() else _INVALID_LOSS)
            self._ordinary_count = kinds.count(_ORDINARY_LOSS)
            self._detached_count = kinds.count(_DETACHED_LOSS)

    def expects_more_gradients(self, backward: _BackwardPass, has_user_hook: bool) -> bool:
        """Returns whether gradients are still to come although backward has returned."""
        is_partly_reduced = has_user_hook and backward.gates[0]._is_reducing() and backward.slot.is_valid()
        return is_partly_reduced or self._awaits_second_stage

    @property
    def may_follow_closure(self) -> bool:
        """Whether the second stage may run in a hook of the optimizer step, too late to rescale the window."""
        are_all_detached = self._detached_count == self._context.ranks.world_size
        return self._awaits_second_stage and are_all_detached and not (self.has_seen_gradients and self._context.strict)

    def finish_detached_loss(self, slot: Slot) -> bool:
        """Stops waiting for a second stage. Returns ``False`` if a valid loss has failed to produce a gradient."""
        self.is_detached = False
        if self._gradient_hooks.reached_parameters or self._reaches_unreduced:
            return True
        needs_gradient = (
            self.has_seen_gradients or self._context.strict or self._detached_count < self._context.ranks.world_size
        )
        return not (needs_gradient and slot.is_valid())

    def has_untracked_gradients(self, backward: _BackwardPass) -> bool:
        """Returns whether there is a gradient although no loss has produced one yet."""
        if self.has_seen_gradients or self.has_seen_graph or backward.slot.is_valid():
            return False
        return any(gradient.any() for gradient in backward.parameters.get_gradients())

    def record_result(self, result: _BatchResult, reduction: _StatusReduction | None) -> None:
        """Sets :attr:`has_seen_gradients`. ``reduction`` is the status all-reduce if it overlapped with backward."""
        detached_count = self._detached_count if reduction is None else reduction.wait().undecided
        self._detached_count = 0
        self.has_seen_gradients = result.global_window.valid_count > detached_count

    def rescale_late_gradients(
        self, parameters: _ParameterSet, previous_scales: _GradientScales | None, scales: _GradientScales | None
    ) -> None:
        """Applies the change from ``previous_scales`` to ``scales`` to the gradients that a user's hook still adds.

        Undoing the change meanwhile would round, and differently on each rank.

        """
        if previous_scales is None or scales is None or previous_scales == scales or self._context.is_sharded:
            return
        self.has_hooks = True
        for group, previous_scale, scale in zip((parameters.reduced, parameters.unreduced), previous_scales, scales):
            nodes = _get_grad_accumulators(_filter_trainable(group))
            self._rescaling_hooks.callback(nodes.clear)  # A node lives only as long as something refers to it.
            for node in nodes:
                self._rescaling_hooks.enter_context(node.register_prehook(_create_scaling_hook(scale / previous_scale)))

    def remove_rescaling_hooks(self) -> None:
        """Ends the effect of :meth:`rescale_late_gradients`."""
        self._rescaling_hooks.close()

    def remove_hooks(self) -> None:
        """Removes all autograd hooks of the batch."""
        self._rescaling_hooks.close()
        self._gradient_hooks.finish_backward()
        self.has_hooks = False

    @property
    def _awaits_second_stage(self) -> bool:
        """Whether a detached loss has produced no gradient yet, and no rank with an ordinary loss is reducing."""
        return self.is_detached and not self._gradient_hooks.reached_parameters and self._ordinary_count == 0


def _create_scaling_hook(factor: float) -> Callable[[tuple], tuple | None]:
    """Returns a pre-hook for an ``AccumulateGrad`` node that multiplies its gradient by ``factor``."""
    return lambda gradients: None if gradients[0] is None else (gradients[0] * factor,)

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
"""Runs the backward calls and the optimizer steps that the user makes, for ``Fabric`` and manual optimization."""

from collections.abc import Callable, Sequence
from typing import Any
from weakref import WeakKeyDictionary, proxy

from torch import Tensor
from torch.nn import Module

from lightning.fabric.invalid_loss.data_errors import _FATAL_ERRORS
from lightning.fabric.invalid_loss.guard import _InvalidLossGuard
from lightning.fabric.invalid_loss.manual.backward_call import _BackwardCall, _ManualLoopState
from lightning.fabric.invalid_loss.manual.backward_log import _BackwardRecord
from lightning.fabric.invalid_loss.manual.sync import _SyncPointType
from lightning.fabric.invalid_loss.optimizer_step import _ClosureTracker, _OptimizerStep, _StepPhase, _UnclippedNorms
from lightning.fabric.invalid_loss.status import (
    _MASKED_KEY,
    _NONFINITE_REASONS,
    _AccumulationWindow,
    _BatchResult,
    _GradientAccumulation,
    _OptimizerStepResult,
    _StepOutput,
)


class _ManualLoop:
    """What ``Fabric`` and manual optimization have in common. Each overrides the first three methods.

    Args:
        guard: The guard of the run.
        get_optimizer_steps: Returns the step of each optimizer.
        norms: The gradient norms before clipping.

    Attributes:
        state: The windows, and the counts of the calls.
        should_exchange_messages: Whether the sync point of a backward call carries the hooks' messages.
        current_call: The backward call in progress.

    """

    def __init__(
        self,
        guard: _InvalidLossGuard,
        get_optimizer_steps: Callable[[], Sequence[_OptimizerStep]],
        norms: _UnclippedNorms,
    ) -> None:
        self.guard = guard
        self.state = _ManualLoopState(guard, get_optimizer_steps)
        self.should_exchange_messages = True
        self.current_call: _BackwardCall | None = None
        self._get_optimizer_steps = get_optimizer_steps
        self._norms = norms
        self._closure_trackers: WeakKeyDictionary[_OptimizerStep, _ClosureTracker] = WeakKeyDictionary()
        # Whether the latest backward call has raised, and neither a forward pass nor a step has followed.
        self._has_failed_backward = False
        # Whether any rank trains a parameter of the stepping optimizer that is not reduced.
        self._has_unreduced_parameters = False

    def adjust_step_output(self, step_output: _StepOutput) -> _StepOutput:
        """Returns the loss of a backward call as it is to be checked."""
        return step_output

    def on_microbatch_end(self, call: _BackwardCall) -> None:
        """Called on this rank after a backward call that is a microbatch, even if the others do not know of it yet."""

    def publish_result(self, call_index: int, result: _BatchResult) -> None:
        """Called on every rank with the ``result`` of a backward call, once the ranks have counted it."""

    # Backward

    def run_backward(
        self, loss: Tensor | None, weight: Any, model: Module | None, backward: Callable[[Tensor], Any]
    ) -> None:
        """Runs one backward call of the user's.

        Args:
            loss: The loss, or ``None`` if this rank has none.
            weight: The ``loss_weight``, if there is one.
            model: The model that the user has passed to ``fabric.backward``, if any.
            backward: The strategy's backward function.

        Raises:
            InvalidLossError: If the ranks have made calls that cannot be matched, or a model needs a missing graph.

        """
        has_failed_backward = self._has_failed_backward
        self._has_failed_backward = False
        if loss is None and has_failed_backward:  # This replaces the call that has raised, which is counted already.
            self.guard.check_graph_not_needed()
            return
        state = self.state
        state.groups.update_groups()
        call = _BackwardCall(state, loss, weight, model, self.adjust_step_output)
        self.current_call = call
        state.backward_count += 1
        has_sync_point = self.guard.ranks.world_size == 1 or state.may_reduce()
        messages = self.guard.get_backward_messages() if has_sync_point and self.should_exchange_messages else {}
        try:
            self._call_strategy(call, call.start(messages), backward)
        finally:
            call.clean_up()
            self.current_call = None
            if call.is_finished:
                self._end_backward(call)

    def _call_strategy(self, call: _BackwardCall, root: Any, backward: Callable[[Tensor], Any]) -> None:
        """Runs ``backward`` from the tensor ``root``, and finishes ``call`` even after most exceptions."""
        try:
            if not call.is_cancelled:
                backward(root)
        except Exception as error:
            self._has_failed_backward = True
            # The other ranks wait for the rest of the reduction. Only a model that needs a graph cannot complete it.
            if not (
                isinstance(error, _FATAL_ERRORS)
                or call.is_finished
                or any(gate.needs_graph() for gate in self.guard.get_gates())
            ):
                call.record_exception(error)
                call.finish()
            raise
        call.finish()

    def dispatch_messages(self, call: _BackwardCall) -> None:
        """Passes the messages from the sync point of the finished ``call`` to the hooks, at most once."""
        if call.is_counted and self.should_exchange_messages and not call.has_dispatched_messages:
            call.has_dispatched_messages = True
            self.guard.call_hooks("on_backward_messages", [payload.status.messages for payload in call.payloads or ()])

    def _end_backward(self, call: _BackwardCall) -> None:
        """Does what follows a finished ``call``, and publishes the results that the ranks have agreed on."""
        self.dispatch_messages(call)  # This is first, because other ranks may have done it in `on_after_backward`.
        call.mark_gradients()
        if call.is_microbatch:
            self.on_microbatch_end(call)
        if call.is_microbatch and call.is_counted:
            if self.guard.ranks.world_size > 1:
                self._gather_masked_ranks(call)
            for gate in call.reducing_gates:
                self.state.gradient_syncs[gate].on_after_reduction([result for _, result in self.state.log.results])
            if call.is_synced:
                self._reset_unclipped_norms()
        self.publish_results()

    def _gather_masked_ranks(self, call: _BackwardCall) -> None:
        """Adds to the result of ``call`` which non-finite losses had a finite gradient, as only backward has shown."""
        ranks = self.guard.ranks
        results = self.state.log.results
        call_index, result = results[-1]
        if any(reason in _NONFINITE_REASONS for reason in result.reasons.values()):
            masked_messages = ranks.all_gather_object({_MASKED_KEY: ranks.dp_rank} if call.is_masked else {})
            messages = [{**earlier, **masked} for earlier, masked in zip(result.messages, masked_messages)]
            results[-1] = (call_index, result._replace(messages=messages))

    def _reset_unclipped_norms(self) -> None:
        """Discards the stored norms of the gradients that the last backward call has changed."""
        if self._norms.is_empty and self.guard.spikes is None:
            return
        reached_keys = self.state.log.last_reached_keys
        for optimizer_step in self._get_optimizer_steps():
            if any(group.key in reached_keys for group in self.state.groups.get_for_step(optimizer_step)):
                self._norms.discard(optimizer_step)
                if self.guard.spikes is not None:  # The user may clip in any way, which would hide a spike.
                    self._norms.measure(optimizer_step)

    def publish_results(self) -> None:
        """Calls :meth:`publish_result` for each backward call that the ranks have counted since the last time."""
        log = self.state.log
        results = log.results
        log.results = []
        for call_index, result in results:
            self.publish_result(call_index, result)

    # The optimizer step

    def run_step(
        self,
        optimizer_step: _OptimizerStep,
        step: Callable[..., Any],
        closure: Callable | None,
        should_check_gradients: bool,
    ) -> tuple[Any, _OptimizerStepResult]:
        """Runs or skips one optimizer step.

        Args:
            optimizer_step: The optimizer's step.
            step: The function that performs it. It takes the keyword ``closure`` if there is a closure.
            closure: The user's closure, if any.
            should_check_gradients: Whether to call :meth:`check_gradients` after ``closure``. If not, ``step`` does.

        Returns:
            The output of ``step``, which is ``None`` if it was skipped, and the step's result.

        """
        self.state.groups.update_groups()
        optimizer_step.reset()
        if closure is None:
            output = optimizer_step.run(lambda: self._run_step_without_closure(optimizer_step, step))
            return output, self._end_step(optimizer_step)
        tracker = self._closure_trackers.get(optimizer_step)
        if tracker is None:
            tracker = _ClosureTracker(proxy(optimizer_step))
            self._closure_trackers[optimizer_step] = tracker

        def run_closure() -> Any:
            tracker.start_closure()
            loss = closure()
            tracker.end_closure()
            self._close_window(optimizer_step)
            if should_check_gradients:
                self.check_gradients(optimizer_step)
            else:
                optimizer_step.abort_if_skipped()
            return loss

        output = optimizer_step.run(lambda: tracker.run_step(lambda: step(closure=run_closure)))
        return output, self._end_step(optimizer_step)

    def _run_step_without_closure(self, optimizer_step: _OptimizerStep, step: Callable[[], Any]) -> Any:
        self._close_window(optimizer_step)
        self.check_gradients(optimizer_step)
        return step()

    def check_raw_step(self, optimizer_step: _OptimizerStep, remedy: str) -> _OptimizerStepResult:
        """Checks a step that bypasses the optimizer's wrapper, before it changes any weight, and returns its result.

        Only the wrapper can skip a step, so this reports an error, which ends in ``remedy``, if it must be skipped.

        """
        self.state.groups.update_groups()
        optimizer_step.reset()
        self._close_window(optimizer_step)
        self.check_gradients(optimizer_step)
        if optimizer_step.has_overflowed:
            optimizer_step.mark_applied()  # The user has called the gradient scaler, which handles an overflow.
        elif optimizer_step.phase is _StepPhase.SKIPPED:
            self.guard.report_error(
                "an optimizer was stepped directly after an invalid loss or gradient, so the step cannot be skipped."
                f" {remedy}"
            )
        return self._end_step(optimizer_step)

    def _close_window(self, optimizer_step: _OptimizerStep) -> None:
        """Syncs the ranks, and decides on ``optimizer_step`` by the windows of its groups."""
        state = self.state
        groups = state.groups.get_for_step(optimizer_step)
        ended_keys = tuple(group.key for group in groups if group.start_step())
        self._has_unreduced_parameters = any(group.parameters.trains_unreduced for group in groups)
        if self.guard.ranks.world_size == 1:  # A single rank counts each backward call at once.
            state.log.reset_windows(ended_keys)
        else:
            state.log.records.append(_BackwardRecord(state.backward_count, ended_keys))
            payloads = state.sync_ranks(_SyncPointType.STEP, plan=self._has_unreduced_parameters)
            if payloads is not None:
                self._has_unreduced_parameters = any(payload.plan for payload in payloads)
        self.publish_results()
        window = _AccumulationWindow()
        for group in groups:
            group.rescale_to_mean()
            window = window.merge(group.accumulation.global_window)
        optimizer_step.accumulation = _GradientAccumulation(window)
        optimizer_step.close_window()

    def check_gradients(self, optimizer_step: _OptimizerStep) -> None:
        """Checks the gradient norm unless that has been done, and aborts ``optimizer_step`` if it is skipped."""
        if optimizer_step.phase is _StepPhase.AVERAGED:
            optimizer_step.check_gradients(self._may_gradients_differ(optimizer_step), self._norms.pop(optimizer_step))
        optimizer_step.abort_if_skipped()

    def _may_gradients_differ(self, optimizer_step: _OptimizerStep) -> bool:
        """Returns whether the ranks may hold different gradients for ``optimizer_step``."""
        guard = self.guard
        if guard.ranks.world_size == 1 and not guard.context.is_sharded:
            return False
        is_reduced = (
            all(group.is_reduced for group in self.state.groups.get_for_step(optimizer_step))
            and not self._has_unreduced_parameters
            and optimizer_step.accumulation.global_window.microbatch_count > 0
        )
        return not is_reduced or any(gate.votes_on_gradients for gate in guard.get_gates())

    def _end_step(self, optimizer_step: _OptimizerStep) -> _OptimizerStepResult:
        """Ends the windows of ``optimizer_step``, and publishes and returns its result."""
        self._has_failed_backward = False
        self.state.on_after_step(optimizer_step)
        self._norms.discard(optimizer_step)
        result = optimizer_step.finish()
        self.state.step_count += 1
        return result


def _filter_backward_arguments(loss: Tensor | None, args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, dict]:
    """Returns the arguments for backward. Without a ``loss``, they lose ``gradient``, whose shape would not match."""
    if loss is not None:
        return args, kwargs
    return (), {name: value for name, value in kwargs.items() if name != "gradient"}

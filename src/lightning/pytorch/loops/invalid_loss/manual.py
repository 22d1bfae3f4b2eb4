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
"""Protects the backward calls and optimizer steps of manual optimization."""

import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle
from typing_extensions import override

import lightning.pytorch as pl
from lightning.fabric.invalid_loss.buffer_rollback import _BufferRollback
from lightning.fabric.invalid_loss.guard import _InvalidLossGuard
from lightning.fabric.invalid_loss.manual.backward_call import _BackwardCall
from lightning.fabric.invalid_loss.manual.loop import _filter_backward_arguments, _ManualLoop
from lightning.fabric.invalid_loss.manual.sync import _GradientSync, _SyncPointType
from lightning.fabric.invalid_loss.optimizer_step import (
    _ClosureTracker,
    _OptimizerStep,
    _register_step_check,
    _StepPhase,
    _UnclippedNorms,
)
from lightning.fabric.invalid_loss.policy import _AUTOMATIC_ONLY_OPTIONS
from lightning.fabric.invalid_loss.status import (
    Slot,
    _AccumulationWindow,
    _BatchResult,
    _LossStatus,
    _OptimizerStepResult,
    _RankStatus,
    _StepOutput,
)
from lightning.fabric.invalid_loss.tensor_ops import _compute_squared_norm
from lightning.pytorch.core.optimizer import LightningOptimizer
from lightning.pytorch.loops.invalid_loss.base import _BatchState
from lightning.pytorch.loops.utilities import _block_parallel_sync_behavior

_RAW_STEP_REMEDY = "Step the optimizers that `self.optimizers()` returns, without `use_pl_optimizer=False`."
# Replaces the index of an optimizer where the health check counts each batch as one accumulation window.
_WHOLE_BATCH_INDEX = -1


class _ManualStepSummary(NamedTuple):
    """The result of one ``training_step`` in manual optimization.

    Attributes:
        result: The status of the batch on all ranks.
        gradient_reason: Why a gradient was rejected, if one was.
        is_applied: ``False`` if an optimizer step was lost, ``True`` if one was applied without its invalid
            microbatches, and otherwise ``None``.

    """

    result: _BatchResult
    gradient_reason: str | None
    is_applied: bool | None


class _ManualOptimization(ABC):
    """``LightningOptimizer._invalid_loss_guard``, which makes the optimizers' steps skippable.

    Args:
        trainer: The trainer.
        guard: The guard of its run.
        state: The state of the current batch, which this only reads.
        buffers: The rollback of the model's buffers.
        norms: The gradient norms before clipping.
        is_enabled: Returns whether the module's calls are protected right now.
        finish_step: Makes the driver call :meth:`end_step`. An error uses it to end the step early.

    Attributes:
        is_in_step: Whether ``training_step`` has started, and its batch has not had its status all-reduce.

    """

    def __init__(
        self,
        trainer: "pl.Trainer",
        guard: _InvalidLossGuard,
        state: _BatchState,
        buffers: _BufferRollback,
        norms: _UnclippedNorms,
        is_enabled: Callable[[], bool],
        finish_step: Callable[[], None],
    ) -> None:
        self.is_in_step = False
        self._trainer = trainer
        self._guard = guard
        self._state = state
        self._buffers = buffers
        self._norms = norms
        self._is_enabled = is_enabled
        self._finish_step = finish_step
        # One for each optimizer.
        self._optimizer_steps: list[_OptimizerStep] = []
        # The results of the optimizer steps in the current batch.
        self._step_results: list[_OptimizerStepResult] = []
        # Why this rank's batch is invalid, if any of its losses was.
        self._invalid_reason: str | None = None
        # The versions of the buffers at the batch's latest backward call.
        self._buffer_versions: list | None = None
        # Whether the ranks have made different calls, so that no further collective can be matched.
        self._is_out_of_sync = False

    @property
    def is_active(self) -> bool:
        """Whether ``LightningOptimizer`` must hand its calls to this object."""
        return self._is_enabled()

    def start_step(self) -> None:
        """Called before ``training_step``."""
        self._sync_optimizers()
        self.is_in_step = True
        self._is_out_of_sync = False
        self._step_results = []
        self._buffer_versions = None
        self._invalid_reason = None if self._state.missing is None else self._state.missing.reason
        self._guard.get_gates()[0].prepare_forward()
        for hook in self._guard.hooks["on_before_forward"]:
            hook.on_before_forward()

    def run_without_batch(self) -> None:
        """Called in place of ``training_step`` if the batch is ``None``."""

    @abstractmethod
    def run_backward(self, loss: Tensor | None, args: tuple, kwargs: dict[str, Any]) -> bool:
        """Runs ``manual_backward`` and returns ``True``, or returns ``False`` to leave it to the module."""

    def on_after_backward(self) -> None:
        """Called when backward has returned, before the user's hooks of that name."""

    def zero_grad(self, optimizer: LightningOptimizer) -> None:
        """Called when the user clears the gradients of ``optimizer``."""

    @torch.compiler.disable
    def step(self, optimizer: LightningOptimizer, closure: Callable[[], Any], **kwargs: Any) -> Any:
        """Runs the part of ``LightningOptimizer.step`` that can be skipped, and returns its output.

        Raises:
            InvalidLossError: If the guard has an error before or after the step.

        """
        self._guard.raise_error()
        if not self.is_in_step:
            self._sync_optimizers()
        module = self._trainer.lightning_module
        strategy = self._trainer.strategy
        hook_name = module._current_fx_name
        optimizer_step = self._find_optimizer_step(optimizer)
        assert optimizer_step is not None
        output, is_skipped, result = self._run_optimizer_step(
            optimizer_step, lambda closure: strategy.optimizer_step(optimizer._optimizer, closure, **kwargs), closure
        )
        optimizer.step_was_skipped = is_skipped
        if is_skipped:
            module._current_fx_name = hook_name  # An aborted hook has not restored it.
        if is_skipped and result is not None:
            optimizer._on_skipped_step()
        else:
            optimizer._on_after_step()
        if result is not None:
            self._step_results.append(result)
        self._raise_error()
        return output

    @abstractmethod
    def _run_optimizer_step(
        self, optimizer_step: _OptimizerStep, step: Callable, closure: Callable
    ) -> tuple[Any, bool, _OptimizerStepResult | None]:
        """Calls ``step``, and returns its output, whether it was skipped, and its result if all ranks share that."""

    def on_before_update(self) -> None:
        """Checks the gradients of the optimizer that is stepping, and aborts its step if that is skipped."""
        for optimizer_step in self._optimizer_steps:
            if optimizer_step.is_running:
                self._check_gradients(optimizer_step)

    @abstractmethod
    def _check_gradients(self, optimizer_step: _OptimizerStep) -> None:
        """Checks the gradient norm, and aborts ``optimizer_step`` if it is skipped."""

    def end_step(self) -> _ManualStepSummary | None:
        """Makes the status all-reduce and summarizes the step. Returns ``None`` if the ranks are out of sync."""
        self.is_in_step = False
        if self._is_out_of_sync:
            return None
        if self._buffers.get_versions() != self._buffer_versions:  # The step has gone on after its last backward call.
            self._buffers.start_probe()
        result = self._reduce_status()
        gradient_reason = None
        is_applied = None
        for step_result in self._step_results:
            gradient_reason = gradient_reason or step_result.gradient_reason
            if step_result.is_skipped or step_result.has_overflowed:
                is_applied = False
            elif step_result.window.invalid_count and is_applied is None:
                is_applied = True
        if result.reasons and not self._guard.strict:
            gradient_reason = None  # Backward has run from the invalid loss, which explains the gradient.
        return _ManualStepSummary(result, gradient_reason, is_applied)

    @abstractmethod
    def _reduce_status(self) -> _BatchResult:
        """Exchanges the status of the batch with the other ranks, publishes the result and returns it."""

    def _raise_error(self) -> None:
        """Ends the step and raises if the guard has an error. All ranks have it, so they can still communicate."""
        if self._guard.error is not None:
            self._finish_step()
            self._guard.raise_error()

    def _sync_optimizers(self) -> bool:
        """Attaches to the strategy's optimizers, which a callback may have replaced. Returns whether they are new."""
        strategy = self._trainer.strategy
        if list(map(id, strategy.optimizers)) == [id(step.optimizer) for step in self._optimizer_steps]:
            return False
        self.teardown()
        self._optimizer_steps = [
            _OptimizerStep(self._guard, index, optimizer, strategy.precision_plugin)
            for index, optimizer in enumerate(strategy.optimizers)
        ]
        for lightning_optimizer in strategy._lightning_optimizers:
            lightning_optimizer._invalid_loss_guard = self
        return True

    def _find_optimizer_step(self, optimizer: LightningOptimizer) -> _OptimizerStep | None:
        for candidate, optimizer_step in zip(self._trainer.strategy._lightning_optimizers, self._optimizer_steps):
            if candidate._optimizer is optimizer._optimizer:
                return optimizer_step
        return None

    def reset_parameter_cache(self) -> None:
        """Makes each optimizer step look up its parameters again."""
        for optimizer_step in self._optimizer_steps:
            optimizer_step.reset_parameter_cache()

    def teardown(self) -> None:
        """Detaches from the optimizers."""
        if self._optimizer_steps:
            for optimizer in self._trainer.strategy._lightning_optimizers:
                optimizer._invalid_loss_guard = None


class _TrainerManualLoop(_ManualLoop):
    """The backward calls of manual optimization. The limits count each call, and the other hooks each batch.

    Args:
        guard: The guard.
        get_optimizer_steps: Returns the step of each optimizer.
        norms: The gradient norms before clipping.
        adjust_step_output: Returns a loss as it is to be checked.
        record_reason: Called with this rank's reason after each backward call, which is ``None`` for a valid loss.

    Attributes:
        published_count: How many backward calls of the current batch have had their result published.

    """

    def __init__(
        self,
        guard: _InvalidLossGuard,
        get_optimizer_steps: Callable[[], Sequence[_OptimizerStep]],
        norms: _UnclippedNorms,
        adjust_step_output: Callable[[_StepOutput], _StepOutput],
        record_reason: Callable[[str | None], None],
    ) -> None:
        super().__init__(guard, get_optimizer_steps, norms)
        self.state.has_toggled_optimizers = True
        self.published_count = 0
        self._adjust_step_output = adjust_step_output
        self._record_reason = record_reason

    @override
    def adjust_step_output(self, step_output: _StepOutput) -> _StepOutput:
        return self._adjust_step_output(step_output)

    @override
    def on_microbatch_end(self, call: _BackwardCall) -> None:
        self._record_reason(call.slot.verdict.reason)

    @override
    def publish_result(self, call_index: int, result: _BatchResult) -> None:
        self.published_count += 1
        self.guard.publish_result(result, is_batch=False)


class _StrictManualOptimization(_ManualOptimization):
    """Manual optimization with a strategy set, where the ranks check each loss together, as under ``Fabric``."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._loop = _TrainerManualLoop(
            self._guard, lambda: self._optimizer_steps, self._norms, self._adjust_step_output, self._record_reason
        )
        self._raw_step_handles: list[RemovableHandle | None] = []
        self._unsupported_option = self._guard.policy._find_active_option(_AUTOMATIC_ONLY_OPTIONS)

    @override
    def start_step(self) -> None:
        if self._unsupported_option is not None:
            self._guard.report_unsupported(f"`{self._unsupported_option}` does not work with manual optimization")
            self._guard.raise_error()
        self._loop.published_count = 0
        super().start_step()

    @override
    def run_without_batch(self) -> None:
        self._trainer.fit_loop.epoch_loop.batch_progress.increment_started()
        self.start_step()
        self._record_reason("none")
        self._guard.check_graph_not_needed()
        with _block_parallel_sync_behavior(self._trainer.strategy):  # as in any forward pass of manual optimization
            self._guard.get_gates()[0].skip_forward()

    @override
    @torch.compiler.disable
    def run_backward(self, loss: Tensor | None, args: tuple, kwargs: dict[str, Any]) -> bool:
        self._guard.raise_error()
        if not self.is_in_step:
            self._sync_optimizers()
        args, kwargs = _filter_backward_arguments(loss, args, kwargs)
        strategy = self._trainer.strategy
        self._loop.should_exchange_messages = self.is_in_step
        self._call_loop(
            self._loop.run_backward, loss, None, None, lambda root: strategy.backward(root, None, *args, **kwargs)
        )
        self._raise_error()
        return True

    def _adjust_step_output(self, step_output: _StepOutput) -> _StepOutput:
        """Returns a loss as it is to be checked. No loss of a dummy batch is valid."""
        self._buffer_versions = self._buffers.get_versions()
        if (missing := self._state.missing) is not None:
            step_output = step_output._replace(reason=missing.reason)
        return self._guard.adjust_step_output(step_output)

    def _record_reason(self, reason: str | None) -> None:
        self._invalid_reason = self._invalid_reason or reason

    @override
    def on_after_backward(self) -> None:
        if (backward_call := self._loop.current_call) is not None:
            backward_call.finish()
            self._loop.dispatch_messages(backward_call)  # The user's hook may read a synced value.

    @override
    def zero_grad(self, optimizer: LightningOptimizer) -> None:
        if self._is_enabled() and (optimizer_step := self._find_optimizer_step(optimizer)) is not None:
            loop_state = self._loop.state
            loop_state.groups.update_groups()
            loop_state.on_before_zero_grad(loop_state.groups.get_for_step(optimizer_step))

    @override
    def _run_optimizer_step(
        self, optimizer_step: _OptimizerStep, step: Callable, closure: Callable
    ) -> tuple[Any, bool, _OptimizerStepResult | None]:
        output, result = self._call_loop(self._loop.run_step, optimizer_step, step, closure, False)
        return output, result.is_skipped, result

    @override
    def _check_gradients(self, optimizer_step: _OptimizerStep) -> None:
        self._loop.check_gradients(optimizer_step)

    @override
    def _reduce_status(self) -> _BatchResult:
        guard = self._guard
        ranks = guard.ranks
        reason = self._invalid_reason
        local_status = _RankStatus(ranks.dp_rank, reason, float(reason is None), messages=guard.get_messages())
        payloads = None
        if ranks.world_size > 1 or reason or local_status.messages:
            payloads = self._loop.state.sync_ranks(_SyncPointType.BATCH_END, local_status)
        self._loop.publish_results()
        if payloads is None:
            result = _BatchResult(
                _AccumulationWindow(ranks.dp_world_size, 0, ranks.dp_world_size),
                local_window=_AccumulationWindow(1, 0, 1.0),
            )
        else:
            result = _BatchResult.from_statuses(
                [payload.status for payload in payloads], local_status, ranks.dp_world_size
            )
        # An invalid batch without a backward call, such as one that is missing on all ranks, counts for the limits too.
        guard.publish_result(result, is_loss=bool(result.reasons) and not self._loop.published_count)
        if guard.health.is_check_due:
            guard.check_model()
        return result

    @override
    def _sync_optimizers(self) -> bool:
        gate = self._guard.get_gates()[0]
        gradient_syncs = self._loop.state.gradient_syncs
        if gate not in gradient_syncs:
            gradient_syncs.clear()
            gradient_syncs[gate] = _GradientSync(gate, 0)
        if are_new := super()._sync_optimizers():
            self._raw_step_handles = [
                _register_step_check(gate._get_inner_optimizer(step.optimizer), partial(self._on_raw_step, step))
                for step in self._optimizer_steps
            ]
        return are_new

    @override
    def teardown(self) -> None:
        super().teardown()
        for handle in filter(None, self._raw_step_handles):
            handle.remove()

    def _on_raw_step(self, optimizer_step: _OptimizerStep) -> None:
        """Called before the unwrapped optimizer changes any weight, whether or not its wrapper has called it."""
        if optimizer_step.is_running:
            self._loop.check_gradients(optimizer_step)
        elif self._is_enabled():
            self._step_results.append(self._call_loop(self._loop.check_raw_step, optimizer_step, _RAW_STEP_REMEDY))
            self._raise_error()

    def _call_loop(self, method: Callable[..., Any], *args: Any) -> Any:
        """Calls a ``method`` of the loop. If that raises the guard's error, the step ends without a collective."""
        try:
            return method(*args)
        except BaseException as error:
            if error is self._guard.error and self.is_in_step:
                self._is_out_of_sync = True
                self._finish_step()
            raise


class _DefaultManualOptimization(_ManualOptimization):
    """Manual optimization without a strategy, where backward is unchanged and a non-finite gradient skips the step.

    The ranks may make any calls that they may make without the guard, so nothing communicates inside ``training_step``
    unless the model is sharded. Where their gradients may differ, each rank decides alone, and ``global_step``
    advances.

    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._closures: list[_ClosureTracker] = []
        self._has_synced_gradients = False
        self._has_warned = False
        # Whether any rank trains a parameter that is not reduced. The status all-reduce updates this.
        self._trains_unreduced = self._guard.get_gates()[0]._has_ignored_parameters()

    @override
    def start_step(self) -> None:
        super().start_step()
        self._has_synced_gradients = False

    @override
    @torch.compiler.disable
    def run_backward(self, loss: Tensor | None, args: tuple, kwargs: dict[str, Any]) -> bool:
        if not isinstance(loss, Tensor):
            return False
        gate = self._guard.get_gates()[0]
        status = _LossStatus(self._guard.adjust_step_output(_StepOutput(loss)))
        self._has_synced_gradients = gate.syncs_backward and not gate.votes_on_gradients
        self._buffer_versions = self._buffers.get_versions()
        self._trainer.strategy.backward(loss, None, *args, **kwargs)
        if not status.resolve():
            squared_norm = _compute_squared_norm(gate.gradients(gate._get_parameters()), gate.ranks.device)
            if not squared_norm.isfinite():
                self._invalid_reason = self._invalid_reason or status.reason
        return True

    @override
    def _run_optimizer_step(
        self, optimizer_step: _OptimizerStep, step: Callable, closure: Callable
    ) -> tuple[Any, bool, _OptimizerStepResult | None]:
        closures = self._closures[optimizer_step.index]

        def run_closure() -> Any:
            closures.start_closure()
            loss = closure()
            closures.end_closure()
            optimizer_step.close_window()
            return loss

        optimizer_step.reset()
        output = optimizer_step.run(lambda: closures.run_step(lambda: step(run_closure)))
        is_skipped = optimizer_step.phase is _StepPhase.SKIPPED
        context = self._guard.context
        is_reduced = self._has_synced_gradients and not (
            self._trains_unreduced or optimizer_step.parameters.trains_unreduced
        )
        if context.ranks.world_size == 1 or context.is_sharded or is_reduced:
            return output, is_skipped, optimizer_step.finish()
        optimizer_step.finish_locally()
        if is_skipped and not self._has_warned:
            self._has_warned = True
            warnings.warn(
                f"In {context.format_location()}, rank {context.ranks.rank} skipped an optimizer step because its"
                " gradient was not finite. That gradient was not averaged over the ranks, so it decided alone, and"
                " `global_step` and `invalid_loss_stats` do not show the skip. Set `invalid_loss_strategy` to make all"
                " ranks decide together. This warning appears once."
            )
        return output, is_skipped, None

    @override
    def _check_gradients(self, optimizer_step: _OptimizerStep) -> None:
        optimizer_step.check_gradients(self._guard.context.is_sharded, self._norms.pop(optimizer_step))
        optimizer_step.abort_if_skipped()

    @override
    def _reduce_status(self) -> _BatchResult:
        guard = self._guard
        reason = self._invalid_reason
        if self._step_results and not any(step.is_skipped or step.has_overflowed for step in self._step_results):
            reason = None  # The user's code has repaired the gradient.
        trains_unreduced = any(step.parameters.trains_unreduced for step in self._optimizer_steps)
        reduction = guard.start_status_reduction(
            Slot(_LossStatus.from_reason(reason), None), trains_unreduced=trains_unreduced
        )
        self._trains_unreduced = reduction.wait().unreduced > 0
        result = guard.wait_for_status(reduction, _RankStatus(guard.ranks.dp_rank, reason, float(reason is None)))
        guard.publish_result(result)
        guard.health.record_window(_WHOLE_BATCH_INDEX, result.global_window, is_skipped=False)
        return result

    @override
    def _sync_optimizers(self) -> bool:
        if are_new := super()._sync_optimizers():
            self._closures = [_ClosureTracker(step) for step in self._optimizer_steps]
        return are_new

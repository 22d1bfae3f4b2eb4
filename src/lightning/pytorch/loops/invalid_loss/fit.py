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
"""Drives the batches of a protected ``Trainer.fit``."""

import math
from collections import OrderedDict
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter
from typing_extensions import override

import lightning.pytorch as pl
from lightning.fabric.invalid_loss.autograd import _has_path_to_parameter
from lightning.fabric.invalid_loss.backward import _BackwardPass
from lightning.fabric.invalid_loss.buffer_rollback import _BufferRollback
from lightning.fabric.invalid_loss.gates.base import GradientGate
from lightning.fabric.invalid_loss.gates.lookup import _resolve_gate
from lightning.fabric.invalid_loss.guard import _InvalidLossGuard
from lightning.fabric.invalid_loss.history import _History
from lightning.fabric.invalid_loss.hooks import _GuardContext, _GuardHook
from lightning.fabric.invalid_loss.introspection import _is_user_override
from lightning.fabric.invalid_loss.monitors import _create_event, _get_logger_metrics
from lightning.fabric.invalid_loss.optimizer_step import _ClosureTracker, _OptimizerStep, _StepPhase, _UnclippedNorms
from lightning.fabric.invalid_loss.policy import InvalidLossPolicy
from lightning.fabric.invalid_loss.status import (
    _NONFINITE_REASONS,
    Slot,
    _BatchResult,
    _GradientScales,
    _LossStatus,
    _RankStatus,
    _StatusReduction,
    _StepOutput,
)
from lightning.fabric.invalid_loss.tensor_ops import _get_gradients, _zero_tensors
from lightning.fabric.invalid_loss.unsupported_modes import _UnsupportedModeCheck
from lightning.pytorch.loops.fetchers import _DataLoaderIterDataFetcher
from lightning.pytorch.loops.invalid_loss.automatic import (
    _all_reduce_mean_loss,
    _CustomStep,
    _DeepSpeedWindows,
    _has_no_loss,
    _Overrides,
)
from lightning.pytorch.loops.invalid_loss.base import _BatchState, _NoOpTrainingGuard
from lightning.pytorch.loops.invalid_loss.data import _DummyBatchHook, _StreamTruncationHook, _TrainingSampleHook
from lightning.pytorch.loops.invalid_loss.exception_handler import _ExceptionHandler
from lightning.pytorch.loops.invalid_loss.manual import _DefaultManualOptimization, _StrictManualOptimization
from lightning.pytorch.loops.invalid_loss.metrics import _MetricRollback
from lightning.pytorch.loops.invalid_loss.rank_sync import _BufferBroadcast, _HyperparameterSync, _SigtermSync
from lightning.pytorch.loops.invalid_loss.skipped_collectives import _SkippedCollectiveCheck
from lightning.pytorch.loops.invalid_loss.two_stage_backward import _TwoStageBackward
from lightning.pytorch.loops.invalid_loss.uneven_inputs import _PaddingHook, _UnevenInputsWarning
from lightning.pytorch.loops.invalid_loss.validation import _ValidationOutputCheck, _ValidationTimer
from lightning.pytorch.trainer import call
from lightning.pytorch.trainer.connectors.logger_connector.deferred_logging import _BatchLog
from lightning.pytorch.utilities import GradClipAlgorithmType
from lightning.pytorch.utilities.batch_tracking import _has_recorder, _MissingBatch
from lightning.pytorch.utilities.types import LRSchedulerConfig

_CUSTOM_TRAINING_LOOP = "a custom epoch loop overrides `run` or `advance` without calling Lightning's `advance`"


class _UnsyncedGate(GradientGate):
    """The gate for ranks that each train their own copy of the model."""

    @override
    def reduces(self, parameter: Tensor) -> bool:
        return False


class _TrainingGuard(_NoOpTrainingGuard):
    """``Trainer._training_guard`` in a protected ``fit``.

    The methods are listed in the order in which a batch reaches them. In automatic optimization:

    1. :meth:`training_step` runs the forward pass, checks the loss and starts the status all-reduce.
    2. The loop runs backward on every rank. The gate excludes the gradients of an invalid microbatch.
    3. The precision plugin calls :meth:`on_after_backward`, whose :meth:`_finish_backward` waits for the status. At the
       end of an accumulation window, it rescales the gradients or marks the optimizer step as skipped.
    4. :meth:`on_before_update` checks the gradient norm, and aborts a step that is skipped.
    5. :meth:`on_step_end` publishes the step's result, and raises the guard's error if there is one.

    Every batch has exactly one status all-reduce on every rank, even a batch that a hook has cancelled. A clean batch
    needs no other collective, except one for all its synced log values. If any microbatch is invalid, step 3 also
    all-gathers the ranks' reasons, then the layouts of their metrics, and then their synced log values, which
    :meth:`on_batch_end` gathers once more.

    This class drives the batches. What it shares with ``Fabric``, such as the hooks and the errors, is in
    :attr:`guard`.

    Args:
        trainer: The trainer, whose strategy has wrapped the model and created the optimizers.
        policy: The settings, which are the same on every rank.
        gate: The strategy's gate.
        history: The counts and the persistent state, which outlive the run.
        strict: Whether the user chose a strategy.

    """

    guard: _InvalidLossGuard

    def __init__(
        self, trainer: "pl.Trainer", policy: InvalidLossPolicy, gate: GradientGate, history: _History, strict: bool
    ) -> None:
        context = _GuardContext(policy, strict, gate.ranks, history, lambda: [self._gate], self._format_location)
        self.trainer = trainer
        self.state = _BatchState()
        self._gate = gate
        self._ranks = gate.ranks
        self._context = context
        self._wrapped_model = trainer.strategy.model
        # Set while the model's wrapper is not supported. Batches then run unguarded.
        self._unsupported_reason: str | None = None
        self.guard = _InvalidLossGuard(context, lambda: trainer.optimizers)

        self._optimizer_step = _OptimizerStep(self.guard, 0, trainer.optimizers[0], trainer.precision_plugin)
        self._overrides = _Overrides.from_trainer(trainer)
        self._norms = _UnclippedNorms(trainer.precision_plugin)
        self._collective_check = _SkippedCollectiveCheck(trainer, self.guard)
        self._two_stages = _TwoStageBackward(context)
        self._custom_step = _CustomStep(self._optimizer_step)
        engine = gate._get_engine()
        self._engine_windows = None if engine is None else _DeepSpeedWindows(trainer, engine)
        self._validation_check = _ValidationOutputCheck(context, self.guard.health)
        # With `catch`, the status is final only after backward.
        self._overlaps_reduction = gate.overlaps_vote and gate.ranks.world_size > 1 and not policy.catch
        self._custom_loop_calls_guard = False
        # Set once an overridden `optimizer_step` has bypassed both the precision plugin and the optimizer.
        self._checks_gradients_in_closure = False

        health = self.guard.health
        is_distributed = gate.ranks.world_size > 1
        has_timed_validation = is_distributed and strict and trainer._val_check_time_interval is not None
        # The hooks that this class also calls or queries directly.
        self._buffers = _BufferRollback(context, gate.module, health.report_failed_initialization)
        self._log = _BatchLog(trainer, context, health, self._collective_check.expect_more_collectives)
        self._exception_handler = _ExceptionHandler(trainer, context) if policy.catch else None
        self._dummy_batches = _DummyBatchHook(trainer, context) if strict and context.is_sharded else None
        self._sigterm = _SigtermSync(trainer, context) if is_distributed else None
        self._validation_timer = _ValidationTimer(trainer, context) if has_timed_validation else None
        self._mode_check = _UnsupportedModeCheck(context)
        self._register_hooks()

        manual_class = _StrictManualOptimization if strict else _DefaultManualOptimization
        self._manual = manual_class(
            trainer,
            self.guard,
            self.state,
            self._buffers,
            self._norms,
            is_enabled=self._is_manual_step_guarded,
            finish_step=self._finish_manual_step,
        )
        self._configure_guard()

    def _register_hooks(self) -> None:
        """Registers the hooks that the policy and the number of ranks need."""
        trainer = self.trainer
        context = self._context
        policy = context.policy
        is_distributed = self._ranks.world_size > 1
        syncs_hyperparameters = is_distributed and _HyperparameterSync.is_needed(trainer)
        hooks: list[_GuardHook | None] = [
            self._buffers,
            _MetricRollback(trainer, context, self.guard.health),
            self._log,
            self._exception_handler,
            _TrainingSampleHook(trainer, context) if policy.bad_samples else None,
            self._dummy_batches,
            _BufferBroadcast(trainer, context) if is_distributed else None,  # It broadcasts what the rollback has left.
            self._sigterm,
            self._validation_timer,
            _UnevenInputsWarning(trainer, context) if is_distributed and not policy.uneven_inputs else None,
            _HyperparameterSync(trainer, context) if syncs_hyperparameters else None,
            self._mode_check,
            _PaddingHook(trainer, context) if policy.catch or policy.uneven_inputs else None,
            _StreamTruncationHook(trainer, context) if policy.catch else None,
        ]
        self.guard.hooks.register(*filter(None, hooks))

    def _configure_guard(self) -> None:
        """Tells the guard about the trainer's callbacks and checkpoints, and starts its health check."""
        trainer = self.trainer
        guard = self.guard
        if _has_recorder(trainer):
            guard.diagnosis_advice = (
                "To find the cause, pass a file that the recorder writes to `InvalidBatchRecorder.explain`."
            )
        else:
            guard.diagnosis_advice = (
                "To find the cause, add the `InvalidBatchRecorder` callback, and pass a file that it writes to"
                " `InvalidBatchRecorder.explain`."
            )
        guard.get_inputs = lambda: self._get_batch_and_index()[0]
        guard.stops_early = bool(trainer.early_stopping_callbacks)
        savers = [saver for saver in trainer.checkpoint_callbacks if getattr(saver, "_last_checkpoint_saved", "")]
        latest_saver: Any = max(savers, key=lambda saver: saver._last_global_step_saved, default=None)
        if path := trainer.ckpt_path or (latest_saver and latest_saver._last_checkpoint_saved):
            guard.health.record_save(path, is_dead=False)
        guard.health.start()

    # The start of a batch

    @override
    def load_batch(self, batch: Any, transfer: Callable[[Any], Any]) -> Any:
        if not isinstance(batch, _MissingBatch):
            handler = self._exception_handler
            batch = transfer(batch) if handler is None else handler.transfer_batch(transfer, batch)
        missing = None
        if isinstance(batch, _MissingBatch):
            missing = batch
            batch = None
        self.state.missing = missing
        if self._dummy_batches is not None:
            batch, self.state.missing = self._dummy_batches.select_batch(batch, missing)
        return batch

    @override
    def start_batch(self, batch: Any, batch_idx: int) -> None:
        trainer = self.trainer
        state = self.state
        state.reset()
        state.batch = batch
        state.batch_idx = batch_idx
        state.is_running = True
        state.initial_started_count = trainer.fit_loop.epoch_loop.batch_progress.total.started
        state.initial_global_step = trainer.global_step
        if trainer.strategy.model is not self._wrapped_model:
            self._replace_gate()
        self._unsupported_reason = self._unsupported_reason or self._mode_check.unsupported_reason
        if self._exception_handler is not None:
            self._exception_handler.start_batch(state.missing)
        for hook in self.guard.hooks["on_batch_start"]:
            hook.on_batch_start()

    def _replace_gate(self) -> None:
        """Finds the gate for a model that has been wrapped again or unwrapped, as by a nested ``validate``."""
        strategy = self.trainer.strategy
        model: Any = strategy.model
        self._wrapped_model = model
        self.reset_parameter_cache()
        unsynced_gate = _UnsyncedGate(self.trainer.lightning_module, self._ranks)
        gate = _resolve_gate(strategy, model, self.guard.strict)
        if gate is None and model is strategy.lightning_module:
            gate = unsynced_gate
        if gate is None:
            local_reason: str | None = "the model's new wrapper"
        else:
            local_reason = gate.unsupported(self._context.policy, strategy.optimizers)
        self._unsupported_reason = next(filter(None, self._ranks.all_gather_object(local_reason)), None)
        self._gate = gate or unsynced_gate

    @override
    def run_without_batch(self) -> None:
        strict = self.guard.strict
        if self.is_unguarded or not (strict or self._ranks.world_size > 1):
            return
        if not self.trainer.lightning_module.automatic_optimization:
            self._manual.run_without_batch()
        elif not strict and self._context.is_sharded and self._gate.needs_graph():
            self._collective_check.start_step()
            self._collective_check.check_all_ranks_skipped(
                f"rank {self._ranks.rank} has no batch, and the other ranks did not all report a missing batch before"
                " the timeout. A sharded model needs forward and backward to run on every rank, with their"
                " collectives. Set `invalid_loss_strategy`, so that a rank repeats its last valid batch instead of a"
                " missing one, or yield a placeholder whose loss is NaN."
            )
        elif self._custom_loop_calls_guard or not self._overrides.loop:  # Any other loop needs a batch.
            for hook in self.guard.hooks["on_missing_batch"]:
                hook.on_missing_batch()
            epoch_loop = self.trainer.fit_loop.epoch_loop
            epoch_loop.batch_progress.increment_started()
            epoch_loop.automatic_optimization.run(self.trainer.optimizers[0], self.state.batch_idx, OrderedDict())

    # The forward pass of automatic optimization

    @override
    def optimizer_step(self, step: Callable[[], None]) -> None:
        optimizer = self.trainer.optimizers[0]
        self._optimizer_step.set_optimizer(optimizer)
        is_overridden = self._overrides.optimizer_step
        if is_overridden or _ClosureTracker.is_needed(optimizer):
            step = partial(self._custom_step.run, step, is_overridden, self.on_before_update)
        module = self.trainer.lightning_module
        hook_name = module._current_fx_name
        self._optimizer_step.run(step)
        if module._current_fx_name != hook_name:  # An aborted hook has not restored it.
            module._current_fx_name = hook_name

    @override
    def training_step(self, kwargs: OrderedDict) -> Any | None:
        """Runs the forward pass, checks the loss and prepares backward.

        An optimizer may evaluate its closure several times. The status of the first loss then holds for all of them.

        Args:
            kwargs: The arguments of the module's ``training_step``. Empty if this rank has no batch.

        Returns:
            The ``ClosureResult``, whose ``loss`` is for the user's hooks and whose ``closure_loss`` is the root of
            backward, or ``None`` if the batch is unguarded.

        """
        state = self.state
        if not state.is_running:
            self._raise_unsupported(_CUSTOM_TRAINING_LOOP)
        if state.backward is None and (self.is_unguarded or not self.trainer.lightning_module.automatic_optimization):
            return None
        if self._custom_step.is_running:
            self._custom_step.closures.start_closure()
        elif state.backward is not None:
            self._optimizer_step.reopen()
        if state.backward is None:
            self._enter_window()

        self._gate.prepare_forward()
        for hook in self.guard.hooks["on_before_forward"]:
            hook.on_before_forward()
        step_output, closure_result = self._parse_output(self._run_forward(kwargs))
        state.has_graph = step_output.has_graph
        step_output = self._adjust_step_output(step_output)

        if state.backward is None:
            slot = self._check_loss(step_output)
            state.backward = _BackwardPass(slot, self._ranks, [self._gate], self._optimizer_step.parameters)
        state.backward.slot.loss = closure_result.closure_loss
        state.is_in_backward = True
        if not state.skips_backward:
            closure_result.closure_loss = self._start_backward(state.backward)
        if state.missing is not None:
            closure_result.loss = None  # The loss of a dummy batch must not reach the user's hooks.
        return closure_result

    def _enter_window(self) -> None:
        """Determines the batch's position in its accumulation window."""
        trainer = self.trainer
        state = self.state
        optimizer_step = self._optimizer_step
        state.skips_backward = trainer.fit_loop._skip_backward
        optimizer_step.set_optimizer(trainer.optimizers[0])  # A callback may have replaced it.
        if self._engine_windows is not None:
            state.ends_window = self._engine_windows.start_batch()
            return
        state.ends_window = not trainer.fit_loop._should_accumulate()
        if (
            optimizer_step.accumulation.global_window.microbatch_count
            and state.batch_idx % trainer.accumulate_grad_batches == 0
        ):
            # The previous epoch has ended in mid-window, and the loop is about to clear those gradients.
            optimizer_step.reset()
            if self.guard.strict:
                self._gate._discard_gradients()

    def _run_forward(self, kwargs: OrderedDict) -> Any:
        """Returns the output of ``training_step``, or ``None`` after an exception that ``catch`` lists."""
        is_distributed = self._ranks.world_size > 1
        if is_distributed:
            self._collective_check.start_step()
        if self._exception_handler is None:
            output = self._call_training_step(kwargs)
        else:
            output = self._exception_handler.run_forward(self._call_training_step, kwargs)
        if is_distributed:
            self._collective_check.end_step()
        return output

    def _call_training_step(self, kwargs: OrderedDict) -> Any:
        """Calls the module's ``training_step``. Without a batch, this only makes the forward pass's collectives."""
        if not kwargs:
            self._collective_check.check_all_ranks_skipped()
            self._gate.skip_forward()
            return None
        output = call._call_strategy_hook(self.trainer, "training_step", *kwargs.values())
        self.trainer.strategy.post_training_step()
        return output

    def _parse_output(self, output: Any) -> tuple[_StepOutput, Any]:
        """Converts the ``output`` of ``training_step`` to the guard's view of it and the loop's ``ClosureResult``."""
        trainer = self.trainer
        # On a single device without a strategy, the loop's own error for `{"loss": None}` stays.
        if _has_no_loss(output) and (self.guard.strict or self._ranks.world_size > 1):
            output = None
        result_class = trainer.fit_loop.epoch_loop.automatic_optimization.output_result_cls
        closure_result = result_class.from_training_step_output(output, trainer.accumulate_grad_batches)
        if closure_result.closure_loss is None:
            return _StepOutput(None, has_graph=False), closure_result
        has_graph = self.state.skips_backward or _has_path_to_parameter(closure_result.closure_loss, self._is_parameter)
        # Unlike `closure_loss`, this loss is not divided by the accumulation, which can change between epochs.
        if isinstance(output, Mapping):
            return _StepOutput(output["loss"], has_graph, output.get("loss_weight")), closure_result
        return _StepOutput(output, has_graph), closure_result

    def _adjust_step_output(self, step_output: _StepOutput) -> _StepOutput:
        """Returns ``step_output`` as it is to be checked, given the batch's origin, the strategy and the hooks.

        Raises:
            InvalidLossError: If a valid loss is missing in a later evaluation of the closure.

        """
        state = self.state
        if state.missing is not None:
            step_output = step_output._replace(reason=state.missing.reason)
        elif self._exception_handler is not None and self._exception_handler.caught is not None:
            step_output = step_output._replace(reason="exception")
        if not self.guard.strict:
            loss = step_output.loss
            if self._ranks.world_size > 1:
                # `loss_weight` applies only if a strategy is set.
                step_output = _StepOutput(loss, step_output.has_graph, reason=step_output.reason)
            else:
                # No other rank waits for a gradient, so a missing or constant loss is valid, and just adds none.
                state.skips_backward = loss is None or self.trainer.fit_loop._skip_backward
                step_output = _StepOutput(torch.zeros((), device="cpu") if loss is None else loss)
        if step_output.loss is None and state.backward is not None and state.backward.slot.is_valid():
            raise self.guard.report_error(
                f"rank {self._ranks.rank} returned no loss when the optimizer evaluated its closure again,"
                " although it had one at first. Decide from the batch alone whether to return `None`."
            )
        return self.guard.adjust_step_output(step_output)

    def _check_loss(self, step_output: _StepOutput) -> Slot:
        """Returns this rank's microbatch with its status. This does not wait for the device."""
        state = self.state
        two_stages = self._two_stages
        if step_output.has_graph and not self._defers_reduction_to_second_stage(step_output.loss):
            two_stages.has_seen_graph = True
            self._collective_check.record_complete_step()
        else:
            step_output = two_stages.adjust_output_without_graph(
                step_output, self._gate, self._overrides.backward, self._collective_check.check_all_ranks_skipped
            )
        if not step_output.has_graph:
            self._collective_check.check_all_ranks_skipped()
        # Excluding invalid gradients is of use only if the window's other microbatches can still be applied.
        is_only_microbatch = (
            self._ranks.world_size == 1
            and state.ends_window
            and not self._optimizer_step.accumulation.global_window.microbatch_count
        )
        excludes = self._context.policy.strategy == "never_skip" and not is_only_microbatch
        slot = self._gate._check_loss(step_output, excludes)
        slot.accumulates = not state.ends_window
        slot.may_fail = self._exception_handler is not None or two_stages.is_detached
        # Without a strategy, the real gradient of a NaN loss is needed to recognize fully masked labels.
        slot.runs_as_it_is = state.has_graph and not self.guard.strict
        return slot

    def _defers_reduction_to_second_stage(self, loss: Tensor | None) -> bool:
        """Returns whether ``loss`` reaches a detached tensor, and otherwise only parameters that DDP ignores."""
        if not self._gate._reduces_in_hooks or not self._optimizer_step.parameters.trains_unreduced:
            return False
        return not _has_path_to_parameter(loss, self._gate.reduces) and _has_path_to_parameter(
            loss, lambda leaf: not self._is_parameter(leaf)
        )

    def _is_parameter(self, tensor: Tensor) -> bool:
        return isinstance(tensor, Parameter) or id(tensor) in map(id, self._optimizer_step.parameters.all)

    # The backward pass of automatic optimization

    def _start_backward(self, backward: _BackwardPass) -> Tensor:
        """Starts the status all-reduce if it may overlap with backward, and returns the tensor to call backward on."""
        state = self.state
        two_stages = self._two_stages
        is_first_evaluation = state.result is None
        if is_first_evaluation and two_stages.is_detached:
            two_stages.register_gradient_hooks(backward)
        scale = 1 / self.guard.get_weight_normalizer(backward.slot if is_first_evaluation else None)
        reduction = self._start_reduction(backward, backward.slot.may_fail) if self._overlaps_reduction else None
        backward.parameters.rescale(self._optimizer_step.accumulation, _GradientScales(scale, scale))
        root = backward.start(scale)
        if is_first_evaluation and (two_stages.is_detached or not two_stages.has_seen_gradients):
            two_stages.count_loss_kinds(backward.slot, reduction)
        if reduction is not None:
            for hook in self.guard.hooks["on_before_backward"]:
                hook.on_before_backward(reduction)
        return root

    def _start_reduction(self, backward: _BackwardPass, is_undecided: bool = False) -> _StatusReduction:
        """Returns the batch's status all-reduce, which the first call starts."""
        state = self.state
        if state.reduction is None:
            state.reduction = self.guard.start_status_reduction(
                backward.slot, is_undecided, backward.parameters.trains_unreduced
            )
        return state.reduction

    @override
    def should_keep_gradients(self) -> bool:
        return self._engine_windows is not None and self.guard.strict and self._engine_windows.is_in_mid_window

    @override
    def wrap_backward(self, backward: Callable[[Tensor], None]) -> Callable[[Tensor], None]:
        if self._exception_handler is None:
            return backward
        return partial(self._run_backward_with_handler, self._exception_handler, backward)

    def _run_backward_with_handler(
        self, handler: _ExceptionHandler, backward: Callable[[Tensor], None], loss: Tensor
    ) -> None:
        """Runs ``backward``, and invalidates the microbatch if it raises an exception that ``catch`` lists."""
        state = self.state
        if handler.try_backward(backward, loss, can_catch=lambda: state.is_in_backward and state.reduction is None):
            return
        assert state.backward is not None
        state.backward.slot._invalidate("exception")
        # The other ranks run these hooks.
        trainer = self.trainer
        trainer.strategy.post_backward(trainer.precision_plugin.post_backward(loss, trainer.lightning_module))

    @override
    def on_after_backward(self) -> None:
        state = self.state
        backward = state.backward
        if backward is None:
            self._manual.on_after_backward()
            return
        has_user_hook = self._overrides.after_backward
        if not (has_user_hook or self._two_stages.is_detached):
            self._finish_backward(backward)
        elif not (state.is_in_backward and self._two_stages.expects_more_gradients(backward, has_user_hook)):
            previous_scales = self._optimizer_step.accumulation.scales
            self._finish_backward(backward)
            if has_user_hook:
                scales = self._optimizer_step.accumulation.scales
                self._two_stages.rescale_late_gradients(backward.parameters, previous_scales, scales)
        if state.result is None and self._overlaps_reduction and state.reduction is not None:
            # This rank runs a second stage in the coming hooks, for which an invalid rank does not wait.
            self._log.on_before_second_stage(state.reduction.wait())

    def _finish_backward(self, backward: _BackwardPass) -> None:
        """Completes the gradient reduction, waits for the status, and closes the window if the batch ends it.

        The user's code decides when the last gradient arrives and which hooks run, so each later stage calls this. Only
        the first call after a forward pass has an effect.

        """
        state = self.state
        if not state.is_in_backward:
            return
        self._finalize_local_status(backward)
        state.is_in_backward = False
        if not state.skips_backward:
            backward.finish()

        accumulation = self._optimizer_step.accumulation
        previous_result = state.result
        result = previous_result
        if result is None:
            result = self.guard.wait_for_status(self._start_reduction(backward), self._get_local_status(backward))
            state.result = result
            accumulation.add(result.global_window, result.local_window)
            self.guard.publish_result(result)
        if state.ends_window:
            self._optimizer_step.close_window()

        if previous_result is None:
            if not self._two_stages.has_seen_gradients:
                self._two_stages.record_result(result, state.reduction if self._overlaps_reduction else None)
            self._gate._record_backward(accumulation, backward.parameters.all)
        elif result.reasons:  # A further evaluation of the closure has written the same invalid values again.
            self.guard.call_hooks("on_invalid_closure_rerun", result)

    def _finalize_local_status(self, backward: _BackwardPass) -> None:
        """Invalidates a microbatch whose backward pass has not produced the gradients that the other ranks expect."""
        two_stages = self._two_stages
        if two_stages.is_detached:
            if not two_stages.finish_detached_loss(backward.slot):
                self._collective_check.check_all_ranks_skipped()
                backward.slot._invalidate("disconnected")
            if two_stages.has_untracked_gradients(backward):
                self._raise_unsupported("`training_step` runs backward by itself, and returns a loss without a graph")
        handler = self._exception_handler
        if handler is not None and self.state.result is None and handler.detect_unused_parameters(backward):
            backward.slot._invalidate("disconnected")

    def _get_local_status(self, backward: _BackwardPass) -> _RankStatus:
        """Returns the full status of this rank's microbatch. This waits for the forward pass."""
        loss_status = backward.slot.verdict
        status = _RankStatus(
            self._ranks.dp_rank, loss_status.reason, float(loss_status.weight), float(loss_status.loss)
        )
        if status.reason is None:
            return status
        handler = self._exception_handler
        if handler is not None and handler.caught is not None:
            status = status._replace(detail=handler.caught.summary, has_partial_gradients=handler.is_from_backward)
        if self._gate._is_sharded and backward.slot.loss is None and self._gate.needs_graph():
            # This pass may have been due to reduce earlier gradients.
            status = status._replace(has_partial_gradients=True)
        if self.state.has_graph and self.guard.is_masked(backward):
            status = self.guard.add_masked_message(status)
        return status

    # The optimizer step of automatic optimization

    @override
    def on_closure_end(self, loss: Tensor | None) -> Tensor | None:
        backward = self.state.backward
        if backward is None:
            return loss
        if self._custom_step.is_running:
            self._custom_step.closures.end_closure()
        if self._overrides.after_backward:
            self._two_stages.remove_rescaling_hooks()
        if self._two_stages.is_detached and self._two_stages.may_follow_closure:
            return loss
        self._finish_backward(backward)
        self._optimizer_step.abort_if_skipped()
        if loss is None and not backward.slot.is_valid():
            # For `None`, the AMP plugin would omit the step on this rank alone.
            loss = torch.full((), math.nan, device=self._ranks.device)
        if self._custom_step.is_running or self._overrides.loop:
            return self._end_custom_closure(loss)
        return loss

    def _end_custom_closure(self, loss: Tensor | None) -> Tensor | None:
        """Returns the loss for an optimizer that a custom step or a custom loop calls."""
        state = self.state
        optimizer_step = self._optimizer_step
        self._custom_loop_calls_guard = True
        if self._checks_gradients_in_closure:
            self.on_before_update()
        if optimizer_step.phase is _StepPhase.SKIPPED and self._overrides.loop:
            optimizer_step.mark_applied()
            _zero_tensors(optimizer_step.parameters.get_gradients())
            self._raise_unsupported(
                "a custom optimization loop steps the optimizer directly, so no step can be skipped"
            )
        result = state.result
        has_unequal_losses = (
            result is not None and result.has_invalid_or_padded and result.global_window.microbatch_count > 1
        )
        if result is not None and has_unequal_losses and state.ends_window and self._custom_step.repeats_closure:
            # LBFGS decides by the loss how often it evaluates, and would do so more often on a rank with NaN.
            return _all_reduce_mean_loss(self._ranks, loss, result.local_window.weight)
        return loss

    @override
    def on_before_clipping(self) -> None:
        state = self.state
        optimizer_step = self._optimizer_step
        if state.backward is None or not (state.ends_window and optimizer_step.is_running):
            return
        self._finish_backward(state.backward)
        optimizer_step.abort_if_skipped()
        self._norms.discard(optimizer_step)
        trainer = self.trainer
        clips_by_value = trainer.gradient_clip_val and trainer.gradient_clip_algorithm == GradClipAlgorithmType.VALUE
        state.is_clipping_last = not (clips_by_value or self._overrides.clipping)
        if self.guard.spikes is not None and not state.is_clipping_last:
            self._norms.measure(optimizer_step)

    @override
    def on_before_update(self) -> None:
        backward = self.state.backward
        if backward is None:
            self._manual.on_before_update()
        elif self._optimizer_step.is_running:
            self._check_gradients(backward)
            self._optimizer_step.abort_if_skipped()

    def _check_gradients(self, backward: _BackwardPass) -> None:
        """Marks the optimizer step as approved or skipped, depending on the gradient norm."""
        state = self.state
        optimizer_step = self._optimizer_step
        self._finish_backward(backward)
        norm = self._norms.pop(optimizer_step)
        is_final = state.is_clipping_last
        state.is_clipping_last = False
        if is_final and norm is not None:  # The norm does not cover gradients that the optimizer does not hold.
            parameter_count = sum(len(group["params"]) for group in optimizer_step.optimizer.param_groups)
            is_final = type(norm) is Tensor and parameter_count == len(optimizer_step.parameters.all)
        may_differ = self._gate.votes_on_gradients or self._start_reduction(backward).wait().unreduced > 0
        optimizer_step.check_gradients(may_differ, norm, is_final)
        if optimizer_step.phase is _StepPhase.APPROVED and state.result is not None and state.result.reasons:
            self._call_invalid_loss_hooks(state.result, None)  # while the weights are still those of the forward pass

    def _finish_automatic_step(self, backward: _BackwardPass) -> None:
        """Publishes the result of the optimizer step if the batch has one, and cleans up after a skipped one."""
        state = self.state
        optimizer_step = self._optimizer_step
        state.has_reduced_status = True
        self._finish_backward(backward)
        if optimizer_step.phase is _StepPhase.AVERAGED:
            self._accept_unchecked_step(backward)
        if self._two_stages.has_hooks:
            self._two_stages.remove_hooks()
        backward.remove_hooks()

        gradient_reason = optimizer_step.gradient_reason
        is_applied = None
        if state.ends_window:
            step_result = optimizer_step.finish()
            state.loses_step = step_result.is_skipped
            is_applied = not (step_result.is_skipped or step_result.has_overflowed)
        if state.result is not None and (state.result.reasons or gradient_reason):
            self.guard.warn_invalid(state.result, gradient_reason, is_applied)
            self._call_invalid_loss_hooks(state.result, gradient_reason)
        state.backward = None

        if state.ends_window:
            self.trainer.strategy._lightning_optimizers[0].step_was_skipped = state.loses_step
        if state.loses_step:
            # The aborted rest of an overridden `optimizer_step` may be what clears the gradients. Nothing else clears
            # those of a parameter that no optimizer holds.
            _zero_tensors(backward.parameters.get_gradients() + _get_gradients(self._gate.module.parameters()))
            if self.guard.masked_losses.may_hide_overflow and (loss_scale := optimizer_step.loss_scale) is not None:
                loss_scale.skip_step(optimizer_step.optimizer, overflowed=True)
        if self._engine_windows is not None:
            state.loses_step = self._engine_windows.end_batch(state.loses_step)

    def _accept_unchecked_step(self, backward: _BackwardPass) -> None:
        """Checks the gradients after an overridden ``optimizer_step`` has used them without calling the optimizer."""
        optimizer_step = self._optimizer_step
        self._checks_gradients_in_closure = True
        self._check_gradients(backward)
        if optimizer_step.phase is _StepPhase.SKIPPED:
            self.guard.report_unsupported(
                "an overridden `optimizer_step` has applied a non-finite gradient without calling `optimizer.step`"
            )
        optimizer_step.mark_applied()
        optimizer_step.has_overflowed = False
        optimizer_step.gradient_reason = None

    # Manual optimization

    def _is_manual_step_guarded(self) -> bool:
        """Returns whether the module's calls of ``manual_backward`` and ``optimizer.step`` are protected right now."""
        is_automatic = self.trainer.lightning_module.automatic_optimization
        return self.state.backward is None and not (is_automatic or self.is_unguarded)

    @override
    def start_manual_step(self) -> None:
        if self._is_manual_step_guarded():
            self._manual.start_step()
            if not self.guard.strict:
                self._log.sync_values_immediately()  # No rank may leave such a step early.

    @override
    def manual_backward(self, loss: Tensor | None, args: tuple, kwargs: dict[str, Any]) -> bool:
        return self._is_manual_step_guarded() and self._manual.run_backward(loss, args, kwargs)

    @override
    def convert_manual_output(self, output: Any) -> Any:
        return None if self.guard.strict and _has_no_loss(output) else output

    def _finish_manual_step(self) -> None:
        """Ends a running step of manual optimization with its status all-reduce, and reports what was invalid."""
        if not self._manual.is_in_step:
            return
        self.state.has_reduced_status = True
        if (summary := self._manual.end_step()) is None:
            return
        self.state.result = summary.result
        if summary.result.reasons or summary.gradient_reason:
            self.guard.warn_invalid(summary.result, summary.gradient_reason, summary.is_applied)
            self._call_invalid_loss_hooks(summary.result, summary.gradient_reason)

    # The end of a batch

    @override
    def on_step_end(self) -> None:
        state = self.state
        if state.backward is not None:
            self._finish_automatic_step(state.backward)
        self._finish_manual_step()  # `training_step` itself may have switched between the two.
        if not state.has_reduced_status:
            has_started = self.trainer.fit_loop.epoch_loop.batch_progress.total.started != state.initial_started_count
            if has_started and self._unsupported_reason:
                self.guard.report_unsupported(f"the guard does not work with {self._unsupported_reason}")
            elif has_started:
                self.guard.report_unsupported(
                    "a custom optimization loop does not call Lightning's `_training_step`, or an overridden"
                    " `optimizer_step` does not run the closure"
                )
            self._reduce_unchecked_status()
        for hook in self.guard.hooks["on_step_end"]:
            hook.on_step_end()
        self.guard.raise_error()

    def _reduce_unchecked_status(self) -> None:
        """Makes the status all-reduce for a batch whose loss was not checked, so that the hooks' messages arrive."""
        guard = self.guard
        self.state.has_reduced_status = True
        reduction = guard.start_status_reduction(Slot(_LossStatus.from_reason(None), None))
        result = guard.wait_for_status(reduction, _RankStatus(self._ranks.dp_rank, weight=1.0))
        guard.call_hooks("on_batch_result", result)

    def _call_invalid_loss_hooks(self, result: _BatchResult, gradient_reason: str | None) -> None:
        """Calls the user's ``on_invalid_loss`` hooks, at most once per batch."""
        if self.state.has_notified:
            return
        self.state.has_notified = True
        event = _create_event(result, gradient_reason)
        batch, batch_idx = self._get_batch_and_index()
        if self.state.missing is not None:
            batch = None  # and not the dummy batch
        call._call_callback_hooks(self.trainer, "on_invalid_loss", batch, batch_idx, event)
        call._call_lightning_module_hook(self.trainer, "on_invalid_loss", batch, batch_idx, event)

    @override
    def should_step_scheduler(self, config: LRSchedulerConfig, is_scheduled: bool) -> bool:
        """A skipped step cancels a scheduler's step, or postpones it if the scheduler has a ``frequency``."""
        if config.interval != "step":
            return is_scheduled
        if config.frequency == 1:
            return is_scheduled and not self.state.loses_step
        postponed_steps = self._context.get_persistent_state("scheduler_steps", {})
        index = next(index for index, other in enumerate(self.trainer.lr_scheduler_configs) if other is config)
        step_count = postponed_steps.pop(index, 0) + is_scheduled
        is_due = step_count > 0 and not self.state.loses_step
        if step_count > is_due:
            postponed_steps[index] = step_count - is_due
        return is_due

    @override
    def on_batch_end(self) -> None:
        for hook in self.guard.hooks["on_batch_end"]:
            hook.on_batch_end()
        self.state.batch = None
        self.state.is_running = False

    # Evaluation, and the end of an epoch and of the run

    @override
    def on_evaluation_start(self) -> None:
        self._validation_check.start()

    @override
    def on_evaluation_epoch_end(self, logged: list[Tensor]) -> None:
        self._validation_check.check_validation_outputs(logged)

    @override
    def on_epoch_end(self) -> None:
        state = self.state
        guard = self.guard
        if state.is_running:  # The epoch has ended in the middle of a batch.
            if not state.has_reduced_status and state.result is None:
                self._reduce_unchecked_status()
            state.has_reduced_status = True
            self.on_batch_end()
        elif not state.has_reduced_status and _is_user_override(self.trainer.fit_loop.epoch_loop, "run", "advance"):
            guard.report_unsupported(_CUSTOM_TRAINING_LOOP)
        self._discard_backward()
        self._overrides = _Overrides.from_trainer(self.trainer)
        if guard.health.has_invalid_batch:
            guard.health.has_invalid_batch = guard.check_model()
        self._log.reduce_epoch_values()
        for hook in guard.hooks["on_epoch_end"]:
            hook.on_epoch_end()
        self.reset_parameter_cache()
        guard.raise_error()

    @override
    def on_train_end(self) -> None:
        if self._ranks.is_connected:
            self.guard.finalize()
            if self._sigterm is not None:
                self._sigterm.sync_after_last_batch()
        self.guard.raise_error()

    @override
    def reset_parameter_cache(self) -> None:
        self._gate.gradient_hooks.remove()
        self._optimizer_step.reset_parameter_cache()
        self._manual.reset_parameter_cache()

    @override
    def teardown(self) -> None:
        self._two_stages.remove_hooks()
        self._validation_check.stop()
        self._manual.teardown()
        self._norms.teardown()
        self._wrapped_model = None
        self.state.batch = None
        self._discard_backward()
        self.reset_parameter_cache()
        for hook in self.guard.hooks["teardown"]:
            hook.teardown()
        self._gate.release()

    def _discard_backward(self) -> None:
        """Removes the autograd hooks of a backward pass that an exception has interrupted."""
        if self.state.backward is not None:
            self.state.backward.remove_hooks()
        self.state.backward = None
        self.state.is_in_backward = False

    # Queries

    @property
    def is_unguarded(self) -> bool:  # type: ignore[override]
        if self.state.backward is not None:
            return False
        if self._unsupported_reason is not None or not self.trainer.training:
            return True
        return not self.state.is_running and self.trainer.lightning_module.automatic_optimization

    @property
    def has_missing_batch(self) -> bool:  # type: ignore[override]
        return self.state.missing is not None and self._get_batch_and_index()[0] is None

    @property
    def lacks_loss(self) -> bool:  # type: ignore[override]
        return self.state.result is not None and self.state.result.reason not in (None, *_NONFINITE_REASONS)

    @property
    def carries_sigterm(self) -> bool:  # type: ignore[override]
        return self._sigterm is not None and self._sigterm.has_status_reductions

    @property
    def is_validation_due(self) -> bool | None:  # type: ignore[override]
        return None if self._validation_timer is None else self._validation_timer.is_due

    @property
    def first_step_after_skips(self) -> int | None:  # type: ignore[override]
        return self.state.initial_global_step + 1 if self._context.history.stats.skipped_updates else None

    @override
    def get_logger_metrics(self) -> dict[str, Tensor]:
        return {name: torch.tensor(count) for name, count in _get_logger_metrics(self._context.history.stats).items()}

    @override
    def get_progress_bar_items(self) -> dict[str, str]:
        stats = self._context.history.stats
        counts = {"skipped": stats.skipped_updates, "reweighted": stats.reweighted_updates}
        return {name: str(count) for name, count in counts.items() if count}

    def _get_batch_and_index(self) -> tuple[Any, int]:
        """Returns the current batch and its index, also if ``training_step`` fetches its own batches."""
        fetcher = self.trainer.fit_loop._data_fetcher
        if isinstance(fetcher, _DataLoaderIterDataFetcher):
            return fetcher._batch, fetcher._batch_idx
        return self.state.batch, self.state.batch_idx if self.state.is_running else self.trainer.fit_loop.batch_idx

    def _format_location(self) -> str:
        return f"epoch {self.trainer.current_epoch}, batch {self._get_batch_and_index()[1]}"

    def _raise_unsupported(self, cause: str) -> None:
        """Raises ``InvalidLossError`` for ``cause`` if the user chose a strategy, and warns otherwise."""
        self.guard.report_unsupported(cause)
        self.guard.raise_error()

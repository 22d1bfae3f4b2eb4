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
"""The training loop of a ``Fabric`` program, from its first model on. Each backward call counts as a batch."""

import weakref
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor
from typing_extensions import override

from lightning.fabric.invalid_loss.buffer_rollback import _BufferRollback
from lightning.fabric.invalid_loss.data_errors import _UNREADABLE_REASON, _SampleErrorHook, _SampleErrorLog
from lightning.fabric.invalid_loss.dummy_batch import _shallow_copy
from lightning.fabric.invalid_loss.gates.base import GradientGate
from lightning.fabric.invalid_loss.guard import _InvalidLossGuard
from lightning.fabric.invalid_loss.history import _History
from lightning.fabric.invalid_loss.hooks import _GuardContext, _GuardHook
from lightning.fabric.invalid_loss.manual.backward_call import _BackwardCall
from lightning.fabric.invalid_loss.manual.loop import _ManualLoop
from lightning.fabric.invalid_loss.monitors import _create_event, _get_logger_metrics
from lightning.fabric.invalid_loss.optimizer_step import _OptimizerStep, _UnclippedNorms
from lightning.fabric.invalid_loss.policy import InvalidLossPolicy
from lightning.fabric.invalid_loss.status import _BatchResult, _OptimizerStepResult, _StepOutput
from lightning.fabric.invalid_loss.tensor_ops import _get_local_tensor
from lightning.fabric.invalid_loss.unsupported_modes import _UnsupportedModeCheck

# Enough for a critic that sees real and generated samples. More would keep more tensors alive.
_MAX_RECORDED_FORWARD_CALLS = 2


class _FabricBufferRollback(_BufferRollback):
    """Allows for a loop that writes buffers at any time, or calls submodules without going through the wrapper."""

    _has_run_forward = False

    @override
    def on_before_forward(self) -> None:
        if not self._is_snapshot_current:
            super().on_batch_end()
        self._has_run_forward = True
        super().on_before_forward()

    @override
    def restore_buffers(self, is_local_loss_valid: bool, has_invalid_loss: bool) -> None:
        if not is_local_loss_valid and not self._is_snapshot_current:
            self._restore_statistics(only_nonfinite=True)
        super().restore_buffers(is_local_loss_valid, has_invalid_loss)

    @override
    def on_batch_end(self) -> None:
        if not self._has_run_forward:  # No forward pass will trigger the next snapshot either.
            self._take_snapshot()
        self._has_run_forward = False
        self._is_snapshot_current = False


class _FabricSampleErrors(_SampleErrorHook):
    """Also invalidates the loss of a dummy batch, which a dataloader yields after its dataset has failed."""

    @override
    def adjust_step_output(self, step_output: _StepOutput) -> _StepOutput:
        error_log = self._get_error_log()
        if error_log and error_log.fatal_error:
            return step_output._replace(reason=_UNREADABLE_REASON)
        return step_output


@dataclass
class _ForwardCall:
    """A forward pass in training.

    Attributes:
        model: A weak proxy of Fabric's wrapper.
        inputs: The positional and the keyword arguments.
        redirected_forward: The function that replaced the model's ``forward``, if the user called another method.
        roots: For each output with a graph, a zero that leads into that graph and does not keep the output alive.
        used_indices: The indices in ``roots`` of the outputs that backward has reached.

    """

    model: Any
    inputs: tuple[tuple, dict[str, Any]]
    redirected_forward: Callable | None
    roots: list[Tensor] = field(default_factory=list)
    used_indices: set[int] = field(default_factory=set)


class _DummyForward(_GuardHook):
    """Gives a rank of a sharded model a graph when it has no loss, because the other ranks need its shards.

    It repeats the forward pass of the rank's last valid microbatch. That requires a single model, and one forward pass
    for each backward call. Otherwise it is not known what the other ranks run.

    """

    def __init__(self, context: _GuardContext) -> None:
        super().__init__(context)
        # The number of forward passes since the last backward call.
        self._forward_count = 0
        self._latest_call: _ForwardCall | None = None
        self._last_valid_call: _ForwardCall | None = None
        # Whether the last valid microbatch had exactly one forward pass.
        self._is_repeatable = True

    def run_forward(self, forward: Callable, model: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        """Calls the ``forward`` method of the wrapper ``model``, records the call, and returns its output."""
        call = self._start_call(model, args, kwargs)
        output = forward(model, *args, **kwargs)
        self._record_output(call, output)
        return output

    @torch.compiler.disable
    def _start_call(self, model: Any, args: tuple, kwargs: dict[str, Any]) -> _ForwardCall:
        self._latest_call = None  # This frees its graph.
        redirected_forward = vars(model._original_module).get("forward")
        return _ForwardCall(weakref.proxy(model), _shallow_copy((args, kwargs)), redirected_forward)

    @torch.compiler.disable
    def _record_output(self, call: _ForwardCall, output: Any) -> None:
        def record_tensor(tensor: Tensor) -> Tensor:
            if tensor.grad_fn is not None:
                tensor.register_hook(partial(_mark_output_used, call.used_indices, len(call.roots)))
                call.roots.append(_get_local_tensor(tensor).unsqueeze(0)[:0].sum().real.float())
            return tensor

        apply_to_collection(output, Tensor, record_tensor, allow_frozen=True)
        self._latest_call = call
        self._forward_count += 1

    @override
    def adjust_step_output(self, step_output: _StepOutput) -> _StepOutput:
        if step_output.loss is None and (dummy_loss := self._create_dummy_loss()) is not None:
            return step_output._replace(loss=dummy_loss, has_graph=True, reason=step_output.reason or "none")
        return step_output

    def _create_dummy_loss(self) -> Tensor | None:
        """Returns a zero with the model's graph, or ``None`` if it is not known which graph the other ranks run."""
        if not self._is_repeatable or len(self.context.get_gates()) > 1:
            return None
        valid_call = self._last_valid_call
        if not self._forward_count and valid_call is not None:
            if valid_call.redirected_forward is not None:
                valid_call.model._original_module.forward = valid_call.redirected_forward
            args, kwargs = _shallow_copy(valid_call.inputs)
            with torch.enable_grad():
                valid_call.model.forward(*args, **kwargs)
        call = self._latest_call
        if call is None or self._forward_count != 1 or (valid_call is None and len(call.roots) > 1):
            return None
        roots = call.roots
        if valid_call is not None:
            # Outputs that the loss does not use can lead to parameters for which the other ranks have no gradient.
            roots = [root for index, root in enumerate(roots) if index in valid_call.used_indices]
        return torch.stack(roots).sum() if roots else None

    def finish_backward(self, is_valid: bool) -> None:
        """Keeps the latest forward pass for repetition if this rank's loss ``is_valid``, and frees its graph."""
        call = self._latest_call
        if is_valid:
            self._is_repeatable = self._forward_count == 1
            self._last_valid_call = call if self._is_repeatable else None
        self._latest_call = None
        self._forward_count = 0
        if call is not None:
            call.roots.clear()


def _mark_output_used(used_indices: set[int], index: int, _: Tensor) -> None:
    """A tensor hook. It references no ``_ForwardCall``, which would form a cycle through the graph."""
    used_indices.add(index)


class _FabricLoop(_ManualLoop):
    """Tracks the models and optimizers that have been set up, for as long as the program keeps their wrappers.

    Args:
        fabric: The ``Fabric`` object.
        policy: The settings.
        history: The counts and the persistent state.
        error_log: The samples that this rank's dataloaders could not read.
        first_gate: The gate of the first model, which determines the ranks.

    Attributes:
        dummy_forward: Supplies a graph where a sharded model needs one. ``None`` for other models.

    """

    def __init__(
        self,
        fabric: Any,
        policy: InvalidLossPolicy,
        history: _History,
        error_log: _SampleErrorLog,
        first_gate: GradientGate,
    ) -> None:
        # The arguments of the latest forward passes, which may explain an invalid loss in the next backward call.
        self._forward_inputs: deque[Any] = deque(maxlen=_MAX_RECORDED_FORWARD_CALLS)
        self._fabric = fabric
        # The index of the backward call that messages and events refer to.
        self._call_index = -1
        self._has_new_model = False
        self._gate_references: list[weakref.ref[GradientGate]] = []
        self._step_references: list[weakref.ref[_OptimizerStep]] = []
        self._buffers: weakref.WeakKeyDictionary[GradientGate, _FabricBufferRollback] = weakref.WeakKeyDictionary()
        self._logged_metrics: dict[str, int] = {}

        context = _GuardContext(policy, True, first_gate.ranks, history, self.get_gates, self._format_location)
        guard = _InvalidLossGuard(context, lambda: [step.optimizer for step in self.get_optimizer_steps()])
        guard.get_inputs = lambda: list(self._forward_inputs)
        guard.diagnosis_advice = (
            "To find the cause, look at the batch that your loop used for that backward call. A callback's"
            " `on_invalid_loss` gets the call's index as `batch_idx`."
        )
        super().__init__(guard, self.get_optimizer_steps, _UnclippedNorms(fabric.strategy.precision))
        if policy.bad_samples:
            guard.hooks.register(_FabricSampleErrors(context, lambda: error_log))
        guard.hooks.register(_UnsupportedModeCheck(context))
        self.dummy_forward = _DummyForward(context) if first_gate._is_sharded and first_gate.needs_graph() else None

    def get_gates(self) -> list[GradientGate]:
        """Returns the gate of each model that still exists."""
        return [gate for reference in self._gate_references if (gate := reference()) is not None]

    def get_optimizer_steps(self) -> list[_OptimizerStep]:
        """Returns the step of each optimizer that still exists."""
        return [step for reference in self._step_references if (step := reference()) and step.optimizer is not None]

    def add_model(self, gate: GradientGate) -> None:
        """Tracks the model of ``gate``, without keeping it alive."""
        self._gate_references = list(map(weakref.ref, [*self.get_gates(), gate]))
        self._has_new_model = True
        self.state.has_multiple_models = len(self._gate_references) > 1

    def add_optimizer(self, optimizer_step: _OptimizerStep) -> None:
        """Tracks the optimizer of ``optimizer_step``, without keeping it alive."""
        self._step_references = list(map(weakref.ref, [*self.get_optimizer_steps(), optimizer_step]))

    def initialize_new_models(self) -> None:
        """Starts the health check and the buffer rollback if a model has been added.

        This waits for the model's first use, because the user may load weights after ``fabric.setup``.

        """
        if not self._has_new_model:
            return
        self._has_new_model = False
        health = self.guard.health
        health.start()
        for gate in self.get_gates():
            self._buffers[gate] = _FabricBufferRollback(
                self.guard.context, gate.module, health.report_failed_initialization
            )

    def on_before_forward(self, gate: GradientGate, inputs: tuple[tuple, dict[str, Any]]) -> None:
        """Called with the ``inputs`` of each forward pass of the model of ``gate``, in training and in evaluation."""
        is_grad_enabled = torch.is_grad_enabled()
        self._has_failed_backward = False
        is_training = is_grad_enabled or gate.module.training
        if is_training:
            gate._sync_until_recorded()
        self.state.gradient_syncs[gate].on_before_forward(is_grad_enabled)
        if not is_training:
            self.guard.health.reset_buffer_baseline()
            return
        self._forward_inputs.append(inputs)
        self.initialize_new_models()
        for any_gate in self.get_gates():
            self._buffers[any_gate].on_before_forward()

    @override
    def adjust_step_output(self, step_output: _StepOutput) -> _StepOutput:
        self._call_index = self.state.backward_count
        for gate in self.get_gates():
            self._buffers[gate].start_probe()
        if self.dummy_forward is not None:
            step_output = self.dummy_forward.adjust_step_output(step_output)
        return self.guard.adjust_step_output(step_output)

    @override
    def on_microbatch_end(self, call: _BackwardCall) -> None:
        self._forward_inputs.clear()
        # These act on this rank's own status, which the other ranks may learn only later.
        is_valid = call.slot.verdict.reason is None
        has_invalid_loss = not is_valid or any(result.reasons for _, result in self.state.log.results)
        for gate in self.get_gates():
            buffers = self._buffers[gate]
            buffers.restore_buffers(is_valid, has_invalid_loss)
            buffers.on_batch_end()
        if self.dummy_forward is not None:
            self.dummy_forward.finish_backward(is_valid)

    @override
    def publish_result(self, call_index: int, result: _BatchResult) -> None:
        self._call_index = call_index
        self.guard.publish_result(result)
        if result.reasons and not self.get_optimizer_steps():
            self.guard.report_error(
                "no optimizer has been set up, so Fabric cannot skip or reweight the step. Pass the optimizer to"
                " `fabric.setup` or `fabric.setup_optimizers`, and step the one that is returned."
            )
        self._log_counts(self.state.step_count)
        if result.reasons:
            self._notify_user(result, gradient_reason=None, is_applied=None)

    def report_step_result(self, result: _OptimizerStepResult) -> None:
        """Logs the counts after an optimizer step, and notifies the user if its gradient was rejected."""
        self._log_counts(self.state.step_count - 1)
        if result.gradient_reason:
            self._notify_user(None, result.gradient_reason, is_applied=not result.is_skipped)

    def _log_counts(self, step: int) -> None:
        """Sends ``invalid_loss_stats`` to the loggers if it has changed."""
        if (
            self._fabric.loggers
            and (metrics := _get_logger_metrics(self.guard.context.history.stats)) != self._logged_metrics
        ):
            self._logged_metrics = metrics
            self._fabric.log_dict(metrics, step=step)

    def _notify_user(self, result: _BatchResult | None, gradient_reason: str | None, is_applied: bool | None) -> None:
        """Warns of an invalid loss or gradient, and calls the callbacks' ``on_invalid_loss``."""
        self.guard.warn_invalid(result, gradient_reason, is_applied)
        event = _create_event(result, gradient_reason)
        self._fabric.call("on_invalid_loss", fabric=self._fabric, batch=None, batch_idx=self._call_index, event=event)

    def _format_location(self) -> str:
        return f"backward call {self._call_index}, after {self.state.step_count} optimizer steps"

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
"""Decides whether an optimizer step is applied, and aborts it without a trace if it is not."""

import math
import weakref
from collections.abc import Callable
from enum import Enum, auto
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.optim import LBFGS
from torch.utils.hooks import RemovableHandle

from lightning.fabric.invalid_loss.backward import _ParameterSet
from lightning.fabric.invalid_loss.device_transfer import _Number, _stack_on_device
from lightning.fabric.invalid_loss.grad_scaler_internals import _LossScale
from lightning.fabric.invalid_loss.guard import _InvalidLossGuard
from lightning.fabric.invalid_loss.status import _REASON_DESCRIPTIONS, _GradientAccumulation, _OptimizerStepResult
from lightning.fabric.invalid_loss.tensor_ops import (
    _compute_squared_norm,
    _get_dense_values,
    _get_optimizer_parameters,
    _square_norm,
)

_OBSERVED_STEP_COUNT = 3
_MAX_OBSERVED_COPY_BYTES = 1 << 26
_SAMPLED_ELEMENT_COUNT = 64


class _SkipOptimizerStep(BaseException):
    """Leaves ``optimizer.step`` from inside its closure, which is the only way to stop a step that has begun.

    Zeroing the gradients would not do, because momentum, weight decay and step counters still advance on zeros. This is
    not an ``Exception``, so that a user's ``except Exception`` lets it pass.

    """


class _StepPhase(Enum):
    ACCUMULATING = auto()
    """Microbatches are being added."""
    AVERAGED = auto()
    """The window allows the step, and the gradients are the weighted mean of its valid microbatches."""
    APPROVED = auto()
    """The gradient norm allows the step too."""
    SKIPPED = auto()
    """The step does not happen."""


class _OptimizerStep:
    """The coming step of one optimizer. Every rank calls the methods in their order here, and makes the same decisions.

    Args:
        guard: The guard of the run.
        index: The index of the optimizer.
        optimizer: The optimizer, which this object does not keep alive.
        precision: The precision plugin, which may have a gradient scaler.

    Attributes:
        phase: How far the decision has got.
        accumulation: The microbatches that have gone into the gradients.
        is_running: Whether :meth:`run` is executing, so that a skip can abort it.
        norm: The gradient norm before any clipping, once it is checked. Under sharding, that of an average shard.
        has_overflowed: Whether the gradients were too large for the loss scale.
        gradient_reason: Why the gradient was rejected, if it was.

    """

    def __init__(self, guard: _InvalidLossGuard, index: int, optimizer: Any, precision: Any) -> None:
        self.guard = guard
        self.index = index
        self.is_running = False
        self._precision = precision
        self._parameter_ids: list[list[int]] = []
        self._parameters: _ParameterSet | None = None
        self.set_optimizer(optimizer)
        self.reset()

    def reset(self) -> None:
        """Starts a new accumulation window."""
        self.phase = _StepPhase.ACCUMULATING
        self.accumulation = _GradientAccumulation()
        self.norm = 0.0
        self.has_overflowed = False
        self.gradient_reason: str | None = None

    def run(self, step: Callable[[], Any]) -> Any:
        """Calls ``step``, whose closure calls the next methods. Returns its output, or ``None`` if it was aborted."""
        self.is_running = True
        try:
            return step()
        except _SkipOptimizerStep:
            return None
        finally:
            self.is_running = False

    def reopen(self) -> None:
        """Called when the optimizer evaluates its closure again, so that the new gradient is checked too."""
        if self.phase is not _StepPhase.SKIPPED:
            self.phase = _StepPhase.ACCUMULATING

    def close_window(self) -> None:
        """Skips the step because of its microbatches, or makes the gradients the weighted mean of the valid ones."""
        accumulation = self.accumulation
        if self.phase is _StepPhase.ACCUMULATING:
            is_allowed = accumulation.global_window.should_apply(self.guard.policy.strategy)
            self.phase = _StepPhase.AVERAGED if is_allowed and self.guard.error is None else _StepPhase.SKIPPED
        if self.phase is not _StepPhase.SKIPPED:
            exact_scales = accumulation.get_exact_scales()
            if accumulation.scales not in (None, exact_scales):
                self.parameters.rescale(accumulation, exact_scales)

    def check_gradients(self, may_differ: bool, unclipped_norm: Tensor | None = None, is_final: bool = False) -> None:
        """Skips the step if the gradient norm is non-finite or a spike. This is the step's only device synchronization.

        The check uses the squared norm. If only that overflows, Adam's second moment would still become infinite, and
        freeze its weight for good.

        Args:
            may_differ: Whether the ranks may hold different gradients, so that the norm must be all-reduced.
            unclipped_norm: The norm before clipping. If that was infinite, clipping has left zeros.
            is_final: Whether only clipping has changed the gradient since, so that its norm need not be computed again.

        Raises:
            InvalidLossError: If a strategy is set, and offloading has lost the gradients of a backward pass.

        """
        if self.phase is not _StepPhase.AVERAGED:
            return
        guard = self.guard
        if may_differ:
            for gate, parameters in self.parameters.by_gate.items():
                if cause := gate._describe_lost_gradients(parameters):
                    guard.report_unsupported(cause)
                    guard.raise_error()

        unclipped_square = None if unclipped_norm is None else _square_norm(unclipped_norm)
        if is_final and unclipped_square is not None:
            numbers: list[_Number] = [unclipped_square]
        else:
            numbers = [_compute_squared_norm(self.parameters.get_gradients(), guard.ranks.device)]
            if unclipped_square is not None:
                numbers.append(unclipped_square.nan_to_num(0.0, math.inf))  # The user may have repaired a NaN since.
        square_count = len(numbers)
        loss_scale = self.loss_scale
        if loss_scale is not None:
            numbers += loss_scale.get_overflow_state(self.optimizer)
        values = self._read_numbers(numbers, may_differ)
        squares = values[:square_count]
        has_scaler_checked, found_inf, scale = values[square_count:] or (0, 0, 1)

        self.phase = _StepPhase.APPROVED
        self.norm = math.sqrt(squares[-1]) / (scale if unclipped_square is None and scale else 1)
        if found_inf or not math.isfinite(sum(squares)):
            # If the scaler has checked the gradients and found nothing, the loss scale is not the cause.
            self.has_overflowed = loss_scale is not None and bool(found_inf or not has_scaler_checked)
            if not self.has_overflowed:
                self._skip("nonfinite_gradient")
            elif guard.strict:
                self._skip()
        elif (
            guard.spikes is not None
            and not self.has_overflowed
            and guard.spikes.check_gradient_norm(self.index, self.norm)
        ):
            self._skip("gradient_spike")

    def _read_numbers(self, numbers: list[_Number], may_differ: bool) -> list[float]:
        """Returns ``numbers`` on the host, averaged over the ranks if they ``may_differ``."""
        ranks = self.guard.ranks
        if may_differ and ranks.world_size > 1:
            tensor = _stack_on_device(numbers, ranks.device)
            ranks.all_reduce(tensor)()
            return (tensor / ranks.world_size).tolist()
        if len(numbers) == 1 and isinstance(numbers[0], Tensor):
            return [numbers[0].item()]
        return _stack_on_device(numbers, ranks.device).tolist()

    def _skip(self, gradient_reason: str | None = None) -> None:
        self.phase = _StepPhase.SKIPPED
        self.gradient_reason = gradient_reason

    def abort_if_skipped(self) -> None:
        """Leaves :meth:`run` with an exception if the step is skipped."""
        if self.phase is _StepPhase.SKIPPED and self.is_running:
            raise _SkipOptimizerStep

    def mark_applied(self) -> None:
        """Records that the weights have changed where the guard could not prevent it. Only this cancels a skip."""
        self.phase = _StepPhase.APPROVED

    def finish(self) -> _OptimizerStepResult:
        """Cleans up after a lost step, starts the next window, and publishes and returns the result."""
        guard = self.guard
        window = self.accumulation.global_window
        is_skipped = self.phase is _StepPhase.SKIPPED
        is_lost = is_skipped or self.has_overflowed
        if is_lost:
            self._clean_up(is_skipped)
        if self.gradient_reason is not None:
            cause = _REASON_DESCRIPTIONS[self.gradient_reason]
            guard.last_cause = f"{cause}, in {guard.format_location()}"
            guard.report_invalid_value(cause)
        consecutive_skips = guard.consecutive_skips.get(self.index, 0)
        is_counted = guard.error is None and not window.is_all_padded
        if is_counted:
            consecutive_skips = consecutive_skips + 1 if is_lost else 0
        result = _OptimizerStepResult(
            self.index, window, is_skipped, self.has_overflowed, self.gradient_reason, consecutive_skips, is_counted
        )
        self.reset()
        guard.publish_step_result(result)
        return result

    def finish_locally(self) -> None:
        """Ends a step whose result only this rank knows, and so publishes nothing."""
        self._clean_up(self.phase is _StepPhase.SKIPPED)
        self.reset()

    def _clean_up(self, is_skipped: bool) -> None:
        """Tells the gates and the gradient scaler of a step that was skipped, and records an overflow as the cause."""
        guard = self.guard
        loss_scale = self.loss_scale
        if is_skipped:
            may_be_nonfinite = bool(self.gradient_reason) or self.has_overflowed or guard.may_reduce_nan
            for gate in guard.get_gates():
                gate.skip_update(self.optimizer, may_be_nonfinite)
            if loss_scale is not None:
                loss_scale.skip_step(self.optimizer, self.has_overflowed)
        if loss_scale is not None and self.has_overflowed:
            guard.last_cause = f"an overflow of the gradient, which took the loss scale to {loss_scale.get_scale():g}"

    @property
    def optimizer(self) -> Any:
        """The optimizer, or ``None`` once the user has freed it."""
        return self._optimizer_reference()

    def set_optimizer(self, optimizer: Any) -> None:
        """Replaces the optimizer."""
        self._optimizer_reference = weakref.ref(optimizer)

    @property
    def loss_scale(self) -> _LossScale | None:
        """The loss scale of the strategy, or else of the precision plugin, if there is one."""
        if self._parameters is not None:
            for gate in self._parameters.by_gate:
                if gate._loss_scale is not None:
                    return gate._loss_scale
        return _LossScale.from_precision(self._precision)

    @property
    def parameters(self) -> _ParameterSet:
        """The parameters whose gradients the step uses. They are looked up again when the parameter groups change."""
        optimizer = self._optimizer_reference()
        ids = [list(map(id, group.get("params", ()))) for group in getattr(optimizer, "param_groups", ())]
        if self._parameters is None or ids != self._parameter_ids:
            self._parameters = _ParameterSet(self.guard.get_parameters(optimizer), self.guard.get_gates())
            self._parameter_ids = ids
        return self._parameters

    def reset_parameter_cache(self) -> None:
        """Makes :attr:`parameters` look them up again."""
        self._parameters = None


class _UnclippedNorms:
    """Collects the gradient norms that Lightning's clipping computes, or measures them where the user's code may clip.

    Args:
        precision: The precision plugin, whose clipping calls :func:`_record_unclipped_norm`.

    """

    def __init__(self, precision: Any) -> None:
        self._precision = precision
        self._measured_norms: dict[int, Tensor] = {}
        self._recorded_norms: dict[int, Tensor] = {}
        precision._unclipped_norms = self._recorded_norms

    @property
    def is_empty(self) -> bool:
        """Whether no norm is stored, as in every step without clipping."""
        return not (self._recorded_norms or self._measured_norms)

    def discard(self, optimizer_step: _OptimizerStep) -> None:
        """Discards the norms of earlier gradients."""
        if self.is_empty:
            return
        self._recorded_norms.pop(_get_optimizer_key(optimizer_step.optimizer), None)
        self._measured_norms.pop(optimizer_step.index, None)

    def measure(self, optimizer_step: _OptimizerStep) -> None:
        """Computes the norm of the current gradients without their loss scale. This does not wait for the device."""
        device = optimizer_step.guard.ranks.device
        norm = _compute_squared_norm(optimizer_step.parameters.get_gradients(), device).sqrt()
        if (loss_scale := optimizer_step.loss_scale) is not None:
            norm = (
                norm
                / _stack_on_device(loss_scale.get_overflow_state(optimizer_step.optimizer)[2:], device, norm.dtype)[0]
            )
        self._measured_norms[optimizer_step.index] = norm

    def pop(self, optimizer_step: _OptimizerStep) -> Tensor | None:
        """Removes and returns the measured norm, or else the recorded one, if there is any."""
        if self.is_empty:
            return None
        recorded_norm = self._recorded_norms.pop(_get_optimizer_key(optimizer_step.optimizer), None)
        return self._measured_norms.pop(optimizer_step.index, recorded_norm)

    def teardown(self) -> None:
        """Detaches from the precision plugin."""
        vars(self._precision).pop("_unclipped_norms", None)


def _record_unclipped_norm(precision: Any, optimizer: Any, norm: Any) -> Any:
    """Stores the ``norm`` that clipping has computed, if a guard collects it, and returns it."""
    norms = getattr(precision, "_unclipped_norms", None)
    if isinstance(norms, dict) and isinstance(norm, Tensor):
        norms[_get_optimizer_key(optimizer)] = norm
    return norm


def _get_optimizer_key(optimizer: Any) -> int:
    """Returns a key that is the same for an optimizer and its wrappers."""
    return id(getattr(optimizer, "param_groups", optimizer))


class _WeightBackup:
    """Restores the weights that an optimizer such as SAM had perturbed before its closure when its step was skipped.

    The weights are copied before each step once the optimizer has been seen to perturb them. The parameters' version
    counters show that. Writing to ``.data`` leaves those unchanged, so the first steps also compare a sample of the
    values. A small model is copied in those steps too.

    """

    def __init__(self) -> None:
        self._step_count = 0
        self._has_ever_perturbed = False
        self._is_perturbed = False
        self._parameters: list[Tensor] = []
        self._versions: list[tuple[int, int]] = []
        self._samples: list[Tensor] = []
        self._sample_pairs: list[tuple[Tensor, Tensor]] = []
        self._copies: list[Tensor] | None = None

    @torch.no_grad()
    def start_step(self, optimizer: Any) -> None:
        """Records the state of the weights, and copies them if they may have to be restored."""
        self._step_count += 1
        self._parameters = list(filter(_can_back_up, _get_optimizer_parameters(optimizer)))
        self._is_perturbed = self._has_ever_perturbed
        self._sample_pairs = []
        self._record_baseline()
        is_cheap_precaution = self._is_observing and (
            sum(parameter.numel() * parameter.element_size() for parameter in self._parameters)
            <= _MAX_OBSERVED_COPY_BYTES
        )
        if self._has_ever_perturbed or is_cheap_precaution:
            self._copies = [_get_dense_values(parameter).clone() for parameter in self._parameters]

    def start_closure(self) -> None:
        """Checks whether the optimizer has changed the weights since the step began or the last closure ended."""
        if self._parameters and not self._is_perturbed:
            self._compare_with_baseline()
            self._is_perturbed |= self._is_observing and self._has_changed_samples()

    def end_closure(self) -> None:
        """Accepts what the forward pass has written, such as a renormalized embedding."""
        if self._parameters and not self._is_perturbed:
            self._record_baseline()

    @torch.no_grad()
    def end_step(self, is_skipped: bool) -> bool:
        """Restores perturbed weights after a skipped step. Returns ``False`` if there was no copy to do so."""
        if is_skipped and self._parameters:
            self._compare_with_baseline()
            self._is_perturbed |= self._has_changed_samples()
        self._has_ever_perturbed |= self._is_perturbed
        copies = self._copies
        parameters = self._parameters
        self._copies = None
        self._parameters = []
        if not (is_skipped and parameters and self._is_perturbed):
            return True
        for parameter, copy in zip(parameters, copies or ()):
            _get_dense_values(parameter).copy_(copy)
        return copies is not None

    @property
    def _is_observing(self) -> bool:
        return self._step_count <= _OBSERVED_STEP_COUNT

    def _record_baseline(self) -> None:
        self._versions = self._get_versions()
        self._samples = self._copy_samples()

    def _compare_with_baseline(self) -> None:
        """Compares the versions. The samples stay on the device until :meth:`_has_changed_samples` reads them."""
        self._is_perturbed |= self._versions != self._get_versions()
        self._sample_pairs += zip(self._samples, self._copy_samples())

    def _has_changed_samples(self) -> bool:
        return any(not torch.equal(old, new) for old, new in self._sample_pairs)

    def _get_versions(self) -> list[tuple[int, int]]:
        return [
            (parameter._version, parameter.data_ptr() if type(parameter) is torch.nn.Parameter else 0)
            for parameter in self._parameters
        ]

    def _copy_samples(self) -> list[Tensor]:
        """Returns the first elements of the first and the last parameter as bytes, so that NaN equals NaN."""
        values = [_get_dense_values(parameter.detach()) for parameter in self._parameters[:1] + self._parameters[-1:]]
        return [
            value.view(-1)[:_SAMPLED_ELEMENT_COUNT].view(torch.uint8).clone()
            for value in values
            if value.is_contiguous()
        ]


def _can_back_up(parameter: Tensor) -> bool:
    """Returns whether ``parameter`` is trainable, and has values that a plain tensor can hold."""
    if not parameter.requires_grad or is_lazy(parameter) or parameter.layout is not torch.strided:
        return False
    return type(parameter) is torch.nn.Parameter or type(_get_dense_values(parameter.detach())) is Tensor


def _may_perturb_weights(optimizer: Any) -> bool:
    """Returns ``False`` for PyTorch's own optimizers, which change no weight until their first closure returns."""
    return not getattr(type(optimizer).step, "__module__", "").startswith(("torch.optim.", "torch.distributed."))


class _ClosureTracker:
    """Runs the steps of an optimizer that may evaluate its closure several times, or change the weights before it.

    Attributes:
        evaluation_count: How often the current step has called its closure.

    """

    def __init__(self, optimizer_step: _OptimizerStep) -> None:
        self.evaluation_count = 0
        self._optimizer_step = optimizer_step
        self._backup = _WeightBackup()

    @staticmethod
    def is_needed(optimizer: Any) -> bool:
        """Returns whether ``optimizer`` may be of that kind."""
        return isinstance(optimizer, LBFGS) or _may_perturb_weights(optimizer)

    @property
    def is_line_search(self) -> bool:
        """Whether the later evaluations of a step only try out points."""
        return isinstance(self._optimizer_step.optimizer, LBFGS)

    def run_step(self, step: Callable[[], Any], is_overridden: bool = False) -> Any:
        """Calls the optimizer's ``step``, and returns its output. It ``is_overridden`` if user code wraps it."""
        optimizer_step = self._optimizer_step
        self.evaluation_count = 0
        if not (is_overridden or _may_perturb_weights(optimizer_step.optimizer)):
            return step()
        self._backup.start_step(optimizer_step.optimizer)
        try:
            return step()
        finally:
            if not self._backup.end_step(is_skipped=optimizer_step.phase is _StepPhase.SKIPPED):
                optimizer_step.mark_applied()
                optimizer_step.guard.report_unsupported(
                    "the optimizer moved the weights before its closure without having done so in earlier steps, so"
                    " this step could be neither completed nor undone"
                )

    def start_closure(self) -> None:
        """Called before each evaluation of the closure."""
        self.evaluation_count += 1
        # A line search does not move to every point that it evaluates, so only its first gradient is checked.
        if not (self.evaluation_count > 1 and self.is_line_search):
            self._optimizer_step.reopen()
        self._backup.start_closure()

    def end_closure(self) -> None:
        """Called after each evaluation of the closure."""
        self._backup.end_closure()


def _register_step_check(optimizer: Any, check: Callable[[], Any]) -> RemovableHandle | None:
    """Makes ``optimizer.step`` call ``check`` before it changes weights, even if it bypasses Lightning's wrapper.

    With a closure, ``check`` runs after each evaluation of it.

    Returns:
        The handle that removes the check, or ``None`` if ``optimizer`` takes no hooks.

    """

    def hook(_: Any, args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, dict[str, Any]] | None:
        closure = kwargs.get("closure", args[1] if len(args) > 1 else None)
        if not callable(closure):
            check()
            return None

        def checked_closure() -> Any:
            loss = closure()
            check()
            return loss

        if "closure" in kwargs:
            return args, {**kwargs, "closure": checked_closure}
        return (args[0], checked_closure, *args[2:]), kwargs

    return optimizer.register_step_pre_hook(hook) if hasattr(optimizer, "_optimizer_step_pre_hooks") else None

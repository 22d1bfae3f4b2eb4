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
"""The guard, which holds what all batches of a run share: the status all-reduce, the hooks, warnings and errors."""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor

from lightning.fabric.invalid_loss.backward import _BackwardPass
from lightning.fabric.invalid_loss.exceptions import InvalidLossError
from lightning.fabric.invalid_loss.health_check import _has_nonfinite_input, _ModelHealthCheck
from lightning.fabric.invalid_loss.hooks import _GuardContext, _HookRegistry, _LimitExceededError
from lightning.fabric.invalid_loss.monitors import _InvalidFractionMonitor, _SkipRateMonitor, _StatsCollector
from lightning.fabric.invalid_loss.spike_detection import _SpikeFilter
from lightning.fabric.invalid_loss.status import (
    _MASKED_KEY,
    _NONFINITE_INPUT_KEY,
    _NONFINITE_REASONS,
    _REASON_DESCRIPTIONS,
    Slot,
    _AccumulationWindow,
    _BatchResult,
    _OptimizerStepResult,
    _RankStatus,
    _StatusReduction,
    _StatusVector,
    _StepOutput,
)
from lightning.fabric.invalid_loss.tensor_ops import _compute_squared_norm, _get_optimizer_parameters
from lightning.fabric.utilities.rank_zero import rank_zero_warn

_WARNING_INTERVAL_SECONDS = 60
_MAX_RANKS_IN_MESSAGE = 8
_MAX_SKIPS_FOR_MASKED_LOSSES = 3
_WEIGHT_DECAY_PER_WINDOW = 0.9
_DIVERGED_RANKS_MESSAGE = (
    "the ranks no longer agree on which optimizer steps were applied. Their gradients must have differed after the"
    " all-reduce. Make the same changes to the gradients on every rank."
)


class _MaskedLossTracker:
    """Makes masked losses valid once they have cost a few optimizer steps. It is used only without a strategy.

    Fully masked labels give a NaN loss and a finite gradient. Some programs have such a batch in nearly every window.

    Attributes:
        may_hide_overflow: Whether consecutive steps are lost to non-finite losses with non-finite gradients. These may
            be masked losses whose gradient overflows at the current loss scale, which only a lower scale can show.

    """

    def __init__(self, context: _GuardContext) -> None:
        self.may_hide_overflow = False
        self._history = context.history
        # These two count the microbatches of the current accumulation window.
        self._masked_count = 0
        self._nonfinite_count = 0

    def adjust_status(self, status: _RankStatus) -> _RankStatus:
        """Returns a valid status in place of a masked one, once masked losses are accepted."""
        if (
            _MASKED_KEY in status.messages
            and self._history.persistent_state.get("masked_updates", 0) >= _MAX_SKIPS_FOR_MASKED_LOSSES
        ):
            return status._replace(reason=None, weight=1.0)
        return status

    def record_batch(self, result: _BatchResult) -> None:
        """Counts the masked and the non-finite losses of a batch."""
        self._masked_count += len(result.reasons.keys() & result.select_messages(_MASKED_KEY).values())
        self._nonfinite_count += sum(reason in _NONFINITE_REASONS for reason in result.reasons.values())

    def record_optimizer_step(self, result: _OptimizerStepResult) -> None:
        """Counts a step that was lost to masked losses alone, and warns when those become valid."""
        has_only_masked_losses = self._masked_count >= result.window.invalid_count > 0
        self.may_hide_overflow = self._nonfinite_count > self._masked_count and result.consecutive_skips > 1
        self._masked_count = 0
        self._nonfinite_count = 0
        if not has_only_masked_losses:
            return
        persistent_state = self._history.persistent_state
        persistent_state["masked_updates"] = persistent_state.get("masked_updates", 0) + 1
        if persistent_state["masked_updates"] == _MAX_SKIPS_FOR_MASKED_LOSSES:
            rank_zero_warn(
                f"{_MAX_SKIPS_FOR_MASKED_LOSSES} optimizer steps were skipped for a NaN or infinite loss whose gradient"
                " was finite, as with fully masked labels. From now on such batches count as valid, and only their NaN"
                " stays out of the logs. Set `invalid_loss_strategy='never_skip'` to leave them out of the mean."
            )


class _InvalidLossGuard:
    """Serves one training loop. Every rank makes the same calls in the same order, and gets the same results.

    Errors are not raised where they are found, because the user's code could catch them there on one rank. The guard
    stores the first one, and the loop calls :meth:`raise_error` at a point that all ranks reach.

    Args:
        context: The settings, the ranks and the models of the run.
        get_optimizers: Returns all optimizers of the run.

    Attributes:
        strict: Whether the user chose a strategy. If not, a program that trains without the guard must still train. So
            the guard then warns of an unsupported program or a dead model instead of raising, leaves an overflow to the
            gradient scaler, ignores ``loss_weight``, and comes to accept masked losses.
        hooks: The features that take part in the batches. The loop registers its own.
        error: The first error that was reported.
        deferred_error: The message of an error that waits for the error handler's decision.
        consecutive_skips: The number of consecutive lost steps, by the index of the optimizer.
        skipped_step_count: The number of steps that this rank has skipped in this run.
        last_cause: Why the latest step was lost.
        typical_weight: The largest mean weight of recent windows, or ``None`` before the first valid microbatch.
        may_reduce_nan: Whether a NaN loss can run backward with its gradient, which the strategy then reduces.
        diagnosis_advice: The sentence that tells the user how to find the cause of an invalid loss. The loop sets it.
        get_inputs: Returns the inputs of the current microbatch. The loop sets it.
        stops_early: Whether ``EarlyStopping`` is there to end the run of a dead model. The loop sets it.

    """

    def __init__(self, context: _GuardContext, get_optimizers: Callable[[], Sequence[Any]]) -> None:
        self.context = context
        self.strict = context.strict
        self.policy = context.policy
        self.ranks = context.ranks
        self.get_gates = context.get_gates
        self.format_location = context.format_location
        self._get_optimizers = get_optimizers

        self.health = _ModelHealthCheck(context)
        self.spikes = _SpikeFilter(context) if context.policy.spike_sigma is not None else None
        self.masked_losses = _MaskedLossTracker(context)
        self._strategy_advice = _SkipRateMonitor(context)
        self.hooks = _HookRegistry()
        self.hooks.register(
            _StatsCollector(context), self.health, _InvalidFractionMonitor(context), self._strategy_advice
        )
        if self.spikes is not None:
            self.hooks.register(self.spikes)

        self.error: InvalidLossError | None = None
        self.deferred_error: str | None = None
        self.consecutive_skips = context.history.consecutive_skips
        self.skipped_step_count = 0
        self.last_cause = "an earlier batch"
        self.typical_weight: float | None = None
        self.may_reduce_nan = not self.strict or context.ranks.device.type != "cpu"
        self.diagnosis_advice = "Check the batch and the model's outputs for it."
        self.get_inputs: Callable[[], Any] = tuple
        self.stops_early = False
        self._error_handler: Callable[[], None] | None = None
        self._last_warning_time: float | None = None
        self._warned_topics: set[str] = set()

    # Before and during backward

    def get_parameters(self, optimizer: Any) -> list[Tensor]:
        """Returns the parameters whose gradients ``optimizer`` uses.

        An optimizer may hold copies of the parameters, which get the model's gradients only inside its step. So one
        that holds a tensor of no model is also assigned the models' parameters that no optimizer holds.

        """
        gates = self.get_gates()
        for gate in gates:
            if gate._owns_optimizer(optimizer):
                return gate._get_parameters()
        parameters = _get_optimizer_parameters(optimizer)
        model_parameters = {id(parameter): parameter for gate in gates for parameter in gate._get_parameters()}
        if model_parameters.keys() >= set(map(id, parameters)):
            return parameters
        held_ids = {
            id(parameter)
            for other in (optimizer, *self._get_optimizers())
            for parameter in _get_optimizer_parameters(other)
        }
        return parameters + [parameter for key, parameter in model_parameters.items() if key not in held_ids]

    def adjust_step_output(self, step_output: _StepOutput) -> _StepOutput:
        """Returns ``step_output`` with the hooks' adjustments. Every loop calls this for each of its losses."""
        for hook in self.hooks["adjust_step_output"]:
            step_output = hook.adjust_step_output(step_output)
        return step_output

    def check_graph_not_needed(self) -> None:
        """Called on a rank whose loss has no graph.

        Raises:
            InvalidLossError: If a model needs a graph on every rank. The other ranks are then blocked in a collective
                of that model, so only this rank raises.

        """
        for gate in self.get_gates():
            if layer := gate.needs_graph():
                raise self.report_error(
                    f"rank {self.ranks.rank} has no loss with a graph, but {layer} needs forward and backward to run on"
                    " every rank, with their collectives. Run the model and return a `loss_weight` of 0. A NaN loss"
                    " (`loss * float('nan')`) works too, but can cost the whole optimizer step."
                )

    def get_weight_normalizer(self, slot: Slot | None = None) -> float:
        """Returns the number that loss weights are divided by before backward, so fp16 gradients keep their magnitude.

        It is a power of two, so it changes the rounding of no gradient. It is derived from earlier windows. Until a
        microbatch has been valid, this all-gathers the weight of each rank's ``slot``.

        """
        if not self.strict:
            return 1.0
        if self.typical_weight is None and slot is not None and (self.ranks.world_size > 1 or slot.verdict.has_weight):
            weights = self.ranks.all_gather_object(slot.is_valid() and slot.verdict.weight)
            self.update_typical_weight(_AccumulationWindow(len(weights), weights.count(0), sum(weights)))
        return 1.0 if self.typical_weight is None else 2.0 ** math.ceil(math.log2(self.typical_weight))

    def update_typical_weight(self, window: _AccumulationWindow) -> None:
        """Updates :attr:`typical_weight`. It rises at once, because an overflow costs a step, and decays slowly."""
        if window.weight:
            decayed_weight = _WEIGHT_DECAY_PER_WINDOW * (self.typical_weight or 0.0)
            self.typical_weight = max(window.weight / window.valid_count, decayed_weight)

    def is_masked(self, backward: _BackwardPass) -> bool:
        """Returns whether a loss is non-finite although its gradient is finite.

        Call it between ``backward.finish`` and ``backward.remove_hooks``.

        """
        # A backward pass from zero stays finite under the huge weights that give an infinite loss, so it shows nothing.
        if backward.slot.verdict.reason not in (_NONFINITE_REASONS if backward.slot.runs_as_it_is else ("nan",)):
            return False
        gradient_hooks = filter(None, [backward.unreduced_hooks, *(gate.gradient_hooks for gate in backward.gates)])
        dropped_squares = [square for hooks in gradient_hooks for square in hooks.dropped_squared_norms]
        return bool(
            _compute_squared_norm(dropped_squares or backward.parameters.get_gradients(), self.ranks.device).isfinite()
        )

    # The status all-reduce

    def get_messages(self) -> dict[str, Any]:
        """Returns the messages that the hooks have for the other ranks."""
        messages: dict[str, Any] = {}
        for hook in self.hooks["get_messages"]:
            messages.update(hook.get_messages())
        return messages

    def get_backward_messages(self) -> dict[str, Any]:
        """Returns the messages that the hooks have for the other ranks before a backward call of the user's."""
        messages: dict[str, Any] = {}
        for hook in self.hooks["get_backward_messages"]:
            messages.update(hook.get_backward_messages())
        return messages

    def add_masked_message(self, status: _RankStatus) -> _RankStatus:
        """Returns ``status`` with a message that its loss is masked."""
        return status._replace(messages={**status.messages, _MASKED_KEY: status.dp_rank})

    def add_input_message(self, status: _RankStatus) -> _RankStatus:
        """Returns ``status`` with a message for the other ranks if non-finite inputs explain its loss."""
        if (
            status.reason in _NONFINITE_REASONS
            and _MASKED_KEY not in status.messages
            and _has_nonfinite_input(self.get_inputs())
        ):
            return status._replace(messages={**status.messages, _NONFINITE_INPUT_KEY: True})
        return status

    def start_status_reduction(
        self, slot: Slot, is_undecided: bool = False, trains_unreduced: bool = False
    ) -> _StatusReduction:
        """Starts the batch's status all-reduce. With several ranks, this does not wait for the device.

        Args:
            slot: This rank's microbatch.
            is_undecided: Whether backward can still invalidate it.
            trains_unreduced: Whether this rank trains parameters whose gradients are not averaged.

        """
        ranks = self.ranks
        status = slot.verdict
        messages = self.get_messages()
        if ranks.world_size == 1:
            status.resolve()
        valid = 0 if is_undecided else status.valid
        weight = status.weight if not is_undecided and ranks.is_replica_leader else 0
        vector = _StatusVector(
            valid, weight, is_undecided, bool(messages), trains_unreduced, self.skipped_step_count % 2
        )
        return _StatusReduction(ranks, vector, messages)

    def wait_for_status(self, reduction: _StatusReduction, local_status: _RankStatus) -> _BatchResult:
        """Waits for ``reduction``. Also all-gathers ``local_status`` if any microbatch is invalid or has messages.

        Raises:
            InvalidLossError: On every rank, if the ranks have skipped different optimizer steps.

        """
        ranks = self.ranks
        if local_status.reason is not None:
            local_status = self.add_input_message(local_status)
        totals = reduction.wait()
        if totals.skip_parity not in (0, ranks.world_size):
            raise self.report_error(_DIVERGED_RANKS_MESSAGE)
        if totals.valid == ranks.world_size and not totals.has_messages:
            local_window = _AccumulationWindow(1, 0, local_status.weight)
            return _BatchResult(
                _AccumulationWindow(ranks.dp_world_size, 0, totals.weight),
                local_window=local_window,
                loss=local_status.loss,
            )
        local_status = local_status._replace(messages={**reduction.messages, **local_status.messages})
        statuses = ranks.all_gather_object(local_status)
        if self.strict:
            return _BatchResult.from_statuses(statuses, local_status, ranks.dp_world_size)
        adjust_status = self.masked_losses.adjust_status
        result = _BatchResult.from_statuses(
            list(map(adjust_status, statuses)), adjust_status(local_status), ranks.dp_world_size
        )
        self.masked_losses.record_batch(result)
        return result

    # Results

    def publish_result(self, result: _BatchResult, is_loss: bool = True, is_batch: bool = True) -> None:
        """Hands ``result`` to the hooks, and reports an error if it must end the run. Every rank must call this.

        Args:
            result: The status of all ranks.
            is_loss: Whether it belongs to one loss. The summary of a batch of manual optimization does not.
            is_batch: Whether it belongs to a whole batch. A backward call of manual optimization does not.

        """
        if result.reasons:
            self.last_cause = f"{_format_reasons(result.reasons, result.details)}, in {self.format_location()}"
            if bad_weights := {rank: reason for rank, reason in result.reasons.items() if reason == "bad_weight"}:
                cause = _format_reasons(bad_weights, result.details)
                self.report_error(f"{cause}. Return the number of samples or tokens that the loss is a mean of.")
        hook_errors = self._collect_hook_errors("on_loss_result", result) if is_loss else []
        if is_batch:
            hook_errors += self._collect_hook_errors("on_batch_result", result)
        # This check must see the buffers after their rollback. Its error comes first, because it explains the others.
        if is_loss and is_batch and self.health.is_check_due:
            self.check_model()
        for error in hook_errors:
            self._report_hook_error(error)
        if result.reasons:
            self.report_invalid_value(_format_reasons(result.reasons, result.details))

    def call_hooks(self, method_name: str, argument: Any) -> None:
        """Calls a method of all hooks with ``argument``, and then reports their errors. Every rank must call this."""
        for error in self._collect_hook_errors(method_name, argument):
            self._report_hook_error(error)

    def _collect_hook_errors(self, method_name: str, argument: Any) -> list[Exception]:
        """Calls a method of all hooks and returns their errors, so that no hook misses its collectives."""
        errors: list[Exception] = []
        for hook in self.hooks[method_name]:
            try:
                getattr(hook, method_name)(argument)
            except (InvalidLossError, _LimitExceededError) as error:
                errors.append(error.with_traceback(None))
        return errors

    def _report_hook_error(self, error: Exception) -> None:
        if isinstance(error, _LimitExceededError):
            self.report_limit_exceeded(error.cause, error.advice)
        else:
            self.report_error(str(error))

    def publish_step_result(self, result: _OptimizerStepResult) -> None:
        """Publishes the result of an optimizer step, and enforces ``max_consecutive_skips``."""
        if not self.strict:
            self.masked_losses.record_optimizer_step(result)
        self.skipped_step_count += result.is_skipped
        self.consecutive_skips[result.optimizer_index] = result.consecutive_skips
        self.update_typical_weight(result.window)
        self.call_hooks("on_optimizer_step_result", result)
        if (limit := self.policy.max_consecutive_skips) is not None and result.consecutive_skips > limit:
            self.report_limit_exceeded(
                f"{result.consecutive_skips} optimizer steps in a row were skipped, more than"
                f" `max_consecutive_skips={limit}`. The last cause was {self.last_cause}.",
                f"{self.diagnosis_advice} Or increase `max_consecutive_skips`.",
            )

    def check_model(self) -> bool:
        """Returns whether the model is dead, and reports it if so. Every rank must call this."""
        if (message := self.health.check_weights()) is None:
            return False
        if self.health.has_failed_initialization:  # No rollback can help, and no training is lost by stopping.
            self.report_error(message)
        elif self._defer_error(message):
            pass
        elif self.strict:
            self.report_error(message)
        else:
            self._warn_once(
                "dead model", f"In {self.format_location()}, {message} Lightning's callbacks do not save this model."
            )
        return True

    def finalize(self) -> None:
        """Makes the final checks. Every rank must call this after the last batch."""
        self._strategy_advice.warn_about_skip_rate()
        if self.deferred_error is not None and self._error_handler is not None:
            self._error_handler()
        self.context.history.has_ended_unhealthy = self.check_model() or self.health.is_suspect
        if self.deferred_error is not None:  # The run has ended in mid-window, where the handler does nothing.
            self.report_error(self.deferred_error)

    # Warnings and errors

    def warn_invalid(self, result: _BatchResult | None, gradient_reason: str | None, is_applied: bool | None) -> None:
        """Warns of an invalid batch or gradient, at most once a minute.

        Args:
            result: The result of the batch, unless only a gradient is concerned.
            gradient_reason: Why the gradient was rejected, if it was.
            is_applied: Whether the optimizer step was applied, or ``None`` while its window is open.

        """
        now = time.monotonic()
        last_time = self._last_warning_time
        if self.error is not None or (last_time is not None and now - last_time < _WARNING_INTERVAL_SECONDS):
            return
        self._last_warning_time = now
        if is_applied is not None:
            outcome = "applied with the valid batches only" if is_applied else "skipped"
            effect = f"The optimizer step is {outcome}"
        elif self.policy.strategy == "never_skip" and not (result and result.global_window.has_partial_gradients):
            effect = (
                "The optimizer step will be applied with the valid batches at the end of this accumulation window, or"
                " skipped if there are none"
            )
        else:
            effect = "The optimizer step that it belongs to is skipped"
        causes = [
            result and _format_reasons(result.reasons, result.details),
            _REASON_DESCRIPTIONS.get(gradient_reason or ""),
        ]
        advice = f"{self.diagnosis_advice} " if last_time is None else ""
        rank_zero_warn(
            f"Invalid loss in {self.format_location()}: {'; '.join(filter(None, causes))}. {effect}."
            f" {advice}This warning appears at most once a minute."
        )

    def report_error(self, message: str) -> InvalidLossError:
        """Stores an error with ``message`` unless there is one already, and returns the stored error."""
        return self._store_error(self.health.add_suspect_notice(message))

    def report_invalid_value(self, cause: str) -> None:
        """Reports an error for an invalid loss or gradient if the strategy is ``"raise"``."""
        if self.policy.strategy == "raise":
            self.report_error(
                f"{cause}. No weight was changed. Fix the cause, or set `invalid_loss_strategy` to 'skip_if_any' or"
                " 'never_skip' to continue training."
            )

    def report_limit_exceeded(self, cause: str, advice: str) -> None:
        """Reports that skipping has not helped. Every rank must call this. The error handler may prevent the error."""
        if not self.strict and self.stops_early and self.health.has_nonfinite_weights:
            return
        message = f"{cause} {self.health.extend_advice(advice)}"
        if not self._defer_error(message):
            self.report_error(message)

    def report_unsupported(self, cause: str) -> None:
        """Reports that the program prevents protection, as an error if :attr:`strict` and else as a warning."""
        if self.strict:
            self.report_error(
                f"`invalid_loss_strategy` cannot protect this run, because {cause}. Change that, or set"
                " `invalid_loss_strategy='off'` to train without protection."
            )
        else:
            self._warn_once(
                cause, f"From {self.format_location()} on, invalid losses are not fully handled, because {cause}."
            )

    def raise_error(self) -> None:
        """Raises the stored ``InvalidLossError``, if there is one."""
        if self.error is not None:
            raise self.error

    def _store_error(self, message: str) -> InvalidLossError:
        self.error = self.error or InvalidLossError(f"Invalid loss in {self.format_location()}: {message}")
        return self.error

    def _warn_once(self, topic: str, message: str) -> None:
        if topic not in self._warned_topics:
            self._warned_topics.add(topic)
            rank_zero_warn(message)

    # The interface for a callback that can repair the model, such as ``DivergenceRollback``

    def register_error_handler(self, handler: Callable[[], None]) -> None:
        """Gives ``handler`` the chance to repair the model before a dead model or an exceeded limit ends the run.

        The guard then keeps the error's message in :attr:`deferred_error`, and calls ``handler`` on every rank. The
        handler decides by calling :meth:`notify_rollback` or :meth:`raise_deferred_error`, at once or after the
        accumulation window. An error that is still deferred when the run ends is raised then.

        Args:
            handler: Checks the model. It replaces any earlier handler.

        """
        self._error_handler = handler

    def notify_rollback(self, persistent_state: dict[str, Any]) -> None:
        """Discards the deferred error after a rollback. Every rank must call this, between two optimizer steps.

        Args:
            persistent_state: A copy of the history's persistent state from the time of the restored weights.

        """
        self.deferred_error = None
        self.consecutive_skips.clear()
        self.call_hooks("on_rollback", persistent_state)

    def raise_deferred_error(self) -> None:
        """Called by the error handler if a rollback would not help.

        Raises:
            InvalidLossError: The deferred error, if there is one.

        """
        if self.deferred_error is not None:
            raise self._store_error(f"{self.deferred_error} `DivergenceRollback` found no damage to the weights.")

    def _defer_error(self, message: str) -> bool:
        """Hands an error to the error handler, and returns whether there is one to take it."""
        if self._error_handler is None or self.error is not None:
            return False
        self.deferred_error = self.deferred_error or message
        self._error_handler()
        return True


def _format_reasons(reasons: Mapping[int, str], details: Mapping[int, str]) -> str:
    """Returns the ``reasons`` of the first few ranks as text, each with its entry in ``details`` if it has one."""
    shown_reasons = list(reasons.items())[:_MAX_RANKS_IN_MESSAGE]
    parts = [f"rank {rank}: {name} ({details.get(rank) or _REASON_DESCRIPTIONS[name]})" for rank, name in shown_reasons]
    if omitted_count := len(reasons) - len(shown_reasons):
        parts.append(f"and {omitted_count} more ranks")
    return "; ".join(parts)

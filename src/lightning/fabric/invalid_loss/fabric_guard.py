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
"""Connects ``Fabric`` and its wrappers for models, optimizers and dataloaders to the guard."""

import gc
import logging
import os
import weakref
from collections.abc import Callable, Iterator, Sequence
from functools import wraps
from itertools import count
from typing import Any, Optional

import torch
from torch import Tensor
from torch.nn import Module

from lightning.fabric.invalid_loss.data_errors import (
    _count_unreadable_samples,
    _FetchResult,
    _format_fatal_error,
    _format_unreadable_samples,
    _SampleErrorLog,
)
from lightning.fabric.invalid_loss.dataloader import _LoaderWrapper
from lightning.fabric.invalid_loss.dummy_batch import _shallow_copy
from lightning.fabric.invalid_loss.exceptions import InvalidLossError
from lightning.fabric.invalid_loss.fabric_loop import _FabricLoop
from lightning.fabric.invalid_loss.gates.base import GradientGate
from lightning.fabric.invalid_loss.gates.lookup import _resolve_gate
from lightning.fabric.invalid_loss.history import _History
from lightning.fabric.invalid_loss.manual.loop import _filter_backward_arguments
from lightning.fabric.invalid_loss.manual.sync import _create_fabric_gradient_sync, _SyncPointType
from lightning.fabric.invalid_loss.monitors import _format_run_summary
from lightning.fabric.invalid_loss.optimizer_step import _OptimizerStep, _register_step_check
from lightning.fabric.invalid_loss.policy import _TRAINER_ONLY_OPTIONS, InvalidLossPolicy, _convert_to_policy
from lightning.fabric.invalid_loss.settings import _check_same_settings, _create_unsupported_error, _resolve_setting
from lightning.fabric.invalid_loss.status import _RankStatus
from lightning.fabric.utilities.data import sized_len
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.fabric.utilities.rank_zero import rank_zero_info

log = logging.getLogger(__name__)

_STEP_WRAPPER_REMEDY = "Step the optimizer that `fabric.setup` has returned."


def _check_fabric_options(policy: InvalidLossPolicy) -> None:
    """Raises ``MisconfigurationException`` if ``policy`` has an option that only the ``Trainer`` supports."""
    if option := policy._find_active_option(_TRAINER_ONLY_OPTIONS):
        raise MisconfigurationException(
            f"`InvalidLossPolicy({option}=...)` needs the loops of the `Trainer`. With `Fabric`, remove `{option}`, and"
            " call `fabric.backward(None)` where your loop has no loss."
        )
    if policy.bad_samples == "drop":
        raise MisconfigurationException(
            "`InvalidLossPolicy(bad_samples='drop')` needs the `Trainer`'s automatic optimization, which weights each"
            " loss by its samples. With `Fabric`, use `bad_samples='replace'`."
        )


def _wrap_entry_point(method: Callable) -> Callable:
    """Decorates a method of :class:`_FabricGuard` that the user's loop reaches, and passes it the ``_FabricLoop``.

    The wrapper raises the guard's error when the method returns. It then clears the error, because the user may catch
    it and continue.

    """

    @torch.compiler.disable
    @wraps(method)
    def wrapper(fabric_guard: "_FabricGuard", *args: Any) -> Any:
        if (loop := fabric_guard.loop) is None:
            raise MisconfigurationException(
                "`invalid_loss_strategy` is set, but no model has been set up. Pass the model to `fabric.setup` or"
                " `fabric.setup_module` before training."
            )
        try:
            loop.initialize_new_models()
            output = method(fabric_guard, loop, *args)
            loop.guard.raise_error()
            return output
        finally:
            loop.guard.error = None

    return wrapper


class _FabricGuard:
    """``Fabric._invalid_loss_guard``, which exists if a strategy other than ``"off"`` is set.

    Attributes:
        fabric: The ``Fabric`` object.
        policy: The settings.
        history: The counts and the persistent state.
        error_log: The samples that this rank's dataloaders could not read.
        loader_indices: Yields the index by which messages name each dataloader.
        summary: Logs the counts at the end.
        loop: ``None`` until the first model is set up, whose gate determines the ranks.

    """

    def __init__(self, fabric: Any, policy: InvalidLossPolicy, history: _History | None = None) -> None:
        self.fabric = fabric
        self.policy = policy
        self.history = history or _History()
        self.error_log = _SampleErrorLog(policy.bad_samples)
        self.loader_indices = count()
        self.summary = _FabricSummary(self.history, self.error_log)
        self.loop: _FabricLoop | None = None
        # The optimizers that wait for the first model, with their links.
        self._pending_optimizers: list[tuple[_OptimizerLink, Any]] = []
        self._model_keys = count()
        self._optimizer_indices = count()

    @classmethod
    def from_setting(cls, fabric: Any, setting: InvalidLossPolicy | str | None) -> Optional["_FabricGuard"]:
        """Returns the guard for ``Fabric(invalid_loss_strategy=setting)``, or ``None`` if protection is off.

        Raises:
            MisconfigurationException: If the setting is invalid, or has an option that needs the ``Trainer``.

        """
        setting = _resolve_setting(setting, _check_fabric_options)
        policy = None if setting is None else _convert_to_policy(setting)
        if policy is None or policy.strategy == "off":
            return None
        _check_fabric_options(policy)
        fabric_guard = cls(fabric, policy)
        fabric_guard.summary.register_finalizer(fabric)
        return fabric_guard

    def __getstate__(self) -> tuple:
        return self.fabric, self.policy, self.history  # A copy is linked to no model.

    def __setstate__(self, state: tuple) -> None:
        self.__init__(*state)  # type: ignore[misc]

    def link_wrappers(self, wrapper: Any | None, module: Module | None, optimizers: Sequence[Any]) -> None:
        """Links the wrappers that ``Fabric`` has created to this guard. Every rank must call this.

        Args:
            wrapper: Fabric's wrapper of the model, if a model is being set up.
            module: The model inside it, as the strategy has wrapped it.
            optimizers: Fabric's wrappers of the optimizers.

        Raises:
            MisconfigurationException: On every rank, if the model cannot be protected or the ranks' settings differ.

        """
        if self.loop is not None and self.loop.state.backward_count:
            gc.collect()  # The ranks must agree on which of the earlier models and optimizers still exist.
        for optimizer in optimizers:
            optimizer._invalid_loss_link = _OptimizerLink(self)
            self._pending_optimizers.append((optimizer._invalid_loss_link, optimizer.optimizer))
        # This variable keeps the gates alive while the optimizer steps drop their cached parameters below.
        gates = self.loop.get_gates() if self.loop else []
        for gate in gates:
            gate.gradient_hooks.remove()
        if wrapper is not None and module is not None:
            wrapper._invalid_loss_link = self._add_model(module)
        if self.loop is not None:
            pending_optimizers = self._pending_optimizers
            self._pending_optimizers = []
            for link, optimizer in pending_optimizers:
                link.optimizer_step = self._add_optimizer(self.loop, optimizer)
            for optimizer_step in self.loop.get_optimizer_steps():
                optimizer_step.reset_parameter_cache()
            self.loop.state.groups.update_groups()

    def _add_model(self, module: Module) -> "_ModelLink":
        """Creates the gate of ``module``, checks on all ranks that it is supported, and returns the model's link."""
        strategy = self.fabric.strategy
        if (gate := _resolve_gate(strategy, module, strict=True)) is None:
            raise _create_unsupported_error(self.policy, f"`{type(strategy).__name__}`")
        optimizers = [step.optimizer for step in self.loop.get_optimizer_steps()] if self.loop else []
        optimizers += [optimizer for _, optimizer in self._pending_optimizers]
        local_values = (self.policy._format(), gate.unsupported(self.policy, optimizers))
        settings, unsupported_reasons = zip(*gate.ranks.all_gather_object(local_values))
        _check_same_settings(list(settings))
        if unsupported_reason := next(filter(None, unsupported_reasons), None):
            raise _create_unsupported_error(self.policy, unsupported_reason)
        if self.loop is None:
            self.loop = _FabricLoop(self.fabric, self.policy, self.history, self.error_log, gate)
        self.loop.add_model(gate)
        self.loop.state.gradient_syncs[gate] = _create_fabric_gradient_sync(gate, next(self._model_keys))
        return _ModelLink(self.loop, gate)

    def _add_optimizer(self, loop: _FabricLoop, optimizer: Any) -> _OptimizerStep:
        """Returns the step of ``optimizer``, and registers the check for steps that bypass its wrapper."""
        step = _OptimizerStep(loop.guard, next(self._optimizer_indices), optimizer, self.fabric.strategy.precision)
        loop.add_optimizer(step)
        if (owner := next((gate for gate in loop.get_gates() if gate._owns_optimizer(optimizer)), None)) is None:
            _register_step_check(optimizer, lambda: step.is_running or self._check_raw_step(step))
        else:
            inner_optimizer = owner._get_inner_optimizer(optimizer)
            _register_step_check(inner_optimizer, lambda: step.is_running or self._reject_engine_step())
        return step

    @_wrap_entry_point
    def run_backward(self, loop: _FabricLoop, *args: Any) -> None:
        """Calls :meth:`_ManualLoop.run_backward` with ``args``."""
        loop.run_backward(*args)

    @_wrap_entry_point
    def run_step(
        self, loop: _FabricLoop, optimizer_step: _OptimizerStep, closure: Callable | None, step: Callable
    ) -> tuple[Any, bool]:
        """Runs or skips ``step``, and returns its output and whether it was skipped."""
        output, result = loop.run_step(optimizer_step, step, closure, should_check_gradients=True)
        loop.report_step_result(result)
        return output, result.is_skipped

    @_wrap_entry_point
    def report_data_error(self, loop: _FabricLoop) -> None:
        """Sends this rank's sample errors to the other ranks' next sync point, where all ranks raise."""
        status = _RankStatus(loop.guard.ranks.dp_rank, messages=loop.guard.get_backward_messages())
        loop.state.sync_ranks(_SyncPointType.DATA_ERROR, status)

    @_wrap_entry_point
    def check_model(self, loop: _FabricLoop) -> None:
        """Raises ``InvalidLossError`` if the model is dead. Every rank must call this."""
        loop.guard.check_model()

    @_wrap_entry_point
    def _check_raw_step(self, loop: _FabricLoop, optimizer_step: _OptimizerStep) -> None:
        loop.report_step_result(loop.check_raw_step(optimizer_step, _STEP_WRAPPER_REMEDY))

    @_wrap_entry_point
    def _reject_engine_step(self, loop: _FabricLoop) -> None:
        """Raises, because the engine has used the gradients by now, so they can be neither checked nor reweighted."""
        loop.guard.report_error(
            "the strategy's engine or optimizer was stepped directly, so Fabric cannot check or skip that step."
            f" {_STEP_WRAPPER_REMEDY}"
        )


def _run_fabric_backward(
    fabric: Any, loss: Tensor | None, weight: Any, module: Module | None, args: tuple, kwargs: dict[str, Any]
) -> None:
    """Passes a call of ``Fabric.backward`` to the strategy, through the guard if there is one.

    Raises:
        MisconfigurationException: If there is no guard, and ``loss`` is ``None`` or there is a ``weight``.

    """
    strategy = fabric.strategy
    fabric_guard = fabric._invalid_loss_guard
    if fabric_guard is not None:
        args, kwargs = _filter_backward_arguments(loss, args, kwargs)
        fabric_guard.run_backward(loss, weight, module, lambda root: strategy.backward(root, module, *args, **kwargs))
    elif loss is None or weight is not None:
        raise MisconfigurationException(
            "`fabric.backward(None)` and `loss_weight` need `Fabric(invalid_loss_strategy=...)` to be 'skip_if_any',"
            " 'never_skip' or 'raise'."
        )
    else:
        strategy.backward(loss, module, *args, **kwargs)


class _WrapperLink:
    """Links one of Fabric's wrappers to the guard. In a copy, such as a model for a moving average, it is ``None``."""

    def __reduce__(self) -> tuple:
        return type(None), ()


class _ModelLink(_WrapperLink):
    """``_FabricModule._invalid_loss_link``, which keeps the model's gate alive."""

    def __init__(self, loop: _FabricLoop, gate: GradientGate) -> None:
        self.loop = loop
        self._gate = gate

    @torch.compiler.disable
    def on_before_forward(self, args: tuple, kwargs: dict[str, Any]) -> None:
        """Called before each forward pass of the wrapper, with its arguments."""
        self.loop.on_before_forward(self._gate, (args, kwargs))

    def on_before_zero_grad(self) -> None:
        """Ends the windows of the groups whose parameters all belong to the model."""
        state = self.loop.state
        model_ids = set(map(id, self._gate._get_parameters()))
        groups = [group for group in state.groups.get_all() if model_ids.issuperset(map(id, group.parameters.all))]
        state.on_before_zero_grad(groups)


def _record_forward_calls(forward: Callable) -> Callable:
    """Decorates ``_FabricModule.forward``, so that a sharded model can repeat a forward pass in training."""

    @wraps(forward)
    def wrapper(model: Any, /, *args: Any, **kwargs: Any) -> Any:
        link = model._invalid_loss_link
        dummy_forward = None if link is None else link.loop.dummy_forward
        if dummy_forward is None or not (torch.is_grad_enabled() or model._original_module.training):
            return forward(model, *args, **kwargs)
        return dummy_forward.run_forward(forward, model, args, kwargs)

    return wrapper


class _OptimizerLink(_WrapperLink):
    """``_FabricOptimizer._invalid_loss_link``.

    Attributes:
        optimizer_step: The optimizer's step, which this object keeps alive. ``None`` until a model is set up.

    """

    def __init__(self, fabric_guard: _FabricGuard) -> None:
        self.optimizer_step: _OptimizerStep | None = None
        self._fabric_guard = fabric_guard

    def run_step(self, closure: Callable | None, step: Callable[..., Any]) -> tuple[Any, bool]:
        """Runs or skips ``step``, and returns its output and whether it was skipped."""
        return self._fabric_guard.run_step(self.optimizer_step, closure, step)

    def on_before_zero_grad(self) -> None:
        """Ends the windows of the optimizer's groups."""
        if self.optimizer_step is not None and (loop := self._fabric_guard.loop) is not None:
            loop.state.on_before_zero_grad(loop.state.groups.get_for_step(self.optimizer_step))


class _SampleReplacingLoader:
    """What Fabric's dataloader wrapper iterates over under ``bad_samples="replace"``, in place of the user's loader."""

    def __init__(self, fabric_guard: _FabricGuard, loader: Any) -> None:
        self._fabric_guard = fabric_guard
        self._name = f"loader {next(fabric_guard.loader_indices)}"
        self._loader = _LoaderWrapper(loader, fabric_guard.policy)
        self._dummy_batch: Any = None

    @classmethod
    def from_fabric(cls, fabric: Any, loader: Any) -> Optional["_SampleReplacingLoader"]:
        """Returns the replacement for ``loader``, or ``None`` if ``bad_samples`` is not set."""
        fabric_guard = fabric._invalid_loss_guard
        return None if fabric_guard is None or fabric_guard.policy.bad_samples is None else cls(fabric_guard, loader)

    def __iter__(self) -> Iterator[Any]:
        should_keep_batch = self._is_graph_needed()
        for batch_index, (batch, fetch_result) in enumerate(self._loader.iterate_and_annotate_errors(self._name)):
            if fetch_result.unreadable or fetch_result.fatal_error:
                self._record_errors(fetch_result)
                if fetch_result.fatal_error:
                    batch_count = sized_len(self._loader) or batch_index + 1
                    yield from self._stop_all_ranks(batch_count - batch_index)
            if should_keep_batch and torch.is_grad_enabled():
                self._dummy_batch = _shallow_copy(batch)
            yield batch

    def _is_graph_needed(self) -> bool:
        """Returns whether a model needs forward and backward to run on every rank."""
        loop = self._fabric_guard.loop
        return loop is not None and any(gate.needs_graph() for gate in loop.get_gates())

    def _record_errors(self, fetch_result: _FetchResult) -> None:
        """Records the samples of one batch that could not be read."""
        error_log = self._fabric_guard.error_log
        strategy = self._fabric_guard.fabric.strategy
        error_log.add_errors(fetch_result, self._name, getattr(strategy, "global_rank", 0))
        if torch.is_grad_enabled():  # `max_invalid_fraction` applies to training only.
            error_log.batch_fraction += len(fetch_result.unreadable) / fetch_result.requested_count
        if getattr(strategy, "world_size", 1) == 1:  # An evaluation has no sync point that would count them.
            _count_unreadable_samples(self._fabric_guard.history, error_log.unreadable)
            error_log.unreadable = []

    def _stop_all_ranks(self, remaining_batch_count: int) -> Iterator[Any]:
        """Takes this rank to the next sync point after its dataset has failed. Without gradients, there is none.

        If the other ranks wait for this one's forward pass, this yields dummy batches until that sync point.

        Raises:
            InvalidLossError: If the sync point has not raised it.

        """
        loop = self._fabric_guard.loop
        error_log = self._fabric_guard.error_log
        fatal_error = error_log.fatal_error
        try:
            if loop is not None and loop.guard.ranks.world_size > 1 and torch.is_grad_enabled():
                if not self._is_graph_needed():
                    self._fabric_guard.report_data_error()
                while remaining_batch_count and self._dummy_batch is not None and error_log.fatal_error is not None:
                    remaining_batch_count -= 1
                    yield _shallow_copy(self._dummy_batch)
        finally:
            error_log.fatal_error = None
        raise InvalidLossError(_format_fatal_error(fatal_error))


class _FabricSummary:
    """Logs the final counts.

    ``Fabric`` has no end of training, so this happens when a launched function returns, when the ``Fabric`` object is
    freed, or when the program exits.

    """

    def __init__(self, history: _History, error_log: _SampleErrorLog) -> None:
        self._history = history
        self._error_log = error_log
        self._logged_lines: list[str] = []

    def register_finalizer(self, fabric: Any) -> None:
        """Makes this process call :meth:`log_counts` when ``fabric`` is freed."""
        process_id = os.getpid()  # A forked worker may free its copy.
        weakref.finalize(fabric, lambda: self.log_counts() if os.getpid() == process_id else None)

    def log_counts(self) -> None:
        """Logs the counts if they have changed, and the replaced samples that no sync point has counted."""
        if (lines := _format_run_summary(self._history)) != self._logged_lines:
            self._logged_lines = lines
            for line in lines:
                rank_zero_info(line)
        if uncounted_samples := self._error_log.unreadable:
            self._error_log.unreadable = []
            log.warning(
                f"`invalid_loss_stats` does not include {len(uncounted_samples)} samples that this rank replaced after"
                f" the last backward call: {_format_unreadable_samples(uncounted_samples)}."
            )


def _log_summary_on_exit(launch: Callable[..., Any]) -> Callable[..., Any]:
    """Decorates the method that runs the function of ``fabric.launch``, so that the summary follows it."""

    @wraps(launch)
    def wrapper(fabric: Any, /, *args: Any, **kwargs: Any) -> Any:
        try:
            return launch(fabric, *args, **kwargs)
        finally:
            if fabric._invalid_loss_guard is not None:
                fabric._invalid_loss_guard.summary.log_counts()

    return wrapper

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
"""Detects a model that can no longer be trained, which skipping would otherwise hide."""

import gc
import math
import os
import sys
from collections.abc import Mapping
from contextlib import suppress
from typing import Any
from weakref import WeakKeyDictionary

from torch import Tensor
from torch.nn import Module, Parameter
from typing_extensions import override

from lightning.fabric.invalid_loss.buffer_rollback import _is_norm_statistic
from lightning.fabric.invalid_loss.gates.base import GradientGate
from lightning.fabric.invalid_loss.hooks import _GuardContext, _GuardHook
from lightning.fabric.invalid_loss.snapshot import _filter_plain_tensors, _split_by_budget
from lightning.fabric.invalid_loss.status import (
    _NO_CONTRIBUTION_REASONS,
    _NONFINITE_INPUT_KEY,
    _AccumulationWindow,
    _BatchResult,
    _OptimizerStepResult,
)
from lightning.fabric.invalid_loss.tensor_ops import _find_nonfinite_tensors, _NonFiniteKind
from lightning.fabric.utilities.cloud_io import get_filesystem
from lightning.fabric.utilities.rank_zero import rank_zero_warn
from lightning.fabric.utilities.types import _PATH

_WINDOWS_UNTIL_SUSPECT = 3
_BATCHES_UNTIL_DIAGNOSIS = 2
_BATCHES_UNTIL_WARNING = 100
_MAX_REPORTED_TENSORS = 8
_MAX_INPUT_DEPTH = 6
_ROLLBACK_ADVICE = "With the `DivergenceRollback` callback, the `Trainer` restores healthy weights automatically."
_LEARNING_RATE_ADVICE = "If the loss had been rising, restart with a lower learning rate or with gradient clipping."
_INITIALIZATION_ADVICE = (
    "A layer that initializes itself from its first batch is not restored if that batch is invalid. Start with a valid"
    " batch, or run a forward pass on one before training."
)


class _CheckpointLog:
    """Lists the checkpoints that hold finite weights, oldest first. Only the log of rank 0 is used.

    Finite weights can be unusable too, so a checkpoint is *verified* only by a valid loss after its save.

    """

    def __init__(self) -> None:
        self._verified_paths: list[str] = []
        self._unverified_paths: list[str] = []

    def record_save(self, path: _PATH, is_healthy: bool) -> None:
        """Replaces what is known about ``path``."""
        absolute_path = str(path) if "://" in str(path) else os.path.abspath(path)
        for paths in (self._verified_paths, self._unverified_paths):
            with suppress(ValueError):
                paths.remove(absolute_path)
        if is_healthy:
            self._unverified_paths.append(absolute_path)

    def mark_verified(self) -> None:
        """Marks all recorded checkpoints as verified."""
        self._verified_paths += self._unverified_paths
        self._unverified_paths.clear()

    def format_advice(self, requires_verification: bool) -> str:
        """Returns a sentence that names the checkpoint to resume from."""
        all_paths = self._verified_paths + self._unverified_paths
        if path := self._find_newest(self._verified_paths if requires_verification else all_paths):
            return f"The last good checkpoint is {path}."
        if path := self._find_newest(self._unverified_paths):
            return f"The last checkpoint is {path}, but no loss has been valid since it was saved."
        return "No good checkpoint is left." if all_paths else "No good checkpoint was saved."

    def _find_newest(self, paths: list[str]) -> str | None:
        # An asynchronous write of the latest checkpoint may not have created its file yet.
        latest_paths = (self._verified_paths + self._unverified_paths)[-1:]
        return next((path for path in reversed(paths) if path in latest_paths or _is_existing_path(path)), None)


class _ModelHealthCheck(_GuardHook):
    """Determines whether the model is dead or suspect.

    A model is *dead* when a trainable parameter or a norm statistic has turned NaN or +inf. Another buffer counts only
    if no rank has had a finite loss since. The check takes a pass over the weights and a collective, so it runs only
    after a batch without a valid loss, an invalid first batch, a non-finite gradient or an epoch with an invalid batch,
    and at a save and at the end of the run.

    A model is *suspect* after several accumulation windows with *unexplained* losses and no valid one. Those are
    non-finite losses that neither masked labels nor non-finite inputs account for. The run goes on, but the model
    replaces no healthy checkpoint.

    Attributes:
        is_check_due: Whether the guard must call :meth:`check_weights` after the current batch.
        is_dead: Whether the ranks have found the model dead since the last status all-reduce.
        has_nonfinite_weights: Whether the latest check has found it dead. NaN losses are then logged.
        has_failed_initialization: Whether that check has found it dead before any optimizer step.
        has_invalid_batch: Whether the epoch has had an invalid batch.

    """

    def __init__(self, context: _GuardContext) -> None:
        super().__init__(context)
        self.is_check_due = False
        self.is_dead = False
        self.has_nonfinite_weights = False
        self.has_failed_initialization = False
        self.has_invalid_batch = False
        # Unlike the log, these two are the same on every rank.
        self._has_checkpoint = False
        self._has_healthy_checkpoint = False
        self._checkpoints = _CheckpointLog()
        self._checkpoint_advice = ""
        self._suspect_paths: set[str] = set()
        self._nonfinite_at_start: WeakKeyDictionary[Module, dict[str, _NonFiniteKind]] = WeakKeyDictionary()
        # The kinds of non-finite value that the buffers held in a valid batch.
        self._allowed_nonfinite: dict[str, _NonFiniteKind] | None = None
        self._dead_names: list[str] = []
        self._unrestored_names: list[str] = []
        self._is_before_first_step = True
        self._is_initialization_check_due = False
        self._is_check_due_after_next_batch = False
        # Batches with an unexplained loss on any rank, and consecutive ones with such a loss on every rank.
        self._unexplained_batch_count = 0
        self._consecutive_unexplained_batches = 0
        # The ranks whose inputs were non-finite in the latest batch.
        self._nonfinite_input_ranks: list[int] = []
        self._step_count = 0
        # These three are keyed by the index of the optimizer.
        self._unexplained_windows: dict[int, int] = {}
        self._batch_count_at_last_step: dict[int, int] = {}
        self._last_step_and_longest_gap: dict[int, tuple[int, int]] = {}

    @property
    def is_suspect(self) -> bool:
        """Whether the weights may be unusable although they are finite. This is the same on every rank."""
        window_count = max(self._unexplained_windows.values(), default=0)
        limit = self.context.policy.max_consecutive_skips
        return window_count >= _WINDOWS_UNTIL_SUSPECT or (limit is not None and window_count > limit)

    @property
    def should_protect_checkpoints(self) -> bool:
        """Whether a save must replace no file. A run without a healthy checkpoint has nothing to protect."""
        return self.is_suspect and self._has_healthy_checkpoint

    def start(self) -> None:
        """Records which tensors are non-finite before the first batch. Call it again when the loop gains a model."""
        for gate in self.context.get_gates():
            if gate.module not in self._nonfinite_at_start:
                statistics, other_buffers = _split_buffers(gate.module)
                tensors = {**_get_weights(gate, includes_frozen=True), **statistics, **other_buffers}
                self._nonfinite_at_start[gate.module] = _find_nonfinite_tensors(tensors)
        self._allowed_nonfinite = None
        self.context.history.has_ended_unhealthy = False

    @override
    def on_rollback(self, persistent_state: dict[str, Any]) -> None:
        self.is_dead = False
        self.has_nonfinite_weights = False
        self.reset_loss_history()

    @override
    def on_epoch_end(self) -> None:
        self.reset_buffer_baseline()

    def reset_buffer_baseline(self) -> None:
        """Accepts the buffers' values in the next valid batch. Call it where user code may write results to them."""
        if not self.has_nonfinite_weights:
            self._allowed_nonfinite = None

    def report_failed_initialization(self, name: str) -> None:
        """Makes the next check treat the buffer ``name``, which this rank could not restore, as dead."""
        if name not in self._unrestored_names:
            self._unrestored_names.append(name)

    def clear_suspect_flag(self) -> None:
        """Resets :attr:`is_suspect` after a finite loss, and marks the saved checkpoints as verified."""
        self._checkpoints.mark_verified()
        self._has_healthy_checkpoint = self._has_checkpoint
        self.reset_loss_history()

    def reset_loss_history(self) -> None:
        """Discards the counts of unexplained losses, which do not apply to other weights."""
        self._unexplained_windows.clear()
        self._batch_count_at_last_step.clear()
        self._suspect_paths.clear()
        self._unexplained_batch_count = 0
        self._consecutive_unexplained_batches = 0
        self._checkpoint_advice = ""

    def check_weights(self) -> str | None:
        """Returns the message for a dead model, or ``None``. Every rank must call this."""
        self._dead_names = self.find_dead_tensors()
        self.is_dead = bool(self._dead_names)
        self.has_nonfinite_weights = self.is_dead
        self.has_failed_initialization = self.is_dead and self._is_initialization_check_due
        self.is_check_due = False
        self._is_initialization_check_due = False
        if not self.is_dead:
            return None
        if self.has_failed_initialization:
            names = self._format_dead_names()
            return f"the model is dead before its first optimizer step: {names}. {_INITIALIZATION_ADVICE}"
        return (
            f"the model is dead: {self._format_dead_names()}, and skipping batches cannot repair that."
            f" {self._format_checkpoint_advice()} {_LEARNING_RATE_ADVICE} {_ROLLBACK_ADVICE}"
        )

    def find_dead_tensors(self) -> list[str]:
        """Returns the names of the tensors that make the model dead on any rank. Every rank must call this."""
        local_names = self._find_local_dead_tensors()
        if self.context.ranks.world_size == 1 or not self.context.is_true_on_any_rank(bool(local_names)):
            return local_names
        names_by_rank = self.context.ranks.all_gather_object(local_names)
        return list(dict.fromkeys(name for names in names_by_rank for name in names))

    def extend_advice(self, advice: str) -> str:
        """Returns ``advice`` with the likely cause of the skipped steps. Every rank must call this."""
        if self.has_nonfinite_weights:
            advice = f"The model is dead: {self._format_dead_names()}. {advice}"
        if self._nonfinite_input_ranks:
            advice = f"The inputs of rank {self._nonfinite_input_ranks[0]} held NaN or infinity. {advice}"
        if self._consecutive_unexplained_batches < _BATCHES_UNTIL_DIAGNOSIS:
            return f"{advice} {_ROLLBACK_ADVICE}" if self.has_nonfinite_weights else advice
        return (
            f"No rank has had a finite loss for {self._consecutive_unexplained_batches} batches in a row, so the"
            f" weights are the likely cause. {self._format_checkpoint_advice(requires_verification=not self.is_dead)}"
            f" {_LEARNING_RATE_ADVICE} {_ROLLBACK_ADVICE} Otherwise, the data is the cause. {advice}"
        ).rstrip()

    def add_suspect_notice(self, message: str) -> str:
        """Returns an error message that also says if the model is suspect. This makes no collective."""
        if self._checkpoint_advice and not self.is_dead and self._checkpoint_advice not in message:
            return f"{message} The model may have diverged although it is finite. {self._checkpoint_advice}"
        return message

    def is_checkpoint_dead(self) -> bool:
        """Returns whether this rank's part of a checkpoint would belong to a dead model.

        Rank 0 can write a file while the others are blocked, so this communicates only for a sharded model, whose save
        begins with a collective anyway.

        """
        if self.context.is_sharded:
            return bool(self.find_dead_tensors())
        return self.context.ranks.rank == 0 and bool(self._find_local_dead_tensors())

    def record_save(self, path: _PATH, is_dead: bool) -> None:
        """Records that the current model has been saved to ``path`` or loaded from it."""
        self._checkpoints.record_save(path, is_healthy=not (is_dead or self.is_suspect))
        self._has_checkpoint = True
        self._has_healthy_checkpoint |= not self.is_suspect
        self._checkpoint_advice = ""  # It may name the file that has just been replaced.

    def register_suspect_path(self, path: str) -> bool:
        """Warns that the suspect model is saved to ``path``. Returns false if these weights are there already."""
        if path in self._suspect_paths:
            return False
        self._suspect_paths.add(path)
        rank_zero_warn(
            f"No loss has been valid for {max(self._unexplained_windows.values())} optimizer steps, so the model may"
            f" have diverged although its weights are finite. It is saved as {path}, and replaces no checkpoint. If the"
            " data was the cause, that file can be loaded as usual."
        )
        return True

    @override
    def on_loss_result(self, result: _BatchResult) -> None:
        self.is_check_due |= self._is_check_due_after_next_batch
        self._is_check_due_after_next_batch = False
        self.is_dead = False
        if not result.reasons:
            self._is_before_first_step = False
            self._consecutive_unexplained_batches = 0
            self._nonfinite_input_ranks = []
            if self._allowed_nonfinite is None:
                self._allowed_nonfinite = self._find_nonfinite_buffers()
            return
        self.has_invalid_batch = True
        self._nonfinite_input_ranks = list(result.select_messages(_NONFINITE_INPUT_KEY))
        self._is_initialization_check_due |= self._is_before_first_step
        has_only_finite_losses = all(reason in _NO_CONTRIBUTION_REASONS for reason in result.reasons.values())
        has_usable_loss = result.global_window.valid_count or has_only_finite_losses
        self.is_check_due |= self._is_before_first_step or not has_usable_loss
        self._unexplained_batch_count += bool(result.get_unexplained_ranks())
        if result.is_unexplained_on_all_ranks():
            self._consecutive_unexplained_batches += 1
        else:
            self._consecutive_unexplained_batches = 0
        if self._consecutive_unexplained_batches == _BATCHES_UNTIL_WARNING:
            rank_zero_warn(f"In {self.context.format_location()}: {self.extend_advice('')}")

    @override
    def on_optimizer_step_result(self, result: _OptimizerStepResult) -> None:
        # The check waits for the next status all-reduce, which shows that all ranks have seen the same gradient. A
        # single overflow is how a scaler finds its scale.
        is_nonfinite = result.gradient_reason == "nonfinite_gradient"
        self._is_check_due_after_next_batch |= is_nonfinite or (result.has_overflowed and result.consecutive_skips > 1)
        self.record_window(result.optimizer_index, result.window, result.is_skipped)

    def record_window(self, index: int, window: _AccumulationWindow, is_skipped: bool) -> None:
        """Updates :attr:`is_suspect` for an accumulation ``window`` of the optimizer ``index`` that has ended."""
        has_valid_loss = window.valid_count > 0
        if has_valid_loss and not is_skipped:
            self._is_before_first_step = False
        self._count_unexplained_windows(index, window)
        if has_valid_loss and not self._unexplained_windows:
            # A finite loss can show that the non-finite buffer was not the cause.
            self._is_check_due_after_next_batch |= self.has_nonfinite_weights and self._unexplained_batch_count > 0
            self.clear_suspect_flag()
        elif self.is_suspect:
            self._checkpoint_advice = self._format_checkpoint_advice()

    def _count_unexplained_windows(self, index: int, window: _AccumulationWindow) -> None:
        has_unexplained_loss = self._unexplained_batch_count > self._batch_count_at_last_step.get(index, 0)
        self._batch_count_at_last_step[index] = self._unexplained_batch_count
        if window.valid_count:
            self._unexplained_windows.pop(index, None)
        elif window.invalid_count and has_unexplained_loss:
            self._unexplained_windows[index] = self._unexplained_windows.get(index, 0) + 1

        self._step_count += 1
        last_step, longest_gap = self._last_step_and_longest_gap.get(index, (0, 0))
        self._last_step_and_longest_gap[index] = self._step_count, max(longest_gap, self._step_count - last_step)
        for other_index in list(self._unexplained_windows):
            last_step, longest_gap = self._last_step_and_longest_gap[other_index]
            if self._step_count - last_step > longest_gap:  # That optimizer is no longer used.
                del self._unexplained_windows[other_index]

    def _format_checkpoint_advice(self, requires_verification: bool = False) -> str:
        """Returns rank 0's sentence about the last good checkpoint. Every rank must call this."""
        ranks = self.context.ranks
        advice = self._checkpoints.format_advice(requires_verification or self.is_suspect) if ranks.rank == 0 else ""
        return ranks.all_gather_object(advice)[0]

    def _format_dead_names(self) -> str:
        first_name, *other_names = [f"`{name}`" for name in self._dead_names[:_MAX_REPORTED_TENSORS]]
        if (omitted_count := len(self._dead_names) - _MAX_REPORTED_TENSORS) > 0:
            other_names.append(f"and {omitted_count} more")
        suffix = f" (also {', '.join(other_names)})" if other_names else ""
        return f"{first_name} is no longer finite{suffix}"

    def _find_local_dead_tensors(self) -> list[str]:
        names = self._scan_models()
        if names and len(self.context.get_gates()) > 1:
            gc.collect()  # The tensors may belong to a model that the program has dropped.
            names = self._scan_models()
        return [*self._unrestored_names, *names]

    def _scan_models(self) -> list[str]:
        """Returns the names of this rank's tensors that have turned NaN or +inf, and that training depends on."""
        includes_buffers = (
            self._allowed_nonfinite is not None and self._consecutive_unexplained_batches >= _BATCHES_UNTIL_DIAGNOSIS
        )
        tensors = {}
        allowed = dict(self._allowed_nonfinite or {})
        for index, gate in enumerate(self.context.get_gates()):
            statistics, other_buffers = _split_buffers(gate.module)
            weights = _get_weights(gate, includes_frozen=self._is_initialization_check_due)
            for name, tensor in {**weights, **statistics, **(other_buffers if includes_buffers else {})}.items():
                tensors[_format_tensor_name(name, index)] = tensor
            for name, kind in self._nonfinite_at_start.get(gate.module, {}).items():
                allowed.setdefault(_format_tensor_name(name, index), kind)
        return [
            name
            for name, kind in _find_nonfinite_tensors(tensors).items()
            if kind > max(_NonFiniteKind.MINUS_INFINITY, allowed.get(name, _NonFiniteKind.NONE))
        ]

    def _find_nonfinite_buffers(self) -> dict[str, _NonFiniteKind]:
        return _find_nonfinite_tensors({
            _format_tensor_name(name, index): buffer
            for index, gate in enumerate(self.context.get_gates())
            for name, buffer in _split_buffers(gate.module)[1].items()
        })


def _has_nonfinite_input(inputs: Any, depth: int = 0) -> bool:
    """Returns whether a batch holds NaN or infinity. This waits for the device, so call it only after an invalid loss.

    It searches collections and the attributes of other objects. It ignores a tensor with a graph, a model's output.

    """
    if isinstance(inputs, Tensor):
        return inputs.grad_fn is None and bool(_find_nonfinite_tensors({"input": inputs}))
    if (numpy := sys.modules.get("numpy")) is not None and isinstance(inputs, (numpy.ndarray, numpy.generic)):
        return numpy.issubdtype(inputs.dtype, numpy.inexact) and not numpy.isfinite(inputs).all()
    if isinstance(inputs, float):
        return not math.isfinite(inputs)
    if depth >= _MAX_INPUT_DEPTH or isinstance(inputs, (Module, type)):
        return False
    if isinstance(inputs, (list, tuple)):
        children = list(inputs)
    elif isinstance(inputs, Mapping):
        children = list(inputs.values())
    else:
        children = list(getattr(inputs, "__dict__", {}).values())
    return any(_has_nonfinite_input(child, depth + 1) for child in children)


def _is_existing_path(path: _PATH) -> bool:
    """Returns whether ``path`` exists. Unreachable storage gives false, so that it hides no other error."""
    with suppress(Exception):
        return get_filesystem(path).exists(str(path))
    return False


def _format_tensor_name(name: str, model_index: int) -> str:
    return f"{name} (in model {model_index})" if model_index else name


def _get_weights(gate: GradientGate, includes_frozen: bool) -> dict[str, Tensor]:
    weights = gate._get_named_weights()
    return {
        name: weight
        for name, weight in weights.items()
        if weight.requires_grad or (includes_frozen and type(weight) is Parameter)
    }


def _split_buffers(model: Module) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """Returns the norm statistics and the other buffers, by name. Buffers beyond the snapshot budget are left out."""
    large_ids = set(map(id, _split_by_budget(_filter_plain_tensors(model.buffers()))[1]))
    statistics = {}
    other_buffers = {}
    for prefix, layer in model.named_modules():
        for name, buffer in layer.named_buffers(prefix, recurse=False):
            if _is_norm_statistic(layer, name.rpartition(".")[2]):
                statistics[name] = buffer
            elif id(buffer) not in large_ids:
                other_buffers[name] = buffer
    return statistics, other_buffers

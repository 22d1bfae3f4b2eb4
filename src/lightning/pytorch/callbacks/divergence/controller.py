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
"""Decides when to check the model, when to take a snapshot, and when to roll back."""

import math
from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from torch import Tensor

import lightning.pytorch as pl
from lightning.fabric.invalid_loss.guard import _InvalidLossGuard
from lightning.pytorch.callbacks.divergence.adapters import (
    _create_strategy_adapter,
    _StrategyAdapter,
    _TrainingProgress,
)
from lightning.pytorch.callbacks.divergence.checkpoints import _save_healthy_checkpoint
from lightning.pytorch.callbacks.divergence.comparison import (
    _ComparisonError,
    _find_smallest_loss_increase,
    _LossIncrease,
    _RetainedBatch,
)
from lightning.pytorch.callbacks.divergence.learning_rate import _find_lr_independent_optimizer, _LearningRateManager
from lightning.pytorch.callbacks.divergence.monitors import _LossMonitor, _read_mean_losses, _UpdateMonitor
from lightning.pytorch.callbacks.divergence.snapshot import _FinitenessReport, _TrainingSnapshot, _TrainingState
from lightning.pytorch.utilities.exceptions import InvalidLossError, MisconfigurationException, SIGTERMException
from lightning.pytorch.utilities.rank_zero import rank_zero_warn

# An increase by half of the margin is divergence too, if this many consecutive periodic checks find it.
_MAX_HALF_MARGIN_CHECKS = 3
_MULTI_OPTIMIZER_MARGIN_MULTIPLIER = 40  # Adversarial optimizers are meant to increase each other's loss.
_WARM_RESTART_MARGIN_MULTIPLIER = 4  # A warm restart is meant to undo some of the training.
_MIN_EARLY_SNAPSHOT_STEP = 16
# A frozen weight that changes must enter the first snapshot early, so the parameters are scanned after these steps.
_PARAMETER_SCAN_STEPS = (1, 2, 4, 8, 16, 32)


class _RollbackSettings(Protocol):
    """The callback's arguments, and its state that checkpoints hold."""

    every_n_steps: int
    max_rollbacks: int
    lr_factor: float
    lr_scale: float
    _first_loss: float | None


@dataclass
class _RollbackTarget:
    """The bookkeeping for the older snapshot, which a rollback restores.

    Attributes:
        finiteness: The non-finite values in its tensors. This is ``None`` before the first snapshot.
        rollback_count: The number of rollbacks to it that count towards ``max_rollbacks``.
        last_counted_step: The number of attempted steps at the latest of those rollbacks.
        lost_steps: The number of optimizer steps that all rollbacks to it have undone.
        is_saved: Whether it has been written to a checkpoint.

    """

    finiteness: _FinitenessReport | None = None
    rollback_count: int = 0
    last_counted_step: int = 0
    lost_steps: int = 0
    is_saved: bool = False


class _MonitorState(NamedTuple):
    """What a rollback restores in the guard and in the monitors."""

    guard_state: dict[str, Any]
    loss_monitor: _LossMonitor
    max_update_norm: float


def _create_validated_adapter(settings: _RollbackSettings, trainer: "pl.Trainer") -> _StrategyAdapter:
    """Returns the adapter for the strategy of ``trainer``. Every rank must call this.

    Raises:
        MisconfigurationException: On every rank, if any has state that cannot be restored or ignores ``lr_factor``.

    """
    adapter = _create_strategy_adapter(trainer)
    reason: str | None = f"`{type(trainer.strategy).__name__}`. Use a single device, DDP, FSDP or DeepSpeed"
    if adapter is not None:
        reason = adapter.get_unsupported_reason()
        if reason is None and settings.lr_factor != 1:
            optimizer_description = _find_lr_independent_optimizer(_TrainingState(adapter).get_optimizers())
            if optimizer_description is not None:
                reason = f"`lr_factor={settings.lr_factor}` and {optimizer_description}. Set `lr_factor=1`"
        reason = adapter.gather_first_nonempty(reason)
        if reason is None:
            return adapter
    raise MisconfigurationException(f"`DivergenceRollback` does not support {reason}, or remove the callback.")


class _RollbackController:
    """Implements the callback for one ``fit``. Every decision follows from counts and losses that all ranks share.

    A *check* examines the losses and the weights, and rolls back if they have diverged. A *periodic* check follows from
    ``every_n_steps``, and is the only kind that takes a snapshot.

    After a symptom, a check compares the model's loss with the snapshots' in units of the *margin*, which is the result
    of ``_compute_loss_margin`` times the multipliers above:

    - An increase above the whole margin is divergence.
    - An increase above half of it is divergence after ``_MAX_HALF_MARGIN_CHECKS`` consecutive periodic checks.
    - An increase above ``_SUSPECT_MARGIN_FRACTION`` of it makes the model suspect. No snapshot is taken then, and every
      periodic check repeats the comparison.

    """

    def __init__(self, settings: _RollbackSettings, trainer: "pl.Trainer") -> None:
        self._settings = settings
        self._trainer = trainer
        self._adapter = _create_validated_adapter(settings, trainer)
        self._state = _TrainingState(self._adapter)
        self._progress = _TrainingProgress(self._adapter)
        self._first_step = self._progress.attempted_steps
        self._guard: _InvalidLossGuard | None = None
        self._is_sigterm_synchronized = False  # Whether `SIGTERM` stops all ranks after the same batch.
        self._lr_manager = _LearningRateManager(self._adapter)
        self._lr_manager.set_scale(settings.lr_scale)

        # The rollback target, and then at most one snapshot that later steps have yet to confirm.
        self._snapshots: list[_TrainingSnapshot] = []
        self._target = _RollbackTarget()
        self._last_restore_batch: int | None = None
        self._should_undo_window = False

        self._is_checking = False
        self._last_periodic_check_step = self._first_step
        self._is_suspect = False
        self._half_margin_check_count = 0
        self._loss_monitor = _LossMonitor(settings._first_loss, self._get_margin_multiplier())
        self._update_monitor = _UpdateMonitor(self._state)
        self._pending_losses: list[list[Tensor]] = []  # One entry for each batch since the last check.
        self._backward_losses: list[Tensor] = []
        self._last_loss_batch = 0

        self._latest_batch: _RetainedBatch | None = None
        self._earlier_batches: deque[_RetainedBatch] = deque(maxlen=2)
        self._last_retention_step = self._first_step
        self._seen_batch_count = 0

        self._is_checkpointing_used = bool(trainer.checkpoint_callbacks)
        # The batch count at a save whose weights have not computed a checked loss yet.
        self._unverified_save_batch: int | None = None

    def on_epoch_start(self) -> None:
        """Registers with the guard. Takes the first snapshot, or starts over if the program has reset the weights."""
        self._is_sigterm_synchronized = self._trainer._training_guard.carries_sigterm
        self._guard = self._trainer._training_guard.guard
        if self._guard is not None:
            self._guard.register_error_handler(self._handle_guard_error)
        self._progress.register_step_hooks()
        self._adapter.expose_shards()
        if not self._snapshots or any(self._adapter.all_gather(self._update_monitor.has_weight_reset())):
            self._reset_snapshots()

    def on_batch_start(self, batch: Any, batch_idx: int) -> None:
        """Retains ``batch`` for a rerun. One batch in each half of ``every_n_steps`` is retained for longer."""
        self._latest_batch = _RetainedBatch(batch, batch_idx, self._seen_batch_count)
        self._backward_losses = []
        if self._progress.attempted_steps - self._last_retention_step >= self._settings.every_n_steps / 2:
            self._earlier_batches.appendleft(self._latest_batch)
            self._last_retention_step = self._progress.attempted_steps

    def on_before_backward(self, loss: Tensor) -> None:
        """Records the ``loss`` of a ``manual_backward`` call."""
        if self._latest_batch is not None and not self._adapter.module.automatic_optimization:
            self._backward_losses.append(self._adapter.unscale_loss(loss.detach().float().mean()))
            self._latest_batch.backward_count = len(self._backward_losses)

    def on_before_optimizer_step(self) -> None:
        """Adds newly unfrozen weights to the snapshots before their first update."""
        if self._snapshots and self._state.prepare_optimizer_step():
            for snapshot in self._snapshots:
                snapshot.add_unfrozen_weights()

    def on_batch_end(self, outputs: Any) -> None:
        """Records the batch's losses, and runs a check if one is due."""
        self._update_progress()
        self._record_losses(outputs)
        self._lr_manager.set_scale(self._settings.lr_scale)
        self._lr_manager.update_peak_lr()

        steps = self._progress.attempted_steps
        if self._progress.is_at_step_boundary and steps - self._first_step in _PARAMETER_SCAN_STEPS:
            self._scan_parameters()
        interval = self._settings.every_n_steps
        # Without early snapshots, a rollback to untrained weights could replace a good checkpoint.
        is_early_snapshot_due = steps >= _MIN_EARLY_SNAPSHOT_STEP and steps in (interval // 4, interval // 2)
        has_interval_elapsed = steps - self._last_periodic_check_step >= interval
        is_periodic = has_interval_elapsed or is_early_snapshot_due
        if self._progress.is_at_step_boundary and (is_periodic or self._has_deferred_error):
            if has_interval_elapsed:
                self._last_periodic_check_step = steps
            self._run_check(is_periodic)
        elif self._has_batch_after_save:
            self._run_check()

    def check_new_batches(self) -> None:
        """Runs a check if a batch has ended since the last one. Every rank must call this."""
        if self._snapshots and (self._update_progress() or self._pending_losses):
            self._run_check()

    def check_before_save(self, can_run_collectives: bool) -> bool:
        """Checks the weights that are about to be saved, and returns whether they may overwrite a checkpoint.

        Inside a batch, or without ``can_run_collectives``, this only makes a local check, which cannot roll back.

        """
        if self._is_checking or self._target.finiteness is None:
            return True
        self._is_checkpointing_used = True
        is_healthy = True
        if self._snapshots and can_run_collectives and not self._progress.is_in_batch:
            self.check_new_batches()
        else:
            is_healthy = self._is_locally_healthy()
        if can_run_collectives and self._unverified_save_batch is None:
            self._unverified_save_batch = self._progress.batch_count
        return is_healthy

    def on_exception(self, exception: BaseException) -> None:
        """Runs a last check after ``SIGTERM``, the only ``exception`` that all ranks are known to raise together."""
        is_graceful_stop = isinstance(exception, SIGTERMException) and not self._progress.is_in_batch
        if is_graceful_stop and (self._trainer.world_size == 1 or self._is_sigterm_synchronized):
            with suppress(InvalidLossError):  # The run ends anyway, with the snapshot's weights.
                self.check_new_batches()

    def teardown(self) -> None:
        """Frees the snapshots and batches, and removes the optimizer hooks. :meth:`check_before_save` still works."""
        self._snapshots = []
        self._latest_batch = None
        self._earlier_batches.clear()
        self._lr_manager.set_scale(1.0)
        self._progress.remove_step_hooks()

    @property
    def _has_batch_after_save(self) -> bool:
        """Whether a batch has ended since an unverified save, so that its loss can verify the saved weights."""
        return self._unverified_save_batch is not None and self._unverified_save_batch < self._progress.batch_count

    @property
    def _has_deferred_error(self) -> bool:
        """Whether the guard has an error that waits for a check. This is the same on all ranks."""
        return self._guard is not None and self._guard.deferred_error is not None

    def _update_progress(self) -> bool:
        """Returns whether a batch has ended since the last call. An earlier callback may save before our hook runs."""
        has_new_batch = self._progress.update_counts()
        if has_new_batch and self._progress.is_at_step_boundary:
            if self._should_undo_window:
                self._restore_target()
            else:
                self._update_monitor.record_update()
        return has_new_batch

    def _record_losses(self, outputs: Any) -> None:
        """Keeps the batch's losses on the device until the next check."""
        losses = self._backward_losses
        self._backward_losses = []
        loss = outputs.get("loss") if isinstance(outputs, Mapping) else outputs
        if self._adapter.module.automatic_optimization and isinstance(loss, Tensor):
            losses = [loss.detach() * self._trainer.accumulate_grad_batches]  # The loop has divided it by this.
        if self._last_restore_batch != self._progress.batch_count:  # Otherwise they come from discarded weights.
            self._pending_losses.append(losses)
        self._seen_batch_count += 1
        self._last_loss_batch = self._progress.batch_count

    def _handle_guard_error(self) -> None:
        """Checks the model for the guard's deferred error, unless a batch or an accumulation window is still open."""
        if self._snapshots and not self._trainer._training_guard.state.is_running and not self._is_checking:
            self._update_progress()
            if self._progress.is_at_step_boundary and self._has_deferred_error:
                self._run_check()

    def _run_check(self, is_periodic: bool = False) -> None:
        """Runs :meth:`_check_model`, whose own saves start no nested check. Every rank must call this."""
        self._is_checking = True
        try:
            self._check_model(is_periodic)
        finally:
            self._is_checking = False
        if self._has_batch_after_save:
            self._unverified_save_batch = None

    def _check_model(self, is_periodic: bool) -> None:
        """Rolls back if the model has diverged. Otherwise raises the guard's deferred error, or may take a snapshot."""
        self._scan_parameters()
        finiteness = self._state.check_finiteness()
        has_guard_error = self._has_deferred_error and self._progress.is_at_step_boundary
        local_status = (
            _read_mean_losses(self._pending_losses),
            self._has_large_unverified_update(),
            self._find_new_nonfinite(finiteness, critical_only=True),
            self._find_new_nonfinite(finiteness, critical_only=False),
        )
        losses_by_rank, large_update_flags, critical_names, all_names = zip(*self._adapter.all_gather(local_status))
        self._pending_losses = []
        self._loss_monitor.add_losses(list(losses_by_rank))
        self._settings._first_loss = self._loss_monitor.first_loss

        # A tensor that is not critical may hold NaN intentionally, as long as the losses are finite.
        nonfinite_names = all_names if has_guard_error or self._loss_monitor.is_nonfinite else critical_names
        if name := next(filter(None, nonfinite_names), None):
            self._roll_back(f"`{name}` is no longer finite", has_guard_error)
            return
        has_symptom = has_guard_error or any(large_update_flags) or self._loss_monitor.has_increased
        if has_symptom or (is_periodic and self._is_suspect):
            if cause := self._diagnose_loss_increase(is_periodic):
                self._roll_back(cause, has_guard_error)
                return
            self._loss_monitor.reset_baseline()
        self._update_monitor.accept_updates()
        if has_guard_error and self._guard is not None:
            self._guard.raise_deferred_error()
        # If every step since the last snapshot was skipped, nothing confirms that snapshot.
        if is_periodic and not self._is_suspect and self._progress.applied_steps != self._snapshots[-1].step:
            self._half_margin_check_count = 0
            self._take_snapshot(finiteness)

    def _diagnose_loss_increase(self, is_periodic: bool) -> str | None:
        """Compares the model with the snapshots, and returns a description of the divergence if there is one."""
        increase = self._compare_with_snapshots()
        self._is_suspect = increase is not None and increase.is_suspect
        if is_periodic:
            if increase is not None and increase.exceeds_half_margin:
                self._half_margin_check_count += 1
            else:
                self._half_margin_check_count = 0
        if increase is None:
            return None
        if increase.exceeds_margin or self._half_margin_check_count >= _MAX_HALF_MARGIN_CHECKS:
            return (
                f"its loss is {increase.current_loss:.4g}, and a snapshot's loss on the same batch is"
                f" {increase.snapshot_loss:.4g}"
            )
        if self._loss_monitor.has_increased and self._has_suspect_momentum_parameters():
            self._warn_inconclusive(
                "a very large update may have damaged parameters that no optimizer trains, such as a momentum encoder's"
            )
        return None

    def _is_locally_healthy(self) -> bool:
        """Returns the result of those parts of a check that need no collective and change no state."""
        try:
            loss_monitor = deepcopy(self._loss_monitor)
            finiteness = self._state.check_finiteness()
            loss_monitor.add_losses([_read_mean_losses(self._pending_losses)])
            if loss_monitor.has_increased or self._has_large_unverified_update():
                return False
            return not self._find_new_nonfinite(finiteness, critical_only=True)
        except Exception:  # After a device error, or while a sharded model is partly gathered.
            return False

    def _has_large_unverified_update(self) -> bool:
        """Returns whether an update that no recorded loss reflects is unusually large."""
        # A save by an earlier callback comes before `on_batch_end` has recorded the last loss.
        unverified_count = 1 if self._last_loss_batch == self._progress.batch_count else 2
        return self._update_monitor.has_large_update(last_n=unverified_count)

    def _has_suspect_momentum_parameters(self) -> bool:
        """Returns whether a large update may have reached a momentum encoder, with which no snapshot does better."""
        local_status = (self._state.has_momentum_parameters, self._update_monitor.has_large_update())
        momentum_flags, large_update_flags = zip(*self._adapter.all_gather(local_status))
        return any(momentum_flags) and any(large_update_flags)

    def _find_new_nonfinite(self, finiteness: _FinitenessReport, critical_only: bool) -> str | None:
        assert self._target.finiteness is not None
        return self._state.find_new_nonfinite(finiteness, self._target.finiteness, critical_only)

    def _compare_with_snapshots(self) -> _LossIncrease | None:
        """Returns the loss increase on the retained batches. If the comparison fails, warns and returns ``None``."""
        # The ranks' learning rates may differ, but they must agree on whether there was a warm restart.
        lr = max(self._adapter.all_gather(self._lr_manager.get_current_lr()))
        margin_multipliers = dict.fromkeys(self._snapshots, self._get_margin_multiplier())
        for snapshot in self._snapshots:
            if lr > max(self._adapter.all_gather(snapshot.warm_restart_lr)):
                margin_multipliers[snapshot] *= _WARM_RESTART_MARGIN_MULTIPLIER
        unique_batches = dict.fromkeys((self._latest_batch, *self._earlier_batches))
        batches = [batch for batch in unique_batches if batch is not None]
        try:
            return _find_smallest_loss_increase(
                self._state, self._snapshots, batches, self._loss_monitor.first_loss, margin_multipliers
            )
        except _ComparisonError as error:
            self._warn_inconclusive(str(error))
            return None

    def _warn_inconclusive(self, reason: str) -> None:
        """Warns with ``reason``. A run that saves checkpoints also saves the target, as its next may be damaged."""
        message = (
            f"The run may have diverged by step {self._progress.applied_steps}, but the check of `DivergenceRollback`"
            f" is inconclusive, so training continues without a rollback: {reason}."
        )
        if self._is_checkpointing_used and not self._target.is_saved:
            self._target.is_saved = True
            snapshot = self._snapshots[0]
            current_state = _TrainingSnapshot(self._state, snapshot.finiteness, self._progress.applied_steps)
            snapshot.restore_state()
            message += f" {_save_healthy_checkpoint(self._adapter, snapshot.step)}"
            current_state.restore_state()
        rank_zero_warn(message)

    def _get_margin_multiplier(self) -> float:
        return _MULTI_OPTIMIZER_MARGIN_MULTIPLIER if len(self._adapter.get_optimizers()) > 1 else 1

    def _scan_parameters(self) -> None:
        """Adds the weights that are new or have begun to change to the snapshots."""
        self._state.scan_parameters()
        for snapshot in self._snapshots:
            snapshot.add_unfrozen_weights()

    def _reset_snapshots(self) -> None:
        """Replaces the snapshots by one of the current weights. It is the target unconfirmed, as there is no other."""
        self._snapshots = []
        self._half_margin_check_count = 0
        self._is_suspect = False
        self._scan_parameters()
        finiteness = self._state.check_finiteness()
        self._target = _RollbackTarget(finiteness)
        self._last_periodic_check_step = self._progress.attempted_steps
        self._update_monitor.reset_sample()
        self._take_snapshot(finiteness)

    def _take_snapshot(self, finiteness: _FinitenessReport) -> None:
        """Appends a snapshot of the healthy model. That confirms the previous snapshot, which becomes the target."""
        reusable = None
        if len(self._snapshots) == 2:
            reusable = self._snapshots.pop(0)
            self._target = _RollbackTarget(self._snapshots[0].finiteness)
        snapshot = _TrainingSnapshot(self._state, finiteness, self._progress.applied_steps, reusable)
        snapshot.monitor_state = _MonitorState(
            guard_state=deepcopy(self._trainer._invalid_loss_connector.history.persistent_state),
            loss_monitor=deepcopy(self._loss_monitor),
            max_update_norm=self._update_monitor.max_norm,
        )
        snapshot.warm_restart_lr = self._lr_manager.compute_warm_restart_lr() if self._snapshots else math.inf
        self._snapshots.append(snapshot)

    def _restore_target(self) -> None:
        """Restores the model and the monitors from the older snapshot.

        Inside an accumulation window, the damaged weights have left gradients, so this runs again after that step.

        """
        snapshot = self._snapshots[0]
        snapshot.restore_state()
        monitor_state: _MonitorState = snapshot.monitor_state
        self._loss_monitor = deepcopy(monitor_state.loss_monitor)
        self._loss_monitor.first_loss = self._settings._first_loss
        self._pending_losses = []
        if monitor_state.max_update_norm:  # The first snapshot precedes every update.
            self._update_monitor.max_norm = monitor_state.max_update_norm
        self._update_monitor.reset_sample()
        self._last_periodic_check_step = self._progress.attempted_steps
        self._half_margin_check_count = 0
        # The cause may persist, so the next periodic check compares the losses even without a clear increase.
        self._is_suspect = True
        self._last_restore_batch = self._progress.batch_count
        self._should_undo_window = not self._progress.is_at_step_boundary
        if self._progress.is_at_step_boundary and self._guard is not None:
            self._guard.notify_rollback(monitor_state.guard_state)
        if not self._adapter.module.automatic_optimization:
            for optimizer in self._trainer.strategy._lightning_optimizers:  # One of several may be accumulating.
                optimizer.zero_grad()

    def _lower_learning_rate(self) -> str:
        """Applies ``lr_factor`` where that has an effect, and returns a sentence that describes the result."""
        optimizers = self._state.get_optimizers()
        if not any(optimizer.param_groups for optimizer in optimizers):
            return "The learning rate cannot be lowered without an optimizer."
        # A callback may have replaced the optimizers since they were validated.
        if optimizer_description := self._adapter.gather_first_nonempty(_find_lr_independent_optimizer(optimizers)):
            return f"The learning rate cannot be lowered for {optimizer_description}."
        self._settings.lr_scale *= self._settings.lr_factor
        self._lr_manager.set_scale(self._settings.lr_scale)
        return f"The learning rate is now {self._settings.lr_scale:g} times the scheduled one."

    def _roll_back(self, cause: str, has_guard_error: bool) -> None:
        """Restores the target, lowers the learning rate after a repeated rollback, and warns with ``cause``.

        Raises:
            InvalidLossError: If a tensor is still not finite, or if the rollback exceeds ``max_rollbacks``.

        """
        settings = self._settings
        target = self._target
        snapshot = self._snapshots[0]
        del self._snapshots[1:]
        self._restore_target()
        message = f"The run has diverged at step {self._progress.applied_steps}: {cause}."
        local_name = self._find_new_nonfinite(self._state.check_finiteness(), critical_only=not has_guard_error)
        if name := self._adapter.gather_first_nonempty(local_name):
            raise InvalidLossError(
                f"{message} `DivergenceRollback` cannot restore `{name}`, which is new or has changed its shape since"
                f" the snapshot of step {snapshot.step}. Resume from a checkpoint."
            )
        # Frequent saves can detect one divergence many times, which must not exhaust `max_rollbacks`.
        has_interval_elapsed = self._progress.attempted_steps - target.last_counted_step >= settings.every_n_steps
        should_count = has_guard_error or target.rollback_count == 0 or has_interval_elapsed
        if should_count and target.rollback_count == settings.max_rollbacks:
            save_message = _save_healthy_checkpoint(self._adapter, snapshot.step)
            raise InvalidLossError(
                f"{message} Another rollback to the same snapshot would exceed"
                f" `max_rollbacks={settings.max_rollbacks}`. {save_message} Use a lower learning rate or gradient"
                " clipping."
            )

        lost_steps = self._progress.applied_steps - snapshot.step - target.lost_steps
        target.lost_steps += lost_steps
        self._trainer.invalid_loss_stats.rollbacks += 1
        lr_message = "The learning rate is unchanged."
        if should_count:
            target.rollback_count += 1
            target.last_counted_step = self._progress.attempted_steps
            if target.rollback_count > 1 and settings.lr_factor != 1:
                lr_message = self._lower_learning_rate()
        message += f" It was rolled back to the snapshot of step {snapshot.step}, which undoes {lost_steps} optimizer"
        message += " steps and the current accumulation window." if self._should_undo_window else " steps."
        message += f" {lr_message}"
        if self._unverified_save_batch is not None and not target.is_saved:
            target.is_saved = True
            message += " The latest checkpoint may be damaged."
            message += f" {_save_healthy_checkpoint(self._adapter, snapshot.step)}"
        rank_zero_warn(message)

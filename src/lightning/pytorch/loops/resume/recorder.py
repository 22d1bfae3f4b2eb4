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
"""Follows the position of a run in its loops, and captures this rank's resume state."""

from typing import Any

import torch

import lightning.pytorch as pl
from lightning.pytorch.callbacks import Callback
from lightning.pytorch.loops.fetchers import _DataLoaderIterDataFetcher
from lightning.pytorch.loops.resume import callbacks, dataloaders, diagnostics, logged_values, samplers
from lightning.pytorch.loops.resume.datamodule_state import _DataModuleTracker
from lightning.pytorch.loops.resume.diagnostics import _AFTER_EPOCH, _AFTER_STEP, _Phase
from lightning.pytorch.utilities.rng_state import _get_rng_state, _serialize_rng_state

_MAX_MANUAL_WINDOW_SIZE = 64  # a step that bypasses Lightning's optimizers must not delay a `SIGTERM` indefinitely


class _StateRecorder:
    """Records what the loops' progress trackers do not tell. The ``on_*`` methods are those of ``_ResumeManager``.

    Attributes:
        loader_tracker: The tracker of the current training loaders.
        datamodule_tracker: The tracker of the ``LightningDataModule`` that has returned those loaders.
        frozen_layers: What was frozen when the current ``fit`` started.
        epoch: The epoch that the loaders' iterator belongs to.
        is_stopped_early: Whether ``EarlyStopping`` has set ``trainer.should_stop``.
        state_at_early_epoch_end: The entries that the end hooks change, from before those hooks, if ``max_steps`` or
            ``should_stop`` has ended the epoch before its last batch, and a resumed run can continue that epoch.

    """

    def __init__(self, trainer: "pl.Trainer") -> None:
        self.trainer = trainer
        self.loader_tracker: dataloaders._DataLoaderTracker | None = None
        self.datamodule_tracker = _DataModuleTracker(trainer)
        self.frozen_layers: callbacks._FrozenLayers | None = None
        self.epoch = 0
        self.is_stopped_early = False
        self.state_at_early_epoch_end: dict[str, Any] | None = None
        self._is_epoch_abandoned = False
        self._finished_batch_count = 0
        self._global_step_before_batch = 0
        self._batches_since_step = 0
        self._has_last_batch_stepped = False
        self._started_callbacks: dict[str, list[Callback]] = {}
        self._weights_before_validation: torch.Tensor | None = None
        self._state_before_validation: dict[str, Any] | None = None

    def on_epoch_start(self) -> None:
        fit_loop = self.trainer.fit_loop
        self.epoch = fit_loop.epoch_progress.current.processed
        self.state_at_early_epoch_end = None
        self._is_epoch_abandoned = False
        self._finished_batch_count = fit_loop.epoch_loop.batch_progress.total.ready
        self._global_step_before_batch = fit_loop.epoch_loop.global_step
        self._started_callbacks = {}
        self._state_before_validation = None
        if self.loader_tracker is not None:
            self.loader_tracker.has_begun = True
            self.loader_tracker.should_copy_states |= self.is_near_max_steps()

    def continue_from(self, state: dict[str, Any]) -> None:
        """Called after :meth:`on_epoch_start`, if that epoch continues from a result of :meth:`capture_state`."""
        self._batches_since_step = state["batches_since_step"]
        if state["phase"] in _AFTER_STEP:
            self._global_step_before_batch -= state["has_stepped"]
            self._finished_batch_count -= 1

    def on_validation_start(self) -> None:
        self._started_callbacks = {}
        self._state_before_validation = self._capture_rng_and_reload_state()
        self._weights_before_validation = diagnostics._sample_weights(self.trainer)

    def on_callback_start(self, hook_name: str, callback: Callback) -> None:
        self._started_callbacks.setdefault(hook_name, []).append(callback)

    def on_batch_end(self) -> None:
        epoch_loop = self.trainer.fit_loop.epoch_loop
        global_step = epoch_loop.global_step
        self._has_last_batch_stepped = global_step != self._global_step_before_batch
        self._global_step_before_batch = global_step
        self._batches_since_step = 0 if self._has_last_batch_stepped else self._batches_since_step + 1
        self._finished_batch_count = epoch_loop.batch_progress.total.ready
        self._state_before_validation = None
        tracker = self.loader_tracker
        if tracker is not None and tracker.is_prefetched:
            tracker.should_copy_states |= self.is_near_max_steps()

    def on_epoch_end(self) -> None:
        epoch_loop = self.trainer.fit_loop.epoch_loop
        if epoch_loop._num_ready_batches_reached():
            return
        if self.trainer.should_stop and self._is_epoch_data_unavailable():
            self._is_epoch_abandoned = True  # so a resumed run starts with the next epoch, as it does without a state
        elif self.trainer.should_stop or epoch_loop._is_training_done:
            logged = logged_values._get_results_state(self.trainer)
            self.state_at_early_epoch_end = {**self._capture_rng_and_reload_state(), "logged": logged}

    def _is_epoch_data_unavailable(self) -> bool:
        """Returns whether ``train_dataloader`` would give a resumed run the data of the next epoch."""
        loaders = self.loader_tracker.loaders if self.loader_tracker is not None else []
        return not dataloaders._get_stateful_loaders(loaders) and self.datamodule_tracker.points_to_next_data()

    def is_in_window(self) -> bool:
        """Returns whether there are gradients that no optimizer step has used yet, which a checkpoint would lose."""
        if self.trainer.lightning_module.automatic_optimization:
            return self.trainer.fit_loop.epoch_loop._should_accumulate()
        return not self._has_just_stepped() and self._batches_since_step < _MAX_MANUAL_WINDOW_SIZE

    def has_other_weights(self) -> bool:
        """Returns whether a user hook has swapped the weights for the current validation."""
        if self._state_before_validation is None or self._weights_before_validation is None:
            return False
        weights = diagnostics._sample_weights(self.trainer)
        return weights is None or weights.tolist() != self._weights_before_validation.tolist()

    def _has_just_stepped(self) -> bool:
        epoch_loop = self.trainer.fit_loop.epoch_loop
        if epoch_loop.batch_progress.total.ready == self._finished_batch_count:
            return self._has_last_batch_stepped
        return epoch_loop.global_step != self._global_step_before_batch

    def is_near_max_steps(self) -> bool:
        """Returns whether the next batch can be the last one, after which the program may save."""
        trainer = self.trainer
        return 0 <= trainer.max_steps <= trainer.global_step + max(len(trainer.optimizers), 1)

    def has_persistent_validation_workers(self) -> bool:
        combined_loader = self.trainer.fit_loop.epoch_loop.val_loop._combined_loader
        return any(map(dataloaders._has_persistent_workers, getattr(combined_loader, "flattened", ())))

    def get_generators(self) -> list[torch.Generator]:
        return samplers._get_generators(getattr(self.trainer.fit_loop._combined_loader, "flattened", ()))

    def get_fetched_count(self) -> int:
        """Returns how many batches of the loaders the current epoch has processed."""
        fit_loop = self.trainer.fit_loop
        if isinstance(fit_loop._data_fetcher, _DataLoaderIterDataFetcher):
            return fit_loop._data_fetcher.fetched
        return fit_loop.epoch_loop.batch_progress.current.processed

    def capture_state(self, loader_states: list[dict[str, Any]]) -> dict[str, Any] | None:
        """Returns the state of this rank, or ``None`` before training. ``loader_states`` are the current ones."""
        trainer = self.trainer
        tracker = self.loader_tracker
        if tracker is None or not tracker.has_iterator:
            return None
        phase = self._get_phase(tracker)
        is_last_batch = phase != _Phase.IN_BATCH and trainer.fit_loop.epoch_loop._num_ready_batches_reached()
        earlier_state = (
            self._state_before_validation if phase == _Phase.IN_VALIDATION else self.state_at_early_epoch_end
        )
        state = {
            "phase": phase.value,
            "epoch": self.epoch,
            "epochs_done": trainer.fit_loop.epoch_progress.current.processed if phase in _AFTER_EPOCH else self.epoch,
            "is_last_batch": is_last_batch,
            "has_stepped": self._has_just_stepped(),
            "batches_since_step": self._batches_since_step,
            "steps_schedulers": is_last_batch,
            "is_stopped_early": self.is_stopped_early and trainer.should_stop,
            "pending_callbacks": self._get_pending_callbacks(phase),
            "deferred_checkpoints": callbacks._get_deferred_checkpoints(trainer),
            "buffers": diagnostics._compute_buffer_checksum(trainer),
            "plateaus": diagnostics._format_plateau_bests(trainer),
            "window_size": trainer.accumulate_grad_batches,
            "data": tracker.state_dict(self.get_fetched_count(), loader_states),
            "logged": logged_values._get_results_state(trainer),
            **logged_values._get_callback_metrics_state(trainer),
            **(self.frozen_layers.state_dict(trainer) if self.frozen_layers is not None else {}),
            **(earlier_state or self._capture_rng_and_reload_state()),
        }
        state["random"] = _serialize_rng_state(state["random"])
        reasons = diagnostics._check_schedulers(trainer, phase, is_last_batch, state["has_stepped"])
        reasons += diagnostics._check_capture_point(trainer, phase, is_last_batch, self.is_in_window())
        if phase not in _AFTER_EPOCH:
            reasons += logged_values._check_results_state(state["logged"])
        if self._is_epoch_abandoned:
            reasons.append(diagnostics._EPOCH_IS_ABANDONED)
        if self.has_other_weights():
            reasons.append(diagnostics._WEIGHTS_ARE_SWAPPED)
        is_past_end = state["data"]["is_exhausted"] and _is_epoch_finished(state)
        if tracker.is_state_ahead(self.get_fetched_count()) and not is_past_end:
            reasons.append(diagnostics._PREFETCHED_BATCH_IS_LOST)
        state["doubts"] = reasons
        return state

    def _capture_rng_and_reload_state(self) -> dict[str, Any]:
        """Returns the entries of the state that a validation changes."""
        fit_loop = self.trainer.fit_loop
        val_loop = fit_loop.epoch_loop.val_loop
        has_started_workers = val_loop._data_fetcher is not None or not self.has_persistent_validation_workers()
        return {
            "random": _get_rng_state(self.trainer.strategy.root_device, self.get_generators()),
            "has_validated": val_loop._combined_loader is not None and has_started_workers,
            "reloaded": [fit_loop._last_train_dl_reload_epoch, val_loop._last_val_dl_reload_epoch],
        }

    def _get_phase(self, tracker: dataloaders._DataLoaderTracker) -> _Phase:
        epochs = self.trainer.fit_loop.epoch_progress.current
        batches = self.trainer.fit_loop.epoch_loop.batch_progress
        if self.state_at_early_epoch_end is not None:  # a run with a higher limit has the rest of this epoch to do
            return _Phase.BETWEEN_BATCHES
        if not tracker.has_begun or epochs.processed > self.epoch:
            return _Phase.EPOCH_END if epochs.completed < epochs.processed else _Phase.BETWEEN_EPOCHS
        if batches.total.ready == self._finished_batch_count:
            return _Phase.BETWEEN_BATCHES
        if self._state_before_validation is not None:
            # After an exception, the validation is repeated unless a callback has already acted on its result.
            started = self._started_callbacks.get("on_validation_end", [])
            has_acted = any(isinstance(callback, callbacks._MONITORING_CALLBACKS) for callback in started)
            has_ended = has_acted or self.trainer.lightning_module._current_fx_name == "on_validation_end"
            return _Phase.VALIDATION_END if has_ended else _Phase.IN_VALIDATION
        if batches.current.completed == batches.current.ready:
            return _Phase.VALIDATION_END  # no validation was due
        return _Phase.BATCH_END if batches.current.processed == batches.current.ready else _Phase.IN_BATCH

    def _get_pending_callbacks(self, phase: _Phase) -> list[str]:
        """Returns the ``state_key`` of each built-in callback that the running hook has not reached yet."""
        epochs = self.trainer.fit_loop.epoch_progress.current
        if epochs.completed < epochs.processed and (phase == _Phase.EPOCH_END or self.state_at_early_epoch_end):
            started = self._started_callbacks.get("on_train_epoch_end", [])
        elif phase == _Phase.VALIDATION_END and self._state_before_validation is not None:
            started = self._started_callbacks.get("on_validation_end", [])
        else:
            return []
        return [
            callback.state_key
            for callback in self.trainer.callbacks
            if callbacks._is_resumable_at_epoch_end(callback) and callback not in started
        ]


def _is_epoch_finished(state: dict[str, Any]) -> bool:
    """Returns whether the saved loaders have no batch left in their epoch."""
    return state["is_last_batch"] or (state["phase"] in _AFTER_EPOCH and state["epochs_done"] > 0)

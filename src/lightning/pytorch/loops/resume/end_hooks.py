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
"""Calls the hooks that end a validation or an epoch exactly once, wherever the checkpoint was saved."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import lightning.pytorch as pl
from lightning.pytorch.callbacks import Callback, EarlyStopping
from lightning.pytorch.loops.resume import callbacks, diagnostics, logged_values
from lightning.pytorch.loops.resume.diagnostics import _Phase
from lightning.pytorch.loops.resume.loader_setup import _set_up_validation
from lightning.pytorch.loops.resume.recorder import _StateRecorder
from lightning.pytorch.trainer import call
from lightning.pytorch.trainer.states import TrainerFn


class _EndHookCaller:
    """Decides which end hooks and plateau schedulers run, in one call of ``fit``.

    Attributes:
        resumed_batch_count: The total number of processed batches at the resume, or ``None`` without a checkpoint.
        should_skip_epoch_end_hooks: Whether the checkpoint was saved in the last batch of the current epoch.
        should_step_plateau: Whether the plateau schedulers are still due in an epoch that continues from a resume
            state. It is ``None`` in any other epoch.

    """

    def __init__(self, trainer: "pl.Trainer", recorder: _StateRecorder) -> None:
        self.trainer = trainer
        self.resumed_batch_count: int | None = None
        self.should_skip_epoch_end_hooks = False
        self.should_step_plateau: bool | None = None
        self._recorder = recorder

    def finish_epoch_end(self, state: dict[str, Any]) -> None:
        """Runs what follows the saving callback in ``_FitLoop.on_advance_end``, but for the loggers."""
        trainer = self.trainer
        epoch_progress = trainer.fit_loop.epoch_progress.current
        epoch_progress.completed = state["epoch"]
        logged_values._restore_results(trainer, state["logged"])
        trainer._logger_connector.on_epoch_end()
        self.call_pending_callbacks(state, "on_train_epoch_end")
        if state["steps_schedulers"] and self._has_plateau_values():
            trainer.fit_loop.epoch_loop.update_lr_schedulers("epoch", update_plateau_schedulers=True)
        trainer._logger_connector.reset_results()
        epoch_progress.completed = state["epochs_done"]
        if state["phase"] == _Phase.EPOCH_END:
            state.update(logged_values._get_callback_metrics_state(trainer))
            state.update(phase=_Phase.BETWEEN_EPOCHS.value, steps_schedulers=False, logged={})

    def call_pending_callbacks(self, state: dict[str, Any], hook_name: str) -> None:
        """Calls ``hook_name`` on the callbacks that follow the one that has saved ``state``."""
        trainer = self.trainer
        pending = [
            callback for callback in trainer.callbacks if callback.state_key in state.get("pending_callbacks", ())
        ]
        if pending and trainer.enable_validation:
            _set_up_validation(trainer)  # `ModelCheckpoint` chooses its hook by the number of validation batches
        for index, callback in enumerate(pending):
            state["pending_callbacks"] = [later.state_key for later in pending[index + 1 :]]  # this one may save
            for selected in self.iterate_callbacks(hook_name, [callback]):
                callbacks._call_callback(trainer, selected, hook_name)
            state["is_stopped_early"] = self._recorder.is_stopped_early

    def iterate_callbacks(self, hook_name: str, candidates: Iterable[Callback]) -> Iterator[Callback]:
        """Yields the callbacks whose ``on_validation_end`` or ``on_train_epoch_end`` the caller must call.

        This records how far the hook has come, for a callback that saves in it.

        """
        trainer = self.trainer
        if trainer.state.fn != TrainerFn.FITTING or trainer.sanity_checking:
            yield from candidates
            return
        for callback in candidates:
            self._recorder.on_callback_start(hook_name, callback)
            if self.has_trained_since_resume() or self._can_call_without_batches(callback, hook_name):
                was_stopping = trainer.should_stop
                yield callback
                if isinstance(callback, EarlyStopping) and trainer.should_stop and not was_stopping:
                    self._recorder.is_stopped_early = True
            elif callbacks._is_user_hook(callback, hook_name) and not isinstance(
                callback, callbacks._MONITORING_CALLBACKS
            ):
                with self._tolerate_missing_batches(callback):
                    if not self.should_skip_epoch_end_hooks:
                        callbacks._call_callback(trainer, callback, hook_name)

    def _can_call_without_batches(self, callback: Callback, hook_name: str) -> bool:
        """Returns whether the hook of ``callback`` has all its inputs, although no batch has run since the resume."""
        if isinstance(callback, callbacks._MONITORING_CALLBACKS):
            monitor = getattr(callback, "monitor", None)  # a mock of the callback has no instance attributes
            return monitor is None or self._has_current_value(monitor, hook_name)
        return hook_name == "on_validation_end" or not callbacks._is_user_hook(callback, hook_name)

    def call_module_epoch_end(self) -> None:
        """Calls ``LightningModule.on_train_epoch_end``, unless the checkpoint was saved in the epoch's last batch."""
        if self.has_trained_since_resume():
            call._call_lightning_module_hook(self.trainer, "on_train_epoch_end")
        elif not self.should_skip_epoch_end_hooks:
            with self._tolerate_missing_batches(self.trainer.lightning_module):
                call._call_lightning_module_hook(self.trainer, "on_train_epoch_end")

    @contextmanager
    def _tolerate_missing_batches(self, owner: Any) -> Iterator[None]:
        """Turns an error of ``on_train_epoch_end`` into a warning, in an epoch whose batches all preceded the resume.

        The hook may reduce outputs that it has collected from the batches. It would then fail in every restart.

        """
        module = self.trainer.lightning_module
        outer_hook_name = module._current_fx_name
        try:
            yield
        except Exception as error:
            module._current_fx_name = outer_hook_name
            diagnostics._warn_between_hooks([
                f"`on_train_epoch_end` of `{type(owner).__name__}` has raised `{error!r}` in an epoch whose batches all"
                " ran before the checkpoint, and the rest of that call is skipped. Save what the hook collects from the"
                " batches in `on_save_checkpoint` or a callback's `state_dict`"
            ])

    @property
    def should_step_plateau_schedulers(self) -> bool:
        """Whether the current epoch has the values that ``ReduceLROnPlateau`` monitors."""
        if self.should_step_plateau is None:
            return not self.trainer.fit_loop.restarting
        return self.should_step_plateau and (self.has_trained_since_resume() or self._has_plateau_values())

    def has_trained_since_resume(self) -> bool:
        """Returns ``False`` from loading a checkpoint until a batch has been processed."""
        return self.trainer.fit_loop.epoch_loop.batch_progress.total.processed != self.resumed_batch_count

    def _has_current_value(self, name: str | None, hook_name: str) -> bool:
        """Returns whether ``trainer.callback_metrics[name]`` is what an uninterrupted run has in ``hook_name``."""
        is_stale = hook_name == "on_train_epoch_end" and logged_values._awaits_epoch_end(self.trainer, name)
        return not is_stale and name in (*self.trainer.callback_metrics, "epoch", "step")

    def _has_plateau_values(self) -> bool:
        configs = diagnostics._get_plateau_configs(self.trainer)
        return all(self._has_current_value(config.monitor, "on_train_epoch_end") for config in configs)

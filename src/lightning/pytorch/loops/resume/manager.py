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
"""Adds the resume state to checkpoints, and makes a resumed run continue from it."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import count
from typing import Any

import torch

import lightning.pytorch as pl
from lightning.fabric.utilities.distributed import _distributed_is_initialized
from lightning.fabric.utilities.types import _PATH
from lightning.pytorch.callbacks import Callback
from lightning.pytorch.loops.fetchers import _DataFetcher, _DataLoaderIterDataFetcher
from lightning.pytorch.loops.resume import callbacks, dataloaders, diagnostics, logged_values, position
from lightning.pytorch.loops.resume.checkpoint_entry import (
    _get_expected_checksum,
    _get_loader_states,
    _get_loop_entry,
    _get_rank_states,
    _is_edited,
    _write_entry,
)
from lightning.pytorch.loops.resume.diagnostics import _AFTER_EPOCH, _AFTER_STEP, _Phase
from lightning.pytorch.loops.resume.end_hooks import _EndHookCaller
from lightning.pytorch.loops.resume.loader_setup import _LoaderSetup, _set_up_validation
from lightning.pytorch.loops.resume.recorder import _is_epoch_finished, _StateRecorder
from lightning.pytorch.loops.resume.state_exchange import _StateExchange
from lightning.pytorch.trainer.states import TrainerFn
from lightning.pytorch.utilities.rank_zero import rank_zero_info
from lightning.pytorch.utilities.rng_state import (
    _deserialize_rng_state,
    _get_rng_state,
    _set_rng_state,
)
from lightning.pytorch.utilities.shutdown import _is_rank_local_save

_distributed_fit_ids = count()


class _ResumeManager:
    """The fit loop's interface to resuming. The hooks are defined in the order in which they are called.

    Attributes:
        is_restoring: Whether a checkpoint has been loaded, and no batch has finished since. The manager then warns in
            place of the epoch loop.

    """

    def __init__(self, trainer: "pl.Trainer") -> None:
        self.trainer = trainer
        self._state_exchange = _StateExchange()
        self._fit_id = 0
        self._recorder = _StateRecorder(trainer)
        self._state_after_fit: dict[str, Any] | None = None
        self._reset_resume()

    def _reset_resume(self) -> None:
        """Discards everything that concerns a loaded checkpoint."""
        self.is_restoring = False
        self._is_restart = False  # of the same job, as opposed to a start from a checkpoint that the user has chosen
        self._is_loading = False
        self._expected_checksum: int | None = None
        self._was_mid_epoch = False
        self._program_rng_state: dict[str, Any] | None = None
        self._loaded_state: dict[str, Any] | None = None  # until the loops have continued from it
        self._should_exhaust_loaders = False
        self._inexact_reasons: list[str] = []
        self._loader_setup = _LoaderSetup(self.trainer, self._recorder, self._inexact_reasons)
        self._end_hooks = _EndHookCaller(self.trainer, self._recorder)

    def __reduce__(self) -> tuple:
        return type(self), (self.trainer,)  # the rest describes iterators, which are not pickled

    # Loading

    def on_fit_start(self, module: "pl.LightningModule", ckpt_path: _PATH | None) -> None:
        """Called with the arguments of ``Trainer.fit``, before any hook."""
        self._reset_resume()
        is_automatic_path = ckpt_path is None and not self.trainer._checkpoint_connector._user_managed
        self._is_restart = is_automatic_path or ckpt_path in ("last", "hpc")
        self._recorder.frozen_layers = callbacks._FrozenLayers(module)
        self._recorder.is_stopped_early = False

    def on_checkpoint_read(self, checkpoint: dict[str, Any]) -> None:
        """Called before the ``on_load_checkpoint`` hooks. ``checkpoint`` is empty if there is none."""
        if not checkpoint or self.trainer.state.fn != TrainerFn.FITTING:
            return
        self._is_loading = True
        logged_values._keep_csv_rows(self.trainer)
        self._expected_checksum = _get_expected_checksum(checkpoint)

    def load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Called once in each ``fit``, after the loops have loaded their progress. Every rank must call this."""
        trainer = self.trainer
        self._is_loading = False
        self._state_after_fit = None
        self._recorder.state_at_early_epoch_end = None
        if trainer.world_size > 1:
            self._fit_id = next(_distributed_fit_ids)
        if self._recorder.frozen_layers is not None:
            self._recorder.frozen_layers.on_setup_end(trainer)
        if not checkpoint:
            return
        batch_progress = trainer.fit_loop.epoch_loop.batch_progress
        self._end_hooks.resumed_batch_count = batch_progress.total.processed
        self._should_exhaust_loaders = trainer.fit_loop.restarting and bool(
            trainer.fit_loop._combined_loader_states_to_load
        )
        # A program that gives each rank its own loader state leaves the checkpoint unchanged on rank 0.
        if trainer.strategy.reduce_boolean_decision(_is_edited(checkpoint, self._expected_checksum), all=False):
            rank_zero_info(
                "The progress or a loader state in the checkpoint has been edited, so the saved sample position and"
                " random state are not restored."
            )
            return
        self.is_restoring = True
        self._was_mid_epoch = not batch_progress.is_last_batch
        self._loader_setup.has_datamodule_state = trainer.datamodule is not None and (
            type(trainer.datamodule).__qualname__ in checkpoint
        )
        rank_states = _get_rank_states(checkpoint)
        shared_state = next(filter(None, rank_states), {})
        self._restore_early_stop(shared_state)
        if self._recorder.frozen_layers is not None:
            self._recorder.frozen_layers.load_state_dict(trainer, shared_state)
        if not rank_states:
            cause = "the checkpoint holds no random state that this version can read"
            self._inexact_reasons.append(f"{cause}. {diagnostics._WITHOUT_STATE}")
        elif len(rank_states) != trainer.world_size:
            cause = f"the checkpoint was saved on another number of ranks ({len(rank_states)})"
            if _is_epoch_finished(shared_state) or position._has_global_order(shared_state, len(rank_states)):
                self._inexact_reasons.append(f"{cause}, so the random numbers differ")
                self._load_rank_state(shared_state, position._create_rank_states(trainer, shared_state, rank_states))
            else:
                self._inexact_reasons.append(f"{cause}. {diagnostics._WITHOUT_STATE}")
        else:
            self._inexact_reasons += diagnostics._check_rank_states(rank_states)
            self._load_rank_state(shared_state, rank_states)

    def _restore_early_stop(self, shared_state: dict[str, Any]) -> None:
        trainer = self.trainer
        triggered = callbacks._get_triggered_early_stoppings(trainer.callbacks)
        # A callback keeps its `stopping_reason` in a run that the user has continued on purpose.
        has_just_triggered = any(callback.stopped_epoch >= trainer.current_epoch - 1 for callback in triggered)
        if self._is_restart and triggered and shared_state.get("is_stopped_early", has_just_triggered):
            rank_zero_info("`EarlyStopping` has ended this run. To continue it, pass the checkpoint's path to `fit`.")
            self._recorder.is_stopped_early = True
            trainer.should_stop = True

    def _load_rank_state(self, shared_state: dict[str, Any], rank_states: list[dict[str, Any] | None]) -> None:
        """Takes the state of this rank from ``rank_states``, and sets the progress of the loops to it."""
        trainer = self.trainer
        self._program_rng_state = _get_rng_state(trainer.strategy.root_device)
        self._loader_setup.program_seed = torch.initial_seed()
        state = position._combine_rank_states(trainer, shared_state, rank_states, self._program_rng_state)
        self._loaded_state = state
        self._loader_setup.is_data_pending = True
        self._recorder.epoch = state["epoch"]
        position._restore_progress(trainer, state)
        callbacks._restore_checkpoint_triggers(trainer, state.get("deferred_checkpoints", []))

    # Starting the fit loop

    def on_run_start(self) -> None:
        """Finishes the checks that the checkpoint has interrupted, before ``train_dataloader`` is called."""
        if (state := self._loaded_state) is None:
            return
        logged_values._restore_callback_metrics(self.trainer, state)
        if state["phase"] == _Phase.VALIDATION_END:
            self._end_hooks.call_pending_callbacks(state, "on_validation_end")
        elif state["phase"] == _Phase.EPOCH_END or (state["is_closed"] and position._is_fit_done(self.trainer)):
            self._end_hooks.finish_epoch_end(state)

    def request_dataloaders(self, call_hook: Callable[[], Any]) -> Any:
        """Returns the result of ``train_dataloader``, which ``call_hook`` calls."""
        if not self._is_loading:
            return self._loader_setup.request_dataloaders(call_hook, self._loaded_state)
        # `estimated_stepping_batches` or a finder needs the loaders before the loops are restored.
        checkpoint = self.trainer._checkpoint_connector._loaded_checkpoint
        rank_states = [] if _is_edited(checkpoint, self._expected_checksum) else _get_rank_states(checkpoint)
        return self._loader_setup.request_early_dataloaders(call_hook, rank_states)

    def create_iterator(self, fetcher: _DataFetcher) -> None:
        """Calls ``iter`` on the fetcher of new loaders, which in a resumed run starts at the saved position."""
        self._loader_setup.create_iterator(fetcher, self._loaded_state, self._is_loading)

    @property
    def has_unfinished_batch(self) -> bool:
        """Whether the run has reached ``max_steps``, but not the validation and the checks that follow that step."""
        trainer = self.trainer
        state = self._loaded_state
        if state is None or state["phase"] not in _AFTER_STEP or trainer.global_step != trainer.max_steps:
            return False
        return state["phase"] == _Phase.IN_VALIDATION or callbacks._has_epoch_end_checks(trainer)

    def on_run_skipped(self) -> None:
        """Called in place of all following methods if there is nothing to train."""
        if self.is_restoring and position._is_fit_done(self.trainer):
            callbacks._apply_weight_averages(self.trainer)

    def on_train_start(self) -> None:
        """Called after the hooks of that name, so that their random draws do not shift the restored RNG state."""
        if (state := self._loaded_state) is None:
            return
        trainer = self.trainer
        fit_loop = trainer.fit_loop
        val_loop = fit_loop.epoch_loop.val_loop
        is_epoch_open = state["phase"] not in _AFTER_EPOCH
        val_loop.restarting = False
        val_loop.reset_restart_stage()
        if state["has_validated"] and trainer.enable_validation:
            _set_up_validation(trainer)
            self._loader_setup.start_validation_workers()
        fit_loop._last_train_dl_reload_epoch = state["reloaded"][0]
        val_loop._last_val_dl_reload_epoch = state["reloaded"][1]
        fit_loop._resuming_from_checkpoint = is_epoch_open
        if is_epoch_open:
            callbacks._restart_epoch(trainer, state["is_closed"])
        else:
            self._loaded_state = None
            self._should_exhaust_loaders = False
        restorer = self._loader_setup.restorer
        generators = self._recorder.get_generators() if restorer is None else restorer.generators
        _set_rng_state(_deserialize_rng_state(state["random"]), trainer.strategy.root_device, generators)

    # Training

    def on_epoch_start(self, fetcher: _DataFetcher) -> None:
        """Called before the epoch loop takes its first batch."""
        tracker = self._recorder.loader_tracker
        if self._is_loading and tracker is not None and not tracker.has_iterator:
            iter(fetcher)  # for the trial run of a finder
        self._recorder.on_epoch_start()
        self._state_after_fit = None
        self._end_hooks.should_step_plateau = None
        self._end_hooks.should_skip_epoch_end_hooks = False
        if (state := self._loaded_state) is not None:
            self._loaded_state = None
            self._continue_epoch(state, fetcher)

    def _continue_epoch(self, state: dict[str, Any], fetcher: _DataFetcher) -> None:
        """Restores the state of an open epoch, and finishes the batch in which the checkpoint was saved."""
        trainer = self.trainer
        epoch_loop = trainer.fit_loop.epoch_loop
        phase = _Phase(state["phase"])
        if isinstance(fetcher, _DataLoaderIterDataFetcher):
            fetcher.fetched = state["data"]["batches"]
        epoch_loop.on_iteration_done()
        self._end_hooks.resumed_batch_count = epoch_loop.batch_progress.total.processed
        self._recorder.continue_from(state)
        self._end_hooks.should_step_plateau = state["steps_schedulers"] or not state["is_last_batch"]
        self._should_exhaust_loaders = not state["is_last_batch"]
        self._end_hooks.should_skip_epoch_end_hooks = phase == _Phase.BATCH_END and epoch_loop._is_training_done
        if clauses := diagnostics._check_unfinished_hooks(trainer, phase, epoch_loop._is_training_done):
            diagnostics._warn_between_hooks(clauses)
        # The loaders of a finished epoch can have another length now: in another layout, or because a hook that counts
        # its calls has returned those of the next epoch. The validation at the end of the epoch is still due.
        val_check_batch = trainer.val_check_batch
        restorer = self._loader_setup.restorer
        has_other_data = restorer is not None and not restorer.is_same_data
        is_length_stale = self._loader_setup.is_reload_due(state) or (state["is_last_batch"] and has_other_data)
        if is_length_stale and val_check_batch == trainer.num_training_batches:
            trainer.val_check_batch = epoch_loop.batch_progress.current.ready

        if state["logged"] and epoch_loop.batch_progress.current.processed:
            logged_values._restore_results(trainer, state["logged"])
            trainer._logger_connector._first_loop_iter = False  # `self.log` resets its values in a first batch
            if phase == _Phase.BATCH_END:
                trainer._logger_connector.on_batch_end()
        if phase in _AFTER_STEP:
            epoch_loop._skip_next_val = phase == _Phase.VALIDATION_END
            epoch_loop.on_advance_end(fetcher)
        trainer.val_check_batch = val_check_batch

    def on_validation_start(self) -> None:
        """Called before each validation in ``fit``, except for the sanity check."""
        self._recorder.on_validation_start()

    def iterate_callbacks(self, hook_name: str, candidates: Iterable[Callback]) -> Iterator[Callback]:
        """See :meth:`_EndHookCaller.iterate_callbacks`."""
        return self._end_hooks.iterate_callbacks(hook_name, candidates)

    def on_batch_end(self) -> None:
        """Called after the validation and the schedulers that follow a batch."""
        self._recorder.on_batch_end()
        if self.is_restoring and self._end_hooks.has_trained_since_resume():  # so the workers have produced a batch
            self.is_restoring = False
            if self._loader_setup.restorer is not None:
                self._inexact_reasons += self._loader_setup.restorer.get_inexact_reasons()
                self._loader_setup.restorer = None
            if self._inexact_reasons:
                diagnostics._warn_inexact(self._inexact_reasons, self._was_mid_epoch)

    def on_epoch_end(self) -> None:
        """Called before the ``on_train_epoch_end`` hooks."""
        fit_loop = self.trainer.fit_loop
        self._recorder.on_epoch_end()
        if self._should_exhaust_loaders and fit_loop._combined_loader is not None:
            self._should_exhaust_loaders = False
            dataloaders._exhaust_stateful_loaders(fit_loop._combined_loader, self._recorder.get_fetched_count())

    def call_module_epoch_end(self) -> None:
        """See :meth:`_EndHookCaller.call_module_epoch_end`."""
        self._end_hooks.call_module_epoch_end()

    @property
    def should_step_plateau_schedulers(self) -> bool:
        """See :attr:`_EndHookCaller.should_step_plateau_schedulers`."""
        return self._end_hooks.should_step_plateau_schedulers

    def on_teardown(self) -> None:
        """Keeps the position for a save after ``fit``, and gives the program its own RNG state back."""
        trainer = self.trainer
        if trainer.state.fn != TrainerFn.FITTING:
            return
        self._is_loading = False
        self._loader_setup.early_dataloaders = None
        with suppress(Exception):  # a loader whose error has ended the run may raise again
            loader_states = trainer.fit_loop.on_save_checkpoint().get("combined_loader", [])
            self._state_after_fit = self._recorder.capture_state(loader_states)
        if self._program_rng_state is not None:
            _set_rng_state(self._program_rng_state, trainer.strategy.root_device)
            self._program_rng_state = None

    # Queries

    def is_in_window(self) -> bool:
        """See :meth:`_StateRecorder.is_in_window`."""
        return self._recorder.is_in_window()

    def has_other_weights(self) -> bool:
        """See :meth:`_StateRecorder.has_other_weights`."""
        return self._recorder.has_other_weights()

    # Saving

    def add_to(self, checkpoint: dict[str, Any]) -> None:
        """Adds the resume state to ``checkpoint``. Rank 0 waits, with a timeout, for the other ranks to call this."""
        trainer = self.trainer
        fit_loop = trainer.fit_loop
        fit_loop_state = _get_loop_entry(checkpoint, "fit_loop")
        loader_states = _get_loader_states(fit_loop_state)
        state = self._loaded_state or self._state_after_fit or self._recorder.capture_state(loader_states)
        if state is None or not fit_loop_state:
            return
        rank_states: list[dict[str, Any] | None] = [None] * trainer.world_size
        rank_states[trainer.global_rank] = dict(state)
        is_distributed = _distributed_is_initialized() and 1 < trainer.world_size == torch.distributed.get_world_size()
        if is_distributed and not _is_rank_local_save(trainer):
            batch_count = fit_loop.epoch_loop.batch_progress.total.processed
            save_id = f"{self._fit_id}/{state['epoch']}/{batch_count}/{state['phase']}"
            group_timeout = getattr(trainer.strategy, "_timeout", None)
            rank_states = self._state_exchange.gather_states(dict(state), save_id, group_timeout)
        _write_entry(trainer, checkpoint, rank_states)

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
"""Creates the loaders and iterators of a run, in a resumed one as they were when the checkpoint was saved."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import deepcopy
from typing import Any

import lightning.pytorch as pl
from lightning.pytorch.loops.fetchers import _DataFetcher
from lightning.pytorch.loops.progress import _ProcessedTracker
from lightning.pytorch.loops.resume import callbacks, dataloaders, diagnostics, resharding
from lightning.pytorch.loops.resume.diagnostics import _AFTER_EPOCH, _AFTER_STEP, _Phase
from lightning.pytorch.loops.resume.position import _is_fit_done
from lightning.pytorch.loops.resume.recorder import _is_epoch_finished, _StateRecorder
from lightning.pytorch.utilities.combined_loader import CombinedLoader
from lightning.pytorch.utilities.rng_state import (
    _deserialize_rng_state,
    _get_rng_state,
    _preserve_rng_state,
    _serialize_rng_state,
    _set_rng_state,
)
from lightning.pytorch.utilities.worker_groups import _isolate_worker_groups


class _LoaderSetup:
    """Calls ``train_dataloader`` and ``iter`` for one call of ``fit``.

    Args:
        trainer: The trainer of the run.
        recorder: Receives a tracker for each result of ``train_dataloader``.
        inexact_reasons: The list to which this object appends why the resume is not exact.

    Attributes:
        early_dataloaders: The result of a call that came before the loops were restored, until the run takes it.
        is_data_pending: Whether the next iterator must start at the loaded position.
        has_datamodule_state: Whether the checkpoint has a state of the ``LightningDataModule``.
        program_seed: The seed that the program had set when the checkpoint was loaded.
        restorer: Has moved the loaders to the loaded position. It is kept until the first batch has finished.

    """

    def __init__(self, trainer: "pl.Trainer", recorder: _StateRecorder, inexact_reasons: list[str]) -> None:
        self.trainer = trainer
        self.early_dataloaders: Any = None
        self.is_data_pending = False
        self.has_datamodule_state = False
        self.program_seed = 0
        self.restorer: dataloaders._PositionRestorer | None = None
        self._recorder = recorder
        self._inexact_reasons = inexact_reasons
        self._starts_with_new_loaders = False

    def request_dataloaders(self, call_hook: Callable[[], Any], state: dict[str, Any] | None) -> Any:
        """Returns the result of ``train_dataloader``, which ``call_hook`` calls.

        With a loaded ``state``, the hook sees the RNG state and the epoch in which it had returned the saved loaders.

        """
        early_dataloaders = self.early_dataloaders
        self.early_dataloaders = None
        self._recorder.state_at_early_epoch_end = None
        if early_dataloaders is not None and not self.trainer.reload_dataloaders_every_n_epochs:
            call_hook = lambda: early_dataloaders
        if state is None or not self.is_data_pending:
            return self._call_train_dataloader(call_hook)

        is_reload_due = self.is_reload_due(state)
        is_disposable = state["data"].get("is_disposable", False)
        if is_reload_due and is_disposable and state["phase"] in _AFTER_EPOCH and not _is_fit_done(self.trainer):
            self._starts_with_new_loaders = True
            _set_rng_state(_deserialize_rng_state(state["random"]), self.trainer.strategy.root_device)
            return self._call_train_dataloader(call_hook)

        epoch_progress = self.trainer.fit_loop.epoch_progress.current
        current_epoch = epoch_progress.completed
        if self.trainer.reload_dataloaders_every_n_epochs and state["reloaded"][0] >= 0:
            epoch_progress.completed = state["reloaded"][0]
        _restore_request_rng_state(state)
        try:
            with self._preserve_datamodule_state(is_enabled=is_reload_due):
                return self._call_train_dataloader(call_hook)
        finally:
            epoch_progress.completed = current_epoch

    def request_early_dataloaders(self, call_hook: Callable[[], Any], rank_states: list[Any]) -> Any:
        """Returns the result of ``train_dataloader`` before the loops are restored, and keeps it for the run."""
        trainer = self.trainer
        state = rank_states[trainer.global_rank] if len(rank_states) == trainer.world_size else None
        with self._preserve_datamodule_state(is_enabled=bool(trainer.reload_dataloaders_every_n_epochs)):
            if state is None:
                loaders = self._call_train_dataloader(call_hook)
            else:
                with _preserve_rng_state():
                    _restore_request_rng_state(state)
                    loaders = self._call_train_dataloader(call_hook)
        self.early_dataloaders = loaders
        return loaders

    def _call_train_dataloader(self, call_hook: Callable[[], Any]) -> Any:
        previous_tracker = self._recorder.loader_tracker
        self._recorder.loader_tracker = dataloaders._DataLoaderTracker()
        self._recorder.loader_tracker.loaders = previous_tracker.loaders if previous_tracker is not None else []
        return self._recorder.datamodule_tracker.call_train_dataloader(call_hook)

    @contextmanager
    def _preserve_datamodule_state(self, is_enabled: bool) -> Iterator[None]:
        """Undoes the effect on the ``LightningDataModule`` of a ``train_dataloader`` call that yields no batch."""
        datamodule = self.trainer.datamodule
        state = deepcopy(datamodule.state_dict()) if is_enabled and datamodule is not None else None
        yield
        if state and datamodule is not None:
            datamodule.load_state_dict(state)

    def is_reload_due(self, state: dict[str, Any]) -> bool:
        """Returns whether ``train_dataloader`` is called again before the saved loaders would yield another batch."""
        interval = self.trainer.reload_dataloaders_every_n_epochs
        return bool(interval) and _is_epoch_finished(state) and state["epoch"] + 1 - state["reloaded"][0] >= interval

    def create_iterator(self, fetcher: _DataFetcher, state: dict[str, Any] | None, is_loading: bool) -> None:
        """Calls ``iter`` on ``fetcher``, at the position in ``state``. If ``is_loading``, only prepares it."""
        tracker = self._recorder.loader_tracker
        assert tracker is not None
        combined_loader = fetcher.combined_loader
        combined_loader._tracker = tracker
        # Until the first `iter`, the tracker has the loaders of the previous call.
        is_rebuilt = bool(tracker.loaders) and not dataloaders._has_shared_state(
            tracker.loaders, combined_loader.flattened
        )
        tracker.is_rebuilt_on_reload = is_rebuilt or self._starts_with_new_loaders
        tracker.should_copy_states = callbacks._can_save_mid_epoch(self.trainer) or self._recorder.is_near_max_steps()
        is_data_pending = self.is_data_pending
        self.is_data_pending = False
        if is_loading:
            dataloaders._set_up_without_iterators(fetcher)
        elif state is None or not is_data_pending:
            iter(fetcher)
        elif self._starts_with_new_loaders:
            iter(fetcher)
            rng_state = _get_rng_state(self.trainer.strategy.root_device, self._recorder.get_generators())
            state["random"] = _serialize_rng_state(rng_state)
            state["reloaded"] = [self.trainer.current_epoch, state["reloaded"][1]]
        else:
            resharded = self._reshard_epoch(state, combined_loader)
            self.restorer = dataloaders._PositionRestorer(
                fetcher, tracker, state["data"], _is_epoch_finished(state), self.has_datamodule_state, resharded
            )
            self.restorer.create_iterator(state["epoch"], self.program_seed)

    def _reshard_epoch(self, state: dict[str, Any], loader: CombinedLoader) -> resharding._ReshardedEpoch | None:
        """Shards the saved epoch anew if the layout has changed in it, and moves the position to the new batches."""
        order = state["data"].get("order")
        if order is None or self.has_datamodule_state or _is_epoch_finished(state):
            return None
        # The gradients of an unfinished accumulation window are not saved, so its samples do not count as consumed.
        saved_count = state["data"]["batches"]
        resharded = resharding._reshard_epoch(
            loader.flattened,
            order,
            batch_count=saved_count - saved_count % state["window_size"],
            window_size=self.trainer.accumulate_grad_batches,
            max_batch_count=loader.limits[0] if loader.limits else math.inf,
        )
        if resharded is None:
            return None
        if resharded.order != order or resharded.repeated_sample_count:
            reason = diagnostics._format_resharding_reason(
                resharded.repeated_sample_count, order.get("is_shared", True)
            )
            self._inexact_reasons.append(reason)
        batch_count = resharded.skipped_batch_count
        state["data"] = {**state["data"], "batches": batch_count, "order": resharded.order}
        state["window_size"] = self.trainer.accumulate_grad_batches
        self.trainer.fit_loop.epoch_loop.batch_progress.current = _ProcessedTracker(
            ready=batch_count, started=batch_count, processed=batch_count, completed=batch_count
        )
        if batch_count == 0 and state["phase"] in _AFTER_STEP:
            state["phase"] = _Phase.VALIDATION_END.value  # or every validation interval would count as complete
        return resharded

    def start_validation_workers(self) -> None:
        """Starts persistent workers now, because that draws a random number which the saved run had drawn already."""
        val_loop = self.trainer.fit_loop.epoch_loop.val_loop
        combined_loader: Any = val_loop._combined_loader
        if not self._recorder.has_persistent_validation_workers() or val_loop.skip:
            return
        self.trainer.validating = True
        val_loop.reset()
        with _isolate_worker_groups(combined_loader.flattened):
            for loader, iterable in zip(combined_loader.flattened, combined_loader._iterator.iterables):
                if dataloaders._has_persistent_workers(loader):
                    iter(iterable)
        self.trainer.training = True


def _set_up_validation(trainer: "pl.Trainer") -> None:
    trainer.validating = True
    trainer.fit_loop.epoch_loop.val_loop.setup_data()
    trainer.training = True


def _restore_request_rng_state(state: dict[str, Any]) -> None:
    """Restores the RNG state of the saved call of ``train_dataloader``, unless a stream would replay its samples."""
    data_state = state["data"]
    if not data_state.get("has_stateless_stream") or not data_state["batches"] or _is_epoch_finished(state):
        _set_rng_state(_deserialize_rng_state(data_state["random"]["request"]))

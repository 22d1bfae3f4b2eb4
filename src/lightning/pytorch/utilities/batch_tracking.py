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
"""Tracks which samples are in each batch of a ``CombinedLoader``, and which samples and batches failed to load."""

import threading
from collections import deque
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, NamedTuple, Optional

from torch.utils.data import default_collate, default_convert
from typing_extensions import override

import lightning.pytorch as pl
from lightning.fabric.invalid_loss.data_errors import (
    _UNREADABLE_REASON,
    _CapturedException,
    _CatchTypes,
    _FetchResult,
    _format_fatal_error,
    _normalize_index,
    _SampleErrorLog,
    _SampleIndex,
)
from lightning.fabric.invalid_loss.dataloader import (
    _check_bad_samples_support,
    _get_unsupported_loader_reason,
    _LoaderWrapper,
)
from lightning.fabric.invalid_loss.exceptions import InvalidLossError
from lightning.fabric.invalid_loss.policy import InvalidLossPolicy
from lightning.fabric.invalid_loss.read_timeout import _check_read_timeout_support
from lightning.fabric.invalid_loss.worker_monitor import _WORKER_DIED_REASON
from lightning.fabric.utilities.data import sized_len
from lightning.pytorch.utilities.rank_zero import rank_zero_warn
from lightning.pytorch.utilities.signature_utils import is_param_in_hook_signature

_MAX_PREFETCHED_BATCHES = 4  # more than any data fetcher holds


class _MissingBatch:
    """The placeholder that a data fetcher yields when it has no batch.

    Attributes:
        reason: Why the microbatch does not contribute to the gradient.
        fatal_error: Why the dataset cannot be read any more, or ``None``.

    """

    reason = "none"
    fatal_error: str | None = None

    def raise_if_failed(self) -> None:
        """Raises the error behind this placeholder, if there is one. Called where no guard handles missing batches."""


class _UnreadableBatch(_MissingBatch):
    """The placeholder for a batch of which no sample could be read."""

    reason = _UNREADABLE_REASON

    def __init__(self, fatal_error: str | None) -> None:
        self.fatal_error = fatal_error

    @override
    def raise_if_failed(self) -> None:
        if self.fatal_error is not None:
            raise InvalidLossError(_format_fatal_error(self.fatal_error))


class _FailedBatch(_MissingBatch):
    """The placeholder for a batch whose loading raised an ``exception`` that is one of ``catch_types``."""

    reason = "exception"

    def __init__(self, exception: _CapturedException, catch_types: _CatchTypes) -> None:
        self.exception = exception
        self._catch_types = catch_types

    @override
    def raise_if_failed(self) -> None:
        self.exception.reraise(self._catch_types)


class _BatchLocation(NamedTuple):
    """The origin of a batch or a sample.

    Attributes:
        epoch: The current epoch.
        batch_idx: The batch's index, or ``None`` for samples that a worker was reading ahead.
        indices: The samples' indices in ``dataset``, if they are known.
        dataset: The loader's dataset.
        dataloader_idx: The loader's index, or ``None`` if there is only one loader.
        stage: The loader's stage, or ``None`` if that is the stage that is running.

    """

    epoch: int
    batch_idx: int | None
    indices: list[_SampleIndex] | None = None
    dataset: Any = None
    dataloader_idx: int | None = None
    stage: str | None = None


class _BatchTracker:
    """Wraps the loaders of a ``CombinedLoader``, and separates their batches from the fetch results.

    Args:
        trainer: The ``Trainer`` that reads the loaders.
        loaders: The user's loaders.
        hook_name: The name of the hook that returned them, for messages.
        policy: Has the options for bad samples and exceptions.
        strict: Whether a loader that ``bad_samples`` does not support is an error, as opposed to a warning.

    Attributes:
        wrappers: The wrapper of each loader.
        error_log: The sample errors that have not been sent to the other ranks yet.
        current_results: The fetch result of each loader that contributes to the current batch.

    """

    def __init__(
        self, trainer: "pl.Trainer", loaders: list, hook_name: str, policy: InvalidLossPolicy, strict: bool = True
    ) -> None:
        self._trainer = trainer
        self._policy = policy
        self._rank = trainer.global_rank
        self._strict = strict
        training_step = trainer.lightning_module.training_step
        self._step_takes_iterator = is_param_in_hook_signature(training_step, "dataloader_iter", explicit=True)
        self._readable_indices_by_dataset = trainer._invalid_loss_connector.readable_samples
        self._loader_names = [f"`{hook_name}`"]
        if len(loaders) > 1:
            self._loader_names = [f"`{hook_name}` {index}" for index in range(len(loaders))]
        self._prefetched_results: deque[list[_FetchResult]] = deque(maxlen=_MAX_PREFETCHED_BATCHES)
        self.wrappers = [self._wrap_loader(index, loader) for index, loader in enumerate(loaders)]
        self.error_log = _SampleErrorLog(policy.bad_samples)
        self.current_results: list[_FetchResult] = []

    @classmethod
    def create_for_training(cls, trainer: "pl.Trainer", loaders: list) -> Optional["_BatchTracker"]:
        """Returns a tracker for the training ``loaders``, or ``None`` if neither an option nor a recorder needs one."""
        connector = trainer._invalid_loss_connector
        policy = connector.get_chosen_policy() or InvalidLossPolicy()
        connector.training_data_policy = policy
        needs_indices = _has_recorder(trainer) and len(loaders) == 1 and not _get_unsupported_loader_reason(loaders[0])
        if policy.bad_samples or policy.catch or needs_indices:
            return cls(trainer, loaders, "train_dataloader", policy)
        return None

    @classmethod
    def create_for_evaluation(cls, loop: Any, combined_loader: Any) -> Optional["_BatchTracker"]:
        """Returns a tracker for an evaluation ``loop``, or ``None``. An existing one is reused, to keep its workers."""
        trainer = loop.trainer
        policy = trainer._invalid_loss_connector.get_chosen_policy()
        if policy is None:
            return None
        policy = replace(
            policy, bad_samples=policy.bad_samples and "drop", catch=policy.catch if policy.evaluation else ()
        )
        if not (policy.bad_samples or policy.catch or (policy.evaluation and _has_recorder(trainer))):
            return None
        if combined_loader._batch_tracker is not None:
            return combined_loader._batch_tracker
        return cls(trainer, combined_loader.flattened, loop._data_source.name, policy, strict=False)

    def start_epoch(self, loaders: list[Iterable]) -> list[Iterable]:
        """Returns the wrappers to iterate over in place of ``loaders``, of which a callback may have replaced some."""
        self._prefetched_results.clear()
        for index, loader in enumerate(loaders):
            if loader is not self.wrappers[index].loader:
                self.wrappers[index] = self._wrap_loader(index, loader)
            self.wrappers[index].start_epoch()
        return list(self.wrappers)

    def unpack_output(self, output: tuple[Any, int, int], is_sequential: bool) -> tuple[Any, int, int]:
        """Removes the fetch results from the ``output`` of a ``CombinedLoader``'s iterator, and records their errors.

        Returns:
            The batch, ``batch_idx`` and ``dataloader_idx``. If any loader has failed, the batch is a
            :class:`_MissingBatch`.

        """
        items, batch_idx, dataloader_idx = output
        batches: list[Any] = []
        results: list[_FetchResult] = []
        for loader_index, item in enumerate([items] if is_sequential else items, dataloader_idx):
            if item is None:  # This loader is exhausted.
                batches.append(None)
                continue
            batch, result = item
            batches.append(batch)
            results.append(result)
            if result.unreadable or result.fatal_error:
                self._record_errors(result, batch_idx, loader_index)
        self._prefetched_results.append(results)
        if self.error_log.unreadable and (unreadable_count := sum(len(result.unreadable) for result in results)):
            self.error_log.batch_fraction += unreadable_count / sum(result.requested_count for result in results)
        if any(result.is_batch_missing for result in results):
            return self._create_missing_batch(results), batch_idx, dataloader_idx
        return batches[0] if is_sequential else batches, batch_idx, dataloader_idx

    @staticmethod
    def advance_training(trainer: "pl.Trainer") -> None:
        """Calls :meth:`advance` on the tracker of the training loaders, if there is one."""
        if (tracker := _get_training_tracker(trainer)) is not None:
            tracker.advance()

    def advance(self) -> None:
        """Updates ``current_results`` when the loop takes a batch from its fetcher, which may have read ahead."""
        self.current_results = self._prefetched_results.popleft() if self._prefetched_results else []

    def get_current_location(self, batch_idx: int, loader_index: int = 0) -> _BatchLocation:
        """Returns the location of the current batch. It has indices if the batch is from one map-style dataset."""
        indices = None
        if len(self.current_results) == 1 and not _get_unsupported_loader_reason(self.wrappers[loader_index].loader):
            indices = [_normalize_index(index) for index in self.current_results[0].indices]
        return self._create_location(batch_idx, loader_index, indices)

    def report_dead_workers(self, error: Exception, stage: str) -> None:
        """Adds the samples that dead workers were reading to the message of ``error``, and to the recorder's list."""
        for loader_index, wrapper in enumerate(self.wrappers):
            if wrapper.worker_monitor is None:
                continue
            if threading.current_thread() is threading.main_thread():
                # The error for a second dead worker must not interrupt this report.
                self._trainer._signal_connector.preemption.worker_deaths.install()
            for death in wrapper.worker_monitor.annotate_error(error, self._loader_names[loader_index]):
                if death.indices:
                    location = self._create_location(None, loader_index, death.indices)._replace(stage=stage)
                    _report_lost_data(self._trainer, location, _WORKER_DIED_REASON, death.description)

    def _create_location(
        self, batch_idx: int | None, loader_index: int, indices: list[_SampleIndex] | None
    ) -> _BatchLocation:
        dataset = getattr(self.wrappers[loader_index].loader, "dataset", None)
        dataloader_idx = loader_index if len(self.wrappers) > 1 else None
        return _BatchLocation(self._trainer.current_epoch, batch_idx, indices, dataset, dataloader_idx)

    def _record_errors(self, result: _FetchResult, batch_idx: int, loader_index: int) -> None:
        """Adds the errors in ``result`` to the error log and to the recorder's list."""
        self.error_log.add_errors(result, self._loader_names[loader_index], self._rank)
        for index, error in result.unreadable:
            location = self._create_location(batch_idx, loader_index, [index])
            _report_lost_data(self._trainer, location, _UNREADABLE_REASON, error)

    def _create_missing_batch(self, results: list[_FetchResult]) -> _MissingBatch:
        """Returns the placeholder for a failed batch. A fatal error takes precedence over a caught exception."""
        if not self.error_log.fatal_error:
            for result in results:
                if result.exception is not None:
                    return _FailedBatch(result.exception, self._policy.catch)
        return _UnreadableBatch(self.error_log.fatal_error)

    def _wrap_loader(self, loader_index: int, loader: Any) -> _LoaderWrapper:
        policy = self._policy
        loader_name = self._loader_names[loader_index]
        if policy.bad_samples and not self._strict and (reason := _get_unsupported_loader_reason(loader)):
            rank_zero_warn(f"`bad_samples` is ignored for {loader_name}, because {reason}.")
            policy = replace(policy, bad_samples=None, read_timeout=None)
        wrapper = _LoaderWrapper(loader, policy)
        wrapper.should_prefetch_after_error = self._step_takes_iterator
        if policy.bad_samples:
            # A reloaded loader of the same dataset inherits the indices that are known to be readable.
            key = (loader_name, type(loader.dataset), sized_len(loader.dataset))
            wrapper.readable_indices = self._readable_indices_by_dataset.setdefault(key, wrapper.readable_indices)
        return wrapper


def _check_evaluation_loaders(trainer: "pl.Trainer", loaders: list) -> None:
    """Raises ``MisconfigurationException`` if ``bad_samples`` or ``read_timeout`` does not support one of ``loaders``.

    Once ``fit`` has trained, an error would lose that work, so the tracker warns and ignores these options instead.

    """
    policy = trainer._invalid_loss_connector.get_chosen_policy()
    if policy is not None and policy.bad_samples and not trainer._training_guard.state.has_reduced_status:
        for loader in loaders:
            _check_bad_samples_support(loader)
            if policy.read_timeout is not None and loader.num_workers == 0:
                _check_read_timeout_support()


def _report_dead_workers(trainer: "pl.Trainer", error: BaseException) -> None:
    """Reports the dead workers of all loaders when ``error`` ends a run, unless a signal may have killed them.

    Under the start method ``fork``, torch raises the error anywhere in the main thread, also during another stage.

    """
    if not isinstance(error, Exception) or trainer.received_sigterm:
        return
    for stage, loop in (
        ("train", trainer.fit_loop),
        ("validate", trainer.fit_loop.epoch_loop.val_loop),
        ("validate", trainer.validate_loop),
        ("test", trainer.test_loop),
    ):
        if (tracker := getattr(loop._combined_loader, "_batch_tracker", None)) is not None:
            tracker.report_dead_workers(error, stage)


def _has_recorder(trainer: "pl.Trainer") -> bool:
    return any(isinstance(callback, pl.callbacks.InvalidBatchRecorder) for callback in trainer.callbacks)


def _report_lost_data(trainer: "pl.Trainer", location: _BatchLocation, reason: str, error: str | None) -> None:
    """Adds what no callback hook reports to the recorder's list: an unreadable sample, or an evaluation batch."""
    if trainer.sanity_checking and reason != _WORKER_DIED_REASON:  # Otherwise validation reads the same data again.
        return
    for callback in trainer.callbacks:
        if isinstance(callback, pl.callbacks.InvalidBatchRecorder):
            callback._log_lost_data(trainer, location, reason, error)


def _get_training_tracker(trainer: "pl.Trainer") -> _BatchTracker | None:
    return getattr(trainer.fit_loop._combined_loader, "_batch_tracker", None)


def _get_failed_streams(combined_loader: Any) -> dict[int, _LoaderWrapper]:
    """Returns the loaders of ``combined_loader`` whose stream has raised in the current epoch, by their index."""
    tracker = getattr(combined_loader, "_batch_tracker", None)
    if tracker is None:
        return {}
    return {index: wrapper for index, wrapper in enumerate(tracker.wrappers) if wrapper.has_iterator_error}


def _get_training_location(trainer: "pl.Trainer", batch_idx: int) -> _BatchLocation:
    """Returns the location of the current training batch. It has indices if there is one map-style loader."""
    tracker = _get_training_tracker(trainer)
    if tracker is None or len(tracker.wrappers) != 1:
        return _BatchLocation(trainer.current_epoch, batch_idx)
    return tracker.get_current_location(batch_idx)


def _has_custom_collate(trainer: "pl.Trainer") -> bool:
    """Returns whether the first training loader is known to have a ``collate_fn`` other than torch's defaults."""
    tracker = _get_training_tracker(trainer)
    if tracker is None:
        return False
    collate_fn = getattr(tracker.wrappers[0].loader, "collate_fn", default_collate)
    return collate_fn not in (default_collate, default_convert)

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
"""Lets a rank reach its stop after the signal has also killed its ``DataLoader`` workers."""

import logging
import signal
from collections.abc import Callable
from typing import Any, TypeVar

import torch

import lightning.pytorch as pl
from lightning.fabric.utilities.seed import _collect_rng_states, _set_rng_states
from lightning.pytorch.loops.fetchers import _DataFetcher
from lightning.pytorch.loops.resume.dataloaders import _PositionRestorer
from lightning.pytorch.utilities.combined_loader import CombinedLoader, _shutdown_workers_and_reset_iterator
from lightning.pytorch.utilities.rank_zero import rank_prefixed_message
from lightning.pytorch.utilities.seed import isolate_rng

log = logging.getLogger(__name__)

_ReadResult = TypeVar("_ReadResult")
# torch raises the first for a dead worker. The others come from its connections, or from those of the fork server.
_WORKER_ERRORS = (RuntimeError, OSError, EOFError)


class _WorkerDeathMonitor:
    """Intercepts torch's ``SIGCHLD`` handler, which raises anywhere in the main thread: in backward, or in a save."""

    def __init__(self) -> None:
        self._is_installed = False
        self._is_reading = False
        self._deferred_message: str | None = None

    def install(self) -> None:
        """Wraps the current ``SIGCHLD`` handler, until the ``Trainer`` restores all handlers in its teardown."""
        previous_handler = signal.getsignal(signal.SIGCHLD)
        if self._is_installed or not callable(previous_handler):
            return

        def handle_sigchld(signum: int, frame: Any) -> None:
            try:
                previous_handler(signum, frame)
            except RuntimeError as error:
                if self._is_reading:
                    raise  # the read could block forever on a batch that the worker had sent in part
                self._deferred_message = str(error)

        signal.signal(signal.SIGCHLD, handle_sigchld)
        self._is_installed = True

    def read(self, read_fn: Callable[[Any], _ReadResult], loader: Any) -> _ReadResult:
        """Returns ``read_fn(loader)``.

        Raises:
            RuntimeError: If a worker dies during that call, or has died since the previous one.

        """
        self._is_reading = True
        try:
            if (message := self._deferred_message) is not None:
                self._deferred_message = None
                raise RuntimeError(message)
            return read_fn(loader)
        finally:
            self._is_reading = False


class _LoaderRecovery:
    """Handles a ``CombinedLoader``'s first error after a signal.

    The run stops in place of that read if all ranks can. Otherwise this rank needs more batches, because its window is
    open or the other ranks wait for it in a collective. It then starts new workers at the same position.

    """

    def __init__(self, trainer: "pl.Trainer", is_training: bool) -> None:
        self._trainer = trainer
        self._is_training = is_training
        self._read_count = 0
        self._is_restarting = False

    def read(self, read_fn: Callable[[Any], _ReadResult], combined: CombinedLoader, is_start: bool) -> _ReadResult:
        """Returns ``read_fn(combined)``, which is ``iter`` if ``is_start``, and otherwise ``next``.

        Raises:
            SIGTERMException: If the read has failed after a signal, and the run stops here.

        """
        if self._is_restarting:
            return read_fn(combined)
        self._read_count = 0 if is_start else self._read_count + 1
        rng_states = _collect_rng_states(include_cuda=False) if is_start else None
        preemption = self._trainer._signal_connector.preemption
        try:
            return preemption.worker_deaths.read(read_fn, combined)
        except _WORKER_ERRORS as error:
            if not self._trainer.received_sigterm:
                raise
            log.warning(
                rank_prefixed_message(f"A loader has failed after the signal: {error}", self._trainer.global_rank)
            )
        # At the start of a training epoch, a checkpoint would not resume exactly: the start hooks have already run.
        if not (is_start and self._is_training):
            preemption.stop_for_loader_error()
        self._is_restarting = True
        try:
            if rng_states is not None:
                _shut_down_workers(combined)
                _set_rng_states(rng_states)
            else:
                with isolate_rng():
                    self._restart_at_position(combined)
            return read_fn(combined)
        finally:
            self._is_restarting = False

    def _restart_at_position(self, combined: CombinedLoader) -> None:
        """Replaces the iterator with one whose next batch is the one that has failed."""
        assert combined._iterator is not None
        if not self._is_training:
            _shut_down_workers(combined)
            iterator = iter(combined)._iterator
            assert iterator is not None
            for _ in range(self._read_count - 1):
                next(iterator)
            return
        tracker = combined._tracker
        state = tracker.state_dict(combined._iterator._idx, combined._state_dicts())
        _shut_down_workers(combined)
        fetcher = _DataFetcher()  # the loop's own fetcher keeps its count, and the batches that it has read ahead
        fetcher.setup(combined)
        restorer = _PositionRestorer(
            fetcher, tracker, state, is_epoch_finished=False, has_datamodule_state=False, resharded=tracker.resharded
        )
        restorer.create_iterator(self._trainer.fit_loop.epoch_progress.current.processed, torch.initial_seed())


def _shut_down_workers(combined: CombinedLoader) -> None:
    """Discards the iterators of all loaders, including those with persistent workers."""
    if combined._iterator is not None:
        combined._iterator.reset()
    for wrapper in combined._batch_tracker.wrappers if combined._batch_tracker is not None else ():
        wrapper.persistent_iterator = None
    for loader in combined.flattened:
        _shutdown_workers_and_reset_iterator(loader)

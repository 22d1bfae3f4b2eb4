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
"""Runs the evaluation of a sharded model, whose forward pass needs every rank even if some have no batch."""

from collections.abc import Callable
from enum import IntEnum
from typing import Any, NamedTuple

from typing_extensions import override

from lightning.fabric.invalid_loss.data_errors import _should_catch
from lightning.fabric.invalid_loss.device_transfer import _stack_on_device
from lightning.fabric.invalid_loss.dummy_batch import _broadcast_first_batch, _shallow_copy
from lightning.fabric.invalid_loss.exceptions import InvalidLossError
from lightning.fabric.invalid_loss.gates import GradientGate, RankGroup
from lightning.fabric.invalid_loss.policy import InvalidLossPolicy
from lightning.pytorch.loops.fetchers import _DataLoaderIterDataFetcher
from lightning.pytorch.loops.invalid_loss.evaluation.guard import _EvaluationGuard
from lightning.pytorch.loops.invalid_loss.metrics import _MetricSnapshot
from lightning.pytorch.trainer import call
from lightning.pytorch.trainer.connectors.logger_connector.result import _ResultCollection
from lightning.pytorch.utilities.batch_tracking import _FailedBatch, _UnreadableBatch
from lightning.pytorch.utilities.exceptions import MisconfigurationException


class _FetchStatus(IntEnum):
    """What a rank has for the next step. The ranks of one data-parallel replica use the maximum of theirs."""

    BATCH = 0
    EXHAUSTED = 1
    NONE = 2
    EXCEPTION = 3


class _ReplicaStatus(NamedTuple):
    """One data-parallel replica's entry in the all-reduce before a step. Each field is the maximum over its ranks."""

    fetch_status: _FetchStatus
    is_running: bool
    lacks_dummy_batch: bool


class _NullBatchLog:
    """Discards the tensors that a step logs."""

    def record(self, *_: Any) -> bool:
        return True


class _LockstepGuard(_EvaluationGuard):
    """Makes all ranks run the same number of steps, because every forward pass is a collective.

    The ranks all-reduce before each step whether they have a batch. A rank without one runs the step on a dummy batch:
    an earlier one of the same dataloader, or another rank's. The batch hooks are not called for it, and what the step
    logs or adds to the module's metrics and lists is discarded.

    Raises:
        MisconfigurationException: If the step takes ``dataloader_iter``.

    """

    def __init__(self, loop: Any, policy: InvalidLossPolicy, ranks: RankGroup, gate: GradientGate | None) -> None:
        super().__init__(loop, policy, ranks, gate)
        if isinstance(loop._data_fetcher, _DataLoaderIterDataFetcher):
            raise MisconfigurationException(
                "With a sharded model, `evaluation=True` and `bad_samples` do not support an evaluation step that takes"
                " `dataloader_iter`, because every rank must run the same number of forward passes. Let the step take"
                " a `batch` instead."
            )
        self._dummy_batch: Any = None
        self._step_count = 0

    @override
    def run_batch(
        self, run_step: Callable[[], None], batch: Any, dataloader_idx: int, uses_dataloader_iter: bool
    ) -> None:
        self._finish_dataloaders(dataloader_idx)
        exception = None
        if isinstance(batch, _FailedBatch):
            local_status = _FetchStatus.EXCEPTION
            exception = batch.exception
        elif batch is None or isinstance(batch, _UnreadableBatch):
            local_status = _FetchStatus.NONE
        else:
            local_status = _FetchStatus.BATCH

        status = self._sync_step(local_status, batch)
        if status is _FetchStatus.BATCH:
            super().run_batch(lambda: self._run_without_catching(run_step), batch, dataloader_idx, uses_dataloader_iter)
        else:
            self._batch_count += 1
            self._drop_batch(_get_drop_reason(status), exception)

    @override
    def _finish_dataloaders(self, stop_idx: int) -> None:
        while self._dataloader_idx < stop_idx:
            while self._sync_step(_FetchStatus.EXHAUSTED) is not None:
                pass
            self._dummy_batch = None
            self._step_count = 0
            super()._finish_dataloaders(self._dataloader_idx + 1)

    def _sync_step(self, local_status: _FetchStatus, batch: Any = None) -> _FetchStatus | None:
        """Exchanges ``local_status``, and runs a dummy batch if only other replicas have a batch.

        Returns:
            The status of this rank's replica, or ``None`` if the dataloader is exhausted on all ranks.

        """
        replicas = self._all_reduce_status(local_status)
        if not any(replica.is_running for replica in replicas):
            return None

        local_replica = replicas[self._ranks.dp_rank]
        status = local_replica.fetch_status
        if status is _FetchStatus.EXHAUSTED and local_replica.is_running:
            status = _FetchStatus.NONE  # Another rank of this replica has a batch, which is lost.
        if status is _FetchStatus.BATCH:
            self._dummy_batch = _shallow_copy(batch)

        idle_replicas = [replica for replica in replicas if replica.fetch_status is not _FetchStatus.BATCH]
        if len(idle_replicas) < len(replicas):
            if any(replica.lacks_dummy_batch for replica in idle_replicas):
                self._broadcast_dummy_batch()
            if status is not _FetchStatus.BATCH:
                self._run_without_catching(self._run_dummy_step)
        if local_status is _FetchStatus.EXHAUSTED and status is not _FetchStatus.EXHAUSTED:
            self._local_drop_counts[_get_drop_reason(status)] += 1
        self._step_count += 1
        return status

    def _all_reduce_status(self, local_status: _FetchStatus) -> list[_ReplicaStatus]:
        """Returns the status of each data-parallel replica. Every rank must call this."""
        ranks = self._ranks
        rows = [[0, 0, 0] for _ in range(ranks.dp_world_size)]
        rows[ranks.dp_rank] = [int(local_status), local_status is not _FetchStatus.EXHAUSTED, self._dummy_batch is None]
        tensor = _stack_on_device([number for row in rows for number in row], ranks.device)
        ranks.all_reduce(tensor, maximum=True)()
        return [
            _ReplicaStatus(_FetchStatus(int(fetch_status)), bool(is_running), bool(lacks_dummy_batch))
            for fetch_status, is_running, lacks_dummy_batch in tensor.view(ranks.dp_world_size, -1).tolist()
        ]

    def _broadcast_dummy_batch(self) -> None:
        """Gives a dummy batch to the ranks that lack one. Every rank must call this."""
        received_batch = _broadcast_first_batch(self._ranks, self._dummy_batch)
        if received_batch is None:
            raise InvalidLossError(
                "A rank has no evaluation batch, but a sharded model needs every rank to run each step. It cannot use"
                " another rank's batch, because those cannot be pickled. Make the batches picklable, or start each"
                " rank's data with a valid batch."
            )
        if self._dummy_batch is None:
            self._dummy_batch = received_batch

    def _run_dummy_step(self) -> None:
        """Runs the step on the dummy batch, and discards its effects on logs, metrics and the module's lists."""
        loop = self._loop
        trainer = self._trainer
        module = trainer.lightning_module
        connector = trainer._logger_connector
        dataloader_idx = self._dataloader_idx

        batch = trainer.precision_plugin.convert_input(_shallow_copy(self._dummy_batch))
        batch = module._on_before_batch_transfer(batch, dataloader_idx=dataloader_idx)
        batch = call._call_strategy_hook(trainer, "batch_to_device", batch, dataloader_idx=dataloader_idx)
        hook_name = "test_step" if trainer.testing else "validation_step"
        has_several_dataloaders = loop._is_sequential and loop.num_dataloaders > 1
        kwargs = loop._build_kwargs(batch, self._step_count, dataloader_idx if has_several_dataloaders else None)

        snapshot = self._metric_snapshot or _MetricSnapshot(trainer, includes_integer_metrics=True)
        snapshot.take()
        list_lengths = [(value, len(value)) for value in vars(module).values() if type(value) is list]
        previous_fx = connector._current_fx
        loop._results = _ResultCollection(training=False)
        loop._results.batch_log = _NullBatchLog()
        loop._results.batch_size = 1
        try:
            call._call_strategy_hook(trainer, hook_name, *loop._build_step_args_from_hook_kwargs(kwargs, hook_name))
        finally:
            connector._current_fx = previous_fx
            loop._results = self._results
            snapshot.restore_all()
            for items, length in list_lengths:
                del items[length:]

    def _run_without_catching(self, run_step: Callable[[], None]) -> None:
        """Calls ``run_step``, and raises ``InvalidLossError`` for an exception that ``catch`` lists."""
        try:
            run_step()
        except Exception as error:
            if not _should_catch(error, self._policy.catch):
                raise
            raise InvalidLossError(
                f"Rank {self._ranks.rank} raised `{type(error).__name__}` in an evaluation step, but a sharded model"
                " needs the forward pass to finish on every rank. With such a model, `catch` covers only the loading"
                " of batches. Fix the exception's cause, or detect the invalid data in the dataset."
            ) from error


def _get_drop_reason(status: _FetchStatus | None) -> str:
    """Returns the reason under which a batch with ``status`` is counted."""
    return "exception" if status is _FetchStatus.EXCEPTION else "none"

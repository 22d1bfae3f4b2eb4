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
"""Adds the backward calls of all ranks to the accumulation windows.

A call that reduces no gradients communicates nothing, so its record stays in the log until the next sync point.

"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from lightning.fabric.invalid_loss.data_errors import _SAMPLE_ERRORS_KEY
from lightning.fabric.invalid_loss.guard import _DIVERGED_RANKS_MESSAGE, _InvalidLossGuard
from lightning.fabric.invalid_loss.manual.accumulation import _GroupRegistry
from lightning.fabric.invalid_loss.manual.sync import _compute_checksum, _exchange_headers, _SyncHeader, _SyncPointType
from lightning.fabric.invalid_loss.status import _AccumulationWindow, _BatchResult, _RankStatus


class _BackwardRecord(NamedTuple):
    """What one rank knows about one backward call.

    Attributes:
        call_index: The number of earlier backward calls.
        ended_keys: The keys of the groups whose window had ended before the call.
        status: The status of the microbatch. ``None`` if the call is no microbatch, or the record only marks a step.
        reached_keys: The keys of the groups that the call reaches.
        is_ambiguous: Whether those are only the candidates.
        has_weight: Whether the user has given a ``loss_weight``.

    """

    call_index: int
    ended_keys: tuple[int, ...]
    status: _RankStatus | None = None
    reached_keys: tuple[int, ...] = ()
    is_ambiguous: bool = True
    has_weight: bool = False


class _RankPayload(NamedTuple):
    """What one rank sends in the all-gather that follows a sync point whose headers do not suffice.

    Attributes:
        records: Its backward calls since the previous sync point.
        failed_records: Its calls that raised after the ranks had counted them.
        status: Its messages, and at the end of a batch of manual optimization that batch's status.
        plan: What it is about to do, in a form that depends on the type of the sync point.

    """

    records: list[_BackwardRecord]
    failed_records: list[_BackwardRecord]
    status: _RankStatus
    plan: Any


class _RankPosition(NamedTuple):
    """Where a rank is in its program. The ranks are in sync if their positions are equal.

    Attributes:
        point_type: The type of the sync point that it has reached.
        skipped_step_count: The number of optimizer steps that it has skipped.
        progress: The number of all its optimizer steps, and in manual optimization the keys of the trainable groups.

    """

    point_type: _SyncPointType
    skipped_step_count: int
    progress: tuple[int, ...]


class _BackwardLog:
    """Collects the records of this rank's backward calls, and merges them with the other ranks' at each sync point.

    Args:
        guard: The guard of the run.
        groups: The groups, which hold the windows.
        broadcast_buffers: Joins the broadcast of a forward pass that this rank has skipped, given the model's key.

    Attributes:
        records: The calls that the other ranks do not know of yet.
        failed_records: The calls that raised after the ranks had counted them.
        results: The index and the result of each call that has been counted, until the loop publishes them.
        last_reached_keys: The keys of the groups that the last of those calls has reached on any rank.

    """

    def __init__(
        self, guard: _InvalidLossGuard, groups: _GroupRegistry, broadcast_buffers: Callable[[int], None]
    ) -> None:
        self.records: list[_BackwardRecord] = []
        self.failed_records: list[_BackwardRecord] = []
        self.results: list[tuple[int, _BatchResult]] = []
        self.last_reached_keys: set[int] = set()
        self._guard = guard
        self._ranks = guard.ranks
        self._groups = groups
        self._broadcast_buffers = broadcast_buffers

    def sync_ranks(
        self, point_type: _SyncPointType, progress: tuple[int, ...], status: _RankStatus, plan: Any = None
    ) -> list[_RankPayload] | None:
        """Adds the backward calls since the previous sync point to the windows. Every rank must call this.

        The headers suffice if no rank has an invalid loss or a message, and if the ranks' records and ``plan`` differ
        in nothing but weights. Otherwise the ranks all-gather their payloads.

        Args:
            point_type: The type of this sync point.
            progress: See :class:`_RankPosition`.
            status: See :class:`_RankPayload`.
            plan: See :class:`_RankPayload`.

        Returns:
            The payload of each rank, or ``None`` if the headers sufficed.

        Raises:
            InvalidLossError: On every rank, if the ranks have made calls that cannot be matched.

        """
        ranks = self._ranks
        payload = _RankPayload(self.records, self.failed_records, status, plan)
        self.records = []
        self.failed_records = []
        has_details = bool(payload.failed_records or status.reason or status.messages) or any(
            record.status is not None and record.status.reason for record in payload.records
        )
        mean_weight = 0.0
        if ranks.world_size > 1:
            position = _RankPosition(point_type, self._guard.skipped_step_count, progress)
            mean_weight, has_details = self._compare_headers(payload, position, has_details)
        if has_details:
            payloads = ranks.all_gather_object(payload)
            self._merge_payloads(payloads, status)
            return payloads
        for record in payload.records:
            self.add_valid_record(record, mean_weight)
        return None

    def add_valid_record(self, record: _BackwardRecord, mean_weight: float = 0.0) -> None:
        """Adds a call to the windows that is valid on all ranks, or no microbatch on any. This makes no collective.

        Args:
            record: This rank's record of the call.
            mean_weight: The mean weight of the ranks' microbatches, or 0 if they all have this rank's weight.

        """
        self.reset_windows(record.ended_keys)
        if (status := record.status) is not None:
            dp_world_size = self._ranks.dp_world_size
            global_window = _AccumulationWindow(dp_world_size, 0, (mean_weight or status.weight) * dp_world_size)
            local_window = _AccumulationWindow(1, 0, status.weight)
            self._add_result([record], _BatchResult(global_window, local_window=local_window, loss=status.loss))

    def _compare_headers(self, payload: _RankPayload, position: _RankPosition, has_details: bool) -> tuple[float, bool]:
        """Exchanges a summary of this rank's ``payload`` with the other ranks.

        Returns:
            The mean weight of a microbatch, or 0 if each rank has the weights of this one. And whether the payloads
            must be all-gathered.

        Raises:
            InvalidLossError: On every rank, if any rank is at a different ``position``.

        """
        ranks = self._ranks
        records = payload.records
        weights = [record.status.weight for record in records if record.status is not None]
        # The sum of the weights suffices if they all go into the same windows.
        reached_key_sets = {record.reached_keys for record in records if record.status is not None}
        has_common_window = len(reached_key_sets) == 1 and not any(record.ended_keys for record in records[1:])
        structure = [
            (record.ended_keys, record.status is None, record.reached_keys, record.is_ambiguous) for record in records
        ]
        local_header = _SyncHeader(
            point_type=position.point_type,
            position=_compute_checksum((position.skipped_step_count, position.progress)),
            records_checksum=_compute_checksum((structure, payload.plan, None if has_common_window else weights)),
            has_details=has_details,
            weight=sum(weights) if ranks.is_replica_leader else 0.0,
        )
        headers = _exchange_headers(ranks, local_header)()
        while forward_headers := [header for header in headers if header.point_type == _SyncPointType.FORWARD]:
            self._broadcast_buffers(int(forward_headers[0].position))
            headers = _exchange_headers(ranks, local_header)()
        if any(
            header.point_type != position.point_type or header.position != local_header.position for header in headers
        ):
            positions, statuses = zip(*ranks.all_gather_object((position, payload.status)))
            raise self._guard.report_error(_describe_position_mismatch(positions, statuses))
        mean_weight = 0.0
        if has_common_window:
            mean_weight = sum(header.weight for header in headers) / (len(weights) * ranks.dp_world_size)
        should_gather = any(
            header.has_details or header.records_checksum != local_header.records_checksum for header in headers
        )
        return mean_weight, should_gather

    def _merge_payloads(self, payloads: list[_RankPayload], local_status: _RankStatus) -> None:
        """Adds the records in the ``payloads`` of all ranks to the windows."""
        for payload in payloads:
            for record in payload.failed_records:
                self._add_failed_record(record, local_status)
        records_by_rank = [payload.records for payload in payloads]
        if len(set(map(len, records_by_rank))) > 1:
            records_by_rank = self._normalize_call_counts(records_by_rank)
        dp_ranks = [payload.status.dp_rank for payload in payloads]
        # The ranks have their last calls in common, so the records are aligned at the end.
        for distance in range(max(map(len, records_by_rank)), 0, -1):
            records = {
                rank: rank_records[-distance]
                for rank, rank_records in enumerate(records_by_rank)
                if len(rank_records) >= distance
            }
            self.reset_windows([key for record in records.values() for key in record.ended_keys])
            if any(record.status is not None for record in records.values()):
                self._merge_records(records, dp_ranks)
        if self.results:  # The limits count backward calls, so they look for the messages in a call's result.
            call_index, result = self.results[-1]
            if len(result.messages) >= len(payloads):
                messages = [
                    {**payload.status.messages, **call_messages}
                    for payload, call_messages in zip(payloads, result.messages)
                ]
                self.results[-1] = (call_index, result._replace(messages=messages))

    def _add_failed_record(self, record: _BackwardRecord, local_status: _RankStatus) -> None:
        """Adds the result of a call that has raised on some rank, and flags the windows that it has reached."""
        assert record.status is not None
        result = _BatchResult.from_statuses([record.status], local_status, self._ranks.dp_world_size)
        self.results.append((record.call_index, result._replace(local_window=_AccumulationWindow())))
        for group in self._groups.get_all():
            global_window = _AccumulationWindow(has_partial_gradients=group.key in record.reached_keys)
            group.accumulation.add(global_window, _AccumulationWindow())

    def _normalize_call_counts(self, records_by_rank: list[list[_BackwardRecord]]) -> list[list[_BackwardRecord]]:
        """Returns the records with weights that give each rank the same total, although their numbers differ.

        Ranks that have split their batches into different numbers of chunks have each divided the loss by their own.

        Raises:
            InvalidLossError: On every rank, if any call has a ``loss_weight``.

        """
        all_records = [record for records in records_by_rank for record in records]
        call_counts = [sum(record.status is not None for record in records) for records in records_by_rank]
        if any(record.has_weight for record in all_records):
            raise self._guard.report_error(
                f"the ranks made different numbers of backward calls, {call_counts}, with a `loss_weight`. The weighted"
                " mean of their gradients cannot be computed then. Make the same calls on every rank, and pass `None`"
                " where a rank has no loss."
            )
        self.reset_windows([key for records in records_by_rank if records for key in records[0].ended_keys])
        has_invalid_loss = any(record.status is not None and record.status.reason for record in all_records)
        mean_count = sum(call_counts) / len(call_counts)

        def normalize_record(record: _BackwardRecord, is_first: bool, call_count: int) -> _BackwardRecord:
            status = record.status
            if has_invalid_loss and status is not None:
                status = status._replace(weight=status.weight * mean_count / call_count)
            return record._replace(status=status, ended_keys=() if is_first else record.ended_keys)

        return [
            [normalize_record(record, index == 0, call_count) for index, record in enumerate(records)]
            for records, call_count in zip(records_by_rank, call_counts)
        ]

    def _merge_records(self, records: dict[int, _BackwardRecord], dp_ranks: list[int]) -> None:
        """Adds one backward call to the windows.

        Args:
            records: The record of each rank that has made the call, by rank.
            dp_ranks: The data-parallel rank of each rank.

        """
        ranks = self._ranks
        # A call that is a microbatch on another rank, but not on this one, has added nothing to this one's gradient.
        statuses = {
            rank: record.status or _RankStatus(dp_ranks[rank], "disconnected") for rank, record in records.items()
        }
        local_status = statuses.get(ranks.rank, _RankStatus(ranks.dp_rank))
        dp_world_size = len({status.dp_rank for status in statuses.values()})
        result = _BatchResult.from_statuses(list(statuses.values()), local_status, dp_world_size)
        result = result._replace(
            messages=[statuses[rank].messages if rank in statuses else {} for rank in range(len(dp_ranks))],
            local_window=result.local_window if ranks.rank in records else _AccumulationWindow(),
        )
        self._add_result(list(records.values()), result)

    def reset_windows(self, keys: Sequence[int]) -> None:
        """Starts a new window for the groups with these ``keys``."""
        if keys:
            for group in self._groups.get_all():
                if group.key in keys:
                    group.reset_window()

    def _add_result(self, records: list[_BackwardRecord], result: _BatchResult) -> None:
        """Adds the ``result`` of one backward call to the groups that the ranks' ``records`` of it have reached."""
        unambiguous_records = [record for record in records if not record.is_ambiguous]
        self.last_reached_keys = {key for record in unambiguous_records or records for key in record.reached_keys}
        for group in self._groups.get_all():
            if group.key in self.last_reached_keys:
                group.accumulation.add(result.global_window, result.local_window)
                group.is_reduced = False
                if unambiguous_records:
                    group.is_ambiguous = False
        self.results.append((records[0].call_index, result))


def _describe_position_mismatch(positions: Sequence[_RankPosition], statuses: Sequence[_RankStatus]) -> str:
    """Returns the error message for ranks that are at different ``positions``."""
    for status in statuses:
        if _SAMPLE_ERRORS_KEY in status.messages and status.messages[_SAMPLE_ERRORS_KEY].fatal_error:
            return status.messages[_SAMPLE_ERRORS_KEY].fatal_error
    if len({position.skipped_step_count for position in positions}) > 1:
        return _DIVERGED_RANKS_MESSAGE
    earliest = min(positions)
    earliest_rank = positions.index(earliest)
    other_ranks = ", ".join(f"rank {rank}" for rank, position in enumerate(positions) if position != earliest)
    if earliest.point_type != _SyncPointType.BACKWARD:
        return (
            f"rank {earliest_rank} and {other_ranks} are at different points of the program. Every rank must make the"
            " same backward calls and optimizer steps, in the same order."
        )
    return (
        f"{other_ranks} left out a backward call that rank {earliest_rank} made. Every rank must make the same calls:"
        " use `self.manual_backward(None)` or `fabric.backward(None)` where a rank has no loss. For the same reason, a"
        " dataloader must yield a placeholder instead of `None`."
    )

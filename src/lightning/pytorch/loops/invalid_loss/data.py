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
"""The hooks with which the ``Trainer`` handles dropped samples, truncated streams and missing batches."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from typing_extensions import override

import lightning.pytorch as pl
from lightning.fabric.invalid_loss.data_errors import _SampleErrorHook
from lightning.fabric.invalid_loss.dataloader import _LoaderWrapper
from lightning.fabric.invalid_loss.dummy_batch import _broadcast_first_batch, _shallow_copy
from lightning.fabric.invalid_loss.exceptions import InvalidLossError
from lightning.fabric.invalid_loss.gates.sharded import _all_reduce_reason
from lightning.fabric.invalid_loss.history import InvalidLossStats
from lightning.fabric.invalid_loss.hooks import _GuardContext
from lightning.fabric.invalid_loss.policy import InvalidLossPolicy
from lightning.fabric.invalid_loss.rank_group import RankGroup
from lightning.fabric.invalid_loss.status import _BatchResult, _StepOutput
from lightning.fabric.utilities.data import sized_len
from lightning.pytorch.loops.invalid_loss.base import _TrainerHook
from lightning.pytorch.loops.invalid_loss.uneven_inputs import _PaddedFetcher
from lightning.pytorch.utilities.batch_tracking import _get_failed_streams, _get_training_tracker, _MissingBatch
from lightning.pytorch.utilities.exceptions import MisconfigurationException
from lightning.pytorch.utilities.rank_zero import rank_zero_warn
from lightning.pytorch.utilities.signature_utils import is_param_in_hook_signature

_TRUNCATIONS_KEY = "streams"
_MAX_LISTED_TRUNCATIONS = 8
_TRUNCATION_REMEDY = "Catch the exception inside the stream, so that it continues with the next sample."
_TRUNCATION_LIMIT_MESSAGE = f"With `max_invalid_fraction`, a stream must not end early. {_TRUNCATION_REMEDY}"


class _TrainingSampleHook(_SampleErrorHook):
    """Reports sample errors with each batch, and under ``bad_samples="drop"`` weights it by its number of samples.

    Weights are relative to the size of the run's first batch, so that full batches need no rescaling of the gradient.

    Raises:
        MisconfigurationException: If ``"drop"`` is combined with manual optimization or ``dataloader_iter``.

    """

    def __init__(self, trainer: "pl.Trainer", context: _GuardContext) -> None:
        super().__init__(context, lambda: getattr(_get_training_tracker(trainer), "error_log", None))
        self._trainer = trainer
        self._full_batch_size: int | None = None
        training_step = trainer.lightning_module.training_step
        self._check_drop_support(is_param_in_hook_signature(training_step, "dataloader_iter", explicit=True))

    @override
    def on_batch_start(self) -> None:
        self._check_drop_support()
        if self._full_batch_size is None and self.context.policy.bad_samples == "drop":
            tracker = _get_training_tracker(self._trainer)
            local_size = sum(result.requested_count for result in tracker.current_results) if tracker else 0
            self._full_batch_size = max(1, *self.context.ranks.all_gather_object(local_size))

    @override
    def adjust_step_output(self, step_output: _StepOutput) -> _StepOutput:
        if self._full_batch_size is None or step_output.weight is not None:
            return step_output
        tracker = _get_training_tracker(self._trainer)
        batch_size = sum(len(result.indices) for result in tracker.current_results) if tracker else 0
        if batch_size in (0, self._full_batch_size):
            return step_output
        return step_output._replace(weight=batch_size / self._full_batch_size)

    @override
    def get_messages(self) -> Mapping[str, Any]:
        return self.get_backward_messages()

    @override
    def on_batch_result(self, result: _BatchResult) -> None:
        if result.messages:
            self.on_backward_messages(result.messages)

    def _check_drop_support(self, step_takes_iterator: bool = False) -> None:
        is_manual = not self._trainer.lightning_module.automatic_optimization
        if self.context.policy.bad_samples == "drop" and (step_takes_iterator or is_manual):
            feature = "`training_step(dataloader_iter)`" if step_takes_iterator else "manual optimization"
            raise MisconfigurationException(
                f"`InvalidLossPolicy(bad_samples='drop')` does not work with {feature}, where Lightning cannot weight a"
                " loss by its number of samples. Use `bad_samples='replace'`."
            )


class _StreamTruncation(NamedTuple):
    """The data that one rank has lost because exceptions ended its streams early.

    Attributes:
        dp_rank: The data-parallel rank.
        causes: The exception of each stream that ended directly after one.
        lost_batch_count: How many batches before its length the loader ended. It is 0 if that is unknown.

    """

    dp_rank: int
    causes: list[str]
    lost_batch_count: int

    def __str__(self) -> str:
        parts = [f"a stream ended directly after `{cause}`, so the rest of its data is lost" for cause in self.causes]
        if self.lost_batch_count:
            parts.append(f"the loader ended {self.lost_batch_count} batches early after an exception")
        return f"on rank {self.dp_rank}, {', and '.join(parts)}"


def _pop_truncations(
    ranks: RankGroup, streams: Iterable[_LoaderWrapper], lost_batch_count: int | None
) -> list[_StreamTruncation]:
    """Clears the truncation causes of ``streams``, and returns them as one truncation, or none if no data was lost.

    ``lost_batch_count`` is ``None`` if it is unknown. If it is 0, the batch that failed was the last one.

    """
    causes: list[str] = []
    for stream in streams:
        causes += stream.truncation_causes
        stream.truncation_causes = []
    has_lost_data = bool(causes) if lost_batch_count is None else lost_batch_count != 0
    if not (has_lost_data and ranks.is_replica_leader):
        return []
    return [_StreamTruncation(ranks.dp_rank, causes, lost_batch_count or 0)]


def _count_truncations(truncations: list[_StreamTruncation], stats: InvalidLossStats) -> None:
    stats.broken_streams += sum(len(truncation.causes) for truncation in truncations)
    stats.lost_batches += sum(truncation.lost_batch_count for truncation in truncations)


def _format_truncations(truncations: list[_StreamTruncation]) -> str:
    parts = [str(truncation) for truncation in truncations[:_MAX_LISTED_TRUNCATIONS]]
    if len(truncations) > _MAX_LISTED_TRUNCATIONS:
        parts.append(f"and {len(truncations) - _MAX_LISTED_TRUNCATIONS} more")
    return "; ".join(parts)


class _StreamTruncationHook(_TrainerHook):
    """Sends the truncations of this rank's training streams to all ranks, which count them and warn or raise."""

    @override
    def get_messages(self) -> Mapping[str, Any]:
        fit_loop = self.trainer.fit_loop
        streams = _get_failed_streams(fit_loop._combined_loader)
        if not streams:
            return {}
        fetcher = fit_loop._data_fetcher
        lost_batch_count = fetcher.pop_lost_batch_count() if isinstance(fetcher, _PaddedFetcher) else None
        truncations = _pop_truncations(self.context.ranks, streams.values(), lost_batch_count)
        return {_TRUNCATIONS_KEY: truncations} if truncations else {}

    @override
    def on_batch_result(self, result: _BatchResult) -> None:
        messages = result.select_messages(_TRUNCATIONS_KEY)
        if not messages:
            return
        truncations = [truncation for message in messages.values() for truncation in message]
        _count_truncations(truncations, self.context.history.stats)
        details = _format_truncations(truncations)
        if self.context.policy.max_invalid_fraction is not None:
            raise InvalidLossError(f"{details}. {_TRUNCATION_LIMIT_MESSAGE}")
        if not isinstance(self.trainer.fit_loop._data_fetcher, _PaddedFetcher):
            raise InvalidLossError(
                f"{details}. Lightning cannot pad the rest of the epoch for a `training_step(dataloader_iter)`."
                f" {_TRUNCATION_REMEDY} Or take a `batch` instead."
            )
        rank_zero_warn(f"Epoch {self.trainer.current_epoch} loses training data: {details}. {_TRUNCATION_REMEDY}")


def _report_evaluation_streams(loop: Any, policy: InvalidLossPolicy, ranks: RankGroup) -> None:
    """Counts the truncated streams of an evaluation ``loop``, and warns. Every rank must call this after the loop.

    Raises:
        InvalidLossError: If a stream was truncated and ``policy`` has a ``max_invalid_fraction``.

    """
    if not (policy.evaluation and policy.catch):
        return
    local_truncations = []
    for index, stream in _get_failed_streams(loop._combined_loader).items():
        local_truncations += _pop_truncations(ranks, [stream], _count_lost_batches(stream, loop.max_batches[index]))
    truncations = [truncation for gathered in ranks.all_gather_object(local_truncations) for truncation in gathered]
    if not truncations:
        return
    trainer = loop.trainer
    if not trainer.sanity_checking:
        _count_truncations(truncations, trainer.invalid_loss_stats)
    stage = "test" if trainer.testing else "validation"
    message = f"The {stage} in epoch {trainer.current_epoch} loses data: {_format_truncations(truncations)}."
    if policy.max_invalid_fraction is not None:
        raise InvalidLossError(f"{message} {_TRUNCATION_LIMIT_MESSAGE}")
    rank_zero_warn(f"{message} {_TRUNCATION_REMEDY}")


def _count_lost_batches(stream: _LoaderWrapper, max_batches: int | float) -> int | None:
    """Returns how many batches before its length or ``max_batches`` the ``stream`` ended, or ``None`` if unknown."""
    length = sized_len(stream)
    if length is None:
        return None
    if length <= max_batches:
        return 0 if stream.final_batch_count is None else max(length - stream.final_batch_count, 0)
    return None if stream.final_batch_count is None else int(max_batches) - stream.final_batch_count


class _DummyBatchHook(_TrainerHook):
    """Repeats the last valid batch on a rank that has none, because the other ranks need its shards of the model.

    That microbatch is excluded from the gradient. The ranks of a tensor-parallel group need batches of the same shape,
    so all of them use their dummy batch if one has no batch.

    """

    def __init__(self, trainer: "pl.Trainer", context: _GuardContext) -> None:
        super().__init__(trainer, context)
        self._current_batch: Any = None
        self._dummy_batch: Any = None
        self._ranks_without_dummy = set(range(context.ranks.dp_world_size))  # data-parallel ranks

    def select_batch(self, batch: Any, missing: _MissingBatch | None) -> tuple[Any, _MissingBatch | None]:
        """Returns ``batch`` and ``None``, or the dummy batch and a placeholder with the reason for using it."""
        if not self.context.get_gates()[0].needs_graph():
            return batch, missing
        local_reason = None if batch is not None else (missing or _MissingBatch).reason
        reason = _all_reduce_reason(self.context.ranks, local_reason)
        self._current_batch = _shallow_copy(batch) if reason is None else None
        if self._ranks_without_dummy:
            self._ensure_dummy_batch(reason is not None, missing)
        if reason is None:
            return batch, None
        if missing is None or reason != local_reason:
            missing = _MissingBatch()
            missing.reason = reason
        return _shallow_copy(self._dummy_batch), missing

    def _ensure_dummy_batch(self, is_dummy_needed: bool, missing: _MissingBatch | None) -> None:
        """Handles ranks that need a dummy batch before they have had a valid batch. Every rank must call this.

        After a resume or with ``bad_samples``, the user cannot choose the first batch, so they get another rank's.

        Raises:
            InvalidLossError: On all ranks, if such a rank gets no batch.

        """
        ranks = self.context.ranks
        is_blocked = is_dummy_needed and self._dummy_batch is None
        blocked_ranks = [dp_rank for dp_rank, flag in ranks.all_gather_object((ranks.dp_rank, is_blocked)) if flag]
        if not blocked_ranks:
            return
        if self.trainer.ckpt_path is not None or self.context.policy.bad_samples:
            local_batch = self._dummy_batch if self._current_batch is None else self._current_batch
            received_batch = _broadcast_first_batch(ranks, local_batch)
            if received_batch is not None:
                if is_blocked:
                    self._dummy_batch = received_batch
                self._ranks_without_dummy.difference_update(blocked_ranks)
                return
        fatal_errors = ranks.all_gather_object(missing and missing.fatal_error)
        cause = next(filter(None, fatal_errors), None) or (
            f"rank {blocked_ranks[0]} has no batch, and no earlier valid batch to repeat, but a sharded model needs"
            " forward and backward to run on every rank. Start each rank's data with a valid batch."
        )
        raise InvalidLossError(f"Invalid loss in {self.context.format_location()}: {cause}")

    @override
    def on_batch_result(self, result: _BatchResult) -> None:
        self._ranks_without_dummy.intersection_update([*result.reasons, *result.padded_ranks])
        if result.reason is None and self._current_batch is not None:
            self._dummy_batch = self._current_batch

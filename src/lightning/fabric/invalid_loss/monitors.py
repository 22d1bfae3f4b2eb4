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
"""Hooks that count invalid batches and skipped steps, and that warn or raise when there are too many."""

from dataclasses import asdict, astuple
from typing import Any

from typing_extensions import override

from lightning.fabric.invalid_loss.data_errors import _SAMPLE_ERRORS_KEY, _summarize_unreadable_samples
from lightning.fabric.invalid_loss.history import InvalidLossEvent, InvalidLossStats, _History
from lightning.fabric.invalid_loss.hooks import _GuardContext, _GuardHook, _LimitExceededError
from lightning.fabric.invalid_loss.status import _BatchResult, _OptimizerStepResult
from lightning.fabric.utilities.rank_zero import rank_zero_warn

_SUMMARY_RANK_COUNT = 3
_MAX_AVOIDABLE_SKIP_RATE = 0.05
# Over fewer steps, a single invalid batch gives a high rate.
_MIN_STEPS_FOR_SKIP_RATE = 100
_RECENT_BATCH_COUNT = 100
_INVALID_FRACTIONS_KEY = "invalid_slots"


class _StatsCollector(_GuardHook):
    """Updates ``invalid_loss_stats`` from the results of batches and optimizer steps."""

    @override
    def on_batch_result(self, result: _BatchResult) -> None:
        if result.reasons and "bad_weight" not in result.reasons.values():
            stats = self.context.history.stats
            stats.invalid_batches += len(result.reasons)
            stats.by_reason.update(result.reasons.values())
            stats.by_rank.update(result.reasons.keys())

    @override
    def on_optimizer_step_result(self, result: _OptimizerStepResult) -> None:
        if not result.is_counted:
            return
        if result.is_skipped:
            self.context.history.stats.skipped_updates += 1
        elif result.window.invalid_count and not result.has_overflowed:
            self.context.history.stats.reweighted_updates += 1


class _SkipRateMonitor(_GuardHook):
    """Warns once if ``skip_if_any`` skips many optimizer steps that ``never_skip`` would apply."""

    def __init__(self, context: _GuardContext) -> None:
        super().__init__(context)
        self._step_count = 0
        self._avoidable_skip_count = 0
        self._has_warned = False

    @override
    def on_optimizer_step_result(self, result: _OptimizerStepResult) -> None:
        if self.context.policy.strategy != "skip_if_any":
            return
        self._step_count += 1
        if result.window.invalid_count > 0 and result.window.should_apply("never_skip"):
            self._avoidable_skip_count += 1
        if self._avoidable_skip_count and self._step_count >= _MIN_STEPS_FOR_SKIP_RATE:
            self.warn_about_skip_rate()

    def warn_about_skip_rate(self) -> None:
        """Warns if the rate so far exceeds the limit. The guard also calls this at the end of a run of any length."""
        skip_count = self._avoidable_skip_count
        if skip_count > _MAX_AVOIDABLE_SKIP_RATE * self._step_count and not self._has_warned:
            self._has_warned = True
            rank_zero_warn(
                f"'skip_if_any' has lost {skip_count / self._step_count:.0%} of the optimizer steps ({skip_count} of"
                f" {self._step_count}) although they had valid batches. Set `invalid_loss_strategy='never_skip'` to"
                " train on those batches."
            )


class _InvalidFractionMonitor(_GuardHook):
    """Enforces ``max_invalid_fraction``, or without that option, warns about a rank with only invalid batches.

    Every rank receives the reasons of all data-parallel ranks, so it tracks all of them without a collective.

    """

    def __init__(self, context: _GuardContext) -> None:
        super().__init__(context)
        self._consecutive_invalid_counts: dict[int, int] = {}

    @override
    def on_loss_result(self, result: _BatchResult) -> None:
        max_fraction = self.context.policy.max_invalid_fraction
        if max_fraction is not None:
            self._check_invalid_fraction(result, max_fraction)
        elif result.reasons or self._consecutive_invalid_counts:
            self._check_consecutive_invalid_batches(result)

    @override
    def on_rollback(self, persistent_state: dict[str, Any]) -> None:
        # The discarded weights caused those invalid batches.
        self.context.get_persistent_state(_INVALID_FRACTIONS_KEY, {}).clear()

    def _check_invalid_fraction(self, result: _BatchResult, max_fraction: float) -> None:
        """Records the lost fraction of each microbatch in ``result``.

        Raises:
            _LimitExceededError: If a rank has lost data in this batch, and over ``max_fraction`` of its recent ones.

        """
        # The lost fraction of each recent microbatch, for the data-parallel ranks that have a nonzero one.
        fractions_by_rank = self.context.get_persistent_state(_INVALID_FRACTIONS_KEY, {})
        reports = result.select_messages(_SAMPLE_ERRORS_KEY).values()
        unreadable_fractions = {report.dp_rank: report.batch_fraction for report in reports if report.batch_fraction}
        dp_ranks = {*fractions_by_rank, *result.reasons, *unreadable_fractions}.difference(result.padded_ranks)
        error = None
        for dp_rank in sorted(dp_ranks):
            lost_fraction = max(float(dp_rank in result.reasons), float(unreadable_fractions.get(dp_rank, 0)))
            previous_fractions = fractions_by_rank.get(dp_rank, [])[1 - _RECENT_BATCH_COUNT :]
            fractions_by_rank[dp_rank] = [*previous_fractions, lost_fraction]
            invalid_count = sum(fractions_by_rank[dp_rank])
            if not invalid_count:
                del fractions_by_rank[dp_rank]
            elif error is None and lost_fraction and invalid_count > _RECENT_BATCH_COUNT * max_fraction + 1e-9:
                error = self._create_limit_error(result, dp_rank, invalid_count)
        if error is not None:
            raise error

    def _create_limit_error(self, result: _BatchResult, dp_rank: int, invalid_count: float) -> _LimitExceededError:
        policy = self.context.policy
        cause = f"rank {dp_rank} had {invalid_count:g} invalid batches among its last {_RECENT_BATCH_COUNT}"
        if policy.bad_samples:
            cause += ", counting unreadable samples as fractions of a batch"
        cause += f", more than `max_invalid_fraction={policy.max_invalid_fraction}` allows."
        if dp_rank in result.reasons:
            cause += f" The last reason was '{result.reasons[dp_rank]}'."
        subject = "the data" if result.is_unexplained_on_all_ranks() else "that rank's data and hardware"
        return _LimitExceededError(cause, f"Check {subject}, or increase `max_invalid_fraction`.")

    def _check_consecutive_invalid_batches(self, result: _BatchResult) -> None:
        """Counts each rank's consecutive invalid batches, and warns when a count reaches the limit."""
        previous_counts = self._consecutive_invalid_counts
        # A padded rank has had no batch, so its count stays.
        counts = {dp_rank: previous_counts[dp_rank] for dp_rank in result.padded_ranks if dp_rank in previous_counts}
        for dp_rank in result.reasons:
            counts[dp_rank] = previous_counts.get(dp_rank, 0) + 1
        self._consecutive_invalid_counts = counts
        if result.is_unexplained_on_all_ranks():
            return  # The weights are the likely cause, which `_ModelHealthCheck` reports.
        rank_names = [f"rank {dp_rank}" for dp_rank in result.reasons if counts[dp_rank] == _RECENT_BATCH_COUNT]
        if rank_names:
            rank_zero_warn(
                f"The last {_RECENT_BATCH_COUNT} batches in a row were invalid on {', '.join(rank_names)}. Check the"
                " data and the hardware there. `InvalidLossPolicy(max_invalid_fraction=...)` makes this an error."
            )


def _create_event(result: _BatchResult | None, gradient_reason: str | None) -> InvalidLossEvent:
    """Returns the argument of ``on_invalid_loss`` for a batch's ``result`` and the reason to reject its gradient."""
    return InvalidLossEvent(
        reasons=dict(result.reasons) if result else {},
        nonfinite_gradient=gradient_reason == "nonfinite_gradient",
        exceptions=dict(result.details) if result else {},
        gradient_spike=gradient_reason == "gradient_spike",
    )


def _get_logger_metrics(stats: InvalidLossStats) -> dict[str, int]:
    """Returns the ``invalid_loss/*`` metrics. There are none while all counts in ``stats`` are zero."""
    counts = asdict(stats) if any(astuple(stats)) else {}
    for name in ("invalid_evaluation_batches", "dropped_samples", "rollbacks"):
        if count := getattr(stats, name):
            counts[name] = count
    return {f"invalid_loss/{name}": count for name, count in counts.items()}


def _format_run_summary(history: _History) -> list[str]:
    """Returns the lines to log at the end of a run. There are none after a run without faults."""
    stats = history.stats
    lines = []
    if any(astuple(stats)):
        counts = ", ".join(f"{count} {name.replace('_', ' ')}" for name, count in asdict(stats).items())
        lines.append(f"Invalid losses: {counts}.")
    if stats.by_reason:
        reasons = ", ".join(f"{count} {reason}" for reason, count in stats.by_reason.most_common())
        ranks = ", ".join(f"{count} on rank {rank}" for rank, count in stats.by_rank.most_common(_SUMMARY_RANK_COUNT))
        lines.append(f"Invalid batches by reason: {reasons}. Worst ranks: {ranks}.")
    if stats.broken_streams or stats.lost_batches:
        lines.append(_summarize_truncated_streams(stats))
    if stats.rollbacks:
        lines.append(f"Rollbacks after a divergence: {stats.rollbacks}.")
    return lines + _summarize_unreadable_samples(history)


def _summarize_truncated_streams(stats: InvalidLossStats) -> str:
    """Returns the closing summary's line about streams that exceptions have ended early."""
    streams = f"{stats.broken_streams} streams" if stats.broken_streams else "loaders"
    if stats.lost_batches:
        return f"Exceptions ended {streams} early, so at least {stats.lost_batches} batches were never loaded."
    return (
        f"Exceptions ended {streams} early, so the rest of their data was never loaded. The number of lost batches is"
        " unknown, because only a single loader with a length allows counting them."
    )

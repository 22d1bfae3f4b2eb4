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
"""Runs the batches of an evaluation loop, which may be invalid or missing on some ranks."""

from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning.fabric.invalid_loss.data_errors import (
    _call_and_capture,
    _CapturedException,
    _count_unreadable_samples,
    _format_fatal_error,
    _format_unreadable_samples,
)
from lightning.fabric.invalid_loss.exceptions import InvalidLossError
from lightning.fabric.invalid_loss.gates import GradientGate, RankGroup
from lightning.fabric.invalid_loss.history import InvalidLossStats
from lightning.fabric.invalid_loss.policy import InvalidLossPolicy
from lightning.pytorch.loops.invalid_loss.data import _report_evaluation_streams
from lightning.pytorch.loops.invalid_loss.metric_alignment import _MetricAlignment, _MetricLayout
from lightning.pytorch.loops.invalid_loss.metrics import _MetricSnapshot
from lightning.pytorch.trainer.connectors.logger_connector.finite import _accumulate_epoch_value, _get_epoch_size
from lightning.pytorch.trainer.connectors.logger_connector.metric_sync import (
    _get_result_key,
    _is_epoch_value_from_step,
    _KeyedReducer,
    _PartialValue,
)
from lightning.pytorch.trainer.connectors.logger_connector.result import _ResultMetric
from lightning.pytorch.utilities.batch_tracking import (
    _BatchLocation,
    _FailedBatch,
    _report_lost_data,
    _UnreadableBatch,
)
from lightning.pytorch.utilities.rank_zero import rank_zero_warn

# The options of `InvalidLossPolicy` under which a rank may run no step for a batch.
_BATCH_DROPPING_OPTIONS = ("evaluation", "bad_samples")
_DROP_REASON_DESCRIPTIONS = {
    "none": "there was no batch",
    "exception": "an exception was raised",
    "nonfinite": "a logged value or a metric's update was not finite",
}
_MAX_REASONS_IN_WARNING = 8


class _EvaluationReport(NamedTuple):
    """What one rank sends to the others when a dataloader or the run ends.

    Attributes:
        batch_count: The number of batches since the previous report, including the dropped ones.
        drop_counts: The number of dropped batches, by data-parallel rank and reason.
        step_values: The synced step values, by logger step and result key.
        metric_layouts: The layouts of the ``torchmetrics`` metrics, by name.

    """

    batch_count: int
    drop_counts: dict[tuple[int, str], int]
    step_values: dict[tuple[int, str], _PartialValue]
    metric_layouts: dict[str, _MetricLayout]


class _EvaluationGuard:
    """Guards one run of an evaluation loop, if the user has set ``invalid_loss_strategy``.

    No batch makes a collective, so the ranks may have different numbers of batches. Synced values are reduced by key
    when a dataloader ends, and the step values among them reach the loggers then.

    Attributes:
        batch_idx: The index of the current batch, which the caller sets before :meth:`run_batch`.

    """

    def __init__(self, loop: Any, policy: InvalidLossPolicy, ranks: RankGroup, gate: GradientGate | None) -> None:
        self.batch_idx = 0
        self._loop = loop
        self._trainer = loop.trainer
        self._results = loop._results
        self._policy = policy
        self._ranks = ranks
        self._gate = gate
        self._reducer = _KeyedReducer(self._trainer, self._results, ranks)
        self._metric_snapshot: _MetricSnapshot | None = None
        if policy.evaluation:
            self._metric_snapshot = _MetricSnapshot(self._trainer, includes_integer_metrics=True)
        self._dataloader_idx = 0
        self._global_drop_counts: Counter[tuple[int, str]] = Counter()
        self._logged_exceptions: set = set()
        # The epoch values and batch sizes of a running step that may still be dropped, and `None` outside such a step.
        self._deferred_values: list[tuple[_ResultMetric, Tensor, int]] | None = None
        self._has_dropped_value = False
        self._initial_totals = _get_drop_totals(self._trainer.invalid_loss_stats)
        self._reset_local_report()

    def start_batches(self) -> None:
        """Broadcasts DDP's buffers, after the hooks that start the run and that may have replaced them."""
        gate = self._gate
        self._gate = None  # The loop keeps this guard, which must not keep the wrapped model alive.
        if self._policy._find_active_option(_BATCH_DROPPING_OPTIONS) and gate is not None:
            with torch.no_grad():
                gate.skip_forward()  # The first forward pass would broadcast them, and a rank may run none.

    def run_batch(
        self, run_step: Callable[[], None], batch: Any, dataloader_idx: int, uses_dataloader_iter: bool
    ) -> None:
        """Runs one batch, or drops it.

        Args:
            run_step: Runs the loop's step for ``batch``, with its hooks.
            batch: The batch, or the reason why it is missing.
            dataloader_idx: The index of its dataloader. All earlier dataloaders are finished first.
            uses_dataloader_iter: Whether the step fetches its own batches, so that ``batch`` is always ``None``.

        """
        self._finish_dataloaders(dataloader_idx)
        self._batch_count += 1
        if isinstance(batch, _UnreadableBatch):
            self._drop_batch("none")
        elif self._metric_snapshot is None:
            run_step()
        elif isinstance(batch, _FailedBatch):
            self._drop_batch("exception", batch.exception)
        elif batch is None and not uses_dataloader_iter:
            self._drop_batch("none")
        else:
            self._run_step_with_rollback(run_step, self._metric_snapshot)

    def record(self, metric: _ResultMetric, value: Tensor, batch_size: int) -> bool:
        """Receives a logged tensor. Returns ``False`` if ``metric`` has to process ``value`` itself."""
        meta = metric.meta
        key = _get_result_key(metric)
        is_distributed = self._reducer.is_distributed(metric)
        deferred_values = self._deferred_values
        if not self._reducer.can_reduce(metric) or (not is_distributed and deferred_values is None):
            return False

        drops_nonfinite = deferred_values is not None or meta.filter_infinite
        is_kept = not drops_nonfinite or bool(value.isfinite())
        if not is_kept and not meta.filter_infinite:
            self._has_dropped_value = True

        if meta.on_step:
            metric._forward_cache = value if is_kept and not is_distributed else None
            if is_distributed and is_kept:
                logger_step = self._loop._seen_batches_per_dataloader[self._dataloader_idx]
                self._step_values[logger_step, key] = _PartialValue.from_metric(metric, value, size=1)
        if meta.on_epoch:
            if is_distributed:
                self._synced_epoch_keys.add(key)
            if not is_kept:
                self._dropped_keys.add(key)
            elif deferred_values is not None:
                deferred_values.append((metric, value, batch_size))
            else:
                _accumulate_epoch_value(metric, value, batch_size)
            if deferred_values is None:  # A read before the reduction returns the local value, without a collective.
                metric._computed = metric.value / _get_epoch_size(metric) if meta.is_mean_reduction else metric.value
        return True

    def finish_batches(self) -> None:
        """Finishes the remaining dataloaders, in place of ``_store_dataloader_outputs``. Every rank must call this.

        Raises:
            InvalidLossError: If a dataloader on any rank has had an error that ends the run.

        """
        self._finish_dataloaders(self._loop.num_dataloaders if self._loop._is_sequential else 1)
        _report_evaluation_streams(self._loop, self._policy, self._ranks)
        self._report_unreadable_samples()

    def finish_epoch(self) -> None:
        """Reduces what the epoch's end hooks have logged, and counts the dropped batches and warns about them."""
        self._reduce_results()
        self._metric_snapshot = None
        self._results.batch_log = None
        for metric in self._results.values():
            metric.batch_log = None
        if not self._global_drop_counts:
            return

        dropped_count = sum(self._global_drop_counts.values())
        if not self._trainer.sanity_checking:
            self._trainer.invalid_loss_stats.invalid_evaluation_batches += dropped_count
        reasons = [
            f"{count} on rank {rank} ({_DROP_REASON_DESCRIPTIONS[reason]})"
            for (rank, reason), count in self._global_drop_counts.most_common(_MAX_REASONS_IN_WARNING)
        ]
        rank_zero_warn(
            f"The results of this {self._stage_name} run exclude all or part of {dropped_count} batches:"
            f" {'; '.join(reasons)}. `trainer.invalid_loss_stats.invalid_evaluation_batches` counts them."
        )

    def get_drop_metrics(self) -> dict[str, Tensor]:
        """Returns the nonzero counts of what this run's results lack, for the loggers. Call it after the run's end."""
        stage = "test" if self._trainer.testing else "val"
        counts = _get_drop_totals(self._trainer.invalid_loss_stats) - self._initial_totals
        return {f"invalid_loss/{stage}_{name}": torch.tensor(count) for name, count in counts.items()}

    def __reduce__(self) -> tuple:
        return type(None), ()  # The loop that refers to this guard can be pickled during the run.

    @property
    def _stage_name(self) -> str:
        return "test" if self._trainer.testing else "validation"

    def _reset_local_report(self) -> None:
        """Discards what this rank has collected since the previous reduction."""
        self._batch_count = 0
        self._local_drop_counts: Counter[str] = Counter()
        self._step_values: dict[tuple[int, str], _PartialValue] = {}
        self._synced_epoch_keys: set[str] = set()
        self._dropped_keys: set[str] = set()  # The epoch values that have lost a contribution, and may be empty.

    def _run_step_with_rollback(self, run_step: Callable[[], None], snapshot: _MetricSnapshot) -> None:
        """Runs a step, and discards its non-finite results, or all of them if it raises an exception in ``catch``."""
        module = self._trainer.lightning_module
        hook_name = module._current_fx_name
        deferred_values: list[tuple[_ResultMetric, Tensor, int]] = []
        self._deferred_values = deferred_values
        self._has_dropped_value = False
        snapshot.take()
        try:
            _, exception = _call_and_capture(run_step, self._policy.catch)
        finally:
            self._deferred_values = None

        if exception is not None:
            module._current_fx_name = hook_name
            self._dropped_keys.update(_get_result_key(metric) for metric, _, _ in deferred_values)
            snapshot.restore_all()
            self._drop_batch("exception", exception)
            return
        for metric, value, batch_size in deferred_values:
            _accumulate_epoch_value(metric, value, batch_size)
        if snapshot.restore_nonfinite() or self._has_dropped_value:
            self._local_drop_counts["nonfinite"] += 1
            self._report_dropped_batch("nonfinite")

    def _drop_batch(self, reason: str, exception: _CapturedException | None = None) -> None:
        """Counts a batch whose step has not run to its end, and completes the loop's progress for it."""
        self._local_drop_counts[reason] += 1
        self._report_dropped_batch(reason, exception)
        if exception is not None:
            exception.log_once(self._logged_exceptions, self._ranks.rank, f"evaluation batch {self._batch_count - 1}")

        progress = self._loop.batch_progress
        if progress.current.ready == progress.current.completed:
            progress.increment_ready()
        if progress.current.started < progress.current.ready:
            progress.increment_started()
        if progress.current.processed < progress.current.ready:
            progress.increment_processed()
        progress.increment_completed()
        self._results.batch = None
        self._results.batch_size = None
        self._loop._has_run |= not self._trainer.sanity_checking

    def _report_dropped_batch(self, reason: str, exception: _CapturedException | None = None) -> None:
        """Passes the location of the current batch to the callbacks that list lost data."""
        tracker = self._loop._combined_loader._batch_tracker
        if tracker is None or not self._loop._is_sequential:
            location = _BatchLocation(self._trainer.current_epoch, self.batch_idx)
        elif any(result.unreadable and not result.indices for result in tracker.current_results):
            return  # Each of its samples has been reported.
        else:
            location = tracker.get_current_location(self.batch_idx, self._dataloader_idx)
        _report_lost_data(self._trainer, location, reason, None if exception is None else exception.summary)

    def _report_unreadable_samples(self) -> None:
        """Counts the samples that any rank could not read, and warns about them. Every rank must call this."""
        tracker = getattr(self._loop._combined_loader, "_batch_tracker", None)
        if tracker is None:
            return
        reports = self._ranks.all_gather_object(tracker.error_log.pop_report(self._ranks))
        for report in reports:
            if report.fatal_error:
                raise InvalidLossError(_format_fatal_error(report.fatal_error))
        samples = [sample for report in reports for sample in report.unreadable]
        if samples and not self._trainer.sanity_checking:
            _count_unreadable_samples(self._trainer._invalid_loss_connector.history, samples)
            rank_zero_warn(
                f"The results of this {self._stage_name} run exclude {len(samples)} samples that cannot be read:"
                f" {_format_unreadable_samples(samples)}."
            )

    def _finish_dataloaders(self, stop_idx: int) -> None:
        """Reduces and stores the results of each unfinished dataloader whose index is below ``stop_idx``."""
        loop = self._loop
        connector = self._trainer._logger_connector
        while self._dataloader_idx < stop_idx:
            has_several_dataloaders = loop._is_sequential and loop.num_dataloaders > 1
            self._results.dataloader_idx = self._dataloader_idx if has_several_dataloaders else None
            had_batches = self._reduce_results()
            connector.epoch_end_reached()
            if had_batches or self._dataloader_idx == 0:
                loop._logged_outputs.append(connector.update_eval_epoch_metrics())
            self._dataloader_idx += 1

    def _reduce_results(self) -> bool:
        """Reduces what was logged since the previous call, and returns whether any rank has had a batch since then.

        Every rank must call this.

        """
        unfinished_count = self._local_drop_counts["none"] + self._local_drop_counts["exception"]
        if self._batch_count and self._batch_count == unfinished_count:
            self._clear_stale_epoch_values()
        for key in self._dropped_keys:
            if not _get_epoch_size(self._results[key]):
                self._reducer.set_epoch_value(self._results[key], None)

        alignment = _MetricAlignment(self._trainer)
        drop_counts = {}
        if self._ranks.is_replica_leader:
            drop_counts = {(self._ranks.dp_rank, reason): count for reason, count in self._local_drop_counts.items()}
        reports: list[_EvaluationReport] = self._reducer.reduce_epoch_values(
            self._synced_epoch_keys,
            may_lack_values=self._policy._find_active_option(_BATCH_DROPPING_OPTIONS) is not None,
            payload=_EvaluationReport(self._batch_count, drop_counts, self._step_values, alignment.layouts),
        )
        self._reset_local_report()

        alignment.align_states([report.metric_layouts for report in reports])
        if any(report.drop_counts for report in reports):
            self._set_empty_metrics_to_nan(alignment)
        for report in reports:
            self._global_drop_counts.update(report.drop_counts)
        if not self._trainer.sanity_checking:
            self._log_step_values(reports)
        return any(report.batch_count for report in reports)

    def _clear_stale_epoch_values(self) -> None:
        """Keeps a monitor from reading the previous run's values, after a dataloader of which no step has finished."""
        for key, metric in self._results.items():
            if metric.meta.dataloader_idx != self._results.dataloader_idx or not _is_epoch_value_from_step(metric):
                continue
            if not metric.is_tensor:
                metric._computed = torch.tensor(torch.nan) if metric.has_reset else None
            elif self._reducer.can_reduce(metric):
                self._dropped_keys.add(key)
                if self._reducer.is_distributed(metric):
                    self._synced_epoch_keys.add(key)

    def _set_empty_metrics_to_nan(self, alignment: _MetricAlignment) -> None:
        """Avoids ``compute`` without an update, which raises in some metrics and returns a misleading 0 in others."""
        for _, metric in self._results.valid_items():
            if metric.meta.on_epoch and not metric.is_tensor and alignment.is_empty(metric.value):
                metric._computed = torch.tensor(torch.nan)

    def _log_step_values(self, reports: list[_EvaluationReport]) -> None:
        """Reduces the synced step values in ``reports``, and passes them to the loggers in the order of their steps."""
        partials_by_step: dict[int, dict[str, list[_PartialValue]]] = {}
        for report in reports:
            for (logger_step, key), partial in report.step_values.items():
                partials_by_step.setdefault(logger_step, {}).setdefault(key, []).append(partial)

        for logger_step, partials_by_key in sorted(partials_by_step.items()):
            values = {}
            for key, partials in partials_by_key.items():
                if partials[0].meta.logger:
                    metric = self._reducer.get_or_create_metric(key, partials[0])
                    metric.has_reset |= metric._computed is None
                    _, step_name = self._results._forked_name(metric, on_step=True)
                    values[step_name] = self._reducer.combine_to_tensor(partials)
            self._trainer._logger_connector.log_metrics(values, step=logger_step)


def _get_drop_totals(stats: InvalidLossStats) -> Counter[str]:
    """Returns the running totals in ``stats`` that an evaluation can increase."""
    return Counter(
        dropped_batches=stats.invalid_evaluation_batches + stats.lost_batches,
        dropped_samples=stats.dropped_samples,
        broken_streams=stats.broken_streams,
    )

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
"""Defers the logged values of a training batch, in order to drop the non-finite ones if its loss is invalid.

A finite value is always logged, even that of a microbatch which is rejected as a spike.

"""

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from typing_extensions import override

import lightning.pytorch as pl
from lightning.fabric.invalid_loss.health_check import _ModelHealthCheck
from lightning.fabric.invalid_loss.hooks import _GuardContext, _GuardHook
from lightning.fabric.invalid_loss.status import (
    _MASKED_KEY,
    _BatchResult,
    _RankMessages,
    _select_messages,
    _StatusVector,
)
from lightning.pytorch.trainer.connectors.logger_connector.finite import (
    _accumulate_epoch_value,
    _get_epoch_size,
    _reduce_step_value,
    _select_latest_finite,
    _set_step_value,
)
from lightning.pytorch.trainer.connectors.logger_connector.host_transfer import (
    _prefetch_step_value,
    _wait_for_host_copies,
)
from lightning.pytorch.trainer.connectors.logger_connector.metric_sync import (
    _get_monitored_names,
    _get_result_key,
    _is_epoch_value_from_step,
    _KeyedReducer,
    _StepValueReducer,
)
from lightning.pytorch.trainer.connectors.logger_connector.result import _ResultMetric

_COLLECTIVES_PER_REDUCTION = 2  # `Strategy.reduce` makes a barrier and an all-reduce.
_CHANGED_KEYS_MESSAGE = "log"
_EARLY_READS_MESSAGE = "early_reads"


class _BatchLog(_GuardHook):
    """Receives the tensors that are logged in a training batch.

    The non-finite values of an invalid microbatch are dropped, so a value enters its epoch value only when the loss
    status is known.

    A synced step value is deferred wherever a rank might not log it: before the batch's status all-reduce, and after it
    if any rank's microbatch is invalid or padded. Otherwise all ranks run the same hooks, and the value is reduced
    immediately. So is a value that the program has once read before its deferred reduction.

    """

    def __init__(
        self,
        trainer: "pl.Trainer",
        context: _GuardContext,
        health: _ModelHealthCheck,
        expect_more_collectives: Callable[[int], None],
    ) -> None:
        super().__init__(context)
        self.trainer = trainer
        self._health = health
        self._expect_more_collectives = expect_more_collectives
        self._results = trainer.fit_loop.epoch_loop._results
        self._keyed_reducer = _KeyedReducer(trainer, self._results, context.ranks)
        self._step_reducer = _StepValueReducer(self._results, self._keyed_reducer, context.ranks)
        self._monitors_on_all_ranks: set[str] = set()
        # The keys that any rank has read before their reduction, and those that only this rank knows of so far.
        self._keys_read_early: list[str] = context.get_persistent_state("logged_keys_read_early", [])
        self._unreported_early_reads: set[str] = set()
        self._reset_batch_state()
        self._reset_epoch_state()

    def _reset_batch_state(self) -> None:
        # Whether a status all-reduce follows the step, so that a rank may leave it early. `None` until the step begins.
        self._expects_status_reduction: bool | None = None
        # Whether any microbatch is invalid or padded, so that the ranks may run different hooks.
        self._has_invalid_or_padded = False
        # Whether the local microbatch is valid: the final status, and the one that went into the all-reduce.
        self._is_valid: bool | None = None
        self._sent_validity: bool | Tensor | None = None
        self._sync_index = 0
        self._deferred_values: list[tuple[_ResultMetric, Tensor, int]] = []  # Each with its batch size.
        # The local synced step values: now, when the status all-reduce began, and in their latest reduction.
        self._pending_values: dict[str, Tensor] = {}
        self._announced_values: dict[str, Tensor] = {}
        self._reduced_values: dict[str, Tensor] = {}
        self._updated_keys: set[str] = set()
        self._caches_at_batch_start = list(map(dict, self._get_connector_caches()))

    def _reset_epoch_state(self) -> None:
        self._synced_epoch_keys: set[str] = set()
        self._dropped_keys: set[str] = set()
        self._dummy_batch_keys: set[str] = set()
        self._seen_validities: set[bool] = set()
        self._may_lack_epoch_values = False

    @override
    def on_batch_start(self) -> None:
        self._results.batch_log = self
        self._reset_batch_state()

    @override
    def on_before_forward(self) -> None:
        self._expects_status_reduction = True  # This holds even if the step switches to manual optimization.

    def sync_values_immediately(self) -> None:
        """Stops deferring the synced values of the current step, because every rank runs it to its end."""
        self._expects_status_reduction = False

    def record(self, metric: _ResultMetric, value: Tensor, batch_size: int) -> bool:
        """Receives a logged tensor. Returns ``False`` if ``metric`` has to process ``value`` itself."""
        meta = metric.meta
        if not self._keyed_reducer.can_reduce(metric):
            return False
        is_distributed = self._keyed_reducer.is_distributed(metric)
        if self._is_batch_missing and not self.trainer._training_guard.has_missing_batch:
            self._discard_dummy_batch_value(metric, value, is_distributed)
            return True

        if is_distributed and meta.on_epoch:
            self._synced_epoch_keys.add(_get_result_key(metric))
        if is_distributed and meta.on_step:
            self._record_synced_step_value(metric, value)
        if self._is_valid is not None:
            self._commit_value(metric, value, batch_size)
            return True
        self._deferred_values.append((metric, value, batch_size))
        if meta.on_step and not is_distributed:
            _set_step_value(metric, value)
        return True

    def get_unreduced_keys(self) -> set[str]:
        """Returns the keys of the synced values that this rank has logged, and whose reduction is deferred."""
        if self._is_valid is not None:
            return set()
        return {key for key, value in self._pending_values.items() if value is not self._reduced_values.get(key)}

    def on_metric_read(self, name: str) -> None:
        """Records that the program has read the metric ``name``, if its reduction is still to come."""
        for key in self.get_unreduced_keys().difference(self._keys_read_early):
            if name in self._results._forked_name(self._results[key], on_step=True):
                self._unreported_early_reads.add(key)

    @override
    def get_messages(self) -> Mapping[str, Any]:
        if self.context.ranks.world_size == 1:
            return {}
        if (backward := self.trainer._training_guard.state.backward) is not None:
            self._sent_validity = backward.slot.verdict.valid
        self._announced_values = dict(self._pending_values)
        messages: dict[str, Any] = {}
        if self._step_reducer.needs_gather(self._sync_index, self._pending_values, bool(self._synced_epoch_keys)):
            messages[_CHANGED_KEYS_MESSAGE] = True
        if self._unreported_early_reads:
            messages[_EARLY_READS_MESSAGE] = sorted(self._unreported_early_reads)
        return messages

    @override
    def get_backward_messages(self) -> Mapping[str, Any]:
        return self.get_messages()

    @override
    def on_backward_messages(self, messages: _RankMessages) -> None:
        if keys_by_rank := _select_messages(messages, _EARLY_READS_MESSAGE):
            self._register_early_reads(keys_by_rank)
        # The batch has no status yet, and finite values are kept in any case.
        self._reduce_announced_values(messages, may_lack_values=False, keeps_nonfinite=None)

    def on_before_second_stage(self, totals: _StatusVector) -> None:
        """Prepares for the hooks of a second backward stage, which precede the batch's result.

        Every rank that runs such a stage calls this, with the ``totals`` of the status all-reduce. If that is all
        ranks, the synced step values are reduced now, so that the hooks can read them.

        """
        world_size = self.context.ranks.world_size
        self._has_invalid_or_padded = bool(totals.valid + totals.undecided < world_size)
        if totals.undecided < world_size:
            return
        if totals.has_messages or self._step_reducer.has_expected_keys(self._sync_index):
            self._all_gather_values(self._announced_values, keeps_nonfinite=True)
            self._reduced_values = self._announced_values

    @override
    def on_batch_result(self, result: _BatchResult) -> None:
        if result.messages and (keys_by_rank := result.select_messages(_EARLY_READS_MESSAGE)):
            self._register_early_reads(keys_by_rank)
        masked_ranks = result.select_messages(_MASKED_KEY) if result.messages else ()
        self._has_invalid_or_padded = bool(result.messages) and result.has_invalid_or_padded
        may_lack_values = self._has_invalid_or_padded or bool(masked_ranks)
        if self._is_valid is None:
            self._commit_deferred_values(result.reason is None and self.context.ranks.rank not in masked_ranks)
        self._sent_validity = self._is_valid

        if self.context.ranks.world_size > 1:
            self._pending_values = {
                key: value
                for key, value in self._pending_values.items()
                if value is not self._announced_values.get(key)
            }
            keeps_nonfinite = bool(self._should_keep_nonfinite(self._is_valid))
            for key in self._reduce_announced_values(result.messages, may_lack_values, keeps_nonfinite):
                self._updated_keys.add(key)
                _prefetch_step_value(self._results[key], self._results.is_logging_step)
        if may_lack_values:
            self._may_lack_epoch_values = True
            self._clear_stale_step_values()
            self._fill_missing_monitors()

    @override
    def on_batch_end(self) -> None:
        if self._has_invalid_or_padded and self.context.ranks.world_size > 1:
            # Hooks may have logged on some ranks only, so their synced values were deferred until now.
            self._all_gather_values(self._pending_values, bool(self._should_keep_nonfinite(self._is_valid)))
        self._results.batch_log = None

    def reduce_epoch_values(self) -> None:
        """Reduces the synced epoch values, and marks those without a contribution. Every rank must call this."""
        if self._seen_validities == {False}:
            self._clear_stale_epoch_values()
        if self._health.has_nonfinite_weights:
            for key in self._dropped_keys:  # They were dropped before the weights were found to be non-finite.
                metric = self._results[key]
                _accumulate_epoch_value(metric, torch.full_like(metric.value, math.nan), batch_size=1)

        incomplete_keys = self._dropped_keys | self._dummy_batch_keys
        empty_keys = [key for key in incomplete_keys if not _get_epoch_size(self._results[key])]
        for key in empty_keys:
            self._results[key].has_reset = key not in self._dropped_keys
        if self.context.ranks.world_size > 1 and (self._step_reducer.has_epoch_values or self._may_lack_epoch_values):
            self._keyed_reducer.reduce_epoch_values(self._synced_epoch_keys, self._may_lack_epoch_values)
        for key in self._dropped_keys.intersection(empty_keys):
            if self._results[key]._computed is None:
                self._keyed_reducer.set_epoch_value(self._results[key], None)
        self._reset_epoch_state()

    @override
    def teardown(self) -> None:
        self._results.batch_log = None
        for metric in self._results.values():
            metric.batch_log = None

    def __reduce__(self) -> tuple:
        return type(None), ()  # The results that refer to this object can be pickled during the run.

    @property
    def _is_batch_missing(self) -> bool:
        return self.trainer._training_guard.state.missing is not None

    @property
    def _should_reduce_immediately(self) -> bool:
        """Whether all ranks are certain to make the current ``self.log`` call."""
        if self._sent_validity is not None:
            return not self._has_invalid_or_padded
        if self._expects_status_reduction is None:  # The step has not begun.
            is_manual_without_strategy = not (
                self.context.strict or self.trainer.lightning_module.automatic_optimization
            )
            return is_manual_without_strategy or self.trainer._training_guard.is_unguarded
        return not self._expects_status_reduction

    def _is_read_early(self, metric: _ResultMetric) -> bool:
        """Returns whether the program reads this step value before the status all-reduce, and needs it reduced."""
        return _get_result_key(metric) in self._keys_read_early and not self._has_invalid_or_padded

    def _should_keep_nonfinite(self, provisional_validity: bool | Tensor | None) -> bool | Tensor:
        """Returns whether a non-finite value is logged. ``provisional_validity`` applies until the status is final."""
        if self._health.has_nonfinite_weights and not self._is_batch_missing:
            return True
        if self._is_valid is not None:
            return self._is_valid
        return False if provisional_validity is None else provisional_validity

    def _discard_dummy_batch_value(self, metric: _ResultMetric, value: Tensor, is_distributed: bool) -> None:
        """Ignores a value from a dummy batch, but joins the collective that the other ranks make for it."""
        self._dummy_batch_keys.add(_get_result_key(metric))
        if is_distributed and metric.meta.on_step and self._should_reduce_immediately:
            self._reduce_immediately(metric, torch.full_like(value, math.nan))
        elif is_distributed and self._is_read_early(metric):
            _reduce_step_value(metric.meta, value, torch.zeros_like(value, dtype=torch.bool))

    def _record_synced_step_value(self, metric: _ResultMetric, value: Tensor) -> None:
        """Reduces ``value`` if all ranks are certain to log it, and defers that otherwise."""
        key = _get_result_key(metric)
        if self._should_reduce_immediately:
            self._reduce_immediately(metric, value)
            return
        meta = metric.meta
        pending_value = _select_latest_finite(self._pending_values.get(key), value) if meta.filter_infinite else value
        self._pending_values[key] = pending_value.detach() if pending_value.requires_grad else pending_value
        if self._is_read_early(metric):
            # The deferred reduction still follows, and drops the NaN of an invalid rank.
            value, _ = _reduce_step_value(meta, value, value.isfinite() | (not meta.filter_infinite))
        _set_step_value(metric, value)

    def _reduce_immediately(self, metric: _ResultMetric, value: Tensor) -> None:
        """Reduces ``value`` in a collective of its own. Every rank must call this."""
        key = _get_result_key(metric)
        self._pending_values.pop(key, None)  # The deferred reduction would restore an older value.
        is_valid = True if self._sent_validity is None else self._sent_validity
        keeps_nonfinite = False if metric.meta.filter_infinite else self._should_keep_nonfinite(is_valid)
        reduced_value, has_value = _reduce_step_value(metric.meta, value, value.isfinite() | keeps_nonfinite)
        if is_valid is not False or has_value:
            _set_step_value(metric, reduced_value)
            self._updated_keys.add(key)

    def _register_early_reads(self, keys_by_rank: Mapping[int, list[str]]) -> None:
        """Makes the values that any rank has read early reduce immediately from now on. Every rank must call this."""
        new_keys = {key for keys in keys_by_rank.values() for key in keys}.difference(self._keys_read_early)
        self._keys_read_early += sorted(new_keys)
        self._unreported_early_reads.difference_update(self._keys_read_early)
        self._expect_more_collectives(_COLLECTIVES_PER_REDUCTION * len(new_keys))

    def _reduce_announced_values(
        self, messages: _RankMessages, may_lack_values: bool, keeps_nonfinite: bool | None
    ) -> list[str]:
        """Reduces the values that had been logged when the status all-reduce began. Every rank must call this.

        Args:
            messages: The messages of all ranks.
            may_lack_values: Whether a rank may lack some of the expected values, or have to drop them.
            keeps_nonfinite: Whether this rank's non-finite values count, or ``None`` if the batch has no status yet.

        Returns:
            The keys that have a new step value.

        """
        reducer = self._step_reducer
        values = self._announced_values
        sync_index = self._sync_index
        self._sync_index += 1
        self._reduced_values = values

        has_changed_keys = messages and _select_messages(messages, _CHANGED_KEYS_MESSAGE)
        if has_changed_keys or (may_lack_values and reducer.has_expected_keys(sync_index)):
            updated_keys = self._all_gather_values(
                values, bool(keeps_nonfinite), sync_index=None if may_lack_values else sync_index
            )
            for key in reducer.known_keys.difference(updated_keys, self._updated_keys):
                if self._results[key].meta.filter_infinite:
                    self._results[key]._forward_cache = None
            return updated_keys
        if not values:
            return []
        return reducer.all_reduce_values(sync_index, values, only_finite=keeps_nonfinite is None)

    def _all_gather_values(
        self, values: dict[str, Tensor], keeps_nonfinite: bool, sync_index: int | None = None
    ) -> list[str]:
        return self._step_reducer.all_gather_values(sync_index, values, keeps_nonfinite, bool(self._synced_epoch_keys))

    def _commit_deferred_values(self, is_valid: bool) -> None:
        """Stores the final status of the local microbatch, and commits the values that were logged before it."""
        self._is_valid = is_valid
        self._seen_validities.add(is_valid)
        drops_nonfinite = not (is_valid or self._health.has_nonfinite_weights)
        if drops_nonfinite:
            self._revert_step_values()
        for metric, value, batch_size in self._deferred_values:
            if drops_nonfinite or metric.meta.on_epoch:
                self._commit_value(metric, value, batch_size, has_step_value=not drops_nonfinite)
        self._deferred_values = []

    def _commit_value(
        self, metric: _ResultMetric, value: Tensor, batch_size: int, has_step_value: bool = False
    ) -> None:
        """Adds ``value`` to the local epoch value, and sets an unsynced step value unless ``has_step_value``."""
        is_kept = self._is_valid or self._health.has_nonfinite_weights or bool(value.isfinite())
        if metric.meta.on_epoch:
            metric.has_reset = False
            if is_kept:
                _accumulate_epoch_value(metric, value, batch_size)
            else:
                self._dropped_keys.add(_get_result_key(metric))
        if is_kept and metric.meta.on_step and not has_step_value and not self._keyed_reducer.is_distributed(metric):
            _set_step_value(metric, value)

    def _get_connector_caches(self) -> tuple[dict[str, Any], ...]:
        connector = self.trainer._logger_connector
        return connector._callback_metrics, connector._logged_metrics, connector._progress_bar_metrics

    def _revert_step_values(self) -> None:
        """Discards the local step values, and the non-finite ones that a read has copied to the connector's caches."""
        for cache, initial_cache in zip(self._get_connector_caches(), self._caches_at_batch_start):
            _wait_for_host_copies(cache)
            _wait_for_host_copies(initial_cache)
            for name, value in list(cache.items()):
                if value is not initial_cache.get(name) and not torch.as_tensor(value).isfinite().all():
                    del cache[name]
                    if name in initial_cache:
                        cache[name] = initial_cache[name]
        for metric in self._results.values():
            value = metric._forward_cache
            if metric.is_tensor:
                should_discard = not self._keyed_reducer.is_distributed(metric)
            else:  # No later commit would restore the value of a `Metric`.
                should_discard = self._is_batch_missing or (isinstance(value, Tensor) and not value.isfinite().all())
            if should_discard:
                metric._forward_cache = None

    def _clear_stale_step_values(self) -> None:
        """Keeps the loggers from receiving a synced value of an earlier batch again."""
        reducer = self._keyed_reducer
        for key, metric in self._results.items():
            is_reduced_here = metric.is_tensor and reducer.is_distributed(metric) and reducer.can_reduce(metric)
            if is_reduced_here and key not in self._updated_keys:
                metric._forward_cache = None

    def _clear_stale_epoch_values(self) -> None:
        """Discards stale epoch values after an epoch without a valid microbatch, which may have logged nothing."""
        for key, metric in self._results.items():
            if not _is_epoch_value_from_step(metric):
                continue
            if metric.is_tensor and self._keyed_reducer.can_reduce(metric):
                self._dropped_keys.add(key)
                if self._keyed_reducer.is_distributed(metric):
                    self._synced_epoch_keys.add(key)
            elif not metric.is_tensor and metric.has_reset:
                metric._computed = torch.tensor(torch.nan)

    def _fill_missing_monitors(self) -> None:
        """Copies a monitored step value to the ranks that have never had one. Every rank must call this."""
        names = _get_monitored_names(self.trainer) - self._monitors_on_all_ranks
        if self.context.ranks.world_size == 1 or not names:
            return
        metrics = self.trainer.callback_metrics
        local_values = {name: float(metrics[name]) for name in names & metrics.keys()}
        for name, values in self._keyed_reducer.gather_by_key(local_values).items():
            metrics.setdefault(name, torch.tensor(values[0], device=self.context.ranks.device))
            self._monitors_on_all_ranks.add(name)

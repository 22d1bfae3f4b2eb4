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
"""Reduces the values that were logged with ``sync_dist=True``, although some ranks may not have logged them."""

import math
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

import lightning.pytorch as pl
from lightning.fabric.invalid_loss.device_transfer import _stack_on_device
from lightning.fabric.invalid_loss.introspection import _is_user_override
from lightning.fabric.invalid_loss.rank_group import DistributedRankGroup, RankGroup
from lightning.pytorch.trainer.connectors.logger_connector.finite import (
    _get_epoch_size,
    _get_identity_element,
    _is_synced,
)
from lightning.pytorch.trainer.connectors.logger_connector.result import (
    _Metadata,
    _ResultCollection,
    _ResultMetric,
    _Sync,
)

# Sends other data in the all-gather of the values. No result has this key.
_PAYLOAD_KEY = ""


class _PartialValue(NamedTuple):
    """One rank's contribution to a value, with the metadata for a rank that has never logged it.

    Attributes:
        meta: The result's metadata, without its ``sync``, which cannot be pickled.
        is_synced: The ``sync_dist`` argument of ``self.log``.
        has_sync_group: Whether a ``sync_dist_group`` was passed.
        rank_zero_only: The argument of that name.
        dtype: The value's dtype, or ``None`` for a ``Metric``, which synchronizes itself.
        total: The value, or the weighted sum of a mean.
        size: The summed batch sizes of a mean, and otherwise the number of values. 0 if all were dropped.

    """

    meta: _Metadata
    is_synced: bool
    has_sync_group: bool
    rank_zero_only: bool
    dtype: torch.dtype | None
    total: float
    size: float

    @classmethod
    def from_metric(cls, metric: _ResultMetric, value: Tensor | None, size: float) -> "_PartialValue":
        """Returns the contribution ``value`` to ``metric``. This synchronizes with the device."""
        sync = metric.meta.sync
        return cls(
            meta=replace(metric.meta, _sync=None),
            is_synced=sync.should,
            has_sync_group=sync.group is not None,
            rank_zero_only=sync.rank_zero_only,
            dtype=None if value is None else value.dtype,
            total=0.0 if value is None else value.item(),
            size=size,
        )


class _KeyedReducer:
    """Reduces values by their key, over the ranks that have logged them. It pickles them, so it suits rare calls."""

    def __init__(self, trainer: "pl.Trainer", results: _ResultCollection, ranks: RankGroup) -> None:
        self._trainer = trainer
        self._results = results
        self._ranks = ranks
        # A strategy on `torch.distributed` that overrides `reduce` computes something other than a sum.
        overrides_reduce = _is_user_override(trainer.strategy, "reduce")
        self._has_custom_reduction = overrides_reduce and isinstance(ranks, DistributedRankGroup)

    def can_reduce(self, metric: _ResultMetric) -> bool:
        """Returns ``False`` if ``metric`` is synced in the user's own process group or by the user's code."""
        if not _is_synced(metric.meta):
            return True
        group = metric.meta.sync.group
        return not self._has_custom_reduction and (group is None or group is torch.distributed.group.WORLD)

    def is_distributed(self, metric: _ResultMetric) -> bool:
        """Returns whether ``metric`` is synced across more than one rank."""
        return self._ranks.world_size > 1 and _is_synced(metric.meta)

    def gather_by_key(self, local_values: dict[str, Any]) -> dict[str, list[Any]]:
        """Returns the values of all ranks under each key, in the same order on all. Every rank must call this."""
        values_by_key: dict[str, list[Any]] = {}
        for rank_values in self._ranks.all_gather_object(local_values):
            for key, value in rank_values.items():
                values_by_key.setdefault(key, []).append(value)
        return values_by_key

    def get_or_create_metric(self, key: str, partial: _PartialValue) -> _ResultMetric:
        """Returns the result under ``key``, which is created from ``partial`` if this rank has never logged it."""
        if key not in self._results:
            partial.meta.sync = _Sync(
                fn=self._trainer.strategy.reduce,
                _should=partial.is_synced,
                rank_zero_only=partial.rank_zero_only,
                _group=torch.distributed.group.WORLD if partial.has_sync_group else None,
            )
            metric = _ResultMetric(partial.meta, is_tensor=partial.dtype is not None)
            self._results[key] = metric.to(self._ranks.device)
        return self._results[key]

    def combine_to_tensor(self, partials: list[_PartialValue], rounds_sum: bool = True) -> Tensor:
        """Returns the result of :func:`_combine_partial_values` on this rank's device, in the logged dtype."""
        value = _combine_partial_values(partials, rounds_sum)
        return _stack_on_device([value], self._ranks.device, partials[0].dtype)[0]

    def reduce_epoch_values(self, keys: Iterable[str], may_lack_values: bool, payload: Any = None) -> list[Any]:
        """Sets the epoch values under ``keys``, so that reading them makes no collective. Every rank must call this.

        Args:
            keys: The synced values that this rank has logged, including those that it has dropped.
            may_lack_values: Whether a rank may lack values that all ranks need. It then gets those of the others: a
                monitored one, because ``ModelCheckpoint`` and ``EarlyStopping`` make collectives only where they find
                their monitor, and a ``Metric``, which makes collectives when it is read.
            payload: Other data to send in the same all-gather.

        Returns:
            The ``payload`` of each rank.

        """
        local_keys = set(keys)
        if may_lack_values:
            local_keys.update(self._find_keys_needed_on_all_ranks())
        local_partials = {key: _get_epoch_contribution(self._results[key]) for key in sorted(local_keys)}
        partials_by_key = self.gather_by_key({_PAYLOAD_KEY: payload, **local_partials})
        payloads = partials_by_key.pop(_PAYLOAD_KEY)

        for key, partials in sorted(partials_by_key.items()):
            metric = self.get_or_create_metric(key, partials[0])
            if not metric.is_tensor:
                self._bind_metric_object(key, metric)
            elif self.is_distributed(metric) or key not in local_partials or not local_partials[key].size:
                has_value = any(partial.size for partial in partials)
                self.set_epoch_value(metric, self.combine_to_tensor(partials) if has_value else None)
        return payloads

    def set_epoch_value(self, metric: _ResultMetric, value: Tensor | None) -> None:
        """Caches ``value`` as the result of ``metric``.

        If ``value`` is ``None``, callbacks read NaN. After evaluation, the loggers and the progress bar do too, unless
        the user passed ``filter_infinite``.

        """
        is_filtered = metric.meta.filter_infinite
        metric.had_value |= value is not None
        metric.has_reset = value is None and (self._results.training or is_filtered)
        if value is None and (metric.had_value or not is_filtered):
            value = torch.full_like(metric.value, math.nan)
        metric._computed = value  # type: ignore[assignment]

    def _find_keys_needed_on_all_ranks(self) -> list[str]:
        """Returns the keys of the epoch values that are monitored, or whose ``Metric`` synchronizes in ``compute``."""
        monitored_names = _get_monitored_names(self._trainer)
        keys = []
        for key, metric in self._results.valid_items():
            if not metric.meta.on_epoch:
                continue
            if metric.is_tensor:
                names = self._results._forked_name(metric, on_step=False)
                is_needed = self.can_reduce(metric) and not monitored_names.isdisjoint(names)
            else:
                is_needed = getattr(metric.value, "sync_on_compute", False) and metric.meta.metric_attribute is not None
            if is_needed:
                keys.append(key)
        return keys

    def _bind_metric_object(self, key: str, metric: _ResultMetric) -> None:
        """Connects ``metric`` to the module's ``Metric`` if this rank has not logged that in this epoch."""
        if metric.has_reset or not hasattr(metric, "value"):
            metric_object = dict(self._trainer.lightning_module.named_modules()).get(metric.meta.metric_attribute)
            if metric_object is not None:
                metric.update(metric_object, 1)
            metric.has_reset = metric_object is None
        self._results[key] = self._results.pop(key)  # Every rank must compute them in the same order.


class _StepValueReducer:
    """Reduces all synced step values in one collective.

    While every rank logs the expected keys, which are those of the previous time, that is an all-reduce without a
    device synchronization. Otherwise the values are all-gathered by key. A batch of manual optimization has several
    reductions, each with its own ``sync_index`` and expected keys.

    Attributes:
        has_epoch_values: Whether any rank has ever logged a synced epoch value. This is the same on every rank.
        known_keys: The keys that the ranks have ever exchanged.

    """

    def __init__(self, results: _ResultCollection, keyed_reducer: _KeyedReducer, ranks: RankGroup) -> None:
        self.has_epoch_values = False
        self.known_keys: set[str] = set()
        self._results = results
        self._keyed_reducer = keyed_reducer
        self._ranks = ranks
        self._expected_keys: dict[int, dict[str, None]] = {}  # An ordered set for each `sync_index`.

    def has_expected_keys(self, sync_index: int) -> bool:
        """Returns whether the ranks expect any value in the reduction ``sync_index``."""
        return bool(self._expected_keys.get(sync_index))

    def needs_gather(self, sync_index: int, values: dict[str, Tensor], has_epoch_values: bool) -> bool:
        """Returns whether this rank has other keys than the expected ones, or the first synced epoch value."""
        if has_epoch_values and not self.has_epoch_values:
            return True
        return values.keys() != self._expected_keys.get(sync_index, {}).keys()

    def all_reduce_values(self, sync_index: int, values: dict[str, Tensor], only_finite: bool) -> list[str]:
        """Sets the step values from ``values``, which has the expected keys on every rank, and returns those keys.

        ``only_finite`` excludes the non-finite contributions, as ``filter_infinite`` does for a single value.

        """
        ranks = self._ranks
        metas = {key: self._results[key].meta for key in self._expected_keys[sync_index]}
        # A sum cannot filter or compare, so such a value gets one element for each rank.
        per_rank_keys = [key for key, meta in metas.items() if only_finite or meta.filter_infinite or _is_min_max(meta)]
        summed_keys = [key for key in metas if key not in per_rank_keys]
        elements: list[Any] = [values[key] for key in summed_keys]
        for key in per_rank_keys:
            elements += [values[key] if rank == ranks.rank else 0.0 for rank in range(ranks.world_size)]
        buffer = _stack_on_device(elements, ranks.device)
        ranks.all_reduce(buffer)()

        divisors = [ranks.world_size if metas[key].is_mean_reduction else 1 for key in summed_keys]
        sums = buffer[: len(summed_keys)]
        reduced_values = list((sums / _stack_on_device(divisors, ranks.device)).unbind())
        for key, rank_values in zip(per_rank_keys, buffer[len(summed_keys) :].view(-1, ranks.world_size)):
            meta = metas[key]
            reduced_values.append(_reduce_rank_values(meta, rank_values, only_finite or meta.filter_infinite))

        for key, value in zip(summed_keys + per_rank_keys, reduced_values):
            metric = self._results[key]
            metric._forward_cache = value.to(values[key].dtype)
            metric.has_reset = False
            metric.needs_filtering = metas[key].filter_infinite
        return list(metas)

    def all_gather_values(
        self, sync_index: int | None, values: dict[str, Tensor], keeps_nonfinite: bool, has_epoch_values: bool
    ) -> list[str]:
        """Sets each step value from the ranks that have it. Every rank must call this.

        Args:
            sync_index: The reduction that expects these keys from now on, if all ranks have them. ``None`` leaves the
                expected keys as they are.
            values: This rank's values, by key.
            keeps_nonfinite: Whether this rank's non-finite values count, except those under ``filter_infinite``.
            has_epoch_values: Whether this rank has logged a synced epoch value.

        Returns:
            The keys that have a new step value.

        """
        local_partials = {}
        for key, value in values.items():
            metric = self._results[key]
            partial = _PartialValue.from_metric(metric, value, size=1)
            is_kept = math.isfinite(partial.total) or (keeps_nonfinite and not metric.meta.filter_infinite)
            local_partials[key] = partial._replace(size=float(is_kept))
        partials_by_key = self._keyed_reducer.gather_by_key({**local_partials, _PAYLOAD_KEY: has_epoch_values})
        self.has_epoch_values |= any(partials_by_key.pop(_PAYLOAD_KEY))
        self.known_keys.update(partials_by_key)
        has_equal_keys = all(len(partials) == self._ranks.world_size for partials in partials_by_key.values())
        if sync_index is not None and has_equal_keys:
            self._expected_keys[sync_index] = dict.fromkeys(partials_by_key)

        updated_keys = []
        for key, partials in partials_by_key.items():
            metric = self._keyed_reducer.get_or_create_metric(key, partials[0])
            if any(partial.size for partial in partials):
                metric._forward_cache = self._keyed_reducer.combine_to_tensor(partials, rounds_sum=False)
                metric.has_reset = False
                updated_keys.append(key)
        return updated_keys


def _get_result_key(metric: _ResultMetric) -> str:
    """Returns the key of ``metric`` in its ``_ResultCollection``."""
    meta = metric.meta
    if meta.add_dataloader_idx and meta.dataloader_idx is not None:
        return f"{meta.fx.rpartition('.')[0]}.{meta.name}.{meta.dataloader_idx}"
    return f"{meta.fx}.{meta.name}"


def _get_monitored_names(trainer: "pl.Trainer") -> set[str]:
    """Returns the ``monitor`` of each checkpoint callback, early stopping callback and scheduler."""
    owners = (*trainer.checkpoint_callbacks, *trainer.early_stopping_callbacks, *trainer.lr_scheduler_configs)
    return {name for owner in owners if (name := getattr(owner, "monitor", None))}


def _is_epoch_value_from_step(metric: _ResultMetric) -> bool:
    """Returns whether ``metric`` is an epoch value that a training, validation or test step logs."""
    return metric.meta.on_epoch and metric.meta.fx.startswith(("training_step", "validation_step", "test_step"))


def _is_min_max(meta: _Metadata) -> bool:
    return meta.is_min_reduction or meta.is_max_reduction


def _get_epoch_contribution(metric: _ResultMetric) -> _PartialValue:
    """Returns this rank's contribution to the epoch value of ``metric``."""
    if not metric.is_tensor:
        return _PartialValue.from_metric(metric, None, size=1)
    return _PartialValue.from_metric(metric, metric.value, size=_get_epoch_size(metric).item())


def _combine_partial_values(partials: list[_PartialValue], rounds_sum: bool) -> float:
    """Returns the reduction of ``partials``, or NaN if all are empty. ``rounds_sum`` rounds the sum to their dtype."""
    meta = partials[0].meta
    totals = [partial.total for partial in partials if partial.size]
    if not totals or any(map(math.isnan, totals)):
        return math.nan
    if meta.is_min_reduction:
        return min(totals)
    if meta.is_max_reduction:
        return max(totals)
    total = torch.tensor(sum(totals), dtype=partials[0].dtype).item() if rounds_sum else sum(totals)
    return total / sum(partial.size for partial in partials) if meta.is_mean_reduction else float(total)


def _reduce_rank_values(meta: _Metadata, rank_values: Tensor, only_finite: bool) -> Tensor:
    """Returns the reduction of one value per rank, or NaN if ``only_finite`` excludes all of them."""
    is_kept = rank_values.isfinite() if only_finite else torch.ones_like(rank_values, dtype=torch.bool)
    rank_values = rank_values.where(is_kept, _get_identity_element(meta))
    if meta.is_min_reduction:
        value = rank_values.min()
    elif meta.is_max_reduction:
        value = rank_values.max()
    elif meta.is_mean_reduction:
        value = rank_values.sum() / is_kept.sum()
    else:
        value = rank_values.sum()
    return value.where(is_kept.any(), math.nan)

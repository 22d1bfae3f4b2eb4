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
"""Records the ``torchmetrics`` metrics before a batch, and restores them after an invalid one."""

from copy import deepcopy
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torchmetrics import Metric
from typing_extensions import override

import lightning.pytorch as pl
from lightning.fabric.invalid_loss.health_check import _ModelHealthCheck
from lightning.fabric.invalid_loss.hooks import _GuardContext
from lightning.fabric.invalid_loss.snapshot import (
    _get_version,
    _has_new_nonfinite_value,
    _IncrementalSnapshot,
    _is_prefix,
)
from lightning.fabric.invalid_loss.status import _MASKED_KEY, _BatchResult
from lightning.pytorch.loops.invalid_loss.base import _TrainerHook
from lightning.pytorch.loops.invalid_loss.metric_alignment import _find_metrics, _get_metric_tree, _MetricAlignment
from lightning.pytorch.utilities.torchmetrics_internals import (
    _CACHE_KEYS,
    _COMPUTE_GROUPS_KEY,
    _DEFAULTS_KEY,
    _GROUPS_CHECKED_KEY,
    _UPDATE_COUNT_KEY,
)

# A smaller state is faster to copy than to track.
_MIN_TRACKED_ELEMENTS = 1 << 16


class _MetricSnapshot:
    """Holds all attributes of the metrics of a run. A wrapper and the metrics inside it are restored together.

    Args:
        trainer: Has the module and the callbacks that hold the metrics.
        includes_integer_metrics: Whether to include metrics with only integer states, which are always finite.

    """

    def __init__(self, trainer: "pl.Trainer", includes_integer_metrics: bool) -> None:
        self._trainer = trainer
        self._includes_integer_metrics = includes_integer_metrics
        self._snapshot = _IncrementalSnapshot()
        self._metrics: list[Module] | None = None
        self._metric_trees: list[list[Any]] = []
        self._compute_groups: dict[int, Any] = {}
        self._state_versions: set[tuple[int, int, int]] = set()

    def take(self) -> None:
        """Records the metrics. The first call after :meth:`release` searches for them."""
        if self._metrics is None:
            self._metrics = self._select_metrics()
        if self._metrics:
            namespaces = list(map(vars, self._metrics))
            self._snapshot.take(namespaces, self._find_unmodified_states(namespaces))
            # A collection's first update merges its compute groups in place.
            self._compute_groups = {
                id(namespace): deepcopy(namespace.get(_COMPUTE_GROUPS_KEY))
                for namespace in namespaces
                if namespace.get(_GROUPS_CHECKED_KEY) is False
            }

    def restore_all(self) -> None:
        """Restores every metric."""
        for metric in self._metrics or ():
            self._restore_metric(metric)

    def restore_nonfinite(self) -> bool:
        """Restores the metrics that have gained a non-finite value, and returns whether there were any."""
        # Members of a collection can share their states, so all are checked before any is restored.
        damaged_trees = [tree for tree in self._metric_trees if any(map(self._is_damaged, tree))]
        for tree in damaged_trees:
            for metric in tree:
                self._restore_metric(metric)
        return bool(damaged_trees)

    def release(self) -> None:
        """Frees the copies."""
        self._snapshot = _IncrementalSnapshot()
        self._metrics = None
        self._metric_trees = []
        self._compute_groups = {}
        self._state_versions = set()

    def _select_metrics(self) -> list[Module]:
        """Returns the metrics and collections to record, and groups each metric with those that it wraps."""
        metrics: dict[int, Module] = {}  # Keyed by `id`, because the hash of a metric follows its state.
        for metric in _find_metrics(self._trainer).values():
            is_collection = not isinstance(metric, Metric)
            tree: list[Any] = [metric] if is_collection else _get_metric_tree(metric)
            if id(metric) not in metrics and (self._includes_integer_metrics or any(map(_has_float_state, tree))):
                metrics.update({id(member): member for member in tree})
                if not is_collection:
                    self._metric_trees.append(tree)
        return list(metrics.values())

    def _find_unmodified_states(self, namespaces: list[dict[str, Any]]) -> set[int]:
        """Returns the ``id`` of each state tensor that has not changed since the last snapshot.

        Those of validation metrics never do. The update count covers writes that bypass the version counter.

        """
        versions = {
            (id(state), _get_version(state), namespace.get(_UPDATE_COUNT_KEY, 0))
            for namespace in namespaces
            for state in map(namespace.get, namespace.get(_DEFAULTS_KEY, ()))
            if isinstance(state, Tensor) and state.numel() >= _MIN_TRACKED_ELEMENTS
        }
        modified_ids = {state_id for state_id, _, _ in versions - self._state_versions}
        self._state_versions = versions
        return {state_id for state_id, _, _ in versions} - modified_ids

    def _restore_metric(self, metric: Module) -> None:
        """Restores the attributes of ``metric``, and clears its cached results if any attribute was replaced."""
        attributes = vars(metric)
        previous = self._snapshot.get_entries(attributes)
        has_changed = attributes.keys() != previous.keys() or any(
            attributes[name] is not value for name, value in previous.items()
        )
        for name in attributes.keys() - previous.keys():
            del attributes[name]
        self._snapshot.restore(attributes, [name for name in previous if name not in _CACHE_KEYS])
        attributes.update({name: None for name in _CACHE_KEYS if name in previous and has_changed})
        if id(attributes) in self._compute_groups:
            attributes[_COMPUTE_GROUPS_KEY] = deepcopy(self._compute_groups[id(attributes)])

    def _is_damaged(self, metric: Module) -> bool:
        """Returns whether a tensor or a list of ``metric`` has gained a non-finite value since the snapshot."""
        attributes = vars(metric)
        previous = self._snapshot.get_entries(attributes)
        # `forward` replaces a list's items by their clones, and only the update count tells that from a reset.
        was_updated = attributes.get(_UPDATE_COUNT_KEY, 0) > previous.get(_UPDATE_COUNT_KEY, 0)
        for name, original in previous.items():
            if name in _CACHE_KEYS or name not in attributes or not isinstance(original, (Tensor, list)):
                continue
            if isinstance(items := attributes[name], list):
                copy = self._snapshot.get_copy(original)
                is_extended = (
                    isinstance(copy, list) and len(items) >= len(copy) and (was_updated or _is_prefix(copy, items))
                )
                new_items = items[len(copy or ()) :] if is_extended else items
                if any(_has_new_nonfinite_value(item, previous=None) for item in new_items):
                    return True
            elif self._snapshot.has_new_nonfinite_values(attributes, name):
                return True
        return False


def _has_float_state(metric: Module) -> bool:
    """Returns whether ``metric`` has a floating-point, complex or list state."""
    states = vars(metric).get(_DEFAULTS_KEY, {}).values()
    return any(not isinstance(state, Tensor) or state.is_floating_point() or state.is_complex() for state in states)


class _MetricRollback(_TrainerHook):
    """Restores a metric that a batch has left non-finite or partly updated, and aligns its states across ranks.

    Any user hook may update or compute a metric. So both happen when the batch's result is known, and again after
    ``on_train_batch_end``. If no rank has a metric, the ranks compare them only once per epoch.

    """

    def __init__(self, trainer: "pl.Trainer", context: _GuardContext, health: _ModelHealthCheck) -> None:
        super().__init__(trainer, context)
        # A sharded model runs a dummy batch in place of a missing one, and none of its updates may remain.
        includes_integer_metrics = context.is_sharded or bool(context.policy.catch)
        self._snapshot = _MetricSnapshot(trainer, includes_integer_metrics)
        self._health = health
        # These three describe the current batch.
        self._has_snapshot = False
        self._needs_rollback = False
        self._needs_alignment = False
        # These two describe the current epoch.
        self._has_aligned = False
        self._has_metrics_on_any_rank = False

    @override
    def on_before_forward(self) -> None:
        if not self._has_snapshot:
            self._has_snapshot = True
            self._snapshot.take()

    @override
    def on_batch_result(self, result: _BatchResult) -> None:
        if result.messages:
            masked_ranks = result.select_messages(_MASKED_KEY)
            self._needs_rollback = result.reason is not None or self.context.ranks.rank in masked_ranks
            self._needs_alignment = result.has_invalid_or_padded or bool(masked_ranks)
            self._restore_and_align(has_raised=result.reason == "exception")

    @override
    def on_invalid_closure_rerun(self, result: _BatchResult) -> None:
        self.on_batch_result(result)

    @override
    def on_batch_end(self) -> None:
        if self._needs_alignment:
            self._restore_and_align()
        self._has_snapshot = False
        self._needs_rollback = False
        self._needs_alignment = False

    @override
    def on_epoch_end(self) -> None:
        self._snapshot.release()
        if self._has_metrics_on_any_rank:
            alignment = self._align_across_ranks()
            for _, result in self.trainer.fit_loop.epoch_loop._results.valid_items():
                if result.meta.on_epoch and not result.is_tensor and alignment.is_empty(result.value):
                    result.has_reset = True
                    result._computed = torch.tensor(torch.nan)
        self._has_aligned = False
        self._has_metrics_on_any_rank = False

    @override
    def teardown(self) -> None:
        self._needs_rollback = True
        self._needs_alignment = False
        self._restore_and_align()
        self._snapshot.release()

    def _restore_and_align(self, has_raised: bool = False) -> None:
        """Restores the local metrics and aligns them, each if the batch needs it. ``has_raised`` restores them all."""
        if self._has_snapshot and self._needs_rollback:
            if has_raised or self.trainer._training_guard.state.missing is not None:
                self._snapshot.restore_all()
            elif not self._health.has_nonfinite_weights:
                self._snapshot.restore_nonfinite()
        if self._needs_alignment and (self._has_metrics_on_any_rank or not self._has_aligned):
            self._align_across_ranks()

    def _align_across_ranks(self) -> _MetricAlignment:
        """All-gathers the metrics' layouts, and aligns the local states with them. Every rank must call this."""
        alignment = _MetricAlignment(self.trainer)
        layouts_by_rank = self.context.ranks.all_gather_object(alignment.layouts)
        alignment.align_states(layouts_by_rank)
        self._has_aligned = True
        self._has_metrics_on_any_rank = any(layouts_by_rank)
        return alignment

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
"""Reductions of logged tensors that exclude some values, as ``self.log(filter_infinite=True)`` does.

Whether a value is kept stays a tensor for as long as possible, because reading it would synchronize with the device.

"""

import math
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torchmetrics import MetricCollection

if TYPE_CHECKING:
    from lightning.pytorch.trainer.connectors.logger_connector.result import (
        _METRICS,
        _Metadata,
        _ResultCollection,
        _ResultMetric,
    )


def _is_synced(meta: "_Metadata") -> bool:
    """Returns whether the value is reduced across ranks."""
    return meta.sync.should and not meta.sync.rank_zero_only


def _get_identity_element(meta: "_Metadata") -> float:
    """Returns the value that has no effect on the reduction of ``meta``."""
    if meta.is_max_reduction:
        return -math.inf
    return math.inf if meta.is_min_reduction else 0.0


def _get_epoch_size(metric: "_ResultMetric") -> Tensor:
    """Returns the summed batch sizes of a mean, or the number of values of any other reduction.

    ``_ResultMetric`` has that state only for a mean, so the first call registers it for the others.

    """
    if "cumulated_batch_size" not in vars(metric):
        zero = torch.zeros((), dtype=torch.long, device=metric.value.device)
        metric.add_state("cumulated_batch_size", zero, dist_reduce_fx="sum")
    return metric.cumulated_batch_size


def _accumulate_epoch_value(metric: "_ResultMetric", value: Tensor, batch_size: int) -> None:
    """Adds ``value`` to the local epoch value of ``metric``, unless ``filter_infinite`` excludes it."""
    meta = metric.meta
    size: int | Tensor = batch_size if meta.is_mean_reduction else 1
    if meta.filter_infinite:
        is_kept = value.isfinite()
        value = value.where(is_kept, _get_identity_element(meta))
        size = is_kept * size
    metric.cumulated_batch_size = _get_epoch_size(metric) + size
    if meta.is_max_reduction or meta.is_min_reduction:
        metric.value = meta.reduce_fx(metric.value, value)
    else:
        metric.value = metric.value + (value * batch_size if meta.is_mean_reduction else value)


def _reduce_nonempty_ranks(meta: "_Metadata", total: Tensor, size: Tensor) -> tuple[Tensor, Tensor]:
    """Reduces ``total`` over the ranks whose ``size`` is not 0. Every rank must call this if the value is synced.

    Returns:
        The reduced value, and whether there was such a rank.

    """
    if _is_synced(meta):
        assert meta.sync.fn is not None
        # Both share one collective. A minimum finds a nonzero size only if the sizes are negated.
        total_and_size = torch.stack([total, size.to(total) * (-1 if meta.is_min_reduction else 1)])
        operation = "sum" if meta.is_mean_reduction else meta.sync.op
        total, size = meta.sync.fn(total_and_size, reduce_op=operation, group=meta.sync.group)
    value = total / size if meta.is_mean_reduction else total
    return value, size != 0


def _reduce_step_value(meta: "_Metadata", value: Tensor, is_kept: Tensor) -> tuple[Tensor, Tensor]:
    """Reduces ``value`` over the ranks on which ``is_kept`` is true.

    Returns:
        The reduced value, which is NaN if there was no such rank, and whether there was one.

    """
    local_value = value.where(is_kept, _get_identity_element(meta))
    reduced_value, has_value = _reduce_nonempty_ranks(meta, local_value, is_kept)
    return reduced_value.where(has_value, math.nan), has_value


def _select_latest_finite(previous_value: Tensor | None, value: Tensor) -> Tensor:
    """Returns ``value``, or ``previous_value`` if there is one and ``value`` is not finite."""
    return value if previous_value is None else value.where(value.isfinite(), previous_value)


def _set_step_value(metric: "_ResultMetric", value: Tensor) -> None:
    """Sets the step value of ``metric``. Under ``filter_infinite``, :func:`_filter_step_values` checks it later."""
    if metric.meta.filter_infinite:
        value = _select_latest_finite(metric._forward_cache if metric.needs_filtering else None, value)
        metric.needs_filtering = True
    metric._forward_cache = value
    if not metric.meta.on_epoch:
        metric.value = value


def _update_finite(metric: "_ResultMetric", value: Tensor, batch_size: int) -> None:
    """Implements ``_ResultMetric.update`` for ``filter_infinite=True``."""
    meta = metric.meta
    if meta.on_step:
        step_value = value
        if _is_synced(meta):
            step_value, _ = _reduce_step_value(meta, value, value.isfinite())
        _set_step_value(metric, step_value)
    if meta.on_epoch:
        _accumulate_epoch_value(metric, value, batch_size)


def _compute_finite(metric: "_ResultMetric") -> Any:
    """Implements ``_ResultMetric.compute`` for ``filter_infinite=True``.

    Returns:
        The epoch value. If no value was finite, that is NaN if an earlier epoch had a value, and otherwise ``None``.

    """
    value, has_value = _reduce_nonempty_ranks(metric.meta, metric.value, _get_epoch_size(metric))
    if has_value:
        metric.had_value = True
        return value
    metric.has_reset = True  # This hides the metric, so that a later read makes no further collective.
    return torch.full_like(value, math.nan) if metric.had_value else None


def _mark_empty_values(results: "_ResultCollection", metrics: "_METRICS") -> None:
    """Adds the NaN of an epoch without a finite value to ``metrics``, for the callbacks only.

    Such a metric counts as reset, but has a computed value. Without this, a monitor would read the previous epoch's.

    """
    for metric in results.values():
        if metric.has_reset and metric._computed is not None and metric.meta.dataloader_idx == results.dataloader_idx:
            name, forked_name = results._forked_name(metric, on_step=False)
            metrics["callback"][name] = metric._computed
            metrics["callback"][forked_name] = metric._computed
            metrics["log"].pop(forked_name, None)
            metrics["pbar"].pop(forked_name, None)


def _filter_step_values(metrics: Iterable["_ResultMetric"]) -> None:
    """Discards the step values that ``filter_infinite`` excludes, with one device synchronization for all of them."""
    unchecked_metrics = [metric for metric in metrics if metric.needs_filtering]
    for metric in unchecked_metrics:
        metric.needs_filtering = False
    entries = [(metric, metric._forward_cache) for metric in unchecked_metrics if metric._forward_cache is not None]
    if not entries:
        return
    device = entries[0][1].device
    finite_flags = torch.stack([value.to(device) for _, value in entries]).isfinite().tolist()
    for (metric, _), is_finite in zip(entries, finite_flags):
        if not is_finite:
            metric._forward_cache = None


def _select_finite_items(values: Mapping[str, Any] | MetricCollection) -> dict[str, Any]:
    """Returns ``values`` without the non-finite ones, for values that go directly to a logger."""
    return {name: value for name, value in values.items() if _is_finite_value(value)}


def _is_finite_value(value: Any) -> bool:
    """Returns ``False`` for a float or a tensor with a NaN or an infinity, and ``True`` for anything else."""
    if isinstance(value, Tensor):
        return bool(value.isfinite().all())
    return not isinstance(value, float) or math.isfinite(value)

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
"""Finds the ``torchmetrics`` metrics of a run, and lets ranks that have updated one unequally compute it together.

``Metric.compute`` all-gathers each state. That hangs or aborts the process unless all ranks contribute the same number
of tensors, with the same dtypes and dimensions, and no rank returns its cached result.

"""

from contextlib import suppress
from functools import partial, reduce
from typing import Any, NamedTuple

import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor
from torch.nn import Module
from torchmetrics import Metric, MetricCollection
from torchmetrics.utilities.data import dim_zero_cat, dim_zero_mean

import lightning.pytorch as pl
from lightning.pytorch.utilities.torchmetrics_internals import (
    _clear_cached_result,
    _get_reductions,
    _get_state_names,
    _get_sync_method,
    _has_cached_result,
    _has_metric_data,
    _set_sync_method,
)


def _find_metrics(trainer: "pl.Trainer") -> dict[str, Module]:
    """Returns the metrics and collections of the module and the callbacks, by names that are equal on all ranks.

    A metric that wraps others comes before them.

    """
    roots: dict[str, Module] = {"module": trainer.lightning_module}
    for callback in trainer.callbacks:
        for name, value in {"": callback, **vars(callback)}.items():
            if isinstance(value, Module):
                prefix = f"{type(callback).__qualname__}.{name}"
                while prefix in roots:  # An earlier callback has the same class.
                    prefix += "'"
                roots[prefix] = value
    visited_modules: set[Module] = set()
    return {
        name: module
        for prefix, root in roots.items()
        for name, module in root.named_modules(visited_modules, prefix)
        if isinstance(module, (Metric, MetricCollection))
    }


def _get_metric_tree(metric: Module) -> list[Metric]:
    """Returns ``metric`` and all metrics that it wraps."""
    return [module for module in metric.modules() if isinstance(module, Metric)]


class _StateLayout(NamedTuple):
    """The structure of one state of a metric on one rank.

    Attributes:
        length: The length of a list state, or ``None`` for a tensor state.
        dtype: The dtype of the tensor or of the list's last entry. ``None`` if that is not a tensor.
        shape: The shape of that tensor.
        padding: An entry that can pad the list, if its last entry contains any tensor.

    """

    length: int | None
    dtype: torch.dtype | None
    shape: tuple[int, ...]
    padding: Any = None


class _MetricLayout(NamedTuple):
    """The structure of one metric on one rank.

    Attributes:
        has_data: Whether it was updated since its last reset.
        is_cached: Whether ``compute`` would return a cached result, without a collective.
        removes_padding: Whether it gathers with :func:`_gather_without_padding`.
        states: The layouts of its states, by name.

    """

    has_data: bool
    is_cached: bool
    removes_padding: bool
    states: dict[str, _StateLayout]


class _MetricAlignment:
    """One comparison of the metrics across ranks.

    Attributes:
        layouts: The local layouts by metric name. The caller all-gathers them for :meth:`align_states`.

    """

    def __init__(self, trainer: "pl.Trainer") -> None:
        self._metrics = {name: module for name, module in _find_metrics(trainer).items() if isinstance(module, Metric)}
        self._ids_with_global_data: set[int] = set()
        self.layouts = {name: _get_metric_layout(metric) for name, metric in self._metrics.items()}

    def align_states(self, layouts_by_rank: list[dict[str, _MetricLayout]]) -> None:
        """Pads or broadcasts the local states that do not match those in ``layouts_by_rank``."""
        for name, metric in self._metrics.items():
            layouts = [rank_layouts[name] for rank_layouts in layouts_by_rank if name in rank_layouts]
            if len(layouts) == 1 or not getattr(metric, "sync_on_compute", True):
                continue
            if any(layout.has_data for layout in layouts):
                self._ids_with_global_data.add(id(metric))
            if metric.process_group is not None and metric.process_group is not torch.distributed.group.WORLD:
                continue
            if not all(layout.is_cached for layout in layouts):
                _clear_cached_result(metric)
            if not _has_custom_sync(metric):
                _align_metric(metric, self.layouts[name], layouts)

    def is_empty(self, metric: Metric) -> bool:
        """Returns whether ``metric`` is known to have no data, on this rank or on any that it synchronizes with."""
        if not any(metric is known_metric for known_metric in self._metrics.values()):
            return False
        return not any(
            _has_metric_data(member) or id(member) in self._ids_with_global_data for member in _get_metric_tree(metric)
        )


def _has_custom_sync(metric: Metric) -> bool:
    """Returns whether user code gathers the states. It may support unequal ones, and would treat padding as data."""
    functions = [metric.sync_context, metric.sync, getattr(metric, "distributed_available_fn", None)]
    if getattr(_get_sync_method(metric), "func", None) is not _sync_without_padding:
        functions.append(_get_sync_method(metric))
    if metric.dist_sync_fn is not _gather_without_padding:
        functions.append(metric.dist_sync_fn)
    module_names = (getattr(function, "__module__", None) or "" for function in functions if function is not None)
    return not all(name.startswith("torchmetrics.") for name in module_names)


def _get_metric_layout(metric: Metric) -> _MetricLayout:
    """Returns the layout of ``metric`` on this rank."""
    states = {}
    for name in _get_state_names(metric):
        value = vars(metric).get(name)  # A wrapper may list the states of the metric inside it.
        if isinstance(value, Tensor):
            states[name] = _StateLayout(None, value.dtype, tuple(value.shape))
        elif isinstance(value, list):
            entry = value[-1] if value else None
            if isinstance(entry, Tensor):
                states[name] = _StateLayout(len(value), entry.dtype, tuple(entry.shape), _create_padding(entry))
            else:
                states[name] = _StateLayout(len(value), None, (), _create_padding(entry))
    return _MetricLayout(
        has_data=_has_metric_data(metric),
        is_cached=_has_cached_result(metric),
        removes_padding=metric.dist_sync_fn is _gather_without_padding,
        states=states,
    )


def _create_padding(entry: Any) -> Any:
    """Returns ``entry`` with an empty ``bool`` tensor in place of each of its tensors, or ``None`` if it has none."""
    tensors: list[Tensor] = []

    def replace_tensor(tensor: Tensor) -> Tensor:
        tensors.append(tensor)
        return torch.empty(0, dtype=torch.bool, device="cpu")

    padding = apply_to_collection(entry, Tensor, replace_tensor, allow_frozen=True)
    return padding if tensors else None


def _align_metric(metric: Metric, local_layout: _MetricLayout, layouts: list[_MetricLayout]) -> None:
    """Makes the states of ``metric`` compatible with ``layouts``, which are those of all ranks."""
    removes_padding = any(layout.removes_padding for layout in layouts)
    # `Metric` gathers only tensors. `MeanAveragePrecision` adds its masks, and expects as many on every rank.
    gathers_objects = _get_sync_method(type(metric)) is not _get_sync_method(Metric)
    has_partial_mean = bool(_get_mean_state_names(metric)) and len({layout.has_data for layout in layouts}) > 1

    for name, local_state in local_layout.states.items():
        is_tensor_state = local_state.length is None
        states = [layout.states[name] for layout in layouts if name in layout.states]
        matching_states = [state for state in states if (state.length is None) == is_tensor_state]
        if len(matching_states) < len(layouts):
            continue
        value = getattr(metric, name)
        if is_tensor_state:
            if len(set(states)) > 1 and not local_layout.has_data:
                setattr(metric, name, _broadcast_default_state(value, states))
        elif _get_reductions(metric)[name] is dim_zero_cat:
            _prepare_concatenation(value, states, metric.device)
        elif _pad_list_state(value, states, metric.device, gathers_objects):
            removes_padding = True

    if removes_padding or has_partial_mean:
        metric.dist_sync_fn = _gather_without_padding
        if gathers_objects or has_partial_mean:
            _set_sync_method(metric, partial(_sync_without_padding, metric))


def _get_mean_state_names(metric: Metric) -> list[str]:
    """Returns the names of the tensor states with ``dist_reduce_fx="mean"``."""
    return [
        name
        for name, reduction in _get_reductions(metric).items()
        if reduction is dim_zero_mean and isinstance(vars(metric).get(name), Tensor)
    ]


def _broadcast_default_state(value: Tensor, states: list[_StateLayout]) -> Tensor:
    """Returns a default ``value``, such as an integer 0, in the dtype and shape that updates gave the ``states``."""
    value = value.to(reduce(torch.promote_types, (state.dtype for state in states)))  # type: ignore[arg-type]
    with suppress(RuntimeError):  # Shapes that do not broadcast are no result of an addition, and stay as they are.
        value = value.expand(torch.broadcast_shapes(*(state.shape for state in states))).clone()
    return value


def _prepare_concatenation(entries: list[Tensor], states: list[_StateLayout], device: torch.device) -> None:
    """Gives the concatenation of ``entries`` the dtype and dimensions of ``states``, without changing its values."""
    nonempty_states = [state for state in states if state.length]
    if any(state.dtype is None for state in nonempty_states):
        return
    if not nonempty_states or all(state.length == 1 and not state.shape for state in states):
        return
    if not entries:
        template = nonempty_states[0]
        entries.append(torch.empty(0, *template.shape[1:], dtype=template.dtype, device=device))
    elif len(entries) == 1 and entries[0].ndim == 0:  # torchmetrics concatenates only two or more before it gathers.
        entries[0] = entries[0].unsqueeze(0)


def _pad_list_state(entries: list, states: list[_StateLayout], device: torch.device, gathers_objects: bool) -> bool:
    """Pads ``entries``, which are gathered one by one, to the longest of ``states``. Returns whether any rank pads."""
    lengths = {state.length or 0 for state in states}
    padding = next((state.padding for state in states if state.padding is not None), None)
    if len(lengths) == 1 or (padding is None and not gathers_objects):
        return False
    padding = apply_to_collection(padding, Tensor, Tensor.to, device, allow_frozen=True)
    entries.extend([padding] * (max(lengths) - len(entries)))
    return True


def _gather_without_padding(tensor: Tensor, group: Any = None) -> list[Tensor]:
    """A ``dist_sync_fn`` that returns the ``tensor`` of each rank, except those from :func:`_create_padding`."""
    tensors: list[Any] = [None] * torch.distributed.get_world_size(group)
    with torch.inference_mode(False):
        torch.distributed.all_gather_object(tensors, tensor.detach().to("cpu", copy=True), group)
    return [other.to(tensor.device) for other in tensors if other.shape != (0,) or other.dtype is not torch.bool]


def _sync_without_padding(metric: Metric, *args: Any, **kwargs: Any) -> None:
    """Syncs ``metric``, drops ``None`` padding from lists, and excludes a rank without data from every mean."""
    # `Metric.sync` has cached the local states, and `unsync` restores them.
    omitted_states = {}
    if not _has_metric_data(metric):
        omitted_states = {name: vars(metric)[name] for name in _get_mean_state_names(metric)}
    for name, state in omitted_states.items():
        setattr(metric, name, _create_padding(state))
    _get_sync_method(type(metric))(metric, *args, **kwargs)
    for name in _get_state_names(metric):
        if isinstance(entries := getattr(metric, name), list):
            # If no rank has data, the gather has turned an omitted state into an empty list.
            setattr(metric, name, omitted_states.get(name, [entry for entry in entries if entry is not None]))

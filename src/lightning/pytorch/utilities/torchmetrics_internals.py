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
"""The private names under which torchmetrics keeps the state of a ``Metric``."""

from collections.abc import Callable
from typing import Any

from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor
from torchmetrics import Metric

from lightning.pytorch.utilities.cpu_copy import _copy_to_cpu

# Keys in `vars(metric)`
_DEFAULTS_KEY = "_defaults"
_UPDATE_COUNT_KEY = "_update_count"
_CACHE_KEYS = ("_computed", "_forward_cache")
# Keys in `vars(collection)`
_COMPUTE_GROUPS_KEY = "_groups"
_GROUPS_CHECKED_KEY = "_groups_checked"


def _get_state_names(metric: Metric) -> list[str]:
    """Returns the names that ``metric`` has passed to ``add_state``."""
    return list(metric._defaults)


def _get_reductions(metric: Metric) -> dict[str, Any]:
    """Returns the ``dist_reduce_fx`` of each state of ``metric``, by its name."""
    return metric._reductions


def _has_metric_data(metric: Metric) -> bool:
    """Returns whether ``metric`` was updated on this rank since its last reset."""
    # `Running` has its own counter, and torchmetrics had only a flag before 0.10.
    return any(vars(metric).get(name) for name in (_UPDATE_COUNT_KEY, "_num_vals_seen", "_update_called"))


def _has_cached_result(metric: Metric) -> bool:
    """Returns whether ``compute`` would return a cached result, without a collective."""
    return metric._computed is not None


def _clear_cached_result(metric: Metric) -> None:
    """Makes the next ``compute`` gather the states again."""
    metric._computed = None


def _get_sync_method(owner: Metric | type[Metric]) -> Callable[..., None]:
    """Returns the method with which a metric, or a class of metrics, gathers and reduces its states."""
    return owner._sync_dist


def _set_sync_method(metric: Metric, method: Callable[..., None]) -> None:
    """Replaces that method on ``metric`` alone."""
    metric._sync_dist = method  # type: ignore[method-assign]


def _copy_metric_states(metric: Metric, max_bytes: int) -> dict[str, dict[str, Any]] | None:
    """Returns CPU copies of the states of ``metric`` and of the metrics that it wraps, by their module names.

    Persistent states are left out, because the module's ``state_dict`` has them. The result is ``None`` if the states
    exceed ``max_bytes``.

    """
    states = {
        module_name: {name: getattr(module, name) for name in module._defaults if not module._persistent[name]}
        for module_name, module in metric.named_modules()
        if isinstance(module, Metric)
    }
    tensors: list[Tensor] = []
    apply_to_collection(states, Tensor, tensors.append)
    if sum(tensor.numel() * tensor.element_size() for tensor in tensors) > max_bytes:
        return None
    return _copy_to_cpu(states)


def _load_metric_states(metric: Metric, states: dict[str, dict[str, Any]]) -> bool:
    """Loads a result of :func:`_copy_metric_states`, and returns ``False`` instead if it does not fit ``metric``."""
    modules = {name: module for name, module in metric.named_modules() if isinstance(module, Metric)}
    if not all(name in modules and _has_matching_states(modules[name], state) for name, state in states.items()):
        return False
    for module_name, state in states.items():
        module = modules[module_name]
        for name, value in state.items():
            setattr(module, name, apply_to_collection(value, Tensor, Tensor.to, module.device, copy=True))
        _mark_updated(module)
    return True


def _mark_updated(metric: Metric) -> None:
    """Keeps ``compute`` from warning that ``update`` was never called."""
    metric._update_count = max(getattr(metric, "_update_count", 0), 1)


def _has_matching_states(metric: Metric, state: dict[str, Any]) -> bool:
    for name, value in state.items():
        default: Any = metric._defaults.get(name)
        if type(default) is not type(value):
            return False
        # A default with one element may be broadcast by the first update.
        if isinstance(default, Tensor) and default.numel() > 1 and default.shape != value.shape:
            return False
    return True

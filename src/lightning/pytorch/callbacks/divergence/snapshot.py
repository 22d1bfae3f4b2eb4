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
"""Finds the state that training changes on this rank, checks that it is finite, and takes snapshots of it."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer

import lightning.pytorch as pl
from lightning.fabric.invalid_loss.tensor_ops import (
    _get_dense_values,
    _get_nonfinite_kind,
    _has_arithmetic,
    _NonFiniteKind,
)
from lightning.pytorch.callbacks.divergence.adapters import _is_plain_tensor, _StrategyAdapter
from lightning.pytorch.callbacks.divergence.host_copies import (
    _HostCopy,
    _iterate_plain_tensors,
    _restore_from_host,
    _save_to_host,
)

# A parameter is its own key, because pruning renames it. A buffer's key is its name, because a step may replace it.
_TensorKey = Tensor | str

_FROZEN_SAMPLE_SIZE = 1024
_NORM_STATISTIC_SUFFIXES = ("running_mean", "running_var")
_SCHEDULED_GROUP_KEYS = ("lr", "momentum", "betas", "weight_decay", "max_momentum", "base_momentum")


@dataclass
class _FinitenessReport:
    """The result of checking this rank's tensors for non-finite values.

    Attributes:
        nonfinite_kinds: The worst kind of value in each tensor whose sum is not finite.
        critical_names: The names of the tensors that must be finite. The others may be masks or placeholders.

    """

    nonfinite_kinds: dict[_TensorKey, _NonFiniteKind]
    critical_names: dict[_TensorKey, str]


class _TrainingState:
    """Tracks which parameters change, in the module and in the modules that callbacks hold.

    Attributes:
        trained_weights: The parameters and master weights that an optimizer trains or has trained.

    """

    def __init__(self, adapter: _StrategyAdapter) -> None:
        self.adapter = adapter
        self.trained_weights: set[Tensor] = set()
        self._parameter_names: dict[Tensor, str] = {}
        self._module_parameters: set[Tensor] = set()
        self._master_weights: list[Tensor] = []
        # A sample of each frozen parameter's values, which shows whether other code changes it.
        self._frozen_samples: dict[Tensor, Tensor] = {}
        self._trainable_counts = (0, 0)
        self._initial_group_keys: dict[int, set[str]] = {}

    def scan_parameters(self) -> None:
        """Finds new parameters, and frozen ones whose values have changed, as a momentum encoder's do."""
        self.adapter.expose_shards()
        known_parameters = self._parameter_names
        self._parameter_names = {}
        for prefix, module in self._get_modules().items():
            for name, parameter in module.named_parameters(prefix):
                if _is_plain_tensor(parameter):  # A quantized weight is frozen.
                    self._parameter_names.setdefault(parameter, name)
        self._module_parameters = set(self.adapter.module.parameters())
        self._update_trained_weights()
        self._frozen_samples = {
            parameter: sample
            for parameter, sample in self._frozen_samples.items()
            if parameter in self._parameter_names and torch.equal(sample, self._sample_values(parameter))
        }
        new_parameters = [parameter for parameter in self._parameter_names if parameter not in known_parameters]
        self._frozen_samples.update({
            parameter: self._sample_values(parameter)
            for parameter in new_parameters
            if parameter not in self.trained_weights
        })

    def prepare_optimizer_step(self) -> bool:
        """Records the keys of new parameter groups, and returns whether the step may be the first of some weight."""
        for optimizer in self.get_optimizers():
            for group in optimizer.param_groups:
                if id(group) not in self._initial_group_keys:
                    self._initial_group_keys[id(group)] = set(group)
        if not self._frozen_samples or self._count_trainable() == self._trainable_counts:
            return False
        self._update_trained_weights()
        return True

    def is_added_by_optimizer(self, group: dict, key: str) -> bool:
        """Returns whether ``key`` was added to the parameter ``group`` after its first optimizer step began."""
        return key not in self._initial_group_keys.get(id(group), group)

    def get_tensors(self) -> dict[_TensorKey, Tensor]:
        """Returns this rank's shard of every weight that changes, and the buffers."""
        parameters = [parameter for parameter in self._parameter_names if parameter not in self._frozen_samples]
        tensors: dict[_TensorKey, Tensor] = {
            weight: self.adapter.get_local_shard(weight) for weight in (*parameters, *self._master_weights)
        }
        for prefix, module in self._get_modules().items():
            tensors.update(module.named_buffers(prefix))
        return tensors

    def get_optimizers(self) -> list[Optimizer]:
        """Returns the optimizers, and those that hold the state inside a wrapper like ``ZeroRedundancyOptimizer``."""
        optimizers = self.adapter.get_optimizers()
        for optimizer in optimizers:  # This also visits the appended ones.
            for value in vars(optimizer).values():
                if isinstance(value, Optimizer) and value not in optimizers:
                    optimizers.append(value)
        return optimizers

    @property
    def has_momentum_parameters(self) -> bool:
        """Whether the module has parameters that change without an optimizer, as a momentum encoder's do."""
        changing_parameters = self._parameter_names.keys() - self._frozen_samples.keys()
        return bool(self._module_parameters & (changing_parameters - self.trained_weights))

    def get_ordered_trained_weights(self) -> list[Tensor]:
        """Returns :attr:`trained_weights` in module order, with the master weights last."""
        return [weight for weight in (*self._parameter_names, *self._master_weights) if weight in self.trained_weights]

    def check_finiteness(self) -> _FinitenessReport:
        """Checks the changing weights, the buffers and the optimizer state for non-finite values."""
        tensors = self.get_tensors()
        critical_names = {key: self._get_name(key) for key in tensors if self._is_critical(key)}
        for optimizer_index, optimizer in enumerate(self.get_optimizers()):
            for parameter_index, parameter_state in enumerate(optimizer.state.values()):
                if not isinstance(parameter_state, Mapping):
                    continue
                for state_key, value in parameter_state.items():
                    name = f"optimizers[{optimizer_index}].state[{parameter_index}][{state_key!r}]"
                    for part_index, part in enumerate(_iterate_plain_tensors(value)):
                        part_key = f"{name} {part_index}"
                        tensors[part_key] = part
                        critical_names[part_key] = name
        nonfinite_keys = _find_nonfinite_sums(tensors)
        nonfinite_kinds = {key: _get_worst_nonfinite_kind(tensors[key]) for key in tensors if key in nonfinite_keys}
        return _FinitenessReport(nonfinite_kinds, critical_names)

    def find_new_nonfinite(
        self, report: _FinitenessReport, baseline: _FinitenessReport, critical_only: bool
    ) -> str | None:
        """Returns the name of a tensor with a worse kind of value in ``report`` than in ``baseline``, or ``None``.

        A tensor that is not critical is ignored if ``critical_only`` is set, or if its worst value is minus infinity.

        """
        for key, kind in report.nonfinite_kinds.items():
            is_relevant = key in report.critical_names or (not critical_only and kind > _NonFiniteKind.MINUS_INFINITY)
            if is_relevant and kind > baseline.nonfinite_kinds.get(key, _NonFiniteKind.NONE):
                return report.critical_names.get(key) or self._get_name(key)
        return None

    def _get_name(self, key: _TensorKey) -> str:
        return key if isinstance(key, str) else self._parameter_names.get(key, "a master weight")

    def _is_critical(self, key: _TensorKey) -> bool:
        """Returns whether ``key`` identifies a trained weight or a norm layer's statistic."""
        return key.endswith(_NORM_STATISTIC_SUFFIXES) if isinstance(key, str) else key in self.trained_weights

    def _get_modules(self) -> dict[str, Module]:
        """Returns the module and those that callbacks hold, such as a weight average, by their name prefixes."""
        modules: dict[str, Module] = {"": self.adapter.module}
        submodule_ids = set(map(id, self.adapter.module.modules()))
        for index, callback in enumerate(self.adapter.trainer.callbacks):
            for name, value in vars(callback).items():
                if isinstance(value, Module) and id(value) not in submodule_ids:
                    modules[f"callbacks[{index}].{name}"] = value
        return modules

    def _count_trainable(self) -> tuple[int, int]:
        """Returns the number of tensors in the optimizers, and that of frozen parameters that require a gradient."""
        optimizers = self.adapter.get_optimizers()
        optimized_count = sum(len(group["params"]) for optimizer in optimizers for group in optimizer.param_groups)
        unfrozen_count = sum([parameter.requires_grad for parameter in self._frozen_samples])
        return optimized_count, unfrozen_count

    def _update_trained_weights(self) -> None:
        """Adds the weights that the optimizers train now to :attr:`trained_weights`, and drops removed ones."""
        optimized_tensors = self.adapter.get_optimized_tensors()
        self._master_weights = [
            tensor for tensor in optimized_tensors if tensor not in self._parameter_names and _is_plain_tensor(tensor)
        ]
        # Master weights cannot be mapped to their parameters, so then every parameter of the module is a candidate.
        candidates = [*self._module_parameters, *optimized_tensors] if self._master_weights else optimized_tensors
        self.trained_weights.update(tensor for tensor in candidates if tensor.requires_grad)
        self.trained_weights &= {*self._parameter_names, *self._master_weights}
        self._frozen_samples = {
            parameter: sample
            for parameter, sample in self._frozen_samples.items()
            if parameter not in self.trained_weights
        }
        self._trainable_counts = self._count_trainable()

    def _sample_values(self, parameter: Tensor) -> Tensor:
        """Returns evenly spaced values of ``parameter`` on the host, as bytes, so that NaN compares equal to itself."""
        shard = next(_iterate_plain_tensors(self.adapter.get_local_shard(parameter)))
        values = _get_dense_values(shard).reshape(-1)
        stride = (len(values) // _FROZEN_SAMPLE_SIZE) | 1
        sample = values[::stride]
        return torch.empty(len(sample), dtype=values.dtype).copy_(sample).view(torch.uint8)


def _get_real_parts(tensor: Tensor) -> list[Tensor]:
    """Returns the non-empty floating-point and complex parts of ``tensor``, as dense real tensors."""
    parts = [
        _get_dense_values(part)
        for part in _iterate_plain_tensors(tensor)
        if part.is_floating_point() or part.is_complex()
    ]
    return [torch.view_as_real(part) if part.is_complex() else part for part in parts if part.numel()]


def _find_nonfinite_sums(tensors: dict[_TensorKey, Tensor]) -> set[_TensorKey]:
    """Returns the keys of the ``tensors`` whose sum is not finite, with one host read for each device and dtype."""
    groups: dict[tuple, list[tuple[_TensorKey, Tensor]]] = {}
    for key, tensor in tensors.items():
        for part in _get_real_parts(tensor):
            total = part.sum() if _has_arithmetic(part) else part.float().sum()
            groups.setdefault((total.device, total.dtype), []).append((key, total))
    nonfinite_keys: set[_TensorKey] = set()
    for group in groups.values():
        keys, totals = zip(*group)
        host_totals = torch.stack(totals).tolist()
        nonfinite_keys.update(key for key, total in zip(keys, host_totals) if not math.isfinite(total))
    return nonfinite_keys


def _get_worst_nonfinite_kind(tensor: Tensor) -> _NonFiniteKind:
    """Returns the worst kind of value in ``tensor``. That is ``NONE`` for finite values whose sum overflows."""
    return max(map(_get_nonfinite_kind, _get_real_parts(tensor)), default=_NonFiniteKind.NONE)


class _TrainingSnapshot:
    """This rank's weights, buffers, optimizer state, loss scale and weight averages, in host memory.

    Args:
        state: The state to copy.
        finiteness: The current result of ``state.check_finiteness()``.
        step: The number of applied optimizer steps so far.
        reusable: A snapshot that is no longer needed. Its memory is reused.

    Attributes:
        training_modes: Whether each submodule was in training mode.
        monitor_state: The state of the guard and of the monitors at the time of the snapshot.
        warm_restart_lr: A learning rate above this is a warm restart. It is infinite unless the rate had decayed.

    """

    def __init__(
        self,
        state: _TrainingState,
        finiteness: _FinitenessReport,
        step: int,
        reusable: "_TrainingSnapshot | None" = None,
    ) -> None:
        adapter = state.adapter
        self._state = state
        self.finiteness = finiteness
        self.step = step
        self.training_modes = {submodule: submodule.training for submodule in adapter.module.modules()}
        self.monitor_state: Any = None
        self.warm_restart_lr = math.inf

        reusable_tensors = None if reusable is None else reusable._tensors
        self._tensors: dict[_TensorKey, _HostCopy] = _save_to_host(state.get_tensors(), reusable_tensors)
        optimizer_states = {
            optimizer: (optimizer.state, [_get_unscheduled_entries(group) for group in optimizer.param_groups])
            for optimizer in state.get_optimizers()
        }
        reusable_optimizer_states = None if reusable is None else reusable._optimizer_states
        self._optimizer_states: dict[Optimizer, Any] = _save_to_host(optimizer_states, reusable_optimizer_states)
        self._loss_scale_state = adapter.get_loss_scale_state()
        self._swa_counts = [
            (callback, int(callback._init_n_averaged if callback.n_averaged is None else callback.n_averaged))
            for callback in adapter.trainer.callbacks
            if isinstance(callback, pl.callbacks.StochasticWeightAveraging)
        ]

    def add_unfrozen_weights(self) -> None:
        """Copies the weights that this snapshot lacks because they were frozen until now."""
        for key, tensor in self._state.get_tensors().items():
            if key not in self._tensors and not isinstance(key, str):
                self._tensors[key] = _HostCopy(tensor)

    def restore_tensors(self, keys: Iterable[_TensorKey]) -> None:
        """Restores the tensors with these ``keys``, except those that are new or reshaped, such as a grown cache."""
        tensors = self._state.get_tensors()
        for key in keys:
            if key in self._tensors and self._tensors[key].is_compatible_with(tensors.get(key)):
                self._tensors[key].write_to(tensors[key])

    def restore_state(self) -> None:
        """Restores the whole snapshot, except the pruning masks, which follow a schedule."""
        adapter = self._state.adapter
        adapter.reshard_parameters()
        self.restore_tensors(self._tensors.keys() - _get_pruning_mask_names(adapter.module))
        for optimizer in self._state.get_optimizers():
            self._restore_optimizer(optimizer)
        adapter.set_loss_scale_state(self._loss_scale_state)
        for callback, count in self._swa_counts:
            if callback.n_averaged is not None:
                callback.n_averaged.fill_(count)

    def _restore_optimizer(self, optimizer: Optimizer) -> None:
        """Restores the per-parameter state of ``optimizer``, and the unscheduled entries of its parameter groups."""
        saved_state, saved_groups = self._optimizer_states.get(optimizer, ({}, []))
        _restore_from_host(saved_state, optimizer.state)
        for index, group in enumerate(optimizer.param_groups):
            saved_group = saved_groups[index] if index < len(saved_groups) else {}
            for key in _get_unscheduled_entries(group).keys() - saved_group.keys():
                if self._state.is_added_by_optimizer(group, key):
                    del group[key]
            group.update({key: _restore_from_host(value, group.get(key)) for key, value in saved_group.items()})


def _get_unscheduled_entries(group: dict[str, Any]) -> dict[str, Any]:
    """Returns the entries of a parameter ``group`` that no scheduler sets. They may be state, such as a step count."""
    excluded_keys = ("params", "param_names", *_SCHEDULED_GROUP_KEYS)
    return {key: value for key, value in group.items() if key not in excluded_keys and not key.endswith("_lr")}


def _get_pruning_mask_names(module: Module) -> set[str]:
    """Returns the names of the masks that ``torch.nn.utils.prune`` keeps beside each ``*_orig`` parameter."""
    return {f"{name.removesuffix('_orig')}_mask" for name, _ in module.named_parameters() if name.endswith("_orig")}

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
"""Tracks which microbatches are in which gradients, while the user decides when to step and when to clear them.

An accumulation window belongs to a group of parameters and not to an optimizer, so a gradient is reweighted only once,
however many optimizers hold it.

"""

import copy
import math
import weakref
from collections.abc import Callable, Sequence
from itertools import count, repeat
from operator import attrgetter, is_not

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from lightning.fabric.invalid_loss.backward import _ParameterSet
from lightning.fabric.invalid_loss.device_transfer import _move_to_device, _start_host_read
from lightning.fabric.invalid_loss.gates.base import GradientGate
from lightning.fabric.invalid_loss.optimizer_step import _OptimizerStep
from lightning.fabric.invalid_loss.status import _GradientAccumulation
from lightning.fabric.invalid_loss.tensor_ops import (
    _get_dense_values,
    _get_gradients,
    _group_by_device_and_dtype,
    _has_arithmetic,
)


class _GradientMarker:
    """Detects that gradients have been cleared after a backward call, by ``zero_grad`` or in any other way.

    Gradients count as cleared when all of them are ``None`` or zero, so masking some elements never ends a window.

    Clearing must be detectable even if backward has left nothing to clear. So if the first element is zero, it becomes
    ``-0.0``, which adds up like any zero. If no parameter has a gradient, one gets a placeholder until the next
    backward call or optimizer step.

    Args:
        parameters: The parameters that share a window, with the gradients that backward has left.
        may_add_placeholder: Whether the strategy leaves ``grad`` to the user between backward calls.

    """

    def __init__(self, parameters: list[Tensor], may_add_placeholder: bool) -> None:
        self._parameters = parameters
        # The parameter that was given a placeholder gradient, and that gradient.
        self._placeholder: tuple[Tensor, Tensor] | None = None
        element = self._get_first_element()
        self._had_gradients = element is not None or _has_gradients(parameters)
        if may_add_placeholder and not self._had_gradients:
            self._add_placeholder()
            element = self._get_first_element()
        if element is not None:
            element.masked_fill_(element.logical_not(), -0.0)

    def is_set_to_none(self) -> bool:
        """Returns whether all gradients have been set to ``None`` since the marker was created."""
        return self._had_gradients and not _has_gradients(self._parameters)

    def start_cleared_check(self) -> Callable[[], bool]:
        """Checks whether the gradients are cleared now, without waiting for the device.

        Returns:
            The function that reads the result on the host.

        """
        if self.is_set_to_none():
            return lambda: True
        element = self._get_first_element()
        if element is None or (element.is_cpu and not _is_positive_zero(element.item())):
            return lambda: False
        batches = [
            batch for batch in _group_by_device_and_dtype(_get_gradients(self._parameters)) if _has_arithmetic(batch[0])
        ]
        with torch.no_grad():
            nonzero_flags = [torch.stack(torch._foreach_norm(batch, math.inf)).max() != 0 for batch in batches]
            flags = [_move_to_device(flag, element.device) for flag in (element.signbit(), *nonzero_flags)]
        read_any_flag = _start_host_read(torch.stack(flags).any())
        return lambda: not read_any_flag()

    def remove_placeholder(self) -> None:
        """Sets the placeholder gradient back to ``None``, unless the user has replaced it."""
        if self._placeholder is None:
            return
        parameter, placeholder = self._placeholder
        self._placeholder = None
        if parameter.grad is placeholder:
            parameter.grad = None
            self._had_gradients = False

    def _add_placeholder(self) -> None:
        for parameter in reversed(self._parameters):
            if parameter.requires_grad and not is_lazy(parameter) and parameter.layout is torch.strided:
                parameter.grad = torch.zeros_like(parameter)
                self._placeholder = (parameter, parameter.grad)
                self._had_gradients = True
                return

    def _get_first_element(self) -> Tensor | None:
        """Returns a view of the first element of the first real floating-point gradient, if there is one."""
        for parameter in self._parameters:
            if (gradient := parameter.grad) is not None:
                values = _get_dense_values(gradient.data)
                if type(values) is Tensor and values.numel() and values.is_floating_point() and _has_arithmetic(values):
                    return values.as_strided((), ())
        return None


class _AccumulationGroup:
    """Parameters that the same optimizers hold, and their accumulation window.

    Attributes:
        key: Identifies the group on every rank.
        parameters: The parameters.
        accumulation: The microbatches that have gone into their gradients.
        is_ambiguous: Whether no microbatch of the window is known to have been meant for these parameters.
        is_reduced: Whether the window's last backward call has reduced the gradients.
        is_stepped: Whether an optimizer has used the window. Others may still do so, until the next backward call.
        is_cleared: Whether ``zero_grad`` has ended the window.

    """

    def __init__(self, key: int, parameters: _ParameterSet) -> None:
        self.key = key
        self.parameters = parameters
        self.accumulation = _GradientAccumulation()
        self.is_ambiguous = True
        self.is_reduced = True
        self.is_stepped = False
        self.is_cleared = False
        self._marker: _GradientMarker | None = None

    @property
    def is_trainable(self) -> bool:
        """Whether any parameter requires a gradient."""
        return any(parameter.requires_grad for parameter in self.parameters.all)

    @property
    def is_open(self) -> bool:
        """Whether neither an optimizer step nor ``zero_grad`` has ended the window."""
        return not (self.is_stepped or self.is_cleared)

    def start_backward(self) -> Callable[[], bool]:
        """Prepares for a backward call.

        Returns:
            The function that tells whether the window has ended since the previous call. It can wait for the device.

        """
        marker = self._marker
        has_ended = not self.is_open
        read_has_ended = (lambda: has_ended) if has_ended or marker is None else marker.start_cleared_check()
        if marker is not None:
            marker.remove_placeholder()
        if has_ended:
            self.accumulation.scales = None
            self._marker = None
            self.is_stepped = False
            self.is_cleared = False
        return read_has_ended

    def mark_gradients(self, was_reached: bool, is_synced: bool) -> None:
        """Marks the gradients after a backward call, so that clearing them can be detected.

        Args:
            was_reached: Whether the call was a microbatch of this group.
            is_synced: Whether the call has reduced the gradients.

        """
        if not was_reached and self._marker is None:
            return
        gate = next(iter(self.parameters.by_gate), None)
        is_sharded = gate is not None and gate._is_sharded
        if is_sharded and not is_synced:  # The strategy keeps these gradients where only `zero_grad` can clear them.
            self._marker = None
        else:
            self._marker = _GradientMarker(self.parameters.all, may_add_placeholder=not is_sharded)

    def start_step(self) -> bool:
        """Prepares for an optimizer step, and returns whether the gradients were cleared since backward."""
        marker = self._marker
        if marker is None:
            return self.is_cleared
        has_ended = self.is_cleared or (self.is_open and marker.is_set_to_none())
        marker.remove_placeholder()
        return has_ended

    def reset_window(self) -> None:
        """Discards the counts of the microbatches, and keeps the current scale of the gradients."""
        self.accumulation = _GradientAccumulation(scales=self.accumulation.scales)
        self.is_ambiguous = True
        self.is_reduced = True

    def rescale_to_mean(self) -> None:
        """Makes the gradients the weighted mean of the window's valid microbatches."""
        if self.accumulation.global_window.microbatch_count:
            self.parameters.rescale(self.accumulation, self.accumulation.get_exact_scales())


class _GroupRegistry:
    """Partitions the optimizers' parameters into groups. A group lives as long as one of its optimizers does.

    Args:
        get_gates: Returns the gate of each model.
        get_optimizer_steps: Returns the step of each optimizer.

    """

    def __init__(
        self, get_gates: Callable[[], list[GradientGate]], get_optimizer_steps: Callable[[], Sequence[_OptimizerStep]]
    ) -> None:
        self._get_gates = get_gates
        self._get_optimizer_steps = get_optimizer_steps
        self._keys = count()
        # For each optimizer, the parameters that it had when it was last grouped, and its groups.
        self._by_step: weakref.WeakKeyDictionary[_OptimizerStep, tuple[_ParameterSet, list[_AccumulationGroup]]] = (
            weakref.WeakKeyDictionary()
        )
        self._references: list[weakref.ref[_AccumulationGroup]] = []

    def get_all(self) -> list[_AccumulationGroup]:
        """Returns the groups of all optimizers."""
        return [group for reference in self._references if (group := reference()) is not None]

    def get_for_step(self, optimizer_step: _OptimizerStep) -> list[_AccumulationGroup]:
        """Returns the groups of one optimizer."""
        return self._by_step[optimizer_step][1]

    def find_optimizer_index(self, groups: list[_AccumulationGroup]) -> int:
        """Returns the index of the first optimizer that holds any of ``groups``, or 0 if none does."""
        for optimizer_step in self._get_optimizer_steps():
            if not set(groups).isdisjoint(self.get_for_step(optimizer_step)):
                return optimizer_step.index
        return 0

    def get_all_parameters(self) -> list[Tensor]:
        """Returns the parameters of all optimizers and all models."""
        parameters = {id(parameter): parameter for group in self.get_all() for parameter in group.parameters.all}
        for gate in self._get_gates():
            parameters.update({id(parameter): parameter for parameter in gate._get_parameters()})
        return list(parameters.values())

    def update_groups(self) -> None:
        """Groups the parameters of each optimizer that is new, or whose parameters have changed."""
        for optimizer_step in self._get_optimizer_steps():
            parameters = optimizer_step.parameters
            entry = self._by_step.get(optimizer_step)
            if entry is None or entry[0] is not parameters:
                self._regroup(optimizer_step, parameters)

    def _regroup(self, optimizer_step: _OptimizerStep, parameters: _ParameterSet) -> None:
        """Assigns an optimizer's ``parameters`` to groups, and splits each group of which it holds only a part."""
        gates = self._get_gates()
        step_groups = []
        ungrouped = {id(parameter): parameter for parameter in parameters.all}
        for group in self.get_all():
            shared = [ungrouped.pop(id(parameter)) for parameter in group.parameters.all if id(parameter) in ungrouped]
            if not shared:
                continue
            if len(shared) < len(group.parameters.all):
                self._split_group(group, set(map(id, shared)))
            group.parameters = _ParameterSet(shared, gates)
            step_groups.append(group)
        if ungrouped:
            new_parameters = list(ungrouped.values())
            unshared_group = next((group for group in step_groups if self._find_steps(group) == [optimizer_step]), None)
            if unshared_group is not None:  # The optimizer has gained parameters.
                unshared_group.parameters = _ParameterSet(unshared_group.parameters.all + new_parameters, gates)
            else:
                step_groups.append(_AccumulationGroup(next(self._keys), _ParameterSet(new_parameters, gates)))
        self._by_step[optimizer_step] = (parameters, step_groups)
        groups_by_key = {group.key: group for _, groups in self._by_step.values() for group in groups}
        self._references = list(map(weakref.ref, groups_by_key.values()))

    def _split_group(self, group: _AccumulationGroup, kept_ids: set[int]) -> None:
        """Creates a group with a copy of the window for the parameters whose ``id`` is not in ``kept_ids``."""
        moved_parameters = [parameter for parameter in group.parameters.all if id(parameter) not in kept_ids]
        new_group = copy.copy(group)
        new_group.key = next(self._keys)
        new_group.parameters = _ParameterSet(moved_parameters, self._get_gates())
        new_group.accumulation = copy.deepcopy(group.accumulation)
        for optimizer_step in self._find_steps(group):
            self.get_for_step(optimizer_step).append(new_group)

    def _find_steps(self, group: _AccumulationGroup) -> list[_OptimizerStep]:
        """Returns the steps of the optimizers that hold ``group``."""
        return [optimizer_step for optimizer_step, (_, groups) in self._by_step.items() if group in groups]


def _has_gradients(parameters: list[Tensor]) -> bool:
    """Returns whether any of ``parameters`` has a gradient. This runs no Python code per parameter."""
    return any(map(is_not, map(attrgetter("grad"), parameters), repeat(None)))


def _is_positive_zero(value: float) -> bool:
    return value == 0 and math.copysign(1, value) > 0

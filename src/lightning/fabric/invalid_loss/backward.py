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
"""One backward pass on one rank, in which an invalid microbatch adds nothing to the gradients."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.utils.hooks import RemovableHandle

from lightning.fabric.invalid_loss.autograd import _create_zero_with_graph, _GradientHooks, _iterate_graph_nodes
from lightning.fabric.invalid_loss.gates.base import GradientGate
from lightning.fabric.invalid_loss.rank_group import RankGroup
from lightning.fabric.invalid_loss.status import Slot, _GradientAccumulation, _GradientScales
from lightning.fabric.invalid_loss.tensor_ops import _get_dense_values, _get_gradients, _scale_tensors


class _ParameterSet:
    """Parameters, grouped by the gate that averages their gradients.

    Attributes:
        all: All the parameters.
        by_gate: The parameters of each gate that averages any.
        unreduced: Those that no gate averages.

    """

    def __init__(self, parameters: list[Tensor], gates: Sequence[GradientGate]) -> None:
        self.all = parameters
        self.unreduced = parameters
        self.by_gate: dict[GradientGate, list[Tensor]] = {}
        for gate in gates:
            if reduced := list(filter(gate.reduces, self.unreduced)):
                self.by_gate[gate] = reduced
                self.unreduced = [parameter for parameter in self.unreduced if not gate.reduces(parameter)]

    @property
    def reduced(self) -> list[Tensor]:
        """The parameters that some gate averages."""
        return [parameter for parameters in self.by_gate.values() for parameter in parameters]

    @property
    def trains_unreduced(self) -> bool:
        """Whether any parameter that no gate averages requires a gradient."""
        return any([parameter.requires_grad for parameter in self.unreduced])  # noqa: C419  a list is faster

    def get_gradients(self) -> list[Tensor]:
        """Returns the tensors in which this rank holds the gradients."""
        gradients = _get_gradients(self.unreduced) if self.unreduced else []
        for gate, parameters in self.by_gate.items():
            gradients += gate.gradients(parameters)
        return gradients

    def rescale(self, accumulation: _GradientAccumulation, scales: _GradientScales) -> None:
        """Gives the reduced and the unreduced gradients these ``scales`` in place of those of ``accumulation``."""
        previous_scales = accumulation.scales
        accumulation.scales = scales
        if previous_scales is None or previous_scales == scales:
            return
        if scales.reduced != previous_scales.reduced:
            for gate, parameters in self.by_gate.items():
                gate.rescale(parameters, scales.reduced / previous_scales.reduced)
        if scales.unreduced != previous_scales.unreduced and self.unreduced:
            # Two parameters can hold the same gradient tensor.
            reduced_gradient_ids = {id(parameter.grad) for parameter in self.reduced}
            parameters = [parameter for parameter in self.unreduced if id(parameter.grad) not in reduced_gradient_ids]
            _scale_tensors(_get_gradients(parameters), scales.unreduced / previous_scales.unreduced)


class _BackwardPass:
    """Every rank runs backward, because the others wait for its collectives, even if its microbatch is invalid.

    Args:
        slot: This rank's microbatch.
        ranks: The processes of the run.
        gates: The gates of the models whose reduction takes part in the pass.
        parameters: The parameters whose gradients an invalid microbatch must leave unchanged.

    Attributes:
        unreduced_hooks: Excludes an invalid microbatch from the gradients that no gate reduces.

    """

    def __init__(self, slot: Slot, ranks: RankGroup, gates: Sequence[GradientGate], parameters: _ParameterSet) -> None:
        self.slot = slot
        self.ranks = ranks
        self.gates = gates
        self.parameters = parameters
        self.unreduced_hooks: _GradientHooks | None = None
        self._handles: list[RemovableHandle] = []
        self._has_disabled_nan_check = False

    def start(self, scale: float) -> Tensor:
        """Returns the tensor to call backward on. ``scale`` multiplies the loss, in addition to its weight."""
        slot = self.slot
        root = self._create_root(scale)
        for gate in self.gates:
            gate.gradient_hooks.reached_parameters.clear()
        if slot.may_drop and slot.known_valid is False:
            self._exclude_gradients()
        elif slot.may_drop and root.requires_grad:
            # Read the loss status inside backward: reading it here would synchronize with the device.
            root.register_hook(self._exclude_gradients_if_invalid)
        for gate in self.gates:
            root = gate.start_backward(slot, root)
        return root

    def finish(self) -> None:
        """Completes this rank's part of the gradient reduction, after backward has returned or raised."""
        for gate in self.gates:
            gate.finish_backward(self.slot)

    def remove_hooks(self) -> None:
        """Stops excluding gradients. Call it when no further gradient can belong to the microbatch."""
        for gate in self.gates:
            gate.gradient_hooks.finish_backward()
        if self.unreduced_hooks is not None:
            self.unreduced_hooks.remove()
        while self._handles:
            self._handles.pop().remove()
        if self._has_disabled_nan_check:
            self._has_disabled_nan_check = False
            torch.set_anomaly_enabled(torch.is_anomaly_enabled(), True)

    def _create_root(self, scale: float) -> Tensor:
        """Returns the weighted loss of a valid microbatch, and a zero with the same graph for an invalid one."""
        status = self.slot.verdict
        loss = self.slot.loss
        if loss is not None and self.slot.runs_as_it_is:
            return loss
        if loss is not None and status.valid is not False:
            weight = (status.weight if status.has_weight else 1.0) * scale
            root = loss * weight if isinstance(weight, Tensor) or weight != 1 else loss
            return root.where(status.valid, 0.0) if isinstance(status.valid, Tensor) else root
        device = self.ranks.device
        if loss is None or not loss.requires_grad:
            return torch.zeros(() if loss is None else loss.shape, device=device, requires_grad=True)
        # The real graph runs, because other ranks may wait for a collective in it. A `GradScaler` keeps the device of
        # the first tensor that it scales.
        root = _create_zero_with_graph(loss)
        return root.to(device) if root.is_cpu else root

    def _exclude_gradients_if_invalid(self, _: Tensor) -> None:
        if self.slot.must_drop():
            self._exclude_gradients()

    def _exclude_gradients(self) -> None:
        """Drops the gradients as they arrive. Starting from zero is not enough, because zero times NaN is NaN."""
        slot = self.slot
        for gate in self.gates:
            gate._exclude_gradients(slot, self.parameters.by_gate.get(gate, []))
        self.unreduced_hooks = self.unreduced_hooks or _GradientHooks()
        self.unreduced_hooks.intercept_gradients(self.parameters.unreduced, slot.must_drop)
        if slot.loss is not None and self.ranks.dp_world_size > 1:
            for node in _iterate_graph_nodes(slot.loss):
                if isinstance(node, BackwardCFunction) or type(node).__name__ == "CppFunction":
                    self._detect_shared_gradient(node)
        if torch.is_anomaly_enabled() and torch.is_anomaly_check_nan_enabled():
            self._has_disabled_nan_check = True  # This pass's NaN reaches no parameter.
            torch.set_anomaly_enabled(True, False)

    def _detect_shared_gradient(self, node: Any) -> None:
        """Sets ``slot.has_share`` if a part of the valid ranks' gradient arrives through a collective in ``node``.

        From zero, this rank's own graph produces only zero and NaN. So if a function communicates and then returns
        another number, that belongs to the valid ranks. If this rank's NaN arrives with it, the step is skipped.

        """
        slot = self.slot
        count_collectives = self.ranks.count_collectives
        counts_before: list[int | None] = []

        def check_gradients(gradients: tuple[Tensor | None, ...], _: tuple) -> None:
            if not slot.has_share and (counts_before[-1] is None or counts_before[-1] != count_collectives()):
                values = [_get_dense_values(gradient) for gradient in gradients if gradient is not None]
                slot.has_share = any((value.isfinite() & (value != 0)).any() for value in values)

        self._handles.append(node.register_prehook(lambda _: counts_before.append(count_collectives())))
        self._handles.append(node.register_hook(check_gradients))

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
"""Selects the gate that matches how a strategy reduces gradients."""

from typing import Any

import torch
from torch.nn import Module

from lightning.fabric.invalid_loss.gates.base import GradientGate
from lightning.fabric.invalid_loss.gates.ddp import (
    _DDPGate,
    _ReentrantCheckpointGate,
    _SkipUnusedGate,
    _StaticGraphGate,
)
from lightning.fabric.invalid_loss.introspection import _is_user_override

# The methods of a strategy in which a subclass could reduce gradients, or set up their reduction.
_REDUCTION_METHODS = ("backward", "post_backward", "optimizer_step", "setup_optimizer", "setup_optimizers")


def _resolve_gate(strategy: Any, model: Module, strict: bool) -> GradientGate | None:
    """Returns the gate of ``strategy``, specialized for DDP's options, or ``None`` if the strategy is unsupported.

    Args:
        strategy: A strategy of the ``Trainer`` or of Fabric.
        model: The wrapped model.
        strict: Whether the user has set ``invalid_loss_strategy``.

    """
    gate = _get_validated_gate(strategy, model)
    if type(gate) is not _DDPGate:
        return gate
    ddp = gate.ddp
    device = gate.ranks.device
    if ddp.static_graph:
        return _StaticGraphGate(ddp, device, gate.hook_state, strategy)
    if ddp.find_unused_parameters and getattr(ddp, "skip_all_reduce_unused_params", False):
        return _SkipUnusedGate(ddp, device, gate.hook_state)
    if ddp.find_unused_parameters and strict:
        return _ReentrantCheckpointGate(ddp, device, gate.hook_state)
    return gate


def _get_validated_gate(strategy: Any, model: Module) -> GradientGate | None:
    """Returns the gate of ``strategy``, or ``None`` if a subclass appears to bypass the gate that it has inherited."""
    gate = strategy.invalid_loss_gate(model)
    if gate is None or gate.ranks.world_size != getattr(strategy, "world_size", 1):
        return None
    if _is_user_override(strategy, "invalid_loss_gate") or not _is_user_override(strategy, *_REDUCTION_METHODS):
        return gate
    if isinstance(gate, _DDPGate) and not gate.syncs_backward:
        return None  # The subclass has disabled DDP's reduction.
    is_distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
    if is_distributed and gate.ranks.world_size == 1 and torch.distributed.get_world_size() > 1:
        return None  # A single-device subclass runs on several ranks, and may average across them.
    return gate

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
"""Determines from the autograd graph of a loss which parameters and models its backward call is meant for."""

import gc
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from lightning.fabric.invalid_loss.autograd import _get_graph_leaves, _is_checkpoint_node, _iterate_graph_nodes
from lightning.fabric.invalid_loss.gates.base import GradientGate
from lightning.fabric.invalid_loss.manual.accumulation import _AccumulationGroup

# The autograd nodes through which a loop may sum, reshape or move its loss.
_SUM_AND_RESHAPE_NODE_PREFIXES = (
    "AccumulateGrad",
    "AddBackward",
    "CloneBackward",
    "MeanBackward",
    "SqueezeBackward",
    "StackBackward",
    "SumBackward",
    "ToCopyBackward",
    "ViewBackward",
)


class _ReachableParameters(NamedTuple):
    """What a backward call reaches, as far as this rank can tell. A rank without a graph learns it from the others.

    Attributes:
        groups: The groups of parameters that the call reaches.
        gates: The gates of the models that it reaches, in the order in which backward finishes with them.
        is_ambiguous: Whether ``groups`` are only the candidates, because nothing shows which of them are meant.

    """

    groups: list[_AccumulationGroup]
    gates: list[GradientGate]
    is_ambiguous: bool

    @classmethod
    def from_loss(
        cls, loss: Tensor | None, model: Module | None, groups: list[_AccumulationGroup], gates: list[GradientGate]
    ) -> "_ReachableParameters":
        """Selects from ``groups`` and ``gates`` by the graph of ``loss``, or else by ``model``.

        Args:
            loss: The loss, or ``None`` if there is none whose graph may reach a parameter.
            model: The model that the user has passed to ``fabric.backward``, if any.
            groups: The groups of all optimizers.
            gates: The gates of all models.

        """
        if len(groups) > 1:
            groups = [group for group in groups if group.is_trainable]
        if len(groups) <= 1 and len(gates) <= 1:
            return cls(groups, gates, is_ambiguous=False)
        sequence_numbers = {} if loss is None else _get_leaf_sequence_numbers(loss)
        reached_ids: set[int] = set()
        if sequence_numbers:
            for gate in gates:
                for parameter, substitute in gate._get_substitutes():
                    if id(substitute) in sequence_numbers:
                        sequence_numbers[id(parameter)] = sequence_numbers[id(substitute)]
            gates = _sort_reached_gates(gates, sequence_numbers)
            reached_ids = set(sequence_numbers)
        elif model is not None and len(gates) > 1:
            gates = [gate for gate in gates if gate.module in model.modules()] or gates
            reached_ids = {id(parameter) for gate in gates for parameter in gate._get_parameters()}
        reached_groups = [group for group in groups if not reached_ids.isdisjoint(map(id, group.parameters.all))]
        is_ambiguous = loss is None and not reached_groups and len(groups) > 1
        return cls(reached_groups or groups, gates, is_ambiguous)


def _get_leaf_sequence_numbers(loss: Tensor) -> dict[int, int]:
    """Maps the ``id`` of each leaf of ``loss`` to a number that is larger if backward finishes that leaf earlier.

    The result is empty if a reentrant checkpoint hides some leaves.

    """
    sequence_numbers = {id(loss): 0} if loss.grad_fn is None else {}
    for node in _iterate_graph_nodes(loss):
        if _is_checkpoint_node(node):
            return {}
        for successor, _ in node.next_functions:
            if type(successor).__name__ == "AccumulateGrad":
                leaf_id = id(successor.variable)
                sequence_number = node._sequence_nr()
                sequence_numbers[leaf_id] = min(sequence_number, sequence_numbers.get(leaf_id, sequence_number))
    return sequence_numbers


def _sort_reached_gates(gates: list[GradientGate], sequence_numbers: dict[int, int]) -> list[GradientGate]:
    """Returns the ``gates`` with a parameter in ``sequence_numbers``, in the order in which backward finishes them."""
    final_numbers = {}
    for gate in gates:
        if reached_ids := sequence_numbers.keys() & map(id, gate._get_parameters()):
            final_numbers[gate] = min(map(sequence_numbers.__getitem__, reached_ids))
    return sorted(final_numbers, key=lambda gate: -final_numbers[gate])


def _is_placeholder(loss: Tensor) -> bool:
    """Returns whether a loss that reaches no known parameter only represents a missing loss.

    That is a bare tensor such as ``torch.tensor(0.0, requires_grad=True)``, also after sums, reshapes and scaling by
    Python numbers. A scalar that the program trains, such as SAC's ``log_alpha``, can have the same graph and the same
    value, so the two are distinguished by whether anything updates the scalar.

    """
    if loss.grad_fn is None:
        return True
    leaves = _get_graph_leaves(loss)
    if any(isinstance(leaf, Parameter) or leaf._version > 0 or leaf.numel() != 1 for leaf in leaves):
        return False
    return all(map(_is_scaling_node, _iterate_graph_nodes(loss))) and not _is_any_in_optimizer(leaves)


def _is_scaling_node(node: Any) -> bool:
    """Returns whether the autograd ``node`` only sums, reshapes or moves its input, or scales it by a Python number."""
    name = type(node).__name__
    if not name.startswith(("MulBackward", "DivBackward")):
        return name.startswith(_SUM_AND_RESHAPE_NODE_PREFIXES)
    left_node, *right_nodes = (successor for successor, _ in node.next_functions)
    if left_node is not None and any(right_nodes):
        return False
    return _is_python_number(node._saved_self if left_node is None else node._saved_other)


def _is_python_number(operand: Any) -> bool:
    """Returns whether the saved ``operand`` of an autograd node was a Python number.

    PyTorch may save a number as a 64-bit tensor. Unlike a real one, that does not promote a narrower scalar.

    """
    if not isinstance(operand, Tensor):
        return True
    if operand.dtype not in (torch.float64, torch.int64):
        return False
    narrow_dtype = torch.float16 if operand.is_floating_point() else torch.int8
    return torch.result_type(torch.empty((), dtype=narrow_dtype, device="cpu"), operand) == narrow_dtype


def _is_any_in_optimizer(tensors: list[Tensor]) -> bool:
    """Returns whether a parameter group of any optimizer holds one of ``tensors``, even one that Lightning never saw.

    PyTorch keeps no list of optimizers, so this queries the garbage collector, which takes tens of milliseconds.

    """
    lists = [referrer for referrer in gc.get_referrers(*tensors) if type(referrer) is list and referrer is not tensors]
    list_ids = set(map(id, lists))
    referrers = gc.get_referrers(*lists) if lists else []
    return any(type(referrer) is dict and id(referrer.get("params")) in list_ids for referrer in referrers)

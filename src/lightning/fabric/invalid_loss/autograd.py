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
"""Autograd utilities: losses with zero gradients, hooks that exclude gradients, and graph traversal."""

from collections import Counter
from collections.abc import Callable, Generator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.nn.parameter import is_lazy
from torch.utils.hooks import RemovableHandle, unserializable_hook
from typing_extensions import override

from lightning.fabric.invalid_loss.tensor_ops import _compute_squared_norm, _get_dense_values


class _ZeroWithGraph(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, loss: Tensor) -> Tensor:
        return torch.zeros_like(loss)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return torch.zeros_like(grad)


class _DummyLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *parameters: Tensor) -> Tensor:
        ctx.parameters = parameters
        return torch.zeros((), device=parameters[0].device)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, ...]:
        # Not `None`: autograd synchronizes a parameter's stream with the current one only if it receives a tensor.
        return tuple(parameter.new_zeros(()).expand(parameter.shape) for parameter in ctx.parameters)


def _create_zero_with_graph(loss: Tensor) -> Tensor:
    """Returns a zero whose backward pass runs the graph of ``loss``."""
    return _ZeroWithGraph.apply(loss)


def _create_dummy_loss(parameters: Sequence[Tensor]) -> Tensor:
    """Returns a zero whose backward pass sends an expanded zero, which needs no memory, to each of ``parameters``."""
    with torch.enable_grad():
        return _DummyLoss.apply(*parameters)


def _get_grad_accumulators(parameters: Sequence[Tensor]) -> list[Any]:
    """Returns each parameter's ``AccumulateGrad`` node. All graphs share that node while it is referenced."""
    if not parameters:
        return []
    dummy_loss: Any = _create_dummy_loss(parameters)
    return [node for node, _ in dummy_loss.grad_fn.next_functions]


def _filter_trainable(parameters: Sequence[Tensor]) -> list[Tensor]:
    """Returns the materialized leaf tensors among ``parameters`` that require a gradient."""
    return [
        parameter
        for parameter in parameters
        if parameter.requires_grad and parameter.is_leaf and not is_lazy(parameter)
    ]


class _GradientHooks:
    """Records which parameters a backward pass reaches, and can drop their gradients before accumulation.

    Dropping differs from adding zeros: ``grad`` stays ``None``, so momentum and weight decay skip the parameter.

    Attributes:
        reached_parameters: The parameter of each hook call in the current backward pass.
        should_drop: Called before each gradient is accumulated, from :meth:`intercept_gradients` until
            :meth:`finish_backward`.
        dropped_squared_norms: The squared norm of each dropped gradient.

    """

    def __init__(self) -> None:
        self.reached_parameters: list[Tensor] = []
        self.should_drop: Callable[[], bool] | None = None
        self.dropped_squared_norms: list[Tensor] = []
        self._handles: list[RemovableHandle] = []
        self._recorded_ids: list[int] = []
        # A node, with its hooks, is freed unless something references it.
        self._accumulators: list[Any] = []

    @property
    def call_counts(self) -> Counter[int]:
        """The number of hook calls in the current backward pass, by the ``id`` of the parameter."""
        return Counter(map(id, self.reached_parameters))

    def record_gradients(self, parameters: Sequence[Tensor]) -> None:
        """Registers hooks that only fill :attr:`reached_parameters`, unless gradients are being intercepted.

        These hooks run no Python code, and stay registered for the next backward pass.

        """
        parameter_ids = [id(parameter) for parameter in parameters if parameter.requires_grad]
        if self.should_drop is None and parameter_ids != self._recorded_ids:
            self.remove()
            self._recorded_ids = parameter_ids
            self._handles = [
                parameter.register_post_accumulate_grad_hook(self.reached_parameters.append)
                for parameter in _filter_trainable(parameters)
            ]

    def intercept_gradients(self, parameters: Sequence[Tensor], should_drop: Callable[[], bool]) -> None:
        """Replaces all hooks by ones that also drop a gradient of ``parameters`` if ``should_drop`` returns true."""
        self.remove()
        self._handles = self._register_hooks(_filter_trainable(parameters))
        self.should_drop = should_drop

    def finish_backward(self) -> None:
        """Clears :attr:`reached_parameters`, and removes the hooks of :meth:`intercept_gradients`."""
        self.reached_parameters.clear()
        if self.should_drop is not None:
            self.remove()

    def remove(self) -> None:
        """Removes all hooks."""
        while self._handles:
            self._handles.pop().remove()
        self.should_drop = None
        self.dropped_squared_norms = []
        self._recorded_ids = []
        self._accumulators = []

    def _register_hooks(self, parameters: list[Tensor]) -> list[RemovableHandle]:
        def drop_gradient(parameter: Tensor, gradients: tuple) -> tuple | None:
            return (None,) if self._record_gradient(parameter, gradients[0]) else None

        self._accumulators = _get_grad_accumulators(parameters)
        return [
            accumulator.register_prehook(partial(drop_gradient, parameter))
            for accumulator, parameter in zip(self._accumulators, parameters)
        ]

    def _record_gradient(self, parameter: Tensor, gradient: Tensor | None) -> bool:
        """Records a hook call for ``parameter``, and returns whether ``gradient`` must be dropped."""
        self.reached_parameters.append(parameter)
        if self.should_drop is None or not self.should_drop() or gradient is None:
            return False
        self.dropped_squared_norms.append(_compute_squared_norm([_get_dense_values(gradient)], gradient.device))
        return True


class _ZeroingGradientHooks(_GradientHooks):
    """Replaces gradients with zeros instead of dropping them, for a reduction that needs a tensor for each parameter.

    The hooks run before the strategy's own. They are tensor hooks, because an ``AccumulateGrad`` node stores the
    parameter's shape, which sharding changes.

    Args:
        zeros_like: Returns the replacement for a gradient.

    """

    def __init__(self, zeros_like: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self._zeros_like = zeros_like

    @override
    def _register_hooks(self, parameters: list[Tensor]) -> list[RemovableHandle]:
        return [parameter.register_hook(self._create_hook(parameter)) for parameter in parameters]

    def _create_hook(self, parameter: Tensor) -> Callable:
        @unserializable_hook
        def zero_gradient(gradient: Tensor | None) -> Tensor | None:
            if self._record_gradient(parameter, gradient) and gradient is not None:
                return self._zeros_like(gradient)
            return None

        return zero_gradient


def _iterate_graph_nodes(loss: Tensor) -> Generator[Any, None, None]:
    """Yields each node in the graph of ``loss`` once, in depth-first order."""
    stack: list[Any] = [(loss.grad_fn, 0)]
    visited = {None}
    while stack:
        node, _ = stack.pop()
        if node not in visited:
            visited.add(node)
            yield node
            stack += node.next_functions[::-1]


def _get_graph_leaves(loss: Tensor) -> list[Tensor]:
    """Returns the leaf tensors in the graph of ``loss``, except those inside a reentrant checkpoint."""
    return [node.variable for node in _iterate_graph_nodes(loss) if type(node).__name__ == "AccumulateGrad"]


def _has_path_to_parameter(loss: Tensor | None, is_parameter: Callable[[Tensor], bool]) -> bool:
    """Returns whether backward from ``loss`` may reach a leaf for which ``is_parameter`` is true.

    The breadth-first search also returns true at a custom autograd function, which can hide parameters.

    """
    if loss is None:
        return False
    if loss.grad_fn is None:
        return loss.requires_grad and is_parameter(loss)
    queue: list[Any] = [loss.grad_fn]
    visited = {None}
    for node in queue:
        if node in visited:
            continue
        visited.add(node)
        node_type = type(node).__name__
        if node_type == "AccumulateGrad" and is_parameter(node.variable):
            return True
        if isinstance(node, BackwardCFunction) and node_type != "_DDPSinkBackward":
            return True
        queue += [successor for successor, _ in node.next_functions]
    return False


def _has_reentrant_checkpoint(loss: Tensor) -> bool:
    """Returns whether the graph of ``loss`` contains a reentrant activation checkpoint."""
    return any(map(_is_checkpoint_node, _iterate_graph_nodes(loss)))


def _is_checkpoint_node(node: Any) -> bool:
    """Tests the class name of ``node``, because several libraries define a checkpoint function of their own."""
    return "Checkpoint" in type(node).__name__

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
"""Reruns a module's ``training_step`` without lasting effects.

``InvalidBatchRecorder`` replays a record with these functions, and ``DivergenceRollback`` recomputes a loss.

"""

import sys
import warnings
from collections import OrderedDict, UserDict, defaultdict, deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from copy import copy
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.parameter import is_lazy

import lightning.pytorch as pl
from lightning.pytorch.utilities.nested_arrays import _ARRAY_TYPES, _walk_nested
from lightning.pytorch.utilities.rng_state import _preserve_rng_state
from lightning.pytorch.utilities.signature_utils import is_param_in_hook_signature

_STANDARD_CONTAINER_TYPES = (dict, OrderedDict, defaultdict, list, set, deque)
_DISABLED_MODULE_METHODS = ("log", "log_dict", "print", "clip_gradients")


class _StopRerun(BaseException):
    """Ends a rerun in mid-step. It is no ``Exception``, so that a handler in the step does not catch it."""


def _do_nothing(*_: Any, **__: Any) -> None:
    """Replaces a method that must have no effect during a rerun."""


def _call_closure_only(closure: Callable | None = None, **_: Any) -> Any:
    """Replaces ``Optimizer.step``: returns the result of ``closure``, and updates no parameter."""
    return None if closure is None else closure()


@contextmanager
def _isolate_rerun(device: torch.device, enable_grad: bool) -> Iterator[None]:
    """Suppresses warnings, runs compiled code eagerly, sets the gradient mode, and restores the global RNGs on exit."""
    with ExitStack() as stack:
        stack.enter_context(_preserve_rng_state(device))
        stack.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore")
        stack.enter_context(torch.set_grad_enabled(enable_grad))
        if "torch._dynamo" in sys.modules:  # otherwise nothing is compiled, and `set_stance` would import it
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        yield


@contextmanager
def _override_attributes(target: Any, **overrides: Any) -> Iterator[None]:
    """Sets instance attributes of ``target``, bypassing its ``__setattr__``, and reverts them on exit."""
    attributes = vars(target)
    with ExitStack() as stack:
        for name, value in overrides.items():
            if name in attributes:
                stack.callback(attributes.__setitem__, name, attributes[name])
            else:
                stack.callback(attributes.pop, name)
            attributes[name] = value
        yield


@contextmanager
def _disable_side_effects(module: Module, manual_backward: Callable, **overrides: Any) -> Iterator[None]:
    """Disables logging, printing and gradient clipping in every ``LightningModule`` within ``module``.

    Args:
        module: The root module.
        manual_backward: Is called instead of ``LightningModule.manual_backward``.
        **overrides: Further attributes to set on each ``LightningModule`` until exit.

    """
    disabled_methods = dict.fromkeys(_DISABLED_MODULE_METHODS, _do_nothing)
    with ExitStack() as stack:
        for layer in module.modules():
            if isinstance(layer, pl.LightningModule):
                stack.enter_context(
                    _override_attributes(layer, manual_backward=manual_backward, **disabled_methods, **overrides)
                )
        yield


def _get_step_arguments(training_step: Callable, batch: Any, batch_idx: int) -> tuple:
    """Returns the positional arguments for a ``training_step`` that takes a batch, with or without ``batch_idx``."""
    if is_param_in_hook_signature(training_step, "batch_idx", min_args=2):
        return batch, batch_idx
    return (batch,)


def _get_step_loss(output: Any) -> Tensor | None:
    """Returns the loss in the return value of ``training_step``."""
    return output.get("loss") if isinstance(output, Mapping) else output


@contextmanager
def _preserve_module_attributes(module: Module) -> Iterator[None]:
    """Restores on exit the attributes of all layers, and the items of the standard containers that they hold directly.

    This copies no tensor and enters no other object, so it is cheap enough to use during training.

    """
    with ExitStack() as stack:
        for attributes in map(vars, module.modules()):
            for container in (attributes, *attributes.values()):
                if type(container) in _STANDARD_CONTAINER_TYPES:
                    stack.callback(_restore_container, container, copy(container))
        yield


@contextmanager
def _preserve_module_state(module: Module, copy_parameters: bool) -> Iterator[None]:
    """Restores on exit all attributes, nested containers, arrays, generators and gradients of a module and its layers.

    Inside the context, the tensors are copies without gradients. A deep copy of the module is no alternative, because
    its hooks and closures would still refer to the original.

    Args:
        module: The root module.
        copy_parameters: Whether parameters are copied too. If ``False``, an in-place change to one is not reverted.

    """
    with ExitStack() as stack:
        for layer in module.modules():
            stack.callback(object.__setattr__, layer, "__class__", type(layer))  # a lazy layer changes its class
        roots = [*map(vars, module.modules()), *module.parameters(), *module.buffers()]
        for _, value, is_container in _walk_nested(roots):
            if isinstance(value, Tensor):
                if not value.is_leaf:
                    continue
                stack.callback(_restore_tensor, value, type(value), value.data, value.grad, value.requires_grad)
                value.grad = None
                if not is_lazy(value) and (copy_parameters or not isinstance(value, torch.nn.Parameter)):
                    value.data = value.data.clone()
            elif isinstance(value, torch.Generator):
                stack.callback(value.set_state, value.get_state())
            elif isinstance(value, _ARRAY_TYPES) and value.flags.writeable:
                stack.callback(value.__setitem__, ..., value.copy())
            elif isinstance(value, (dict, UserDict, list, set, deque)):
                stack.callback(_restore_container, value, dict(value) if hasattr(value, "keys") else list(value))
            elif is_container and hasattr(value, "__dict__"):
                stack.callback(_restore_container, vars(value), dict(vars(value)))
        yield


def _restore_tensor(tensor: Any, tensor_type: type, data: Tensor, gradient: Any, requires_grad: bool) -> None:
    """Resets ``tensor`` in place. A lazy parameter changes its type when it is materialized."""
    tensor.grad = None  # the current gradient may not match `data`
    tensor.data = data
    tensor.grad = gradient
    tensor.requires_grad = requires_grad
    tensor.__class__ = tensor_type


def _restore_container(container: Any, items: Any) -> None:
    """Replaces the items of ``container`` in place. An unchanged container is not written, as it may be read-only."""
    if _get_item_ids(container) == _get_item_ids(items):
        return
    container.clear()
    if hasattr(container, "update"):
        container.update(items)
    else:
        container.extend(items)


def _get_item_ids(container: Any) -> list[int]:
    """Returns the ``id`` of each item, or of each key and value of a mapping."""
    values = container.values() if hasattr(container, "keys") else ()
    return [*map(id, container), *map(id, values)]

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
"""Warns about a parameter that is unfrozen after ``DistributedDataParallel`` has wrapped its model."""

import torch
from torch.nn import Module, Parameter
from torch.nn.parallel import DistributedDataParallel

from lightning.fabric.invalid_loss.gates.ddp_internals import _get_reduced_parameter_ids
from lightning.fabric.utilities.rank_zero import rank_zero_warn

_MAX_NAMES_IN_WARNING = 8


def _get_unreduced_parameters(ddp: DistributedDataParallel) -> dict[str, Parameter]:
    """Returns the parameters that ``ddp`` does not reduce, by name, except those that the program told it to ignore."""
    reduced_ids = _get_reduced_parameter_ids(ddp)
    ignored_names = {name.removeprefix(".") for name in ddp.parameters_to_ignore}
    return {
        name: parameter
        for name, parameter in ddp.module.named_parameters()
        if id(parameter) not in reduced_ids and name not in ignored_names
    }


class _UnfrozenParameterWarning:
    """A forward pre-hook that warns once about each of ``frozen_parameters`` that has begun to require a gradient."""

    def __init__(self, frozen_parameters: dict[str, Parameter]) -> None:
        self._frozen_parameters = frozen_parameters

    def __call__(self, ddp: Module, inputs: tuple) -> None:
        if torch.compiler.is_compiling() or not torch.is_grad_enabled():
            return
        names = [name for name, parameter in self._frozen_parameters.items() if parameter.requires_grad]
        if not names:
            return
        for name in names:
            del self._frozen_parameters[name]
        listed_names = ", ".join(f"`{name}`" for name in names[:_MAX_NAMES_IN_WARNING])
        if len(names) > _MAX_NAMES_IN_WARNING:
            listed_names += f" and {len(names) - _MAX_NAMES_IN_WARNING} more"
        rank_zero_warn(
            f"DDP does not reduce the gradients of {listed_names}, which had `requires_grad=False` when it wrapped the"
            " model. If an optimizer updates them, the ranks diverge. Unfreeze them in `BaseFinetuning`'s"
            " `finetune_function`, or freeze them only after the model is wrapped, with `find_unused_parameters=True`."
        )


def _watch_frozen_parameters(ddp: DistributedDataParallel) -> DistributedDataParallel:
    """Registers the warning on a wrapper that has just been created, and returns that wrapper."""
    # a subclass of the strategy may have created another kind of wrapper
    if isinstance(ddp, DistributedDataParallel) and ddp.process_group.size() > 1:
        frozen_parameters = _get_unreduced_parameters(ddp)
        if frozen_parameters:
            ddp.register_forward_pre_hook(_UnfrozenParameterWarning(frozen_parameters))
    return ddp

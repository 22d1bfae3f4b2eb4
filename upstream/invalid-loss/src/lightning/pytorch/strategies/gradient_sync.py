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
"""The operations that a strategy provides to support ``LightningModule.invalid_loss_strategy``."""

from typing import Optional

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel
from typing_extensions import override

import lightning.pytorch as pl
from lightning.pytorch.overrides.distributed import prepare_for_backward

# These `DistributedDataParallel` arguments change which ranks or parameters take part in a reduction, or when.
_UNSUPPORTED_DDP_ARGUMENTS = (
    "static_graph",
    "process_group",
    "device_mesh",
    "mixed_precision",
    "delay_all_reduce_named_params",
    "skip_all_reduce_unused_params",
)


class _GradientSync:
    """Lets a rank without a valid loss take part in the gradient reduction.

    This base class implements the case of a single device, where there is nothing to reduce.

    """

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def get_unsupported_reason(self) -> Optional[str]:
        """Returns the option of the strategy that this class cannot handle, if there is one."""
        return None

    def run_empty_forward(self) -> None:
        """Runs the collectives of a forward pass on a rank that has no batch."""

    def create_placeholder_loss(self) -> Tensor:
        """Returns a loss whose backward pass runs the gradient reduction and adds nothing to the gradients."""
        return torch.zeros((), device=self._device, requires_grad=True)

    def count_ranks(self, *flags: bool) -> list[int]:
        """Returns, for each flag, the number of ranks on which it is set. Call it on all ranks."""
        return [int(flag) for flag in flags]


class _DDPGradientSync(_GradientSync):
    """Contributes zeros to the usual all-reduce of DDP, so bucketing and communication hooks are unaffected."""

    def __init__(self, strategy: "pl.strategies.DDPStrategy") -> None:
        super().__init__(strategy.root_device)
        self._strategy = strategy

    @property
    def _model(self) -> DistributedDataParallel:
        # Not cached: `BaseFinetuning` replaces the wrapper when it unfreezes parameters.
        assert isinstance(self._strategy.model, DistributedDataParallel)
        return self._strategy.model

    @override
    def get_unsupported_reason(self) -> Optional[str]:
        if self._strategy._model_averager is not None:
            return "post-local SGD"
        if self._model.find_unused_parameters and any(p._backward_hooks for p in self._model.parameters()):
            # The placeholder loss would call these hooks with `None`.
            return "`find_unused_parameters=True` together with gradient hooks on parameters"
        for name in _UNSUPPORTED_DDP_ARGUMENTS:
            if self._strategy._ddp_kwargs.get(name):
                return f"`DDPStrategy({name}=...)`"
        return None

    @override
    def run_empty_forward(self) -> None:
        # DDP broadcasts the buffers and rebuilds its buckets in `forward`.
        self._strategy._forward_redirection(self._model, self._model.module, "_skip_training_step", None)

    @override
    def create_placeholder_loss(self) -> Tensor:
        sums = [parameter.sum().real for parameter in self._model.parameters() if parameter.requires_grad]
        loss = torch.stack(sums).sum() * 0
        if self._model.find_unused_parameters:
            # Propagate `None` instead of zeros: the optimizer must ignore parameters that no valid loss has used.
            assert loss.grad_fn is not None
            loss.grad_fn.register_prehook(lambda _: (None,))
            # DDP has searched the output of `training_step` for unused parameters. Repeat that for this loss.
            prepare_for_backward(self._model, loss)
        return loss

    @override
    def count_ranks(self, *flags: bool) -> list[int]:
        counts = torch.tensor(flags, dtype=torch.int64, device=self._device)
        # `Strategy.reduce` would add a barrier.
        torch.distributed.all_reduce(counts)
        return counts.tolist()

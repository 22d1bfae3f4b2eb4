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
"""The gate for DeepSpeed."""

from collections.abc import Callable, Sequence
from typing import Any, Optional

import torch
from torch import Tensor
from torch.nn import Module
from typing_extensions import override

from lightning.fabric.invalid_loss.autograd import _ZeroingGradientHooks
from lightning.fabric.invalid_loss.gates import deepspeed_internals
from lightning.fabric.invalid_loss.gates.sharded import _ShardedGate
from lightning.fabric.invalid_loss.grad_scaler_internals import _LossScale
from lightning.fabric.invalid_loss.rank_group import DistributedRankGroup


class _EngineLossScale(_LossScale):
    """DeepSpeed's loss scale. The gradients stay scaled and unchecked until the engine's step."""

    def __init__(self, engine: Any) -> None:
        self._engine = engine

    @override
    def get_scale(self) -> float:
        return deepspeed_internals._get_loss_scale(self._engine) or 0.0

    @override
    def get_overflow_state(self, optimizer: Any) -> tuple[bool, float, float]:
        return False, 0, self.get_scale()

    @override
    def skip_step(self, optimizer: Any, overflowed: bool) -> None:
        if overflowed:
            deepspeed_internals._record_overflow(self._engine)


class _DeepSpeedGate(_ShardedGate):
    """The gate for a DeepSpeed engine, which ends accumulation windows by its own count of batches.

    The engine reduces zeros for an invalid microbatch. A skipped step never reaches ``engine.step``, so it cannot
    change the optimizer, the scheduler or the loss scale.

    Args:
        engine: The wrapped model.
        device: This rank's device.
        steps_engine: Whether the loop calls ``engine.step``. Fabric steps the optimizer instead, so each of its steps
            ends a window, and the engine counts no batches.

    """

    _supports_empty_backward = False

    def __init__(self, engine: Any, device: torch.device, steps_engine: bool = True) -> None:
        super().__init__(engine.module, DistributedRankGroup(device))
        self.gradient_hooks = _ZeroingGradientHooks(torch.zeros_like)
        self._engine = engine
        self._steps_engine = steps_engine
        self._has_optimizer = deepspeed_internals._has_optimizer(engine)
        self._gradient_accessor = deepspeed_internals._create_gradient_accessor(engine)
        if not self._has_optimizer:
            self._reduced_ids = set()
        elif engine.fp16_enabled():
            self._loss_scale = _EngineLossScale(engine)

    @classmethod
    def from_model(cls, model: Module, device: torch.device, steps_engine: bool = True) -> Optional["_DeepSpeedGate"]:
        """Returns the gate for ``model``, or ``None`` if that is no DeepSpeed engine."""
        is_engine = any(base.__name__ == "DeepSpeedEngine" for base in type(model).__mro__)
        return cls(model, device, steps_engine) if is_engine else None

    @override
    def unsupported(self, policy: Any, optimizers: Sequence[Any]) -> str | None:
        if self._has_optimizer:
            if not self._steps_engine and (step_count := self._engine.gradient_accumulation_steps()) > 1:
                return (
                    f"DeepSpeed's `gradient_accumulation_steps` of {step_count} in Fabric (accumulate with several"
                    " `fabric.backward` calls before a step instead)"
                )
            if feature := deepspeed_internals._get_unsupported_feature(self._engine, self.ranks.world_size):
                return feature
        return super().unsupported(policy, optimizers)

    @override
    def needs_graph(self) -> str | None:
        return "DeepSpeed"

    @property
    @override
    def syncs_backward(self) -> bool:
        # Under ZeRO and `BF16_Optimizer`, a further backward pass accumulates in internal buffers that `rescale` does
        # not reach. Returning false makes a loop in which such a pass may follow rescale in the step instead.
        return type(self._gradient_accessor) is deepspeed_internals._GradientAccessor

    @override
    def gradients(self, parameters: Sequence[Tensor]) -> list[Tensor]:
        return self._gradient_accessor.get_gradients() if parameters else []

    @override
    def rescale(self, parameters: Sequence[Tensor], factor: float) -> None:
        self._gradient_accessor.scale_gradients(factor)

    @override
    def skip_update(self, optimizer: Any, nonfinite: bool) -> None:
        if self._owns_optimizer(optimizer):
            self._gradient_accessor.discard_gradients()
            if self._steps_engine:
                deepspeed_internals._count_skipped_step(self._engine)

    @override
    def _get_named_weights(self) -> dict[str, Tensor]:
        return {
            name: deepspeed_internals._get_local_weight(parameter) for name, parameter in self.module.named_parameters()
        }

    @override
    def _get_engine(self) -> Any:
        return self._engine

    @override
    def _owns_optimizer(self, optimizer: Any) -> bool:
        return optimizer is self._engine.optimizer

    @override
    def _get_inner_optimizer(self, optimizer: Any) -> Any:
        return self._engine.basic_optimizer if self._owns_optimizer(optimizer) else optimizer

    @override
    def _discard_gradients(self) -> None:
        self._gradient_accessor.discard_gradients()

    @override
    def _get_reduced_leaves(self) -> list[Tensor]:
        return self._get_parameters()

    @override
    def _is_strategy_hook(self, hook: Callable) -> bool:
        return (getattr(hook, "__module__", None) or "").startswith("deepspeed.")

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
"""Schedules the validation runs of a ``fit`` on all ranks together, and uses their outputs for the health check."""

import math
import time
from collections.abc import Mapping
from typing import Any

import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor
from torch.nn.modules.module import register_module_forward_hook
from torch.utils.hooks import RemovableHandle
from typing_extensions import override

from lightning.fabric.invalid_loss.health_check import _ModelHealthCheck
from lightning.fabric.invalid_loss.hooks import _GuardContext
from lightning.fabric.invalid_loss.status import _BatchResult
from lightning.fabric.invalid_loss.tensor_ops import _get_dense_values, _has_arithmetic
from lightning.pytorch.loops.invalid_loss.base import _TrainerHook

_VALIDATION_DUE_KEY = "validate"


class _ValidationTimer(_TrainerHook):
    """Makes all ranks agree on when a ``val_check_interval`` that is a duration has elapsed.

    With ``invalid_loss_strategy`` set, every validation run makes collectives, so no rank may decide by its own clock.

    Attributes:
        is_due: Whether the interval had elapsed on any rank at the latest status all-reduce.

    """

    is_due = False

    @override
    def get_messages(self) -> Mapping[str, Any]:
        interval: Any = self.trainer._val_check_time_interval
        return {_VALIDATION_DUE_KEY: True} if time.monotonic() - self.trainer._last_val_time >= interval else {}

    @override
    def on_batch_result(self, result: _BatchResult) -> None:
        self.is_due = bool(result.select_messages(_VALIDATION_DUE_KEY))


class _ValidationOutputCheck:
    """Clears the suspect flag of a model whose validation outputs are finite.

    An accuracy is finite even for a model that outputs NaN. So the outputs of all layers are checked as well as the
    logged values, but only while the model is suspect.

    """

    def __init__(self, context: _GuardContext, health: _ModelHealthCheck) -> None:
        self._ranks = context.ranks
        self._health = health
        self._hook_handle: RemovableHandle | None = None
        self._is_finite: bool | None = None  # `None` until a tensor has been checked.

    def start(self) -> None:
        """Resets the baseline of the buffers, and starts to check the layers' outputs if the model is suspect."""
        self.stop()
        self._health.reset_buffer_baseline()
        if self._health.is_suspect:
            self._is_finite = None
            self._hook_handle = register_module_forward_hook(self._check_layer_output)

    def check_validation_outputs(self, logged_values: list[Tensor]) -> None:
        """Clears the suspect flag if ``logged_values`` and the layers' outputs are finite on all ranks that have any.

        Every rank must call this.

        """
        if self._hook_handle is None:
            return
        self.stop()
        for value in logged_values:
            self._check_tensor(value)
        finite_flags = self._ranks.all_gather_object(self._is_finite)
        if True in finite_flags and False not in finite_flags:
            self._health.clear_suspect_flag()

    def stop(self) -> None:
        """Removes the forward hook, if it is registered."""
        if self._hook_handle is not None:
            self._hook_handle.remove()
            self._hook_handle = None

    @torch.compiler.disable
    def _check_layer_output(self, layer: Any, inputs: Any, output: Any) -> None:
        apply_to_collection(output, Tensor, self._check_tensor, allow_frozen=True)

    def _check_tensor(self, tensor: Tensor) -> Tensor:
        if self._is_finite is not False and tensor.is_floating_point() and _has_arithmetic(tensor):
            self._is_finite = bool((_get_dense_values(tensor) < math.inf).all())  # -inf is allowed, as in a mask.
        return tensor

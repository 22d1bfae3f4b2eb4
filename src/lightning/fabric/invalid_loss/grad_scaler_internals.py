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
"""All uses of the private attributes of ``torch.amp.GradScaler``."""

from typing import Any, Optional

import torch

from lightning.fabric.invalid_loss.device_transfer import _Number


def _get_enabled_scaler(precision: Any) -> Any | None:
    """Returns the ``GradScaler`` of the plugin ``precision``, or ``None`` if it has no enabled one."""
    scaler = getattr(precision, "scaler", None)
    return scaler if isinstance(scaler, torch.amp.GradScaler) and scaler.is_enabled() else None


class _LossScale:
    """The dynamic loss scale of a ``GradScaler``, which prevents float16 underflow and decreases after an overflow."""

    def __init__(self, scaler: Any) -> None:
        self._scaler = scaler

    @classmethod
    def from_precision(cls, precision: Any) -> Optional["_LossScale"]:
        """Returns the loss scale of the plugin ``precision``, or ``None`` if it does not scale the loss."""
        scaler = _get_enabled_scaler(precision)
        return None if scaler is None else cls(scaler)

    def get_scale(self) -> float:
        """Returns the current scale. This synchronizes with the device."""
        return self._scaler.get_scale()

    def get_overflow_state(self, optimizer: Any) -> tuple[bool, _Number, _Number]:
        """Returns the scaler's state for the gradients of ``optimizer``, without synchronizing with the device.

        Returns:
            Whether the scaler has unscaled and checked the gradients, the sum of its ``found_inf`` flags, and the
            factor by which the gradients are still scaled.

        """
        scaler = self._scaler
        state = scaler._per_optimizer_states.get(id(optimizer))
        if not state or not state["found_inf_per_device"]:
            scale = 1.0 if scaler._scale is None else scaler._scale.reshape(())
            return False, 0, scale
        first_flag, *other_flags = [flag.reshape(()) for flag in state["found_inf_per_device"].values()]
        found_inf = sum((flag.to(first_flag.device) for flag in other_flags), first_flag)
        return True, found_inf, 1.0

    def skip_step(self, optimizer: Any, overflowed: bool) -> None:
        """Resets the scaler's state for ``optimizer`` after a skip. The scale changes only if ``overflowed``."""
        scaler = self._scaler
        if overflowed and scaler._scale is not None:
            found_inf_per_device = {scaler._scale.device: torch.ones_like(scaler._scale)}
            scaler._per_optimizer_states[id(optimizer)]["found_inf_per_device"] = found_inf_per_device
            scaler.update()
        else:
            scaler._per_optimizer_states.pop(id(optimizer), None)

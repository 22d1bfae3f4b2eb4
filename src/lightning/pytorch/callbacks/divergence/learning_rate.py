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
"""Reads the learning rate, and scales it independently of the scheduler or hook that sets it."""

import math
from collections.abc import Callable, Iterable
from typing import Any

from torch.optim import Adafactor, Optimizer, Rprop

from lightning.pytorch.callbacks.divergence.adapters import _StrategyAdapter

# A warm restart is a learning rate that has decayed below this fraction of its peak, and then grows by this factor.
_DECAYED_LR_FRACTION = 0.9
_WARM_RESTART_LR_FACTOR = 1.5


def _find_lr_independent_optimizer(optimizers: Iterable[Optimizer]) -> str | None:
    """Describes the first optimizer whose updates are not proportional to ``lr``, or returns ``None``."""
    for optimizer in optimizers:
        name = f"`{type(optimizer).__name__}`"
        groups = optimizer.param_groups
        if isinstance(optimizer, Rprop):
            return f"{name}, which uses `lr` only for its initial step sizes"
        if isinstance(optimizer, Adafactor):
            return f"{name}, which uses `lr` only as an upper bound of its step size"
        if any(group.get("relative_step") for group in groups):  # Adafactor in transformers and fairseq
            return f"{name} with `relative_step=True`, which ignores `lr`"
        if any(group.get("line_search_fn") for group in groups):
            return f"{name} with `line_search_fn`, which uses `lr` only as the start of its search"
        if any(group.get("lr") is None for group in groups):
            return f"{name}, an optimizer that has no `lr` to lower"
    return None


class _LearningRateManager:
    """Scales the learning rates of one run, and detects warm restarts in the first optimizer's first group."""

    def __init__(self, adapter: _StrategyAdapter) -> None:
        self._adapter = adapter
        self._scalers: list[_LearningRateScaler] = []
        self._peak_lr = 0.0

    def get_current_lr(self) -> float:
        """Returns the scheduled learning rate, or 0 if there is none."""
        return float(self._get_first_group_lr() or 0.0)

    def update_peak_lr(self) -> None:
        """Records the highest learning rate so far. Ignores a tensor, which would need a device synchronization."""
        lr = self._get_first_group_lr()
        if isinstance(lr, float):
            self._peak_lr = max(self._peak_lr, lr)

    def compute_warm_restart_lr(self) -> float:
        """Returns the threshold above which a later rate is a warm restart, or infinity if the rate has not decayed."""
        lr = self.get_current_lr()
        self._peak_lr = max(self._peak_lr, lr)
        if lr < _DECAYED_LR_FRACTION * self._peak_lr:
            return _WARM_RESTART_LR_FACTOR * lr
        return math.inf

    def set_scale(self, scale: float) -> None:
        """Scales the current optimizers' rates. Call this after every batch: a callback may replace an optimizer."""
        optimizers = self._adapter.get_optimizers() if scale != 1 else []
        expected_scales = [(optimizer, scale) for optimizer in optimizers]
        if expected_scales != [(scaler.optimizer, scaler.scale) for scaler in self._scalers]:
            for scaler in self._scalers:
                scaler.remove_hooks()
            self._scalers = [_LearningRateScaler(optimizer, scale) for optimizer in optimizers]
        for scaler in self._scalers:
            scaler.restore_lrs()  # A skipped step raises out of `optimizer.step` before the post-hook runs.

    def _get_first_group_lr(self) -> Any:
        lrs = (group.get("lr") for optimizer in self._adapter.get_optimizers() for group in optimizer.param_groups)
        return next(lrs, None)


class _LearningRateScaler:
    """Multiplies the learning rates of ``optimizer`` by ``scale`` while its ``step`` updates the weights.

    Schedulers and hooks never see the product. Some of them would overwrite it, and others would compound it.

    """

    def __init__(self, optimizer: Optimizer, scale: float) -> None:
        self.optimizer = optimizer
        self.scale = scale
        self._unscaled_lrs: list[tuple[dict[str, Any], Any]] = []
        self._hook_handles = [
            optimizer.register_step_pre_hook(self._on_before_step),
            optimizer.register_step_post_hook(self.restore_lrs),
        ]

    def restore_lrs(self, *_: Any) -> None:
        """Writes the unscaled learning rates back into the parameter groups."""
        for group, lr in self._unscaled_lrs:
            group["lr"] = lr
        self._unscaled_lrs = []

    def remove_hooks(self) -> None:
        """Restores the learning rates, and stops scaling them."""
        self.restore_lrs()
        for handle in self._hook_handles:
            handle.remove()

    def _scale_lrs(self) -> None:
        self.restore_lrs()  # The pre-hook runs twice if a subclass calls `super().step`.
        groups = self.optimizer.param_groups
        self._unscaled_lrs = [(group, group["lr"]) for group in groups if group.get("lr") is not None]
        for group, lr in self._unscaled_lrs:
            group["lr"] = lr * self.scale

    def _on_before_step(
        self, optimizer: Optimizer, args: tuple, kwargs: dict[str, Any]
    ) -> tuple[tuple, dict[str, Any]]:
        self._scale_lrs()
        if callable(kwargs.get("closure")):
            kwargs = {**kwargs, "closure": self._wrap_closure(kwargs["closure"])}
        elif len(args) > 1 and callable(args[1]):
            args = (args[0], self._wrap_closure(args[1]), *args[2:])
        return args, kwargs

    def _wrap_closure(self, closure: Callable[[], Any]) -> Callable[[], Any]:
        """Returns a function that runs ``closure`` with the unscaled rates, because ``training_step`` may set them."""

        def run_unscaled() -> Any:
            self.restore_lrs()
            result = closure()
            self._scale_lrs()
            return result

        return run_unscaled

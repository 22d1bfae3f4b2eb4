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
"""The parts of automatic optimization that depend on the user's overrides, the optimizer or DeepSpeed."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from torch import Tensor

import lightning.pytorch as pl
from lightning.fabric.invalid_loss.device_transfer import _stack_on_device
from lightning.fabric.invalid_loss.gates import deepspeed_internals
from lightning.fabric.invalid_loss.introspection import _is_user_override
from lightning.fabric.invalid_loss.optimizer_step import _ClosureTracker, _OptimizerStep, _register_step_check
from lightning.fabric.invalid_loss.rank_group import RankGroup


class _Overrides(NamedTuple):
    """Which parts of automatic optimization the user has overridden.

    Attributes:
        backward: The loss may reach the parameters without its graph.
        after_backward: More gradients may arrive after backward has returned.
        optimizer_step: The step may bypass the precision plugin, or do more than step.
        clipping: The gradients may change after their norm was computed.
        loop: The optimization loop may not call the guard.

    """

    backward: bool
    after_backward: bool
    optimizer_step: bool
    clipping: bool
    loop: bool

    @classmethod
    def from_trainer(cls, trainer: "pl.Trainer") -> "_Overrides":
        """Inspects the module, the strategy, the precision plugin, the callbacks and the loop of ``trainer``."""
        module = trainer.lightning_module
        strategy = trainer.strategy
        plugin = trainer.precision_plugin
        loop = trainer.fit_loop.epoch_loop.automatic_optimization
        return cls(
            backward=any(_is_user_override(owner, "backward") for owner in (module, strategy, plugin)),
            after_backward=any(
                _is_user_override(owner, "on_after_backward", "post_backward")
                for owner in (module, strategy, plugin, *trainer.callbacks)
            ),
            optimizer_step=any(
                _is_user_override(owner, "optimizer_step", "_wrap_closure", "_after_closure")
                for owner in (module, strategy, plugin)
            ),
            clipping=any(
                _is_user_override(
                    owner, "configure_gradient_clipping", "clip_gradients", "clip_grad_by_norm", "main_params"
                )
                for owner in (module, plugin)
            ),
            loop=_is_user_override(loop, "run", "_make_closure", "_make_step_fn", "_training_step", "_optimizer_step"),
        )


class _CustomStep:
    """Runs an optimizer step that the user has overridden, or whose optimizer does more than call its closure once.

    Attributes:
        closures: Tracks the evaluations of the closure.
        is_running: Whether such a step is running.

    """

    def __init__(self, optimizer_step: _OptimizerStep) -> None:
        self._optimizer_step = optimizer_step
        self.closures = _ClosureTracker(optimizer_step)
        self.is_running = False

    @property
    def repeats_closure(self) -> bool:
        """Whether the running step may evaluate its closure several times."""
        return self.is_running and (self.closures.evaluation_count > 1 or self.closures.is_line_search)

    def run(self, step: Callable[[], None], is_overridden: bool, check_gradients: Callable[[], None]) -> None:
        """Runs ``step``.

        Args:
            step: The loop's optimizer step.
            is_overridden: Whether the user's code calls the optimizer, possibly without the precision plugin.
            check_gradients: In that case, called before the optimizer changes any weight.

        """
        handle = _register_step_check(self._optimizer_step.optimizer, check_gradients) if is_overridden else None
        self.is_running = True
        try:
            self.closures.run_step(step, is_overridden)
        finally:
            self.is_running = False
            if handle is not None:
                handle.remove()


class _DeepSpeedWindows:
    """Maps the accumulation windows of DeepSpeed's engine to the steps of the loop.

    The engine ends a window by its own count of batches, while the loop counts from the start of the epoch. So a
    skipped step cancels the loop's next step, which may come with a later batch.

    """

    def __init__(self, trainer: "pl.Trainer", engine: Any) -> None:
        self._trainer = trainer
        self._engine = engine
        self._has_pending_skip = False
        self._loop_counts_step = False

    @property
    def is_in_mid_window(self) -> bool:
        """Whether the engine holds gradients of a window that has not ended."""
        return deepspeed_internals._is_in_mid_window(self._engine)

    def start_batch(self) -> bool:
        """Returns whether the batch ends the engine's window."""
        self._loop_counts_step = not self._trainer.fit_loop._should_accumulate()
        return self._engine.is_gradient_accumulation_boundary()

    def end_batch(self, is_skipped: bool) -> bool:
        """Returns whether the loop's step in this batch is cancelled. ``is_skipped`` refers to the engine's step."""
        self._has_pending_skip |= is_skipped
        if not (self._has_pending_skip and self._loop_counts_step):
            return False
        self._has_pending_skip = False
        if not is_skipped:
            progress = self._trainer.fit_loop.epoch_loop.automatic_optimization.optim_progress.optimizer.step
            progress.total.completed -= 1
            progress.current.completed -= 1
        return True


def _has_no_loss(output: Any) -> bool:
    """Returns whether the ``output`` of ``training_step`` is ``None``, or has ``None`` as its loss."""
    return output is None or (isinstance(output, Mapping) and "loss" in output and output["loss"] is None)


def _all_reduce_mean_loss(ranks: RankGroup, loss: Tensor | None, weight: float) -> Tensor:
    """Returns the weighted mean of the ranks' losses. A rank with an invalid loss passes a ``weight`` of 0."""
    local_loss = loss.mean().item() if loss is not None and weight else 0.0
    sums = _stack_on_device([local_loss * weight, weight], ranks.device)
    ranks.all_reduce(sums)()
    return sums[0] / sums[1]

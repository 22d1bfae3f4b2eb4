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
"""The interface through which Lightning's loops call invalid-loss handling, and the state of the current batch."""

from collections import OrderedDict
from collections.abc import Callable
from functools import partial, wraps
from typing import Any

from torch import Tensor

import lightning.pytorch as pl
from lightning.fabric.invalid_loss.backward import _BackwardPass
from lightning.fabric.invalid_loss.guard import _InvalidLossGuard
from lightning.fabric.invalid_loss.hooks import _GuardContext, _GuardHook
from lightning.fabric.invalid_loss.status import _BatchResult, _StatusReduction
from lightning.pytorch.utilities.batch_tracking import _MissingBatch
from lightning.pytorch.utilities.types import LRSchedulerConfig


class _TrainerHook(_GuardHook):
    """The base class of the hooks that need the ``Trainer``."""

    def __init__(self, trainer: "pl.Trainer", context: _GuardContext) -> None:
        super().__init__(context)
        self.trainer = trainer


class _BatchState:
    """The state of the current training batch. Only ``_TrainingGuard`` writes it.

    Attributes:
        missing: Why this rank has no batch of its own, unless the dataloader yielded ``None``. It is set when the batch
            is loaded, so :meth:`reset` keeps it.
        batch: The batch, until it ends.
        batch_idx: Its index in the epoch.
        is_running: Whether the batch has started and not ended.
        initial_started_count: The loop's count of started batches, before this one.
        initial_global_step: ``trainer.global_step`` before the batch.
        ends_window: Whether the batch is the last one of its accumulation window.
        has_graph: Whether the loss that ``training_step`` returned may reach a parameter.
        skips_backward: Whether the loop runs no backward pass for the batch.
        backward: The backward pass of automatic optimization, from ``training_step`` until the optimization loop has
            returned.
        is_in_backward: Whether more gradients may still arrive for the latest evaluation of the closure.
        reduction: The status all-reduce, once it has started.
        result: The status of all ranks, once this rank has waited for it.
        has_reduced_status: Whether the step has ended with its status all-reduce, so that the batch needs no other.
        is_clipping_last: Whether only clipping by norm changes the gradients between now and the optimizer step.
        loses_step: Whether the loop's optimizer step in this batch was skipped.
        has_notified: Whether ``on_invalid_loss`` has been called for the batch.

    """

    def __init__(self) -> None:
        self.missing: _MissingBatch | None = None
        self.reset()

    def reset(self) -> None:
        """Discards the state of the previous batch."""
        self.batch: Any = None
        self.batch_idx = 0
        self.is_running = False
        self.initial_started_count = 0
        self.initial_global_step = 0
        self.ends_window = False
        self.has_graph = False
        self.skips_backward = False
        self.backward: _BackwardPass | None = None
        self.is_in_backward = False
        self.reduction: _StatusReduction | None = None
        self.result: _BatchResult | None = None
        self.has_reduced_status = False
        self.is_clipping_last = False
        self.loses_step = False
        self.has_notified = False


class _NoOpTrainingGuard:
    """``Trainer._training_guard`` while no ``fit`` is protected. The methods are listed in the order of their calls.

    Attributes:
        guard: The guard of a protected ``fit``.
        state: The state of the current batch.
        is_unguarded: Whether the current batch runs as it would without a guard.
        has_missing_batch: Whether the batch is ``None`` for a reason other than the dataloader yielding that.
        lacks_loss: Whether this rank's batch is invalid for a reason other than a non-finite loss.
        carries_sigterm: Whether the status all-reduce tells the ranks of a ``SIGTERM``.
        is_validation_due: The ranks' common decision to validate, if ``val_check_interval`` is a time and they must
            agree on it.
        first_step_after_skips: ``global_step`` after the batch's first optimizer step, once any step has been skipped.

    """

    guard: _InvalidLossGuard | None = None
    state = _BatchState()
    is_unguarded = True
    has_missing_batch = False
    lacks_loss = False
    carries_sigterm = False
    is_validation_due: bool | None = None
    first_step_after_skips: int | None = None

    def load_batch(self, batch: Any, transfer: Callable[[Any], Any]) -> Any:
        """Returns the batch to train on, which ``transfer`` has moved to the device."""
        return batch.raise_if_failed() if isinstance(batch, _MissingBatch) else transfer(batch)

    def start_batch(self, batch: Any, batch_idx: int) -> None:
        """Called before ``on_train_batch_start``."""

    def run_without_batch(self) -> None:
        """Called in place of the optimization loop if the batch is ``None``."""

    def optimizer_step(self, step: Callable[[], None]) -> None:
        """Runs the loop's optimizer ``step``, whose closure calls the next methods."""
        step()

    def training_step(self, kwargs: OrderedDict) -> Any | None:
        """Runs ``training_step`` and returns its ``ClosureResult``, or returns ``None`` to leave that to the loop."""

    def should_keep_gradients(self) -> bool:
        """Returns whether the loop must not clear the gradients, because DeepSpeed's own window is still open."""
        return False

    def wrap_backward(self, backward: Callable[[Tensor], None]) -> Callable[[Tensor], None]:
        """Returns the function that the closure calls in place of ``backward``."""
        return backward

    def on_after_backward(self) -> None:
        """Called when backward has returned, before the user's hooks of that name."""

    def on_closure_end(self, loss: Tensor | None) -> Tensor | None:
        """Returns the loss that the closure hands to the optimizer."""
        return loss

    def on_before_clipping(self) -> None:
        """Called inside ``optimizer.step``, after ``on_before_optimizer_step``."""

    def on_before_update(self) -> None:
        """Called inside ``optimizer.step``, after clipping."""

    def start_manual_step(self) -> None:
        """Called before ``training_step`` in manual optimization."""

    def manual_backward(self, loss: Tensor | None, args: tuple, kwargs: dict[str, Any]) -> bool:
        """Runs the backward pass and returns ``True``, or returns ``False`` to leave it to the module."""
        return False

    def convert_manual_output(self, output: Any) -> Any:
        """Returns what the loop takes for the ``output`` of ``training_step`` in manual optimization."""
        return output

    def on_step_end(self) -> None:
        """Called when the optimization loop has returned, or ``on_train_batch_start`` has cancelled it."""

    def should_step_scheduler(self, config: LRSchedulerConfig, is_scheduled: bool) -> bool:
        """Returns whether to step a scheduler. ``is_scheduled`` says whether its ``frequency`` asks for a step."""
        return is_scheduled

    def on_batch_end(self) -> None:
        """Called after the user's ``on_train_batch_end`` hooks."""

    def get_logger_metrics(self) -> dict[str, Tensor]:
        """Returns the values that the loggers get in addition to the user's."""
        return {}

    def get_progress_bar_items(self) -> dict[str, str]:
        """Returns the items that the progress bar shows in addition to the user's."""
        return {}

    def on_evaluation_start(self) -> None:
        """Called before an evaluation run."""

    def on_evaluation_epoch_end(self, logged: list[Tensor]) -> None:
        """Called after the user's hooks of that name, with this rank's part of the values that the run has logged."""

    def on_epoch_end(self) -> None:
        """Called before the user's ``on_train_epoch_end`` hooks."""

    def on_train_end(self) -> None:
        """Called before the user's hooks of that name."""

    def reset_parameter_cache(self) -> None:
        """Called where the user or a nested run may replace or move the parameters."""

    def teardown(self) -> None:
        """Called last, however ``fit`` ends."""

    def __reduce__(self) -> tuple:
        return _NoOpTrainingGuard, ()  # An active guard holds autograd hooks and pending collectives.


def _make_skippable(method: Callable[..., None]) -> Callable[..., None]:
    """Decorates the loop's optimizer step, so that the guard can abort it."""

    @wraps(method)
    def wrapper(loop: Any, *args: Any, **kwargs: Any) -> None:
        loop.trainer._training_guard.optimizer_step(partial(method, loop, *args, **kwargs))

    return wrapper
